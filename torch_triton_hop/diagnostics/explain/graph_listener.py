"""Notes each launch that a graph makes, from generated code or by calling the op."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...description.configs import configured
from ...description.launch import Launch
from ...runtime import entry
from ...runtime.launcher import call_site
from ...runtime.launcher.packing import filled
from ...runtime.triton_launch import device_of
from ...utils.patching import replace
from .collector import Journal
from .report import C_LAUNCHER, INTERPRETER, NOT_RUN, TRITON

Function = Callable[..., Any]


@contextlib.contextmanager
def watching_graphs(journal: Journal) -> Iterator[None]:
    with (
        replace(call_site, "site_of", _noting_sites(journal, call_site.site_of)),
        replace(entry, "run_directly", _noting_ops(journal, entry.run_directly)),
        replace(entry, "run_tuned", _noting_ops(journal, entry.run_tuned)),
    ):
        yield


def _noting_sites(journal: Journal, original_site_of: Function) -> Function:
    def site_of(planner: call_site.Planner) -> Function:
        launch = original_site_of(planner)

        def watched(*operands: Any) -> None:
            if not journal.is_listening():  # as for the sites that this one makes for its members
                return launch(*operands)
            with journal.muted():
                launch(*operands)
                for member in planner.members:
                    _note_member(journal, planner, member, operands)

        return watched if journal.is_own_thread() else launch

    return site_of


def _note_member(journal: Journal, planner: call_site.Planner, member: Any, operands: Sequence[Any]) -> None:
    """Notes one launch of a site, with the path that it takes from now on.

    Only the first launch for a key goes through the autotuner.
    """
    template, config = (member, None) if isinstance(member, Launch) else member.config_for(operands)
    values = call_site.with_tensors(planner.roles, operands)
    launch, reason = filled(template, values), planner.why_not_in_c(template, values)
    if reason is None:
        journal.add_run(launch, config, C_LAUNCHER, None)
    else:
        journal.add_run(launch, config, *_general_path(launch, None if planner.gpu is None else reason, reason))


def _noting_ops(journal: Journal, original_run: Function) -> Function:
    def run(launch: Launch) -> Any:
        if not journal.is_listening():
            return original_run(launch)
        with journal.muted():
            choice, reason = original_run(launch), "its graph runs without Inductor"
            config = None if choice is None else choice.config.all_kwargs()
            launch = launch if choice is None else configured(launch, choice.variant, config or {})
            journal.add_run(launch, config, *_general_path(launch, reason, reason))
        return choice

    return run


def _general_path(launch: Launch, on_cpu: str | None, on_gpu: str) -> tuple[str, str]:
    """The path, and the reason for it."""
    device = device_of(launch).type
    if device == "cpu":
        return INTERPRETER, " and ".join(filter(None, ("its tensors are on the CPU", on_cpu)))
    return (NOT_RUN, "its tensors are on the meta device") if device == "meta" else (TRITON, on_gpu)
