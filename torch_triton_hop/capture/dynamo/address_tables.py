"""`torch.tensor([t.data_ptr() for t in tensors])`, as a grouped GEMM builds its tables."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy

from ...compat.dynamo import end_compilation, get_items, type_of
from ...ops.address_table import TABLE_CONSTRUCTORS, address_table
from ...runtime.batched import address_error, is_example
from ...runtime.subclasses import is_wrapper, wrapper_error
from ..values import example_in_graph
from .variables import DataPtrVariable, takes_addresses

_OPTIONS = {"device", "dtype", "pin_memory", "requires_grad"}


def patch_torch_call(original_call: Callable[..., VariableTracker]) -> Callable[..., VariableTracker]:
    def call_function(function: Any, tx: Any, args: Sequence[VariableTracker], kwargs: Any) -> VariableTracker:
        if any(function.value is each for each in TABLE_CONSTRUCTORS) and takes_addresses(tx):
            options = dict(kwargs)
            data = [*args, options.pop("data")] if "data" in options else args
            if len(data) == 1 and options.keys() <= _OPTIONS and (table := _table_of(tx, data[0], options)) is not None:
                return table
        return original_call(function, tx, args, kwargs)

    return call_function


def patch_setitem(original_setitem: Callable[..., VariableTracker]) -> Callable[..., VariableTracker]:
    """Traces `table[i] = t.data_ptr()`, by turning the address into a tensor."""

    def setitem(table: Any, tx: Any, key: VariableTracker, value: VariableTracker) -> VariableTracker:
        return original_setitem(table, tx, key, _storable(tx, value))

    return setitem


def patch_setitem_by_name(original_call: Callable[..., VariableTracker]) -> Callable[..., VariableTracker]:
    def call_method(table: Any, tx: Any, name: str, args: Sequence[VariableTracker], kwargs: Any) -> VariableTracker:
        if name == "__setitem__" and len(args) == 2:
            args = [args[0], _storable(tx, args[1])]
        return original_call(table, tx, name, args, kwargs)

    return call_method


def _storable(tx: Any, value: VariableTracker) -> VariableTracker:
    is_address = takes_addresses(tx) and isinstance(value.realize(), DataPtrVariable)
    return as_tensor(tx, value.realize()) if is_address else value


def as_tensor(tx: Any, address: DataPtrVariable) -> VariableTracker:
    """The address as an int64 tensor without dimensions, on the CPU."""
    return _table(tx, [address], [], {"device": "cpu"})


def _table_of(tx: Any, data: VariableTracker, options: dict[str, VariableTracker]) -> VariableTracker | None:
    entries, shape = _flattened(tx, data.realize())
    is_regular = len(entries) == math.prod(shape) and all(type_of(each) is int for each in entries)
    if not is_regular or not any(isinstance(each, DataPtrVariable) for each in entries):
        return None
    return _table(tx, entries, shape, {name: each.as_python_constant() for name, each in options.items()})


def _flattened(tx: Any, data: VariableTracker) -> tuple[list[VariableTracker], list[int]]:
    """The entries of nested lists, and their shape. For ragged lists the two do not agree."""
    if not issubclass(type_of(data), list | tuple):
        return [data], []
    rows = [_flattened(tx, item.realize()) for item in get_items(tx, data)]
    if any(shape != rows[0][1] for _, shape in rows):
        return [], [1]
    return [entry for entries, _ in rows for entry in entries], [len(rows), *(rows[0][1] if rows else ())]


def _table(tx: Any, entries: list[VariableTracker], shape: list[int], options: dict[str, Any]) -> VariableTracker:
    tensors = [each.from_tensor.as_proxy() if isinstance(each, DataPtrVariable) else None for each in entries]
    offsets = [(each.offset if isinstance(each, DataPtrVariable) else each).as_proxy() for each in entries]
    for example in map(example_in_graph, tensors):
        if is_example(example):
            end_compilation(address_error())
        if example is not None and is_wrapper(example):
            end_compilation(wrapper_error(type(example)))  # after a graph break, the table would hold a null address
    device = torch.get_default_device() if options.get("device") is None else torch.device(options["device"])
    arguments = tensors, offsets, shape, options.get("dtype") or torch.int64, device, options.get("pin_memory", False)
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", address_table, arguments, {}))
