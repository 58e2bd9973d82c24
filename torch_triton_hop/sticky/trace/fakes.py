"""What the traced function finds in the place of real tensors and sizes. Other threads go on seeing the real ones."""

import contextlib
import inspect
import linecache
import logging
import operator
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch._C import _storage_address
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from ...capture.nonstrict.tracer import STAND_INS
from ...compat.workarounds.autograd_function import OWNER_OF_APPLY
from ...errors import UncacheableError, explained
from ...ops.hop import setting
from ...ops.strides import same_view
from ...utils.patching import replace, wrap
from ...utils.user_code import runs_users_code, users_line

_PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_MESSAGE = re.compile(
    r"\s*(?:raise\b|assert\b[^\"']*, *f?[\"']|([\w.]+)\.(?:debug|info|warn|warning|error|_check|_assert)\()"
)
_MESSENGERS = (logging, torch, warnings)
_CHANGE_THE_OBJECT = {"grad", "requires_grad", "requires_grad_", "detach_", "register_hook", "retain_grad"}
_CHANGE_THE_OBJECT |= {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "t_", "transpose_", "unsqueeze_"}
_OF_A_FAKE = {*FakeTensor.__annotations__, "constant", "fake_device", "fake_mode", "real_tensor"}
_DATA: Any = vars(torch._C.TensorBase)["data"]


class StandIns(TorchFunctionMode):
    """Hands each torch function the fake for a real tensor. Modules and globals are left as they are."""

    def __init__(self, fakes: Mapping[int, torch.Tensor], hidden: Iterable[torch.Tensor]) -> None:
        """`fakes` is by the real tensor's id. The function never gets hold of the fakes for those in `hidden`."""
        super().__init__()
        self._fakes, self._reals = fakes, {id(fakes[id(each)]): each for each in hidden}
        self._inputs = set(map(id, fakes.values()))
        self.uses_offsets = False  # from the start of a storage, which a trace takes to be that of its tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a branch of torch.cond, whose tensors become operands
            return function(*args, **(kwargs or {}))
        args, kwargs = _swapped((args, kwargs or {}), self._fakes)
        self._check(function, args, kwargs)
        result = _data(*args) if getattr(function, "__self__", None) is _DATA else function(*args, **kwargs)
        return self._reals.get(id(result), result)

    def _check(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = (
            function.__self__.__name__
            if getattr(function, "__name__", "") == "__set__"
            else getattr(function, "__name__", "")
        )
        if name in _CHANGE_THE_OBJECT and id(args[0]) in self._inputs:
            cause = f"The function changes one of its tensors with `{name}`, which a cached call would not do."
            raise UncacheableError(explained(cause, "Do that outside of it.", users_line()))
        self.uses_offsets |= name == "as_strided" and (len(args) > 3 or "storage_offset" in kwargs)

    @contextlib.contextmanager
    def everywhere(self) -> Iterator[None]:
        """Also where no mode is asked: in launches, `Function.apply`, and the graph that `torch.cond` compiles."""
        with (
            self,
            setting(STAND_INS, self._fakes),
            replace(OWNER_OF_APPLY, "apply", classmethod(_apply)),
            wrap("torch._ops:HigherOrderOperator.__call__", _swapping),
        ):
            yield


def _swapped(value: Any, fakes: Mapping[int, torch.Tensor]) -> Any:
    if type(value) is dict:
        return {name: _swapped(each, fakes) for name, each in value.items()}
    if type(value) is slice:
        return slice(*_swapped((value.start, value.stop, value.step), fakes))
    if not isinstance(value, tuple | list):
        return fakes.get(id(value), value)
    items = [_swapped(each, fakes) for each in value]
    return value if all(map(operator.is_, items, value)) else items if isinstance(value, list) else tuple(items)


def _swapping(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: original(*_swapped(args, STAND_INS.get()), **_swapped(kwargs, STAND_INS.get()))


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return _swapping(vars(torch._C._FunctionBase)["apply"].__get__(None, cls))(*args, **kwargs)


def check_is_plain(fake: torch.Tensor) -> None:
    """Raises if the function has left something on an argument or a result that an artifact's tensor would lack."""
    attached = [name for name in vars(fake) if not name.startswith("_") and name not in _OF_A_FAKE]
    if attached:
        cause = f"The function sets `{attached[0]}` on a tensor, which a cached call would not do."
        raise UncacheableError(explained(cause, "Return that value beside the tensor."))


def _data(tensor: torch.Tensor, *assigned: torch.Tensor) -> torch.Tensor | None:
    """`.data` as a `detach()`, since export cannot trace it. `x.data += 1` assigns what it has read."""
    if not assigned:
        return tensor.detach()
    if _storage_address(assigned[0]) != _storage_address(tensor) or not same_view(assigned[0], tensor):
        raise UncacheableError(explained("The function assigns to a tensor's `.data`.", "Use `copy_`."))
    return None


def _is_instance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or (type(value) in _PLAIN_TYPES and isinstance(_PLAIN_TYPES[type(value)](), kinds))


class _LikeType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kind = type(*args, **kwargs)
        return torch.Tensor if kind is FakeTensor else _PLAIN_TYPES.get(kind, kind)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


# For the user's modules. To these a dynamic size is an `int`, and a fake a plain tensor.
BUILTINS = {"isinstance": _is_instance, "type": _LikeType("type", (type,), {"__module__": "builtins"})}


def is_shadow(value: Any) -> bool:
    return any(value is each for each in BUILTINS.values())


@contextlib.contextmanager
def sizes_as_text() -> Iterator[None]:
    """A size that the user's code formats is fixed at its value, and does not show as a symbol, unless in a message."""

    def fixing(kind: type, original: Callable[..., Any], convert: Callable[..., Any]) -> Callable[..., Any]:
        def method(number: Any, *args: Any) -> Any:
            frame = sys._getframe(1)
            is_asked = runs_users_code(frame) and not _writes_message(frame)
            return convert(_PLAIN_TYPES[kind](number), *args) if is_asked else original(number, *args)

        return method

    with contextlib.ExitStack() as stack:
        for kind in _PLAIN_TYPES:
            for name, convert in ("__repr__", repr), ("__format__", format):
                stack.enter_context(replace(kind, name, fixing(kind, getattr(kind, name), convert)))
        yield


def _writes_message(frame: types.FrameType) -> bool:
    """Whether its line makes the text of an error, a warning or a log record."""
    if not (found := _MESSAGE.match(linecache.getline(frame.f_code.co_filename, frame.f_lineno))):
        return False
    if found[1] is None:
        return True
    name, *attributes = found[1].split(".")
    owner = frame.f_locals.get(name, frame.f_globals.get(name))
    for attribute in attributes:
        owner = inspect.getattr_static(owner, attribute, None)
    return isinstance(owner, logging.Logger | logging.LoggerAdapter) or any(owner is each for each in _MESSENGERS)
