"""The frontier picture: step time and FLOPs against peak memory, one column per workload."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ._results import Method, Point, Series, load
from ._table import MIB

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Method, legend entry, colour, marker. The colours stay distinct under colour blindness.
_STYLES: tuple[tuple[Method, str, str, str], ...] = (
    ("uncompiled", "uncompiled", "#555555", "D"),
    ("stock", "torch.compile, by activation_memory_budget", "#E69F00", "^"),
    ("blocks", "every block checkpointed", "#009E73", "s"),
    ("tightfit", "tightfit", "#0072B2", "o"),
)


def draw(
    files: Annotated[list[Path], typer.Argument(help="What `frontier` wrote.")],
    out: Annotated[Path, typer.Option(help="A .svg, .png or .pdf file.")] = Path("frontier.svg"),
) -> None:
    """Draw the memory/time and memory/FLOPs frontiers."""
    if out.suffix not in (".svg", ".png", ".pdf"):
        raise typer.BadParameter(f"{out} has no known format. End it in .svg, .png or .pdf.")
    results = [series for series in load(files) if series.points]
    if not results:
        raise typer.BadParameter("The files hold no measured point. Run `frontier` first.")
    out.parent.mkdir(parents=True, exist_ok=True)
    picture(results).savefig(out, dpi=150)
    typer.echo(out)


def picture(results: Sequence[Series]) -> "Figure":
    """Returns a figure with a row of time plots, if anything was timed, above a row of FLOPs."""
    from matplotlib.figure import Figure  # Slow to import, and no other command needs it.

    rows: dict[str, Callable[[Series, Point], float | None]] = {}
    if any(point.seconds for series in results for point in series.points):
        rows["step time / uncompiled"] = lambda _, point: point.time_vs_uncompiled
    rows["FLOPs / uncompiled"] = _relative_flops

    size = (max(3.0 * len(results), 7.5), 2.7 * len(rows) + 0.9)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(rows), len(results), squeeze=False, sharex="col")
    for row, (name, height) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(name)
        for axes, series in zip(row, results, strict=True):
            _panel(axes, series, height)
    for top, bottom, series in zip(grid[0], grid[-1], results, strict=True):
        top.set_title(f"{series.workload}, {series.compiler}")
        bottom.set_xlabel("peak MiB")
        bottom.set_xlim(left=0)
    figure.suptitle("; ".join(dict.fromkeys(series.machine for series in results)), fontsize=9)
    legend = grid[0, 0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return figure


def _relative_flops(series: Series, point: Point) -> float | None:
    plain = series.by("uncompiled")[0].flops
    return point.flops / plain if plain else None


def _panel(axes: "Axes", series: Series, height: Callable[[Series, Point], float | None]) -> None:
    for method, name, colour, marker in _STYLES:
        # Stock's line follows its dial, which shows where turning it down raises the peak.
        points = sorted(
            series.by(method), key=lambda p: float(p.setting) if p.method == "stock" else p.peak
        )
        known = [(p.peak / MIB, y) for p in points if (y := height(series, p)) is not None]
        axes.plot(
            [x for x, _ in known],
            [y for _, y in known],
            label=name,
            color=colour,
            marker=marker,
            markersize=5,
            linewidth={"tightfit": 1.8, "stock": 0.8}.get(method, 0),
        )
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
