"""The ops that stand for memory in a functional graph.

A tensor that is *kept in place* has one node for good, its *ref*, which is an address and not a value. Each op that
touches a ref takes the token of the one before it, as `after`, and those that write return the next token.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from ...compat.higher_order_ops import never_eliminate
from ...compat.private import (
    DispatchKey,
    FakeTensorMode,
    OpOverload,
    TorchDispatchModeKey,
    current_graph_task_id,
    get_dispatch_mode,
)
from ..eager_backward import eager_backward
from ..fake_memos import forget_values
from ..hop import PluginOperator, new_token, redispatch, trace_call
from ..strides import allocate_like
from .schemas import written_by


def _define(implementation: Callable[..., Any], fake: Callable[..., Any] | None = None) -> PluginOperator:
    """A higher-order op, because PyTorch allows no custom op to return an alias without saying which view it is."""
    op = PluginOperator(f"triton_hop{implementation.__name__}")
    op.py_impl(DispatchKey.CompositeExplicitAutograd)(implementation)
    op.py_impl(FakeTensorMode)(functools.partial(_on_fakes, fake or implementation))
    op.py_impl(ProxyTorchDispatchMode)(functools.partial(trace_call, op))
    return op


def _on_fakes(implementation: Callable[..., Any], mode: FakeTensorMode, /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return implementation(*args, **kwargs)


def _keep(
    tensors: Sequence[torch.Tensor], escapes: bool = False, reported: bool = False, adjoins: bool = False
) -> None:
    """Asks for the tensors, which may overlap, to be kept in place. ordering.py takes it out of the graph.

    `escapes`: a kernel may know their addresses. `reported`: AOTAutograd is told that they change.
    `adjoins`: an offset that a kernel loads may lead from them into others with this mark.
    """


def _settle(tensors: Sequence[torch.Tensor]) -> None:
    """Stores the value of each tensor that is kept in place in its ref. Functionalization takes it out."""


def _release(tensors: Sequence[torch.Tensor]) -> None:
    """As `settle`, at the end of the forward."""


def _claim(value: torch.Tensor, serial: int, after: Any = None) -> torch.Tensor:
    """A ref with this value, which shares memory with nothing. `serial` keeps two from being merged."""
    return _like(value).copy_(value)


def _like(value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return allocate_like(value, value.stride())


def _load(ref: torch.Tensor, after: Any = None) -> torch.Tensor:
    """The value that the ref has now. It is no copy, so it holds only until the next write."""
    has_state = ref.is_leaf and (ref.requires_grad or vars(ref))  # which an eager backward may use
    return ref if has_state and current_graph_task_id() >= 0 else ref.detach()


def _borrow(view: torch.Tensor, after: Any = None) -> torch.Tensor:
    """As `load`, for the op whose result is stored in this view next. It seems a copy, so that op may overwrite it."""
    return view.detach()


def _store(view: torch.Tensor, value: torch.Tensor, after: Any = None) -> torch.Tensor:
    view.data.copy_(value)  # AOTAutograd bumps the version where eager does
    return new_token()


def _fake_store(view: torch.Tensor, value: torch.Tensor, after: Any = None) -> torch.Tensor:
    forget_values(get_dispatch_mode(TorchDispatchModeKey.FAKE), [view])
    return new_token()


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an ordinary op as it is, on loads. So it writes their refs, and finds its operands overlap as in eager.

    For an op without a result it returns a token. A tracer would drop a call that nothing can depend on.
    """
    if op_named(name) is not eager_backward:
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda each: each.data, (args, kwargs))  # as in `store`
    result = op_named(name)(*args, **kwargs)
    return result if op_named(name)._schema.returns else new_token()


def _fake_call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    result, op = _call(name, *args, **kwargs), op_named(name)
    written = args[1] if op is eager_backward else written_by(op, args, kwargs)
    forget_values(get_dispatch_mode(TorchDispatchModeKey.FAKE), [each for each in written if each is not None])
    return result


def op_named(name: str) -> OpOverload:
    return operator.attrgetter(name)(torch.ops)


def _fence(refs: Sequence[torch.Tensor], writes: bool, needs: Sequence[Any] = (), after: Any = None) -> torch.Tensor:
    """Comes after each earlier load of the refs and after `needs`, and before each later load.

    `writes`: the ops around it may change the refs, and do not only need them in order.
    """
    return new_token()


def _finish(refs: Sequence[torch.Tensor], after: Any = None) -> None:
    """Uses the last token, and the refs whose addresses a kernel may have known until now."""


keep, settle, release = _define(_keep), _define(_settle), _define(_release)
fence, call, finish = _define(_fence), _define(_call, _fake_call), _define(_finish)
load = _define(_load, lambda ref, after=None: ref.detach())
claim, borrow, store = _define(_claim, _like), _define(_borrow, _like), _define(_store, _fake_store)

for _op in (keep, settle, release, finish):
    never_eliminate(_op)


def keeps_in_place(graph: torch.fx.Graph) -> bool:
    """For a functional graph."""
    return bool(graph.find_nodes(op="call_function", target=finish))


def _pass_through(op: PluginOperator, ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a graph that is functionalized a second time, as a decomposed program is for a package."""
    return ctx.wrap_tensors(redispatch(ctx, op, *args, **kwargs))


for _op in (claim, load, borrow, store, call, fence, finish):
    _op.py_functionalize_impl(functools.partial(_pass_through, _op))
