"""A deep chain's problem from that of a few layers."""

from collections import Counter
from dataclasses import replace

import pytest

from tightfit_graph import Op, Problem, Schedule, Storage
from tightfit_remat import Stack, UnrepeatableError, check, deepened


def chain(layers, skip=False):
    """A layer reads its weight, the one before it and a mask. With `skip`, the loss reads all."""
    storages, ops, index = [], [], {}

    def storage(name, role="value"):
        index[name] = len(storages)
        storages.append(Storage(name, 8 if name.startswith("h") else 4, role))
        return index[name]

    def op(target, reads, makes, side, layer=None):
        module = "" if layer is None else f"model.layers.{layer}.inner"
        reads, made = tuple(map(index.get, reads)), tuple(map(storage, makes))
        ops.append(Op(makes[0], target, reads, made, side, module=module))

    for name in "h0", "mask", *(f"w{i}" for i in range(layers)):
        storage(name, "input")
    for i in range(layers):
        op("layer", [f"h{i}", f"w{i}", "mask"], [f"h{i + 1}"], "forward", i)
    op("loss", [f"h{i}" for i in range(1 if skip else layers, layers + 1)], ["loss"], "forward")
    op("seed", ["loss"], [f"g{layers}"], "backward")
    for i in reversed(range(layers)):
        op("back", [f"g{i + 1}", f"h{i}", f"w{i}"], [f"g{i}", f"dw{i}"], "backward", i)
    gradients = tuple(index[f"dw{i}"] for i in range(layers))
    return Problem(tuple(storages), tuple(ops), layers + 1, (index["loss"],), gradients)


def wiring(problem):
    """Each op with the ops that made what it reads, however the storages are numbered."""
    makers = {s: (op.target, op.module) for op in problem.ops for s in op.makes}
    ops = Counter((op.target, op.module, *map(makers.get, op.reads)) for op in problem.ops)
    return ops, Counter(map(makers.get, problem.gradients)), len(problem.storages), problem.boundary


@pytest.mark.parametrize("layers", [5, 9])
def test_a_chain_grows_to_the_deeper_chain(layers):
    deep = deepened(chain(4), Stack("layers", layers))
    assert wiring(deep) == wiring(chain(layers))
    check(deep, Schedule(tuple(range(len(deep.ops))), deep.boundary))


def test_a_value_that_skips_layers_is_refused():
    with pytest.raises(UnrepeatableError, match="neighbours"):
        deepened(chain(4, skip=True), Stack("layers", 8))


def test_unequal_layers_are_refused():
    problem = chain(4)
    ops = (replace(op, flops=int(op.name == "h2")) for op in problem.ops)
    with pytest.raises(UnrepeatableError, match="different ops"):
        deepened(replace(problem, ops=tuple(ops)), Stack("layers", 8))
