"""Mixtures, attention that is spelled out and dropout: eager's gradients, in little memory."""

import copy
import runpy

import pytest
import torch
from cards import ATEN
from families import assert_close, batch_of, dropout_as_in_tiles, gradients, model_of, with_lora
from torch.profiler import ProfilerActivity, profile

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")
slow = pytest.mark.slow
MERGED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MODELS = {
    "sinks and experts": lambda **how: model_of("gpt_oss", **how),
    "merged weights": lambda **how: with_lora(
        model_of("qwen3_moe", **{"num_experts": 64, "moe_intermediate_size": 128} | how), **MERGED
    ),
    "looped experts": lambda **how: model_of("qwen3_moe", experts_implementation="eager", **how),
    "soft cap": lambda **how: model_of("gemma2", **how),
    "shared experts and their loss": lambda **how: model_of("qwen2_moe", **how),
}


def held(model, batch):
    model.zero_grad()
    return peak(lambda: model(**batch).loss.backward())


def notes(model):
    report = tightfit.report(model)
    return [note for graph in report.graphs for note in graph.unsplit]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", MODELS)
def test_a_family_has_eagers_gradients_in_a_third_of_its_memory(name):
    model, batch = MODELS[name](), batch_of()
    want, plain = gradients(model, batch), held(model, batch)
    tightfit.apply(model, ATEN, budget="min")
    assert_close(gradients(model, batch), want, 1e-5)
    assert held(model, batch) <= min(tightfit.report(model).predicted_peak, plain / 3)
    assert notes(model) == []


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_a_chain_under_inductor_serves_other_lengths(name, dtype):
    # In 16 bits every token takes every expert, so that rounding cannot change the routing.
    routing = {"num_experts": 6, "num_experts_per_tok": 6} if dtype == torch.bfloat16 else {}
    model = MODELS[name](dtype=dtype, num_hidden_layers=2, **routing)
    plain, batches = copy.deepcopy(model), [batch_of(length) for length in (520, 385, 513)]
    budget = held(plain, batches[0]) // 3
    tightfit.apply(model, {"remat": {"blocks": ["*.layers.*"]}}, budget=budget)
    for batch in batches:
        tolerance = 1e-4 if dtype == torch.float32 else 0.1
        assert_close(gradients(model, batch), gradients(plain, batch), tolerance)
        assert held(model, batch) <= budget


def test_the_experts_products_are_counted_in_float32_too():
    model, batch = model_of("qwen3_moe"), batch_of(64)
    tightfit.apply(model, ATEN, budget="100%")
    gradients(model, batch)
    (graph,) = tightfit.report(model).graphs
    assert graph.flops >= 3 * 2 * (2 * 64 * 3) * (3 * 64 * 48) + 3 * 2 * 128 * 64 * (3 * 64 + 96)


