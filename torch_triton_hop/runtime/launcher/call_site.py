"""A call site makes a batch of consecutive launches in generated code, on the fastest path that covers them."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ...description.launch import Launch
from ...utils import events
from ..binary import compiled_binary
from ..launch_hooks import guard_no_hooks
from ..scratch import from_allocator, from_torch
from ..triton_launch import run_directly
from ..write_check import is_checking
from . import extension
from .dispatch_cache import Assignment, CacheEntry, Guard, LauncherLog, remember
from .packing import NotCovered, Slot, fill_slots, pack_launch, template_arguments

# The roles of a call site's operands, as csrc/call_site.h knows them. A handle is the address of a C++ tensor.
TENSOR, HANDLE, OFFSET, SCALAR, SIZE = "t", "h", "o", "s", "n"

NOT_ON_ONE_GPU = "its tensors are not all on one CUDA device"
_HOOKED = "a launch hook is set"

_log = logging.getLogger(__name__)


class ChosenLaunch(NamedTuple):
    """An autotuned launch with the config that was chosen for a key. It holds for as long as the guards do."""

    template: Launch | None  # None if a hook must run before each launch
    guards: tuple[Guard, ...] = ()
    assignments: tuple[Assignment, ...] = ()


class Tuned(Protocol):
    """An autotuned member of a call site. runtime/tuning/call_site.py has the implementation."""

    template: Launch
    key_positions: Sequence[int]  # of the operands on which the choice depends

    def run(self, *operands: Any) -> None:
        """Makes the launch, and tunes first if it must."""

    def chosen_launch(self, operands: Sequence[Any]) -> ChosenLaunch | None:
        """The launch with its config for these operands, or None until it has run with their key."""

    def config_for(self, operands: Sequence[Any]) -> Any:
        """The template with the chosen config applied, and that config's values."""


def make_call_site(members: Sequence[Launch | Tuned], roles: str, gpu: int | None) -> Callable[..., None]:
    """A function of the launches' operands. `gpu` is the CUDA device that holds all their tensors, if one does."""
    call_site = CallSite(members, roles, gpu)
    launch = call_site.make_dispatcher()
    return functools.partial(call_site.launch_and_emit, launch) if events.is_listening() else launch


def bind_launch(launch: Launch) -> Callable[[], None]:
    """A function without arguments that makes this launch, for making it many times."""
    names = launch.description.tensors
    gpu = only_gpu({launch.operands[name].device for name in names})
    slots = {name: Slot(index) for index, name in enumerate(names)}
    run = make_call_site([dataclasses.replace(launch, operands={**launch.operands, **slots})], TENSOR * len(names), gpu)
    return functools.partial(run, *(launch.operands[name] for name in names))


def only_gpu(devices: set[torch.device]) -> int | None:
    """The index of the CUDA device, if that is all that `devices` holds."""
    if len(devices) != 1:
        return None
    (device,) = devices
    return device.index if device.type == "cuda" else None


def with_tensors(roles: str, operands: Sequence[Any]) -> list[Any]:
    """The operands with a tensor in place of each handle."""
    return [
        extension.tensor_behind(each) if role == HANDLE else each for role, each in zip(roles, operands, strict=True)
    ]


