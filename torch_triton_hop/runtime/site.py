"""Consecutive launches in generated code, on the fastest path that covers them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from ..description.launch import Launch
from ..description.parameters import DataPtr, Descriptor, Scalar
from . import native
from .checking import checking_is_on
from .direct import call_arguments, run_directly
from .observers import while_unhooked
from .plan import Layout, NotCovered, Slot, filled
from .routes import Route, remember
from .scratch import from_allocator, from_torch

# The roles of a site's operands, as csrc/site.h knows them. A handle is the address of a C++ tensor.
TENSOR, HANDLE, OFFSET, SCALAR, SIZE, TUNING_KEY, UNUSED = "t", "h", "o", "s", "n", "k", "-"


def make_site(templates: Sequence[Launch], roles: str, gpu: int | None) -> Callable[..., None]:
    """A function of the launches' operands. `gpu` is the CUDA device that holds all their tensors, if one does."""
    planner = _Planner(templates, roles, gpu)
    if not takes_launcher(roles, gpu):
        return planner.run_directly
    return native.launcher().site(roles.encode(), planner.routes, planner.learn)


def bound_site(launch: Launch) -> Callable[[], None]:
    """For making one launch many times."""
    names, devices = launch.description.tensors, {launch.operands[name].device for name in launch.description.tensors}
    gpu = device.index if len(devices) == 1 and (device := devices.pop()).type == "cuda" else None
    slots = {name: Slot(index) for index, name in enumerate(names)}
    site = make_site([dataclasses.replace(launch, operands={**launch.operands, **slots})], TENSOR * len(names), gpu)
    return functools.partial(site, *(launch.operands[name] for name in names))


def takes_launcher(roles: str, gpu: int | None) -> bool:
    return not (gpu is None or torch.version.hip or checking_is_on() or len(roles) > native.launcher().MAX_OPERANDS)


def with_tensors(roles: str, operands: Sequence[Any]) -> list[Any]:
    return [native.tensor_behind(each) if role == HANDLE else each for role, each in zip(roles, operands, strict=True)]


class _Planner:
    """Answers a site whenever its operands fall into a new class."""

    def __init__(self, templates: Sequence[Launch], roles: str, gpu: int | None) -> None:
        self._templates, self._roles, self._gpu = templates, roles, gpu
        self.routes: dict[Any, Route] = {}

    def run_directly(self, *operands: Any) -> None:
        values = with_tensors(self._roles, operands)
        for template in self._templates:
            run_directly(filled(template, values))

    def learn(self, key: Any, *operands: Any) -> Route:
        assert self._gpu is not None
        if (watches := while_unhooked()) is None:
            return Route(self.run_directly)
        values, distinct = with_tensors(self._roles, operands), {id(each): each for each in self._templates}
        try:
            with torch.cuda.device(self._gpu):
                plans = {identity: _plan(each, filled(each, values), self._gpu) for identity, each in distinct.items()}
            route = Route(tuple(plans[id(each)] for each in self._templates), tuple(watches))
        except NotCovered:
            route = Route(self.run_directly if len(self._templates) == 1 else self._one_by_one)
        remember(self.routes, key, route)
        return route

    def _one_by_one(self, *operands: Any) -> None:
        for site in self._single_sites:
            site(*operands)

    @functools.cached_property
    def _single_sites(self) -> list[Callable[..., None]]:
        return [make_site([each], self._roles, self._gpu) for each in self._templates]


def _plan(template: Launch, example: Launch, gpu: int) -> Any:
    layout = Layout(compiled_binary(example))
    for name, operand in template.description.operands.items():
        value, offset = template.operands[name], template.offsets.get(name, 0)
        if isinstance(operand, Scalar):
            layout.add_number(name, value, example.operands[name])
        elif isinstance(operand, Descriptor):
            layout.add_descriptor(template.descriptors[name], value, offset)
        elif isinstance(operand, DataPtr) and layout.types[name] not in ("i64", "u64"):
            raise NotCovered  # a null address
        else:
            layout.add_pointer(value, offset)
    return layout.plan(template.grid, gpu, from_torch if template.description.own_scratch else from_allocator)


def compiled_binary(launch: Launch) -> Any:
    """The very binary that an eager launch on the current device would use, from the kernel's own cache."""
    kernel, call = launch.description.kernel.resolve(), call_arguments(launch)
    binary = kernel.run(*call.args, grid=None, warmup=True, **call.kwargs) if isinstance(kernel, JITFunction) else None
    if binary is None:  # also if a jit_cache_hook has vetoed the compilation
        raise NotCovered
    return binary.result() if hasattr(binary, "result") else binary
