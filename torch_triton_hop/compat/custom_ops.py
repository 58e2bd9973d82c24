"""What PyTorch keeps of an op that was defined in Python, by `triton_op` or `custom_op`."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.triton import triton_ops_to_kernels
from torch._ops import OpOverload, OpOverloadPacket

from ..errors import KernelNotFoundError, TritonHopError, explained
from ..utils.patching import replace

OP_TYPES = (CustomOpDef, OpOverload, OpOverloadPacket)


def op_name(op: Any) -> str:
    """The `namespace::name` of any of OP_TYPES."""
    if isinstance(op, CustomOpDef):
        return op._qualname
    return op._qualified_op_name if isinstance(op, OpOverloadPacket) else op._schema.name


def names_triton_op(name: str) -> bool:
    return name in triton_ops_to_kernels


def is_triton_op(value: Any) -> bool:
    """Whether it is what `triton_op` returns."""
    return type(value) is CustomOpDef and value._qualname in triton_ops_to_kernels


def op_definition(name: str) -> CustomOpDef:
    if name not in OPDEFS:
        cause = f"The saved function calls the op {name}, which this process has not defined."
        raise KernelNotFoundError(explained(cause, "Import its module first."))
    return OPDEFS[name]


def traced_functions(name: str) -> list[Any] | None:
    """The op's functions that AOTAutograd runs. None for another kind of op."""
    op = OPDEFS.get(name)
    return None if op is None else [op._abstract_fn, _body_of(op), op._setup_context_fn, op._backward_fn]


def triton_op_body(name: str) -> Callable[..., Any] | None:
    """What a `triton_op` runs on real tensors. None for another op, or if some device has a kernel of its own."""
    op = OPDEFS.get(name)
    return op._init_fn if is_triton_op(op) and list(op._backend_fns) == [None] else None


def _body_of(op: CustomOpDef) -> Any:
    """A `triton_op` has wrapped it in a function of PyTorch's. Any other op's body runs only when the graph does."""
    return inspect.getclosurevars(op._init_fn).nonlocals.get("fn") if is_triton_op(op) else None


def patch_run_node(original_run: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo runs the body of each `triton_op` in place of a fake of the op's own, as AOTAutograd will do anyway."""

    def run_node(tracer: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node.target, (*OP_TYPES, types.FunctionType)) and not torch.compiler.is_exporting():
            with replace(CustomOpDef, "_abstract_fn", property(_get_fake, _set_fake)):  # the node may call any op
                return original_run(tracer, node, *args, **kwargs)
        return original_run(tracer, node, *args, **kwargs)

    return run_node


def _get_fake(op: CustomOpDef) -> Any:
    fake = vars(op)["_abstract_fn"]
    is_users = is_triton_op(op) and not any(cell.cell_contents is fake for cell in op._init_fn.__closure__ or ())
    return _body_or_fake(_body_of(op), fake) if is_users else fake


def _set_fake(op: CustomOpDef, fake: Any) -> None:
    vars(op)["_abstract_fn"] = fake


def _body_or_fake(body: Callable[..., Any], fake: Any) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return body(*args, **kwargs)
        except TritonHopError:
            raise
        except Exception:  # a backend that keeps the op whole does not need its body to run on fakes
            return fake(*args, **kwargs)

    return run
