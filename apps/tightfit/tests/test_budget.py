"""A step of one graph holds its budget, as measured."""

import json
import os
import pickle
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from stack import EAGER, UNTILED, Stack, compiled, gradients, plain, rows, training, unchained
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit_measure import peak, read

pytestmark = pytest.mark.usefixtures("fresh")

DECLARED = {"remat": {"budget": "1GiB", "max_sizes": {"h": [8, 16]}}}


@pytest.mark.parametrize(
    ("compiler", "depth", "shares"),
    [
        ("eager", 6, (0.6, 0.4)),
        ("inductor", 4, (0.6,)),
        pytest.param("inductor", 6, (0.6, 0.4), marks=pytest.mark.slow),
    ],
)
def test_the_peak_is_as_predicted_and_under_the_budget_from_the_first_step(compiler, depth, shares):
    model, batch = Stack(depth), rows()
    before, flops = plain(model, batch), []
    for share in shares:
        budget = int(share * before.peak)
        spec = {"compile": {"compiler": compiler}, "remat": {"blocks": "never"}}
        loss = tightfit.compile(model, spec, budget=budget)
        first = peak(training(model, loss, batch))
        report = tightfit.report(loss)
        assert 0.99 * report.predicted_peak <= first <= report.predicted_peak <= budget
        flops.append(read(training(model, loss, batch)).flops)
        assert flops[-1] == report.graphs[0].flops
        torch.testing.assert_close(gradients(model, loss, batch), gradients(model, model, batch))
    assert all(less < more for less, more in pairwise([before.flops, *flops]))


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_convolution_workspace_and_dropout_replay_fit_the_floor(compiler):
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.Dropout(0.2), nn.ReLU()) for _ in range(6)]
    model, batch = (
        nn.Sequential(*(part for layer in layers for part in layer)),
        torch.randn(8, 8, 32, 32),
    )
    loss = tightfit.compile(
        lambda x: model(x).mean(), {"compile": {"compiler": compiler}}, budget="min"
    )
    assert peak(training(model, loss, batch)) <= tightfit.report(loss).budget
    assert tightfit.report(loss).graphs[0].saved_bytes < 3 * batch.nbytes


def test_a_budget_below_the_floor_fails_before_the_step_and_the_floor_then_works():
    model, batch = nn.Sequential(nn.BatchNorm1d(16), Stack()), rows()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(tightfit.BudgetError, match=r"Live at that peak.*stack.py") as caught:
        compiled(model, "10KiB")(batch)
    torch.testing.assert_close(model.state_dict(), state)
    assert all(parameter.grad is None for parameter in model.parameters())
    loss = compiled(model, caught.value.floor)
    assert peak(training(model, loss, batch)) <= caught.value.floor


def test_what_tracing_leaves_behind_counts_against_the_first_step():
    model, batch = nn.Sequential(Stack(1), *(nn.LeakyReLU(i / 9) for i in range(9))), rows()
    offsets = [float(i) for i in range(2048)]
    loss = compiled(lambda x: model(x + torch.tensor(offsets)[:, None]), "min")
    assert peak(training(model, loss, batch)) <= tightfit.report(loss).budget


def test_a_scatter_into_a_slice_of_a_larger_tensor_is_counted_at_its_real_size():
    model, batch = Stack(1), rows(20_000)[:64]
    loss = compiled(lambda x: model(x.slice_scatter(x[:4] * 2, 0, 0, 4)), "min")
    assert peak(training(model, loss, batch)) <= tightfit.report(loss).budget


def test_a_percentage_is_of_the_peak_with_no_budget():
    model, batch = Stack(), rows()
    whole, half = compiled(model, None), unchained(model, "50%")
    unbudgeted = peak(training(model, whole, batch))
    assert peak(training(model, half, batch)) <= tightfit.report(half).budget
    assert tightfit.report(half).budget == pytest.approx(unbudgeted / 2, rel=1e-3)
    assert json.loads(tightfit.report(whole).to_json())["budget"] is None


def test_auto_is_what_is_free_less_the_reserve_and_the_state_to_come(monkeypatch):
    monkeypatch.setattr("tightfit_step._device.free_memory.cgroup_room", lambda root: [10_000_000])
    loss = tightfit.compile(
        Stack(), EAGER | {"remat": {"budget": "auto", "reserve": "7.8MB", "blocks": "never"}}
    )
    loss(rows())
    report = tightfit.report(loss)
    held = report.footprint
    assert held.total == 1_200_000 + held.parameters + held.batch
    assert report.predicted_peak <= report.budget <= 1_200_000 - 2 * held.parameters


@pytest.mark.filterwarnings("ignore:A call without gradients")
def test_a_graph_with_no_gradient_is_not_refused():
    model, batch = Stack(), rows()
    loss = compiled(model, "2KiB")
    with torch.no_grad():
        torch.testing.assert_close(loss(batch), model(batch))
    assert tightfit.report(loss).graphs == ()


