"""Each kind of value that a graph can hold gives eager's gradients in its first step."""

import pytest
import torch
import torch.nn.functional as F
from stack import EAGER

import tightfit

pytestmark = [
    pytest.mark.usefixtures("fresh"),
    pytest.mark.filterwarnings("ignore:The data decides the size"),
]
IDS, OFFSETS = torch.tensor([0, 2, 2, 5]), torch.tensor([0, 1, 6])
JAGGED = torch.nested.nested_tensor([torch.ones(n, 4) / n for n in (3, 5)], layout=torch.jagged)

KINDS = {
    "complex literal": lambda w: torch.exp(1j * w).imag,
    "complex pinv": lambda w: torch.view_as_real(torch.linalg.pinv(torch.complex(w, w.cos()))),
    "conjugate and negative views": lambda w: (z := torch.complex(w, w * w)).conj().imag * z.real,
    "jagged input": lambda w: F.linear(JAGGED, w).tanh().values(),
    "jagged result": lambda w: torch.nested.nested_tensor_from_jagged(w, OFFSETS).sin().values(),
    "sparse gradient": lambda w: F.embedding(IDS, w, sparse=True),
    "two sparse gradients": lambda w: sum(F.embedding(IDS + i, w, sparse=True) for i in (0, 0)),
    "sparse gather": lambda w: w.gather(0, IDS[None], sparse_grad=True),
    "int from the data": lambda w: w[: (w[:, 0] > -9).sum().item() // 2],
    "float from the data": lambda w: w * w.detach().mean().item(),
    "bool from the data": lambda w: w * (w.sum() > 0).item(),
    "size from the data": lambda w: w[w > 0],
    "size arithmetic": lambda w: w.new_ones(w.shape[0] << 1 | 1, 1) * w[0] / w.shape[0] ** 0.5,
    "slice of a larger storage": lambda w: w[1:].select_scatter(w[0] * 2, 0, 1),
    "empty": lambda w: w[:0].sin().sum() + w,
    "meta": lambda w: w * torch.empty(3, device="meta").sin().numel(),
    "float8": lambda w: w * w.detach().to(torch.float8_e4m3fn).float(),
    "bits": lambda w: w * (w.detach().view(torch.int32) & 1),
    "constant": lambda w: w * torch.tensor([1.0, 2, 3, 4]),
    "list of tensors": lambda w: torch.stack(torch._foreach_sin(w.unbind())),
    "dtype, device and format": lambda w: w.to(
        "cpu", torch.float64, memory_format=torch.preserve_format
    ),
    "slices and None": lambda w: w[None, ..., 1::2],
    "subgraph": lambda w: torch.cond(w.sum() > 0, torch.sin, torch.cos, [w]),
    "assertion": lambda w: torch._assert_async(w.isfinite().all(), "finite") or w.sin(),
    "effect token": lambda w: torch.linalg.cholesky(w.T @ w + torch.eye(4)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("runtime", "dynamic"),
    [("direct", True), pytest.param("graph_tree", False, marks=pytest.mark.slow)],
)
@pytest.mark.filterwarnings("ignore::tightfit_graphtree.UncapturedWarning")
@pytest.mark.slow_after(12)
def test_a_kind_of_value(kind, runtime, dynamic):
    weight = torch.randn(6, 4, requires_grad=True)
    spec = {"compile": {"compiler": "eager"}, "runtime": {"kind": runtime}}

    def loss(w):
        return KINDS[kind](w).square().sum()

    step = tightfit.compile(loss, spec, budget="1MiB", dynamic=dynamic)
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        for _ in range(3):
            got, want = (torch.autograd.grad(f(weight), weight)[0].to_dense() for f in (step, loss))
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert tightfit.report(step).graphs


def test_a_graph_with_no_tensor_in_it_is_planned():
    weight = torch.randn(4, requires_grad=True)

    def loss(x):
        with torch.autocast("cpu", enabled=False):
            torch._dynamo.graph_break()
            return (weight * x).sum()

    tightfit.compile(loss, EAGER, budget="min")(x := torch.randn(4)).backward()
    assert torch.equal(weight.grad, x)
