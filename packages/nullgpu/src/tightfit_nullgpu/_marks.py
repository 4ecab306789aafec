"""A pytest plugin that skips each test whose device is absent."""

import os

import pytest

from tightfit_nullgpu._command import RUNNING, VALUES, has_values


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cuda(count=1): needs CUDA devices; null ones will do")
    config.addinivalue_line("markers", "card(count=1): needs values, real or emulated")
    config.addinivalue_line("markers", "physical(why): with `card`, emulated values will not do")


def pytest_runtest_setup(item: pytest.Item) -> None:
    marks = [*item.iter_markers("cuda"), *item.iter_markers("card")]
    if not marks:
        return
    import torch

    count = max(mark.kwargs.get("count", 1) for mark in marks)
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} CUDA device{'s' * (count > 1)}")
    if RUNNING in os.environ and item.get_closest_marker("card"):
        if physical := item.get_closest_marker("physical"):
            pytest.skip(f"needs a physical card, for {physical.args[0]}")
        if not has_values():
            pytest.skip(f"needs values: set {VALUES}=1")
