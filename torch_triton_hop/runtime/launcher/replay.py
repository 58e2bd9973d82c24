"""Repeats launches that the C launcher cannot make, by calling the launcher that Triton has built for each binary.

That works for any vendor's GPU, and Triton's launcher calls the launch hooks. What is spared is the rest of Triton's
launch: binding and specializing the arguments, and looking up the binary. The dispatcher's key stands for that.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.runtime.driver import driver
from triton.runtime.jit import JITFunction

from ...compat.profiler import is_profiling
from ...compat.triton_binary import specializes_as_keyed, storage_limit
from ...compat.triton_compiler import OPTION_KNOBS, star_position
from ...compat.triton_descriptors import DESCRIPTOR_TYPES
from ...description.address import Address
from ...description.constants import make_tuple
from ...description.descriptors import field_value
from ...description.launch import Launch
from ...description.parameters import Constant, DataPtr, Descriptor, Group, Parameter, Scalar, dtype_name, item_name
from ..binary import compiled_binary
from ..launch_hooks import active_hooks, has_hooks, profile_range
from ..scratch import use_torch_allocator
from ..triton_launch import device_of, element_type
from .dispatch_cache import Guard
from .kernel_guards import guard_cached_binary, guard_globals, guard_settings
from .packing import NotCovered, Slot, fill_slots

Site = Callable[..., None]

# A loop over the calls would cost a microsecond more. The source holds nothing but numbered names.
_SOURCE = """\
def replay({operands}):
    if current_device() != index or is_profiling():
        return unusual({operands})
    {calls}

def make_calls({operands}):
    {calls}
"""


def make_replay(
    templates: Sequence[Launch], operands: Sequence[Any], gpu: int | None, otherwise: Site
) -> tuple[Site, list[Guard]]:
    """A function of operands with the same key as these, which makes the launches, and the guards that it needs.

    It hands a call to `otherwise` if the key does not tell all. Raises NotCovered if Triton must make each launch.
    """
    devices = {
        device_of(fill_slots(each, operands)) if gpu is None else torch.device("cuda", gpu) for each in templates
    }
    if len(devices) > 1:
        raise NotCovered("its launches are on several devices")
    program = _Program(devices.pop(), operands)
    with torch.get_device_module(program.device).device(program.device):
        for template in templates:
            program.add_launch(template, may_be_interpreted=gpu is None)
    return program.finish(otherwise), list(program.guards.values())


class _Program:
    """The calls of the launchers, and those that build their arguments. A Slot is the variable of its number."""

    def __init__(self, device: torch.device, examples: Sequence[Any]) -> None:
        self.device, self._examples = device, examples
        self.guards: dict[tuple[int, Any], Guard] = {}
        self._numbers = itertools.count(len(examples))
        self._constants: dict[str, Any] = {}  # by variable
        self._calls: list[str] = []
        self._profiled: dict[str, Any] = {}  # what takes the place of each launcher while the profiler is on
        self._shared: dict[str, Slot] = {}
        self._binaries: dict[int, Any] = {}
        self._pinned: set[int] = set()
        self._is_small: dict[int, bool] = {}  # for a GPU whose binaries depend on the size of a storage
        self._limit = storage_limit(driver.active.get_current_target())
        self._stream = self._call(driver.active.get_current_stream, device.index)

    def add_launch(self, template: Launch, may_be_interpreted: bool) -> None:
        if id(template) not in self._binaries:
            self._binaries[id(template)] = self._choose_binary(template)
            self._note_tensors(template, may_be_interpreted)
        binary, launcher = self._binaries[id(template)]
        args = self._arguments(template, binary.src.fn)
        told: list[Any] = [None] * 3  # the metadata and the two hooks
        if has_hooks():
            metadata = self._call(binary.launch_metadata, self._tuple(None, template.grid), self._stream, *args)
            told = [metadata, *active_hooks()]
        run = self._constant(launcher)
        self._profiled[_variable(run)] = _in_range(template.description.kernel.short_name, launcher)
        self._call(run, *template.grid, self._stream, binary.function, binary.packed_metadata, *told, *args)

    def _choose_binary(self, template: Launch) -> tuple[Any, Callable[..., None]]:
        kernel = template.description.kernel.resolve()
        if not isinstance(kernel, JITFunction) or kernel.pre_run_hooks:
            raise NotCovered("it is interpreted, or has a pre-run hook")
        if not {"debug", *OPTION_KNOBS}.isdisjoint(kernel.arg_names):
            raise NotCovered("Triton's launch overwrites one of its arguments")
        settings, binary = list(guard_settings(kernel)), compiled_binary(fill_slots(template, self._examples))
        cached = guard_cached_binary(kernel, self.device.index, binary)
        if not (cached and specializes_as_keyed(binary.metadata.target)):
            raise NotCovered("only Triton can tell which binary it takes")
        self.guards.update({(id(each[0]), each[1]): each for each in (*settings, *cached, *guard_globals(kernel))})
        needs_allocator = template.description.own_scratch and getattr(binary.metadata, "global_scratch_size", None)
        return binary, use_torch_allocator()(binary.run) if needs_allocator else binary.run  # reading `run` loads it

    def _note_tensors(self, template: Launch, may_be_interpreted: bool) -> None:
        tensors = {index: self._examples[index] for index in _tensor_positions(template)}
        if may_be_interpreted and all(each.is_cpu for each in tensors.values()):
            self._pinned.update(tensors)
        if self._limit is not None:
            self._is_small.update({at: each.untyped_storage().nbytes() <= self._limit for at, each in tensors.items()})

    def _arguments(self, template: Launch, kernel: Any) -> list[Any]:
        """One for each of the kernel's parameters, as Triton binds them."""
        given, star = template.description.parameters, star_position(kernel)
        defaults = {each.name: Constant(() if each.num == star else each.default) for each in kernel.params}
        return [self._argument(template, name, given.get(name, default)) for name, default in defaults.items()]

    def _argument(self, template: Launch, name: str, parameter: Parameter) -> Any:
        if isinstance(parameter, Constant):
            return parameter.value
        if isinstance(parameter, Group):
            items = [self._argument(template, item_name(name, at), each) for at, each in enumerate(parameter.items)]
            return self._tuple(parameter.fields, items)
        value, offset = template.operands[name], template.offsets.get(name, 0)
        if isinstance(parameter, Scalar):
            return value
        if isinstance(parameter, DataPtr):
            if self._examples[value.index].data_ptr() < 2**31:  # Triton takes it for a narrower integer
                raise NotCovered(f"`{name}` is a null address")
            return self._once(_data_ptr, value, offset)
        if offset != 0 or parameter.dtype != dtype_name(self._examples[value.index].dtype):
            value = self._once(_address, value, offset, element_type(parameter.dtype))
        if isinstance(parameter, Descriptor):
            return self._descriptor(parameter, value, template.descriptors[name])
        return value

    def _descriptor(self, operand: Descriptor, base: Slot, stored: Any) -> Slot:
        fixed = {name: field_value(name, each) for name, each in stored.items() if name not in ("shape", "strides")}
        return self._once(
            _descriptor, DESCRIPTOR_TYPES[operand.kind], fixed, base, *stored["shape"], *stored["strides"]
        )

    def _tuple(self, fields: Sequence[str] | None, items: Sequence[Any]) -> Any:
        is_constant = not any(isinstance(each, Slot) for each in items)
        return make_tuple(items, fields) if is_constant else self._call(_tuple, fields, *items)

    def _once(self, function: Callable[..., Any], *args: Any) -> Slot:
        """As `_call`, but later launches of the batch share the result."""
        if (key := repr((function, args))) not in self._shared:
            self._shared[key] = self._call(function, *args)
        return self._shared[key]

    def _call(self, *function_and_args: Any) -> Slot:
        function, *args = (
            _variable(each if isinstance(each, Slot) else self._constant(each)) for each in function_and_args
        )
        result = Slot(next(self._numbers))
        self._calls.append(f"{_variable(result)} = {function}({', '.join(args)})")
        return result

    def _constant(self, value: Any) -> Slot:
        slot = Slot(next(self._numbers))
        self._constants[_variable(slot)] = value
        return slot

    def finish(self, otherwise: Site) -> Site:
        """The result holds none of the examples."""
        operands = ", ".join(_variable(Slot(index)) for index in range(len(self._examples)))
        source = _SOURCE.format(operands=operands, calls="\n    ".join(self._calls))
        code, profiled = compile(source, f"<{__name__}>", "exec"), {**self._constants, **self._profiled}
        exec(code, profiled)
        plain = dict(self._constants, current_device=driver.active.get_current_device, index=self.device.index)
        plain.update(is_profiling=is_profiling, unusual=_on_device(self.device, profiled["make_calls"]))
        exec(code, plain)
        replay = plain["replay"]
        if self._is_small:
            replay = _if_same_sizes(list(self._is_small.items()), self._limit, replay, otherwise)
        return _if_pinned(sorted(self._pinned), self.device.index, replay, otherwise) if self._pinned else replay


