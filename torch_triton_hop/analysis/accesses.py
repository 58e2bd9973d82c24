"""The analysis of one specialization of a kernel, in terms of operand names."""

import collections
import dataclasses
import linecache
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver

from ..compat.private import get_cache_invalidating_env_vars
from ..compat.triton_compiler import HOPPER, Specialization, specialize
from ..description import constants
from ..description.kernel_id import KernelId
from ..description.launch import Call
from ..description.parameters import leaves
from ..description.source_hash import SourceHash
from .first_accesses import FirstAccess, find_first_accesses
from .grid_axes import AXES, axes_read
from .op_effects import REPORTING, Access
from .points_to import find_effects
from .ttir import Operation, read_module

_OFFSETS = (Access.INDEX, Access.OFFSET)
_CACHE_SIZE = 4096
_cache: collections.OrderedDict[str, "Accesses"] = collections.OrderedDict()

# A `caches.store.Store` while the plugin is installed. That needs torch, and the analysis does not.
disk: Any = None


@dataclasses.dataclass(frozen=True)
class Reason:
    """One operation that may access an operand's memory."""

    access: Access
    operand: str | None  # None for an address of unknown origin
    operation: str
    file: str
    line: int

    def __str__(self) -> str:
        subject = "an address of unknown origin" if self.operand is None else f"`{self.operand}`"
        source = linecache.getline(self.file, self.line).strip()
        return f"{subject} may be {self.access.value} by {self.operation} at {self.file}:{self.line}: {source}"


@dataclasses.dataclass(frozen=True)
class Accesses:
    reasons: tuple[Reason, ...]
    operations: tuple[str, ...]  # the name of each TTIR operation
    offsets: frozenset[tuple[str, str]] = frozenset()  # a tensor operand, and a number that goes into an offset from it
    axes: frozenset[int] = AXES  # of the grid, about which it may ask
    first: frozenset[FirstAccess] = frozenset()

    @classmethod
    def union(cls, parts: Iterable["Accesses"]) -> "Accesses":
        parts = list(parts)
        reasons = dict.fromkeys(reason for part in parts for reason in part.reasons)
        operations = tuple(name for part in parts for name in part.operations)
        offsets = frozenset(pair for part in parts for pair in part.offsets)
        axes = frozenset(axis for part in parts for axis in part.axes)
        return cls(tuple(reasons), operations, offsets, axes, frozenset(each for part in parts for each in part.first))

    def encode(self) -> Any:
        reasons = [[each.access.value, *dataclasses.astuple(each)[1:]] for each in self.reasons]
        return reasons, self.operations, sorted(self.offsets), sorted(self.axes), sorted(self.first, key=repr)

    @classmethod
    def decode(cls, data: Any) -> "Accesses":
        reasons, operations, offsets, axes, first = data
        reasons = tuple(Reason(Access(access), *rest) for access, *rest in reasons)
        first = frozenset(FirstAccess(name, tuple(offset), tuple(condition)) for name, offset, condition in first)
        return cls(reasons, tuple(operations), frozenset(map(tuple, offsets)), frozenset(axes), first)

    def operands(self, access: Access) -> frozenset[str]:
        return frozenset(each.operand for each in self.reasons if each.access is access and each.operand is not None)

    @property
    def untracked(self) -> bool:
        """Whether some access involves memory that a graph cannot tie to an operand."""
        return any(each.operand is None or each.access is Access.ESCAPE for each in self.reasons)

    @property
    def untracked_reads_only(self) -> bool:
        """Whether there are such accesses, and all are plain reads. A wait is none: no operand would record it."""
        kinds = {each.access for each in self.reasons if each.operand is None or each.access is Access.ESCAPE}
        return kinds == {Access.READ}

    @property
    def reports(self) -> bool:
        return not REPORTING.isdisjoint(self.operations)


def target_for(device: Any) -> GPUTarget:
    """The GPU to compile for. A kernel can branch on it, so it is the real one if the device is a GPU."""
    if device is None or device.type in ("cpu", "meta"):
        return HOPPER
    return driver.active.get_current_target()


