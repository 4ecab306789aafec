"""Hand-written Triton kernels are planned like any other op."""

import runpy

import pytest
import torch
from cards import ATEN, peaks
from torch import nn

import tightfit

pytest.importorskip("triton")
from triton_layers import BLOCK, LAYERS, Sine, blocks, sine

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cuda")]
WITH_INDUCTOR = pytest.param(None, marks=pytest.mark.slow, id="inductor")


def tower(layer, depth=6):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(256, 256) for _ in range(depth)).cuda()

    def loss(h):
        for linear in model:
            h = layer(linear(h))
        return h.square().mean()

    return model, loss


def gradients(model, loss):
    loss.backward()
    found = [each.grad for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    return [each.cpu() for each in found]


def assert_close(got, want, tolerance=1e-3):
    for one, other in zip(got, want, strict=True):
        assert (one - other).float().norm() <= tolerance * other.float().norm()


def actions(step):
    rows = tightfit.report(step).graphs[0].decisions
    return {row.action for row in rows if row.what.startswith("triton.")}


@pytest.mark.parametrize("spec", [ATEN, WITH_INDUCTOR])
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.card
def test_a_layer_with_a_kernel_has_eagers_gradients_at_the_floor(kind, spec):
    model, loss = tower(LAYERS[kind])
    x = torch.randn(32, 256, device="cuda")
    step = tightfit.compile(loss, spec, budget="min", fullgraph=True)
    assert_close(gradients(model, step(x)), gradients(model, loss(x)))


@pytest.mark.parametrize("spec", [ATEN, WITH_INDUCTOR])
@pytest.mark.parametrize("kind", ["autotuned", "plain"])
@pytest.mark.slow_after(1)
def test_kernels_are_recomputed_to_keep_a_budget_from_the_first_step(kind, spec):
    model, loss = tower(LAYERS[kind], 6)
    x = torch.randn(384, 256, device="cuda")
    step = tightfit.compile(loss, spec, budget="min")
    found = peaks(lambda: step(x), model, 2)
    assert max(found) <= tightfit.report(step).budget
    assert "recomputed" in actions(step)


def test_a_kernel_with_atomics_runs_once():
    _, loss = tower(LAYERS["atomics"], 3)
    step = tightfit.compile(loss, ATEN, budget="min")
    step(torch.randn(16, 256, device="cuda"))
    rows = [row for row in tightfit.report(step).graphs[0].decisions if row.what == "triton.add_up"]
    assert rows
    assert all(row.action == "kept" and "atomics" in row.why for row in rows)


@pytest.mark.parametrize("spec", [ATEN, WITH_INDUCTOR])
@pytest.mark.card
def test_a_kernel_that_writes_to_a_buffer_does_so_once_a_step(spec):
    state = torch.ones(256, device="cuda")

    def layer(h):
        sine[blocks(state)](state, state, 256, 1.5, BLOCK=BLOCK)
        return (h * state.clone()).tanh()

    model, loss = tower(layer, 3)
    x = torch.randn(512, 256, device="cuda")
    want = [*gradients(model, loss(x)), state.cpu()]
    state.fill_(1)
    step = tightfit.compile(loss, spec, budget="min", fullgraph=True)
    assert_close([*gradients(model, step(x)), state.cpu()], want)


@pytest.mark.parametrize("spec", [ATEN, WITH_INDUCTOR])
@pytest.mark.parametrize("kind", ["autotuned", "on_a_slice"])
@pytest.mark.card
def test_one_trace_serves_several_sizes(kind, spec):
    model, loss = tower(LAYERS[kind], 3)
    step = tightfit.compile(loss, spec, budget="1GiB", dynamic=True, fullgraph=True)
    for rows in (40, 70):
        x = torch.randn(rows, 256, device="cuda")
        assert_close(gradients(model, step(x)), gradients(model, loss(x)))


@pytest.mark.card
def test_a_dump_holds_the_kernels_source(tmp_path):
    _, loss = tower(lambda h: Sine.apply(h, True), 2)
    spec = ATEN | {"graph": {"dump": str(tmp_path), "dump_inputs": True}}
    value = tightfit.compile(loss, spec)(torch.randn(32, 256, device="cuda"))
    (script,) = tmp_path.glob("**/forward/graph.py")
    names = runpy.run_path(str(script))
    torch.testing.assert_close(names["forward"](*names["load_inputs"](script.parent))[0], value)
    assert "triton_kernel_wrapper" in names["traced"]().code


@pytest.mark.slow
@pytest.mark.card
def test_torchs_cache_does_not_skip_a_partitioner_that_registers_kernels():
    model, loss = tower(LAYERS["on_a_slice"], 2)
    x = torch.randn(32, 256, device="cuda")
    counters = torch._dynamo.utils.counters["aot_autograd"]
    hits = counters["autograd_cache_hit"]
    for _ in range(2):
        torch.compiler.reset()
        step = torch.compile(loss, options={"custom_partitioner_fn": tightfit.partitioner()})
        assert_close(gradients(model, step(x)), gradients(model, loss(x)))
    assert counters["autograd_cache_hit"] == hits
