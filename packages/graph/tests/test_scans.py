"""A scan as one op: eager's values at any length, in one trace, within its stated memory."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

from tightfit_graph import Scan, _torch, as_one_op
from tightfit_graph._fx.scans import scan_usage

CARRY, WIDTH = ("state", "returns_state"), 24


@torch.compiler.disable
def decaying(x, keep, gain, *, chunk_size, starts=None, state=None, returns_state=False, scale=1):
    """A recurrence with a long memory. It starts anew at each of `starts`."""
    state = x.new_zeros(len(x), WIDTH, dtype=torch.float32) if state is None else state
    results = []
    for position in range(x.size(1)):
        is_start = starts is not None and position in starts
        added = (x[:, position, None] @ x[:, position, :, None])[:, 0] * x[:, position] / WIDTH
        state = state * keep[:, position] * (not is_start) + added
        results.append((state * gain * scale).to(x.dtype))
    result = torch.stack(results, 1)
    return (result, state) if returns_state else result


def operands(rows, length, dtype=torch.float32):
    torch.manual_seed(length)
    x, keep = torch.randn(rows, WIDTH, length).mT, 1 - torch.rand(rows, length, 1) / 10
    return [each.to(dtype).requires_grad_() for each in (x, keep, torch.randn(WIDTH))]


def compiled(function=decaying):
    """Returns the scan in segments of 8, and a list that gets each graph that is compiled."""
    op, graphs = as_one_op(Scan(function, 1, CARRY, segment=(1, 8), packing=("starts",))), []

    def keep(graph, inputs):
        graphs.append(graph)
        return boxed_nop(graph, inputs)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=keep)
    return torch.compile(lambda *x, **k: op(*x, **k) * 1, backend=backend, dynamic=True), graphs


def outcome(function, given, **settings):
    result = function(*given, chunk_size=4, **settings)
    weights = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, [x for x in given if x.requires_grad], weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_trace_has_eagers_gradients_at_every_length(dtype):
    ours, graphs = compiled()
    for rows, length in (3, 19), (2, 5), (5, 8), (2, 9), (4, 40):
        given = operands(rows, length, dtype)
        pairs = zip(outcome(ours, given), outcome(decaying, given), strict=True)
        for found, expected in pairs:
            error = (found - expected).float().norm() / expected.float().norm()
            assert error <= 4 * torch.finfo(dtype).eps
    assert len(graphs) == 2  # A forward and a backward.


def test_a_packed_row_runs_whole_and_sizes_are_passed_on():
    ours, graphs = compiled()
    for scale, starts in (3, [0, 6, 13]), (5, [0, 2, 9, 17]):
        given, settings = operands(2, 20), {"starts": torch.tensor(starts), "scale": scale}
        given[1].requires_grad_(False)
        expected = outcome(decaying, given, **settings)
        torch.testing.assert_close(outcome(ours, given, **settings), expected)
    assert len(graphs) == 2


def test_both_sides_run_under_the_forwards_autocast():
    ours, given = compiled()[0], operands(2, 20)
    cast = torch.autocast("cpu", torch.bfloat16)
    found, expected = (outcome(cast(each), given) for each in (ours, decaying))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(expected[1], outcome(decaying, given)[1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("rows", "length"), [(2, 3), (5, 8), (3, 100)])
def test_the_stated_workspace_covers_what_is_allocated(rows, length):
    ours, graphs = compiled()
    outcome(ours, operands(rows, length))
    nodes = [node for graph in graphs for node in graph.graph.nodes if scan_usage(node)]
    assert len(nodes) == 2
    for node in nodes:
        examples = [each.meta["val"] for each in node.args[1]]
        given = [torch.zeros([*map(_torch.traced_size, x.shape)]) for x in examples]
        results, changes = _torch.allocations(lambda: node.target(node.args[0], given, [4]))  # noqa: B023
        taken = torch.tensor(changes).cumsum(0).max() - sum(each.nbytes for each in results)
        sizes = {x.node.expr: x.node.hint for x in examples[0].shape[:2]}
        assert taken <= scan_usage(node).workspace.subs(sizes) <= 4 * taken


def test_a_scan_that_draws_random_numbers_runs_once_and_uncompiled():
    def noisy(x, *rest, **settings):
        return decaying(x * torch.rand_like(x), *rest, **settings)

    (ours, graphs), given, found = compiled(torch.compiler.disable(noisy)), operands(2, 20), []
    for each in ours, noisy:
        torch.manual_seed(0)
        found.append(outcome(each, given))
    torch.testing.assert_close(*found)
    assert not any(scan_usage(node) for graph in graphs for node in graph.graph.nodes)
