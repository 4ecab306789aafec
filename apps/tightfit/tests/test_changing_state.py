"""What a script does to its model between calls, or between forward and backward."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from stack import EAGER, Stack, compiled, gradients, plain, rows, training
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.utils import parametrize

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")


def tower(depth):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(16, 16), nn.Tanh())))


@pytest.mark.parametrize("handle", [lambda p: p.data, torch.detach], ids=["data", "detach"])
@pytest.mark.parametrize("written", ["teacher", "codebook", "biases"])
def test_a_parameter_that_eager_would_not_save_may_change_before_backward(written, handle):
    def program(wrap):
        torch.manual_seed(0)
        student, teacher, codebook = tower(4), tower(4).requires_grad_(False), nn.Embedding(8, 16)
        biases = [layer.bias for layer in student[::2]]

        def loss(x, codes):
            with torch.no_grad():
                target = teacher(x)
            return (student(x + codebook(codes)) * target).sum(1).square().mean()

        value = wrap(loss)(rows(512), torch.randint(8, (512,)))
        changed = {"teacher": teacher.parameters(), "codebook": [codebook.weight], "biases": biases}
        for parameter in changed[written]:
            handle(parameter).mul_(-0.5)
        return torch.autograd.grad(value, [*student.parameters(), codebook.weight])

    torch.testing.assert_close(program(lambda f: compiled(f, "min")), program(lambda f: f))


def test_a_hook_on_a_submodule_runs_from_the_next_call_until_it_is_removed():
    model, batch = Stack(2), rows(64)
    loss = compiled(model, "1MiB")
    seen = [gradients(model, loss, batch)]
    for _ in range(3):
        with model.stages[0][0].up.register_forward_hook(lambda *given: given[-1] * 0.5):
            torch.testing.assert_close(*(gradients(model, f, batch) for f in (loss, model)))
        seen.append(gradients(model, loss, batch))
    torch.testing.assert_close(seen, [gradients(model, model, batch)] * 4)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


@pytest.mark.parametrize("way", ["apply", "compile"])
@pytest.mark.parametrize(
    ("duplicate", "parametrized"),
    [
        (copy.deepcopy, False),
        (copy.deepcopy, True),
        (saved_and_loaded, False),
        (lambda model: pickle.loads(pickle.dumps(copy.deepcopy(model))), False),
    ],
)
@pytest.mark.slow_after(4)
def test_a_copy_runs_its_own_weights_within_the_same_budget(way, duplicate, parametrized):
    model, batch = Stack(3), rows()
    if parametrized:
        model.register_parameter("extra", nn.Parameter(torch.ones(2, 2)))
        parametrize.register_parametrization(model, "extra", Symmetric())
    reference, budget = copy.deepcopy(model), int(0.8 * plain(model, batch).peak)
    made = getattr(tightfit, way)(model, EAGER, budget=budget)
    twin = duplicate(original := model if made is None else made)
    for each in (*twin.parameters(), *reference.parameters()):
        each.data.mul_(-0.5)
    assert peak(training(twin, twin, batch)) <= tightfit.report(twin).budget == budget
    torch.testing.assert_close(twin(batch), reference(batch))
    assert not tightfit.report(original).graphs


def test_two_threads_that_meet_at_a_graph_break_each_have_the_budget():
    model, batch, barriers = Stack(4), rows(), []

    @torch.compiler.disable
    def meet():
        for barrier in barriers:
            with suppress(threading.BrokenBarrierError):
                barrier.wait(timeout=0.2)

    def function(x):
        h = model.stages[0][:2](x)
        meet()
        return model.stages[0][2:](h).mean()

    loss = compiled(function, int(0.9 * plain(model, batch).peak))
    want = [gradients(model, loss, batch) for _ in range(2)]
    barriers.append(threading.Barrier(2))
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(lambda _: gradients(model, loss, batch), range(2)))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("budgeted", [False, True])
def test_each_of_many_models_of_one_class_has_its_own_recompile_limit(monkeypatch, budgeted):
    monkeypatch.setattr("tightfit._backend.compilations._MOST", 2)
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
        for trial in range(5):
            model = Stack(1)
            tightfit.apply(model, EAGER, budget=2**20 + trial if budgeted else None)
            model(rows(4))
            assert tightfit.report(model).graphs


@pytest.mark.parametrize("way", ["function", "lambda", "module", "outputs"])
def test_compiling_the_same_thing_again_reuses_its_graph(way):
    model = Stack(1)
    pair = lambda x: (model(x), x)  # noqa: E731
    counters.clear()
    for _ in range(3):
        subject = {"lambda": lambda x: model(x), "module": model}.get(way, pair)
        compiled(subject, "1MiB", outputs=[0] if way == "outputs" else None)(rows(4))
    assert counters["stats"]["unique_graphs"] == 1


def test_under_autocast_a_frozen_weights_16_bit_copy_is_not_kept():
    frozen = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(8)))
    x = torch.randn(4, 256, requires_grad=True)
    frozen.requires_grad_(False)

    def loss(x):
        with torch.autocast("cpu", torch.bfloat16):
            return frozen(x).float().square().sum()

    step = tightfit.compile(loss, {"compile": {"compiler": "eager"}}, budget="min")
    torch.testing.assert_close(*(torch.autograd.grad(call(x), x) for call in (step, loss)))
    assert tightfit.report(step).graphs[0].saved_bytes < frozen[0].weight.nbytes
    changed = step(x)
    frozen[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        changed.backward()
