"""Functionalization of the tensors that are kept in place. Their functional value is always their ref.

So the traced graph reads and writes them in program order, with nothing to show that order. ordering.py adds it.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._subclasses.functional_tensor import FunctionalTensor, PythonFunctionalizeAPI
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from ...compat.private import OpOverload, current_graph_task_id, storage_address
from ..address_table import address_table
from ..bases import base_of, byte_offset, find_base, functionalizing, restore_eager_strides, update
from ..eager_backward import eager_backward
from ..hop import PLANNED, redispatch
from .operators import borrow, call, keep, release, settle, store
from .partitioning import RECOMPUTED, SAVED_UNCHECKED
from .schemas import written_by

_REF, _COPIED_INPUT = "_triton_hop_ref", "_triton_hop_copied_input"


def is_kept(base: torch.Tensor | None) -> bool:
    return hasattr(base, _REF)


@keep.py_functionalize_impl
def keep_in_place(ctx: Any, tensors: Iterable[torch.Tensor], reported: bool = False, **options: bool) -> None:
    bases = list({id(base): base for base in map(base_of, tensors)}.values())
    for base in bases:
        if is_kept(base):
            store_in_ref(ctx, base)
        else:
            restore_eager_strides(ctx, base)
            setattr(base, _REF, ctx.unwrap_tensors(base))
        if reported:
            update(ctx, base, getattr(base, _REF))
    with ctx.redispatch_to_next():
        keep([getattr(base, _REF) for base in bases], **options)


@settle.py_functionalize_impl
def _settle(ctx: Any, tensors: Sequence[torch.Tensor]) -> None:
    for base in filter(is_kept, map(base_of, tensors)):
        store_in_ref(ctx, base)


@release.py_functionalize_impl
def _release(ctx: Any, tensors: Sequence[torch.Tensor]) -> None:
    _settle(ctx, tensors)
    bases = list(filter(is_kept, map(base_of, tensors)))
    # Copying an input back bumps its version, and that of the inputs in its storage, after they have been saved.
    bumped = {storage_address(getattr(base, _REF)) for base in bases if hasattr(base, _COPIED_INPUT)}
    for base in bases:
        if hasattr(base, _COPIED_INPUT):
            with functionalizing(ctx), torch.no_grad():
                copy = base.new_empty_strided(base.shape, base.stride()).copy_(base)
            update(ctx, base, ctx.unwrap_tensors(copy))
            delattr(base, _REF)
            delattr(base, _COPIED_INPUT)
        elif (
            is_kept(base) and storage_address(getattr(base, _REF)) in bumped and (node := _node_of(getattr(base, _REF)))
        ):
            node.meta[SAVED_UNCHECKED] = True


class _SameValue(torch.autograd.Function):
    """Another functional tensor with the same value. Unlike a clone, it has the input's strides and its ref."""

    @staticmethod
    def forward(ctx: Any, given: FunctionalTensor) -> FunctionalTensor:
        return FunctionalTensor.to_functional(given.from_functional())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def patch_fresh_input(original_fresh: Callable[..., Any]) -> Callable[..., Any]:
    """Some changed inputs are copied back after the graph. If one has a gradient, AOTAutograd traces a clone of it."""

    def maybe_to_fresh_input(index: int, given: Any, metadata: Any) -> Any:
        is_copied = PLANNED.get() and index in metadata.mutated_inp_runtime_indices
        if not (is_copied and isinstance(given, FunctionalTensor) and metadata.input_info[index].mutates_data):
            return original_fresh(index, given, metadata)
        fresh = _SameValue.apply(given) if metadata.input_info[index].requires_grad else given
        setattr(fresh, _COPIED_INPUT, True)
        return fresh

    return maybe_to_fresh_input


def store_in_ref(ctx: Any, base: torch.Tensor) -> None:
    """Stores the base's value in its ref, if an op has made it a new one and not stored that."""
    ref, value = getattr(base, _REF), ctx.unwrap_tensors(base)
    if storage_address(value) != storage_address(ref):
        with ctx.redispatch_to_next():
            store(ref, value)
        update(ctx, base, ref)


def is_given_to_this_backward(ctx: Any, base: torch.Tensor) -> bool:
    """Whether a backward pass is being traced, and has this base from the forward or as a gradient.

    The caller may hold it too, and a second backward finds what the first has left in it.
    """
    if current_graph_task_id() < 0 or (mode := get_proxy_mode()) is None:
        return False
    if not mode.tracer.graph.find_nodes(op="placeholder")[-1].name.startswith("tangents"):
        return False  # the backward of a subgraph computes its forward again
    if (node := _node_of(ctx.unwrap_tensors(base))) is None:
        return False
    is_saved = node.meta.get("partitioner_tag") == "is_forward" and node.meta.get("recompute") not in RECOMPUTED
    return is_saved or (node.op == "placeholder" and node.name.startswith("tangents"))


