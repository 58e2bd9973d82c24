"""`data_ptr()` in code that runs as plain Python while it is traced: non-strict export, `make_fx`, a `triton_op`.

The answer is no `int`, so that nothing can put its value in the graph unseen.
"""

import dis
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.utils._pytree as pytree
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.overrides import TorchFunctionMode

from ...compat.custom_ops import OP_TYPES, op_name
from ...compat.private import FunctionalTensor, TracingContext, get_current_node, is_fake, storage_address
from ...errors import UnsupportedLaunchError, explained
from ...ops.address_table import TABLE_CONSTRUCTORS, address_table
from ...ops.checks.assert_layout import note_contiguous
from ...ops.checks.assertions import allocation_alignment, assert_address
from ...ops.distances import start_in_bytes
from ...ops.strides import is_strided_fake
from ...ops.symfloat import int_in
from ...runtime.batched import refuse_address_of_example
from ...runtime.subclasses import is_wrapper, wrapper_error
from ...utils.user_code import UNKNOWN_LINE, runs_users_code, users_line
from ..addresses import TensorAddress
from ..guards.export_strides import QUERIES, may_launch, note_query, traced_frames
from ..marked_numbers import MarkedNumber

_INTEGERS = (int, torch.SymInt)
_QUERIES = tuple(getattr(torch.Tensor, name) for name in QUERIES)
_FACTORIES = ("full", "full_like", "new_full")
_STORING = ("fill", "masked_fill", "setitem", "where")
# These take a tensor without dimensions as they take a number.
_TAKE_TENSORS = ("add", "sub", "eq", "ne", *_STORING)


def _refuse(*operands: Any) -> NoReturn:
    cause = "The value of a `data_ptr()` is not known while tracing."
    remedy = "Add an offset to it, test its alignment or equality, or pass it to a kernel or a descriptor."
    raise UnsupportedLaunchError(explained(cause, remedy, users_line()))


def _next_operation(frame: types.FrameType) -> tuple[str | None, Any]:
    """The operator and the constant that the frame applies to the result of its current call, if it does that."""
    steps = list(dis.get_instructions(frame.f_code))
    current = max(index for index, step in enumerate(steps) if step.offset <= frame.f_lasti)
    number, step, *_ = [*steps[current + 1 + (steps[current].opname == "PRECALL") :], steps[-1]]
    statement = itertools.takewhile(lambda each: not each.opname.startswith(("STORE_", "POP_")), steps[current::-1])
    is_mapped = any(each.argval == "map" for each in statement)  # as in `max(map(int, addresses)) % 16`
    if is_mapped or number.opname not in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return None, None
    return {"BINARY_MODULO": "%", "BINARY_AND": "&", "BINARY_OP": step.argrepr}.get(step.opname), number.argval


def _is_number(value: Any) -> bool:
    return issubclass(type(value), (*_INTEGERS, MarkedNumber))


class _LowBits:
    """The bitwise or of addresses and integers, of which only the low bits can be asked for."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __or__(self, other: Any) -> "_LowBits":
        return _LowBits(self, other)

    def __mod__(self, modulus: Any) -> Any:
        if type(modulus) is not int or modulus <= 0 or modulus & (modulus - 1):
            _refuse()
        return functools.reduce(operator.or_, (part % modulus for part in self._parts))

    def __and__(self, mask: Any) -> Any:
        return self % 2 ** mask.bit_length() & mask if type(mask) is int and mask >= 0 else _refuse()

    def __int__(self) -> int:
        """`int()` must give a plain number. Its low bits will do if the caller's next step keeps only those."""
        sign, number = _next_operation(sys._getframe(1))
        return int(self % number) if sign == "%" else int(self & number) if sign == "&" else _refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """An address that an op takes as a number becomes a table with one entry."""
        name, kwargs = _name_of(function), dict(kwargs or {})
        if kwargs.get("requires_grad") or isinstance(kwargs.get("alpha"), _LowBits):
            _refuse()
        if name in _FACTORIES:
            *rest, value = (*args, kwargs.pop("fill_value")) if "fill_value" in kwargs else args
            if isinstance(value, AddressOf):
                return function(*rest, fill_value=0, **kwargs).fill_(value)
        if name not in _TAKE_TENSORS or _is_too_narrow(name, [*args, *kwargs.values()]):
            _refuse()
        args, kwargs = pytree.tree_map_only(_LowBits, _as_tensor, (args, kwargs))
        return function(*args, **kwargs)

    def __len__(self, *_: Any) -> NoReturn:
        """A constructor that no mode has intercepted first asks whether each item is a sequence."""
        cause = "A list of addresses cannot become a tensor in this way, or not inside a `triton_op`."
        remedy = "Make an int64 tensor, and assign each address, as in `table[i] = x.data_ptr()`."
        raise UnsupportedLaunchError(explained(cause, remedy, users_line()))

    __getitem__ = __len__
    __ror__, __rand__ = __or__, __and__
    __index__ = __float__ = __neg__ = __mul__ = __rmul__ = __floordiv__ = __truediv__ = __divmod__ = _refuse
    __lshift__ = __rshift__ = __xor__ = __rxor__ = __rsub__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__: Any = _refuse
    __bool__: Any = _refuse
    __eq__: Any = _refuse


