"""Everything that follows from measured points: targets, tables, files and the picture."""

import dataclasses
import math

import pytest
from typer.testing import CliRunner

from tightfit_bench._cli import app
from tightfit_bench._draw import picture
from tightfit_bench._results import Failure, Plan, Point, Series, load, save
from tightfit_bench._table import MIB
from tightfit_bench._targets import broken, figures


def peer(method, setting, peak, flops, time=1.0):
    return Point(
        method=method,
        setting=setting,
        peak=peak * MIB,
        flops=flops,
        seconds=time,
        time_vs_uncompiled=time,
    )


def ours(setting, budget, peak, flops, predicted=None, race=None):
    plan = Plan(
        cost_model="flops",
        predicted_peak=(predicted or peak) * MIB,
        planning_seconds=1.0,
        cost=100.0,
        lower_bound=98.0,
    )
    return dataclasses.replace(
        peer("tightfit", setting, peak, flops),
        budget=budget and budget * MIB,
        plan=plan,
        rival=race and "a peer",
        time_vs_rival=race,
    )


SERIES = Series(
    workload="vit",
    compiler="inductor",
    machine="a test",
    points=(
        peer("uncompiled", "", 300, 100),
        peer("blocks", "", 80, 130, time=1.3),
        peer("stock", "1", 280, 100),
        peer("stock", "0.5", 140, 110, time=1.1),
        peer("stock", "0", 290, 135, time=1.4),
        ours("no budget", None, 270, 100, race=1.01),
        ours("1/2", 150, 150, 105, race=1.0),
        ours("1/3", 100, 100, 115, predicted=96, race=0.64),
        ours("min", 60, 60, 150),
        ours("at blocks", 80, 80, 122),
        ours("at stock 0.5", 140, 139, 106),
        ours("at stock 1", 280, 270, 100),
    ),
)


def changed(setting, outcome):
    kept = tuple(point for point in SERIES.points if point.setting != setting)
    return dataclasses.replace(SERIES, points=kept).plus(outcome)


def missed(*group):
    return {figure.name: figure.value for figure in figures(group) if figure.missed}


def test_dominated_peers_are_left_out():
    assert [p.label for p in SERIES.best_peers()] == ["blocks", "stock 0.5", "stock 1"]


def test_the_rival_is_the_fitting_peer_that_recomputes_least_and_then_the_fastest():
    assert SERIES.rival_at(140 * MIB).label == "stock 0.5"
    assert SERIES.rival_at(140 * MIB - 1).label == "blocks"
    assert SERIES.rival_at(79 * MIB) is None
    assert SERIES.plus(peer("stock", "0.7", 145, 110, 0.9)).rival_at(150 * MIB).setting == "0.7"


def test_the_figures_match_a_worked_example():
    values = [figure.value for figure in figures([SERIES])]
    assert values == pytest.approx([3, 0, 28 / 40, 0.8, 1.0, 1.01, 0.75, 0, 0.04])
    assert not missed(SERIES)
    assert not broken(SERIES)


def test_one_flop_more_than_a_peer_is_beaten():
    assert missed(changed("at stock 1", ours("at stock 1", 280, 270, 101))) == {"Beaten at": 1}


def test_going_over_the_budget_is_a_broken_promise():
    series = changed("at blocks", ours("at blocks", 80, 81, 122))
    assert missed(series) == {"Beaten at": 1, "Over budget": 1}
    assert broken(series)


@pytest.mark.parametrize("setting", ["at blocks", "1/3", "min", "no budget"])
@pytest.mark.parametrize("floor", [None, 200 * MIB])
def test_a_point_that_did_not_run_counts_against_us(setting, floor):
    series = changed(setting, Failure(method="tightfit", setting=setting, message="", floor=floor))
    assert math.inf in missed(SERIES, series).values()
    assert broken(series) == (floor is None)


def test_no_workload_is_exempt_from_the_floor_target():
    high = changed("min", ours("min", 79, 79, 150))
    assert missed(SERIES, high) == {"Floor / blocks' peak": 79 / 80}
    assert missed(SERIES, dataclasses.replace(high, workload="llama")) == missed(SERIES, high)


def test_files_round_trip_and_the_later_measurement_wins(tmp_path):
    again = SERIES.plus(Failure(method="stock", setting="0.3", message="out of memory"))
    other = dataclasses.replace(SERIES, compiler="eager")
    save(tmp_path / "a.json", [SERIES, other])
    save(tmp_path / "b.json", [again])
    assert load([tmp_path / "a.json", tmp_path / "b.json"]) == [again, other]


def test_show_marks_what_was_missed_and_refused(tmp_path):
    refusal = Failure(method="tightfit", setting="1/3", message="too small\nmore", floor=MIB)
    save(tmp_path / "a.json", [changed("1/3", refusal), dataclasses.replace(SERIES, workload="t5")])
    output = CliRunner().invoke(app, ["show", str(tmp_path / "a.json")]).output
    assert "tightfit 1/3 refused: too small\n" in output
    [row] = [line for line in output.splitlines() if "Time / rival's, mean" in line]
    cells = [cell.strip() for cell in row.split("|")[2:-1]]
    assert cells == ["0.900", "no point (missed)", "0.800", "no point (missed)"]


def test_the_picture_plots_time_above_flops_against_the_peak():
    times, flops = picture([SERIES]).axes
    assert times.lines[1].get_xydata().tolist() == [[290, 1.4], [140, 1.1], [280, 1.0]]
    assert flops.lines[2].get_xydata().tolist() == [[80, 1.3]]
    assert list(flops.lines[3].get_xdata()) == [60, 80, 100, 139, 150, 270, 270]


def test_draw_writes_the_picture_of_an_untimed_run(tmp_path):
    untimed = [dataclasses.replace(p, seconds=None, time_vs_uncompiled=None) for p in SERIES.points]
    save(tmp_path / "a.json", [dataclasses.replace(SERIES, points=tuple(untimed))])
    CliRunner().invoke(app, ["draw", str(tmp_path / "a.json"), "--out", str(tmp_path / "a.svg")])
    drawing = (tmp_path / "a.svg").read_text()
    assert "FLOPs / uncompiled" in drawing
    assert "step time" not in drawing


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2, "series": []}'])
def test_another_kind_of_file_is_refused(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    assert CliRunner().invoke(app, ["show", str(tmp_path / "a.json")]).exit_code == 2
