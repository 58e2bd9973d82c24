"""Questions about torch's modes that Dynamo cannot trace. They become guarded constants."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables import ConstantVariable, VariableTracker

from ...compat.dynamo import Handler
from ...compat.private import storage_address
from ...compat.workarounds.autograd_function import fake_of
from ...ops.hop import setting
from ...ops.in_place.effects import example_of, is_plain, storage_of
from ...ops.in_place.schemas import name_of
from ..guards.calls import guarded_call

_CALLED_IN_INFERENCE_MODE: ContextVar[bool | None] = ContextVar("called_in_inference_mode", default=None)


def patch_precision_query(original_call: Handler) -> Handler:
    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if variable.value is not torch.get_float32_matmul_precision:
            return original_call(variable, tx, args, kwargs)
        return guarded_call(tx, torch.get_float32_matmul_precision)

    return call_function


def patch_disable_inference_mode(original_disable: Callable[[], Any]) -> Callable[[], Any]:
    @contextlib.contextmanager
    def maybe_disable_inference_mode() -> Iterator[None]:
        with setting(_CALLED_IN_INFERENCE_MODE, torch.is_inference_mode_enabled()), original_disable():
            yield

    return maybe_disable_inference_mode


def _is_in_inference_mode() -> bool:
    return _CALLED_IN_INFERENCE_MODE.get() or torch.is_inference_mode_enabled()


def patch_is_inference(original_call: Handler) -> Handler:
    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        answer = _is_inference(tx, fake_of(tensor)) if name == "is_inference" and not (args or kwargs) else None
        return original_call(tensor, tx, name, args, kwargs) if answer is None else answer

    return call_method


def _is_inference(tx: Any, fake: torch.Tensor) -> VariableTracker | None:
    """A fake never is one. An input and its views are if the real input is, and a new tensor is in inference mode."""
    inputs = [each for each in tx.output.root_tracer.graph.find_nodes(op="placeholder") if "grapharg" in each.meta]
    owners = [each for each in inputs if example_of(each) is fake]
    owners = owners or [each for each in inputs if is_plain(fake) and storage_of(each) == storage_address(fake)]
    if len(owners) == 1:
        given = owners[0].meta["grapharg"]
        answer = CallFunctionNoArgsSource(AttrSource(given.source, "is_inference"))
        install_guard(answer.make_guard(GuardBuilder.CONSTANT_MATCH))
        return ConstantVariable.create(given.example.is_inference())
    changes_mode = any("inference_mode" in name_of(node) for each in tx.output.tracers for node in each.graph.nodes)
    is_known = is_plain(fake) and not (owners or changes_mode or _CALLED_IN_INFERENCE_MODE.get() is None)
    return guarded_call(tx, _is_in_inference_mode) if is_known else None