class AddressOf(_LowBits):
    def __init__(self, tensor: torch.Tensor, offset: Any = 0) -> None:
        self.tensor, self.offset = tensor, offset

    __class__: Any = property(lambda _: int)  # for `isinstance`

    def __add__(self, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return torch.add(other, self)
        return AddressOf(self.tensor, self.offset + other) if _is_number(other) else _refuse()

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, AddressOf):
            return self + -other
        return self._within_storage() - other._within_storage() if self._shares_storage(other) else _refuse()

    def _ordered(self, other: Any, compare: Callable[[Any, Any], Any]) -> Any:
        return compare(self - other, 0) if isinstance(other, AddressOf) else _refuse()

    __lt__: Any = functools.partialmethod(_ordered, compare=operator.lt)
    __le__: Any = functools.partialmethod(_ordered, compare=operator.le)
    __gt__: Any = functools.partialmethod(_ordered, compare=operator.gt)
    __ge__: Any = functools.partialmethod(_ordered, compare=operator.ge)

    def __mod__(self, modulus: Any) -> Any:
        if type(modulus) is not int or modulus <= 0:
            _refuse()
        if allocation_alignment(self.tensor.device) % modulus:
            return int_in(_as_tensor(self)) % modulus if torch.compiler.is_exporting() else _refuse()
        residue = 0 if self._is_null() else int(start_in_bytes(self.tensor) % modulus)
        self._assume(None, -residue, modulus)
        return (residue + self.offset) % modulus

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, (AddressOf, *_INTEGERS)):
            return NotImplemented
        if self._is_null():
            return other == self.offset
        if not isinstance(other, AddressOf):
            return False if type(other) is int and other == 0 else _refuse()
        if other._is_null():
            return self == other.offset
        if self._shares_storage(other):
            return self - other == 0
        self._assume(other.tensor, self.offset - other.offset, 1)
        return False

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return f"<a traced data_ptr() + {self.offset}>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    __hash__ = _refuse

    def _is_null(self) -> bool:
        refuse_address_of_example(self.tensor, users_line())
        return guard_or_false(self.tensor.numel() == 0)

    def _within_storage(self) -> Any:
        return self.offset if self._is_null() else start_in_bytes(self.tensor) + self.offset

    def _shares_storage(self, other: "AddressOf") -> bool:
        for each in (self, other):
            refuse_address_of_example(each.tensor, users_line())
        return storage_address(self.tensor) == storage_address(other.tensor)

    def _assume(self, other: torch.Tensor | None, offset: Any, modulus: int) -> None:
        if isinstance(self.tensor, FunctionalTensor) and not torch.compiler.is_exporting():
            cause = "The body of a `triton_op` tests an address, which torch.compile cannot guard there."
            raise UnsupportedLaunchError(explained(cause, "Test it outside of the op.", users_line()))
        assert_address(self.tensor, other, offset, modulus)


class _FixedAddress(TensorAddress):
    """The address of a real tensor from outside the trace: an ordinary number, which a launch can follow back."""

    def __add__(self, other: Any) -> Any:
        if isinstance(other, torch.SymInt):
            return AddressOf(self._tensor, self.offset + other)
        return _FixedAddress(self._tensor, self.offset + other) if type(other) is int else int(self) + other

    def __sub__(self, other: Any) -> Any:
        return int(self) - other if isinstance(other, TensorAddress) else self + -other

    __radd__ = __add__


def as_traced(value: Any) -> Any:
    return AddressOf(value._tensor, value.offset) if isinstance(value, _FixedAddress) else value


def traced_address(owner: Any) -> Any:
    """`owner.data_ptr()`, for an object that stands for a tensor. Whichever tensor it asks answers as a traced one."""
    with _AnsweringAsTraced():
        return owner.data_ptr()


