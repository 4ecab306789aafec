import pytest
import torch
import torch.nn.functional as F
from aot_harness import compiled, leaf, peak, step
from torch.fx.experimental.proxy_tensor import make_fx

from tightfit_regional import _torch, compiler

CASES = {
    "activations": lambda x: F.gelu(x) + F.silu(x) * F.hardswish(x) + F.elu(x).relu().tanh(),
    "casts": lambda x: x.double().to("cpu", torch.float32, copy=True).sum(0, dtype=torch.float64),
    "infinity": lambda x: x.masked_fill(x > 1, float("-inf")).clamp(min=-3).softmax(-1) * x,
    "indexing": lambda x: x.sin()[:, torch.tensor([0, 2])].exp(),
    "tuples": lambda x: F.layer_norm(x, (4,)).sort().values.split(2, 1)[1].cos(),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.sin()[None, None]] * 3),
    "convolution": lambda x: F.max_pool2d(F.conv2d(x[None, None], x[None, None, :2, :2]), 2),
    "dropout": lambda x: F.dropout(x.sin(), 0.5).cos(),
    "sizes": lambda x: (x.sin().flatten() * x.shape[0] / (x.shape[0] + 0.5)).exp(),
    "strings": lambda x: F.gelu(x, approximate="tanh") * torch.div(x, 2, rounding_mode="floor"),
    "factories": lambda x: x.sin().new_zeros(()) + torch.ones_like(x).cumsum(0) * x,
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_eagers_results_at_changing_sizes(case):
    scripted = compiled(CASES[case], compiler("torchscript"))
    for rows in (3, 3, 3, 5, 7):  # the JIT optimises from the third call
        x = leaf(rows, 4)
        torch.testing.assert_close(step(scripted, x), step(CASES[case], x))


def test_the_ops_really_run_in_torchscript(monkeypatch):
    functions, script = [], _torch.script
    monkeypatch.setattr(_torch, "script", lambda *a: functions.append(script(*a)) or functions[-1])
    step(compiled(lambda x: x.sin().sigmoid(), compiler("torchscript")), leaf(3, 4))
    forward, backward = (str(function.graph) for function in functions)
    assert "aten::sin" in forward
    assert "aten::cos" in backward
    assert "sigmoid_backward" not in backward


def test_autocast_is_not_applied_a_second_time():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        return exact + (x @ x)

    scripted, x = compiled(function, compiler("torchscript")), leaf(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(4):
            assert torch.equal(scripted(x), function(x))


def test_a_constant_result_is_new_on_every_call():
    graph = make_fx(lambda x: (x.sin(), torch.zeros(3) + 1), tracing_mode="fake")(torch.ones(3))
    scripted = compiler("torchscript")(graph, [])
    for _ in range(4):
        assert scripted([torch.ones(3)])[1].add_(1).tolist() == [2, 2, 2]


def test_saved_tensors_are_freed_as_backward_goes():
    def function(x, *weights):
        for weight in weights:
            x = x * weight
        return x

    inputs, peaks = [leaf(64, 64) for _ in range(9)], {}
    for name in ("torchscript", "eager"):
        ours = compiled(function, compiler(name))
        peaks[name] = max(peak(lambda ours=ours: step(ours, *inputs)) for _ in range(4))
    assert peaks["torchscript"] <= peaks["eager"]
