import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tightfit_chain import find_stacks, modules_of


def block(width=8, dropout=0.0):
    return nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))


def names(model, *patterns):
    return [[x.name for x in each] for each in find_stacks({"": model}, patterns).lists]


def test_siblings_of_one_class_in_a_list_are_blocks():
    model = nn.ModuleDict(
        {"words": nn.Embedding(999, 8), "layers": nn.ModuleList([block(), block()])}
    )
    assert names(model) == [["layers.0", "layers.1"]]


def test_single_layers_are_no_blocks():
    assert names(nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))) == []


def test_experts_inside_repeated_blocks_are_not_blocks():
    layers = (nn.Sequential(nn.ModuleList([block(), block()])) for _ in range(2))
    assert names(nn.Sequential(*layers)) == [["0", "1"]]


def test_stages_that_differ_give_a_stack_each():
    stages = (nn.Sequential(block(width), block(width)) for width in (4, 8))
    assert names(nn.Sequential(*stages)) == [["0.0", "0.1"], ["1.0", "1.1"]]


def test_blocks_with_a_small_part_of_the_weights_do_not_count():
    model = nn.ModuleDict({"stem": nn.Linear(64, 64), "layers": nn.Sequential(block(), block())})
    assert names(model) == []
    assert names(model, "*.layers.?") == [["layers.0", "layers.1"]]


def test_a_constant_makes_another_kind_and_an_index_does_not():
    model = nn.Sequential(*(block() for _ in range(4)))
    for index, each in enumerate(model):
        each.layer_idx = index
    assert find_stacks({"": model}).repeat_often
    model[0][1].p = 0.1
    assert not find_stacks({"": model}).repeat_often


def test_a_replaced_block_is_noticed():
    roots = {"": (model := nn.Sequential(block(), block()))}
    stacks = find_stacks(roots)
    assert stacks.are_of(roots)
    model[1] = block()
    assert not stacks.are_of(roots)


MODEL = nn.Sequential(block(), block())


def helper(x):
    return MODEL(x)


class Task:
    def __init__(self):
        self.net = MODEL

    def loss(self, x):
        return self.net(x).sum()

    def __call__(self, x):
        return self.loss(x)

    @property
    def dangerous(self):
        raise AssertionError("No property may be run.")


def closed_over(model):
    return lambda x: model(x).sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: MODEL(x),
        lambda x: MODEL.forward(x),
        lambda x: [helper(each) for each in x],
        lambda x, model=MODEL: model(x),
        lambda x, parts={"net": MODEL}: parts["net"](x),
        lambda x, task=Task(): task.loss(x) + task.dangerous,  # noqa: B008
        lambda x, it=SimpleNamespace(net=MODEL): it.net(x),  # noqa: B008
        functools.partial(lambda model, x: model(x), MODEL),
        torch.no_grad()(helper),
        closed_over(MODEL),
        Task().loss,
        Task(),
    ],
)
def test_the_module_that_a_function_calls_is_found(function):
    assert list(modules_of(function, (torch.ones(8),), {}).values()) == [MODEL]


def test_a_module_that_is_passed_is_found():
    assert modules_of(lambda net, x: net(x), (MODEL, 1), {}) == {"net": MODEL}


def test_a_module_of_which_only_a_part_is_called_is_not():
    found = modules_of(lambda x: MODEL[0](x) + len([*MODEL.parameters()]), (1,), {})
    assert found == {"MODEL.0": MODEL[0]}
