"""Captures launches that run as plain Python on fake or traced tensors: export, `make_fx`, a `triton_op`'s body."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
import triton.language as tl
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import guard_or_false
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import MockTensor

from ...compat.dynamo import break_graph
from ...compat.modes import has_modes, has_tracing_mode
from ...compat.private import (
    InstructionTranslator,
    TorchDispatchModeKey,
    TracingContext,
    are_functorch_transforms_active,
    dispatch_modes,
    get_current_node,
    get_dispatch_mode,
)
from ...compat.triton_descriptors import DESCRIPTOR_TYPES, descriptor_kind
from ...description.address import Address
from ...description.constants import make_tuple
from ...description.launch import Call, Launch
from ...errors import UnsupportedLaunchError, explained, located
from ...legacy_tma import UntypedMemory
from ...ops.distances import start_in_bytes
from ...ops.graph_utils import note_hidden_launch
from ...ops.hints import SYMBOLIC
from ...ops.hop import mutation, op_values, setting
from ...ops.vmap.rule import check_batch
from ...runtime.batched import is_example, whole_batch
from ...runtime.eager_launch import add_shortcut, launch_eagerly
from ...runtime.subclasses import NullAddress, base_of, is_wrapper, refuse_transformed, wrapper_error
from ...utils.user_code import users_line
from ..async_compile import start_compiling
from ..binaries import call_of_kernel, warmed_up
from ..descriptor_checks import check_descriptor
from ..dynamo.launch_result import UnknownKernel, returns_kernel
from ..launch import describe_launch
from ..marked_numbers import MarkedNumber, arguments_for
from ..run_wrappers import check_kernel_is_unwrapped, check_nothing_is_skipped
from ..tuning.state import note_launched
from ..tuning.variants import describe_tuned_launch, run_only_config
from ..values import (
    DeferredField,
    Stride,
    TracedDescriptor,
    TracedNumber,
    TracedTensor,
    example_of,
    specialized,
    typed_address,
)
from .counting import run_counted
from .data_ptr import AddressOf, as_traced, check_no_address_is_lost, traced_address

# By the id of a real tensor that the traced code holds: the fake that stands for it.
FAKES_BY_ID: ContextVar[Mapping[int, torch.Tensor]] = ContextVar("stand_ins", default=types.MappingProxyType({}))

_SHOWN_TO_MODES = ContextVar("shown_to_modes", default=False)

is_on = False  # the wrappers below stay in place between two frames of `backend="triton_hop"`, and do nothing then


def patch_run_when_traced(original_run: Callable[..., Any]) -> Callable[..., Any]:
    def run_eagerly(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return launch_eagerly(original_run, kernel, *arguments_for(original_run, args, kwargs))

    @functools.wraps(original_run)
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup"):
            if not (has_modes() and _warms_up_traced_values(kernel, Call(args, kwargs))):
                return run_eagerly(kernel, *args, **kwargs)
            with _at_users_line():
                return warmed_up(_NonStrictTracer(), kernel, Call(args, kwargs), _is_misaligned)
        is_batched = are_functorch_transforms_active() and any(map(_is_batched, Call(args, kwargs).flattened()))
        if not (is_batched or (is_on and has_modes())):
            add_shortcut(run)
            return run_eagerly(kernel, *args, **kwargs)
        if not (is_batched or _becomes_op()):
            return run_counted(run_eagerly, _at_users_line()(_describe), kernel, Call(args, kwargs))
        with _at_users_line():
            check_kernel_is_unwrapped(kernel)
            check_nothing_is_skipped(original_run)
            check_no_address_is_lost()
        if isinstance(kernel, Autotuner) and len(kernel.configs) == 1:
            kernel.best_config = kernel.configs[0]
            return run_only_config(kernel, *args, **kwargs)
        if isinstance(kernel, Autotuner) and get_current_node() is not None:
            note_launched(InstructionTranslator.current_tx(), kernel)
        with _at_users_line():
            _record(launch := _describe(kernel, Call(args, kwargs)))
        return UnknownKernel() if returns_kernel(launch) else None

    return run


def patch_grid_of_binary(original_getitem: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(original_getitem)
    def __getitem__(binary: Any, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> None:
            with _at_users_line():
                call = call_of_kernel(_NonStrictTracer(), binary, args, kwargs)
            binary.src.fn.run(*call.args, grid=grid, warmup=False, **call.kwargs)

        return launch if _is_tracing() else original_getitem(binary, grid)

    return __getitem__


def patch_descriptor_checks(original_post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(original_post_init)
    def __post_init__(descriptor: Any) -> None:
        if not (has_modes() or are_functorch_transforms_active()):  # the quick test, for eager code
            return original_post_init(descriptor)
        is_traced = _is_tracing() and type(descriptor.base) is not Address and not _has_null_address(descriptor)
        if not (is_traced or (are_functorch_transforms_active() and _is_batched(descriptor))):
            return original_post_init(descriptor)
        with _at_users_line():
            traced = read_traced(descriptor)
            check_descriptor(traced, _is_misaligned(traced.base))

    return __post_init__


def wrapped(kernel: Any) -> Any:
    """The result of `wrap_triton`. A tracer needs no wrapper, since `run` records every launch."""
    return _Wrapped(kernel) if _a_mode_takes_our_ops() else kernel


class _Wrapped:
    """What `wrap_triton` returns under a mode such as `DebugMode`, which then sees the launch as an op."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        with setting(_SHOWN_TO_MODES, True):
            return self._kernel.run(*args, **kwargs)


