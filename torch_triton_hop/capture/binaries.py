"""Compiled kernels in traced code: `binary = kernel.warmup(...)`, and `binary[grid](...)`. Knows nothing of Dynamo.

A warm-up is made for real while tracing, so that the code can read the binary's registers. A launch of a binary becomes
an ordinary launch of its kernel, with the constants and options that the binary was compiled for.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import mangle_type

from ..compat.private import disable_current_modes
from ..compat.triton_binary import operand_types, options_of
from ..compat.triton_language import compilable
from ..description.address import Address
from ..description.constants import make_tuple
from ..description.descriptors import make_descriptor
from ..description.launch import Call
from ..description.parameters import Descriptor, dtype_name
from ..errors import UnsupportedLaunchError, explained
from ..ops.hints import hint_of
from ..runtime.binary import warm_up
from ..runtime.no_data import RUN_KEYWORDS
from .launch import bind, read_kernel
from .operands import descriptor_fields
from .values import RUN_IT_EAGERLY, TracedDescriptor, TracedNumber, TracedTensor, Tracer, specialized

_SOME_ADDRESS = 2**40


def is_warm_up(tracer: Tracer, call: Call) -> bool:
    return "warmup" in call.kwargs and bool(specialized(tracer.read(call.kwargs["warmup"])))


def warmed_up(tracer: Tracer, jitted: Any, call: Call, is_misaligned: Callable[[TracedTensor], bool]) -> Any:
    """The result of `jitted.run(..., warmup=True)`, under guards on all by which Triton chooses a binary."""
    kernel = read_kernel(tracer, jitted)
    kwargs = {name: each for name, each in call.kwargs.items() if name not in RUN_KEYWORDS}
    bind(kernel, call := Call(call.args, kwargs).map(tracer.read))
    at_run_time = {each.name for each in compilable(kernel).params if not each.is_constexpr}

    def real(name: str, value: Any) -> Any:
        return _stand_in(value, is_misaligned) if name in at_run_time else specialized(value)

    args = tuple(map(real, [*kernel.arg_names, *kernel.arg_names[-1:] * len(call.args)], call.args))
    kwargs = {name: real(name, each) for name, each in call.kwargs.items()}
    try:
        with disable_current_modes():
            binary = warm_up(kernel, Call(args, kwargs))
    except Exception as error:  # the traced code may catch it
        raise UnsupportedLaunchError(
            explained(f"The warm-up fails: {error!r}", "Fix the kernel or the call.")
        ) from error
    if binary is not None:  # so that its attributes stay as they are while it is traced
        with contextlib.suppress(OutOfResources):
            binary._init_handles()
    return binary


def _stand_in(value: Any, is_misaligned: Callable[[TracedTensor], bool] | None = None) -> Any:
    """A real argument of the same type. With `is_misaligned`, Triton also specializes the two alike."""
    if isinstance(value, tuple):
        return make_tuple((_stand_in(each, is_misaligned) for each in value), getattr(value, "_fields", None))
    if isinstance(value, TracedDescriptor):
        fields = {**descriptor_fields(value), **{name: _hints(value.fields[name]) for name in ("shape", "strides")}}
        return make_descriptor(Descriptor(dtype_name(value.base.dtype), value.kind), _stand_in(value.base), fields)
    if isinstance(value, TracedTensor):
        address = _SOME_ADDRESS + bool(is_misaligned and is_misaligned(value))
        return address if value.dtype is None else Address(address, value.dtype)
    if not isinstance(value, TracedNumber):
        return value
    number, hint = value.example, hint_of(value.example, unknown=2)
    if is_misaligned is not None and type(hint) is int and hint_of(number) is not None:
        _guard_class(number)
    return hint


def _guard_class(number: Any) -> None:
    """Each test of a symbolic integer makes a guard."""
    if number != 1:
        bool(number % 16 == 0)
        bool(-(2**31) <= number < 2**31)


def _hints(sizes: Sequence[Any]) -> list[Any]:
    return list(map(_stand_in, sizes))


def call_of_kernel(tracer: Tracer, binary: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """The arguments with which the binary's kernel does what `binary[grid](*args, **kwargs)` does."""
    source = binary.src
    if any(name != "stream" or tracer.read(each) is not None for name, each in kwargs.items()):
        _refuse("is given a stream")
    if not isinstance(source, ASTSource) or len(args) != len(source.fn.arg_names):
        _refuse("is not given one argument for each parameter of a jitted function")
    if (options := options_of(binary)) is None:
        _refuse("has options that a graph cannot store")
    passed = {
        name: tracer.constant(source.constants[index,]) if source.signature[name] == "constexpr" else each
        for index, (name, each) in enumerate(zip(source.fn.arg_names, args, strict=True))
    }
    _check_types(source, {name: each for name, each in passed.items() if source.signature[name] != "constexpr"}, tracer)
    # A parameter such as `num_stages` is also an option if it is passed by keyword.
    count = next((index for index, name in enumerate(passed) if name in options), len(passed))
    options = {name: tracer.constant(each) for name, each in options.items()}
    return Call(tuple(passed.values())[:count], {**options, **dict(list(passed.items())[count:])})


def _check_types(source: ASTSource, passed: dict[str, Any], tracer: Tracer) -> None:
    """A binary takes its arguments for what it was compiled for, whereas a kernel goes by what they are."""
    types = operand_types(source)
    for name, value in Call((), passed).map(tracer.read).by_operand(source.fn).items():
        known = types.get(name)
        may_narrow = isinstance(value, TracedNumber) and known is not None and known.name in ("i64", "u64")
        if known is None or not (
            known.is_annotated or (mangle_type(_stand_in(value)) == known.name and not may_narrow)
        ):
            _refuse(f"was compiled for another type of `{name}` than it may be given")


def _refuse(what: str) -> NoReturn:
    raise UnsupportedLaunchError(explained(f"A compiled kernel {what}.", f"Launch the kernel itself. {RUN_IT_EAGERLY}"))
