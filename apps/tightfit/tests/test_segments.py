"""A backward that hands each gradient over as it is made. Eager is the oracle."""

import copy

import pytest
import torch
from stack import EAGER, Stack, compiled
from torch import nn

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")

WIDTH = 128
TREE = EAGER | {"runtime": {"kind": "graph_tree"}}
PIPELINES = [
    pytest.param(EAGER, id="eager"),
    pytest.param(TREE, id="graph_tree"),
    pytest.param({"compile": {"compiler": "checked"}}, id="checked"),
    pytest.param({"compile": {"compiler": "torchscript"}}, id="torchscript"),
    pytest.param({}, id="inductor"),
    pytest.param({"runtime": {"kind": "graph_tree"}}, id="inductor tree", marks=pytest.mark.slow),
    pytest.param(
        {"compile": {"compiler": "regional", "regions": [{"modules": ["*stages.0.*"]}]}},
        id="regional",
        marks=pytest.mark.slow,
    ),
]


def wide(depth=4, **options):
    """Its gradients are most of its step."""
    model = Stack(depth, width=WIDTH, **options)
    return model, copy.deepcopy(model), torch.randn(16, WIDTH)


def gradient_bytes(model):
    return sum(each.nbytes for each in model.parameters())


def assert_same_gradients(model, twin):
    torch.testing.assert_close(*([each.grad for each in m.parameters()] for m in (model, twin)))


@pytest.mark.parametrize("spec", PIPELINES)
@pytest.mark.slow_after(2)
def test_updating_in_backward_gives_eagers_weights_and_never_holds_all_gradients(spec):
    model, twin, x = wide(5)
    tightfit.step_in_backward(torch.optim.SGD(model.parameters(), 0.5))
    optimizer, step = (
        torch.optim.SGD(twin.parameters(), 0.5),
        tightfit.compile(model, spec, budget="min"),
    )
    held = peak(lambda: [step(x).backward() for _ in range(4)])
    for _ in range(4):
        twin(x).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert held <= tightfit.report(step).budget < 0.7 * gradient_bytes(model)


@pytest.mark.parametrize(("spec", "breaks"), [(EAGER, ()), (TREE, ()), (EAGER, (1, 3))])
@pytest.mark.slow_after(2)
def test_a_later_micro_batch_holds_no_second_set_of_gradients(spec, breaks):
    model, twin, x = wide(breaks=breaks)
    step = tightfit.compile(model, spec, budget="min")
    for _ in range(2):
        model.zero_grad()
        step(x).backward()
        added = peak(lambda: [step(x * scale).backward() for scale in (2, 3)])
    for scale in (1, 2, 3):
        twin(x * scale).backward()
    assert_same_gradients(model, twin)
    assert added < 0.5 * gradient_bytes(model)


def test_inductors_account_lets_go_of_what_unlike_segments_hand_over():
    model, x = Stack(4, width=WIDTH), torch.randn(16, WIDTH)
    for count, block in enumerate(model.stages[0]):
        block.up = nn.Sequential(block.up, *(nn.LayerNorm(2 * WIDTH) for _ in range(count)))
    tightfit.step_in_backward(torch.optim.SGD(model.parameters(), 0.5))
    step = tightfit.compile(model, budget="min")
    step(x).backward()
    held = peak(lambda: step(x).backward())
    assert held <= tightfit.report(step).predicted_peak <= 1.05 * held


def test_every_micro_batch_fits_the_budget_with_the_gradients_of_earlier_ones():
    model, x = Stack(6, width=64), torch.randn(512, 64)
    step = compiled(model, "60%")
    held = peak(lambda: [step(x).backward() for _ in range(3)])
    assert held <= tightfit.report(step).budget


def accumulating(model, x):
    step = compiled(model, "min")
    step(x).backward()
    return step


def test_each_hook_runs_once_and_may_change_its_gradient_and_its_weight():
    model, twin, x = wide()
    counts = []
    for each in (*model.parameters(), *twin.parameters()):
        each.register_hook(lambda gradient: gradient * 2)
        each.register_post_accumulate_grad_hook(lambda p: counts.append(p.data.mul_(0.9) is None))
    step = compiled(model, "min")
    for _ in range(3):
        step(x).backward()
        twin(x).backward()
    assert_same_gradients(model, twin)
    assert len(counts) == 3 * 2 * len([*model.parameters()])


@pytest.mark.parametrize("wanted", [slice(None), slice(1), slice(-1, None)])
@pytest.mark.slow_after(1)
def test_autograd_grad_gives_any_of_them_and_leaves_the_stored_ones_alone(wanted):
    model, twin, x = wide()
    step = accumulating(model, x)
    twin(x).backward()
    got = torch.autograd.grad(step(x), [*model.parameters()][wanted])
    torch.testing.assert_close(got, torch.autograd.grad(twin(x), [*twin.parameters()][wanted]))
    assert_same_gradients(model, twin)


def test_a_retained_graph_and_two_pending_forwards_each_add_their_gradients():
    model, twin, x = wide()
    twin(x).backward()
    for call in (accumulating(model, x), twin):
        loss = call(x)
        loss.backward(retain_graph=True)
        (loss * 3 + call(x + 1)).backward()
    assert_same_gradients(model, twin)


def test_a_hook_that_raises_leaves_the_next_step_whole():
    model, twin, x = wide()
    step = accumulating(model, x)
    handle = model.stages[0][2].up.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step(x).backward()
    handle.remove()
    for call, each in (step, model), (twin, twin):
        for parameter in each.parameters():
            parameter.grad = torch.ones_like(parameter)
        call(x).backward()
    assert_same_gradients(model, twin)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(4096, 64), nn.Linear(64, 64)

    def forward(self, words):
        hidden = self.mix(self.mix(self.table(words)).tanh())
        return nn.functional.cross_entropy((hidden @ self.table.weight.T).float(), words)


@pytest.mark.parametrize(
    "spec", [EAGER, pytest.param({}, marks=pytest.mark.slow)], ids=["eager", "inductor"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tied_weight_is_handed_over_once_and_its_terms_share_their_memory(
    dtype, spec, monkeypatch
):
    # On some CPUs oneDNN sums a 16-bit product in a float32 copy, which would hide a second term.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    twin, words = copy.deepcopy(model := Tied().to(dtype)), torch.randint(9, (16,))
    step = tightfit.compile(model, spec, budget="min")
    for _ in range(2):
        step(words).backward()
    added = peak(lambda: step(words).backward())
    (3 * twin(words)).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 40 * torch.finfo(dtype).eps * theirs.grad.norm()
    assert added < 1.6 * model.table.weight.nbytes
