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


@pytest.fixture
def fresh():
    """Dynamo with no memory of other tests, and a seeded generator."""
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
