"""Loads a variant's artifact as a function of tensors. For a package this imports neither Dynamo nor Inductor."""

import importlib
import io
import itertools
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..compat.private import AOTIModelPackageLoader, increment_version, storage_address
from ..errors import ArtifactMismatchError, UncacheableError, explained
from ..runtime.storages import overlap
from .variant import StickyVariant

Tensors = Sequence[torch.Tensor]
Run = Callable[[Tensors], Tensors]


def load(variant: StickyVariant, data: bytes) -> Run:
    """Loads the artifact from the bytes that were checked: another process may replace the file at any time."""
    return _load_program(data) if variant.artifact.kind == "program" else _load_package(variant, data)


def _load_package(variant: StickyVariant, data: bytes) -> Run:
    index = torch.device(variant.device).index
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        Path(file.name).write_bytes(data)
        # A runner for one thread records no CUDA event, which would take as long as a launch.
        package = AOTIModelPackageLoader(file.name, "model", True, 1, -1 if index is None else index)
    lock = threading.Lock()
    check = _OverlapCheck(variant) if variant.mutated else None

    def run(inputs: Tensors) -> Tensors:
        if check is not None:
            check(inputs)
            # So that a backward which needs the old value notices.
            increment_version([inputs[index] for index in variant.mutated])
        with lock:
            return package.run(inputs)

    return run


def _load_program(data: bytes) -> Run:
    for ops in ("..ops.checks.assertions", "..ops.hop"):  # registers the ops that a program may name
        importlib.import_module(ops, __package__)
    module = torch.export.load(io.BytesIO(data)).module()

    def run(inputs: Tensors) -> Tensors:
        with torch.no_grad():
            return module.forward(*inputs)  # without the hook that would check each input's sizes again

    return run


class _OverlapCheck:
    """Refuses inputs of which a written one overlaps another. A package orders its accesses as if none did."""

    def __init__(self, variant: StickyVariant) -> None:
        self._paths, self._mutated = variant.input_paths, set(variant.mutated)
        self._known_disjoint: Any = None

    def __call__(self, inputs: Tensors) -> None:
        storages = list(map(storage_address, inputs))
        if len(set(storages)) == len(storages):
            return
        layouts = [(each.data_ptr(), each.shape, each.stride()) for each in inputs]
        if layouts == self._known_disjoint:
            return
        for written, other in itertools.product(self._mutated, range(len(inputs))):
            if written != other and storages[written] == storages[other] and overlap(inputs[written], inputs[other]):
                cause = f"The function writes `{self._paths[written]}`, which overlaps `{self._paths[other]}`."
                raise ArtifactMismatchError(explained(cause, "Pass the whole tensor, and take the views inside."))
        self._known_disjoint = layouts


def no_backward_error(name: str, path: str) -> UncacheableError:
    cause = f"`{path}` requires grad, but the sticky cache `{name}` holds no backward."
    return UncacheableError(explained(cause, "Call it under torch.no_grad(), or train in the `fallback` mode."))


class RaiseInBackward(torch.autograd.Function):
    """Makes the outputs depend on a weight, and raises in the backward pass.

    A module's weights require grad even in inference, so the error waits until a backward pass is really run.
    """

    @staticmethod
    def forward(ctx: Any, names: tuple[str, str], weight: torch.Tensor, outputs: Tensors) -> tuple[torch.Tensor, ...]:
        ctx.names = names
        return tuple(each.detach() for each in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise no_backward_error(*ctx.names)
