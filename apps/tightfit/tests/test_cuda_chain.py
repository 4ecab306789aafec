"""Chains of blocks on a card, alone and under FSDP2."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from cards import ATEN, MIB
from sharded_models import batch, llama, sharded
from test_chain import Net, ids
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore

import tightfit
from tightfit_step._device.allocator import Cap, expand_segments

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.fixture
def as_rank_zero():
    yield lambda ranks: dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    dist.destroy_process_group()


def on_card(given):
    return {key: each.cuda() for key, each in given.items()}


def gradients(model, loss):
    model.zero_grad()
    torch.manual_seed(1)
    loss(model).backward()
    return [getattr(each.grad, "to_local", each.grad.clone)() for each in model.parameters()]


@pytest.mark.card
@pytest.mark.slow
@pytest.mark.parametrize(("offload", "fate"), [("never", "rebuilt"), ("auto", "parked")])
def test_dropped_and_parked_inputs_give_the_same_gradients_with_dropout(offload, fate):
    plain, given = Net(12, dropout=0.2).cuda(), ids().cuda()
    expected, model = gradients(plain, lambda x: x(given)), copy.deepcopy(plain)
    remat = {"offload": offload, "blocks": ["blocks.*"]}
    tightfit.apply(model, ATEN | {"remat": remat}, budget="min")
    for _ in range(2):
        torch.testing.assert_close(
            gradients(model, lambda x: x(given)), expected, rtol=1e-4, atol=1e-6
        )
    assert fate in {link.input for link in tightfit.report(model).chain}


@pytest.mark.card
@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"budget": "min"}, {"total": "1GiB"}], ids=["min", "total"])
def test_a_padded_model_under_fsdp2_has_the_plain_gradients(as_rank_zero, limit):
    as_rank_zero(1)
    given = on_card(batch(200) | {"attention_mask": (torch.arange(200) < 150)[None].long()})
    plain, model = (sharded(llama(hidden_size=32).cuda(), device="cuda") for _ in range(2))
    tightfit.apply(model, ATEN, **limit)
    expected = gradients(plain, lambda x: x(**given).loss)
    for _ in range(2):
        found = gradients(model, lambda x: x(**given).loss)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
    assert tightfit.report(model).chain


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(("syncs", "total"), [(True, 640 * MIB), (False, 1024 * MIB)])
def test_fsdp2_reserves_no_more_than_the_total(as_rank_zero, syncs, total):
    as_rank_zero(8)
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 16384}
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(llama(num_attention_heads=8, **sizes), device="cuda", mp_policy=policy)
    optimizer, given = torch.optim.AdamW(model.parameters(), fused=True), on_card(batch(4096))
    tightfit.apply(model, ATEN, total=total, optimizer=optimizer)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        for is_last in (False, True):
            model.set_requires_gradient_sync(syncs or is_last)
            model(**given).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert 0.75 * total <= torch.cuda.max_memory_allocated()
    assert torch.cuda.max_memory_reserved() <= total
    assert tightfit.report(model).extra_compute > 0


@pytest.mark.cuda
def test_the_cap_holds_when_a_request_is_rounded_up_to_a_page():
    card, total = torch.device("cuda", 0), 115 * MIB
    expand_segments(card)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    cap = Cap(card, limit := torch.cuda.memory_reserved() + total)
    cap.hold("a test")
    try:
        for size in (90, 12):  # Neither stream can use the other's cached pages.
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.empty(size * MIB, dtype=torch.uint8, device=card)
    finally:
        cap.lift()
    assert torch.cuda.max_memory_reserved() <= limit