@slow
def test_evaluation_is_tiled_too():
    model, batch = model_of("gpt_oss").eval(), batch_of()
    with torch.no_grad():
        want, plain = model(**batch).loss, peak(lambda: model(**batch))
        tightfit.apply(model, ATEN, budget=plain // 4)
        torch.testing.assert_close(model(**batch).loss, want)
        assert peak(lambda: model(**batch)) <= plain // 4


@slow
def test_under_autocast_no_copy_of_all_the_experts_is_held():
    model, batch = MODELS["merged weights"](num_hidden_layers=2), batch_of()
    experts = sum(x.nbytes for name, x in model.named_parameters() if name.endswith("down_proj"))
    with torch.autocast("cpu"):
        want = gradients(model, batch)
        tightfit.apply(model, ATEN, budget="min")
        assert_close(gradients(model, batch), want, 0.05)
        assert held(model, batch) < 1.5 * experts


@slow
def test_a_dump_with_tiles_of_every_kind_runs_alone(tmp_path):
    model = model_of("gpt_oss")
    tightfit.apply(model, ATEN | {"graph": {"dump": tmp_path}}, budget="min")
    gradients(model, batch_of(1024))
    scripts = [path for path in tmp_path.rglob("*.py") if "= run_grid(" in path.read_text()]
    assert len(scripts) == 2
    assert any("= run_loop(" in each.read_text() for each in scripts)
    for script in scripts:
        runpy.run_path(str(script), run_name="__main__")


@slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.card)])
def test_under_inductor_dropout_keeps_its_share_and_follows_the_seed(device):
    x = torch.ones(512, 1024, device=device, requires_grad=True)
    step = tightfit.compile(lambda x: torch.nn.functional.dropout(x, 0.25))
    found = [torch.manual_seed(seed) and step(x) for seed in (0, 0, 1)]
    assert torch.equal(found[0], found[1])
    assert torch.equal(torch.autograd.grad(found[0].sum(), x)[0], found[0])
    assert (found[0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.003)
    assert (found[0] == found[2]).float().mean().item() == pytest.approx(0.625, abs=0.003)
    short = x.detach().bfloat16().requires_grad_()
    torch.manual_seed(0)
    assert torch.equal((result := step(short)) == 0, found[0] == 0)
    assert torch.equal(torch.autograd.grad(result.sum(), short)[0], result)


def test_attentions_dropout_has_the_gradients_of_eager_with_the_same_masks():
    model, batch = model_of("llama", attention_dropout=0.2), batch_of()
    with dropout_as_in_tiles():
        want, plain = gradients(model, batch), held(model, batch)
    tightfit.apply(model, ATEN, budget="min")
    assert_close(gradients(model, batch), want, 1e-5)
    assert held(model, batch) < plain / 8


@slow
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("blocks", ["never", ["*.layers.*"]])
def test_with_lora_dropout_backward_uses_the_forwards_masks(compiler, blocks):
    model = model_of("llama", torch.float64, num_hidden_layers=2, attention_dropout=0.1)
    model = with_lora(model, lora_dropout=0.1, target_modules="all-linear")
    batch = batch_of(1024, padding=0)
    spec = {"compile": {"compiler": compiler}, "remat": {"blocks": blocks}}
    tightfit.apply(model, spec, budget="min" if blocks == "never" else held(model, batch) // 12)
    gradients(model, batch)  # A chain's first step may take other plans.
    found, losses = gradients(model, batch), []
    length = sum(each.square().sum() for each in found.values()).sqrt()
    for move in (0.002, -0.004):
        for name, gradient in found.items():
            model.get_parameter(name).data += move * gradient / length
        torch.manual_seed(1)
        (loss := model(**batch).loss).backward()
        losses.append(loss.item())
    assert (losses[0] - losses[1]) / 0.004 == pytest.approx(length.item(), rel=5e-3)


@pytest.mark.card
@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", MODELS)
def test_on_a_card_a_family_has_eagers_gradients(name, dtype):
    model, batch = MODELS[name](dtype=dtype, device="cuda"), batch_of(device="cuda")
    want = gradients(model, batch)
    tightfit.apply(model, ATEN, budget="min")
    assert_close(gradients(model, batch), want, 1e-4 if dtype == torch.float32 else 0.05)
    assert notes(model) == []


@pytest.mark.card
@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma2"])
def test_on_a_card_flash_attention_runs_where_it_computes_the_same(family, compiler):
    # Every token takes every expert, so that rounding cannot change the routing.
    model = model_of(family, torch.bfloat16, "cuda", sliding_window=4096, num_local_experts=3)
    plain = copy.deepcopy(model)
    tightfit.apply(model, {"compile": {"compiler": compiler}}, budget="min")
    for padding in 0, 37:
        batch = batch_of(device="cuda", padding=padding)
        assert_close(gradients(model, batch), gradients(plain, batch), 0.05)
        with profile(activities=[ProfilerActivity.CPU]) as seen:
            gradients(model, batch)
        has_flash = any("flash_attention_backward" in event.name for event in seen.events())
        assert has_flash == (not padding and family != "gemma2")
