"""Checks a fused kernel against the plain one, for one specialization. Each check gives a reason to refuse, or None.

A launch here has its config, and holds numbers only: for a tensor, the low bits of its address.
"""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError

from ...analysis.costs import launch_costs
from ...analysis.symbolic import specialization_of
from ...compat.triton_binary import programs_per_multiprocessor, resources_of
from ...compat.triton_compiler import Specialization, answering_for, inlined_text
from ...description.fusion import Fusion, Rule
from ...description.launch import Launch
from ...description.source_hash import SourceHash
from ...description.wrapper import CannotWrap
from ...parallel.compiler import compile_here, compile_together
from ..launcher.dispatch_cache import remember
from .kernels import fused_launches, plain, wrapped
from .rounding import why_rounded_differently
from .virtual import NoHandle, NotVirtual

_FIRST_WITH_OVERLAP = 90
_ENOUGH_PROGRAMS = 1024  # for a GPU to hide the latency of one behind the others
_MOST_LOADS = 1.5  # of each element, on average; those that are masked count too
_OF_THE_MACHINE = OSError, MemoryError, RecursionError

_log = logging.getLogger(__name__)
_checked: dict[str, str | None] = {}


class PassingReason(str):
    """One that another process may not meet, such as a full disk."""


def never_raising(check: Callable[..., str | None]) -> Callable[..., str | None]:
    """An error is one more reason not to fuse. If the plain kernel has it too, its own launch will raise it."""

    @functools.wraps(check)
    def guarded(*args: Any) -> str | None:
        try:
            return check(*args)
        except Exception as error:
            _log.debug("Error in a fused kernel", exc_info=True)
            is_in_kernel = isinstance(error, CompilationError)
            while error.__cause__ is not None and isinstance(error.__cause__, Exception):
                error = error.__cause__
            if isinstance(error, CannotWrap | NotVirtual):
                return str(error)
            if NoHandle.__name__ in str(error):
                return "the kernel uses the tensor for more than loads and stores"
            last_line = (str(error).strip().splitlines() or [""])[-1][:200]
            reason = f"the kernel does not compile with it ({type(error).__name__}: {last_line})"
            return reason if is_in_kernel and not isinstance(error, _OF_THE_MACHINE) else PassingReason(reason)

    return guarded


@never_raising
def check_source(launch: Launch, fusion: Fusion, target: GPUTarget) -> str | None:
    """Whether the fused kernel does what the plain one does. It needs only Triton's front end."""
    fused = specialization_of(wrapped(launch, fusion), target)
    source = fused.source
    key = repr((id(source.fn), source.signature, source.constants, source.attrs, fused.options, target))
    if key not in _checked:
        with answering_for(target):
            remember(_checked, key, never_raising(_why_not_equivalent)(launch, fusion, fused))
    return _checked[key]


@never_raising
def check_fills(launch: Launch, fusion: Fusion, target: GPUTarget) -> str | None:
    """Whether the kernels that run first compile. Triton cannot make each constant in each dtype."""
    with answering_for(target):
        for fill in fused_launches(launch, fusion)[:-1]:
            specialization_of(fill, target).generate_ttir()
    return None


def _why_not_equivalent(launch: Launch, fusion: Fusion, fused: Specialization) -> str | None:
    for name, value in (item for rule in fusion.rules for item in rule.options.items()):
        if getattr(fused.options, name, value) != value:
            return f"the kernel is compiled with another `{name}` than Inductor's kernels are"
    reason = _why_not_overlapped(launch, fused.target) if fusion.overlaps else None
    if fusion.rules:
        reason = reason or _why_no_rules(launch, dataclasses.replace(fusion, overlaps=False), fused.target)
    if reason is None:
        fused.generate_ttir()
    return reason


def _why_no_rules(launch: Launch, fusion: Fusion, target: GPUTarget) -> str | None:
    real = _text(launch, dataclasses.replace(fusion, rules=()), target)
    if "tt.dot" in real and not all(rule.is_epilogue for rule in fusion.rules):
        return "a kernel with `tl.dot` loads its inputs many times"
    return None if _text(launch, fusion, target) == real else "the kernel can tell a fused operand from a real one"


def _text(launch: Launch, fusion: Fusion, target: GPUTarget) -> str:
    return inlined_text(specialization_of(wrapped(launch, fusion, with_rules=False), target))


def _why_not_overlapped(launch: Launch, target: GPUTarget) -> str | None:
    if target.arch < _FIRST_WITH_OVERLAP:
        return "the GPU is older than Hopper"
    options = launch.description.options
    source = SourceHash(
        launch.description.kernel.resolve(), *launch.description.call_arguments(lambda *_: 0).flattened()
    )
    if options.get("launch_pdl") or options.get("launch_cooperative_grid") or source.mentions("gdc_", "griddepcontrol"):
        return "the kernel is a dependent or a cooperative launch already"
    return None


@dataclasses.dataclass(frozen=True)
class Binaries:
    """The two binaries of a launch."""

    plain: Any
    fused: Any

    @classmethod
    def of(cls, launch: Launch, fusion: Fusion, target: GPUTarget) -> "Binaries":
        both = [specialization_of(each, target) for each in (plain(launch), wrapped(launch, fusion))]
        compile_together(both)
        return cls(*map(compile_here, both))

    @property
    def has_loop(self) -> bool:
        """If so, a rule may add its latency to each of many steps that run one after another."""
        return re.search(r"scf\.(for|while)", self.plain.asm["ttir"]) is not None

    def why_unfit(self, shared_bytes: int) -> str | None:
        """What rules the fused one out, however fast it is."""
        if self.fused.metadata.shared > shared_bytes:
            return f"it would need {self.fused.metadata.shared} bytes of shared memory, and the GPU has {shared_bytes}"
        if resources_of(self.fused).stack > resources_of(self.plain).stack:
            return "it would spill registers"
        return why_rounded_differently(self.plain.asm, self.fused.asm)

    def why_doubtful(self, launch: Launch, fusion: Fusion, shared_bytes: int) -> str | None:
        """What may make the fused one slower. Only a timing can tell."""
        before, after = (programs_per_multiprocessor(each, shared_bytes) for each in (self.plain, self.fused))
        if after < before:
            return "fewer programs would fit on a multiprocessor"
        if not all(rule.is_cheap for rule in fusion.rules):
            if "tt.dot" in self.plain.asm["ttir"]:
                return "the tensor cores would wait for it"
            if self.has_loop and math.prod(launch.grid) < _ENOUGH_PROGRAMS:
                return "it would run in the loop of a kernel with few programs"
        if _has_scalar_stores(self.fused) and not _has_scalar_stores(self.plain):
            return "it would store fewer elements at a time"
        if not all(rule.is_epilogue or _loads_once(launch, rule, self.plain.metadata.target) for rule in fusion.rules):
            return "the kernel may load each element several times"
        return None


def _loads_once(launch: Launch, rule: Rule, target: GPUTarget) -> bool:
    counts = [launch_costs(plain(launch), target).loaded[operand] for operand in rule.starts]
    return None not in counts and sum(filter(None, counts)) <= _MOST_LOADS * launch.operands[rule.size]


def _has_scalar_stores(binary: Any) -> bool:
    return re.search(r"st\.global(?!\S*\.v\d)\S*\.b(8|16|32) ", binary.asm["ptx"]) is not None
