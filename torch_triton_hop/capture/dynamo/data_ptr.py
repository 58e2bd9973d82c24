"""What traced code can learn from a `data_ptr()`, though the graph's tensors have no memory yet.

The address of a graph input is a symbolic integer, so Dynamo guards just what is asked of it. A tensor that the graph
makes will lie in an allocation of its own: its address is aligned, not null, and no other tensor's. An exported
graph has no guards, so it takes the same for granted of its inputs, and checks that when it runs.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables import ConstantVariable, TensorVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import DimDynamic, free_unbacked_symbols, guard_or_false

from ...compat.dynamo import UnknownInteger, break_graph, call_builtin, is_exported, may_break_graph, type_of
from ...compat.private import Mod, OpOverload, OpOverloadPacket, PythonMod, storage_address
from ...description.launch import Launch
from ...errors import UnsupportedLaunchError, explained
from ...ops.checks.assertions import allocation_alignment, assert_address
from ...ops.distances import byte_distance, fixed_distance, start_in_bytes
from ...ops.graph_utils import launches_of
from ...ops.strides import is_strided_fake
from ...ops.symfloat import int_in
from ...runtime.batched import refuse_address_of_example
from ...runtime.subclasses import is_wrapper, wrapper_error
from ..values import TracedTensor, example_in_graph, example_of
from .address_tables import as_tensor
from .random_numbers import NUMBERS, as_symbolic
from .variables import DataPtrVariable

_IN_PLACE = {operator.iadd: operator.add, operator.isub: operator.sub, operator.ior: operator.or_}
_IN_PLACE |= {operator.iand: operator.and_, operator.imod: operator.mod}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_ON_LOW_BITS = (operator.or_, operator.mod, operator.and_)
_MIXING = (operator.mod, operator.and_, operator.floordiv, operator.mul, operator.rshift, operator.lshift, operator.xor)
_OPERATORS = {*_IN_PLACE, *_IN_PLACE.values(), *_COMPARISONS, *_MIXING, operator.neg, operator.not_, bool, int, hash}


class _LowBits(UnknownInteger, VariableTracker):
    """A number made from addresses, as by `a | b`, that is known only modulo `modulus`."""

    def __init__(self, number: VariableTracker, modulus: int, tensors: Sequence[Node] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.number, self.modulus, self.tensors = number, modulus, tensors

    def python_type(self) -> type:
        return int


_ADDRESSES = (DataPtrVariable, _LowBits)


def patch_builtin_handler(original_make_handler: Callable[..., Any]) -> Any:
    """Takes over Dynamo's handling of arithmetic in which an address takes part.

    Dynamo makes a handler for each builtin and each list of tracker types.
    """

    def make_handler(builtin: Any, types: Sequence[type], has_kwargs: bool) -> Any:
        has_address = any(issubclass(each, _ADDRESSES) for each in types)
        is_arithmetic = all(issubclass(each, (*_ADDRESSES, *NUMBERS)) for each in types)
        original = original_make_handler(builtin, types, has_kwargs)
        if builtin is operator.add and set(types) == {DataPtrVariable, TensorVariable}:
            return _add_to_tensor
        if has_kwargs or not (has_address and is_arithmetic and builtin in _OPERATORS):
            return original

        def handle(tx: Any, args: list[VariableTracker], kwargs: Any) -> VariableTracker:
            numbers = as_symbolic(tx, args)
            if all(type_of(each) is int for each in numbers):
                return _compute(tx, _IN_PLACE.get(builtin, builtin), numbers)
            return original(tx, args, kwargs)

        return handle

    return staticmethod(make_handler)


def _add_to_tensor(tx: Any, args: list[VariableTracker], kwargs: Any) -> VariableTracker:
    tensors = (as_tensor(tx, each) if isinstance(each, DataPtrVariable) else each for each in args)
    return call_builtin(tx, operator.add, *tensors)


def _compute(tx: Any, op: Any, args: list[VariableTracker]) -> VariableTracker:
    """The result of an operator on addresses and integers. Breaks the graph if it cannot be known yet."""
    if op in (int, hash) and len(args) == 1:
        return args[0]
    if op in (operator.add, operator.sub):
        address, other = args[::-1] if op is operator.add and isinstance(args[1], _ADDRESSES) else args
        if isinstance(address, DataPtrVariable) and not isinstance(other, _ADDRESSES):
            return DataPtrVariable(address.from_tensor, offset=call_builtin(tx, op, address.offset, other))
    exact = [_exact(tx, each) for each in args]
    if all(each is not None for each in exact):
        return call_builtin(tx, op, *exact)
    result = _compute_in_low_bits(tx, op, args) if op in _ON_LOW_BITS else _relate(tx, op, args, exact)
    if (
        result is None
        and op in _MIXING
        and not may_break_graph(tx)
        and not any(type(each) is _LowBits for each in args)
    ):
        return call_builtin(tx, op, *(_at_run_time(tx, each) for each in args))
    if result is None:
        cause = f"The result of `{op.__name__}` on this address is not known until the graph has allocated its tensor."
        remedy = "Test alignment or equality, add an offset, or pass the address to a kernel. Or allow a graph break."
        break_graph(UnsupportedLaunchError(explained(cause, remedy)))
    return result


def _at_run_time(tx: Any, value: VariableTracker) -> VariableTracker:
    """An address as a number that the graph reads when it runs, as for a seed. Its tensor is then kept in place."""
    if not isinstance(value, DataPtrVariable):
        return value
    number = wrap_fx_proxy(tx, tx.output.create_proxy("call_function", int_in, (as_tensor(tx, value).as_proxy(),), {}))
    return _noted_as_address(tx, number)


def _compute_in_low_bits(tx: Any, op: Any, args: list[VariableTracker]) -> VariableTracker | None:
    """The result of `|`, `%` or `&`, if the alignment of the allocations decides it."""
    parts = [_low_bits(tx, each) for each in args]
    modulus = min(each.modulus for each in parts)
    tensors = [tensor for each in parts for tensor in each.tensors]
    if op is operator.or_:
        return _LowBits(call_builtin(tx, op, *(each.number for each in parts)), modulus, tensors)
    needed = _modulus_needed(op, args, modulus)
    if needed is None:
        return None
    if is_exported(tx.output):
        for tensor in tensors:
            _assume_residue(tx, tensor, needed)
    return call_builtin(tx, op, *(each.number for each in parts))


def _modulus_needed(op: Any, args: list[VariableTracker], known: int) -> int | None:
    """Modulo what an address must be known for `address % n` or `address & mask`. None if `known` is not enough."""
    if op is operator.mod:
        divisor = args[1].as_python_constant() if args[1].is_python_constant() else 0
        return divisor if divisor > 0 and known % divisor == 0 else None
    masks = (each.as_python_constant() for each in args if each.is_python_constant())
    return next((2 ** mask.bit_length() for mask in masks if 0 <= mask < known), None)


def _relate(tx: Any, op: Any, args: list[Any], exact: list[Any]) -> VariableTracker | None:
    """The result of a comparison, a difference or a truth test, if it is the same wherever memory is allocated.

    At least one of `args` lies in an allocation that the graph makes. `exact` has `_exact` of each.
    """
    if any(isinstance(each, _LowBits) for each in args):
        return None
    fakes = [_fake(each.from_tensor.as_proxy().node) for each in args if isinstance(each, DataPtrVariable)]
    storages = list(map(storage_address, fakes))
    has_memory = all(each is None for each in exact)  # an empty view's address is null, whatever its storage
    if op in (operator.sub, *_COMPARISONS) and has_memory and len(storages) == 2 and storages[0] == storages[1]:
        return call_builtin(tx, op, *(_within_allocation(tx, each) for each in args))
    is_null = any(each is not None and each.is_python_constant() and each.as_python_constant() == 0 for each in exact)
    if any(free_unbacked_symbols(each.numel()) for each in fakes):
        return None  # if it turns out empty, its address is null
    if (op in (operator.eq, operator.ne) and (len(storages) == 2 or is_null)) or op in (bool, operator.not_):
        if has_memory and len(storages) == 2 and is_exported(tx.output):
            first, second = (each.from_tensor.as_proxy().node for each in args)
            _assume(tx, first, second, call_builtin(tx, operator.sub, args[0].offset, args[1].offset), 1)
        return ConstantVariable.create(op in (operator.ne, bool))
    return None


def _assume_residue(tx: Any, tensor: Node, modulus: int) -> None:
    residue = int(start_in_bytes(_fake(tensor)) % modulus)
    _assume(tx, tensor, None, ConstantVariable.create(-residue), modulus)


def _assume(tx: Any, tensor: Node, other: Node | None, offset: VariableTracker, modulus: int) -> None:
    arguments = _proxy(tx, tensor), other and _proxy(tx, other), offset.as_proxy(), modulus
    tx.output.create_proxy("call_function", assert_address, arguments, {})


def _exact(tx: Any, value: VariableTracker) -> VariableTracker | None:
    """The value as a number that Dynamo can guard, or None if it depends on where the graph will allocate."""
    if not isinstance(value, DataPtrVariable):
        return None if isinstance(value, _LowBits) else value
    tensor = value.from_tensor.as_proxy().node
    if is_wrapper(_fake(tensor)):
        break_graph(wrapper_error(type(_fake(tensor))))
    if guard_or_false(_fake(tensor).numel() == 0):
        return value.offset
    try:
        origin = _graph_input(tx, tensor)
    except UnsupportedLaunchError as error:
        break_graph(error)
    if origin is None:
        return None
    start = call_builtin(tx, operator.add, _address_of_input(tx, origin), _distance(tx, tensor, origin))
    return call_builtin(tx, operator.add, start, value.offset)


def _low_bits(tx: Any, value: VariableTracker) -> _LowBits:
    if isinstance(value, _LowBits):
        return value
    if (exact := _exact(tx, value)) is not None:
        return _LowBits(exact, 2**64)
    tensor = value.from_tensor.as_proxy().node
    return _LowBits(_within_allocation(tx, value), allocation_alignment(_fake(tensor).device), [tensor])


def _within_allocation(tx: Any, address: DataPtrVariable) -> VariableTracker:
    tensor = address.from_tensor.as_proxy().node
    return call_builtin(tx, operator.add, _start_of(tx, tensor), address.offset)


def _start_of(tx: Any, tensor: Node) -> VariableTracker:
    """The tensor's offset in bytes, within a storage that the graph makes."""
    start = start_in_bytes(_fake(tensor))
    if not isinstance(start, torch.SymInt) or start.node.expr.is_number:
        return ConstantVariable.create(int(start))
    elements = wrap_fx_proxy(tx, tx.output.create_proxy("call_method", "storage_offset", (_proxy(tx, tensor),), {}))
    return call_builtin(tx, operator.mul, elements, ConstantVariable.create(_fake(tensor).element_size()))


