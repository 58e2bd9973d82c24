"""The recipe for a kernel that runs the user's on a whole batch, which each process makes again from that kernel."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction

from .wrapper import PREFIX, CannotWrap, wrap_kernel

_TL = f"{PREFIX}tl"
_wrappers: dict[tuple[int, str, "Batching"], JITFunction] = {}  # each holds its kernel, which so keeps its id


@dataclasses.dataclass(frozen=True)
class Batching:
    """Each level of vmap has a grid axis. The wrapper moves each batched parameter to its program's example.

    It takes the bytes between two examples, for each level and each of those parameters, and then the kernel's own.
    """

    axes: tuple[int, ...]
    pointers: tuple[str, ...]
    addresses: tuple[str, ...]  # that are passed as integers

    def encode(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> "Batching":
        if not all(type(axis) is int and 0 <= axis <= 2 for axis in data["axes"]):
            raise ValueError(f"{data['axes']!r} are not the axes of a grid")
        return cls(tuple(data["axes"]), tuple(data["pointers"]), tuple(data["addresses"]))

    def steps(self) -> dict[str, tuple[int, str]]:
        """The wrapper's added parameters, each with the level and the kernel's parameter that it is for."""
        moved, levels = (*self.pointers, *self.addresses), enumerate(self.axes)
        return {_step(axis, name): (level, name) for level, axis in levels for name in moved}

    def wrap(self, kernel: Any, digest: str) -> JITFunction:
        """Raises CannotWrap. `digest` is the kernel's, since an edit of what it reads needs a new wrapper."""
        if (key := (id(kernel), digest, self)) not in _wrappers:
            _wrappers[key] = self._generate(kernel)
        return _wrappers[key]

    def _generate(self, kernel: Any) -> JITFunction:
        if not {*self.pointers, *self.addresses} <= set(kernel.arg_names):  # so no other text gets into the source
            raise CannotWrap("a batched operand is not a whole parameter")
        # In bytes, Triton knows that 16 divides a step just when each example is aligned like the first.
        as_bytes = f"{_TL}.pointer_type({_TL}.int8)"
        replaced = {name: f"({name}.to({as_bytes}) + {self._offset(name)}).to({name}.dtype)" for name in self.pointers}
        replaced |= {name: f"{name} + {self._offset(name)}" for name in self.addresses}
        return wrap_kernel(kernel, list(self.steps()), replaced=replaced, scope={_TL: tl})

    def _offset(self, name: str) -> str:
        return " + ".join(f"{_TL}.program_id({axis}).to({_TL}.int64) * {_step(axis, name)}" for axis in self.axes)


def _step(axis: int, name: str) -> str:
    return f"{PREFIX}step{axis}_{name}"
