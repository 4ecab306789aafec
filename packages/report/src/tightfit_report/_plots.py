"""The page's plots, as SVG. They contain no text from the user, so they need no escaping."""

import io
import math
from itertools import accumulate, cycle, product

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tightfit_remat import Footprint, size_unit
from tightfit_report import _stacks
from tightfit_report._explain import GraphReport
from tightfit_report._figures import Figures
from tightfit_report._footprint import Parts, highest, phases
from tightfit_report._summary import relative_cost

_FORWARD, _BACKWARD, _BUDGET, _INK = "#0072b2", "#e69f00", "#c0392b", "#222222"
_HOST = "#009e73"
_CHOICES = (_FORWARD, _BACKWARD, "#56b4e9", "#cc79a7", "#999999", "#f0e442", "#785ef0")
_HATCHES = ("", "///", "...", "xxx")
"""These tell a chain's choices apart once the colours have run out."""

_PARTS = {
    "parameters": "#555555",
    "buffers, batch, other": "#bbbbbb",
    "optimizer state": "#009e73",
    "gradients": _BACKWARD,
    "step": _FORWARD,
    "update": "#cc79a7",
}


def device(footprint: Footprint, step: int) -> str:
    return _bars({"At most": highest(footprint, step)}, footprint.total)


def iteration(footprint: Footprint, step: int) -> str:
    return _bars(phases(footprint, step), footprint.total)


def _bars(bars: dict[str, Parts], total: int | None) -> str:
    most = max(total or 0, *(sum(parts.values()) for parts in bars.values()))
    unit, scale, _ = size_unit(most)
    axes, left = _axes(f"Held ({unit})", "", height=1.3 + 0.4 * len(bars)), [0.0] * len(bars)
    for part, color in _PARTS.items():
        if any(sizes := [parts.get(part, 0) / scale for parts in bars.values()]):
            axes.barh(list(bars), sizes, left=left, color=color, label=part)
            left = [start + size for start, size in zip(left, sizes, strict=True)]
    if total:
        axes.axvline(total / scale, color=_BUDGET, linestyle="--", label="total")
    axes.set_xlim(0, 1.03 * most / scale)
    axes.invert_yaxis()
    return _svg(axes, columns=3)


