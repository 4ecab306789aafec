import subprocess
import sys
from importlib.metadata import distribution

import pytest

from tightfit_knapsack import Solution, solve


def test_a_function_can_be_the_solver():
    def last_two(weights, values, capacity):
        return [len(weights) - 1, len(weights) - 2]

    assert solve([1, 2, 3], [9, 1, 1], 5, last_two) == Solution((1, 2), 2, 5)


@pytest.mark.parametrize(
    ("answer", "message"),
    [([0, 1], "over the capacity of 4"), ([0, 0], "distinct"), ([-1], "-1"), ([0.0], "0.0")],
)
def test_a_wrong_answer_is_refused(answer, message):
    with pytest.raises(ValueError, match=message):
        solve([2, 3], [1, 1], 4, lambda *_: answer)


def test_another_package_can_register_a_solver(tmp_path, monkeypatch):
    (tmp_path / "first_only.py").write_text("def run(weights, values, capacity): return [0]")
    metadata = tmp_path / "first_only-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: first-only\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tightfit.solvers]\nfirst = first_only:run\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert solve([1, 1], [1, 5], 1, "first").chosen == (0,)


def test_the_built_ins_are_registered_like_any_other():
    points = distribution("tightfit-knapsack").entry_points.select(group="tightfit.solvers")
    assert points.names == {"dp", "greedy", "hirschberg", "ilp"}
    for point in points:
        assert solve([2, 1], [1, 3], 2, point.load()).chosen == (1,)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'db'.*dp, greedy, hirschberg, ilp"):
        solve([], [], 0, "db")


def test_importing_the_package_loads_neither_torch_nor_scipy():
    code = "import sys, tightfit_knapsack; print({'torch', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