def _proxy(tx: Any, node: Node) -> Proxy:
    return Proxy(node, next(each for each in _tracers(tx) if each.graph is node.graph))


def is_misaligned(tx: Any, tensor: TracedTensor, alignment: int) -> bool:
    """Whether the tensor's address is known not to be a multiple of `alignment`.

    The answer is guarded where it can be. Where it cannot, the launch will check.
    """
    address = start_in_bytes(tensor.example) + example_of(tensor.offset)
    with contextlib.suppress(UnsupportedLaunchError):
        if (origin := _graph_input(tx, tensor.proxy.node)) is not None:
            address += _address_of_input(tx, origin).sym_num - start_in_bytes(_fake(origin))
    return guard_or_false(address % alignment != 0)


def mark_address_distances(tx: Any, launch: Launch) -> Launch:
    """Marks a launch as untracked if it is given a number that depends on where an input lies.

    Such as `b.data_ptr() - a.data_ptr()`, which leads from `a` into `b`. A test of alignment leads nowhere.
    """
    numbers = map(example_in_graph, (*launch.operands.values(), *launch.offsets.values()))
    expressions = [each.node.expr for each in numbers if isinstance(each, torch.SymInt)]
    far = (each.replace(lambda part: part.func in (Mod, PythonMod), lambda _: sympy.S.Zero) for each in expressions)
    if not any(each.free_symbols & vars(tx.output).get("triton_hop_addresses", set()) for each in far):
        return launch
    description = dataclasses.replace(launch.description, untracked=True, untracked_reads_only=False)
    return dataclasses.replace(launch, description=description)


