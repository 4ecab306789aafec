"""Each command that has no test file of its own runs on something tiny, and gives its figures."""

import json
import re
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from tightfit_bench import _node, _overhead, _processes, _recipes, _regions
from tightfit_bench._cli import app

TINY = f"{Path(__file__).with_name('tiny_workload.py')}:build"
EAGER = ["--compiler", "eager"]


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def cell(table, row, column):
    (line,) = (line for line in table.splitlines() if row in line)
    return float(line.split("|")[column + 1])


def test_overhead(monkeypatch):
    monkeypatch.setattr(_overhead, "_STEPS", 2)
    assert len(re.findall(r"in a step: -?[\d.]+ microseconds", run("overhead"))) == 2


def test_replay(tmp_path):
    run("replay", "--workload", TINY, *EAGER, "--pairs", 1, "--out", tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())
    assert {row["runtime"]: row["replays_per_step"] for row in rows}["graph_tree"] == 2


def test_jobs(monkeypatch):
    monkeypatch.setitem(_recipes.SHAPES, "tiny", _recipes.Shape(1, 32, 1024, 128))
    table = run("jobs", "--job", "tiny", *EAGER, "--pairs", 1)
    assert cell(table, "at min", 2) <= cell(table, "| expert", 2) < cell(table, "plain", 2)


def test_families():
    sizes = "--layers", 1, "--length", 128
    table = run("families", "--family", "qwen3", "--small", *sizes, "--device", "cpu", "--pairs", 1)
    checkpointed, lowest, _, fitted, recomputed, planned, time = (
        cell(table, "qwen3", 1 + i) for i in range(7)
    )
    assert 0 < lowest <= fitted <= checkpointed
    assert recomputed == pytest.approx(planned, abs=0.02)
    assert time > 0


def test_offload():
    table = run("offload", "--layers", 2, "--width", 32, "--length", 256, "--pairs", 1)
    assert cell(table, "min, offload: auto", 1) < cell(table, "min, offload: never", 1)
    assert cell(table, "min, offload: auto", 3) <= cell(table, "offload=True", 3)


def test_loss_head():
    table = run("loss-head", "--workload", TINY, "--budget", "min", *EAGER, "--pairs", 1)
    assert 0 < cell(table, "tightfit, min", 1) < cell(table, "torch.compile", 1)


def test_peaks_beside_those_of_another_run(tmp_path):
    command = "peaks", "--workload", TINY, *EAGER, "--device", "cpu", "--dtype", "float32"
    run(*command, "--out", tmp_path / "out.json")
    (row,) = json.loads((tmp_path / "out.json").read_text())["peaks"]
    assert row["later_step"] <= row["predicted"] <= row["budget"] < row["eager"]
    assert cell(run(*command, "--against", tmp_path / "out.json"), " in ", 1) > 0


def test_finetune(tmp_path):
    sizes = "--layers", 1, "--width", 32, "--length", 16, "--budget", "1MiB"
    run("finetune", *sizes, "--device", "cpu", "--out", tmp_path / "out.json")
    figures = json.loads((tmp_path / "out.json").read_text())
    assert figures["losses"][-1] < figures["losses"][0]


def test_node_counts_what_a_recipe_holds_recomputes_and_sends():
    setting = _node._Setting(length=64, layers=2, width=32, gpus=8, compiler="eager", device="cpu")
    plain, expert = (_node._measured(setting, recipe) for recipe in ("plain", "expert"))
    assert plain["recomputed"] == 0 < expert["recomputed"]
    assert expert["peak"] < plain["peak"]
    assert plain["collectives"] == 3 * 3 + 2  # The head's group is gathered only once.


@pytest.mark.slow
def test_node_in_one_process(monkeypatch, tmp_path):
    monkeypatch.setattr(_node, "_apart", _node._measured)
    sizes = "--layers", 2, "--width", 32, "--length", 256, "--device", "cpu"
    run("node", *sizes, "--out", tmp_path / "out.json")
    plain, checkpointed, expert, lowest, fitted = json.loads((tmp_path / "out.json").read_text())
    assert plain["recomputed"] == 0 < checkpointed["recomputed"] < expert["recomputed"]
    assert lowest["peak"] <= fitted["peak"] <= expert["peak"] < checkpointed["peak"]
    assert 0 < fitted["collectives"] <= plain["collectives"]


def test_ranks():
    table = run("ranks", "--width", 256, "--layers", 2, "--pairs", 1)
    assert cell(table, "regather: always", 4) < cell(table, "torch.compile", 4)


@pytest.mark.slow
def test_regions():
    assert cell(run("regions", "--layers", 1, "--rounds", 1), _regions.REGIONAL, 2) == 1


def test_regions_in_one_process_and_uncompiled(monkeypatch):
    @contextmanager
    def contender(make, name, layers):
        step, seconds = make(name, layers), 1 + list(_regions.CONTENDERS).index(name)
        yield lambda length: step(length)._replace(seconds=seconds)

    for name in _regions.CONTENDERS:
        monkeypatch.setitem(_regions.CONTENDERS, name, lambda loss: loss)
    monkeypatch.setattr(_processes, "in_process", contender)
    assert cell(run("regions", "--layers", 1, "--rounds", 1), "torch.compile", 2) == 3


def test_startup_in_one_process_and_uncompiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(_processes, "in_process", lambda make, *given: nullcontext(make(*given)))
    table = run("startup", "stock", "blocks", "--layers", 1, "--rounds", 1)
    assert cell(table, "| stock", 4) == 1
    assert cell(table, "blocks", 4) > 0


@pytest.mark.slow
def test_sft_goes_on_without_a_contender_that_fails(tmp_path):
    sizes = "--layers", "1", "--width", "32", "--length", "16", "--pairs", "1", "--device", "cpu"
    out = tmp_path / "out.json"
    command = ["sft", "trl", "expert", "1GiB", "1KiB", *sizes, *EAGER, "--out", str(out)]
    result = CliRunner().invoke(app, command)
    assert (result.exit_code, "1KiB did not finish" in result.stderr) == (1, True)
    rows = json.loads(out.read_text())
    assert [*rows] == ["trl", "expert", "1GiB"]
    assert rows["1GiB"]["gradient_error"] < 0.02
    assert rows["1GiB"]["losses"] == pytest.approx(rows["trl"]["losses"], rel=1e-3)