def _tensor_positions(template: Launch) -> list[int]:
    return [template.operands[name].index for name in template.description.tensors]


def _variable(slot: Slot) -> str:
    return f"v{slot.index}"


def _on_device(device: torch.device, make_calls: Site) -> Site:
    def run(*operands: Any) -> None:
        with torch.get_device_module(device).device(device):
            make_calls(*operands)

    return run


def _if_same_sizes(are_small: list[tuple[int, bool]], limit: Any, replay: Site, otherwise: Site) -> Site:
    def run(*operands: Any) -> None:
        for position, is_small in are_small:
            if (operands[position].untyped_storage().nbytes() <= limit) != is_small:
                return otherwise(*operands)
        return replay(*operands)

    return run


def _if_pinned(positions: list[int], index: int, replay: Site, otherwise: Site) -> Site:
    """Tensors on the host go to the current GPU, and only if they are pinned."""

    def run(*operands: Any) -> None:
        are_pinned = all(operands[at].is_pinned() or not operands[at].numel() for at in positions)
        return (replay if are_pinned and driver.active.get_current_device() == index else otherwise)(*operands)

    return run


def _in_range(name: str, launcher: Callable[..., None]) -> Callable[..., None]:
    def launch(*args: Any) -> None:
        with profile_range(name):
            launcher(*args)

    return launch


def _data_ptr(tensor: torch.Tensor, offset: int) -> int:
    return tensor.data_ptr() + offset


def _address(tensor: torch.Tensor, offset: int, dtype: Any) -> Address:
    return Address(tensor.data_ptr() + offset, dtype)


def _tuple(fields: Sequence[str] | None, *items: Any) -> tuple[Any, ...]:
    return items if fields is None else make_tuple(items, fields)


def _descriptor(kind: type, fixed: dict[str, Any], base: Any, *sizes: int) -> Any:
    rank = len(sizes) // 2
    return kind(base=base, shape=list(sizes[:rank]), strides=list(sizes[rank:]), **fixed)
