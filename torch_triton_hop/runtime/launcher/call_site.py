"""A call site makes a batch of consecutive launches in generated code, on the fastest path that covers them."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ...compat.triton_compiler import has_driver
from ...description.launch import Launch
from ...utils import events
from ..binary import compiled_binary
from ..launch_hooks import guard_hooks, has_hooks
from ..scratch import from_allocator, from_torch
from ..triton_launch import device_for, run_directly
from ..write_check import is_checking
from . import extension
from .dispatch_cache import Assignment, CacheEntry, Guard, LauncherLog, remember
from .packing import NotCovered, Slot, fill_slots, pack_launch, template_arguments
from .replay import make_replay

# The roles of a call site's operands, as csrc/call_site.h knows them. A handle is the address of a C++ tensor.
TENSOR, HANDLE, OFFSET, SCALAR, SIZE = "t", "h", "o", "s", "n"

NOT_ON_ONE_GPU = "its tensors are not all on one CUDA device"
_HOOKED = "a launch hook is set"

_log = logging.getLogger(__name__)


class ChosenLaunch(NamedTuple):
    """What a member of a call site comes to for a key. It holds for as long as the guards do."""

    templates: Sequence[Launch]  # none if Python must run before each launch
    guards: tuple[Guard, ...] = ()
    assignments: tuple[Assignment, ...] = ()
    run: Callable[..., None] | None = None  # without templates: a quicker way than the member's own `run`


class Choosing(Protocol):
    """A member of a call site that chooses its binary at run time: an autotuned launch, or one with a fusion."""

    template: Launch
    key_positions: Sequence[int]  # of the operands on which the choice depends

    def run(self, *operands: Any) -> None:
        """Makes the launch, and tunes first if it must."""

    def chosen_launch(self, operands: Sequence[Any]) -> ChosenLaunch | None:
        """Its choice for these operands, or None until it has run with their key."""

    def report(self, operands: Sequence[Any]) -> tuple[Launch, dict[str, Any] | None, Sequence[str]]:
        """The template with the chosen config applied, that config's values, and the verdicts on its fusion."""


def make_call_site(members: Sequence[Launch | Choosing], roles: str, gpu: int | None) -> Callable[..., None]:
    """A function of the launches' operands. `gpu` is the CUDA device that holds all their tensors, if one does."""
    call_site = CallSite(members, roles, gpu)
    launch = call_site.make_dispatcher()
    return functools.partial(call_site.launch_and_emit, launch) if events.is_listening() else launch


def bind_launch(launch: Launch) -> Callable[[], None]:
    """A function without arguments that makes this launch, for making it many times."""
    names = launch.description.tensors
    gpu = only_gpu({launch.operands[name].device for name in names})
    slots = {name: Slot(index) for index, name in enumerate(names)}
    run = make_call_site([launch.with_operands(slots)], TENSOR * len(names), gpu)
    return functools.partial(run, *(launch.operands[name] for name in names))


def only_gpu(devices: set[torch.device]) -> int | None:
    """The index of the CUDA device, if that is all that `devices` holds."""
    if len(devices) != 1:
        return None
    (device,) = devices
    return device.index if device.type == "cuda" else None


def with_tensors(roles: str, operands: Sequence[Any]) -> list[Any]:
    """The operands with a tensor in place of each handle."""
    pairs = zip(roles, operands, strict=True)
    return [extension.tensor_behind(each) if role == HANDLE and type(each) is int else each for role, each in pairs]


def has_gpu() -> bool:
    return has_driver() and torch.accelerator.is_available()


def _runs_on_gpu(template: Launch, values: Sequence[Any]) -> bool:
    tensors = [values[template.operands[name].index] for name in template.description.tensors]
    return device_for(tensors).type not in ("cpu", "meta")


