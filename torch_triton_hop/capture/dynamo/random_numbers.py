"""Numbers from `random`. Dynamo draws them before the graph runs, and passes each as a tensor.

Arithmetic on them is done before the graph too, in Python, where nothing overflows or is rounded. Its result is one
more such tensor, so PyTorch's ops take it as they take a draw. Only a launch reads it as a symbolic number.
"""

import dataclasses
import operator
import random
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.source import RandomValueSource
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.tensor import UnspecializedPythonVariable
from torch._dynamo.variables.user_defined import call_random_fn

from ...compat.dynamo import (
    Handler,
    break_graph,
    call_builtin,
    get_items,
    is_exported,
    may_break_graph,
    reconstruct_call,
    type_of,
)
from ...errors import UnsupportedLaunchError, explained
from ...ops.hints import hint_of
from ...ops.symfloat import float_in, int_in
from ...utils.patching import replace
from ..values import example_in_graph
from .restart import break_at, call_location
from .scope import current_translator, is_in_scope

NUMBERS = (ConstantVariable, SymNodeVariable, UnspecializedPythonVariable)
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ARITHMETIC = (
    *(int, float, abs, round, min, max, pow, operator.neg, operator.invert, operator.not_),
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
    *(getattr(operator, f"__{prefix}{name}__") for name in _BINARY for prefix in ("", "i")),
)
_MOST_STEPS = 64  # Dynamo emits them recursively
WORD = 2**32
_UNSEEDED = "triton_hop_unseeded"  # on a generator: where the traced code has made it


@dataclasses.dataclass(frozen=True)
class _Computed(RandomValueSource):
    """Its index only tells it from others."""

    function: Any
    operands: tuple[Any, ...] = dataclasses.field(compare=False)  # sources and constants
    steps: int = dataclasses.field(compare=False)

    def reconstruct(self, codegen: Any) -> None:
        reconstruct_call(codegen, self.function, *self.operands)


