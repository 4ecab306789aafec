"""Workspace as it is reckoned for a card that is not here, against a probe on one that is."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, nop
from splitting import as_traced

from tightfit_graph import Card, Probe, Reckoner, emit, extract, tiled
from tightfit_graph._extract.card import card_of


@pytest.mark.cuda
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shared"), [(torch.bfloat16, 4), (torch.bfloat16, 16), (torch.float32, 4)]
)
def test_attention_is_reckoned_near_what_is_measured(dtype, shared, is_masked):
    def loss(query, key, value, positions):
        repeated = (x[:, :, None].expand(-1, -1, 16 // shared, -1, -1) for x in (key, value))
        mask = (positions[:, None] >= positions)[None, None] if is_masked else None
        key, value = (x.flatten(1, 2) for x in repeated)
        return F.scaled_dot_product_attention(query, key, value, mask).square().sum()

    def partition(joint, _, *, num_fwd_outputs, **__):
        outputs = {"num_fwd_outputs": num_fwd_outputs}
        traced = extract(joint, **outputs)
        for graph in joint, *tiled(joint, **outputs):
            problem = extract(graph, **outputs)
            with Probe({}) as probe, Reckoner({}, problem.card, lambda _: {}) as reckoner:
                read = (each.refine(graph, problem).ops for each in (probe, reckoner))
                pairs.extend(zip(*read, strict=True))
        return emit(joint, traced, as_traced(traced), **outputs)

    pairs = []
    operands = [
        torch.zeros(1, 4096, heads, 64, dtype=dtype, device="cuda").transpose(1, 2).requires_grad_()
        for heads in (16, shared, shared)
    ]
    aot_function(loss, nop, partition_fn=partition)(*operands, torch.arange(4096, device="cuda"))
    sizes = {a.target: (a.workspace, b.workspace) for a, b in pairs if "attention" in a.target}
    assert "tightfit.attention_backward" in sizes
    for target, (measured, reckoned) in sizes.items():
        assert 0.9 * measured - 2**20 <= reckoned <= 1.5 * measured + 2**20, target


@pytest.mark.parametrize(
    ("name", "processors", "megahertz", "teraflops"),
    [("NVIDIA GeForce RTX 4090", 128, 2520, 165), ("NVIDIA L40S", 142, 2520, 362)],
)
def test_a_cards_rate_is_its_makers(monkeypatch, name, processors, megahertz, teraflops):
    sizes = {"multi_processor_count": processors, "clock_rate": megahertz * 1000}
    memory = {"memory_clock_rate": 1, "memory_bus_width": 384}
    found = SimpleNamespace(name=name, major=8, minor=9, **sizes, **memory)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    card, stated = (
        card_of(torch.device("cuda"), False),
        Card.nominal(name, 1, teraflops * 1e12, 1, 0),
    )
    assert card.half_flops == pytest.approx(stated.half_flops, rel=0.02)