def _node_of(value: torch.Tensor) -> torch.fx.Node | None:
    slot = None if (mode := get_proxy_mode()) is None else get_proxy_slot(value, mode.tracer, None)
    return None if slot is None else slot.proxy.node


def patch_functional_dispatch(original_dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Has an ordinary in-place op store its result at once in a tensor that is kept in place."""

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def run(args: Any, kwargs: Any) -> Any:
            return original_dispatch(mode, op, types, args, kwargs)

        if op is address_table:
            return run(_on_refs(PythonFunctionalizeAPI(mode), *args), kwargs)
        if op is eager_backward:
            return _call_eager_backward(PythonFunctionalizeAPI(mode), *args)
        written = _written_by(op, args, kwargs or {})
        if not (kept := [each for each in written if is_kept(find_base(each))]):
            return run(args, kwargs)
        if _needs_real_views(op, (args, kwargs), kept):
            return _call_on_refs(PythonFunctionalizeAPI(mode), op, args, kwargs or {}, written)
        return _run_and_store(PythonFunctionalizeAPI(mode), run, (args, kwargs), kept)

    return dispatch


def _on_refs(ctx: Any, tensors: Sequence[Any], offsets: Sequence[Any], *options: Any) -> tuple[Any, ...]:
    """The arguments of a table of addresses, with each view given as an offset from its ref."""
    bases = [None if each is None else base_of(each) for each in tensors]
    for base in bases:
        if base is not None:
            keep_in_place(ctx, [base], escapes=True)
    entries = zip(tensors, bases, offsets, strict=True)
    return (
        bases,
        [offset + (0 if view is None else byte_offset(ctx, view, base)) for view, base, offset in entries],
        *options,
    )


def _call_eager_backward(ctx: Any, key: str, tensors: Sequence[torch.Tensor], *numbers: Any) -> Any:
    for each in tensors:
        keep_in_place(ctx, [each])
    return ctx.wrap_tensors(redispatch(ctx, call, str(eager_backward), key, tensors, *numbers))


def _written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not isinstance(op, OpOverload) or not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    written = written_by(op, args, kwargs)
    return list({id(each): each for each in written if isinstance(each, FunctionalTensor)}.values())


def _needs_real_views(op: Any, arguments: Any, written: list[torch.Tensor]) -> bool:
    """Whether the op writes a storage that another of its operands lies in. No guard says where in it they lie.

    An op that returns what it writes, such as `add_`, allows no partial overlap. For any other op, PyTorch also
    misplaces a written view whose dtype is not that of its base.
    """
    if any(each.alias_info for each in op._schema.returns):
        return False
    bases = {id(each): base for each in pytree.tree_leaves(arguments) if is_kept(base := find_base(each))}
    storages = {key: storage_address(getattr(base, _REF)) for key, base in bases.items()}
    counts = collections.Counter(storages.values())
    return any(counts[storages[id(each)]] > 1 or each.dtype != base_of(each).dtype for each in written)


def _call_on_refs(ctx: Any, op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[torch.Tensor]) -> Any:
    for each in written:
        keep_in_place(ctx, [each])
    _settle(ctx, [each for each in pytree.tree_leaves((args, kwargs)) if is_kept(find_base(each))])
    result = redispatch(ctx, call, str(op), *args, **kwargs)
    for base in map(base_of, written):
        update(ctx, base, getattr(base, _REF), is_hidden=False)
    return ctx.wrap_tensors(result) if op._schema.returns else None


def _run_and_store(ctx: Any, run: Callable[..., Any], arguments: Any, written: list[torch.Tensor]) -> Any:
    """Runs the op on a tensor of its own for each written view, so that nothing else of the ref is computed."""
    for view in written:
        store_in_ref(ctx, base_of(view))
    # Inductor cannot store through a view of another dtype. There the op makes a new value of the whole base.
    views = [each for each in written if each.dtype == base_of(each).dtype]
    borrowed = {id(view): ctx.wrap_tensors(redispatch(ctx, borrow, view)) for view in views}
    result = run(*_substituted(arguments, borrowed))
    for view in views:
        redispatch(ctx, store, view, borrowed[id(view)])
    for view in written:
        base = base_of(view)
        if id(view) in borrowed:
            update(ctx, base, getattr(base, _REF), is_hidden=False)
        store_in_ref(ctx, base)
    return _substituted(result, {id(borrowed[id(view)]): view for view in views})


def _substituted(values: Any, by_identity: dict[int, Any]) -> Any:
    return pytree.tree_map(lambda each: by_identity.get(id(each), each), values)
