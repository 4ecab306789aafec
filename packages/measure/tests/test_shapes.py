import pytest
import torch

from tightfit_measure import (
    WORKLOADS,
    WorkloadError,
    load_workload,
    once_for_each_shape,
    peak,
    shapes_only,
)


def test_a_repeated_call_gives_new_tensors_with_the_same_layouts_and_sharing():
    runs = []

    def run(args):
        (x,) = args
        runs.append(made := x.repeat(2, 1))
        return [x.t(), made[1:], made, made.view(torch.int32), x + 1, len(x), None]

    def described(x):
        *tensors, rows, nothing = call([x])
        storages = [each.untyped_storage() for each in (x, *tensors)]
        forms = [(y.dtype, y.shape, y.stride(), y.storage_offset()) for y in tensors]
        return forms, [(storages.index(s), s.nbytes()) for s in storages], rows, nothing

    with shapes_only():
        call, x = once_for_each_shape(run), torch.ones(4, 8)
        assert described(x) == described(torch.ones(4, 8))
        assert call([x])[4].untyped_storage() is not call([x])[4].untyped_storage()
        assert len(runs) == 1
        assert described(torch.ones(5, 8)) != described(x)
    for _ in range(2):
        assert call([torch.ones(4, 8)])[4].sum() == 64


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
