"""A report as text for a terminal, and as HTML for a notebook."""

import html
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

_CELL = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'


class _Section(NamedTuple):
    title: str
    rows: list[tuple[str, str]]  # a label, and text of any number of lines


def as_text(report: Any) -> str:
    blocks = [_summary(report)]
    for title, rows in _sections(report):
        lines = (
            f"  {'' if index else label:12}{line}".rstrip()
            for label, text in rows
            for index, line in enumerate(text.splitlines())
        )
        blocks.append("\n".join([title, *lines]))
    return "\n\n".join(blocks)


def as_html(report: Any) -> str:
    parts = [f"<p><b>{html.escape(_summary(report))}</b></p>"]
    for title, rows in _sections(report):
        cells = (
            f"<tr><th {_CELL}>{label}</th><td {_CELL}><code>{html.escape(text)}</code></td></tr>"
            for label, text in rows
        )
        parts.append(f"<details open><summary>{html.escape(title)}</summary><table>{''.join(cells)}</table></details>")
    # The classes keep a notebook from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _summary(report: Any) -> str:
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
        "path": ": ".join(filter(None, (launch.path, launch.path_reason))),
    }
    return [row for row in rows.items() if row[1]]


def _descriptor(each: Any) -> str:
    layout = f"shape {list(each.shape)}, strides {list(each.strides)}, block shape {list(each.block_shape)}"
    return f"`{each.parameter}` of {each.tensor}: {layout}"
