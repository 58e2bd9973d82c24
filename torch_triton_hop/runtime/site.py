"""One launch in generated code, on the fastest path that covers it."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from ..description.launch import Launch
from . import native
from .checking import checking_is_on
from .direct import call_arguments, run_directly
from .plan import NotCovered, filled, lay_out

# The roles of a site's operands, as launcher.c knows them.
TENSOR, OFFSET, SCALAR, SIZE = "t", "o", "s", "n"

_PLANS_PER_SITE = 64


def make_site(template: Launch, roles: str, gpu: int | None) -> Callable[..., None]:
    """A function of the launch's operands. `gpu` is the CUDA device that holds all its tensors, if one does."""
    planner = Planner(template, gpu)
    if gpu is None or torch.version.hip or checking_is_on() or len(roles) > native.launcher().MAX_OPERANDS:
        return planner.run_directly
    return native.launcher().Site(roles.encode(), planner.select)


class Planner:
    """Answers a site whenever its operands fall into a new class."""

    def __init__(self, template: Launch, gpu: int | None) -> None:
        self._template = template
        self._gpu = gpu
        self._plans: collections.OrderedDict[bytes, Any] = collections.OrderedDict()

    def run_directly(self, *operands: Any) -> None:
        run_directly(filled(self._template, operands))

    def select(self, key: bytes, operands: Sequence[Any]) -> Any:
        plan = self._plans.get(key)
        if plan is None:
            try:
                plan = self._plan(filled(self._template, operands))
            except NotCovered:
                plan = self.run_directly
            self._plans[key] = plan
            if len(self._plans) > _PLANS_PER_SITE:
                self._plans.popitem(last=False)
        return plan

    def _plan(self, example: Launch) -> Any:
        assert self._gpu is not None
        binary = load_binary(example, self._gpu)
        tables, launcher = lay_out(self._template, example, binary, self._gpu), native.launcher()
        if len(tables.parameters) > launcher.MAX_PARAMETERS or len(tables.maps) > launcher.MAX_MAPS:
            raise NotCovered
        subject = f"the Triton kernel `{example.description.kernel.name}`"
        return launcher.Plan(*tables.as_bytes(), subject, binary, torch._C._cuda_getCurrentRawStream)


def load_binary(launch: Launch, gpu: int) -> Any:
    """The very binary that an eager launch would use, from the kernel's own cache."""
    kernel = launch.description.kernel.resolve()
    if not isinstance(kernel, JITFunction):
        raise NotCovered
    with torch.cuda.device(gpu):
        call = call_arguments(launch)
        binary = kernel.run(*call.args, grid=None, warmup=True, **call.kwargs)
        if binary is None:  # a jit_cache_hook has vetoed the compilation
            raise NotCovered
        binary = binary.result() if hasattr(binary, "result") else binary
        if isinstance(binary.run, functools.partial):  # reading `run` loads it; a partial raises OutOfResources
            raise NotCovered
        return binary
