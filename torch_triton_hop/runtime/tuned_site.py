"""An autotuned launch in generated code. Once a key has its config, the launch goes straight to that config's site."""

from collections.abc import Callable, Sequence
from typing import Any

from ..description.configured import configured
from ..description.launch import Call, Launch
from ..description.parameters import Scalar, parameter_name
from . import native
from .direct import call_arguments
from .plan import Slot, filled
from .routes import Route, remember
from .site import TUNING_KEY, UNUSED, make_site, takes_launcher, with_tensors
from .stand_ins import Grid
from .tuning import LATEST_VARIANTS, Choice, check_descriptors, run_tuned, tuner_of, tuning_of, with_views

Site = Callable[..., None]


def make_tuned_site(template: Launch, roles: str, gpu: int | None) -> Site:
    chooser = _Chooser(template, roles, gpu)
    if not takes_launcher(roles, gpu):
        return chooser.run
    key_roles = "".join(TUNING_KEY if index in chooser.key_positions else UNUSED for index in range(len(roles)))
    return native.launcher().site(key_roles.encode(), chooser.routes, chooser.learn)


class _Chooser:
    def __init__(self, template: Launch, roles: str, gpu: int | None) -> None:
        self._template, self._roles, self._gpu = template, roles, gpu
        self._tuner, self._tuning = tuner_of(template), tuning_of(template.description)
        self.key_positions = _key_positions(template, self._tuner.keys)
        self.routes: dict[Any, Route] = {}
        self._sites: dict[Any, Site] = {}  # by config

    def run(self, *operands: Any) -> None:
        """What the C launcher does with `routes` and `learn`."""
        key = tuple(operands[position] for position in self.key_positions)
        route = self.routes.get(key)
        if route is None or any(cache.get(entry) is not config for cache, entry, config in route.watches):
            self.learn(key, *operands)
        else:
            for owner, name, value in route.notes:
                owner[name] = value
            route.target(*operands)

    def learn(self, key: Any, *operands: Any) -> None:
        choice = run_tuned(filled(self._template, with_tensors(self._roles, operands)))
        if choice is None:
            return
        site = self._sites.get(choice.config) or self._site_for(choice)
        remember(self._sites, choice.config, site)
        variants = LATEST_VARIANTS[self._tuning.tuner]
        notes = (vars(self._tuner), "best_config", choice.config), (variants, self._tuning.number, choice.variant)
        remember(self.routes, key, Route(site, ((choice.cache, choice.key, choice.config),), notes))

    def _site_for(self, choice: Choice) -> Site:
        template, hook, values = self._template, choice.config.pre_hook, choice.config.all_kwargs()
        site = make_site([configured(template, choice.variant, values)], self._roles, self._gpu)
        if hook is None or not self._tuning.calls_hooks:
            return site
        tuner, roles = self._tuner, self._roles

        def after_hook(*operands: Any) -> None:
            launch = with_views(filled(template, with_tensors(roles, operands)))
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
