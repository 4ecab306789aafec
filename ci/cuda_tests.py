"""A pytest plugin that keeps only the tests that need a GPU.

Those have a CUDA parameter, or a `skipif` mark whose reason mentions CUDA or a GPU.
"""

import re

import pytest

_GPU = re.compile("cuda|gpu", re.IGNORECASE)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not _needs_gpu(item)])
    items[:] = filter(_needs_gpu, items)


def _needs_gpu(item: pytest.Item) -> bool:
    reasons = [str(mark.kwargs.get("reason", "")) for mark in item.iter_markers("skipif")]
    return any(map(_GPU.search, [item.name.partition("[")[2], *reasons]))
