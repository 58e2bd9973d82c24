"""An autotuned launch in generated code. Once a key has its config, the launch goes straight to that config's site."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..description.configured import configured
from ..description.launch import Call, Launch
from ..description.parameters import Scalar, parameter_name
from .direct import call_arguments
from .plan import Slot, filled
from .site import make_site
from .tuning import LATEST_VARIANTS, Choice, Grid, check_descriptors, run_tuned, tuner_of, tuning_of, with_views

Site = Callable[..., None]


class TunedSite:
    def __init__(self, template: Launch, roles: str, gpu: int | None) -> None:
        self._template, self._roles, self._gpu = template, roles, gpu
        self._tuner, self._tuning = tuner_of(template), tuning_of(template.description)
        self._latest_variants = LATEST_VARIANTS[self._tuning.tuner]
        positions = _key_positions(template, self._tuner.keys)
        self._key_of = operator.itemgetter(*positions) if positions else lambda operands: ()
        self._choices: dict[Any, tuple[Choice, Site]] = {}  # as many as the autotuner's own cache has
        self._sites: dict[Any, Site] = {}  # by config

    def __call__(self, *operands: Any) -> None:
        choice, site = self._choices.get(self._key_of(operands), (None, None))
        if choice is None or site is None or choice.cache.get(choice.key) is not choice.config:
            self._tune(operands)
        else:
            self._tuner.best_config, self._latest_variants[self._tuning.number] = choice.config, choice.variant
            site(*operands)

    def _tune(self, operands: Sequence[Any]) -> None:
        choice = run_tuned(filled(self._template, operands))
        if choice is not None:
            if choice.config not in self._sites:
                self._sites[choice.config] = self._site_for(choice)
            self._choices[self._key_of(operands)] = choice, self._sites[choice.config]

    def _site_for(self, choice: Choice) -> Site:
        template, hook, values = self._template, choice.config.pre_hook, choice.config.all_kwargs()
        site = make_site(configured(template, choice.variant, values), self._roles, self._gpu)
        if hook is None or not self._tuning.calls_hooks:
            return site
        tuner = self._tuner

        def after_hook(*operands: Any) -> None:
            launch = with_views(filled(template, operands))
            args, kwargs = call_arguments(launch)
            call = Call(args, {"grid": Grid.of(launch), "warmup": False, **kwargs, **values})
            hook(call.by_name(tuner))
            check_descriptors(launch, choice.variant, call)
            site(*operands)

        return after_hook


def _key_positions(template: Launch, keys: Sequence[str]) -> list[int]:
    """The site's operands on which the autotuner's key depends."""
    values = []
    for name, operand in template.description.operands.items():
        if parameter_name(name) in keys and isinstance(operand, Scalar):
            values.append(template.operands[name])
        elif parameter_name(name) in keys:
            values += template.layouts[name]["shape"]
    return [value.index for value in values if isinstance(value, Slot)]
