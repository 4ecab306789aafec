import json

import pytest
from typer.testing import CliRunner

from tightfit_bench._cli import app
from tightfit_bench._solvers import Instance, score


def test_an_overweight_answer_is_counted():
    instance = Instance(weights=[0.2, 0.4, 0.4], values=[4.0, 4.0, 1.0])
    found = score(lambda weights, values: [0, 1], [instance])
    assert found.overweight == 1
    assert found.worst_load == pytest.approx(2)
    assert found.worst_value == pytest.approx(8 / 5)


def test_both_sides_solve_the_same_instances(tmp_path):
    out = tmp_path / "solvers.json"
    arguments = ["solvers", "--items", "40", "--seeds", "2", "--solver", "dp", "--out", str(out)]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    ours, theirs = json.loads(out.read_text())
    assert (ours["from"], theirs["from"]) == ("tightfit", "torch")
    assert ours["overweight"] == 0
    assert ours["worst_value"] == pytest.approx(theirs["worst_value"], rel=0.01)


def test_an_unknown_solver_is_refused():
    result = CliRunner().invoke(app, ["solvers", "--solver", "db"])
    assert result.exit_code == 2
    assert "'db' is not a solver" in result.output
