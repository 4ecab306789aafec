import pytest
import torch
from aot_harness import compiled, leaf, peak, step
from torch.fx.experimental.proxy_tensor import make_fx

from tightfit_regional import compiler

LIES = {
    "dtype": lambda x: x.double(),
    "shape": lambda x: x[1:].clone(),
    "strides": lambda x: x.t().contiguous().t(),
    "beyond_five_rows": lambda x: x[:5].clone(),
    "unit_stride": lambda x: torch.empty_strided(x.shape, (77, 1)).copy_(x),
}


@torch.library.custom_op("tightfit_checked::lie", mutates_args=())
def lie(x: torch.Tensor, about: str) -> torch.Tensor:
    return LIES[about](x)


lie.register_fake(lambda x, about: x.new_empty(x.shape))


def lying(about, **options):
    def function(x):
        return lie(x.sin(), about).cos()

    return compiled(function, compiler("checked"), **options)


@pytest.mark.parametrize(
    ("about", "message"),
    [
        ("dtype", "has dtype torch.float64, but was traced with torch.float32"),
        ("shape", r"has shape \(2, 4\), but was traced with \(3, 4\)"),
        ("strides", r"has strides \(1, 3\), but was traced with \(4, 1\)"),
    ],
)
def test_it_stops_at_the_first_difference_with_the_node_and_its_line(about, message):
    with pytest.raises(RuntimeError, match=f"Node lie .*{message}") as caught:
        lying(about)(torch.ones(3, 4))
    assert "test_checked.py" in str(caught.value)
    assert "lie(x.sin(), about)" in str(caught.value)


@pytest.mark.parametrize("shape", [(1, 4), (0, 4)])
def test_strides_that_place_no_element_may_differ(shape):
    x = torch.ones(shape)
    assert torch.equal(lying("unit_stride")(x), x.sin().cos())


def test_symbols_are_bound_afresh_on_each_call():
    function = lying("beyond_five_rows", dynamic=True)
    assert function(torch.ones(3, 4)).shape == (3, 4)
    assert function(torch.ones(5, 2)).shape == (5, 2)
    with pytest.raises(RuntimeError, match=r"shape \(5, 4\).*\(s\d+, s\d+\) = \(7, 4\)"):
        function(torch.ones(7, 4))


def test_it_looks_inside_a_branch():
    def function(x, flag):
        return torch.cond(flag, lambda x: lie(x, "shape"), torch.sin, (x,))

    checked = compiled(function, compiler("checked"))
    assert checked(torch.ones(3, 4), torch.tensor(False)).shape == (3, 4)
    with pytest.raises(RuntimeError, match="Node lie"):
        checked(torch.ones(3, 4), torch.tensor(True))


def test_an_input_unlike_the_traced_one_is_named():
    graph = make_fx(lambda x: x.sin(), tracing_mode="fake")(torch.ones(3, 4))
    with pytest.raises(RuntimeError, match=r"Input x_1 .* has strides \(1, 3\)"):
        compiler("checked")(graph, [])([torch.ones(4, 3).t()])


def test_an_honest_step_passes_with_dynamic_and_data_dependent_sizes():
    def function(x):
        normed = torch.nn.functional.layer_norm(torch.cat([x, x]), x.shape[1:])
        return normed[normed > 0].exp()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        checked = compiled(function, compiler("checked"), dynamic=True)
        for x in (leaf(3, 4), leaf(6, 4)):
            torch.testing.assert_close(step(checked, x), step(function, x), rtol=0, atol=0)


def test_it_holds_no_more_than_aten():
    def function(x):
        for _ in range(8):
            x = x.sin()
        return x

    x = leaf(64, 64)
    peaks = {}
    for name in ("checked", "eager"):
        ours = compiled(function, compiler(name))
        step(ours, x)
        peaks[name] = peak(lambda ours=ours: step(ours, x))
    assert peaks["checked"] == peaks["eager"]
