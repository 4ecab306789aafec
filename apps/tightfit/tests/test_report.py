"""`tightfit.report` on real steps. The report package's own tests cover its forms."""

import pytest
import torch
from stack import EAGER, Stack, compiled, rows, unchained

import tightfit
import tightfit_remat

pytestmark = pytest.mark.usefixtures("fresh")


def report_of(step, batch):
    step(batch)
    return tightfit.report(step)


def test_a_cached_plan_gives_the_same_report_and_its_rows_sum(tmp_path, monkeypatch):
    monkeypatch.setattr("tightfit_partition._torch.cache_dir", lambda: tmp_path)
    model, batch = Stack(4), rows()
    first = report_of(unchained(model, "70%"), batch)
    torch.compiler.reset()
    monkeypatch.setattr(tightfit_remat, "plan", lambda *a, **k: pytest.fail("planned again"))
    assert report_of(unchained(model, "70%"), batch) == first

    (graph,) = first.graphs
    kept = [row for row in graph.decisions if row.action == "kept"]
    assert sum(row.bytes for row in graph.live) == first.predicted_peak
    assert sum(row.bytes for row in kept) == graph.saved_bytes
    assert sum(row.flops for row in graph.decisions) == graph.recomputed_flops > 0
    assert all("stages.0" in row.module and "stack.py:" in row.source for row in kept)


def test_parameters_are_counted_once_over_all_graphs():
    model = Stack(3, breaks=(1, 2))
    model.stages[2] = model.stages[0]
    model.stages[1].requires_grad_(False)
    report = report_of(compiled(model, None), rows())
    assert report.parameter_bytes == sum(each.nbytes for each in model.parameters())
    assert report.trained_bytes == report.parameter_bytes // 2


@pytest.mark.parametrize(("outputs", "is_noted"), [(None, True), (["loss"], False)])
def test_returned_logits_get_a_note_that_its_remedy_removes(outputs, is_noted):
    head = torch.nn.Linear(16, 512)

    def model(x):
        logits = head(x)
        return {"loss": logits.logsumexp(-1).mean(), "logits": logits}

    report = report_of(tightfit.compile(model, EAGER, outputs=outputs), rows(256))
    assert ('outputs=["loss"]' in str(report)) == is_noted
