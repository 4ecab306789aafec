"""Regions through the real Inductor. Tests share kernels where they can: each costs seconds."""

import pytest
import torch
from aot_harness import aten_calls, compiled, leaf, peak, step
from functorch.compile import min_cut_rematerialization_partition
from torch.fx.traceback import annotate
from torch.utils.checkpoint import checkpoint

from tightfit_regional import compiler
from tightfit_regional._regional import builder as _region_builder

MARK = {"compile_with_inductor": {}}


@pytest.fixture
def lowered(monkeypatch):
    """The ops, the settings and the role of each piece that reaches Inductor."""
    pieces, lower = [], _region_builder.lower

    def spy(piece, configs, role):
        calls = (node for node in piece.graph.nodes if node.op == "call_function")
        pieces.append(([node.target.__name__ for node in calls], dict(configs), role))
        return lower(piece, configs, role)

    monkeypatch.setattr(_region_builder, "lower", spy)
    return pieces


def marked_sin(x):
    with annotate(MARK):
        return x.sin()


def agrees(function, *inputs, regional=None, **options):
    ours = compiled(function, regional or compiler("regional"), **options)
    torch.testing.assert_close(step(ours, *inputs), step(function, *inputs))
    return ours


@pytest.mark.parametrize("prepare", [True, False])
def test_only_marked_ops_and_their_backward_leave_aten(prepare):
    x = leaf(8, 8)
    ours = agrees(lambda x: marked_sin(x.exp()).tanh(), x, prepare=prepare)
    calls = set(aten_calls(lambda: step(ours, x)))
    assert {"exp", "tanh", "tanh_backward"} <= calls
    assert not {"sin", "cos"} & calls


def test_unmarked_ops_match_eager_bit_for_bit():
    def function(x, y):
        normed = torch.nn.functional.layer_norm(torch.nn.functional.gelu(y), (8,))
        return torch.stack([marked_sin(x), normed.softmax(-1) * y])

    inputs = leaf(8, 8), leaf(8, 8)
    ours, eager = step(compiled(function, compiler("regional")), *inputs), step(function, *inputs)
    assert torch.equal(ours[0][1], eager[0][1])
    assert torch.equal(ours[2], eager[2])


def test_recomputed_copies_are_compiled_too():
    def function(x):
        return checkpoint(lambda x: marked_sin(x).exp(), x, use_reentrant=False)

    x = leaf(8, 8)
    ours = agrees(function, x, partition=min_cut_rematerialization_partition)
    calls = aten_calls(lambda: step(ours, x))
    assert calls.count("exp") == 2
    assert "sin" not in calls


def test_identical_layers_compile_once(lowered):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    model = torch.nn.ModuleDict({"layers": torch.nn.Sequential(*(Layer() for _ in range(5)))})
    regional = compiler("regional", regions=[{"modules": ["layers.*"]}])
    agrees(lambda x: model["layers"](x), leaf(8, 8), regional=regional)
    assert [ops for ops, _, _ in lowered] == [["sin.default"], ["cos.default", "mul.Tensor"]]


def test_settings_apply_to_their_own_region_only(lowered):
    seen = []

    def watch(graph):
        seen.append(torch._inductor.config.epilogue_fusion)

    def function(x):
        settings = {"inductor_region": "a", "inductor_configs": {"epilogue_fusion": False}}
        with annotate({"compile_with_inductor": settings}):
            x = x.sin()
        return marked_sin(x)

    regional = compiler("regional", inductor_configs={"post_grad_custom_post_pass": watch})
    compiled(function, regional)(leaf(8, 8))
    assert seen == [False, True]


def test_one_compilation_serves_every_size(lowered):
    def function(x):
        return marked_sin(torch.cat([x, x]).flatten())  # its size is 2*s0*s1, which binds neither

    ours = agrees(function, leaf(3, 4), dynamic=True)
    torch.testing.assert_close(step(ours, leaf(7, 5)), step(function, leaf(7, 5)))
    assert len(lowered) == 2


def test_sizes_that_depend_on_data():
    def function(x):
        with annotate(MARK):
            return x.index_select(0, kept(x)).sin()

    def kept(x):
        with annotate({"other": 1}):
            return x.detach().nonzero()[:, 0]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = agrees(function, leaf(9))
        for values in ([0.0, 1, 2] * 3, [0.0] * 8 + [1], [0.0] * 9):
            x = torch.tensor(values, requires_grad=True)
            torch.testing.assert_close(step(ours, x), step(function, x))
        assert "sin" not in aten_calls(lambda: step(ours, leaf(9)))


@pytest.mark.parametrize("whole", [False, True])
def test_regions_in_and_around_a_branch(whole):
    def inside(x, flag):
        return torch.cond(flag, marked_sin, torch.clone, (x,))

    def around(x, flag):
        with annotate(MARK):
            return torch.cond(flag, torch.sin, torch.clone, (x,))

    function, x = around if whole else inside, leaf(8, 8)
    ours = agrees(function, x, torch.tensor(True))
    torch.testing.assert_close(step(ours, x, torch.tensor(False))[0], x)
    assert "sin" not in aten_calls(lambda: step(ours, x, torch.tensor(True)))


