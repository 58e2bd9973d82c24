"""A Dynamo guard on how a graph's inputs lie in memory: which share a storage, and which are aligned.

It is one epilogue guard that fetches the inputs from the frame itself, in C. A leaf guard on each tensor would not
do: Dynamo skips those of a module whose dicts are unchanged, though `buffer.data = other` changes no dict.
"""

import ast
import functools
import struct
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import FloatTensorSource, GlobalStateSource, NumpyTensorSource
from torch._guards import Guard, GuardSource, Source
from torch._inductor import config as inductor_config

from ...compat.compile_notes import compile_notes
from ...compat.private import TensorBase, is_fake, storage_address
from ...runtime.launcher.extension import memory_guard

_ALIGNMENT = 16  # what Inductor assumes of an input
_ALIGNED_DEVICES = ("cuda", "xpu")
_NOT_IN_FRAME = (GuardSource.CONSTANT, GuardSource.RANDOM_VALUE, GuardSource.SYNTHETIC_LOCAL, GuardSource.TEMP_LOCAL)


class _Input(NamedTuple):
    name: str  # an expression of the frame's locals `L` and globals `G`
    group: int  # equal for the inputs that shared a storage in the example
    is_changed: bool
    must_be_aligned: bool


def guard_memory(
    sources: Sequence[Source], tensors: Sequence[torch.Tensor], changed: Collection[int], launched_on: Collection[int]
) -> None:
    """Has the frame that is being compiled recompile when its graph cannot serve the memory of a call's inputs.

    That is when an input in `changed` shares a storage with one that it does not share with in `tensors`, or when
    Inductor would replace by an aligned copy an input that is in `launched_on` or in a changed storage.
    """
    storages = [storage_address(each) for each in tensors]
    groups = {storage: index for index, storage in enumerate(storages)}
    changed, written = set(changed), {storages[index] for index in changed}
    in_place = {*launched_on, *(index for index, storage in enumerate(storages) if storage in written)}
    in_place = {index for index in in_place if tensors[index].device.type in _ALIGNED_DEVICES}
    aligned = {index for index in in_place if _address(tensors[index]) % _ALIGNMENT == 0}
    _note_misaligned({index: tensors[index] for index in sorted(in_place - aligned)})
    inputs = [
        _Input(source.name, groups[storages[index]], index in changed, index in aligned)
        for index, source in enumerate(sources)
        if (changed or index in aligned) and comes_from_frame(source)
    ]
    if aligned or len(inputs) > 1:
        # Only plain data is bound, so that the guard can be saved with the compiled function and built again.
        install_guard(Guard(GlobalStateSource(), functools.partial(INPUT_MEMORY, inputs=inputs)))


def _address(tensor: torch.Tensor) -> int:
    return _byte_offset(tensor) if is_fake(tensor) else TensorBase.data_ptr(tensor)


def _byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def comes_from_frame(source: Source | None) -> bool:
    """Whether the caller provides the tensor. Dynamo makes others anew for each call, as from a float."""
    if source is None or isinstance(source, FloatTensorSource | NumpyTensorSource):
        return False
    return source.guard_source not in _NOT_IN_FRAME


def INPUT_MEMORY(builder: Any, guard: Guard, inputs: Sequence[_Input]) -> None:
    """Adds the check to a tree of guards. Dynamo's logs and guard filters show this name as the guard's type."""
    inputs = sorted(inputs, key=lambda each: not each.is_changed)
    paths = _Paths({**_get_closure_vars(), "G": builder.runtime_global_scope})
    table = b"".join(struct.pack("4i", paths.add(ast.parse(name, mode="eval").body), *rest) for name, *rest in inputs)
    names = tuple(each.name for each in inputs)
    check = functools.partial(memory_guard().check, *paths.tables(), table, names)
    summary = f"the storages and alignment of {len(inputs)} inputs suit the graph's Triton launches"
    builder.guard_manager.root.add_epilogue_lambda_guard(check, [summary], None)


class _Paths:
    """The steps that lead from a frame's locals to some values. Paths that start alike share their steps."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self._values: dict[tuple[int, int, Any], int] = {}  # by the step's kind, parent and key
        self._evaluator = functools.cache(lambda text: eval(f"lambda L: {text}", scope))

    def add(self, expression: ast.expr) -> int:
        """Returns the number of the expression's value."""
        native = memory_guard()
        match expression:
            case ast.Name(id="L"):
                return 0
            case ast.Attribute(value=owner, attr="_modules" | "_parameters" | "_buffers" as name):
                return self._step(native.MODULE_DICT, self.add(owner), name)
            case ast.Attribute(value=owner, attr=name):
                return self._step(native.ATTRIBUTE, self.add(owner), name)
            case ast.Subscript(value=container, slice=ast.Constant(value=key)):
                return self._step(native.ITEM, self.add(container), key)
        return self._step(native.CALL, 0, self._evaluator(ast.unparse(expression)))

    def _step(self, kind: int, parent: int, key: Any) -> int:
        key = sys.intern(key) if type(key) is str else key  # dicts and types then find it by its identity
        return self._values.setdefault((kind, parent, key), len(self._values) + 1)

    def tables(self) -> tuple[bytes, tuple[Any, ...]]:
        steps = b"".join(struct.pack("2i", kind, parent) for kind, parent, _ in self._values)
        return steps, tuple(key for _, _, key in self._values)


def _note_misaligned(tensors: dict[int, torch.Tensor]) -> None:
    # Inductor judges by the offset in the storage, and a storage from DLPack may start anywhere.
    always = inductor_config.assume_aligned_inputs
    fooled = (always or _byte_offset(each) % _ALIGNMENT == 0 for each in tensors.values())
    compile_notes().misaligned, compile_notes().seems_aligned_to_inductor = tuple(tensors), any(fooled)


def patch_assume_aligned(original: Callable[[torch.Tensor], bool]) -> Callable[[torch.Tensor], bool]:
    """Has Inductor assume no alignment in a graph with a misaligned input that it would take for aligned, and copy."""

    def should_assume_input_aligned(example: torch.Tensor) -> bool:
        return not compile_notes().seems_aligned_to_inductor and original(example)

    return should_assume_input_aligned
