"""A report as text for a terminal, and as HTML for a notebook: a short summary, and the details of each launch."""

import collections
import html
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_CELL = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'
_MOST_FINDINGS = 3  # of each kind in the summary

_FIX_EAGER = "Remove the graph break or the `torch.compiler.disable` around the launch. It still runs, as in eager."
_FIX_BREAK = "Move this line out of the compiled function, or accept the break: it only splits the graph."
_FIX_ITEM = "Compile with `fullgraph=True`, or set `torch._dynamo.config.capture_scalar_outputs = True`."
_FIX_WRITTEN = "To avoid it, let the kernel write all of a new `torch.empty` tensor."
_FIX_READ = "To avoid it, pass the original tensor, if the kernel can read it as it is."
_FIX_MUTATION = "To avoid it, make that op out of place, as in `x = x * w`."


class _Section(NamedTuple):
    title: str
    rows: list[tuple[str, str]]  # a label, and text of any number of lines


def format_summary(report: Any) -> str:
    lines = _summary_lines(report)
    if report.launches or report.graph_breaks:
        lines.append("For each launch and the full reasons, print this report's details().")
    return "\n".join(lines)


def format_details(report: Any) -> str:
    return "\n\n".join([_totals(report), *(_format_section(each, width=12) for each in _sections(report))])


def format_html(report: Any) -> str:
    summary = html.escape("\n".join(_summary_lines(report)))
    parts = [f'<pre style="white-space: pre-wrap">{summary}</pre>']
    if tables := "".join(map(_format_table, _sections(report))):
        parts.append(f"<details><summary>Details</summary>{tables}</details>")
    # The classes keep a notebook from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _format_section(section: _Section, width: int) -> str:
    lines = (
        f"  {'' if index else label:{width}}{line}".rstrip()
        for label, text in section.rows
        for index, line in enumerate(text.splitlines())
    )
    return "\n".join([section.title, *lines])


def _format_table(section: _Section) -> str:
    cells = (
        f"<tr><th {_CELL}>{label}</th><td {_CELL}><code>{html.escape(text)}</code></td></tr>"
        for label, text in section.rows
    )
    return f"<p><b>{html.escape(section.title)}</b></p><table>{''.join(cells)}</table>"


def _summary_lines(report: Any) -> list[str]:
    lines = [_totals(report)]
    if captured := _count_kernels(each for each in report.launches if each.captured):
        lines.append(f"Captured: {captured}")
    verdicts = (f"{verdict} (in {each.kernel})" for each in report.launches for verdict in each.fusions)
    lines += dict.fromkeys(each for each in verdicts if each.startswith("Fused"))
    if eager := _count_kernels(each for each in report.launches if not each.captured):
        lines.append(_format_section(_Section(f"Not captured: {eager}", [("fix", _FIX_EAGER)]), width=7))
    lines += _first_findings(map(_break_finding, report.graph_breaks))
    lines += _first_findings(_copy_finding(each, copy) for each in report.launches for copy in each.copies)
    return [*lines, *(f"Note: {note}" for note in report.notes)]


def _count_kernels(launches: Iterable[Any]) -> str:
    counts = collections.Counter(each.kernel for each in launches)
    return ", ".join(f"{kernel} ({_counted(count, 'launch', 'launches')})" for kernel, count in counts.items())


def _first_findings(findings: Iterable[_Section]) -> list[str]:
    distinct = list(dict.fromkeys(_format_section(each, width=7) for each in findings))
    left_out = len(distinct) - _MOST_FINDINGS
    return [*distinct[:_MOST_FINDINGS], f"... and {left_out} more"] if left_out > 0 else distinct


def _break_finding(graph_break: Any) -> _Section:
    """The plugin's own reasons end in a remedy, and Dynamo's do not."""
    cause, _, remedy = graph_break.reason.partition("\nRemedy: ")
    fix = remedy.partition("\n")[0] or (_FIX_ITEM if "capture_scalar_outputs" in cause else _FIX_BREAK)
    rows = [("cause", "\n".join(cause.splitlines()[:2])), ("fix", fix)]
    return _Section(f"Graph break at {graph_break.source}", rows)


def _copy_finding(launch: Any, copy: Any) -> _Section:
    fix = _FIX_WRITTEN if copy.parameter in launch.writes else _FIX_READ
    fix = _FIX_MUTATION if copy.reason.startswith("AOTAutograd") else fix
    return _Section(f"Copy of `{copy.parameter}` at {launch.source}", [("cause", copy.reason), ("fix", fix)])


def _totals(report: Any) -> str:
    breaks = _counted(len(report.graph_breaks), "graph break", "graph breaks")
    if not report.launches:
        return f"No Triton launches, {breaks}"
    launches = _counted(len(report.launches), "launch", "launches")
    eager = sum(not each.captured for each in report.launches)
    copies = _counted(sum(len(each.copies) for each in report.launches), "copy", "copies")
    return f"{launches}{f' ({eager} not captured)' if eager else ''}, {copies}, {breaks}"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count or 'no'} {one if count == 1 else many}"


def _sections(report: Any) -> Iterator[_Section]:
    for launch, equals in itertools.groupby(enumerate(report.launches, 1), key=lambda item: item[1]):
        first, *others = (number for number, _ in equals)
        title = f"Launches {first} to {others[-1]}" if others else f"Launch {first}"
        backward = " (backward)" if launch.backward else ""
        eager = "" if launch.captured else " (eager, not captured)"
        yield _Section(f"{title}: {launch.kernel}{backward}{eager}", _rows(launch))
    for number, each in enumerate(report.graph_breaks, 1):
        yield _Section(f"Graph break {number}", [("at", each.source), ("reason", each.reason)])
    if report.notes:
        yield _Section("Notes", [("", note) for note in report.notes])


def _rows(launch: Any) -> list[tuple[str, str]]:
    rows = {
        "at": launch.source,
        "grid": ", ".join(map(str, launch.grid)),
        "config": ", ".join(f"{name}={value!r}" for name, value in (launch.config or {}).items()),
        "descriptors": "\n".join(map(_descriptor, launch.descriptors)),
        "reads": ", ".join(launch.reads) or "nothing",
        "writes": ", ".join(launch.writes) or "nothing",
        "because": "\n".join(launch.reasons),
        "copies": "\n".join(f"`{each.parameter}`: {each.reason}" for each in launch.copies) or "none",
        "fusion": "\n".join(launch.fusions),
        "path": ": ".join(filter(None, (launch.path, launch.path_reason))),
    }
    return [row for row in rows.items() if row[1]]


def _descriptor(each: Any) -> str:
    layout = f"shape {list(each.shape)}, strides {list(each.strides)}, block shape {list(each.block_shape)}"
    return f"`{each.parameter}` of {each.tensor}: {layout}"
