"""From a joint graph to graphs that give eager's gradients."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from functorch.compile import aot_function, nop
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx

import tightfit_remat
from tightfit_partition import (
    Replanner,
    Request,
    Settings,
    analyse,
    check_largest,
    partition,
    plan_as_traced,
)
from tightfit_remat import Aim, BudgetError, SaveAll
from tightfit_step import Overhead

ROW = 4 * 32


def chain(weight, x):
    for _ in range(6):
        x = torch.tanh(x @ weight)
    return x.sum()


def head(weight, x):
    return torch.nn.functional.cross_entropy(x @ weight, torch.zeros(len(x), dtype=torch.long))


def aimed(budget, **more):
    return Request(lambda *_: Aim(budget), **more)


def through(use, settings=None, function=chain, rows=100, columns=32, dynamic=False):
    """Calls `use` with the analysis. Its result is a plan, whose gradient must be eager's."""
    torch.manual_seed(0)
    inputs, made = (torch.randn(32, columns, requires_grad=True), torch.randn(rows, 32) / 8), []

    def partition_fn(joint, _, *, num_fwd_outputs, **__):
        made.append(use(analyse(joint, settings or Settings(), num_fwd_outputs)))
        return made[0].forward, made[0].backward

    if dynamic:
        torch.compiler.reset()
        torch._dynamo.maybe_mark_dynamic(inputs[1], 0)
        backend = aot_autograd(fw_compiler=nop, partition_fn=partition_fn)
        step = torch.compile(function, backend=backend)
    else:
        step = aot_function(function, nop, partition_fn=partition_fn)
    ours, eagers = (torch.autograd.grad(f(*inputs), inputs[0]) for f in (step, function))
    torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-4)
    return made[0]


def test_a_budget_is_met_and_one_below_the_floor_is_refused():
    def use(analysis):
        fastest, floor = (partition(analysis, each).plan for each in (Request(), aimed("min")))
        assert floor.peak < fastest.peak
        with pytest.raises(BudgetError) as refusal:
            partition(analysis, aimed(floor.peak - 1))
        assert refusal.value.floor == floor.peak
        return partition(analysis, aimed(floor.peak))

    assert through(use).explain().recomputed_flops > 0


def test_the_floor_of_a_wide_head_is_a_tiled_variant():
    def use(analysis):
        return partition(analysis, aimed("min"))

    assert through(use, function=head, rows=1024, columns=2048).plan.variant > 0


@pytest.mark.parametrize("settings", [{"tile": False}, {"policy": SaveAll()}])
def test_settings_can_forbid_tiles(settings):
    def use(analysis):
        assert len(list(analysis.variants)) == 1
        return partition(analysis, aimed("min"))

    through(use, Settings(**settings), head, rows=1024, columns=2048)


def test_what_a_tile_loop_repeats_inside_itself_is_reported_as_recomputed():
    def mlp(weight, x):
        return ((x @ weight).tanh() @ weight.t()).sum()

    plain, tiled = (
        through(lambda each, r=request: partition(each, r), None, mlp, 1024, 2048).explain()
        for request in (Request(), aimed("min"))
    )
    assert tiled.recomputed_flops == tiled.flops - plain.flops > 0
    assert sum(row.flops for row in tiled.decisions if row.action == "split") > 0


def test_a_symbolic_size_is_planned_at_the_top_of_its_bucket_or_nearer_if_that_is_too_much():
    def use(analysis):
        roomy = partition(analysis, aimed(2**30))
        assert [*roomy.ranges.values()] == [range(129)]
        ceiling = roomy.plan.peak - 1
        (nearer,) = partition(analysis, aimed(2**30, ceiling=lambda: ceiling)).ranges.values()
        assert 100 <= nearer[-1] < 128
        tight = partition(analysis, aimed("min"))
        assert [*tight.ranges.values()] == [range(65, 129)]
        assert tight.key == roomy.key
        request = aimed(tight.plan.peak)
        assert check_largest(analysis, request, {100: 128})
        assert not check_largest(analysis, request, {7: 9})
        with pytest.raises(BudgetError, match="max_sizes"):
            check_largest(analysis, request, {100: 10_000})
        return tight

    through(use, Settings(tile=False), dynamic=True)


def test_an_analysis_is_kept_until_a_size_has_doubled():
    def use(first):
        analyses, (name,) = [], first.variants.traced.problem.sizes()

        def counting(joint):
            analyses.append(analyse(joint, first.settings, 1))
            return analyses[-1]

        replanner = Replanner(first.variants.traced.joint, counting)
        for size, count in (100, 1), (190, 1), (500, 2):
            request = aimed(2**30, sizes={name: size})
            planned = replanner.plan(request.sizes, lambda each, r=request: partition(each, r))
            assert (size in planned.ranges[name], len(analyses)) == (True, count)
        return planned

    through(use, Settings(tile=False), dynamic=True)


def test_a_plan_is_stored_under_its_key_and_aim(tmp_path, monkeypatch):
    monkeypatch.setattr("tightfit_partition._torch.cache_dir", lambda: tmp_path)
    searches, plan = [], tightfit_remat.plan
    monkeypatch.setattr("tightfit_remat.plan", lambda *a, **k: searches.append(k) or plan(*a, **k))

    def planned(key, budget="min"):
        return through(lambda each: partition(each, aimed(budget)), Settings(cache_key=key)).plan

    assert (planned("a"), len(searches)) == (planned("a"), 1)
    planned("b"), planned("a", 2**30), planned(None), planned(None)
    assert len(searches) == 5
    for entry in tmp_path.glob("tightfit/*"):
        entry.write_text(entry.read_text().replace("peak", "Peak"))
    planned("a")
    assert len(searches) == 6


class Arena:
    def spare(self, overhead):
        return None

    def overhead(self, variants, static_inputs, so_far):
        return Overhead(rest=ROW), [problem for _, problem in variants]


def test_a_refusal_includes_what_a_runtime_needs():
    def use(analysis):
        floor = partition(analysis, aimed("min"))
        with pytest.raises(BudgetError, match="the runtime's own") as refusal:
            partition(analysis, aimed(1))
        assert refusal.value.floor == floor.plan.peak + ROW
        return floor

    assert through(use, replace(Settings(), arena=Arena())).overhead.rest == ROW


def test_a_graph_with_no_backward_is_counted_op_by_op():
    graph = make_fx(lambda x: (x.exp().sin().cos(),), tracing_mode="fake")(torch.ones(100, 32))
    assert plan_as_traced(graph, Settings()).plan.peak == 2 * 100 * ROW


def test_the_readme_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], {})
