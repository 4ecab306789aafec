"""What is traced, planned and compiled once, and what the user is told of the waits."""

import contextlib
import gc
import io
import threading
import time

import pytest
import torch
from pretrained import grads, labelled, language_model
from stack import Stack, compiled, gradients, plain, rows, training
from torch._inductor.graph import GraphLowering

import tightfit
import tightfit_regional
from tightfit import _progress
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")


@pytest.fixture
def lowered(monkeypatch):
    """The number of ops, other than views, in each graph that Inductor lowers."""
    sizes, run = [], GraphLowering.run

    def counted(self, *args):
        calls = (node.target for node in self.module.graph.nodes if node.op == "call_function")
        sizes.append(sum(not getattr(target, "is_view", False) for target in calls))
        return run(self, *args)

    monkeypatch.setattr(GraphLowering, "run", counted)
    return sizes


def test_new_lengths_accumulation_and_shares_need_no_new_trace():
    model = Stack(3, breaks=(1, 2))
    budget = int(0.8 * plain(model, rows(2048)).peak)
    loss = compiled(model, budget, dynamic=True)
    training(model, loss, rows(100))()
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (100, 2048, 2048):
            batch = rows(count)
            assert peak(lambda b=batch: [loss(b).backward() for _ in range(2)]) <= budget
            model.zero_grad()
            torch.testing.assert_close(
                gradients(model, loss, batch), gradients(model, model, batch)
            )


def test_a_later_plan_keeps_a_region_out_of_autocast():
    model = Stack(1)

    def in_float32(x):
        with torch.autocast("cpu", enabled=False):
            return model(x)

    loss = compiled(in_float32, "1GiB", dynamic=True)
    for batch in rows(100), rows(1000):
        with torch.autocast("cpu"):
            ours = loss(batch)
        found = torch.autograd.grad(ours, list(model.parameters()))
        torch.testing.assert_close(found, gradients(model, model, batch))


def test_a_length_far_from_the_traced_one_gets_tiles_of_its_own():
    model, batch = Stack(1, width=16), rows(32768)
    floors = []
    for first in (batch, rows(8)):
        torch.compiler.reset()
        loss = compiled(lambda x: model(x), "min", dynamic=True)
        loss(first), loss(batch)
        floors.append(tightfit.report(loss).predicted_peak)
    assert floors[0] == floors[1]


def test_a_step_of_several_graphs_is_not_refused_for_a_length_that_it_does_not_have():
    model, batch = Stack(3, breaks=(1, 2)), rows(2050)
    lowest = compiled(model, "min", dynamic=True)
    lowest(rows(2048))
    budget = int(1.05 * tightfit.report(lowest).budget)
    step = training(model, compiled(model, budget, dynamic=True), batch)
    assert peak(lambda: (step(), step())) <= budget


def test_a_size_that_a_later_plans_kernels_exclude_is_traced_again():
    built = []

    class Assuming(type(tightfit_regional.compiler("eager"))):
        """From its second forward on it takes the rows to be as few as traced, and relies on it."""

        def compile(self, graph, inputs, role):
            run = super().compile(graph, inputs, role)
            sizes = [each for each in inputs if isinstance(each, torch.SymInt)]
            built.append(role)
            if role != "forward" or len(built) == 1 or not sizes or not sizes[0] < 1000:
                return run

            def checked(given):
                assert max(len(x) for x in given if isinstance(x, torch.Tensor)) < 1000
                return run(given)

            checked._boxed_call = True
            return checked

    model = Stack(1)
    loss = tightfit.compile(
        model, {"compile": {"compiler": Assuming()}}, budget="1GiB", dynamic=True
    )
    for batch in map(rows, (100, 2000, 2000, 500)):
        torch.testing.assert_close(gradients(model, loss, batch), gradients(model, model, batch))


def test_inductor_lowers_a_small_part_of_a_deep_model_and_little_for_another_length(lowered):
    model, totals = Stack(32), []
    budget = int(0.6 * plain(model, rows(2048)).peak)
    loss = tightfit.compile(
        model, {"remat": {"tile": False, "blocks": "never"}}, budget=budget, dynamic=True
    )
    for batch in rows(2048), rows(1500):
        lowered.clear()
        assert peak(training(model, loss, batch)) <= budget
        totals.append(sum(lowered))
    torch.testing.assert_close(gradients(model, loss, batch), gradients(model, model, batch))
    assert 0 < totals[0] < len(tightfit.report(loss).graphs[0].timeline) / 4
    assert totals[1] <= totals[0] / 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("outputs", [["loss"], None], ids=str)