class CallSite:
    """The Python half of a call site. The C dispatcher calls `learn` whenever the operands have a new key."""

    def __init__(self, members: Sequence[Launch | Choosing], roles: str, gpu: int | None) -> None:
        self.members, self.roles, self.gpu = members, roles, gpu
        self._distinct = {id(each): each for each in members}
        self._cache: dict[Any, CacheEntry] = {}
        self._templates = [each if isinstance(each, Launch) else each.template for each in self._distinct.values()]
        names = (each.description.kernel.short_name for each in self._templates)
        self._events = LauncherLog(_log, names, is_eager=False)

    def make_dispatcher(self) -> Callable[..., None]:
        """The C launcher's function for these launches, or ours if the launcher cannot take them."""
        if reason := self._why_never_packed():
            self._events.report_fallback(reason)
        if is_checking() or (self.gpu is None and not has_gpu()) or self._has_too_many_operands():
            return self.run_directly
        keyed = {position for each in self.members if not isinstance(each, Launch) for position in each.key_positions}
        roles = "".join(role.upper() if position in keyed else role for position, role in enumerate(self.roles))
        return extension.launcher().batch_dispatcher(roles.encode(), self._cache, self.learn)

    def _why_never_packed(self) -> str | None:
        if self.gpu is None:
            return NOT_ON_ONE_GPU
        if torch.version.hip:
            return "the GPU is not NVIDIA's"
        if is_checking():
            return "TRITON_HOP_CHECK is set"
        return f"it has over {extension.launcher().MAX_OPERANDS} operands" if self._has_too_many_operands() else None

    def _has_too_many_operands(self) -> bool:
        return len(self.roles) > extension.launcher().MAX_OPERANDS

    def launch_and_emit(self, launch: Callable[..., None], *operands: Any) -> None:
        """Reports each launch with the path that it takes from now on, which is without the autotuner."""
        with events.mute():
            launch(*operands)
        for member in self.members if events.is_listening() else ():
            template, config, fusions = (member, None, ()) if isinstance(member, Launch) else member.report(operands)
            values = with_tensors(self.roles, operands)
            reason = self._why_not_in_c(template, values)
            events.emit(events.LaunchRan(fill_slots(template, values), config, reason, fusions))

    def _why_not_in_c(self, template: Launch, values: Sequence[Any]) -> str | None:
        if reason := self._why_never_packed():
            return reason
        if has_hooks():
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
        """The cache entry for this call. It is stored under `key` unless tuning is to come, or no GPU runs it."""
        guards, values = guard_hooks(), with_tensors(self.roles, operands)
        if self.gpu is None and not all(_runs_on_gpu(each, values) for each in self._templates):
            return CacheEntry(self.run_directly)
        separately = self.run_directly if len(self.members) == 1 else self._run_one_by_one
        chosen = {}
        for identity, each in self._distinct.items():
            found = ChosenLaunch([each]) if isinstance(each, Launch) else each.chosen_launch(operands)
            if found is None:
                return CacheEntry(separately)  # a launch is tuned on what those before it have written
            chosen[identity] = found
        try:
            entry = self._make_entry([chosen[id(each)] for each in self.members], values, guards)
        except NotCovered:
            shortcut = chosen[id(self.members[0])].run if len(self.members) == 1 else None
            entry = CacheEntry(shortcut or separately, tuple(guards))
        remember(self._cache, key, entry)
        return entry

    def _make_entry(self, chosen: Sequence[ChosenLaunch], values: Sequence[Any], guards: list[Guard]) -> CacheEntry:
        if not all(each.templates for each in chosen):
            raise NotCovered("Python must run first")
        templates = [template for each in chosen for template in each.templates]
        target: Any = self._pack_all(templates, values)
        if target is None:
            target, needed = self._replay(templates, values)
            guards = [*guards, *needed]
        distinct = {id(each): each for each in chosen}.values()
        # Of several assignments to one place, only the last is kept.
        last = {(id(item[0]), item[1]): item for each in chosen for item in each.assignments}
        return CacheEntry(target, (*guards, *(item for each in distinct for item in each.guards)), tuple(last.values()))

    def _pack_all(self, templates: Sequence[Launch], values: Sequence[Any]) -> tuple[Any, ...] | None:
        """None if none of them can be packed. Raises NotCovered if some may be, each in a call site of its own."""
        if self._why_never_packed():
            return None
        if has_hooks():
            self._events.report_fallback(_HOOKED)
            return None
        try:
            packed = {key: self._pack(each, values) for key, each in {id(each): each for each in templates}.items()}
        except NotCovered as need:
            if len(self._distinct) > 1:
                raise
            self._events.report_fallback(str(need))
            return None
        self._events.report_packed()
        return tuple(packed[id(each)] for each in templates)

    def _replay(self, templates: Sequence[Launch], values: Sequence[Any]) -> tuple[Callable[..., None], list[Guard]]:
        replay, guards = make_replay(templates, values, self.gpu, self.run_directly)
        if HANDLE in self.roles:
            return lambda *operands: replay(*with_tensors(self.roles, operands)), guards
        return replay, guards

    def _pack(self, template: Launch, values: Sequence[Any]) -> Any:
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