@pytest.mark.parametrize("policy", ["save_all", "min_cut", "peak"])
def test_a_checkpointed_region_is_recomputed_under_every_policy(policy):
    model, batch = Stack(2), rows()

    def function(x):
        return checkpoint(model.stages[0], x, use_reentrant=False).mean()

    loss = tightfit.compile(function, EAGER | {"remat": {"policy": policy}})
    step = training(model, loss, batch)
    step()
    product = 2 * 2048 * 16 * 32  # Backward needs three of the region's four.
    assert read(step).flops == plain(model, batch).flops + 3 * product


def test_profiled_costs_make_a_plan_that_fits():
    model, batch = Stack(), rows()
    loss = tightfit.compile(model, EAGER | {"remat": {"cost": "profile"}}, budget="1.2MB")
    assert peak(training(model, loss, batch)) <= 1_200_000


def test_flex_attention_can_be_recomputed(monkeypatch):
    # Its unfused backward runs on any device, though torch offers it only on a GPU.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    x = torch.randn(1, 2, 16, 16, requires_grad=True)

    def function(attend, x):
        return attend(x.sin(), x, x.cos()).square().sum()

    spec = EAGER | {"remat": {"policy": "min_cut", "saved_ratio": 0}}
    loss = tightfit.compile(function, spec, fullgraph=True)
    expected = function(nn.functional.scaled_dot_product_attention, x)
    got = torch.autograd.grad(loss(flex_attention, x), x)
    torch.testing.assert_close(got, torch.autograd.grad(expected, x))
    assert tightfit.report(loss).graphs[0].recomputed_flops > 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tightfit.compile(Stack(), budget=0.5), tightfit.SpecError, "50%"),
        (lambda: tightfit.compile(Stack(), mode="max-autotune"), TypeError, "no mode="),
        (lambda: tightfit.compile("model"), TypeError, "module or a function"),
        (lambda: tightfit.apply(torch.sin), TypeError, "tightfit.compile"),
        (lambda: tightfit.backend(DECLARED), tightfit.SpecError, "never sees"),
        (lambda: tightfit.partitioner(DECLARED), tightfit.SpecError, "never sees"),
        (lambda: tightfit.report(Stack()), TypeError, "not compiled by tightfit"),
        (
            lambda: torch.compile(Stack(), backend="tightfit", options={"budgt": "1GB"})(rows()),
            RuntimeError,
            "does not take 'budgt'",
        ),
    ],
)
def test_misuse_gets_a_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call()


PROCESS = """
import sys, torch, tightfit
from stack import Stack, rows, training
from tightfit_measure import peak
model, budget = Stack(), int(sys.argv[1])
stock = {"custom_partitioner_fn": tightfit.partitioner(budget=budget)}
for loss in tightfit.compile(model, budget=budget), torch.compile(model, options=stock):
    print(peak(training(model, loss, rows())))
"""


@pytest.mark.slow
def test_pooling_compiles_in_a_process_that_has_not_used_inductor():
    pool = "lambda x: torch.nn.functional.max_pool2d(x, 2).sum()"
    program = f"""import torch, tightfit
x = torch.randn(1, 1, 4, 4, requires_grad=True)
tightfit.compile({pool})(x).backward()
print(x.grad.sum().item())"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "4.0\n"


@pytest.mark.slow
def test_a_second_process_with_a_warm_cache_gets_the_plan_for_its_own_budget():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    for low, high in (1_500_000, 2_000_000), (0, 1_300_000), (1_500_000, 2_000_000):
        command = [sys.executable, "-c", PROCESS, str(high)]
        peaks = subprocess.check_output(command, env=environment, text=True).split()
        assert [low < int(each) <= high for each in peaks] == [True, True]


def test_a_batch_size_finder_takes_a_refusal_as_a_reason_to_try_a_smaller_batch():
    from accelerate.utils import find_executable_batch_size

    model = Stack(1)
    tightfit.apply(model, UNTILED, budget="1MiB")

    @find_executable_batch_size(starting_batch_size=2800)
    def train(count):
        model(rows(count)).backward()
        return count

    assert 1000 < train() < 2800
    error = pickle.loads(pickle.dumps(tightfit.BudgetError(7)))
    assert (error.floor, str(error).count("out of memory")) == (7, 1)


@pytest.mark.slow
def test_a_branch_that_inductors_account_leaves_out_still_counts():
    model, batch = Stack(1), rows()

    def wide(x):
        return ((x.repeat(1, 16) @ x.new_ones(256, 16)).sin(),)

    def function(x):
        return model(x) + torch.cond(x.sum() < 1e9, wide, lambda x: (x.cos(),), [x])[0].sum()

    loss = tightfit.compile(function, budget="min")
    with pytest.warns(UserWarning, match="cannot tell what this statement"):
        measured = peak(training(model, loss, batch))
    assert 16 * batch.nbytes < measured <= tightfit.report(loss).budget


def test_an_op_that_cannot_be_recomputed_as_asked_is_an_exported_error():
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    def context():
        return create_selective_checkpoint_contexts(
            lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE
        )

    def function(x):
        return checkpoint(
            lambda x: x[x > 0].sin(), x, use_reentrant=False, context_fn=context
        ).sum()

    with pytest.raises(tightfit.ScheduleError, match="MUST_RECOMPUTE"):
        compiled(function, None, fullgraph=True)(rows(4).requires_grad_())
