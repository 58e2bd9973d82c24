"""The two ways in: the ops call `run_launch`, and generated code calls what `launch_site` returns."""

import functools
import json
from collections.abc import Callable, Sequence

from ..description.configs import configured
from ..description.fusion import Fusion
from ..description.launch import Description, Launch
from ..utils import events
from .fusion.call_site import FusedLaunch
from .late_site import now_or_at_first_call
from .launcher.call_site import HANDLE, TENSOR, Choosing, make_call_site
from .launcher.packing import Slot
from .saved_tensors import WATCHED, before_launch
from .triton_launch import run_directly
from .tuning import run_tuned
from .tuning.call_site import TunedLaunch


def run_launch(launch: Launch) -> None:
    choice = None
    if WATCHED:
        before_launch(launch)
    with events.mute():
        if launch.description.tuning is None:
            run_directly(launch)
        else:
            choice = run_tuned(launch)
    if events.is_listening():
        config = None
        if choice is not None:
            config = choice.config.all_kwargs()
            launch = configured(launch, choice.variant, config)
        events.emit(events.LaunchRan(launch, config, "its graph runs without Inductor"))


def dump_template(template: Launch) -> str:
    """The template's values as JSON, for generated code.

    Only text reaches that code, so no name or constant of the user's is ever evaluated there.
    """
    return json.dumps(template.values(), default=lambda slot: {"$slot": slot.index})


def launch_site(launches: Sequence[Sequence[str]], roles: str, gpu: int | None) -> Callable[..., None]:
    """The call site for `launches`: a function of their operands.

    Each launch is a description, a template and, if it has one, a fusion. `gpu` is the CUDA device that holds all their
    tensors, if one does.
    """

    @functools.cache  # so that equal launches are one object, and are packed once
    def member(description: str, template: str, fusion: str | None = None) -> Launch | Choosing:
        launch = _load_template(description, template)
        if fusion is not None:
            return FusedLaunch(launch, Fusion.from_text(fusion), roles, gpu)
        return launch if launch.description.tuning is None else TunedLaunch(launch, roles, gpu)

    texts = (description for description, *_ in launches)
    return now_or_at_first_call(lambda: make_call_site([member(*each) for each in launches], roles, gpu), texts)


def launch_site_for_cpp(arguments: str) -> Callable[..., None]:
    """`arguments` are those of `launch_site`, as JSON. The call site is given each tensor as its handle."""
    launches, roles, gpu = json.loads(arguments)
    return launch_site(launches, roles.replace(TENSOR, HANDLE), gpu)


def _load_template(description: str, template: str) -> Launch:
    values = json.loads(template, object_hook=lambda data: Slot(data["$slot"]) if "$slot" in data else data)
    return Launch(Description.from_text(description), **values)
