import re
import sys
import threading
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch
import torch.nn.functional as F
from splitting import as_traced, calls, everything_thrice, split
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tightfit_graph import _torch, emit, extract, without_tangents

aten = torch.ops.aten


def network(x, w, count):
    h = F.layer_norm(x @ w, (6,))
    left, right = F.dropout(h * count.cos(), 0.3).chunk(2, 1)
    count.add_(1)
    return (left * right.sigmoid()).reshape(-1).sum() * x.shape[0]


def outcome(function, rows=5):
    torch.manual_seed(0)
    x, w = torch.randn(rows, 4, requires_grad=True), torch.randn(4, 6, requires_grad=True)
    loss = function(x, w, count := torch.zeros(6))
    return loss, count, *torch.autograd.grad(loss, (x, w)), torch.rand(1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("choose", "products"), [(as_traced, 2), (everything_thrice, 4)])
def test_any_schedule_gives_eagers_values_and_leaves_the_generator_as_eager_does(
    choose, products, dynamic
):
    compiled, seen = split(network, choose, dynamic)
    for rows in (5, 9) if dynamic else (5,):
        torch.testing.assert_close(outcome(compiled, rows), outcome(network, rows))
    assert calls(seen.backward, aten.mm.default) == products


def test_backward_gets_sizes_then_tensors_then_tangents_and_never_a_view():
    compiled, seen = split(network, dynamic=True)
    outcome(compiled)
    inputs = seen.backward.graph.find_nodes(op="placeholder")
    kinds = "".join(
        "g" if "tangents" in node.name else "t" if torch.is_tensor(node.meta["val"]) else "s"
        for node in inputs
    )
    assert re.fullmatch("s+t+g", kinds)
    saved = seen.forward.graph.output_node().args[0][1:]
    assert not any(getattr(node.target, "is_view", False) for node in saved)


def joint_with_a_draw(device):
    def step(primals_1, tangents_1):
        noise = torch.rand_like(primals_1)
        return primals_1 * noise, tangents_1 * noise

    with FakeTensorMode():
        return make_fx(step)(torch.empty(3, device=device), torch.empty(3, device=device))


def test_the_graph_safe_form_pairs_a_generator_on_each_side(monkeypatch):
    monkeypatch.setattr(_torch, "cuda_generator", lambda index: torch.Generator())
    joint = joint_with_a_draw("cpu")
    for node in joint.graph.nodes:  # As if it had been traced on a GPU.
        if torch.is_tensor(value := node.meta.get("val")):
            value.fake_device = torch.device("cuda", 0)
        node.name = {"primals_1_1": "primals_1", "tangents_1_1": "tangents_1"}.get(
            node.name, node.name
        )
    problem = extract(joint, num_fwd_outputs=1)
    schedule = type(as_traced(problem))((0, 1, 0, 2), 2)
    graphs = emit(joint, problem, schedule, num_fwd_outputs=1, graph_safe_rng=True)
    for graph, name in zip(graphs, ("fwd_rng_state_0", "bwd_rng_state_0"), strict=True):
        generator = graph.graph.find_nodes(op="placeholder")[-1]
        (draw,) = generator.users
        assert (generator.name, draw.target) == (name, _torch.graphsafe_run_with_rng_state)
    with pytest.raises(ValueError, match="one run in forward and one in backward"):
        emit(joint, problem, everything_thrice(problem), num_fwd_outputs=1, graph_safe_rng=True)


@pytest.mark.card
@pytest.mark.parametrize("graph_safe_rng", [False, True])
def test_a_replayed_draw_on_cuda_is_the_forwards(graph_safe_rng):
    def twice(problem):
        ops = as_traced(problem).ops
        return type(as_traced(problem))((*ops[: problem.boundary], *ops), problem.boundary)

    compiled, _ = split(lambda x: F.dropout(x) + F.dropout(x), twice, graph_safe_rng=graph_safe_rng)
    x = torch.ones(1000, device="cuda", requires_grad=True)
    y = compiled(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert set(y.tolist()) == {0, 2, 4}


def test_a_missing_tangent_gives_none_and_not_zeros():
    compiled, seen = split(lambda a, b: (a * 2, b * 3))
    compiled(torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True))
    first, second = without_tangents(seen.backward, [0])(torch.ones(2))
    assert first is None
    assert second.tolist() == [3, 3]


def test_the_readme_examples_run():
    text = (Path(__file__).parents[1] / "README.md").read_text()
    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], namespace)
    torch.testing.assert_close(
        namespace["x"].grad, namespace["x"].exp().cos() * namespace["x"].exp()
    )


def test_the_code_of_a_small_schedule_stays_the_same():
    compiled, seen = split(lambda x: x.exp().t().sin(), everything_thrice)
    compiled(torch.ones(2, 3, requires_grad=True))

    def code(graph):
        calls = (node for node in graph.graph.nodes if node.op == "call_function")
        return " ".join(
            f"{node.name}{list(node.args)}" for node in calls if "detach" not in node.name
        )

    assert code(seen.forward) == "snapshot[primals_1] exp[primals_1] t[exp] sin[t]"
    assert code(seen.backward).startswith(
        "exp[snapshot] t[exp] sin[t] exp_1[snapshot] t_1[exp_1] sin_1[t_1] "
        "cos[t_1] mul[tangents_1, cos] t_2[mul] mul_1[t_2, "
    )


def test_backward_repeats_the_forwards_draws_beside_a_thread_that_never_draws_twice():
    compiled, _ = split(lambda x: F.dropout(x) * torch.rand(len(x)), everything_thrice)
    x, drawn, asked, done = torch.ones(500, requires_grad=True), [], SimpleQueue(), SimpleQueue()
    compiled(x).sum().backward()

    def serve():
        while asked.get():
            done.put(drawn.extend(torch.rand(len(drawn) % 7 + 1, dtype=torch.float64).tolist()))

    thread = threading.Thread(target=serve)
    thread.start()
    sys.setprofile(lambda *_: (asked.put(True), done.get(timeout=10)))  # at each call and return
    try:
        y = compiled(x)
        (gradient,) = torch.autograd.grad(y.sum(), x)
    finally:
        sys.setprofile(None)
        asked.put(False)
        thread.join()
    torch.testing.assert_close(gradient, y)
    assert len(set(drawn)) == len(drawn) > 0