class CallSite:
    """The Python half of a call site. The C dispatcher calls `learn` whenever the operands have a new key."""

    def __init__(self, members: Sequence[Launch | Tuned], roles: str, gpu: int | None) -> None:
        self.members, self.roles, self.gpu = members, roles, gpu
        self._distinct = {id(each): each for each in members}
        self._cache: dict[Any, CacheEntry] = {}
        templates = (each if isinstance(each, Launch) else each.template for each in members)
        self._events = LauncherLog(_log, (each.description.kernel.short_name for each in templates), is_eager=False)

    def make_dispatcher(self) -> Callable[..., None]:
        """The C launcher's function for these launches, or ours if the launcher cannot take them."""
        if reason := self._why_no_dispatcher():
            self._events.report_fallback(reason)
            return self.run_directly
        keyed = {position for each in self.members if not isinstance(each, Launch) for position in each.key_positions}
        roles = "".join(role.upper() if position in keyed else role for position, role in enumerate(self.roles))
        return extension.launcher().batch_dispatcher(roles.encode(), self._cache, self.learn)

    def _why_no_dispatcher(self) -> str | None:
        if self.gpu is None:
            return NOT_ON_ONE_GPU
        if torch.version.hip:
            return "the GPU is not NVIDIA's"
        if is_checking():
            return "TRITON_HOP_CHECK is set"
        most = extension.launcher().MAX_OPERANDS
        return f"it has over {most} operands" if len(self.roles) > most else None

    def launch_and_emit(self, launch: Callable[..., None], *operands: Any) -> None:
        """Reports each launch with the path that it takes from now on, which is without the autotuner."""
        with events.mute():
            launch(*operands)
        for member in self.members if events.is_listening() else ():
            template, config = (member, None) if isinstance(member, Launch) else member.config_for(operands)
            values = with_tensors(self.roles, operands)
            events.emit(events.LaunchRan(fill_slots(template, values), config, self._why_not_in_c(template, values)))

    def _why_not_in_c(self, template: Launch, values: Sequence[Any]) -> str | None:
        if reason := self._why_no_dispatcher():
            return reason
        if guard_no_hooks() is None:
            return _HOOKED
        try:
            self._pack(template, values)
        except NotCovered as need:
            return str(need)
        return None

    def run_directly(self, *operands: Any) -> None:
        values = with_tensors(self.roles, operands)
        for each in self.members:
            if isinstance(each, Launch):
                run_directly(fill_slots(each, values))
            else:
                each.run(*operands)

    def learn(self, key: Any, *operands: Any) -> CacheEntry:
        """The cache entry for this call. It is stored under `key` unless a launch hook is set or tuning is to come."""
        if (no_hooks := guard_no_hooks()) is None:
            self._events.report_fallback(_HOOKED)
            return CacheEntry(self.run_directly)
        separately = CacheEntry(self.run_directly if len(self.members) == 1 else self._run_one_by_one)
        chosen = {}
        for identity, each in self._distinct.items():
            found = ChosenLaunch(each) if isinstance(each, Launch) else each.chosen_launch(operands)
            if found is None:
                return separately  # a launch is tuned on what those before it have written
            chosen[identity] = found
        try:
            entry = self._make_entry(chosen, with_tensors(self.roles, operands), no_hooks)
            self._events.report_packed()
        except NotCovered as need:
            entry = separately
            # Otherwise the call site that is made for the single launch reports it.
            if len(self.members) == 1 and all(each.template for each in chosen.values()):
                self._events.report_fallback(str(need))
        remember(self._cache, key, entry)
        return entry

    def _make_entry(
        self, chosen: Mapping[int, ChosenLaunch], values: Sequence[Any], no_hooks: list[Guard]
    ) -> CacheEntry:
        packed = {identity: self._pack(each.template, values) for identity, each in chosen.items()}
        guards = (*no_hooks, *(guard for each in chosen.values() for guard in each.guards))
        # Of several assignments to one place, only the last is kept.
        last = {(id(item[0]), item[1]): item for each in self.members for item in chosen[id(each)].assignments}
        return CacheEntry(tuple(packed[id(each)] for each in self.members), guards, tuple(last.values()))

    def _pack(self, template: Launch | None, values: Sequence[Any]) -> Any:
        if template is None:
            raise NotCovered("the config's pre_hook must run first")
        assert self.gpu is not None
        example = fill_slots(template, values)
        arguments = template_arguments(template, example.operands)
        allocate = from_torch if template.description.own_scratch else from_allocator
        with torch.cuda.device(self.gpu):
            return pack_launch(compiled_binary(example), arguments, template.grid, self.gpu, allocate)

    def _run_one_by_one(self, *operands: Any) -> None:
        for each in self.members:
            self._single_call_sites[id(each)](*operands)

    @functools.cached_property
    def _single_call_sites(self) -> dict[int, Callable[..., None]]:
        return {identity: make_call_site([each], self.roles, self.gpu) for identity, each in self._distinct.items()}
