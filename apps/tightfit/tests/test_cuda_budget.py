"""On CUDA the budget holds from the first step, and predictions are close."""

import gc

import pytest
import torch
import torch.nn.functional as F
from cards import ATEN, MIB, TREE, assert_holds, mean_of, mlp, peaks
from torch import nn

import tightfit

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cuda")]
REGIONS = {"compile": {"compiler": "regional", "regions": [{"ops": ["tanh", "mean"]}]}}


def test_planning_leaves_nothing_allocated():
    model = mlp(256, 2)
    step = tightfit.compile(mean_of(model, 4096, 256), ATEN, budget="1GiB")
    before = torch.cuda.memory_allocated()
    step().backward()
    model.zero_grad()
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def test_a_first_step_has_room_for_the_workspaces_that_cublas_keeps():
    model = mlp(256, 8)
    torch._C._cuda_clearCublasWorkspaces()
    assert_holds(model, mean_of(model, 16384, 256), ATEN, "170MiB")


@pytest.mark.parametrize("budget", ["200MiB", "min", "15%"])
def test_measuring_does_not_allocate_the_logits_that_the_plan_avoids(budget):
    model = nn.Sequential(mlp(128, 2), nn.Linear(128, 32000, bias=False)).cuda()
    x, labels = torch.ones(4096, 128).cuda(), torch.zeros(4096, dtype=torch.long).cuda()
    assert_holds(model, lambda: F.cross_entropy(model(x), labels), ATEN, budget)


def test_measuring_does_not_copy_a_frozen_weight_and_the_floor_then_works():
    frozen = nn.Linear(2048, 2048).requires_grad_(False)
    model = nn.Sequential(nn.PReLU(), frozen).cuda()
    report, _ = assert_holds(model, mean_of(model, 64, 2048), ATEN, "min")
    assert_holds(model, mean_of(model, 64, 2048), ATEN, report.budget)


def test_measuring_runs_no_op_whose_kernel_could_assert_on_dummies():
    model, ran = mlp(64, 1), []
    x, mask = torch.ones(256, 64).cuda(), torch.zeros(256, 64, dtype=torch.bool).cuda()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("masked_scatter", lambda x, *_: ran.append(x) or x.clone(), "CUDA")
        loss = lambda: model(x.masked_scatter(mask, x[0])).mean()  # noqa: E731
        tightfit.compile(loss, ATEN, budget="1GiB")()
    assert [each.data_ptr() for each in ran] == [x.data_ptr()]


@pytest.mark.usefixtures("cold")
@pytest.mark.parametrize("spec", [{}, TREE, REGIONS], ids=["inductor", "tree", "regional"])
def test_no_kernel_is_timed_in_the_first_step(spec):
    model = mlp(256, 2)
    report, _ = assert_holds(model, mean_of(model, 1024, 256), spec, "48MiB", steps=4)
    assert report.replays == (4 if spec is TREE else 0)


@pytest.mark.usefixtures("cold")
def test_no_padded_product_is_tried_in_the_first_step():
    frozen = nn.Linear(2048, 8191, bias=False).requires_grad_(False)
    model = nn.Sequential(nn.PReLU(), frozen).to("cuda", torch.bfloat16)
    assert_holds(model, mean_of(model, 2048, 2048), None, "min")


def test_tuning_that_the_user_asks_for_is_said_to_be_outside_the_budget():
    spec = {"compile": {"inductor_configs": {"triton.autotune_pointwise": True}}}
    with pytest.warns(UserWarning, match="autotune_pointwise makes it time kernels"):
        tightfit.compile(mean_of(nn.PReLU().cuda(), 64), spec, budget="1GiB")()


def test_cudnns_workspace_is_measured_and_counted(monkeypatch):
    monkeypatch.setenv("NULL_CUDNN_WORKSPACE", str(20 * MIB))  # A card asks for what it needs.
    model = nn.Sequential(*(nn.Conv2d(24, 24, 3, padding=1) for _ in range(4))).cuda()
    report, found = assert_holds(model, mean_of(model, 32, 24, 56, 56), ATEN, "100%")
    assert report.predicted_peak == pytest.approx(found[1], rel=0.02)


