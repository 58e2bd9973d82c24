"""`triton_hop_mutation`, `triton_hop_functional` and `triton_hop_in_place`, and how they are traced.

All take the description's text, then `grid`, `arguments` (the operands by name) and `tma_descriptor_metadata`.
In the functional op each tensor argument is a whole base, and `views` says where in it the kernel's pointer is.
It returns the new value of each written base. Its `serial` only keeps two equal launches from being merged.
The in-place op takes bases too, but writes them where they are, and returns a token (see in_place/operators.py).
In a graph that has no guards, the mutation op also takes `traced` (see ops/checks/launch_layouts.py) and `keeps_alive`.
In one that `fx_wrapper` makes it takes whole buffers, with `offsets` and, if it is autotuned, the views' `layouts`.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.fx.experimental.proxy_tensor import (
    ProxyTorchDispatchMode,
    disable_proxy_modes_tracing,
    get_proxy_mode,
    track_tensor_tree,
)

from ..compat.features import EXPORT
from ..compat.higher_order_ops import never_eliminate
from ..compat.private import (
    AutoDispatchBelowAutograd,
    CachedTorchDispatchMode,
    CachingTorchDispatchMode,
    DispatchKey,
    FakeTensorMode,
    HigherOrderOperator,
    TorchDispatchModeKey,
    TransformType,
    are_functorch_transforms_active,
    current_transform,
    get_dispatch_mode,
    is_fake,
)
from ..description.launch import Description, Launch
from ..runtime.batched import is_example
from ..runtime.entry import run_launch
from ..runtime.subclasses import refuse_transformed
from .address_table import address_table
from .checks.assert_layout import assert_copied_as_traced, assert_outer_strides
from .checks.launch_layouts import check_in_place, laid_out_as_traced, layouts_of
from .fake_memos import forget_launched_values, forget_tracked_values
from .strides import allocate_like


class PluginOperator(HigherOrderOperator):
    def __init__(self, name: str) -> None:
        super().__init__(name, cacheable=True)
        self.py_impl(DispatchKey.Autograd)(self._hide_from_autograd)
        self.fallthrough(DispatchKey.Conjugate)  # a kernel gets the memory as it is
        self.fallthrough(DispatchKey.Negative)
        for mode in (CachingTorchDispatchMode, CachedTorchDispatchMode):  # selective activation checkpointing
            self.py_impl(mode)(self._under_checkpoint)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if are_functorch_transforms_active() and current_transform().key() != TransformType.Functionalize:
            return self._hide_from_transform(*args, **kwargs)  # here, because `grad` wraps all that it dispatches
        return super().__call__(*args, **kwargs)

    def _hide_from_autograd(self, /, *args: Any, **kwargs: Any) -> Any:
        """Autograd does not see an eager launch either."""
        with AutoDispatchBelowAutograd():
            return self(*args, **kwargs)

    def _under_checkpoint(self, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A policy tags a traced op. Otherwise "saving" would skip the op when recomputing, and so lose its writes."""
        if get_proxy_mode() is None and get_dispatch_mode(TorchDispatchModeKey.FUNCTIONAL) is None:
            return self(*args, **kwargs)
        return mode.__torch_dispatch__(self, [], args, kwargs)

    def _hide_from_transform(self, /, *args: Any, **kwargs: Any) -> Any:
        """As in eager, a launch under `torch.func` works only on tensors that the transform has not wrapped."""
        pytree.tree_map_only_(torch.Tensor, refuse_transformed, (args, kwargs))
        with current_transform().lower():
            return self(*args, **kwargs)


class LaunchOperator(PluginOperator):
    def __call__(self, description: str, /, **values: Any) -> Any:
        return super().__call__(description, **values)