def test_regions_in_a_shared_subgraph():
    block = torch.compiler.nested_compile_region(marked_sin)
    x = leaf(8, 8)
    ours = compiled(lambda x: block(block(x)), compiler("regional"))
    torch.testing.assert_close(step(ours, x), step(lambda x: x.sin().sin(), x))
    assert not {"sin", "cos"} & set(aten_calls(lambda: step(ours, x)))


def test_effects_happen_once_and_in_order(capfd):
    def function(x):
        with annotate(MARK):
            torch.ops.aten._print("first")
            x = x.sin()
            torch.ops.aten._print("second")
            return x.sin()

    x = leaf(8, 8)
    ours = step(compiled(function, compiler("regional")), x)
    assert capfd.readouterr().out.split() == ["first", "second"]
    torch.testing.assert_close(ours, step(function, x))


def test_random_ops_in_a_region_draw_eagers_numbers():
    def function(x):
        with annotate(MARK):
            noise = torch.rand_like(x)
            x = x.sin()
        return x + noise

    agrees(function, leaf(8, 8))


def test_results_keep_their_strides_and_views_stay_views():
    def function(x):
        with annotate(MARK):
            y = x.t().sin()
            return y, y[2:], x[1]

    x = leaf(8, 8).detach()
    y, rows, row = compiled(function, compiler("regional"))(x)
    torch.testing.assert_close((y, rows, row), function(x), check_stride=True)
    assert rows.data_ptr() == y[2:].data_ptr()
    assert row.data_ptr() == x[1].data_ptr()


def test_keep_peak_divides_a_region_whose_fusion_would_hold_more():
    def function(x, weight):
        with annotate(MARK):
            total = x @ weight
            for _ in range(4):  # fused, the sum would wait for all the products
                total = total + x @ weight
        return total

    def measured(name, **options):
        ours = compiled(function, compiler(name, **options))
        torch.testing.assert_close(ours(*inputs), function(*inputs))
        return peak(lambda: ours(*inputs)), aten_calls(lambda: ours(*inputs))

    inputs = leaf(256, 16).detach(), leaf(16, 256).detach()
    settings = {"inductor_configs": {"pattern_matcher": False}}
    aten, _ = measured("eager")
    assert measured("regional", **settings)[0] > aten
    held, calls = measured("regional", keep_peak=True, **settings)
    assert held <= aten
    assert "add" not in calls


def test_keep_peak_holds_a_step_of_attention_and_convolution_to_atens_measured_peak(caplog):
    def function(x, weight, kernel):
        with annotate(MARK):
            for _ in range(2):
                h = torch.nn.functional.layer_norm(x, (32,)) @ weight
                h = torch.nn.functional.scaled_dot_product_attention(h, h.sin(), h.cos())
                x = x + torch.nn.functional.conv2d(h, kernel, padding=1).tanh()
            return x.square().mean()

    inputs = leaf(2, 4, 64, 32), leaf(32, 32), leaf(4, 4, 3, 3)
    ours = compiled(function, compiler("regional", keep_peak=True))
    aten = compiled(function, compiler("eager"))
    torch.testing.assert_close(step(ours, *inputs), step(aten, *inputs), rtol=1e-3, atol=1e-3)
    assert peak(lambda: step(ours, *inputs)) <= peak(lambda: step(aten, *inputs))
    assert not {"sin", "tanh", "tanh_backward"} & set(aten_calls(lambda: step(ours, *inputs)))
    assert "cannot be checked" not in caplog.text


def test_keep_peak_checks_symbolic_sizes_and_looks_into_branches(caplog):
    def function(x, flag):
        with annotate(MARK):
            return torch.cond(flag, torch.sin, torch.clone, (x,))

    regional, inputs = compiler("regional", keep_peak=True), (leaf(3, 4), torch.tensor(True))
    ours = compiled(function, regional, dynamic=True)
    torch.testing.assert_close(ours(inputs[0].detach(), inputs[1]), inputs[0].sin())
    assert "sin" not in aten_calls(lambda: ours(inputs[0].detach(), inputs[1]))
    assert "keeps its ATen kernel" not in caplog.text


def test_a_region_frees_each_saved_tensor_after_its_last_use():
    def function(x, *weights):
        with annotate(MARK):
            for weight in weights:
                x = x @ weight
        return x

    inputs = [leaf(256, 256) for _ in range(9)]
    ours, aten = (compiled(function, compiler(name)) for name in ("regional", "eager"))
    torch.testing.assert_close(step(ours, *inputs), step(aten, *inputs))
    assert peak(lambda: step(ours, *inputs)) <= peak(lambda: step(aten, *inputs))
