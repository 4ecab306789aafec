import collections

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        if (mark := item.get_closest_marker("slow_after")) and not item.get_closest_marker("slow"):
            seen[item.function] += 1
            if seen[item.function] > mark.args[0]:
                item.add_marker("slow")


@pytest.fixture
def fresh():
    """Dynamo with no memory of other tests, and a seeded generator."""
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def cuda(fresh):
    """An emptied card with cuBLAS started, and the allocator as a new process has it."""
    import gc

    import torch
    from cards import start_cublas

    def reset():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        torch._C._accelerator_setAllocatorSettings("")

    reset()
    start_cublas()
    yield
    reset()


@pytest.fixture
def cold(cuda):
    """With empty compiler caches too."""
    from torch._inductor.utils import fresh_cache

    with fresh_cache():
        yield