def _distance(tx: Any, tensor: Node, origin: Node) -> VariableTracker:
    """How many bytes a tensor starts after the one that it is a view of."""
    if (distance := fixed_distance(_fake(tensor), _fake(origin))) is not None:
        return ConstantVariable.create(distance)
    proxies = _proxy(tx, tensor), _proxy(tx, origin)
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", byte_distance, proxies, {}))


def _graph_input(tx: Any, tensor: Node) -> Node | None:
    """The input that a tensor is a view of, or None if the graph allocates it or is being exported.

    Raises UnsupportedLaunchError if its address can be neither guarded nor assumed.
    """
    refuse_address_of_example(_fake(tensor))
    *views, origin = _lineage(tx, tensor)
    is_subgraph_input = origin.op == "placeholder" and origin.graph is not tx.output.root_tracer.graph
    if is_subgraph_input or _is_opaque(origin) or any("as_strided" in str(each.target) for each in views):
        cause = "The address of a gradient, of a custom op's result or of `as_strided` is not known while tracing."
        raise UnsupportedLaunchError(explained(cause, "Allow a graph break, or copy the tensor whatever its address."))
    sharers = _sharing_memory(tx.output.root_tracer.graph.find_nodes(op="placeholder"), tensor)
    if not sharers or is_exported(tx.output):
        return None
    if len(sharers) == 1:
        return sharers[0]
    if origin not in sharers:  # nothing guards that they will share it in a later call, so it matters which one it is
        cause = "The address of this input cannot be guarded, because other inputs share its memory."
        raise UnsupportedLaunchError(explained(cause, "Look at the address outside of the compiled code."))
    return origin


