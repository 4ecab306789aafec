"""A report as plain text for a terminal."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Table

from tightfit_remat import format_size
from tightfit_report import _stacks, _summary
from tightfit_report._explain import CORRECTION, GraphReport, Live, grouped
from tightfit_report._figures import Figures
from tightfit_report._units import share

_WIDTH = 140
"""The text's width in columns. Module paths are long, and a terminal wraps what it cannot show."""
_WHAT = 32
"""The most characters shown of an op's name."""
_PLANS = 8
"""Rows of the frontier."""
_ROWS = 12
"""Rows of live values. With the frontier they fill about one screen."""
_UNDERLINED = box.Box("    \n    \n -  \n" + "    \n" * 5, ascii=True)
"""ASCII only, so that any terminal's encoding can print it."""
_LAYER = re.compile(r"(?<=\.)\d+(?=\.|$)|^\d+(?=\.)")


def text(report: Figures) -> str:
    if not report.graphs and not report.chain:
        return _summary.NO_STEP
    parts, in_chain = [_facts(_summary.step_facts(report))], bool(report.chain)
    if in_chain:
        parts.append(_chain(report))
    if reasons := _summary.uncompiled(report):
        parts.append("\n".join(map(_rendered, reasons)))
    for index, graph in enumerate(report.graphs):
        if heading := _summary.graph_heading(report, index):
            parts.append(_rendered(heading))
        parts.append(_facts(_summary.graph_facts(graph, in_chain=in_chain)))
        parts += [_frontier(graph, in_chain=in_chain), _live(graph, in_chain=in_chain)]
    return "\n\n".join([*parts, *map(_rendered, _summary.notes(report))])


def _facts(facts: Mapping[str, str]) -> str:
    return "\n".join(f"{label:<20}{fact}" for label, fact in facts.items())


def _chain(report: Figures) -> str:
    total = _stacks.total(report.chain)
    parked = ("Parked",) if total.parked_bytes else ()
    cells = [
        (
            str(row.count),
            format_size(row.held_bytes),
            *(format_size(row.parked_bytes) for _ in parked),
            format_size(row.peak),
            *row.choice,
            row.blocks,
        )
        for row in (*_stacks.rows(report.chain), total)
    ]
    figures, words = ("Links", "Held", *parked, "Peak"), ("Plan", "Activations", "Input", "Blocks")
    return _table("The chain", figures, words, cells)


def _frontier(graph: GraphReport, *, in_chain: bool) -> str:
    """Returns a table of the chosen plan and of others at about evenly spaced peaks."""
    top, floor = graph.frontier[0].peak, graph.frontier[-1].peak
    aims = [floor + (top - floor) * step / (_PLANS - 1) for step in range(_PLANS)]
    nearest = [min(graph.frontier, key=lambda plan: abs(plan.peak - aim)) for aim in aims]
    peaks = {plan.cost: plan.peak for plan in nearest} | {graph.cost: graph.predicted_peak}
    marks = {"fastest": graph.frontier[0].cost, "chosen": graph.cost}
    marks["smallest" if in_chain else "floor"] = graph.frontier[-1].cost
    rows = [
        (
            format_size(peak),
            f"{_summary.relative_cost(graph, cost):.3f}x",
            ", ".join(mark for mark, marked in marks.items() if marked == cost),
        )
        for cost, peak in sorted(peaks.items())
    ]
    title = f"Frontier{' of one call' if in_chain else ''} ({len(graph.frontier)} found)"
    return _table(title, ("Peak", "Cost"), ("",), rows)


def _live(graph: GraphReport, *, in_chain: bool) -> str:
    values = [row for row in graph.live if row.what != CORRECTION]
    rows = grouped(replace(row, module=_LAYER.sub("*", row.module)) for row in values)
    if rest := rows[_ROWS:]:
        rows[_ROWS:] = grouped(Live("others", "", "", row.count, row.bytes) for row in rest)
    rows += graph.live[len(values) :]
    rows.append(Live("total", "", "", sum(row.count for row in rows), graph.predicted_peak))
    cells = [
        (
            format_size(row.bytes),
            share(row.bytes, graph.predicted_peak),
            str(row.count or ""),
            _short(row.what),
            row.module,
            row.source,
        )
        for row in rows
    ]
    title = "Live at the peak of one call" if in_chain else "Live at the peak"
    return _table(title, ("Size", "Share", "Count"), ("What", "Module", "Line"), cells)


def _short(what: str) -> str:
    what = re.sub(r"\b(aten|prims)\._?", "", what)
    return what if len(what) <= _WHAT else f"{what[: _WHAT - 3]}..."


def _table(
    title: str, figures: Sequence[str], words: Sequence[str], rows: Iterable[Sequence[str]]
) -> str:
    table = Table(box=_UNDERLINED, show_edge=False, pad_edge=False)
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return f"{title}\n{_rendered(table)}"


def _rendered(content: Table | str) -> str:
    """Returns plain text. Markup is off, since the user's names and paths may have brackets."""
    file = io.StringIO()
    Console(
        file=file, width=_WIDTH, markup=False, emoji=False, color_system=None, force_jupyter=False
    ).print(content)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())
