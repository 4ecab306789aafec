import pytest
import torch

from tightfit_measure import WORKLOADS, WorkloadError, load_workload, peak, shapes_only


def test_a_model_is_built_converted_and_trained_with_no_memory():
    def step():
        with shapes_only():
            layer = torch.nn.Linear(2**12, 2**12).to(torch.bfloat16)
            torch.nn.init.trunc_normal_(layer.weight)
            layer(torch.ones(8, 2**12, dtype=torch.bfloat16)).sum().backward()
        assert (layer.weight.grad.shape, layer.weight.grad.dtype) == ((2**12,) * 2, torch.bfloat16)

    assert peak(step) < 2**10


def test_settings_can_be_read_from_a_short_linspace_but_nothing_large_grows_from_it():
    with shapes_only():
        rates = torch.linspace(0, 1, 3)
        assert [rate.item() for rate in rates] == rates.tolist() == [0, 0.5, 1]
        assert rates.repeat(2**40).shape == (3 * 2**40,)


def test_reading_a_value_is_refused_with_its_line():
    with pytest.raises(WorkloadError, match=r"test_shapes.py:\d+: .* needs the"), shapes_only():
        torch.randn(4).sum().item()


def test_every_built_in_workload_builds():
    with shapes_only():
        assert all(load_workload(name).device.type == "cpu" for name in WORKLOADS)