def _lineage(tx: Any, tensor: Node) -> list[Node]:
    """The nodes from the tensor back to the earliest one with its memory, in this graph or in one around it."""
    outer = {inner.node: proxy.node for each in _tracers(tx) for proxy, inner in each.lifted_freevars.items()}
    nodes = [tensor]
    for node in nodes:
        nodes += _sharing_memory([outer[node]] if node in outer else node.all_input_nodes, node)[:1]
    return nodes


def _is_opaque(node: Node) -> bool:
    """Whether the node is the result of a custom op, which may return part of some larger memory."""
    node = node.args[0] if node.target is operator.getitem else node
    is_op = isinstance(node.target, OpOverload | OpOverloadPacket)
    return is_op and not str(node.target).startswith("aten.") and not launches_of(node)


def _tracers(tx: Any) -> Iterator[Any]:
    tracer = tx.output.current_tracer
    while tracer is not None:
        yield tracer
        tracer = tracer.parent


def _sharing_memory(nodes: Iterable[Node], tensor: Node) -> list[Node]:
    dense = (node for node in nodes if is_strided_fake(node.meta.get("example_value")))
    return [node for node in dense if storage_address(_fake(node)) == storage_address(_fake(tensor))]


def _address_of_input(tx: Any, placeholder: Node) -> Any:
    argument = placeholder.meta["grapharg"]
    source = CallFunctionNoArgsSource(AttrSource(argument.source, "data_ptr"))
    address = VariableBuilder(tx, source).wrap_symint(argument.example.data_ptr(), DimDynamic.DYNAMIC)
    return _noted_as_address(tx, address)


def _noted_as_address(tx: Any, address: Any) -> Any:
    vars(tx.output).setdefault("triton_hop_addresses", set()).update(address.sym_num.node.expr.free_symbols)
    return address


def _fake(tensor: Node) -> torch.Tensor:
    return tensor.meta["example_value"]
