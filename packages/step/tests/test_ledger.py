import pytest
from plans import SIZE, planned, step

from tightfit_remat import BudgetError
from tightfit_step import Budget, Devices, Ledger, Overhead
from tightfit_step._free_memory import cgroup_room


def test_a_whole_step_gets_the_budget_less_the_runtimes_part():
    ledger, overhead = Ledger(Budget("bytes", 9 * SIZE)), Overhead(SIZE, SIZE, packing=110)
    graph = planned(ledger, "a", is_whole=True, overhead=overhead)
    totals = step(ledger, graph)
    assert (graph.plan.peak, totals.peak, totals.budget) == (6 * SIZE, 8600, 9 * SIZE)
    assert ledger.room_for(graph) == 8 * SIZE


@pytest.mark.parametrize("planned_bytes", [0, 1, 999, 10**12 + 7])
def test_gross_is_the_least_budget_that_allows_a_plan(planned_bytes):
    overhead = Overhead(5, 7, packing=110)
    gross = overhead.gross(planned_bytes)
    assert overhead.allowance(gross) == planned_bytes
    assert planned_bytes == 0 or overhead.allowance(gross - 1) < planned_bytes


def test_several_graphs_start_on_their_floors_and_then_share_the_budget():
    ledger = Ledger(Budget("bytes", 15 * SIZE))
    first = [planned(ledger, key) for key in "ab"]
    floor = step(ledger, *first).peak
    second = [planned(ledger, graph.key) if graph.is_stale else graph for graph in first]
    assert floor < step(ledger, *second).peak <= 15 * SIZE
    assert sum(graph.plan.cost for graph in second) < sum(graph.plan.cost for graph in first)
    assert not any(graph.is_stale for graph in second)


def test_a_longer_path_is_refused_before_it_runs_and_fits_when_repeated():
    ledger = Ledger(Budget("bytes", 10 * SIZE))
    step(ledger, planned(ledger, "a"))
    roomy, later = planned(ledger, "a"), planned(ledger, "b")
    with pytest.raises(BudgetError, match="took a new path"):
        step(ledger, roomy, later)
    assert roomy.is_stale
    assert step(ledger, planned(ledger, "a"), later).peak <= 10 * SIZE


def rounded_up(ledger, top):
    """Two graphs, of which only the first has a size. Its plan covers a batch of `top`."""
    sized, fixed = planned(ledger, "a"), planned(ledger, "b")
    sized.tops, fixed.gradients = {0: top}, 6 * SIZE
    return sized, fixed


def step_of_size(ledger, size, *graphs):
    ledger.begin()
    for graph in graphs:
        ledger.enter(graph, [size])
    ledger.end()
    return ledger.latest


def test_a_step_that_may_fit_at_its_own_size_goes_on_once_and_is_warned_of():
    ledger = Ledger(Budget("bytes", 10 * SIZE))
    sized, fixed = rounded_up(ledger, 12)
    with pytest.warns(UserWarning, match="over the budget.* for a larger batch"):
        assert step_of_size(ledger, 8, sized, fixed).peak > 10 * SIZE
    assert (sized.is_stale, fixed.is_stale, ledger.ceiling(is_whole=False)) == (True, False, 0)
    with pytest.raises(BudgetError, match="Give it a budget"):
        step_of_size(ledger, 8, *rounded_up(ledger, 12))


def test_a_step_that_is_too_large_at_its_own_size_too_is_refused_at_once():
    ledger = Ledger(Budget("bytes", 10 * SIZE))
    with pytest.raises(BudgetError, match="Give it a budget"):
        step_of_size(ledger, 95, *rounded_up(ledger, 96))


def test_auto_is_what_is_usable_less_the_reserve(monkeypatch):
    monkeypatch.setattr("tightfit_step._free_memory.cgroup_room", lambda root: [10_000])
    ledger = Ledger(Budget("auto"), reserve=1000)
    assert ledger.aim("a", Devices(), Overhead(), is_whole=True).budget == 8000


def test_a_parent_cgroups_limit_counts_and_file_cache_is_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/memory.max": "1000",
        "sys/fs/cgroup/job/memory.current": "700",
        "sys/fs/cgroup/job/memory.stat": "anon 500\ninactive_file 200",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/step/memory.high": "900",
        "sys/fs/cgroup/job/step/memory.current": "600",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cgroup_room(tmp_path)) == [300, 500]
