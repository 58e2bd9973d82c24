"""The FLOPs of a launch and the elements that it loads and stores, from its TTIR.

A count is unknown if it depends on anything but integer arguments and program ids, or if it takes more work than
`executions.py` allows. Masks are not evaluated, so padding counts.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from triton.backends.compiler import GPUTarget

from ..compat.triton_compiler import Specialization, specialize
from ..description.launch import Launch
from ..description.parameters import DataPtr, leaves
from . import op_effects as known
from .accesses import cache_key, entry_operands
from .executions import count_executions
from .op_effects import Access
from .points_to import find_effects
from .slicing import Slice, UnsliceableError, expand_calls
from .symbolic import call_without_memory
from .ttir import Module, Operation, read_module

# Each takes the two factors, and then the accumulator.
_DOTS = {"tt.dot", "tt.dot_scaled", "ttng.warp_group_dot", "ttng.tc_gen5_mma", "ttng.tc_gen5_mma_scaled"}
_WITHOUT_DOTS = {
    *(*known.MEMORY, *known.DISPLACING, *known.SHAPING, *known.REARRANGING, *known.COMBINING, *known.OPAQUE),
    *(*known.TERMINATORS, known.WARP_SPECIALIZE, known.PARTITIONS),
    *("tt.call", "scf.for", "scf.if", "scf.while", "cf.br", "cf.cond_br"),
}
_SHAPE = re.compile(r"<((?:\d+x)+)")
_ELEMENT_BITS = re.compile(r"[<x](?:[su]?i|b?f)(\d+)")
_CACHE_SIZE = 256

_Amounts = dict[Operation, int | None]  # for one execution of each operation


@dataclasses.dataclass(frozen=True)
class Costs:
    """Totals over the whole grid. None is unknown.

    The mappings have every operand that is a tensor. An element of a `data_ptr()` is a byte.
    """

    flops: int | None  # of the dots only, as PyTorch counts only matmuls and their kin
    loaded: Mapping[str, int | None]
    stored: Mapping[str, int | None]
    element_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict, compare=False)  # in bytes


@dataclasses.dataclass(frozen=True)
class _Model:
    """What the costs of all launches of one specialization have in common."""

    code: Slice
    operands: list[str]  # for each argument of the entry function
    flops: _Amounts
    traffic: Mapping[tuple[Access, str | None], _Amounts]  # in bytes; under None, through an address of unknown origin
    element_sizes: Mapping[str, int]


_models: collections.OrderedDict[str, _Model | None] = collections.OrderedDict()


def launch_costs(launch: Launch, target: GPUTarget) -> Costs:
    """The costs for just the numbers that `launch` holds. Its tensors are not looked at.

    Raises Triton's own error if the kernel does not compile with these arguments and options.
    """
    description = launch.description
    kernel, tensors = description.kernel.resolve(), description.tensors
    specialization = specialize(kernel, *call_without_memory(launch, lambda _: 0), target)
    addresses = [name for name in tensors if isinstance(description.operands[name], DataPtr)]
    key = cache_key(kernel, specialization) + repr(addresses)
    model = _models[key] = _models.pop(key) if key in _models else _make_model(specialization, addresses)
    if len(_models) > _CACHE_SIZE:
        _models.popitem(last=False)
    if model is None:
        return Costs(None, dict.fromkeys(tensors), dict.fromkeys(tensors))
    arguments = tuple(_integers(specialization, model.operands, addresses))
    counts = count_executions(model.code, arguments, tuple(launch.grid))

    def elements(access: Access, name: str) -> int | None:
        amounts = {**model.traffic.get((access, name), {}), **model.traffic.get((access, None), {})}
        size = _total(amounts, counts)
        return size and -(-size // model.element_sizes[name])

    loaded, stored = ({name: elements(access, name) for name in tensors} for access in (Access.READ, Access.WRITE))
    return Costs(_total(model.flops, counts), loaded, stored, model.element_sizes)


def _total(amounts: _Amounts, counts: Mapping[Operation, int | None]) -> int | None:
    total = 0
    for operation in amounts.keys() & counts.keys():
        amount, count = amounts[operation], counts[operation]
        if amount is None or count is None:
            return None
        total += amount * count
    return total


def _integers(specialization: Specialization, operands: list[str], addresses: Collection[str]) -> Iterator[int | None]:
    """The value of each argument of the entry function that is a known integer."""
    values = dict(leaf for item in specialization.arguments.items() for leaf in leaves(*item))
    for name, count in collections.Counter(operands).items():
        value = values[name]
        if count > 1:  # a descriptor
            yield from (None, *value.shape, *value.strides)
        else:
            yield value if isinstance(value, int) and name not in addresses else None


def _make_model(specialization: Specialization, addresses: Collection[str]) -> _Model | None:
    entries = list(entry_operands(specialization, addresses))
    operands = [name for name, _ in entries]
    pointers = [index for index, (_, is_address) in enumerate(entries) if is_address]
    try:
        module = expand_calls(read_module(specialization.generate_ttir()))
        flops, traffic = _flops(module), _traffic(module, operands, pointers)
        code = Slice(module, [operation for amounts in (flops, *traffic.values()) for operation in amounts])
    except UnsliceableError:
        return None
    arguments = module.functions[module.entry].regions[0][0].arguments
    sizes = {operands[index]: _element_size(module.types[arguments[index]]) or 1 for index in pointers}
    return _Model(code, operands, flops, traffic, sizes)


def _flops(module: Module) -> _Amounts:
    amounts: _Amounts = {}
    for operation in (each for function in module.functions.values() for each in function.walk()):
        if operation.name in _DOTS:
            amounts[operation] = _dot_flops(operation, module)
        elif _may_hide_a_dot(operation):
            amounts[operation] = None
    return amounts


def _dot_flops(dot: Operation, module: Module) -> int | None:
    left, _, accumulator = (_shape(module.types[value]) for value in dot.operands[:3])
    if dot.name.endswith("_scaled") and "lhs = " not in dot.text:
        return None
    packing = 2 if "lhs = e2m1" in dot.text else 1  # two values in a byte
    return 2 * math.prod(left) * packing * accumulator[-1]


def _may_hide_a_dot(operation: Operation) -> bool:
    name = operation.name
    is_known = name in _WITHOUT_DOTS or known.touches_no_memory(name) or known.stays_on_chip(name)
    return not is_known or "mma" in name or "mma" in operation.assembly


def _traffic(module: Module, operands: list[str], pointers: Iterable[int]) -> dict[tuple[Access, str | None], _Amounts]:
    reached = collections.defaultdict(set)
    for effect in find_effects(module, set(pointers)):
        if effect.access in (Access.READ, Access.WRITE):
            reached[effect.access, effect.operation].add(None if effect.argument is None else operands[effect.argument])
    traffic: dict[tuple[Access, str | None], _Amounts] = collections.defaultdict(dict)
    for (access, operation), names in reached.items():
        for name in names:
            is_certain = name is not None and len(names) == 1
            traffic[access, name][operation] = _bytes(operation, module) if is_certain else None
    return traffic


def _bytes(operation: Operation, module: Module) -> int | None:
    # The type of a descriptor of Triton 3.2 does not tell its block.
    if operation.name not in known.MEMORY or operation.name.startswith("tt.experimental_"):
        return None
    address, *others = (module.types[value] for value in operation.operands)
    rows = _shape(others[0]) if operation.name.endswith(known.TAKING_ROWS) else []
    size = _element_size(address)
    return size and size * math.prod([*rows, *_shape(address)])


def _shape(type_name: str) -> list[int]:
    """Of a block, or of the block that a pointer or a descriptor stands for."""
    found = _SHAPE.search(type_name)
    return [int(size) for size in found[1].split("x")[:-1]] if found else []


def _element_size(type_name: str) -> int | None:
    """The bytes of an element that a pointer, a block of pointers or a descriptor leads to."""
    if type_name.count("!tt.ptr") > 1:
        return 8
    found = _ELEMENT_BITS.search(type_name)
    return -(-int(found[1]) // 8) if found else None
