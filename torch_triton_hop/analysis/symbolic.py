"""The analysis of a launch in a graph, where tensors have no address and numbers may be symbolic."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError

from ..compat.triton_compiler import Specialization, specialize
from ..compat.triton_language import compilable
from ..description.address import Address
from ..description.descriptors import make_descriptor
from ..description.launch import Call, Launch
from ..description.parameters import Constant, DataPtr, Descriptor, Operand, Scalar, parameter_name
from ..errors import UnsupportedLaunchError, explained
from .accesses import Accesses, Reason, find_accesses
from .integer_uses import compared_integers, inspected_parameters
from .op_effects import Access

# A value from each class that Triton compiles to different TTIR: i32, i64, u64, and 1, which becomes a constant.
_CLASSES = _INT32, _INT64, _UINT64, _ONE = 3, 2**31 + 3, 2**63 + 3, 1
_SOME_ADDRESS = 2**40
_SOME_CONSTEXPRS = 1, 2, 64

# Each inspected integer multiplies the cases by four. So only a few are varied, unless no guard can hold the others.
_VARIED_BY_CHOICE, _VARIED_AT_MOST = 2, 4


@dataclasses.dataclass(frozen=True)
class Varying:
    """An operand that has the value `example` now, and may have any other of its type later."""

    example: int | bool
    symbol: Any = None  # the symbolic integer, if comparing it makes a guard


def covering_accesses(launches: Iterable[Launch], target: GPUTarget) -> Accesses:
    """The accesses of all the launches, which are one call under different configs, for any `Varying` values.

    If the kernel inspects many integers, some get a guard on their class instead.
    A case that does not compile raises when it is launched, and so touches nothing. If none compiles, this raises.
    """
    search, assumed = _Search(target), list[Reason]()
    for launch in launches:
        for each in _with_constexprs(launch):
            search.cover(each)
        assumed += _reads_of_all(launch) if numeric_constexprs(launch) else ()
    if not search.found:
        raise search.failures[0]
    return Accesses.union([*search.found, Accesses(tuple(assumed), (), axes=frozenset())])


def numeric_constexprs(launch: Launch) -> dict[str, Any]:
    """The constexprs that come from tensors and are no bools, so that the analysis can only sample their values."""
    values = launch.constexprs()
    return {name: each for name, each in values.items() if type(getattr(each, "example", each)) is not bool}


def _reads_of_all(launch: Launch) -> list[Reason]:
    """No description holds reads, so no launch can check them."""
    code = compilable(launch.description.kernel.resolve()).fn.__code__
    place = "some value of a constexpr", code.co_filename, code.co_firstlineno
    return [Reason(Access.READ, name, *place) for name in launch.description.tensors]


def _with_constexprs(launch: Launch) -> list[Launch]:
    """The launch with some likely values for its constexprs that come from tensors. A launch checks any other."""
    if not (names := [name for name, each in numeric_constexprs(launch).items() if isinstance(each, Varying)]):
        return [launch]
    kernel = launch.description.kernel.resolve()
    fixed = {name: each.value for name, each in launch.description.parameters.items() if isinstance(each, Constant)}
    limits = compared_integers(kernel, fixed)
    values = {*_SOME_CONSTEXPRS, *(each for at in limits for each in (at - 1, at, at + 1, 2 ** at.bit_length()))}
    return [launch.with_operands(dict.fromkeys(names, value)) for value in sorted(values)]


class _Search:
    def __init__(self, target: GPUTarget) -> None:
        self.found: list[Accesses] = []
        self.failures: list[Exception] = []
        self._target = target
        self._varying: dict[str, Varying] = {}

    def cover(self, launch: Launch) -> None:
        varying = self._varying = {name: each for name, each in launch.operands.items() if isinstance(each, Varying)}
        ints = {name: each for name, each in varying.items() if type(each.example) is not bool}
        examples = {name: each.example for name, each in ints.items()}
        general = {name: _INT32 if value == 1 else value for name, value in examples.items()}
        is_general = self._try(launch, general)
        if not ints:
            return
        others = [examples, *(dict.fromkeys(ints, value) for value in (_INT32, _INT64, _ONE))]
        compiled = [self._try(launch, values) for values in others if values != general]
        if is_general or any(compiled):
            # If the general case does not compile, the kernel depends on the classes in a way that no source shows.
            self._cover_mixes(launch, general, _inspected(launch, ints) if is_general else ints)

    def _cover_mixes(self, launch: Launch, general: Mapping[str, int], inspected: Mapping[str, Varying]) -> None:
        varied = _to_vary(inspected)
        fixed = {name: _class_of(each.symbol) for name, each in inspected.items() if name not in varied}
        for classes in itertools.product(_CLASSES, repeat=len(varied)) if varied else ():
            self._try(launch, {**general, **fixed, **dict(zip(varied, classes, strict=True))})

    def _try(self, launch: Launch, ints: Mapping[str, int]) -> bool:
        """Analyses the launch with these integers, and each value of its bools. Returns whether it compiles."""
        count, launch = len(self.found), launch.with_operands(ints)
        bools = {name: each.example for name, each in launch.operands.items() if isinstance(each, Varying)}
        for truths in itertools.product(*((each, not each) for each in bools.values())):
            self._analyze(launch.with_operands(dict(zip(bools, truths, strict=True))))
        return len(self.found) > count

    def _analyze(self, launch: Launch) -> None:
        try:
            self.found.append(self._with_numbers(launch_accesses(launch, self._target), launch))
        except (CompilationError, RuntimeError) as failure:  # the second if MLIR finds the TTIR invalid
            self.failures.append(failure)

    def _with_numbers(self, accesses: Accesses, launch: Launch) -> Accesses:
        """Only the call that is being traced has first accesses, and only those that its own numbers decide."""
        unknown = {name for name, each in self._varying.items() if each.symbol is None}
        numbers = {
            name: each for name, each in launch.operands.items() if isinstance(each, int) and name not in unknown
        }
        is_traced = all(launch.operands[name] == each.example for name, each in self._varying.items())
        first = (each.given(numbers) for each in accesses.first if is_traced)
        return dataclasses.replace(accesses, first=frozenset(filter(None, first)))


def _inspected(launch: Launch, ints: Mapping[str, Varying]) -> dict[str, Varying]:
    description = launch.description
    constants = description.call_arguments(lambda *_: None).flattened()
    parameters = inspected_parameters(description.kernel.resolve(), constants, frozenset(map(parameter_name, ints)))
    return {name: each for name, each in ints.items() if parameter_name(name) in parameters}


def _to_vary(inspected: Mapping[str, Varying]) -> list[str]:
    unguardable = [name for name, each in inspected.items() if each.symbol is None]
    if len(unguardable) > _VARIED_AT_MOST:
        cause = f"The kernel may inspect the types of {', '.join(unguardable)}, which all come from tensors."
        raise UnsupportedLaunchError(explained(cause, "Pass the tensors, and load the numbers in the kernel."))
    others = [name for name in inspected if name not in unguardable]
    return [*unguardable, *others][: max(len(unguardable), _VARIED_BY_CHOICE)]


def _class_of(value: Any) -> int:
    """The member of `_CLASSES` that Triton treats like this integer. The comparisons guard a symbolic one."""
    if value == 1:
        return _ONE
    if -(2**31) <= value < 2**31:
        return _INT32
    return _INT64 if value < 2**63 else _UINT64


def specialization_of(launch: Launch, target: GPUTarget) -> Specialization:
    """What Triton would compile. `launch` holds numbers only: for a tensor, the low bits of its address."""
    call = call_without_memory(launch, lambda name: launch.operands[name] + launch.offsets.get(name, 0))
    return specialize(launch.description.kernel.resolve(), *call, target)


def launch_accesses(launch: Launch, target: GPUTarget) -> Accesses:
    """The accesses for just the numbers that `launch` holds. Its tensors are not looked at, and count as aligned."""
    description = launch.description
    addresses = [name for name, operand in description.operands.items() if isinstance(operand, DataPtr)]
    return find_accesses(description.kernel.resolve(), call_without_memory(launch, lambda _: 0), target, addresses)


def call_without_memory(launch: Launch, low_bits: Callable[[str], int]) -> Call:
    """The kernel's arguments, with a made-up address that ends in `low_bits(operand)` for each tensor."""

    def placeholder(name: str, operand: Operand) -> Any:
        if isinstance(operand, Scalar):
            return launch.operands[name]
        if isinstance(operand, Descriptor):
            return make_descriptor(operand, Address(0, operand.dtype), launch.descriptors[name])
        address = _SOME_ADDRESS + low_bits(name)
        return address if isinstance(operand, DataPtr) else Address(address, operand.dtype)

    return launch.description.call_arguments(placeholder)
