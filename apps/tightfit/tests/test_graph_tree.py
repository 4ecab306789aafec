"""`runtime: {kind: graph_tree}`, end to end."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit_graphtree import UncapturedWarning
from tightfit_measure import peak

pytestmark = pytest.mark.filterwarnings("error::tightfit_graphtree.UncapturedWarning")
WIDTH = 32
SCALE = {"cpu": 1, "cuda": 32}
"""A product on a card takes 32 MiB of workspace, so batches and budgets are larger there."""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.card)])
def device(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


def spec(compiler="eager", kind="graph_tree"):
    return {"compile": {"compiler": compiler}, "runtime": {"kind": kind}}


def tree_of(step):
    return getattr(step, "forward", step).tightfit_backend._stages.runtime._tree


class Chain(nn.Module):
    def __init__(self, layers=12, breaks=False, returns_loss=True):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))
        self.breaks, self.returns_loss = breaks, returns_loss

    def run(self, x, layers):
        for layer in layers:
            x = x + layer(x).sin()
        return x

    def forward(self, x):
        x = self.run(x, self.layers[:6])
        if self.breaks:
            torch._dynamo.graph_break()
        x = self.run(x, self.layers[6:])
        return x.square().mean() if self.returns_loss else x


def batch(device, rows=2048):
    return torch.randn(rows, WIDTH, device=device)


def assert_same_gradients(model, reference):
    grads = ([p.grad for p in each.parameters()] for each in (model, reference))
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-4)


def measured(step, model, batches):
    """The peak from before the first step; the last step's gradients must be eager's."""
    reference = copy.deepcopy(model)
    reference(batches[-1]).mean().backward()

    def train():
        for x in batches:
            model.zero_grad()
            step(x).mean().backward()

    held = peak(train, batches[0].device)
    assert_same_gradients(model, reference)
    return held


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_training_matches_eager_with_accumulation_buffers_and_kept_outputs(device, compiler):
    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Tanh()).to(device)
    reference = copy.deepcopy(model)
    step = tightfit.compile(model, spec(compiler))
    batches = [batch(device, 16) for _ in range(24)]

    def train(run, module):
        optimizer, kept = torch.optim.SGD(module.parameters(), lr=0.1), []
        for index, x in enumerate(batches):
            y = run(x)
            (y * x[:, :8]).mean().backward()
            kept.append(y.detach())
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return kept, module.state_dict()

    torch.testing.assert_close(train(step, model), train(reference, reference))
    assert tightfit.report(step).replays >= len(batches)


def test_the_direct_runtime_reports_no_replays(device):
    step = tightfit.compile(Chain(1).to(device), spec(kind="direct"))
    for _ in range(3):
        step(batch(device, 4)).backward()
    assert tightfit.report(step).replays == 0


@pytest.mark.parametrize(
    ("budget", "returns_loss"), [("4MiB", False), ("50%", True), ("min", True)]
)
def test_the_budget_holds_from_the_first_step_with_the_arena_in_it(device, budget, returns_loss):
    model = Chain(returns_loss=returns_loss).to(device)
    budget = f"{4 * SCALE[device]}MiB" if budget == "4MiB" else budget
    step = tightfit.compile(model, spec(), budget=budget)
    held = measured(step, model, [batch(device, 2048 * SCALE[device]) for _ in range(4)])
    report = tightfit.report(step)
    assert held <= report.predicted_peak <= report.budget
    assert report.replays == 4


def test_the_budget_holds_while_a_new_shape_warms_up(device):
    model, budget = Chain().to(device), 4 * SCALE[device] * 2**20
    step = tightfit.compile(model, spec(), budget=budget, dynamic=False)
    rows = [2048] * 3 + [2000] * 3 + [2048]
    assert measured(step, model, [batch(device, n * SCALE[device]) for n in rows]) <= budget
    assert tightfit.report(step).replays == 6


def test_graphs_around_a_break_share_the_budget_and_the_arena(device):
    model, budget = Chain(breaks=True).to(device), 5 * SCALE[device] * 2**20
    step = tightfit.compile(model, spec(), budget=budget)
    assert measured(step, model, [batch(device, 2048 * SCALE[device]) for _ in range(6)]) <= budget
    assert tightfit.report(step).replays >= 8


def test_the_floor_that_a_refusal_gives_is_enough_to_replay(device):
    model = Chain().to(device)
    with pytest.raises(tightfit.BudgetError, match="the runtime's own") as refusal:
        tightfit.compile(model, spec(), budget="64KiB")(batch(device))
    step = tightfit.compile(model, spec(), budget=refusal.value.floor)
    assert measured(step, model, [batch(device) for _ in range(3)]) <= refusal.value.floor
    assert tightfit.report(step).replays == 2


def test_the_arena_is_little_more_than_the_direct_peak(device):
    model, batches = Chain().to(device), [batch(device) for _ in range(3)]
    direct = measured(tightfit.compile(model, spec(kind="direct")), model, batches)
    step = tightfit.compile(model, spec())
    measured(step, model, batches)
    assert 0 < tree_of(step).counters.arena_bytes <= 1.15 * direct


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_recomputed_dropout_mask_is_the_one_that_forward_used(device, compiler):
    def dropped(x):
        return checkpoint(lambda x: nn.functional.dropout(x.exp(), 0.5), x, use_reentrant=False)

    step, masks = tightfit.compile(dropped, spec(compiler)), []
    for _ in range(5):
        x = batch(device, 8).requires_grad_()
        y = step(x)
        torch.testing.assert_close(*torch.autograd.grad(y.sum(), x), y.detach())
        masks.append(y != 0)
        del y
    assert len(torch.stack(masks).unique(dim=0)) == 5
    assert tightfit.report(step).replays == 6


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_a_compiled_block_replays(device, reentrant):
    model = Chain(2, returns_loss=False).to(device)
    reference, step = copy.deepcopy(model), tightfit.compile(model, spec())
    for _ in range(6):
        x = batch(device, 8).requires_grad_()
        for run in (step, reference):
            run.zero_grad()
            checkpoint(run, x, use_reentrant=reentrant).sum().backward()
        assert_same_gradients(model, reference)
    assert tightfit.report(step).replays >= 9


def test_another_compiler_replays_as_an_opaque_callable(device):
    model = Chain(1).to(device)
    step = tightfit.compile(model, spec("checked"))
    measured(step, model, [batch(device, 8) for _ in range(4)])
    assert tightfit.report(step).replays == 4


def test_a_graph_that_waits_for_the_device_runs_uncaptured(device):
    def positives(x):
        return x[x > 0].sum()

    step, batches = tightfit.compile(positives, spec(), fullgraph=True), [batch(device, 4)] * 3
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        pytest.warns(UncapturedWarning, match="makes the host wait") as caught,
    ):
        sums = [step(x) for x in batches]
    torch.testing.assert_close(sums, [positives(x) for x in batches])
    assert [each.category for each in caught].count(UncapturedWarning) == 1
    assert tightfit.report(step).replays == 0


def test_a_thousand_steps_add_no_recording_and_no_memory(device):
    model, x = Chain(1).to(device), batch(device, 4)
    step = tightfit.compile(model, spec())

    def train(steps):
        for _ in range(steps):
            model.zero_grad()
            step(x.clone()).backward()
        counters = tree_of(step).counters
        return counters.recordings, counters.arena_bytes

    assert train(3) == train(1000)
    assert tightfit.report(step).replays == 2 * 1001
