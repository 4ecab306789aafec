"""Inductor keeps to a graph's order, and its timeline is what the profiler then measures."""

import itertools

import pytest
import torch
from torch._inductor import config
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.profiler import profile

from tightfit_regional import SettingsError, compiler

ROWS, WIDTH = 512, 32
BLOCK = ROWS * WIDTH * 4


def forward(primals_1, primals_2):
    h = primals_1
    for _ in range(4):  # Left alone, Inductor keeps all four products to sum them at the end.
        h = h + (h @ primals_2).relu()
    return h.sum(), primals_1, primals_2


def backward(primals_1, primals_2, tangents_1):
    h = tangents_1.expand(ROWS, WIDTH) + primals_1
    for _ in range(3):  # The same value three times, which must not be merged or hoisted.
        h = (h * (primals_1 @ primals_2).relu()) @ primals_2
    return (h,)


def graphs():
    inputs = [torch.randn(ROWS, WIDTH), torch.randn(WIDTH, WIDTH) / WIDTH, torch.ones(())]
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(tensor, static_shapes=True) for tensor in inputs]
    with mode:
        return make_fx(forward)(*fakes[:2]), make_fx(backward)(*fakes), fakes, inputs


def test_the_timeline_is_the_measured_peak_and_repeats_survive():
    inductor = compiler("inductor")
    first, second, fakes, inputs = graphs()
    timeline = inductor.timeline(
        first, second, num_fwd_outputs=1, sizes={}, workspace=lambda *call: 0
    )
    first, second = inductor.compile(first, fakes[:2], "forward"), inductor(second, fakes)
    with profile(profile_memory=True) as run:
        loss, *saved = first(inputs[:2])
        tangent = torch.ones(())
        (gradient,) = second([*saved, tangent])
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
    assert max(held for _, held in timeline) == peak <= 2 * BLOCK + 8
    assert sum(event.name() == "aten::mm" for event in events) == 4 + 6
    torch.testing.assert_close((loss, gradient), (forward(*inputs[:2])[0], backward(*inputs)[0]))


def test_a_library_calls_workspace_counts_while_it_runs():
    peaks = [
        max(
            held
            for _, held in compiler("inductor").timeline(
                *graphs()[:2], num_fwd_outputs=1, sizes={}, workspace=workspace
            )
        )
        for workspace in (lambda *call: 10 * BLOCK, lambda *call: 11 * BLOCK)
    ]
    assert peaks[1] - peaks[0] == BLOCK


def test_pointwise_ops_and_reductions_fuse_but_products_do_not():
    fusion = compiler("inductor").fusion(graphs()[0])
    assert (fusion["relu"], fusion["sum_1"], fusion.get("mm")) == ("inline", "loop", None)


def test_a_missing_cpp_compiler_names_the_way_out():
    with (
        config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(SettingsError, match=r"C\+\+ compiler.*compiler: eager"),
    ):
        compiler("inductor").prepare(graphs()[0])


def test_an_unknown_setting_gets_its_nearest_match():
    with pytest.raises(SettingsError, match="Did you mean 'max_autotune'"):
        compiler("inductor", inductor_configs={"max_autotun": True})


def test_ops_that_rewrites_add_compile_where_torch_is_strict(monkeypatch):
    def added(x, y):
        total = torch.ops.aten.addmm_.default(x @ y, x, y)
        return (torch.ops.aten._to_copy.default(total, dtype=torch.float64),)

    monkeypatch.setenv("CI", "true")
    *_, fakes, inputs = graphs()
    with fakes[0].fake_mode:
        graph = make_fx(added)(*fakes[:2])
    run = compiler("inductor").compile(graph, fakes[:2], "backward")
    torch.testing.assert_close(run(inputs[:2])[0], added(*inputs[:2])[0])


def test_a_product_does_not_wait_for_the_sum_that_reads_it():
    def tied(primals_1, primals_2):
        early = primals_1.cos().T @ primals_1
        late = (primals_1 @ primals_2).T @ primals_1
        return (early + late.relu(),)

    *_, fakes, _ = graphs()
    with fakes[0].fake_mode:
        step = make_fx(tied)(*fakes[:2]), make_fx(lambda: ())()
    timeline = compiler("inductor").timeline(
        *step, num_fwd_outputs=1, sizes={}, workspace=lambda *call: 0
    )
    assert BLOCK < max(held for _, held in timeline) < 1.5 * BLOCK


@pytest.mark.cuda
def test_a_repeated_cast_is_not_held_from_its_first_run():
    def twice(narrow, weight):
        cast = torch.ops.prims.convert_element_type.default
        first = (cast(narrow, torch.float32) @ weight) @ weight.T
        return ((first @ weight).T @ cast(narrow, torch.float32),)

    inputs = [torch.zeros(4096, 256).bfloat16().cuda(), torch.zeros(256, 2).cuda()]
    mode = FakeTensorMode(shape_env=ShapeEnv())
    fakes = [mode.from_tensor(tensor, static_shapes=True) for tensor in inputs]
    with mode:
        graph, nothing = make_fx(twice)(*fakes), make_fx(lambda: ())()
    timeline = compiler("inductor").timeline(
        graph, nothing, num_fwd_outputs=1, sizes={}, workspace=lambda *call: 0
    )
    assert max(size for _, size in timeline) < 1.5 * 4096 * 256 * 4
