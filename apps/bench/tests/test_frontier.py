from pathlib import Path

import pytest
from typer.testing import CliRunner

from tightfit_bench import _sweep
from tightfit_bench._cli import app
from tightfit_bench._results import load

TINY = f"{Path(__file__).with_name('tiny_workload.py')}:build"


def run(out, *options):
    fixed = ["--workload", TINY, "--compiler", "eager", "--dial", "1", "--out", str(out)]
    result = CliRunner().invoke(app, ["frontier", *fixed, *options], catch_exceptions=False)
    [series] = load([out])
    return result, series


def test_tightfit_is_measured_at_every_budget_that_the_peers_suggest(tmp_path):
    result, series = run(tmp_path / "run.json", "--pairs", "1")
    assert result.exit_code == 0, result.output
    assert "Recomputed FLOPs / peers'" in result.stdout

    plain, blocks, stock = series.peers()
    assert blocks.peak < plain.peak
    assert blocks.flops > plain.flops == stock.flops

    outcomes = {outcome.setting: outcome for outcome in (*series.by("tightfit"), *series.failures)}
    matched = {f"at {peer.label}": peer.peak for peer in series.best_peers()}
    budgets = {"no budget": None, "1/2": plain.peak // 2, "1/3": plain.peak // 3, **matched}
    floor = outcomes.pop("min")
    assert {setting: outcome.budget for setting, outcome in outcomes.items()} == budgets

    free = outcomes["no budget"]
    assert floor.peak <= floor.budget < free.peak
    assert floor.flops > free.flops == plain.flops
    assert free.rival == "stock 1"
    for point in series.by("tightfit"):
        assert point.plan.cost_model == ("flops" if point.setting in matched else "roofline")
        assert point.plan.predicted_peak == pytest.approx(point.peak, rel=0.25)


def test_a_crash_is_recorded_and_an_interrupted_run_keeps_its_points(tmp_path, monkeypatch):
    faults = iter([ValueError("a fault"), KeyboardInterrupt()])

    def compile_badly(*args, **kwargs):
        raise next(faults)

    monkeypatch.setattr(_sweep.tightfit, "compile", compile_badly)
    result, series = run(tmp_path / "run.json", "--no-timing")
    assert result.exit_code != 0
    assert [point.label for point in series.points] == ["uncompiled", "blocks", "stock 1"]
    assert {point.seconds for point in series.points} == {None}
    assert [failure.message for failure in series.failures] == ["ValueError: a fault"]


@pytest.mark.parametrize(
    "options", [["--workload", "lama"], ["--dial", "2"], ["--compiler", "tvm"], ["--device", "tpu"]]
)
def test_bad_options_are_refused_before_anything_runs(tmp_path, options):
    result = CliRunner().invoke(app, ["frontier", "--out", str(tmp_path / "run.json"), *options])
    assert result.exit_code == 2
    assert not list(tmp_path.iterdir())