def patch_handler_for_seeds(original_make_handler: Callable[..., Any]) -> Any:
    def make_handler(builtin: Any, types: Sequence[type], has_kwargs: bool) -> Any:
        original = original_make_handler(builtin, types, has_kwargs)
        tested = types[:1] if builtin is isinstance else types
        is_ours = UnspecializedPythonVariable in tested and all(issubclass(each, NUMBERS) for each in tested)
        if has_kwargs or not is_ours or builtin not in (isinstance, *_ARITHMETIC):
            return original

        def handle(tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
            if not is_in_scope():
                return original(tx, args, kwargs)
            if builtin is isinstance:
                return call_builtin(tx, builtin, ConstantVariable.create(args[0].raw_value), *args[1:])
            return call_on_draws(tx, builtin, args)

        return handle

    return staticmethod(make_handler)


def call_on_draws(tx: Any, function: Any, args: Sequence[Any]) -> VariableTracker:
    """For a pure function of numbers, of which at least one is random."""
    result = _before_the_graph(tx, function, args)
    return _in_the_graph(tx, function, args) if result is None else result


def patch_generator_state(original_call: Handler) -> Handler:
    """Dynamo runs these methods on the state that the generator has during tracing, so each call would get the same."""

    def call_method(generator: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        is_seeded = name == "seed" and _is_fixed_seed(args[0] if args else kwargs.get("a"))
        if (made_at := vars(generator).pop(_UNSEEDED, None)) is not None and not (is_seeded or name == "setstate"):
            break_at(tx, made_at, _differs_in_each_call("Random"))
        is_unknown = generator.source is not None and not tx.output.side_effects.is_modified(generator)
        if (name == "seed" and not is_seeded) or (is_unknown and name in ("shuffle", "sample", "getstate")):
            break_graph(_differs_in_each_call(name))
        return original_call(generator, tx, name, args, kwargs)

    return call_method


def patch_new_generator(original_init: Callable[..., None]) -> Callable[..., None]:
    """Without a seed, the graph breaks here only if the generator is used before it gets one."""

    def init(generator: Any, rand: Any = None, seed: Any = None, **kwargs: Any) -> None:
        if rand is None and not _is_fixed_seed(seed):
            if seed is not None and not seed.is_python_constant():
                break_graph(_differs_in_each_call("Random"))
            setattr(generator, _UNSEEDED, call_location(current_translator().output.current_tx))
        original_init(generator, rand, seed, **kwargs)

    return init


def patch_rebuilt_generator(original_reconstruct: Callable[..., None]) -> Callable[..., None]:
    """One that leaves the graph before it has a seed gets its own, and not the state from tracing."""

    def reconstruct(generator: Any, codegen: Any) -> None:
        if hasattr(generator, _UNSEEDED):
            return reconstruct_call(codegen, random.Random)
        return original_reconstruct(generator, codegen)

    return reconstruct


def _is_fixed_seed(seed: VariableTracker | None) -> bool:
    return seed is not None and seed.is_python_constant() and seed.as_python_constant() is not None


def _differs_in_each_call(name: str) -> UnsupportedLaunchError:
    cause = f"A graph cannot hold this call of `random.{name}`, whose effect differs from call to call."
    return UnsupportedLaunchError(explained(cause, "Call it outside, or allow a graph break."))


def patch_choice(original_call: Handler) -> Handler:
    """Among numbers of one type. Where the graph may break, a break here is better: it leaves a constant."""

    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        is_choice = variable.value is random.choice and len(args) == 1 and not may_break_graph(tx)
        if is_choice and (numbers := _as_constant_numbers(tx, args[0])) is not None:
            return call_random_fn(tx, random.choice, [numbers], kwargs)
        return original_call(variable, tx, args, kwargs)

    return call_function


def _as_constant_numbers(tx: Any, sequence: VariableTracker) -> VariableTracker | None:
    if type_of(sequence) is range and sequence.is_python_constant():
        return sequence if sequence.as_python_constant() else None
    items = [each.realize() for each in get_items(tx, sequence)] if type_of(sequence) in (list, tuple) else []
    is_known = all(
        isinstance(each, ConstantVariable | SymNodeVariable) and _example(each) is not None for each in items
    )
    if not is_known or set(map(type_of, items)) not in ({int}, {float}, {bool}):
        return None
    values = (each.evaluate_expr() if isinstance(each, SymNodeVariable) else each.value for each in items)
    return ConstantVariable.create(tuple(values))


def patch_wide_draw(original_wrap: Handler) -> Handler:
    """A tensor cannot hold every seed of 64 bits. Only the type of the example matters."""
    return lambda builder, value: original_wrap(builder, _narrowed(value) if is_drawn(builder) else value)


def patch_apply_for_wide_draw(original_apply: Handler) -> Handler:
    """The tensor becomes an argument of the Function's op, even if only a launch uses the number."""

    def call_apply(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        for each in filter(is_drawn, (*args, *kwargs.values())):
            if (argument := each.as_proxy().node.meta.get("grapharg")) is not None:
                argument.source = _Computed(each.source.random_call_index, _narrowed, (each.source,), 1)
        return original_apply(variable, tx, args, kwargs)

    return call_apply


def patch_backward_for_draws(original_trace: Handler) -> Handler:
    """Where the graph may not break, the error makes it an eager backward. An exported program has no backward."""

    def trace_backward_graph(variable: Any, tx: Any, *args: Any) -> Any:
        count = len(tx.output.random_calls)
        traced = original_trace(variable, tx, *args)
        if len(tx.output.random_calls) > count and not is_exported(tx.output):
            cause = "A backward draws a number from `random`, which a graph would draw during the forward."
            break_graph(UnsupportedLaunchError(explained(cause, "Draw it in the forward, and keep it on `ctx`.")))
        return traced

    return trace_backward_graph


def random_number(tx: Any, holder: UnspecializedPythonVariable) -> VariableTracker:
    """The symbolic number. A seed may be too wide for one tensor, so it enters the graph in two halves."""
    if type(holder.raw_value) is bool:
        return call_builtin(tx, operator.ne, _read(tx, holder), ConstantVariable.create(0))
    if type(holder.raw_value) is not int or not is_drawn(holder):
        return _read(tx, holder)
    high, low = halves_of(tx, holder)
    return call_builtin(tx, operator.add, call_builtin(tx, operator.mul, high, ConstantVariable.create(WORD)), low)


def halves_of(tx: Any, holder: UnspecializedPythonVariable) -> list[VariableTracker]:
    """The symbolic quotient and remainder of a random integer by `WORD`."""
    operands = [holder, ConstantVariable.create(WORD)]
    return [_read(tx, _computed(tx, each, operands)) for each in (operator.floordiv, operator.mod)]


def as_symbolic(tx: Any, values: Sequence[Any]) -> list[VariableTracker]:
    return [random_number(tx, each) if type(each) is UnspecializedPythonVariable else each for each in values]


def _read(tx: Any, holder: VariableTracker) -> VariableTracker:
    """In the graph that has the tensor, so that a forward and its backward can share the number."""
    output, proxy = tx.output, holder.as_proxy()
    number_in = float_in if example_in_graph(proxy).is_floating_point() else int_in
    with replace(output, "tracers", output.tracers[: output.tracers.index(proxy.tracer) + 1]):
        return wrap_fx_proxy(tx, output.create_proxy("call_function", number_in, (proxy,), {}))


def _before_the_graph(tx: Any, function: Any, args: Sequence[Any]) -> VariableTracker | None:
    """None unless the operands are known by then, and the result has the same type for every draw."""
    if (
        any(each.source is None and not isinstance(each, ConstantVariable) for each in args)
        or _steps(args) > _MOST_STEPS
    ):
        return None
    kinds = {type(_example(each)) for each in args}
    if not kinds <= {int, float, bool} or (function in (min, max) and len(kinds) > 1):
        return None
    try:
        is_number = type(function(*map(_example, args))) in (int, float, bool)
        return _computed(tx, function, args) if is_number else None
    except (ArithmeticError, TypeError, ValueError):
        return None


def _in_the_graph(tx: Any, function: Any, args: Sequence[Any]) -> VariableTracker:
    """Not every op of PyTorch takes a symbolic number without a value, so a graph break is safer."""
    if may_break_graph(tx):
        cause = f"The result of `{function.__name__}` on this random number cannot be computed before the graph runs."
        break_graph(UnsupportedLaunchError(explained(cause, "Combine it with no size and no number from a tensor.")))
    return call_builtin(tx, function, *as_symbolic(tx, args))


def _computed(tx: Any, function: Any, args: Sequence[Any]) -> VariableTracker:
    operands = tuple(ConstantVariable.create(each.value) if each.is_python_constant() else each.source for each in args)
    source = _Computed(-1 - len(tx.output.unspec_variable_map), function, operands, _steps(args))
    return VariableBuilder(tx, source).wrap_unspecialized_primitive(function(*map(_example, args)))


def is_drawn(owner: Any) -> bool:
    return isinstance(owner.source, RandomValueSource)


def _steps(args: Sequence[Any]) -> int:
    return 1 + sum(getattr(each.source, "steps", 0) for each in args)


def _example(number: Any) -> Any:
    if isinstance(number, SymNodeVariable):
        return hint_of(number.sym_num)
    return number.value if isinstance(number, ConstantVariable) else number.raw_value


def _narrowed(value: Any) -> Any:
    return (value + 2**63) % 2**64 - 2**63 if type(value) is int else value
