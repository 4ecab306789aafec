"""Blocks that run as they are, or under a plain checkpoint."""

import copy
import random

import pytest
import torch
from torch import nn

from tightfit_chain import Unfit
from tightfit_chain._plan.anchors import Anchors

X = 256 * 32 * 4


def tower(*more):
    blocks = (
        nn.Sequential(nn.Linear(32, 128), *copy.deepcopy(more), nn.GELU(), nn.Linear(128, 32))
        for _ in range(6)
    )
    return nn.Sequential(*blocks)


def plans(step):
    return [option.plan for option in step.job.latest.decision.plan.options[:-1]]


def test_once_measured_the_last_blocks_run_as_they_are(chained):
    model = tower()
    step = chained(model, lambda x: model(x).sum(), 40 * X, offers_checkpoint=True)
    step(torch.randn(256, 32)).backward()
    assert plans(step) == ["checkpoint"] * 6
    model.zero_grad()
    step(torch.randn(256, 32)).backward()
    assert plans(step)[0] == "checkpoint"
    assert plans(step)[-2:] == ["as it is"] * 2


def test_without_an_offer_nothing_is_checkpointed(chained):
    model = tower()
    with pytest.raises(Unfit, match="there is no compiler"):
        chained(model, lambda x: model(x).sum(), 40 * X)(torch.randn(256, 32))


def test_a_checkpoint_updates_statistics_once_and_repeats_its_dropout(chained):
    model, x = tower(nn.BatchNorm1d(128), nn.Dropout()), torch.randn(256, 32)
    plain = copy.deepcopy(model)
    for call in chained(model, offers_checkpoint=True), plain:
        torch.manual_seed(1)
        call(x).square().mean().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, plain)))


def test_a_checkpoint_runs_again_with_the_settings_of_its_forward(chained):
    model, x = tower(nn.Dropout()), torch.randn(256, 32)
    plain = copy.deepcopy(model)
    for each, call in (model, chained(model, offers_checkpoint=True)), (plain, plain):
        torch.manual_seed(1)
        loss = call(x).square().mean()
        each.eval()
        loss.backward()
    assert not any(each.training for each in model.modules())
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, plain)))


def test_a_block_with_random_numbers_of_its_own_is_an_error(chained):
    class Noisy(nn.Module):
        def forward(self, x):
            return x * (1 + random.random())

    random.seed(0)
    loss = chained(tower(Noisy()), offers_checkpoint=True)(torch.randn(256, 32)).sum()
    with pytest.raises(RuntimeError, match="gave another result"):
        loss.backward()


def test_measurements_bound_other_sizes():
    anchors = Anchors(power=2)
    anchors.add(100, 1000)
    assert (anchors.least(50), anchors.most(50), anchors.most(200)) == (0, 1000, 4000)
    anchors.add(200, 2000)
    assert (anchors.least(150), anchors.most(150)) == (1000, 2000)
    assert 4000 < anchors.most(400) < 5000
