from contextlib import nullcontext

import pytest
import torch

from tightfit_chain import Job, Step, Untraceable, find_stacks
from tightfit_step import Budget, Tracker


class NoCompiler:
    """Runs every block uncompiled, and notes the deferred programs that would be compiled."""

    def __init__(self, offers_checkpoint):
        self.offers_checkpoint, self.programs = offers_checkpoint, []

    def compiled(self, function, varying, *, is_whole, most):
        def run(*args):
            if is_whole:
                raise Untraceable("there is no compiler", is_break=False)
            self.programs.append(results := function(*args))
            return results

        return run

    def may_checkpoint(self, block, arguments):
        return self.offers_checkpoint

    def is_disabled(self):
        return False

    def planning(self, blocks):
        return nullcontext()

    def guard(self, value, dependents):
        pass


@pytest.fixture
def chained():
    """Returns a function that turns a call of a model into a chain's steps."""
    trackers = []
    torch.manual_seed(0)

    def make(model, call=None, budget=2**30, offers_checkpoint=False):
        trackers.append(tracker := Tracker(Budget("bytes", budget)))
        job, stacks = Job(tracker, NoCompiler(offers_checkpoint)), find_stacks({"": model})

        def chain(*args):
            step = Step(job, stacks, tuple(args[0].shape), torch.device("cpu"), 0)
            return step.run(lambda: (call or model)(*args), None)

        def run(*args):
            return tracker.run(chain, args, {})

        run.job = job
        return run

    yield make
    for tracker in trackers:
        tracker.close()
