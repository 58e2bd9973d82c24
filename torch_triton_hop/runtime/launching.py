"""The two ways in: the ops call `run_launch`, and generated code calls what `launch_site` returns."""

import json
from collections.abc import Callable

from ..description.launch import Description, Launch
from .direct import run_directly
from .plan import Slot
from .site import HANDLE, TENSOR, make_site
from .tuned_site import make_tuned_site
from .tuning import run_tuned


def run_launch(launch: Launch) -> None:
    if launch.description.tuning is None:
        run_directly(launch)
    else:
        run_tuned(launch)


def dump_template(template: Launch) -> str:
    """Only text reaches generated code, so no name or constant of the user's is ever evaluated there."""
    return json.dumps(template.values(), default=lambda slot: {"$slot": slot.index})


def launch_site(description: str, template: str, roles: str, gpu: int | None) -> Callable[..., None]:
    """A function of the launch's operands. `gpu` is the CUDA device that holds all its tensors, if one does."""
    values = json.loads(template, object_hook=lambda data: Slot(data["$slot"]) if "$slot" in data else data)
    launch = Launch(Description.from_text(description), **values)
    return (make_site if launch.description.tuning is None else make_tuned_site)(launch, roles, gpu)


def launch_site_for_cpp(arguments: str) -> Callable[..., None]:
    """`arguments` are those of `launch_site`, as JSON. The site is given each tensor as its handle."""
    description, template, roles, gpu = json.loads(arguments)
    return launch_site(description, template, roles.replace(TENSOR, HANDLE), gpu)
