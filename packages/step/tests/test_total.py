"""A total: what the job holds beside its step, and the room that this leaves."""

import pytest
import torch
from plans import SIZE, Graph, planned, step

from tightfit_remat import Aim, BudgetError
from tightfit_step import Budget, Devices, Overhead, Tracker
from tightfit_step._device.free_memory import cgroup_room

WEIGHT = 400 * SIZE


class Job:
    def __init__(self, budget, optimizer=None, is_named=True):
        self.model = torch.nn.Linear(WEIGHT // 4, 1, bias=False)
        self.optimizer = optimizer and optimizer(self.model.parameters())
        self.tracker = Tracker(budget if isinstance(budget, Budget) else Budget("total", budget))
        self.tracker.adopt(self.model, self.optimizer if is_named else None)
        self.graph = Graph(self.tracker, "a", is_whole=True, gradients=WEIGHT)

    def forward(self, *batch):
        return self.tracker.run(self.graph, (self.model.weight, *batch), {})

    def room(self, *batch):
        self.forward(*batch).backward()
        return self.tracker.figures().room


def fused(parameters):
    return torch.optim.AdamW(parameters, fused=True)


def test_the_step_gets_what_the_weights_state_batch_and_earlier_gradients_leave():
    job = Job(10 * WEIGHT, fused)
    first = job.room()
    assert 6.9 * WEIGHT < first < 7 * WEIGHT
    assert job.tracker.figures().footprint.state == pytest.approx(2 * WEIGHT, abs=8)
    assert job.room() == first - WEIGHT
    job.optimizer.step()
    job.optimizer.zero_grad()
    batch = torch.ones(SIZE)
    assert job.room(batch) == first - batch.nbytes
    del batch
    job.optimizer.zero_grad()
    assert job.room() == first


def test_a_refusal_is_in_terms_of_the_total_and_its_floor_works():
    job = Job(WEIGHT + SIZE, torch.optim.SGD, is_named=False)
    with pytest.raises(BudgetError) as refusal:
        job.forward()
    error = job.tracker.restated(refusal.value)
    assert (error.kind, error.limit, error.live) == ("total", WEIGHT + SIZE, refusal.value.live)
    assert dict(error.parts)["parameters"] == WEIGHT
    assert sum(size for _, size in error.parts) == error.floor
    job = Job(error.floor, fused, is_named=False)
    job.forward().backward()
    assert job.tracker.figures().peak <= job.tracker.figures().room


@pytest.mark.parametrize("is_named", [True, False])
def test_an_update_that_cannot_fit_is_refused_before_it_runs(is_named):
    job = Job(3 * WEIGHT, torch.optim.AdamW, is_named)
    with pytest.raises(BudgetError, match=r"(?s)AdamW's update needs.*less state"):  # noqa: PT012
        job.forward().backward()
        assert not is_named
        job.optimizer.step()
    assert not job.optimizer.state
    job.tracker.close()
    job.model.weight.grad = torch.ones_like(job.model.weight)
    job.optimizer.step()
    assert job.optimizer.state


def test_a_forward_that_waits_for_its_backward_is_counted_until_it_is_dropped():
    job = Job(10 * WEIGHT, fused)
    loss = job.forward()
    alone = job.tracker.figures()
    job.forward()
    assert job.tracker.figures().footprint.other == alone.calls[0].plan.held
    del loss
    job.forward()
    assert job.tracker.figures().room == alone.room


def test_reserving_lowers_the_aim_of_the_graphs_planned_inside():
    tracker = Tracker(Budget("bytes", 9 * SIZE))
    with tracker.reserving(3 * SIZE):
        figures = step(tracker, Graph(tracker, "a", is_whole=True))
    assert figures.peak == planned(8, Aim(6 * SIZE)).peak


def test_auto_is_what_is_usable_less_the_reserve(monkeypatch):
    monkeypatch.setattr("tightfit_step._device.free_memory.cgroup_room", lambda root: [10_000])
    tracker = Tracker(Budget("auto"), reserve=1000)
    assert tracker.aim("a", Devices(), Overhead(), is_whole=True).budget == 8000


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
