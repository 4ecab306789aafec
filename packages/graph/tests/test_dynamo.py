"""Questions about the graph that Dynamo hands to a backend, and changes to it."""

import copy

import pytest
import torch

from tightfit_graph import LateField, feeding, leave_out_unread, unread, written_through_data


def asked(question, function, *args):
    """What `question` returns for the function's graph and inputs."""
    answers = []

    def backend(graph, inputs):
        as_traced = copy.deepcopy(graph).forward
        answers.append(question(graph, inputs))
        return as_traced

    torch.compiler.reset()
    torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*args)
    (answer,) = answers
    return answer


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def chained(x):
    feature = x.sin()
    return feature, feature.cos().sum()


def apart(x):
    return x.sin(), x.cos().sum()


def detached(x):
    feature = x.sin()
    return feature, (feature.detach() * x).sum()


def through_a_write(x):
    feature, total = x.sin(), x.cos()
    total[:2].add_(feature[:2])
    return feature, total


@pytest.mark.parametrize(
    ("function", "pairs"),
    [(chained, [(0, 1)]), (apart, []), (detached, []), (through_a_write, [(0, 1)])],
)
def test_an_output_feeds_another_only_along_a_path_that_carries_a_gradient(function, pairs):
    assert asked(lambda graph, _: feeding(graph), function, leaf(4)) == pairs


def without_unread(graph, inputs):
    """What became of each output, the changed graph, and its inputs."""
    layout, _ = leave_out_unread(graph, inputs)
    return layout, graph, inputs


def head(x, weight):
    logits = x.tanh() @ weight
    return logits.logsumexp(1).sum(), unread(logits, "logits")


def test_an_unread_output_is_left_out_and_can_be_made_again_from_smaller_values():
    x, weight = leaf(8, 2), torch.nn.Parameter(torch.randn(2, 64))
    layout, graph, inputs = asked(without_unread, head, x, weight)
    (field,) = (each for each in layout if isinstance(each, LateField))
    (loss,) = (each for each in layout if each is not field)
    values = [*(outputs := graph(*inputs)), *inputs]
    assert [each.shape for each in outputs] == [(), (8, 2)]
    assert (field.name, field.dependents) == ("logits", [loss])
    logits = field.tail.run(*(values[i] for i in field.sources))
    torch.testing.assert_close((values[loss], logits), head(x, weight))


def test_an_unread_output_stays_if_its_sources_are_no_smaller():
    layout, _, _ = asked(without_unread, head, leaf(8, 4), torch.nn.Parameter(torch.randn(4, 4)))
    assert layout == [0, 1]


def test_only_an_input_that_is_written_through_its_data_is_listed():
    def function(read, written, plain):
        result = read.data * 2
        written.data.mul_(2)
        plain.mul_(2)
        return result

    args = torch.ones(1), torch.ones(2), torch.ones(3)
    found = asked(lambda g, inputs: [inputs[i] for i in written_through_data(g)], function, *args)
    assert [len(each) for each in found] == [2]
