"""Attention on the CPU's shapes, as a card would run it."""

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher

from tightfit_measure import shapes_only

HALF = torch.bfloat16
CASES = {
    "plain": {},
    "float32": {"dtype": torch.float32},
    "masked": {"mask": torch.bool},
    "learned mask": {"mask": HALF},
    "dropout": {"dropout": 0.1},
    "dropout in sixteenths": {"dropout": 0.125},
    "masked dropout": {"dropout": 0.1, "mask": torch.bool},
    "odd width": {"width": 20},
    "very wide": {"width": 512},
    "shared keys": {"shared": 2},
    "shared keys in float32": {"shared": 2, "dtype": torch.float32},
}


def kept(device, dtype=HALF, width=64, mask=None, dropout=0.0, shared=4):
    """The fused kernels that ran, and the shapes of the large tensors that they keep."""
    query, key, value = (
        torch.zeros(2, heads, 128, width, dtype=dtype, device=device, requires_grad=True)
        for heads in (4, shared, shared)
    )
    if mask:
        mask = torch.ones(2, 1, 128, 128, dtype=mask, device=device, requires_grad=mask == HALF)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        out = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, enable_gqa=shared < 4
        )
    nodes = [out.grad_fn]
    for node in nodes:
        nodes += (each for each, _ in node.next_functions if each)
    kernels = {node.name() for node in nodes if "Attention" in node.name()}
    return kernels, sorted(shape for shape in shapes if shape.numel() > 2 * 4 * 128)


@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_kernel_is_the_one_that_torch_chooses_on_the_card(case):
    (kernel,), _ = kept("cuda")
    with shapes_only("cudnn" if "Cudnn" in kernel else "flash"):
        found = kept("cpu", **case)
    assert found == kept("cuda", **case)


def test_an_older_card_has_fewer_kernels_and_the_cpu_gets_its_own_back():
    def traced():
        with enable_python_dispatcher():  # as while a graph is traced
            return kept("cpu", torch.float16)[0]

    own = traced()
    with shapes_only("efficient"):
        assert traced() == {"ScaledDotProductEfficientAttentionBackward0"}
    assert traced() == own == {"ScaledDotProductFlashAttentionForCpuBackward0"}
