import copy

import pytest
import torch
from torch import nn

from tightfit_measure import Workload, check_gradients


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sin().mean()


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def workload_of(*middle):
    torch.manual_seed(0)
    return Workload("net", Net(nn.Linear(8, 8), *middle, nn.Linear(8, 8)), (torch.randn(16, 8),))


def test_a_compiled_step_matches_even_where_a_gradient_is_pure_rounding_error():
    workload = workload_of(nn.BatchNorm1d(8))  # the bias before it has no effect
    check = check_gradients(workload, torch.compile(workload.loss_function(), backend="aot_eager"))
    assert check.matches
    assert not check.dropout_off


@pytest.mark.parametrize(("error", "difference"), [(0.01, 0.01), (float("nan"), float("inf"))])
def test_one_wrong_gradient_is_found_and_the_model_is_left_as_it_was(error, difference):
    workload = workload_of(nn.BatchNorm1d(8), nn.Dropout(0.5))
    before = copy.deepcopy(workload.model.state_dict())

    def wrong(x):
        weight = workload.model[0].weight.clone()
        weight.register_hook(lambda gradient: gradient * (1 + error))
        return torch.func.functional_call(workload.model, {"0.weight": weight}, (x,))

    check = check_gradients(workload, wrong)
    assert not check.matches
    assert (check.parameter, check.difference) == ("0.weight", pytest.approx(difference, rel=0.01))
    torch.testing.assert_close(workload.model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in workload.model.modules())
    assert all(parameter.grad is None for parameter in workload.model.parameters())


def test_a_missing_gradient_is_a_difference():
    workload = workload_of()
    first, last = workload.model
    check = check_gradients(workload, lambda x: last(first(x).detach()).sin().mean())
    assert check.difference == 1
    assert not check.matches


def test_dropout_is_turned_off_while_batch_norm_keeps_training():
    workload = workload_of(nn.BatchNorm1d(8), nn.Dropout(0.5))
    modes = []

    def loss(x):
        modes.extend(module.training for module in workload.model[1:3])
        return workload.model(x)

    check = check_gradients(workload, loss)
    assert (check.difference, check.dropout_off, modes) == (0, True, [True, False])


def test_a_step_that_stays_random_is_not_compared():
    workload = workload_of(Noise())
    assert check_gradients(workload, workload.loss_function()) is None


def test_the_tolerance_widens_for_a_model_that_amplifies_rounding():
    workload = workload_of()
    with torch.no_grad():
        workload.model[1].weight *= 1e4
    check = check_gradients(workload, lambda x: workload.model(x * (1 + 2**-23)))
    assert 1e-4 < check.difference <= check.tolerance < 0.1
