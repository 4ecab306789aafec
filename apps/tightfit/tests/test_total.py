"""A limit on all that a job holds, measured from building the model to the third update."""

import sys

import pytest
import torch
from stack import EAGER, Stack, rows

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")

MIB = 2**20


def job(total=None, micro_batches=1, named=False, rows=2048, width=128, reports=None, **options):
    def run():
        model = Stack(6, width=width, breaks=options.pop("breaks", ()))
        in_backward = options.pop("in_backward", False)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        if in_backward:
            tightfit.step_in_backward(optimizer)
        if total:
            tightfit.apply(model, EAGER, total=total, optimizer=optimizer if named else None)
        for _ in range(3):
            for _ in range(micro_batches):
                model(torch.randn(rows, width)).backward()
            optimizer.step()
            optimizer.zero_grad()
        if reports is not None:
            reports.append(tightfit.report(model))

    return run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"micro_batches": 2, "named": True, "foreach": True},
        {"in_backward": True},
        pytest.param({"micro_batches": 3}, marks=pytest.mark.slow),
        pytest.param({"named": True, "amsgrad": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_a_total_holds_and_is_used(options):
    total, reports = int(0.7 * peak(job(**options))), []
    held = peak(job(total, reports=reports, **options))
    assert 0.85 * total <= held <= total
    footprint = reports[0].footprint
    assert (footprint.total, footprint.optimizer, footprint.assumed_state) == (total, "AdamW", 0)
    assert footprint.state >= 2 * footprint.parameters


@pytest.mark.slow
def test_a_total_holds_across_graph_breaks():
    total = int(0.8 * peak(job(micro_batches=2)))
    assert peak(job(total, micro_batches=2, breaks=(2, 4))) <= total


def test_a_refusal_gives_a_total_that_works():
    with pytest.raises(tightfit.BudgetError, match=r"and the total is 8\.0 MiB") as refusal:
        job(8 * MIB, named=True)()
    assert "of parameters" in str(refusal.value)
    assert peak(job(refusal.value.floor, named=True)) <= refusal.value.floor


def test_an_update_that_cannot_fit_is_refused_before_the_first_step_and_its_remedy_works():
    shape = {"rows": 8, "width": 256, "named": True}
    total = int(0.95 * peak(job(foreach=True, **shape)))
    with pytest.raises(tightfit.BudgetError, match=r"(?s)AdamW's update needs.*fused=True"):
        job(total, foreach=True, **shape)()
    assert peak(job(total, fused=True, **shape)) <= total


def test_no_job_is_refused_for_the_state_that_is_only_assumed():
    def run():
        model = Stack(6, width=256)
        tightfit.apply(model, EAGER, total=int(2.2 * sum(p.nbytes for p in model.parameters())))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(torch.randn(8, 256)).backward()
            optimizer.step()
            optimizer.zero_grad()
        reports.append(tightfit.report(model).footprint)

    reports = []
    assert peak(run) <= reports[0].total
    assert (reports[0].optimizer, reports[0].state, reports[0].assumed_state) == ("SGD", 0, 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"total": "1GiB", "budget": "min"}, "A total is all that the job.*A budget is the step's"),
        ({"total": "1GiB", "spec": {"remat": {"budget": "50%"}}}, "Keep one of the two"),
        ({"total": "50%"}, "total"),
        ({"total": -1}, "total"),
    ],
)
def test_a_total_that_makes_no_sense_is_explained(given, message):
    with pytest.raises(tightfit.SpecError, match=message):
        tightfit.compile(Stack(), **given)


def test_an_optimizer_must_be_one():
    with pytest.raises(TypeError, match=r"optimizer= takes a torch\.optim\.Optimizer"):
        tightfit.compile(Stack(), total="1GiB", optimizer="adamw")


def test_a_steady_step_makes_no_more_python_calls_under_a_total_than_under_a_budget():
    def calls(**limit):
        model, made = Stack(1), []
        loss, optimizer = (
            tightfit.compile(model, EAGER, **limit),
            torch.optim.SGD(model.parameters()),
        )
        for _ in range(6):
            batch, made[:] = rows(4), ()
            sys.setprofile(lambda frame, event, _: event == "call" and made.append(frame.f_code))
            try:
                loss(batch).backward()
            finally:
                sys.setprofile(None)
            optimizer.step()
            optimizer.zero_grad()
        return len(made)

    assert calls(total="1GiB") <= calls(budget="1GiB")