def chain(report: Figures) -> str:
    """Returns a plot of the step's peak during each link, in forward and then in backward."""
    links, count = report.chain, len(report.chain)
    highest_link = max(map(_stacks.peak, links))
    top = max(highest_link, report.predicted_peak, report.budget or 1)
    unit, scale, _ = size_unit(top)
    choices = [_stacks.choice(link) for link in (*links, *reversed(links))]
    peaks = [link.forward_peak for link in links] + [link.backward_peak for link in links[::-1]]
    looks = dict(zip(dict.fromkeys(choices), cycle(product(_HATCHES, _CHOICES))))
    height = 3.6 + 0.07 * len(looks)  # The legend grows with the choices.
    axes = _axes("Link, in forward (left) and in backward (right)", f"Peak ({unit})", height, 10)
    for choice, (hatch, color) in looks.items():
        places = [place for place, each in enumerate(choices) if each == choice]
        label = f"{choice.plan}: {choice.activations}, input {choice.input}"
        sizes = [peaks[place] / scale for place in places]
        axes.bar(places, sizes, width=0.9, color=color, hatch=hatch, label=label)

    edges = [place - 0.5 for place in range(2 * count + 1)]
    held = list(accumulate(link.held_bytes / scale for link in links))
    axes.stairs(held + held[::-1], edges, baseline=None, color=_INK, label="held for backward")
    parked = list(accumulate(-link.parked_bytes / scale for link in links))
    if parked[-1]:  # Below the axis, as in a graph's timeline.
        axes.stairs(parked + parked[::-1], edges, fill=True, color=_HOST, label="on the host")
        axes.yaxis.set_major_formatter(lambda size, _: f"{abs(size):g}")
    if report.predicted_peak > highest_link:
        peak = report.predicted_peak / scale
        axes.axhline(peak, color=_INK, linestyle=":", label="predicted peak")
    if report.budget is not None:
        axes.axhline(report.budget / scale, color=_BUDGET, linestyle="--", label="budget")

    axes.axvline(count - 0.5, color=_INK, linewidth=0.6)
    every = math.ceil(count / 5)
    ticks = range(0, count - every // 2, every)  # None is so near the middle that labels collide.
    axes.set_xticks([*ticks, *(2 * count - 1 - tick for tick in ticks)], [*map(str, ticks)] * 2)
    axes.set_xlim(edges[0], edges[-1])
    axes.set_ylim(1.08 * parked[-1], 1.08 * top / scale)
    return _svg(axes, columns=3)


def timeline(graph: GraphReport, step_budget: int | None) -> str:
    unit, scale, _ = size_unit(graph.predicted_peak)
    held, turn = [size / scale for size in graph.timeline], graph.backward_starts
    axes = _axes("Kernel", f"Held ({unit})")
    sides = ("forward", _FORWARD, 0, turn), ("backward", _BACKWARD, turn, len(held))
    for label, color, start, stop in sides:
        axes.stairs(held[start:stop], range(start, stop + 1), fill=True, color=color, label=label)
    parked = graph.offload.timeline if graph.offload else ()
    if parked:  # Below the axis. It grows with each send, and shrinks as each fetch ends.
        axes.stairs([-size / scale for size in parked], fill=True, color=_HOST, label="on the host")
        axes.yaxis.set_major_formatter(lambda size, _: f"{abs(size):g}")
    if graph.predicted_peak != max(graph.timeline):
        peak = graph.predicted_peak / scale
        axes.axhline(peak, color=_INK, linestyle=":", label="the compiler's peak")
    if line := _budget(graph, step_budget):
        axes.axhline(line[0] / scale, color=_BUDGET, linestyle="--", label=line[1])
    axes.set_xlim(0, len(held))
    top = max(*graph.timeline, graph.predicted_peak, line[0] if line else 1)
    axes.set_ylim(-1.08 * max(parked, default=0) / scale, 1.08 * top / scale)
    return _svg(axes)


def frontier(graph: GraphReport, step_budget: int | None, *, in_chain: bool) -> str:
    unit, scale, _ = size_unit(graph.frontier[0].peak)
    axes = _axes(f"Peak ({unit})", "Cost, times the fastest plan's")
    peaks = [plan.peak / scale for plan in graph.frontier]
    costs = [relative_cost(graph, plan.cost) for plan in graph.frontier]
    axes.step(peaks, costs, ".-", where="pre", color=_FORWARD, markersize=4, label="plans found")
    chosen = graph.predicted_peak / scale
    axes.plot(chosen, relative_cost(graph, graph.cost), "o", color=_BACKWARD, ms=9, label="chosen")
    if not in_chain:
        bound = relative_cost(graph, graph.lower_bound)
        axes.plot(chosen, bound, "^", color=_INK, label="lower bound")
    if line := _budget(graph, step_budget):
        axes.axvline(line[0] / scale, color=_BUDGET, linestyle="--", label=line[1])
    axes.set_xlim(left=0)
    return _svg(axes)


def _budget(graph: GraphReport, step_budget: int | None) -> tuple[int, str] | None:
    if step_budget is None:
        return None
    if graph.budget is None or graph.budget >= step_budget:
        return step_budget, "budget"
    return graph.budget, "this graph's share of the budget"


def _axes(x: str, y: str, height: float = 3.4, width: float = 7) -> Axes:
    axes = Figure(figsize=(width, height), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes, columns: int = 4) -> str:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, fontsize=9)
    figure, file = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tightfit"}):
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", metadata=unsigned)
    return "<svg" + file.getvalue().partition("<svg")[2]
