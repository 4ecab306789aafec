"""A Llama that Liger has patched with its defaults, the fused linear cross entropy among them."""

import gc
from unittest import mock

import pytest
import torch
from cards import ATEN
from pretrained import labelled, language_model
from transformers import masking_utils
from transformers.models.llama import modeling_llama

import tightfit

liger = pytest.importorskip("liger_kernel.transformers")

pytestmark = pytest.mark.usefixtures("cuda")
SPECS = pytest.mark.parametrize("spec", [ATEN, None], ids=["aten", "inductor"])


@pytest.fixture
def llama(monkeypatch):
    """Liger patches transformers itself, so that is put back afterwards."""
    head = modeling_llama.LlamaForCausalLM
    monkeypatch.setattr(head, "forward", head.forward)
    with mock.patch.dict(vars(modeling_llama)):
        liger.apply_liger_kernel_to_llama()
        yield lambda **sizes: language_model(use_cache=False, **sizes).to("cuda", torch.bfloat16)


def on_the_card(*shape):
    return {name: each.cuda() for name, each in labelled(*shape).items()}


def reserved_in_training(llama, **limit):
    gc.collect()
    torch.cuda.empty_cache()
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 8192}
    model = llama(num_hidden_layers=8, num_attention_heads=8, **sizes)
    batch, optimizer = on_the_card(64, 256), torch.optim.AdamW(model.parameters())
    model.gradient_checkpointing_enable()
    if limit:
        tightfit.apply(model, **limit)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_reserved()


@pytest.mark.cuda
@pytest.mark.slow
@SPECS
def test_it_trains_within_the_total_that_checkpointing_takes(llama, spec):
    # With no values the rows could pass for packed ones, which take a mask.
    with mock.patch.object(masking_utils, "find_packed_sequence_indices", return_value=None):
        total = reserved_in_training(llama)
    assert reserved_in_training(llama, spec=spec, total=total) <= total


@pytest.mark.card
@pytest.mark.slow
@SPECS
@pytest.mark.parametrize("blocks", ["auto", "never"])
def test_it_has_ligers_own_gradients_at_the_floor(llama, spec, blocks):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "initializer_range": 0.1}
    model, batch = llama(num_hidden_layers=2, **sizes), on_the_card(1, 24)

    def gradients():
        model.zero_grad()
        (model(**batch).loss / 2).backward()
        return [each.grad.float().cpu() for each in model.parameters()]

    theirs = gradients()
    tightfit.apply(model, (spec or {}) | {"remat": {"blocks": blocks}}, budget="min")
    for ours, each in zip(gradients(), theirs, strict=True):
        assert (ours - each).norm() <= 0.02 * each.norm()
    report = tightfit.report(model)
    if blocks == "auto":
        assert any(link.activations == "recomputed" for link in report.chain)
    else:
        rows = report.graphs[0].decisions
        assert any(row.what.startswith("triton.") and row.action == "recomputed" for row in rows)
