"""A backward that is cut into segments, on ATen kernels."""

import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tightfit_regional import compiler, in_segments

SCALE = torch.arange(4.0)


def backward(first, second, third, tangent):
    early = tangent * first
    middle = early * second
    return (middle * third).flatten() * SCALE, middle, early, None


def cut(inputs):
    """Segments 0 and 1 are equal, segment 2 computes nothing, and segment 3 has the rest."""
    graph = make_fx(backward, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    calls[1].meta["tightfit_segment"], calls[2].meta["tightfit_segment"] = 1, 3
    graph.graph.output_node().meta["tightfit_handovers"] = [
        {"results": results, "dropped": (), "workspace": 0} for results in ([2], [], [1], [0, 3])
    ]
    return graph, [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]


def random_inputs():
    return [torch.randn(4) for _ in range(4)]


def test_each_result_is_handed_over_after_its_segment():
    inputs = random_inputs()
    last, middle, early, _ = backward(*inputs)
    handed = list(in_segments(*cut(inputs), compiler("eager"))(inputs))
    torch.testing.assert_close(handed, [{2: early}, {}, {1: middle}, {0: last}])
    assert inputs == []


def test_equal_segments_are_compiled_once_and_wrapped_separately():
    compiled, wrapped = [], []

    def compile_graph(graph, inputs):
        compiled.append(compiler("eager")(graph, inputs))
        return compiled[-1]

    def wrap(function, graph):
        wrapped.append((function, [node.name for node in graph.graph.nodes][:2]))
        return function

    in_segments(*cut(random_inputs()), compile_graph, wrap)
    assert [function for function, _ in wrapped] == [compiled[0], compiled[0], compiled[1]]
    assert [names for _, names in wrapped[:2]] == [["tangent_1", "first_1"], ["mul", "second_1"]]


@pytest.mark.parametrize(("segments", "alive"), [(1, [1, 2]), (2, [2]), (4, [])])
def test_an_input_is_freed_by_the_last_segment_that_reads_it(segments, alive):
    inputs = random_inputs()
    watched = [weakref.ref(each) for each in inputs]
    program = in_segments(*cut(random_inputs()), compiler("eager"))(inputs)
    for _ in range(segments):
        next(program)
    assert [index for index, each in enumerate(watched) if each() is not None] == alive