class _AnsweringAsTraced(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return AddressOf(*args) if function is torch.Tensor.data_ptr else function(*args, **(kwargs or {}))


def patch_data_ptr(original_data_ptr: Callable[[torch.Tensor], int]) -> Callable[[torch.Tensor], Any]:
    def data_ptr(tensor: torch.Tensor) -> Any:
        is_traced = isinstance(tensor, FunctionalTensor) or get_proxy_mode() or get_current_node() is not None
        if (is_traced or torch.compiler.is_exporting()) and runs_users_code(sys._getframe(1)):
            return AddressOf(tensor)
        return original_data_ptr(tensor)

    return data_ptr


def patch_torch_function(original_torch_function: Callable[..., Any]) -> Callable[..., Any]:
    """Follows `data_ptr()` and tables of addresses in the mode that sees each torch function under `make_fx`.

    That mode also sees real tensors.
    """

    def __torch_function__(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.data_ptr and runs_users_code(calling_frame()):
            if is_fake(args[0]) or may_launch(mode.tracer, list(traced_frames(calling_frame()))):
                return AddressOf(*args) if _is_traced(args[0], mode) else _FixedAddress(args[0], 0)
            mode.tracer.triton_hop_lost_address = users_line()
        if function in TABLE_CONSTRUCTORS and len(args) == 1:
            entries, shape = _flattened(args[0])
            if any(isinstance(each, AddressOf) for each in entries):
                return _table(entries, shape, **(kwargs or {}))
        if _name_of(function) in (*_FACTORIES, *_TAKE_TENSORS):
            args, kwargs = tuple(map(as_traced, args)), {key: as_traced(each) for key, each in (kwargs or {}).items()}
        result = original_torch_function(mode, function, types, args, kwargs)
        if function is torch.Tensor.contiguous and _has_no_guards() and is_strided_fake(result):
            note_contiguous(mode.tracer, args[0], result, users_line() or UNKNOWN_LINE)
        if function in _QUERIES and _has_no_guards() and runs_users_code(calling_frame()):
            note_query(mode.tracer, calling_frame(), function.__name__, args[0], *args[1:2] or [None])
        return result

    return __torch_function__


def check_no_address_is_lost() -> None:
    """For a launch. Code whose names lead to no kernel gets a real tensor's real address, as without the plugin."""
    if line := getattr(getattr(get_proxy_mode(), "tracer", None), "triton_hop_lost_address", None):
        cause = f"The `data_ptr()` at {line} was not followed, since the traced code names no kernel."
        raise UnsupportedLaunchError(explained(cause, 'Name the kernel in that code, or use `tracing_mode="fake"`.'))


def _has_no_guards() -> bool:
    return torch.compiler.is_exporting() or TracingContext.try_get() is None


def _is_traced(tensor: torch.Tensor, mode: Any) -> bool:
    return is_fake(tensor) or tensor in mode.tracer.tensor_tracker


def calling_frame() -> types.FrameType:
    frame = sys._getframe(1)
    while frame.f_code.co_name in ("__torch_function__", "data_ptr") and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _flattened(data: Any) -> tuple[list[Any], list[int]]:
    if not isinstance(data, list | tuple):
        return [as_traced(data)], []
    rows = [_flattened(row) for row in data]
    return [entry for entries, _ in rows for entry in entries], [len(rows), *(rows[0][1] if rows else ())]


def _name_of(function: Any) -> str:
    """Empty for a custom op, which may have the name of one of PyTorch's."""
    is_custom = isinstance(function, OP_TYPES) and not op_name(function).startswith("aten::")
    return "" if is_custom else getattr(function, "__name__", "").strip("_")


def _is_too_narrow(name: str, operands: list[Any]) -> bool:
    """Eager refuses to store an address in a small dtype, and adding a number widens no tensor without dimensions."""
    tensors = [each for each in operands if isinstance(each, torch.Tensor)][: 1 if name == "setitem" else None]
    affected = {each.dtype for each in tensors if name in _STORING or each.dim() == 0}
    return not affected <= {torch.bool, torch.int64, torch.uint64, torch.bfloat16, torch.float32, torch.float64}


def _as_tensor(address: _LowBits) -> torch.Tensor:
    return _table([address], [], device="cpu") if isinstance(address, AddressOf) else _refuse()


def _table(
    entries: list[Any],
    shape: list[int],
    dtype: Any = None,
    device: Any = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
) -> torch.Tensor:
    if requires_grad:
        _refuse()
    tensors = [each.tensor if isinstance(each, AddressOf) else None for each in entries]
    offsets = [each.offset if isinstance(each, AddressOf) else each for each in entries]
    for tensor in tensors:
        refuse_address_of_example(tensor, users_line())
        if tensor is not None and is_wrapper(tensor):
            raise wrapper_error(type(tensor), users_line())
    place = torch.get_default_device() if device is None else torch.device(device)
    return address_table(tensors, offsets, shape, dtype or torch.int64, place, pin_memory)
