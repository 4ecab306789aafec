"""Where steps begin and end, and what is counted beside their graphs."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from plans import SIZE, Graph, step
from torch.distributed.fsdp import FSDPModule

from tightfit_remat import BudgetError
from tightfit_step import Budget, Tracker


def tracked(budget):
    return Tracker(Budget("bytes", budget))


def test_a_graph_that_cannot_fit_is_refused_before_it_runs():
    graph = Graph(tracker := tracked(3 * SIZE), "a", layers=1)
    with pytest.raises(BudgetError, match="graph 3 of this step needs") as refusal:
        step(tracker, *[graph] * 9)
    assert (len(graph.ran), graph.refusals, tracker.running) == (2, [refusal.value], None)


def test_what_uncompiled_code_saves_is_counted():
    tracker, x = tracked(10**6), torch.ones(SIZE, requires_grad=True)
    with pytest.warns(UserWarning, match="Dynamo did not compile"):
        tracker.run(lambda x: x.exp().exp(), (x,), {})
    assert tracker.figures().uncompiled == 2 * x.nbytes


def test_outside_run_a_step_lasts_until_a_backward_or_until_it_is_dropped():
    graph, x = Graph(tracker := tracked(3 * SIZE), "a", layers=1), torch.ones(1, requires_grad=True)
    for _ in range(3):
        graph(graph(x)).backward()
        assert len(tracker.figures().calls) == 2
    for _ in range(3):
        graph(graph(x))
    with pytest.raises(BudgetError):
        graph(graph(graph(x)))


def test_two_threads_are_two_steps():
    tracker, started = tracked(3 * SIZE), threading.Event()
    graph = Graph(tracker, "a", layers=1)

    def forward():
        graph()
        started.set()
        time.sleep(0.05)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(tracker.run, forward, (), {})
        assert started.wait(10), other.result()
        tracker.run(graph, (), {})
        other.result()
    assert len(tracker.figures().calls) == 1


def test_a_hook_is_taken_to_copy_its_gradient_until_it_has_been_measured():
    graph = Graph(tracker := tracked(10**6), "a", is_whole=True)
    weight, seen = torch.ones(10 * SIZE, requires_grad=True), []
    weight.register_hook(lambda gradient: gradient.repeat(3)[::3])
    for _ in range(2):
        tracker.run(graph, (weight,), {}).backward()
        seen.append(tracker.figures().hooks // weight.nbytes)
    assert seen == [1, 3]


def test_closing_gives_back_a_hook_that_has_not_run():
    graph = Graph(tracker := tracked(10**6), "a", is_whole=True)
    weight = torch.ones(2, requires_grad=True)
    weight.register_hook(print)
    tracker.run(graph, (weight,), {})
    assert [*weight._backward_hooks.values()] != [print]
    tracker.close()
    assert [*weight._backward_hooks.values()] == [print]


@pytest.mark.filterwarnings("ignore:Code that Dynamo")
@pytest.mark.parametrize("rows", [0, 5])
def test_plans_leave_room_for_a_module_that_runs_between_forward_and_backward(rows):
    graph, x = Graph(tracker := tracked(10 * SIZE), "a"), torch.ones(1, requires_grad=True)
    for _ in range(4):
        loss = tracker.run(lambda: graph(x).exp(), (), {})
        torch.nn.Tanh()(torch.ones(rows, SIZE // 4))
        loss.backward()
    held = tracker.figures().calls[0].plan.held
    assert held + rows * SIZE <= 10 * SIZE
    assert rows or held > 5 * SIZE


def test_ddps_buckets_are_counted_as_the_engines(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, tracker = torch.nn.Linear(SIZE, 1, bias=False), tracked(10**6)
        with torch.nn.parallel.DistributedDataParallel(model)._inside_ddp_forward():
            figures = step(tracker, Graph(tracker, "a"), inputs=[model.weight])
    finally:
        torch.distributed.destroy_process_group()
    assert figures.engine == model.weight.nbytes


def test_a_sharded_model_whose_groups_cannot_be_found_is_an_error():
    model, tracker = torch.nn.Linear(2, 2), tracked(10**6)
    model.__class__ = type("FSDPLinear", (FSDPModule, torch.nn.Linear), {})
    tracker.adopt(model)
    with pytest.raises(RuntimeError, match=r"FSDPLinear is sharded.*cannot find"):
        tracker.note([], is_whole=True)


def test_the_readme_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], {})