def _a_mode_takes_our_ops() -> bool:
    modes = [each for each in dispatch_modes() if not each.is_infra_mode()]
    return bool(modes) and all(each.supports_higher_order_operators for each in modes)


def read_traced(value: Any) -> Any:
    return _NonStrictTracer().read(value)


@contextlib.contextmanager
def _at_users_line() -> Iterator[None]:
    """Dynamo adds it to the errors that it passes on. Nothing else would."""
    try:
        yield
    except UnsupportedLaunchError as error:
        error.args = (located(str(error), users_line()),)
        if (node := get_current_node()) is not None and isinstance(node.target, types.FunctionType):
            break_graph(error)  # Dynamo runs the rules of a Function under `torch.func`, which eager can do instead
        raise


def _is_tracing() -> bool:
    return is_on and has_tracing_mode()


def _warms_up_traced_values(kernel: Any, call: Call) -> bool:
    is_ours = any(type(base_of(each)) is Address for each in call.flattened())
    return _is_tracing() and not (isinstance(kernel, Autotuner) or is_ours or _only_infers_shapes())


def _is_misaligned(tensor: TracedTensor) -> bool:
    return guard_or_false((start_in_bytes(tensor.example) + example_of(tensor.offset)) % 16 != 0)


def _becomes_op() -> bool:
    """For a launch under a dispatch mode."""
    return (_is_tracing() and not _only_infers_shapes()) or _SHOWN_TO_MODES.get()


def _is_batched(argument: Any) -> bool:
    """Whether it stands for an example of a `vmap`. Only our op can launch on that, in eager too."""
    base = base_of(argument)
    base = base.address if isinstance(base, UntypedMemory) else base
    return is_example(base.tensor if isinstance(base, AddressOf) else base)


def _only_infers_shapes() -> bool:
    """Whether a FakeTensorMode is on for its own sake. No graph is made then, and `data_ptr()` is a plain number."""
    is_functional = get_dispatch_mode(TorchDispatchModeKey.FUNCTIONAL) is not None
    return not (is_functional or get_proxy_mode() or TracingContext.try_get() or torch.compiler.is_exporting())


def _has_null_address(descriptor: Any) -> bool:
    return type(descriptor.base) is UntypedMemory and _only_infers_shapes()


