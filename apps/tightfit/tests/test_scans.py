"""Linear attention and state-space layers are compiled around their scans, at any length."""

import copy
import sys
from functools import partial

import pretrained
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import tightfit
import tightfit_measure as measure

pytestmark = pytest.mark.usefixtures("fresh")
BRAIN, SINGLE = torch.bfloat16, torch.float32
DELTA = {f"linear_{x}_head_dim": 16 for x in ("key", "value")}
DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 16}
DELTA |= {"layer_types": ["linear_attention"] * 4}
FAMILIES = {
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | {"num_experts": 0},
    "mamba2": {"num_heads": 4, "head_dim": 8, "state_size": 8, "n_groups": 1, "chunk_size": 32}
    | {"residual_in_fp32": False},  # Or the first block's input has a dtype of its own.
    "mamba": {"state_size": 4},
}
KERNELS = (
    "torch_chunk_gated_delta_rule",
    "mamba2_chunk_scan",
    "mamba_selective_scan",
    "causal_conv1d_fn",
)


def hybrid(family, dtype=SINGLE, device="cpu"):
    model = pretrained.language_model(family, num_hidden_layers=4, **FAMILIES[family])
    for name, each in model.named_parameters():
        if name.endswith("A_log"):  # A state then lasts from one segment into the next.
            each.data.fill_(-5)
    model.config.use_cache = False
    return model.to(device, dtype)


def fuse(model, monkeypatch):
    """Gives the model kernels that Dynamo may not enter, and that keep only their inputs."""
    file = sys.modules[type(model).__module__]
    for name in (name for name in KERNELS if hasattr(file, name)):
        kernel = partial(checkpoint, getattr(file, name), use_reentrant=False)
        monkeypatch.setattr(file, name, torch.compiler.disable(kernel))
    return file


def applied(model, compiler="eager", **limit):
    tightfit.apply(model, {"compile": {"compiler": compiler}}, **limit)
    return model


def step(model, rows, length):
    model.zero_grad()
    batch = {key: x.to(model.device) for key, x in pretrained.labelled(rows, length).items()}
    return measure.peak(lambda: model(**batch).loss.backward(), model.device)


def assert_alike(model, plain):
    """In 16 bits, eager's own rounding moves the smallest gradients by much of their size."""
    share, least = (1e-4, 1e-3) if model.dtype == SINGLE else (0.04, 0.1)
    largest = max(each.float().norm() for each in pretrained.grads(plain))
    for ours, theirs in zip(pretrained.grads(model), pretrained.grads(plain), strict=True):
        scale = max(theirs.float().norm(), least * largest)
        assert (ours - theirs).float().norm() <= share * scale


def train(model, lengths, compiler="eager"):
    """Trains beside eager. Every block must be compiled, and traced once."""
    plain = copy.deepcopy(model)
    applied(model, compiler, budget="1GiB")
    counters.clear()
    for length in lengths:
        step(plain, 2, length)
        step(model, 2, length)
        assert_alike(model, plain)
    assert step(model, 2, length) <= (report := tightfit.report(model)).predicted_peak
    assert len(report.chain) >= 4
    assert not any(link.why_uncompiled for link in report.chain)
    assert counters["stats"]["unique_graphs"] <= 2  # The block, and perhaps the head.


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "dtype", "compiler"),
    [
        ("qwen3_5_text", SINGLE, "eager"),
        ("qwen3_5_text", BRAIN, "eager"),
        ("qwen3_5_text", SINGLE, "inductor"),
        ("qwen3_next", SINGLE, "eager"),
        ("mamba2", SINGLE, "eager"),
        ("mamba2", BRAIN, "inductor"),
    ],
)
def test_the_plain_fallback_is_traced_once_for_all_lengths(family, dtype, compiler):
    train(hybrid(family, dtype), (70, 600, 50, 128), compiler)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2", "mamba"])
def test_a_block_is_compiled_around_kernels_that_dynamo_may_not_enter(family, monkeypatch):
    file = fuse(model := hybrid(family), monkeypatch)
    before = dict(vars(file))
    train(model, (70, 50) if family == "mamba" else (70, 2100))
    assert all(vars(file)[name] is before[name] for name in KERNELS if name in before)


@pytest.mark.card
@pytest.mark.usefixtures("cuda")
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("dtype", [BRAIN, SINGLE])
@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_a_card_has_eagers_gradients(family, dtype):
    train(hybrid(family, dtype, "cuda"), (70, 600))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [SINGLE, BRAIN])
def test_a_long_row_fits_half_of_checkpointings_peak_from_the_first_step(dtype):
    (plain := copy.deepcopy(model := hybrid("qwen3_5_text", dtype))).gradient_checkpointing_enable()
    budget = step(plain, 1, 4096) // 2
    assert step(applied(model, budget=budget), 1, 4096) <= budget
    assert_alike(model, plain)


@pytest.mark.slow
def test_evaluation_and_generation_give_eagers_results():
    model = pretrained.language_model(
        "qwen3_5_text",
        num_hidden_layers=2,
        **DELTA | {"layer_types": None},
        full_attention_interval=2,
    ).eval()
    plain, batch = copy.deepcopy(model), pretrained.labelled(2, 600)
    applied(model, budget="1GiB")
    with torch.no_grad():
        torch.testing.assert_close(model(**batch).loss, plain(**batch).loss)
    written = (x.generate(pretrained.tokens(1, 9), max_new_tokens=3) for x in (model, plain))
    torch.testing.assert_close(*written)
