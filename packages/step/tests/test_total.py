"""A total: what the job holds beside its step, and the room that this leaves."""

import contextlib
import re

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


def test_a_data_set_in_memory_is_not_the_jobs():
    job, data = Job(10 * WEIGHT, fused), torch.ones(40, WEIGHT // 4)
    rooms = set()
    for batch in [*data, *map(torch.clone, data)]:
        rooms.add(job.room(batch))
        job.optimizer.zero_grad()
    assert len(rooms) == 1
    assert job.tracker.figures().footprint.batch == WEIGHT


def test_a_forward_that_was_skipped_does_not_have_the_next_refused():
    job = Job(2 * WEIGHT + 20 * SIZE, torch.optim.SGD)
    job.graph.fields["gradients"] = 0
    skipped = job.forward()
    most = job.tracker.figures().room
    with pytest.warns(UserWarning, match="delete its loss"):
        job.forward().backward()
    assert skipped.grad_fn
    assert job.tracker.figures().room == pytest.approx(most, abs=8)


def test_thawed_parameters_are_counted_again():
    job = Job(10 * WEIGHT, fused)
    job.model.weight.requires_grad_(False)
    job.forward()
    job.model.weight.requires_grad_(True)
    job.room()
    footprint = job.tracker.figures().footprint
    assert (footprint.gradients, footprint.state // WEIGHT) == (WEIGHT, 2)


def test_a_call_without_gradients_has_the_room_of_the_gradients_too():
    job = Job(10 * WEIGHT, fused)
    training = job.room()
    room = torch.no_grad()(lambda: job.tracker.run(lambda: job.tracker.room, (), {}))
    assert room().most == training - WEIGHT
    job.optimizer.zero_grad()
    assert room().most == training


def test_several_optimizers_may_be_named():
    model, tracker = torch.nn.Linear(SIZE, 1), Tracker(Budget("total", 10 * WEIGHT))
    named = [fused([model.weight]), torch.optim.SGD([model.bias])]
    tracker.adopt(model, named)
    footprint = step(tracker, Graph(tracker, "a"), inputs=[*model.parameters()]).footprint
    assert (footprint.optimizer, footprint.assumed_state) == ("AdamW and SGD", 0)


class Own(torch.optim.Optimizer):
    """Keeps its state and a setting on itself."""

    def __init__(self, parameters, needs_values=False):
        super().__init__(parameters, {})
        self.means, self.copies, self.needs_values = [], 3, needs_values

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        if self.needs_values:
            weight.detach().numpy()
        self.means = self.means or [torch.zeros_like(weight)]
        weight.grad.repeat(self.copies, 1)


@pytest.mark.parametrize("needs_values", [False, True])
def test_an_optimizer_with_state_of_its_own_is_foreseen_or_measured(needs_values):
    job = Job(10 * WEIGHT, lambda parameters: Own(parameters, needs_values))
    job.room()
    if needs_values:
        job.optimizer.step()
        job.room()
    footprint = job.tracker.figures().footprint
    assert (footprint.state, footprint.update // WEIGHT) == (WEIGHT, 3)


def test_an_update_that_raises_while_it_is_measured_leaves_no_dispatch_mode():
    job = Job(10 * WEIGHT, lambda parameters: Own(parameters, needs_values=True))
    job.room()
    job.optimizer.zero_grad()
    with contextlib.suppress(AttributeError):
        job.optimizer.step()
    assert not torch._C._len_torch_dispatch_stack()


def test_a_paged_optimizers_state_is_not_on_the_device():
    job = Job(3 * WEIGHT, type("Paged", (torch.optim.AdamW,), {"is_paged": True}))
    job.room()
    footprint = job.tracker.figures().footprint
    assert (footprint.state, footprint.assumed_state) == (0, 0)


@pytest.mark.parametrize(
    ("total", "shape", "wanted", "unwanted"),
    [
        (1.5, (8, 4), "step_in_backward", "batch size"),
        (3, (1, 64), r"shorten the rows to about \d\d tokens", "batch size"),
        (3, (8, 64), "lower the batch size to about 3 and accumulate", "optimizer whose"),
        (0.5, (8, 4), "fewer bits", "batch size|step_in_backward"),
    ],
)
def test_a_refusal_names_only_remedies_that_can_work(total, shape, wanted, unwanted):
    job = Job(int(total * WEIGHT), torch.optim.SGD, is_named=False)
    floor = 3 * WEIGHT if total > 2 else WEIGHT + SIZE

    def refused(_):
        job.tracker.note([job.model.weight], is_whole=True)
        error = BudgetError(floor, job.tracker.room.most, live=(("new gradients", WEIGHT),))
        return "; ".join(job.tracker.restated(error).remedies)

    remedies = job.tracker.run(refused, (torch.ones(shape, dtype=torch.long),), {})
    assert re.search(wanted, remedies)
    assert not re.search(unwanted, remedies)
