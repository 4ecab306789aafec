import pytest
import torch
from torch import nn

import tightfit


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()


def activations(x, times):
    for _ in range(times):
        x = nn.functional.hardswish(x) + times
    return x


def step(function, x, *rest):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = function(x, *rest)
    return (result, *torch.autograd.grad(result, x, torch.ones_like(result))), len(saved)


def test_it_follows_a_changed_batch_size_and_integer_argument():
    fused = tightfit.memory_efficient_fusion(activations, compiler="torchscript")
    for rows, times in [(3, 2), (5, 2), (7, 3), (3, 2)]:
        x = torch.randn(rows, 4, requires_grad=True)
        torch.testing.assert_close(step(fused, x, times)[0], step(activations, x, times)[0])


@pytest.mark.parametrize("options", [{"compiler": "torchscript"}, {}])
@pytest.mark.slow_after(1)
def test_a_chain_of_activations_saves_only_its_input(options):
    x = torch.randn(8, 8, requires_grad=True)
    ours, saved = step(tightfit.memory_efficient_fusion(activations, **options), x, 3)
    expected, saved_by_eager = step(activations, x, 3)
    torch.testing.assert_close(ours, expected)
    assert (saved, saved_by_eager) == (1, 3)


def test_a_module_keeps_its_parameters():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ELU()), torch.randn(3, 4)
    fused = tightfit.memory_efficient_fusion(model, compiler="torchscript")
    ours = torch.autograd.grad(fused(x).sum(), list(fused.parameters()))
    torch.testing.assert_close(ours, torch.autograd.grad(model(x).sum(), list(model.parameters())))


def test_overrides_are_checked_like_a_spec():
    with pytest.raises(tightfit.SpecError, match="saved_ratio"):
        tightfit.memory_efficient_fusion(activations, remat={"saved_ratio": 2})