def test_a_model_in_pieces_has_eagers_gradients_and_the_predicted_peak(kind, outputs, lowered):
    unused = 0 if outputs else 4 * 128 * 64 * 4  # Room for the gradient of a late read.
    off = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0} if kind == "gpt2" else {}
    model, eager = (language_model(kind, num_hidden_layers=5, hidden_size=64, **off) for _ in "ab")
    tightfit.apply(model, budget="min", outputs=outputs)
    for batch in 2 * [labelled(4, 128)] + [labelled(4, 96)]:
        for each in (model, eager):
            each.zero_grad()
        held = peak(lambda b=batch: model(**b).loss.backward())
        eager(**batch).loss.backward()
        predicted = tightfit.report(model).predicted_peak
        assert 0.99 * (predicted - unused) <= held <= 1.01 * predicted
        torch.testing.assert_close(grads(model), grads(eager))
    assert max(lowered) < 150


@pytest.mark.slow
def test_dropout_in_pieces_uses_the_forwards_masks_in_backward(lowered):
    layers = [
        each for _ in range(8) for each in (torch.nn.Linear(16, 16, False), torch.nn.Dropout())
    ]
    model, batch = torch.nn.Sequential(*layers), rows().requires_grad_()
    loss = tightfit.compile(lambda x: model(x).sum(), budget="min")(batch)
    loss.backward()
    torch.testing.assert_close(
        (batch.grad * batch).sum(), loss, rtol=1e-3, atol=1e-3
    )  # It is linear.
    assert max(lowered) < 30


def test_the_toolchain_is_made_ready_while_inductors_plan_is_made(monkeypatch, lowered):
    planned = []

    def build():
        deadline = time.monotonic() + 60
        while not lowered and time.monotonic() < deadline:
            time.sleep(0.01)
        planned.append((bool(lowered), threading.current_thread()))

    monkeypatch.setattr(tightfit_regional._torch, "empty_kernel_builder", lambda: build)
    monkeypatch.setattr(tightfit_regional._torch, "has_built_cpp", lambda: False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    tightfit.compile(lambda x: x @ x, budget="1GiB")(torch.ones(4, 4, requires_grad=True))
    ((overlapped, thread),) = planned
    assert overlapped
    assert not thread.is_alive()


def test_full_collections_wait_for_a_compilation_and_resume_after_a_refusal():
    before, during = gc.get_threshold(), []

    class Watching(type(tightfit_regional.compiler("eager"))):
        def prepare(self, joint):
            during.append(gc.get_threshold())
            return joint

    with pytest.raises(tightfit.BudgetError):
        tightfit.compile(Stack(1), {"compile": {"compiler": Watching()}}, budget="1KiB")(rows())
    assert during[0][:2] == before[:2]
    assert during[0][2] > 10**6
    assert gc.get_threshold() == before


class Terminal(io.StringIO):
    def isatty(self):
        return True


def told(stream, lengths=(64, 32, 200)):
    class Slow(type(tightfit_regional.compiler("eager"))):
        def compile(self, graph, inputs, role):
            time.sleep(0.1)
            return super().compile(graph, inputs, role)

    loss = tightfit.compile(Stack(1), {"compile": {"compiler": Slow()}}, budget="1MiB")
    with contextlib.redirect_stderr(stream):
        for count in lengths:
            loss(rows(count)).backward()
    return stream.getvalue()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_progress, "_PATIENCE", 0.05)
    monkeypatch.setattr(_progress, "_TICK", 0.01)


@pytest.mark.usefixtures("impatient")
def test_a_log_gets_the_stages_each_cause_and_a_summary():
    text = told(io.StringIO(), (64, 64, 32, 200, 200))
    assert "[4/4] compiling the forward graph" in text
    assert "size mismatch at index 0. expected 64, actual 32\n" in text
    assert "compiling again: no plan covers the size 200\n" in text
    assert text.count("budget 1.0 MiB, predicted peak") == 3
    assert "[4/4] compiling the backward graph" in text
    assert text.count("0% extra compute\n") == 3
    assert "\r" not in text


@pytest.mark.usefixtures("impatient")
def test_a_terminal_is_left_with_the_summary_alone():
    lines = told(Terminal(), [64, 64]).split("\n")
    summary, rest = (line.rpartition("\r\x1b[K")[2] for line in lines)
    assert summary.startswith("tightfit: budget 1.0 MiB")
    assert not rest


@pytest.mark.usefixtures("impatient")
def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("TIGHTFIT_PROGRESS", "0")
    assert told(io.StringIO(), [64]) == ""


def test_a_short_wait_is_silent(monkeypatch):
    monkeypatch.setattr(_progress, "_PATIENCE", 600)
    assert told(io.StringIO(), [64]) == ""


@pytest.mark.cuda
@pytest.mark.usefixtures("cuda")
def test_pieces_hold_the_budget_on_a_card_at_a_second_length(lowered):
    model, card = Stack(12, width=256).cuda(), torch.device("cuda")
    loss = tightfit.compile(model, {"remat": {"tile": False}}, budget="128MiB", dynamic=True)
    for count in (4096, 8192):
        held = peak(training(model, loss, torch.randn(count, 256, device=card)), card)
        assert held <= tightfit.report(loss).predicted_peak <= 128 * 2**20
    assert max(lowered) < 30