def find_accesses(kernel: Any, call: Call, target: GPUTarget, addresses: Collection[str] = ()) -> Accesses:
    """What the kernel may access in this call. Analyses each specialization once.

    `addresses` are the integer operands that stand for tensors.

    Raises Triton's own error if the kernel does not compile with these arguments and options.
    """
    specialization = specialize(kernel, call.args, call.kwargs, target)
    key = cache_key(kernel, specialization) + repr(addresses)
    if (found := _cache.get(key)) is None:
        found = _cache[key] = _kept_or_analyzed(kernel, specialization, addresses, key)
        if len(_cache) > _CACHE_SIZE:
            _cache.popitem(last=False)
    return found


def _kept_or_analyzed(kernel: Any, specialization: Specialization, addresses: Collection[str], key: str) -> Accesses:
    """Goes through the store on disk, if the result is sure to be the same in another process."""
    survey = SourceHash(kernel, *specialization.source.constants.values())
    # For a stand-in, Triton answers a kernel's questions about its target from whatever GPU this process has.
    asks_this_machine = specialization.target is HOPPER and survey.mentions("target_info", "driver")
    store = disk  # another thread may uninstall the plugin meanwhile
    if store is None or not survey.is_complete or asks_this_machine:
        return _analyze(specialization, addresses)
    key += repr((survey.digest, survey.places, specialization.target is HOPPER, get_cache_invalidating_env_vars()))
    if (kept := store.get(key)) is not None:
        return Accesses.decode(kept)
    found = _analyze(specialization, addresses)
    store.put(key, found.encode())
    return found


def cache_key(kernel: Any, specialization: Specialization) -> str:
    source, code = specialization.source, kernel.fn.__code__
    values = {path: _constant_key(value) for path, value in source.constants.items()}
    place = code.co_filename, code.co_firstlineno  # reasons cite lines
    return repr((KernelId.of(kernel), place, source.signature, values, specialization.options, specialization.target))


def _constant_key(value: Any) -> Any:
    try:
        return constants.encode(value)
    except TypeError:
        return value


def _analyze(specialization: Specialization, addresses: Collection[str]) -> Accesses:
    module = read_module(specialization.generate_ttir())
    entries = list(entry_operands(specialization, addresses))
    operands = [name for name, _ in entries]
    arguments = module.functions[module.entry].regions[0][0].arguments
    assert len(operands) == len(arguments), "Triton passes arguments in an unknown way"
    code = specialization.source.fn.fn.__code__

    def reason(access: Access, argument: int | None, operation: Operation) -> Reason:
        location = operation.location or (code.co_filename, code.co_firstlineno)
        return Reason(access, None if argument is None else operands[argument], operation.name, *location)

    effects = find_effects(module, {index for index, (_, is_address) in enumerate(entries) if is_address})
    # The hardware keeps each offset into a host descriptor within its tensor.
    bounded = {index for index, value in enumerate(arguments) if "tensordesc" in module.types[value]}
    effects = [each for each in effects if each.access not in _OFFSETS or each.argument not in bounded]
    reasons = dict.fromkeys(
        reason(each.access, each.argument, each.operation) for each in effects if each.number is None
    )
    pairs = ((each.argument, each.number) for each in effects)
    offsets = frozenset((operands[at], operands[by]) for at, by in pairs if at is not None and by is not None)
    operations = [operation for function in module.functions.values() for operation in function.walk()]
    axes = frozenset(axis for operation in operations for axis in axes_read(operation))
    names = tuple(each.name for each in operations)
    return Accesses(tuple(reasons), names, offsets, axes, find_first_accesses(module, entries))


def entry_operands(specialization: Specialization, addresses: Collection[str]) -> Iterator[tuple[str, bool]]:
    """For each argument of the TTIR function, its operand, and whether it points to that operand's memory."""
    for parameter, types in specialization.source.signature.items():
        if types == "constexpr":
            continue
        values = leaves(parameter, specialization.arguments[parameter])
        for (name, value), (_, type_name) in zip(values, leaves(parameter, types), strict=True):
            if type_name.startswith("tensordesc"):
                yield name, True
                yield from [(name, False)] * (len(value.shape) + len(value.strides))
            elif type_name != "constexpr":
                yield name, hasattr(value, "data_ptr") or name in addresses
