"""One launch in generated code, on the fastest path that covers it."""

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
from .plan import Layout, NotCovered, filled
from .routes import Route, remember
from .scratch import from_allocator, from_torch

# The roles of a site's operands, as csrc/site.h knows them. A handle is the address of a C++ tensor.
TENSOR, HANDLE, OFFSET, SCALAR, SIZE, TUNING_KEY, UNUSED = "t", "h", "o", "s", "n", "k", "-"


def make_site(template: Launch, roles: str, gpu: int | None) -> Callable[..., None]:
    """A function of the launch's operands. `gpu` is the CUDA device that holds all its tensors, if one does."""
    planner = _Planner(template, roles, gpu)
    if not takes_launcher(roles, gpu):
        return planner.run_directly
    return native.launcher().site(roles.encode(), planner.routes, planner.learn)


def takes_launcher(roles: str, gpu: int | None) -> bool:
    return not (gpu is None or torch.version.hip or checking_is_on() or len(roles) > native.launcher().MAX_OPERANDS)


def launch_on(template: Launch, roles: str, operands: Sequence[Any]) -> Launch:
    pairs = zip(roles, operands, strict=True)
    return filled(template, [native.tensor_behind(each) if role == HANDLE else each for role, each in pairs])


class _Planner:
    """Answers a site whenever its operands fall into a new class."""

    def __init__(self, template: Launch, roles: str, gpu: int | None) -> None:
        self._template, self._roles, self._gpu = template, roles, gpu
        self.routes: dict[Any, Route] = {}

    def run_directly(self, *operands: Any) -> None:
        run_directly(launch_on(self._template, self._roles, operands))

    def learn(self, key: Any, *operands: Any) -> Route:
        if (watches := while_unhooked()) is None:
            return Route(self.run_directly)
        try:
            route = Route(self._plan(launch_on(self._template, self._roles, operands)), tuple(watches))
        except NotCovered:
            route = Route(self.run_directly)
        remember(self.routes, key, route)
        return route

    def _plan(self, example: Launch) -> Any:
        assert self._gpu is not None
        template = self._template
        with torch.cuda.device(self._gpu):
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
            allocate = from_torch if template.description.own_scratch else from_allocator
            return layout.plan(template.grid, self._gpu, allocate)


def compiled_binary(launch: Launch) -> Any:
    """The very binary that an eager launch on the current device would use, from the kernel's own cache."""
    kernel, call = launch.description.kernel.resolve(), call_arguments(launch)
    binary = kernel.run(*call.args, grid=None, warmup=True, **call.kwargs) if isinstance(kernel, JITFunction) else None
    if binary is None:  # also if a jit_cache_hook has vetoed the compilation
        raise NotCovered
    return binary.result() if hasattr(binary, "result") else binary
