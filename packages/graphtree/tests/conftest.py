import pytest
import torch

from tightfit_graphtree import Tree


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.card)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)


@pytest.fixture
def tree():
    """With dead memory poisoned, so that reading it shows up as NaN."""
    return Tree(debug=True)
