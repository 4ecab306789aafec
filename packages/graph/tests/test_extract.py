import pytest
import torch
import torch.nn.functional as F
from splitting import op, split
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from tightfit_graph import Probe, Problem


def traced(function, *args, **options):
    compiled, seen = split(function, **options)
    compiled(*args)
    return seen


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def names(problem, storages):
    return [problem.storages[index].name for index in storages]


def test_a_view_is_no_op_and_its_reader_reads_the_base():
    problem = traced(lambda x: x.exp().t()[1:].split(1)[0].sin(), leaf(4, 6)).problem
    assert [op.target for op in problem.ops[: problem.boundary]] == ["aten.exp", "aten.sin"]
    assert op(problem, "aten.sin").reads == op(problem, "aten.exp").makes
    assert problem.storages[op(problem, "aten.exp").makes[0]].bytes == 4 * 6 * 4


def test_each_element_of_a_tuple_is_a_storage_even_if_unused():
    problem = traced(lambda x: x.max(1).values, leaf(4, 6)).problem
    assert [problem.storages[s].bytes for s in op(problem, "aten.max").makes] == [4 * 4, 4 * 8]


def test_equal_calls_are_merged_but_not_draws_or_outputs():
    def function(x):
        return x.exp() * x.exp() * torch.rand_like(x) * torch.rand_like(x), x.cos(), x.cos()

    problem = traced(function, leaf(3)).problem
    targets = [op.target for op in problem.ops[: problem.boundary]]
    assert [targets.count(f"aten.{name}") for name in ("exp", "rand_like", "cos")] == [1, 2, 2]
    assert op(problem, "aten.rand_like").random


def test_only_what_eager_would_save_may_be_reread():
    def function(x, scale):
        return x * scale.cos(), x.exp()

    problem = traced(function, leaf(3), torch.ones(3)).problem
    assert [s.name for s in problem.storages if s.volatile] == ["primals_1", "primals_2", "mul"]
    problem = traced(lambda x: x.sin(), leaf(3)).problem
    assert [s.name for s in problem.storages if s.volatile] == ["sin"]


def test_a_write_runs_once_and_ends_its_target():
    def function(x, count):
        count.add_(1)
        return x * count

    problem = traced(function, leaf(3), torch.ones(3)).problem
    write = op(problem, "aten.copy_")
    assert (write.side, write.once) == ("forward", "it has an effect")
    assert names(problem, write.overwrites) == ["primals_2"]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(5, 7), (3, 7), (3,)]),
        (torch.bmm, [(2, 5, 7), (2, 7, 3)]),
        (lambda x, w: F.conv2d(x, w, stride=2), [(2, 4, 9, 9), (6, 4, 3, 3)]),
        (lambda x, w: F.conv_transpose2d(x, w, stride=2), [(2, 4, 9, 9), (4, 6, 3, 3)]),
    ],
)
def test_flops_agree_with_torchs_counter(function, shapes):
    args = [leaf(*shape) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        function(*args).sum().backward()
    assert sum(op.flops for op in traced(function, *args).problem.ops) == counter.get_total_flops()


def test_fused_attention_has_flops_and_without_dropout_is_not_random():
    ops = traced(F.scaled_dot_product_attention, *(leaf(2, 3, 16, 8) for _ in "qkv")).problem.ops
    scores = 2 * 3 * 16 * 16
    assert [(op.flops, op.random) for op in ops] == [(4 * scores * 8, 0), (10 * scores * 8, 0)]


def test_symbolic_sizes_round_trip_and_evaluate():
    problem = traced(lambda x: torch.cat([x, x[1:]]).sin(), leaf(5), dynamic=True).problem
    assert Problem.from_json(problem.to_json()) == problem
    (symbol,), (made,) = problem.symbols, op(problem, "aten.cat").makes
    assert problem.at().storages[made].bytes == 9 * 4
    assert problem.at({symbol.name: 100}).storages[made].bytes == 199 * 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"version": 3', '"version": 2', "format 2"), ('"4*s', '"len(s0)*s', "plain arithmetic")],
)
def test_a_foreign_problem_is_refused(old, new, message):
    text = traced(torch.sin, leaf(5), dynamic=True).problem.to_json()
    with pytest.raises(ValueError, match=message):
        Problem.from_json(text.replace(old, new)).at()


def test_the_probe_finds_the_workspace_that_the_profiler_sees():
    image, weight = leaf(8, 16, 32, 32), leaf(16, 16, 3, 3)
    seen = traced(F.conv2d, image, weight)
    with Probe({}, timed=True) as probe:
        measured = op(probe.refine(seen.joint, seen.problem), "aten.convolution")
    with torch.no_grad(), profile(profile_memory=True) as run:
        result = F.conv2d(image, weight)
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    assert measured.workspace == changes.cumsum(0).max() - result.nbytes > 0
    assert measured.seconds > 0


@pytest.mark.skipif(
    not torch.cpu._is_avx512_supported() or torch.cpu._is_avx512_bf16_supported(),
    reason="needs a CPU that emulates bfloat16 with AVX-512",
)
@pytest.mark.parametrize("batch", [(), (4,)])
def test_the_estimate_of_a_product_has_its_float32_sums(batch):
    left, right = (leaf(*batch, *shape).bfloat16() for shape in [(256, 32), (32, 2048)])
    seen, name = traced(torch.matmul, left, right), "aten.bmm" if batch else "aten.mm"
    with Probe({}) as probe:
        measured = op(probe.refine(seen.joint, seen.problem), name).workspace
    assert op(seen.problem, name).workspace == pytest.approx(measured, rel=0.01)
    assert measured >= 4 * 256 * 2048


def test_an_op_over_the_probes_limit_keeps_its_estimate_and_draws_are_undisturbed():
    seen = traced(lambda x, w: F.dropout(F.conv2d(x, w)), leaf(2, 4, 9, 9), leaf(4, 4, 3, 3))
    state = torch.get_rng_state()
    with Probe({}, limit=2000) as probe:
        refined = probe.refine(seen.joint, seen.problem)
    assert op(refined, "aten.convolution") == op(seen.problem, "aten.convolution")
    assert torch.equal(state, torch.get_rng_state())
