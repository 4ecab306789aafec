"""A split loss head gives eager's loss and gradients in a fraction of the memory."""

import re

import heads
import pytest
import torch

import tightfit
from tightfit_measure import peak, read

pytestmark = pytest.mark.usefixtures("fresh")

LOGITS = 4 * 32 * heads.WORDS * 4
"""Bytes. An unsplit head holds at least two such tensors."""
ROOMY = LOGITS * 3 // 4
slow = pytest.mark.slow


def results(model, call, batch, scales=(3.5, -0.25)):
    """The loss, and the gradients accumulated over backwards with differing incoming gradients."""
    model.zero_grad()
    for scale in scales:
        loss = call(*batch)
        loss.backward(torch.full_like(loss, scale))
    return [loss.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def training(model, call, batch):
    def step():
        loss = call(*batch)
        loss.backward(torch.ones_like(loss))
        model.zero_grad()

    model.zero_grad()
    return step


def assert_like_eager(name, model, step, batch):
    tolerance = 2e-2 if name in ("bfloat16", "autocast") else 1e-5
    expected = results(model, model, batch)
    for got, want in zip(results(model, step, batch), expected, strict=True):
        assert (got - want).norm() <= tolerance * want.norm()


def compiled(model, budget, compiler="eager", **options):
    return tightfit.compile(model, {"compile": {"compiler": compiler}}, budget=budget, **options)


def settings():
    roomy = [(name, 31, ROOMY, "eager") for name in heads.HEADS]
    quick = set(roomy[::2])
    quick |= {(name, 32, "min", "eager") for name in ("tied", "frozen", "shifted_logits")}
    quick |= {("tied", 32, ROOMY, "inductor")}
    every = {*roomy, *((name, 32, "min", "eager") for name in heads.HEADS)}
    every |= {(name, 31, ROOMY, "inductor") for name in heads.HEADS}
    every |= {("tied", 32, "min", "inductor")}
    for setting in sorted(quick | every, key=str):
        yield pytest.param(*setting, marks=() if setting in quick else slow)


@pytest.mark.parametrize(("name", "length", "budget", "compiler"), list(settings()))
def test_each_spelling_fits_in_less_than_its_logits(name, length, budget, compiler):
    model, batch = heads.build(name), heads.batch(4, length)
    step = compiled(model, budget, compiler)
    assert_like_eager(name, model, step, batch)
    measured, report = peak(training(model, step, batch)), tightfit.report(step)
    assert measured <= report.predicted_peak <= (LOGITS // 4 if budget == "min" else ROOMY)
    assert report.predicted_peak <= 1.05 * measured


@pytest.mark.parametrize(
    "spec",
    [
        {"compile": {"compiler": "checked"}},
        {"compile": {"compiler": "torchscript"}},
        {"compile": {"compiler": "eager"}, "runtime": {"kind": "graph_tree"}},
        pytest.param({"runtime": {"kind": "graph_tree"}}, marks=slow),
        pytest.param(
            {"compile": {"compiler": "regional", "regions": [{"modules": ["project"]}]}}, marks=slow
        ),
    ],
    ids=str,
)
@pytest.mark.slow_after(1)
def test_other_compilers_and_runtimes(spec):
    model, batch = heads.build("shifted_logits"), heads.batch()
    step = tightfit.compile(model, spec, budget=LOGITS)
    one = training(model, step, batch)
    one()
    assert peak(lambda: [one() for _ in range(3)]) <= LOGITS
    assert_like_eager("shifted_logits", model, step, batch)
    assert bool(tightfit.report(step).replays) == ("runtime" in spec)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@slow
def test_symbolic_lengths(compiler):
    model = heads.build("shifted_logits")
    step = compiled(model, ROOMY, compiler, dynamic=True)
    for length in (31, 29, 26, 3):
        batch = heads.batch(4, length)
        assert_like_eager("shifted_logits", model, step, batch)
        assert peak(training(model, step, batch)) <= ROOMY


def test_a_second_backward_through_a_retained_graph():
    model, batch = heads.build("tied"), heads.batch()
    found = []
    for call in (model, compiled(model, ROOMY)):
        loss = call(*batch)
        torch.autograd.grad(loss * 7, model.embed.weight, retain_graph=True)
        found.append(torch.autograd.grad(loss, model.embed.weight))
    torch.testing.assert_close(*found)


def test_nothing_is_projected_twice_while_there_is_room():
    model, batch = heads.build("tied"), heads.batch()
    step = training(model, compiled(model, ROOMY), batch)
    step()
    assert read(step).flops <= 1.01 * read(training(model, model, batch)).flops


@pytest.mark.parametrize("budget", [None, 4 * LOGITS])
def test_no_split_without_need(budget):
    model, batch = heads.build("plain"), heads.batch()
    step = training(model, compiled(model, budget), batch)
    step()
    assert peak(step) >= 2 * LOGITS


def test_the_spec_can_forbid_it():
    spec = {"remat": {"split_loss": False}, "compile": {"compiler": "eager"}}
    with pytest.raises(tightfit.BudgetError) as refusal:
        tightfit.compile(heads.build("plain"), spec, budget=ROOMY)(*heads.batch())
    assert refusal.value.floor >= 2 * LOGITS


@pytest.mark.parametrize(
    "mixing",
    [
        lambda logits: logits - logits.mean((0, 1)),
        lambda logits: logits.cumsum(1),
        lambda logits: logits.softmax(1) + logits,
        lambda logits: logits + logits.flip(0),
        lambda logits: logits.transpose(0, 1).reshape(logits.shape),
        lambda logits: logits[:, 1:2] + logits,
        lambda logits: logits.view(4, -1, 32).softmax(-1).view(logits.shape),
    ],
)
@pytest.mark.slow_after(3)
def test_ops_that_mix_rows_keep_their_meaning(mixing):
    model = heads.Model(lambda model, h, labels: heads.flat(mixing(model.project(h)), labels))
    assert_like_eager("", model, compiled(model, "min"), heads.batch())


def test_the_report_and_a_refusal_say_why_a_head_stayed_whole():
    model = heads.Model(lambda model, h, labels: heads.flat(model.project(h).cumsum(1), labels))
    reason = r"stays whole: aten.cumsum \(test_loss_head.py:\d+\) needs all the rows"
    with pytest.raises(tightfit.BudgetError, match=reason):
        compiled(model, ROOMY)(*heads.batch())
    step = compiled(model, "min")
    step(*heads.batch())
    assert re.search(reason, " ".join(str(tightfit.report(step)).split()))


@pytest.mark.parametrize("scale", [float("inf"), float("nan")])
@pytest.mark.parametrize("name", ["frozen", "plain", "weighted_tokens"])
@pytest.mark.slow_after(3)
def test_an_incoming_gradient_that_is_not_finite_is_masked_where_eager_masks_it(name, scale):
    model, (ids, labels) = heads.build(name), heads.batch()
    step = compiled(model, ROOMY)
    for batch in (ids, labels), (ids, torch.full_like(labels, -100)):
        found = (results(model, call, batch, scales=[scale])[1:] for call in (step, model))
        for got, want in zip(*found, strict=True):
            assert torch.equal(got.isfinite(), want.isfinite())
            assert not got[got.isfinite()].any()


@pytest.mark.parametrize("name", ["shifted_logits", "bfloat16", "channels_first", "by_hand"])
@pytest.mark.slow_after(1)
def test_a_weight_of_zero_under_an_infinite_gradient_spares_the_ignored_rows(name):
    model, batch = heads.build(name), heads.batch()
    model.loss = lambda *given, loss=model.loss: loss(*given) * torch.zeros(())
    step = compiled(model, ROOMY)
    found = (results(model, call, batch, scales=[float("inf")])[1:] for call in (step, model))
    for got, want in zip(*found, strict=True):
        assert torch.equal(got.isfinite(), want.isfinite())


@pytest.mark.parametrize(
    ("name", "compiler"),
    [("channels_first", "eager"), ("capped_and_smoothed", "eager"), ("shifted_logits", "inductor")],
)
@slow
def test_at_the_floor_a_16_bit_weights_gradient_is_held_once(name, compiler, monkeypatch):
    monkeypatch.setattr(heads, "WORDS", 2**15)
    monkeypatch.setattr(heads, "WIDTH", 128)
    model = heads.build(name).bfloat16()
    model.project.weight = torch.nn.Parameter(model.project.weight.detach().clone())
    model.embed.requires_grad_(False)
    step = compiled(model, "min", compiler)
    for length in (32, 27):
        assert_like_eager("bfloat16", model, step, batch := heads.batch(4, length))
        assert peak(training(model, step, batch)) < 1.3 * model.project.weight.nbytes
