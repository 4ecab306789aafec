from collections import Counter

import pytest
import torch
from torch import nn

from tightfit_measure import Workload, WorkloadError, load_workload, peer_step, read
from tightfit_measure._blocks import find_blocks


def mlp():
    return nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 32), nn.Tanh())


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


class Stack(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


@pytest.fixture
def workload():
    torch.manual_seed(0)
    return Workload("stack", Stack(*(mlp() for _ in range(4))), (torch.randn(2048, 32),))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("transformer", {"TransformerLayer": 6}),
        ("unet", {"ConvPair": 9}),
        ("llama", {"LlamaDecoderLayer": 8}),
        ("gpt2", {"GPT2Block": 8}),
        ("bert", {"BertLayer": 8}),
        ("vit", {"ViTLayer": 8}),
        ("resnet", {"ResNetBottleNeckLayer": 16}),
        ("t5", {"T5Block": 8}),
    ],
)
def test_structure_finds_the_blocks_that_a_person_would_name(name, expected):
    if name not in ("transformer", "unet"):
        pytest.importorskip("transformers")
    blocks = find_blocks(load_workload(name).model)
    assert Counter(type(block).__name__ for block in blocks) == expected


def test_a_layer_is_taken_before_its_experts():
    layers = [
        Holder(attention=nn.MultiheadAttention(32, 2), experts=nn.ModuleList([mlp(), mlp()]))
        for _ in range(2)
    ]
    assert find_blocks(Holder(layers=nn.ModuleList(layers))) == layers


def test_a_stages_blocks_are_taken_before_the_stage_even_where_it_has_only_one():
    runs = [[mlp(), mlp()], [mlp()]]
    stages = [Holder(shrink=nn.Linear(2, 2), blocks=nn.ModuleList(run)) for run in runs]
    assert find_blocks(nn.Sequential(*stages)) == runs[0] + runs[1]


@pytest.mark.parametrize("make", [mlp, lambda: nn.Sequential(nn.Conv1d(2, 2, 1), nn.ReLU())])
def test_blocks_may_be_plain_attributes_or_hold_one_matrix(make):
    model = Holder(first=make(), second=make(), head=nn.Linear(2, 2))
    assert find_blocks(model) == [model.first, model.second]


def test_checkpointing_trades_flops_for_memory_and_leaves_the_model_as_it_was(workload):
    plain = peer_step(workload, "uncompiled")
    before = read(plain)
    blocks = read(peer_step(workload, "blocks", "eager"))
    assert blocks.peak < 0.8 * before.peak
    assert blocks.flops == before.flops + 4 * 2 * (2 * 2048 * 32 * 128)
    assert read(plain) == before
    assert all(parameter.grad is None for parameter in workload.model.parameters())


def test_two_settings_of_the_stock_dial_stay_apart_on_one_workload(workload):
    saving, recomputing = peer_step(workload, 1.0, "eager"), peer_step(workload, 0, "eager")
    assert read(saving).flops == read(peer_step(workload, "uncompiled")).flops
    assert read(recomputing).flops > read(saving).flops


def test_each_loss_function_has_a_recompile_limit_of_its_own(workload):
    compiled = []
    for index in range(3):
        backend = lambda graph, _, index=index: compiled.append(index) or graph  # noqa: E731
        with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
            workload.step(torch.compile(workload.loss_function(), backend=backend))()
    assert compiled == [0, 1, 2]


def test_a_peer_that_does_not_exist_is_refused(workload):
    for peer in (1.5, "stock"):
        with pytest.raises(ValueError, match="not a peer"):
            peer_step(workload, peer)
    with pytest.raises(ValueError, match="no compiler 'tvm'"):
        peer_step(workload, 1.0, "tvm")
    with pytest.raises(WorkloadError, match="no repeated blocks"):
        peer_step(Workload("flat", Stack(nn.Linear(32, 2)), workload.batch), "blocks")
