"""Any mix of calls, kept outputs, views, drops and backwards gives what eager gives."""

import warnings

import pytest
import torch
from graphs import batch, eager_block, graphed_block, weight
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tightfit_graphtree import Tree, UncapturedWarning
from tightfit_graphtree._memory.arena import Arena

picks = st.integers(0, 1000)
holds_something = precondition(lambda self: self.held)


class BesideEager(RuleBasedStateMachine):
    def __init__(self, device, max_bytes, replays):
        super().__init__()
        torch.manual_seed(0)
        self.device, self.replays = device, replays
        self.tree = Tree(debug=True, max_siblings=2, max_bytes=max_bytes)
        self.blocks = graphed_block(self.tree), eager_block
        ours = [weight(device, 32) for _ in range(2)]
        self.weights = [(w, w.detach().clone().requires_grad_()) for w in ours]
        self.held = []

    def forward(self, path, rows):
        pair = [batch(self.device, rows, 32)] * 2
        for layer in path:
            sides = zip(self.blocks, pair, self.weights[layer], strict=True)
            pair = [block(x, w) for block, x, w in sides]
        return pair

    @initialize(steps=st.sampled_from([4, 2, 0]))
    def train(self, steps):
        for _ in range(steps):
            self.call((0, 1), 32, "backward")
            self.zero_grad(keep=False)

    @rule(
        path=st.sampled_from([(0,), (0,), (0, 1), (1, 0)]),
        rows=st.sampled_from([32, 32, 32, 48]),
        then=st.sampled_from(["keep", "drop", "backward"]),
    )
    def call(self, path, rows, then):
        pair = self.forward(path, rows)
        torch.testing.assert_close(*pair)
        if then == "keep":
            self.held.append(pair)
        elif then == "backward":
            for y in pair:
                y.square().mean().backward()

    @holds_something
    @rule(pick=picks)
    def view(self, pick):
        self.held.append([y.detach()[::2] for y in self.held.pop(pick % len(self.held))])

    @holds_something
    @rule(pick=picks)
    def drop(self, pick):
        del self.held[pick % len(self.held)]

    @holds_something
    @rule(pick=picks, retain=st.booleans())
    def backward(self, pick, retain):
        pair = self.held[pick % len(self.held)]
        for side, y in enumerate(pair):
            if y.requires_grad:
                y.square().mean().backward(retain_graph=retain)
                pair[side] = y if retain else y.detach()

    @rule(keep=st.booleans())
    def zero_grad(self, keep):
        for ours, theirs in self.weights:
            if keep and ours.grad is not None:
                self.held.append([ours.grad, theirs.grad])
            ours.grad = theirs.grad = None

    @rule()
    def mark_step(self):
        self.tree.mark_step()

    @invariant()
    def all_that_is_held_matches(self):
        for pair in [*self.held, *([w.grad for w in pair] for pair in self.weights)]:
            torch.testing.assert_close(*pair)

    def teardown(self):
        self.replays.append(self.tree.counters.replays)


def explore(device, max_bytes=None):
    replays = []
    options = settings(
        max_examples=25,
        stateful_step_count=50,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UncapturedWarning)  # some runs reach a limit
        run_state_machine_as_test(lambda: BesideEager(device, max_bytes, replays), settings=options)
    return sum(replays)


@pytest.mark.parametrize("max_bytes", [None, 64 * 1024])
def test_every_history_matches_eager(device, max_bytes):
    assert explore(device, max_bytes) > 100


def test_without_the_overlap_check_live_tensors_are_corrupted(device, monkeypatch):
    monkeypatch.setattr(Arena, "is_free", lambda *_: True)
    monkeypatch.setattr(Arena, "audit", lambda _: None)  # which would notice first
    with pytest.raises(AssertionError, match="not close"):
        explore(device)
