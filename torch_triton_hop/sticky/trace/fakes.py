"""Lets the traced function run on fake tensors and symbolic sizes without noticing.

Modules and globals keep their real tensors, since other threads may be using them. A torch function mode swaps each for
its fake at the moment of use. Overrides of `isinstance`, `type` and formatting make a SymInt pass for an int.
"""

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
from torch.overrides import TorchFunctionMode

from ...capture.nonstrict.tracer import FAKES_BY_ID
from ...compat.private import FakeTensor, FunctionBase, TensorBase, storage_address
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
_MESSAGE_MODULES = (logging, torch, warnings)
_METADATA_MUTATIONS = {"grad", "requires_grad", "requires_grad_", "detach_", "register_hook", "retain_grad"}
_METADATA_MUTATIONS |= {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "t_", "transpose_", "unsqueeze_"}
_FAKE_ATTRIBUTES = {*FakeTensor.__annotations__, "constant", "fake_device", "fake_mode", "real_tensor"}
_DATA: Any = vars(TensorBase)["data"]


class FakeInputMode(TorchFunctionMode):
    """Gives each torch function the fakes of the real tensors among its arguments."""

    def __init__(self, fakes: Mapping[int, torch.Tensor], held: Iterable[torch.Tensor]) -> None:
        """`fakes` is by the real tensor's id. An op that returns the fake of one in `held` gives the real one."""
        super().__init__()
        self._fakes, self._reals = fakes, {id(fakes[id(each)]): each for each in held}
        self._inputs = set(map(id, fakes.values()))
        self.uses_storage_offset = False  # a trace takes each input to start its storage

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a branch of torch.cond, whose tensors become operands
            return function(*args, **(kwargs or {}))
        args, kwargs = _swap_in_fakes((args, kwargs or {}), self._fakes)
        self._check(function, args, kwargs)
        result = _access_data(*args) if getattr(function, "__self__", None) is _DATA else function(*args, **kwargs)
        return self._reals.get(id(result), result)

    def _check(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if (name := getattr(function, "__name__", "")) == "__set__":  # an assignment to an attribute
            name = function.__self__.__name__
        if name in _METADATA_MUTATIONS and id(args[0]) in self._inputs:
            cause = f"The function changes one of its tensors with `{name}`, which a cached call would not do."
            raise UncacheableError(explained(cause, "Do that outside of it.", users_line()))
        self.uses_storage_offset |= name == "as_strided" and (len(args) > 3 or "storage_offset" in kwargs)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Enters the mode. It also swaps where no mode is asked: in launches, `Function.apply`, and `torch.cond`."""
        with (
            self,
            setting(FAKES_BY_ID, self._fakes),
            replace(OWNER_OF_APPLY, "apply", classmethod(_apply_with_fakes)),
            wrap("torch._ops:HigherOrderOperator.__call__", _with_fakes),
        ):
            yield


def _swap_in_fakes(value: Any, fakes: Mapping[int, torch.Tensor]) -> Any:
    if type(value) is dict:
        return {name: _swap_in_fakes(each, fakes) for name, each in value.items()}
    if type(value) is slice:
        return slice(*_swap_in_fakes((value.start, value.stop, value.step), fakes))
    if not isinstance(value, tuple | list):
        return fakes.get(id(value), value)
    items = [_swap_in_fakes(each, fakes) for each in value]
    return value if all(map(operator.is_, items, value)) else items if isinstance(value, list) else tuple(items)


def _with_fakes(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _swap_in_fakes((args, kwargs), FAKES_BY_ID.get())
        return original(*args, **kwargs)

    return call


def _apply_with_fakes(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return _with_fakes(vars(FunctionBase)["apply"].__get__(None, cls))(*args, **kwargs)


def check_no_attributes(fake: torch.Tensor) -> None:
    """Raises if the function has left something on an argument or a result that an artifact's tensor would lack."""
    attached = [name for name in vars(fake) if not name.startswith("_") and name not in _FAKE_ATTRIBUTES]
    if attached:
        cause = f"The function sets `{attached[0]}` on a tensor, which a cached call would not do."
        raise UncacheableError(explained(cause, "Return that value beside the tensor."))


def _access_data(tensor: torch.Tensor, *assigned: torch.Tensor) -> torch.Tensor | None:
    """`.data` as a `detach()`, since export cannot trace it. `x.data += 1` assigns what it has read."""
    if not assigned:
        return tensor.detach()
    if storage_address(assigned[0]) != storage_address(tensor) or not same_view(assigned[0], tensor):
        raise UncacheableError(explained("The function assigns to a tensor's `.data`.", "Use `copy_`."))
    return None


def _is_instance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or (type(value) in _PLAIN_TYPES and isinstance(_PLAIN_TYPES[type(value)](), kinds))


class _TypeOverride(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kind = type(*args, **kwargs)
        return torch.Tensor if kind is FakeTensor else _PLAIN_TYPES.get(kind, kind)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


# These go into the globals of the user's modules. To them, a dynamic size is an `int` and a fake is a plain tensor.
BUILTIN_OVERRIDES = {"isinstance": _is_instance, "type": _TypeOverride("type", (type,), {"__module__": "builtins"})}


def is_builtin_override(value: Any) -> bool:
    return any(value is each for each in BUILTIN_OVERRIDES.values())


@contextlib.contextmanager
def specialize_formatted_sizes() -> Iterator[None]:
    """A size that the user's code formats is specialized, so the text has its value. A message may show the symbol."""

    def make_method(kind: type, original: Callable[..., Any], convert: Callable[..., Any]) -> Callable[..., Any]:
        def method(number: Any, *args: Any) -> Any:
            frame = sys._getframe(1)
            specializes = runs_users_code(frame) and not _writes_message(frame)
            return convert(_PLAIN_TYPES[kind](number), *args) if specializes else original(number, *args)

        return method

    with contextlib.ExitStack() as stack:
        for kind in _PLAIN_TYPES:
            for name, convert in ("__repr__", repr), ("__format__", format):
                stack.enter_context(replace(kind, name, make_method(kind, getattr(kind, name), convert)))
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
    return isinstance(owner, logging.Logger | logging.LoggerAdapter) or any(owner is each for each in _MESSAGE_MODULES)
