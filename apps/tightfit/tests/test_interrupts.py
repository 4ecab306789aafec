"""Planning or compiling that is cut short at any point spoils no cache, and the next call works."""

import json
import random
import sys
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tightfit
from tightfit_partition import _variants as variants
from tightfit_remat import Plan

pytestmark = pytest.mark.usefixtures("fresh")

ROWS = 100, 120, 700
"""The first two are traced, and the last is only planned again."""


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(1024, 8), nn.Linear(8, 8), nn.Tanh())
        self.head = nn.Linear(8, 1024)

    def forward(self, ids):
        return F.cross_entropy(self.head(self.body(ids)), ids)


class Job:
    def __init__(self, compiler="eager"):
        torch.compiler.reset()
        self.model = Words()
        self.loss = tightfit.compile(self.model, {"compile": {"compiler": compiler}}, budget="min")

    def step(self, rows):
        """The predicted peak of a step that had eager's gradients."""
        ids, weights = torch.arange(rows) % 1024, list(self.model.parameters())
        both = (torch.autograd.grad(call(ids), weights) for call in (self.loss, self.model))
        torch.testing.assert_close(*both)
        return tightfit.report(self.loss).predicted_peak


@contextmanager
def watching(on_call):
    """Shows each call of a function of ours, and each resumption of a generator."""

    def trace(frame, *_):
        module = frame.f_globals.get("__name__", "")
        # Python stops a generator that is cleaning up by throwing into it.
        is_cleaning = frame.f_back.f_code.co_name == "__exit__" or frame.f_code.co_name[:2] == "__"
        if module.startswith("tightfit") and not is_cleaning:
            on_call(frame.f_code)

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def failing(error, where):
    def on_call(code):
        if where(code):
            raise error

    return watching(on_call)


def while_tiling(code):
    return code.co_filename.endswith("loop.py")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Gives the peaks of the plans that were stored since it was last called."""
    monkeypatch.setattr("tightfit_partition._torch.cache_dir", lambda: tmp_path)

    def take():
        peaks = set()
        for entry in tmp_path.glob("tightfit/*.json"):
            peaks.add(Plan.from_json(json.loads(entry.read_text())["stored"]["plan"]).peak)
            entry.unlink()
        return peaks

    return take


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.slow_after(1)
def test_a_head_is_still_tiled_after_an_interrupt_in_a_later_plan(stored, error):
    job = Job()
    job.step(100), job.step(120), stored()
    with pytest.raises(error), failing(error, while_tiling):
        job.step(700)
    logits = 700 * 1024 * 4
    assert max(job.step(700), *stored()) < logits


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_error_while_a_stored_plan_is_checked_hides_no_variant(stored, monkeypatch):
    peak, tiled, errors = Job().step(700), variants.tiled, [MemoryError()]

    def failing_once(*args, **kwargs):
        if errors:
            raise errors.pop()
        yield from tiled(*args, **kwargs)

    monkeypatch.setattr(variants, "tiled", failing_once)
    assert Job().step(700) == peak
    assert not errors


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("seed", range(2))
def test_the_next_call_works_after_a_failure_in_any_function(stored, compiler, seed):
    rng, job, calls, peaks = random.Random(seed), Job(compiler), {}, {}
    for rows in ROWS:
        calls[rows] = Counter()
        with watching(lambda code, seen=calls[rows]: seen.update([code])):
            peaks[rows] = job.step(rows)
    right = stored()
    for _ in range(4):
        job = Job(compiler)
        for rows in ROWS:
            code, count = rng.choice(list(calls[rows].items()))
            turns = iter(range(rng.randrange(count), -count, -1))
            error = rng.choice([KeyboardInterrupt, MemoryError])
            is_due = lambda each: each is code and next(turns, None) == 0  # noqa: B023, E731
            with suppress(error, RuntimeError), failing(error, is_due):
                job.step(rows)
            assert job.step(rows) == peaks[rows], code
        assert stored() <= right