class MutationOperator(LaunchOperator):
    def _hide_from_transform(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_batched(kwargs):
            return super()._hide_from_transform(*args, **kwargs)
        if (mode := get_proxy_mode()) is not None and mode.pre_dispatch:  # such a graph holds the vmap itself
            return HigherOrderOperator.__call__(self, *args, **kwargs)
        return self.functorch_table[TransformType.Vmap](current_transform(), *args, **kwargs)


def _is_batched(values: Mapping[str, Any]) -> bool:
    return any(map(is_example, values["arguments"].values()))


mutation = MutationOperator("triton_hop_mutation")
functional = LaunchOperator("triton_hop_functional")
in_place = LaunchOperator("triton_hop_in_place")

never_eliminate(mutation)

HAS_LAUNCHED = "triton_hop_has_launched"  # on the tracer of a graph without guards

# True while a backend compiles a graph in which Dynamo saw a launch, though that may since have been removed as dead.
COMPILING_LAUNCHES = contextvars.ContextVar("COMPILING_LAUNCHES", default=False)
# True while a backend compiles a graph whose inputs and outputs a launch may write before its backward runs.
LAUNCH_MAY_FOLLOW = contextvars.ContextVar("LAUNCH_MAY_FOLLOW", default=False)
# True while AOTAutograd traces a graph in which in_place/planning.py has marked what is kept in place.
PLANNED = contextvars.ContextVar("PLANNED", default=False)
# While a package is built: takes an autotuned op, and gives the description and values for its chosen config.
CONFIGURING: contextvars.ContextVar[Callable[..., tuple[str, dict[str, Any]]] | None] = contextvars.ContextVar(
    "CONFIGURING", default=None
)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    """Gives one of the variables above a value until the end of a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@dataclasses.dataclass(frozen=True)
class Base:
    """One allocation of the eager program, as the functional op sees it."""

    operands: list[str]  # that point into it
    strides: Sequence[Any]  # in eager, which is what the kernel counts on
    written: bool


def op_values(launch: Launch) -> dict[str, Any]:
    """The keyword arguments of the mutation op."""
    values = {"grid": launch.grid, "arguments": launch.operands, "tma_descriptor_metadata": launch.descriptors}
    return {**values, "offsets": launch.offsets} if launch.offsets else values


def read_launch(description: str, values: Mapping[str, Any]) -> Launch:
    """The launch that the arguments of either op stand for."""
    views = values.get("views", {})
    offsets = values.get("offsets") or {name: view["offset"] for name, view in views.items()}
    parsed = Description.from_text(description)
    layouts = {} if parsed.tuning is None else layouts_in(values)  # a plain launch needs only addresses
    return Launch(parsed, values["grid"], values["arguments"], values["tma_descriptor_metadata"], offsets, layouts)


def layouts_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """By operand, the layout of the user's view, where the op holds a base and something can ask for the view."""
    views = values.get("views", {})
    return values.get("layouts") or {name: view["layout"] for name, view in views.items() if "layout" in view}


def read_bases(description: str, values: Mapping[str, Any]) -> list[Base]:
    """The functional op's bases, in the order of their numbers.

    Only `views` tells which operands share a base: the compiler may merge tensors that eager keeps apart.
    """
    views, writes = values["views"], set(Description.from_text(description).writes)
    operands: dict[int, list[str]] = {}
    for name, view in views.items():
        operands.setdefault(view["base"], []).append(name)
    groups = [operands[index] for index in sorted(operands)]
    return [Base(names, views[names[0]]["strides"], any(name in writes for name in names)) for names in groups]


def written_bases(description: str, values: Mapping[str, Any]) -> list[Base]:
    """The bases whose new values the functional op returns, in the order of its results."""
    return [base for base in read_bases(description, values) if base.written]


@mutation.py_impl(DispatchKey.CompositeExplicitAutograd)
def _mutate(description: str, **values: Any) -> None:
    with laid_out_as_traced(Description.from_text(description), values) as arguments:
        run_launch(read_launch(description, {**values, "arguments": arguments}))


@in_place.py_impl(DispatchKey.CompositeExplicitAutograd)
def _launch_in_place(description: str, **values: Any) -> torch.Tensor:
    launch = read_launch(description, values)
    for name, view in values["views"].items():
        if "dtype" in view:
            check_in_place(launch.description, name, launch.operands[name], view)
    run_launch(launch)
    return new_token()


def new_token() -> torch.Tensor:
    """On no real device: Inductor leaves a node with tensors on two devices out of its CUDA graphs."""
    return torch.empty(0, device="meta")


@in_place.py_impl(FakeTensorMode)
def _fake_token(mode: FakeTensorMode, description: str, **values: Any) -> torch.Tensor:
    forget_launched_values(mode, read_launch(description, values))
    with mode:
        return new_token()


@mutation.py_impl(FakeTensorMode)
def _fake_mutation(mode: FakeTensorMode, description: str, **values: Any) -> None:
    forget_launched_values(mode, read_launch(description, values))


@functional.py_impl(FakeTensorMode)
def _fake_results(mode: FakeTensorMode, description: str, **values: Any) -> tuple[torch.Tensor, ...]:
    written = written_bases(description, values)
    with mode:
        return tuple(allocate_like(values["arguments"][base.operands[0]], base.strides) for base in written)


def redispatch(ctx: Any, op: PluginOperator, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the op on the values of functional tensors."""
    args, kwargs = ctx.unwrap_tensors((args, kwargs))
    with ctx.redispatch_to_next():
        return op(*args, **kwargs)


def trace_call(op: PluginOperator, mode: ProxyTorchDispatchMode, /, *args: Any, **kwargs: Any) -> Any:
    if op is mutation:
        written = Description.from_text(args[0]).writes
        assert_copied_as_traced(mode, [kwargs["arguments"][name] for name in written])
    with disable_proxy_modes_tracing():
        # The rule of vmap would fix the batch size of a loop, which an exported program can leave open.
        is_left_open = op is mutation and _is_batched(kwargs) and all(map(is_fake, _tensors_in(kwargs)))
        results = None if is_left_open else op(*args, **kwargs)
        if op is mutation:  # torch.compile functionalizes it before it gets here
            kwargs = _without_guards(read_launch(args[0], kwargs), kwargs, mode)
    proxy = mode.tracer.create_proxy("call_function", op, *pytree.tree_map(mode.tracer.unwrap_proxy, (args, kwargs)))
    proxy.node.meta["val"] = None  # export wants one on each node of a subgraph, and None is not tracked
    return track_tensor_tree(results, proxy, constant=None, tracer=mode.tracer)


def _tensors_in(values: Mapping[str, Any]) -> list[torch.Tensor]:
    return [each for each in values["arguments"].values() if isinstance(each, torch.Tensor)]


def _without_guards(launch: Launch, values: dict[str, Any], mode: ProxyTorchDispatchMode) -> dict[str, Any]:
    """The arguments of a launch that export or `make_fx` leaves in its graph as it is."""
    EXPORT.require()
    forget_tracked_values(launch, mode.tracer.tensor_tracker)
    setattr(mode.tracer, HAS_LAUNCHED, True)
    if "traced" not in values:
        assert_outer_strides(mode.tracer, launch)
    values = {"traced": layouts_of(launch.description, launch.operands), **values}
    addressed = _addressed(mode) if launch.description.untracked else []
    return {**values, "keeps_alive": addressed} if addressed else values


def _addressed(mode: ProxyTorchDispatchMode) -> list[torch.fx.Proxy]:
    """The tensors whose addresses may have been stored so far. A graph frees each tensor after its last use."""
    launches = mode.tracer.graph.find_nodes(op="call_function", target=mutation)
    storers = [node for node in launches if Description.from_text(node.args[0]).untracked]
    storers += mode.tracer.graph.find_nodes(op="call_function", target=address_table)
    operands = dict.fromkeys(operand for node in storers for operand in node.all_input_nodes)
    return [torch.fx.Proxy(node, mode.tracer) for node in operands if isinstance(node.meta.get("val"), torch.Tensor)]


for _op in (mutation, functional, in_place):
    _op.py_impl(ProxyTorchDispatchMode)(functools.partial(trace_call, _op))
