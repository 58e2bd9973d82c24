"""An autotuned launch in generated code. Once a key has its config, it is launched like any other."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...description.configs import call_pre_hook, configured, key_values, must_call_hook, tuner_of, with_grid
from ...description.launch import Launch, tuning_of
from ..bytecode import is_self_contained
from ..launcher.call_site import ChosenLaunch, make_call_site, with_tensors
from ..launcher.dispatch_cache import Assignment, remember
from ..launcher.packing import Slot, fill_slots
from ..triton_launch import call_arguments, device_for, device_of
from . import LATEST_VARIANTS, Choice, run_tuned
from .checks import check_descriptors, unforeseen_config
from .proxies import GridProxy
from .tensors import with_views

Site = Callable[..., None]


class TunedLaunch:
    """An autotuned member of a call site. It goes through the autotuner only for a key that has no config yet."""

    def __init__(self, template: Launch, roles: str, gpu: int | None) -> None:
        self.template, self._roles, self._gpu = template, roles, gpu
        self._tuner, self._tuning = tuner_of(template), tuning_of(template.description)
        self.key_positions: Sequence[int] = [each.index for each in key_values(template) if isinstance(each, Slot)]
        self._tensor_names = template.description.tensors
        self._choices: dict[Any, Choice] = {}
        self._sites: dict[Any, Site] = {}  # by config

    def run(self, *operands: Any) -> None:
        if (choice := self._choice(operands)) is None:
            if (choice := run_tuned(fill_slots(self.template, with_tensors(self._roles, operands)))) is not None:
                remember(self._choices, self._key(operands), choice)
            return
        for owner, name, value in self._assignments(choice):
            owner[name] = value
        if (site := self._sites.get(choice.config)) is None:
            site = self._site_for(choice)
            remember(self._sites, choice.config, site)
        site(*operands)

    def chosen_launch(self, operands: Sequence[Any]) -> ChosenLaunch | None:
        if (choice := self._choice(operands)) is None:
            return None
        templates = [] if self._calls_hook(choice) else [self._configured(choice)]
        return ChosenLaunch(templates, ((choice.cache, choice.key, choice.config),), self._assignments(choice))

    def report(self, operands: Sequence[Any]) -> tuple[Launch, dict[str, Any] | None, Sequence[str]]:
        if (choice := self._choice(operands)) is None:
            return self.template, None, ()
        return self._configured(choice), choice.config.all_kwargs(), ()

    def _key(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        key = tuple(operands[position] for position in self.key_positions)
        if self._gpu is not None:
            return key
        # The same graph may be interpreted in one call, where no config is timed, and have pinned tensors in the next.
        values = with_tensors(self._roles, operands)
        return *key, device_for([values[self.template.operands[name].index] for name in self._tensor_names])

    def _choice(self, operands: Sequence[Any]) -> Choice | None:
        choice = self._choices.get(self._key(operands))
        return choice if choice is not None and choice.cache.get(choice.key) is choice.config else None

    def _assignments(self, choice: Choice) -> tuple[Assignment, ...]:
        variants = LATEST_VARIANTS[self._tuning.tuner]
        return (vars(self._tuner), "best_config", choice.config), (variants, self._tuning.number, choice.variant)

    def _calls_hook(self, choice: Choice) -> bool:
        return must_call_hook(self._tuning, self._tuner, choice.config)

    def _configured(self, choice: Choice) -> Launch:
        return configured(self.template, choice.variant, choice.config.all_kwargs())

    def _site_for(self, choice: Choice) -> Site:
        site = make_call_site([self._configured(choice)], self._roles, self._gpu)
        if not self._calls_hook(choice):
            return site
        template, tuner, roles = self.template, self._tuner, self._roles
        may_be_replayed = self._tuning.hooks_have_state or is_self_contained(choice.config.pre_hook)

        def run_with_hook(*operands: Any) -> None:
            launch = with_views(fill_slots(template, with_tensors(roles, operands)))
            if not may_be_replayed and device_of(launch).type == "cuda" and torch.cuda.is_current_stream_capturing():
                what = "pruning has brought in a hook with state, which a CUDA graph cannot replay"
                raise unforeseen_config(launch, what)
            call = with_grid(call_arguments(launch), GridProxy.of(launch))
            call_pre_hook(tuner, choice.config, *call)
            check_descriptors(launch, choice.variant, call)
            site(*operands)

        return run_with_hook