def _describe(kernel: Any, call: Call) -> Launch:
    if isinstance(kernel, Autotuner):
        return describe_tuned_launch(_NonStrictTracer(), kernel, call)[0]
    return describe_launch(_NonStrictTracer(), kernel, call)


def _record(launch: Launch) -> None:
    if (node := get_current_node()) is not None:  # Dynamo is running an op on fakes, to learn its outputs
        note_hidden_launch(node, launch)
        start_compiling(launch)
    if torch.compiler.is_exporting():
        check_batch(launch)
    mutation(launch.description.to_text(), **op_values(launch))


def _read_tensor(tensor: torch.Tensor, dtype: Any, offset: Any = 0) -> TracedTensor:
    tensor = FAKES_BY_ID.get().get(id(tensor), tensor)
    if is_wrapper(memory := whole_batch(tensor)):
        raise wrapper_error(type(memory))
    refuse_transformed(memory)
    return TracedTensor(tensor, tensor, dtype, offset)


class _NonStrictTracer:
    own_scratch = True  # a call of triton.set_allocator in the traced function will not be repeated
    may_break = False

    def read(self, value: Any) -> Any:
        value = as_traced(value)
        if isinstance(value, MarkedNumber):
            return self._read_marked(value)
        if isinstance(value, SYMBOLIC):
            return TracedNumber(value, value)
        if isinstance(value, tl.constexpr):
            return tl.constexpr(specialized(self.read(value.value)))
        if isinstance(value, torch.Tensor):
            return _read_tensor(value, value.dtype)
        if isinstance(value, AddressOf):
            return _read_tensor(value.tensor, None, self.read(value.offset))
        if isinstance(value, NullAddress):
            raise wrapper_error(value.kind)
        if isinstance(value, UntypedMemory) and isinstance(as_traced(value.address), AddressOf | NullAddress):
            return dataclasses.replace(self.read(value.address), dtype=value.dtype, untyped=True)
        if isinstance(value, tuple | list):
            items = [self.read(item) for item in value]
            return items if isinstance(value, list) else make_tuple(items, getattr(value, "_fields", None))
        if (kind := descriptor_kind(type(value))) is not None:
            return self._read_descriptor(value, kind)
        if hasattr(value, "data_ptr") and hasattr(value, "dtype") and not isinstance(value, Address | MockTensor):
            return typed_address(self.read(traced_address(value)), value.dtype, type(value))
        return value

    def _read_marked(self, marked: MarkedNumber) -> Any:
        if not marked.is_stride:
            return self.read(marked.unmarked)
        number = marked.number
        return TracedNumber(number, number, is_stride=True) if isinstance(number, SYMBOLIC) else Stride(number)

    def _read_descriptor(self, descriptor: Any, kind: str) -> TracedDescriptor:
        fields = {name: self.read(getattr(descriptor, name)) for name in DESCRIPTOR_TYPES[kind].__dataclass_fields__}
        base = fields.pop("base")
        if not isinstance(base, TracedTensor) or base.dtype is None:
            cause = "A TMA descriptor was made from an address whose tensor is not known."
            remedy = "Call `tensor.data_ptr()` inside the traced code."
            raise UnsupportedLaunchError(explained(cause, remedy))
        return TracedDescriptor(base, fields, kind)

    def constant(self, value: Any) -> Any:
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        return getattr(owner, name, None)

    def assign(self, owner: Any, name: str, value: Any) -> None:
        setattr(owner, name, value)

    def items(self, value: Any) -> list[Any] | None:
        return list(value) if isinstance(value, tuple | list) else None

    def entry(self, mapping: Any, key: str) -> Any:
        return mapping[key]

    def call(self, function: Any, arguments: Mapping[str, Any]) -> Any:
        return function(dict(arguments))

    def code(self, function: Any) -> types.CodeType | None:
        return function.__code__ if isinstance(function, types.FunctionType) else None

    def deferred(self, example: Any, place: tuple[str, str, str]) -> DeferredField:
        return DeferredField(example)