def test_cudnns_trials_are_said_to_be_outside_the_budget():
    model = nn.Conv2d(8, 8, 3).cuda()
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=True),
        pytest.warns(UserWarning, match="cudnn.benchmark is on"),
    ):
        tightfit.compile(mean_of(model, 2, 8, 8, 8), ATEN, budget="1GiB")()


def test_the_prediction_covers_tritons_workspace_and_the_sum_over_it():
    model = nn.Sequential(nn.LayerNorm(1024), nn.Tanh(), nn.LayerNorm(1024)).cuda()
    step = tightfit.compile(mean_of(model, 32768, 1024))
    asked = peaks(step, model, 2, "requested_bytes")[1]
    assert asked <= tightfit.report(step).predicted_peak <= 1.02 * asked


class FusedAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x):
        parts = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_over_slices_of_one_projection_is_predicted_within_two_percent(dtype):
    model = nn.Sequential(FusedAttention(512), FusedAttention(512)).to("cuda", dtype)
    report, found = assert_holds(model, mean_of(model, 16, 1024, 512), ATEN, "100%")
    assert report.predicted_peak == pytest.approx(found[1], rel=0.02)


def test_the_size_of_cublass_workspace_does_not_change_a_products_price():
    if not hasattr(torch.backends.cuda, "cublas_workspace_size"):
        pytest.skip("this torch cannot resize it")
    costs, original = [], torch.backends.cuda.cublas_workspace_size()
    for size in (MIB, original):
        torch.backends.cuda.cublas_workspace_size(size)
        step = tightfit.compile(mean_of(mlp(256, 4), 1024, 256), ATEN)
        step().backward()
        costs.append(tightfit.report(step).graphs[0].cost)
    assert costs[1] == pytest.approx(costs[0], rel=0.05)


def test_a_graph_tree_counts_cublass_workspace_once_and_holds_while_it_records():
    model = mlp(64, 2)
    report, _ = assert_holds(model, mean_of(model, 256, 64), ATEN | TREE, "min", steps=4)
    assert report.budget <= 40 * MIB
    assert report.replays == 4


def test_a_new_shape_is_planned_within_the_budget_beside_the_arena():
    model = mlp(256, 6)
    step = tightfit.compile(lambda x: model(x).mean(), ATEN | TREE, budget="170MiB", dynamic=False)
    batches = [torch.ones(rows, 256).cuda() for rows in [16384] * 3 + [16000] * 3]
    upcoming = iter(batches)
    assert max(peaks(lambda: step(next(upcoming)), model, 6)) <= 170 * MIB


def test_graphs_around_a_break_hold_the_budget():
    model, x = mlp(256, 8), torch.ones(16384, 256).cuda()

    def loss():
        h = model[:4](x)
        torch._dynamo.graph_break()
        return model[4:](h).mean()

    assert_holds(model, loss, ATEN, "170MiB", steps=3)


@pytest.mark.parametrize(
    ("micro_batches", "in_backward"), [(1, False), (2, False), (1, True)], ids=str
)
def test_a_total_bounds_reserved_bytes_from_the_model_to_the_third_update(
    micro_batches, in_backward
):
    def reserved(total=None):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        model = mlp(2048, 12)
        optimizer, loss = torch.optim.AdamW(model.parameters()), mean_of(model, 16384, 2048)
        if in_backward:
            tightfit.step_in_backward(optimizer)
        if total:
            loss = tightfit.compile(loss, ATEN, total=total, optimizer=optimizer)
        for _ in range(3):
            for _ in range(micro_batches):
                loss().backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cuda.max_memory_reserved()

    total = int(0.7 * reserved())
    assert 0.85 * total <= reserved(total) <= total
