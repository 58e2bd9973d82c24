"""Checks at run time that the chosen config does nothing that the graph was not traced for.

Pruning may return a config that is not listed, and a hook may behave differently than it did during tracing.
"""

import contextlib

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Config

from ...analysis.accesses import target_for
from ...analysis.symbolic import launch_accesses
from ...description.configs import configured, has_unlisted_hook
from ...description.descriptors import storable_fields
from ...description.launch import Call, Launch, tuning_of
from ...errors import UnforeseenConfigError, explained
from ..bytecode import writable_operands
from ..triton_launch import device_of
from ..write_check import unexpected_accesses


def configure_checked(launch: Launch, tuner: Autotuner, config: Config) -> tuple[int, Launch]:
    """The config's variant, and the plain launch under it. Raises if the graph cannot run that config."""
    values = config.all_kwargs()
    if (variant := tuning_of(launch.description).variant_for(values)) is None:
        raise unforeseen_config(launch, f"its grid or heuristics were not traced for the config ({config})")
    plain = configured(launch, variant, values)
    if not launch.description.may_write_anything:
        if not any(config is listed for listed in tuner.configs):
            _check_accesses(plain, config)
        if has_unlisted_hook(tuner, config):
            _check_hook(launch, config)
    return variant, plain


def check_descriptors(launch: Launch, variant: int, call: Call) -> None:
    """Raises unless the config's hook has just set in `call` the fields that the grid was traced with."""
    description = launch.description
    if not launch.descriptors:
        return
    actual = call.by_operand(description.kernel.resolve())
    for name, fields in launch.descriptors.items():
        expected = {**fields, **tuning_of(description).variants[variant].fields.get(name, {})}
        now = storable_fields({field: value for field, value in vars(actual[name]).items() if field != "base"})
        if now != {field: value for field, value in expected.items() if value is not False}:
            what = f"a pre_hook has made `{name}` {now}, where it made {expected} during tracing"
            raise unforeseen_config(launch, what)


def _check_accesses(launch: Launch, config: Config) -> None:
    """Raises if a config that pruning has made up uses memory in a way that the graph does not expect."""
    with contextlib.suppress(CompileTimeAssertionFailure):
        found = launch_accesses(launch, target_for(device_of(launch)))
        if (surprise := next(unexpected_accesses(found, launch.description), None)) is not None:
            raise unforeseen_config(launch, f"the config ({config}) {surprise}, and the traced configs do not")


def _check_hook(launch: Launch, config: Config) -> None:
    """Raises if a hook that pruning has brought in may write what the graph takes to stay the same."""
    written = writable_operands(config.pre_hook, launch)
    if written is None or written.difference(launch.description.writes):
        raise unforeseen_config(launch, f"the hook of the config ({config}) may write what the traced configs do not")


def unforeseen_config(launch: Launch, what: str) -> UnforeseenConfigError:
    cause = f"The graph cannot launch `{launch.description.kernel.short_name}`: {what}."
    remedy = "Have pruning only choose among the listed configs, and a hook depend only on its argument."
    return UnforeseenConfigError(explained(cause, remedy, launch.description.kernel.location()))
