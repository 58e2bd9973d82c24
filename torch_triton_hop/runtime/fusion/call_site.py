"""A launch with a fusion in generated code. Each specialization runs fused, or else as the kernels that it replaced."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...description.fusion import Fusion, Rule
from ...description.launch import Launch
from ...description.wrapper import PREFIX
from ...utils import events
from ..launch_hooks import has_hooks
from ..launcher.call_site import TENSOR, ChosenLaunch, make_call_site, with_tensors
from ..launcher.dispatch_cache import remember
from ..launcher.packing import Slot, fill_slots
from ..tuning.call_site import TunedLaunch
from . import kernels
from .choice import Contest, NeedsTiming, why_not_fused

Site = Callable[..., None]

_log = logging.getLogger(__name__)


class FusedLaunch:
    """A member of a call site. The user's autotuner times the plain kernel, since eager shares its choices."""

    def __init__(self, template: Launch, fusion: Fusion, roles: str, gpu: int | None) -> None:
        self.template, self._fusion, self._roles, self._gpu = kernels.plain(template), fusion, roles, gpu
        self._added = {name: value for name, value in template.operands.items() if name.startswith(PREFIX)}
        # The unfused form is given the raw tensors that no longer exist, after the call site's own operands.
        self._missing = [rule for rule in fusion.rules if not rule.keeps_raw]
        self._unfused_roles = roles + TENSOR * len(self._missing)
        raw = {name: Slot(len(roles) + index) for index, rule in enumerate(self._missing) for name in rule.starts}
        self._on_raw = self.template.with_operands(raw)
        is_tuned = template.description.tuning is not None
        self._tuned = TunedLaunch(self._on_raw, self._unfused_roles, gpu) if is_tuned else None
        self.key_positions = self._tuned.key_positions if self._tuned else ()
        self._sites: dict[str, Site] = {}
        self._logged: set[str | None] = set()

    def run(self, *operands: Any) -> None:
        if (launch := self._configured(operands)) is None:
            self._run_unfused(*operands)  # it tunes
            if (launch := self._configured(operands)) is not None:
                self._decide(launch, operands)  # now, because the next call may be recorded in a CUDA graph
        elif self._decide(launch, operands):
            for owner, name, value in self._chosen(operands).assignments:
                owner[name] = value
            self._fused_site(launch)(*operands)
        else:
            self._run_unfused(*operands)

    def chosen_launch(self, operands: Sequence[Any]) -> ChosenLaunch | None:
        if (launch := self._configured(operands)) is None:
            return None
        chosen = self._chosen(operands)
        try:
            if self._refusal(launch, operands) is None:
                return chosen._replace(templates=kernels.fused_launches(launch, self._fusion))
        except NeedsTiming:
            return None
        if self._missing or not chosen.templates:
            return chosen._replace(templates=(), run=self._run_unfused)
        before, after = kernels.around_plain(launch, self._fusion)
        return chosen._replace(templates=[*before, *chosen.templates, *after])

    def report(self, operands: Sequence[Any]) -> tuple[Launch, dict[str, Any] | None, Sequence[str]]:
        launch, config = self._configured(operands), None
        if launch is None:
            return self.template, None, ()
        if self._tuned is not None:
            config = self._tuned.report(self._with_stand_ins(operands))[1]
        try:
            refusal = self._refusal(launch, operands)
        except NeedsTiming:
            refusal = "it could not be timed while a CUDA graph was recorded"
        return kernels.plain(launch), config, list(self._verdicts(refusal))

    def _with_stand_ins(self, operands: Sequence[Any]) -> list[Any]:
        """Operands for a question to the autotuner, which looks at no memory."""
        values = with_tensors(self._roles, operands)
        return [*operands, *(values[self._stand_in(rule).index] for rule in self._missing)]

    def _stand_in(self, rule: Rule) -> Slot:
        return self.template.operands[next(iter(rule.starts))]

    def _chosen(self, operands: Sequence[Any]) -> ChosenLaunch:
        chosen = self._tuned and self._tuned.chosen_launch(self._with_stand_ins(operands))
        return chosen or ChosenLaunch([self._on_raw])

    def _configured(self, operands: Sequence[Any]) -> Launch | None:
        """The template with its config and the fusion's operands. None until it has been tuned for this key."""
        launch = self.template
        if self._tuned is not None:
            if self._tuned.chosen_launch(padded := self._with_stand_ins(operands)) is None:
                return None
            stand_ins = {name: self._stand_in(rule) for rule in self._missing for name in rule.starts}
            launch = self._tuned.report(padded)[0].with_operands(stand_ins)
        return launch.with_operands(self._added)

    def _decide(self, launch: Launch, operands: Sequence[Any]) -> bool:
        """Whether it runs fused. The launches before it have run, so both forms can be timed."""

        def contest() -> list[Callable[[], None]]:
            raw = self._allocate_raw(operands)
            fused, unfused = self._fused_site(launch), self._unfused_site
            return [functools.partial(fused, *operands), functools.partial(unfused, *operands, *raw)]

        try:
            is_recording = self._gpu is not None and torch.cuda.is_current_stream_capturing()
            return self._refusal(launch, operands, None if is_recording else contest) is None
        except NeedsTiming:
            return False

    def _refusal(self, launch: Launch, operands: Sequence[Any], contest: Contest | None = None) -> str | None:
        refusal: str | None
        if not self._chosen(operands).templates:
            refusal = "the config's pre_hook must be given the real tensors"
        elif has_hooks() and getattr(launch.description.kernel.resolve(), "launch_metadata", None):
            refusal = "a launch hook is set, and the kernel's `launch_metadata` must be given the real tensors"
        else:
            refusal = why_not_fused(fill_slots(launch, with_tensors(self._roles, operands)), self._fusion, contest)
        if refusal not in self._logged:
            self._logged.add(refusal)
            events.log_fusions(_log, self.template.description, self._verdicts(refusal))
        return refusal

    def _verdicts(self, refusal: str | None) -> Iterator[str]:
        yield from (events.fusion_verdict(rule.label, refusal) for rule in self._fusion.rules)
        if self._fusion.overlaps:
            yield f"No dependent launch: {refusal}" if refusal else "Launched as a programmatic dependent launch"

    def _fused_site(self, launch: Launch) -> Site:
        if (site := self._sites.get(key := repr((launch.description.to_text(), launch.values())))) is None:
            site = make_call_site(kernels.fused_launches(launch, self._fusion), self._roles, self._gpu)
            remember(self._sites, key, site)
        return site

    def _run_unfused(self, *operands: Any) -> None:
        self._unfused_site(*operands, *self._allocate_raw(operands))

    @functools.cached_property
    def _unfused_site(self) -> Site:
        before, after = kernels.around_plain(self._on_raw.with_operands(self._added), self._fusion)
        with events.mute():
            return make_call_site([*before, self._tuned or self._on_raw, *after], self._unfused_roles, self._gpu)

    def _allocate_raw(self, operands: Sequence[Any]) -> list[torch.Tensor]:
        device = torch.device("cpu") if self._gpu is None else self._gpu
        sizes = (self._added[rule.size] for rule in self._missing)
        sizes = (operands[size.index] if isinstance(size, Slot) else size for size in sizes)
        dtypes = (getattr(torch, rule.dtype) for rule in self._missing)
        return [torch.empty(size, dtype=dtype, device=device) for size, dtype in zip(sizes, dtypes, strict=True)]
