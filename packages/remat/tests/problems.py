"""Problems written by hand or generated, with no graph behind them."""

import random

from tightfit_graph import Op, Problem, Schedule, Storage


class Sketch:
    """Each op makes one storage of its own name. Add the forward, `turn`, then the backward."""

    def __init__(self):
        self.storages, self.ops, self.side = [], [], "forward"

    def given(self, name, size=0, role="input", **fields):
        self.storages.append(Storage(name, size, role, **fields))
        return name

    def op(self, name, reads, size, volatile=False, **fields):
        fields = {"side": self.side, "flops": 1000} | fields
        fields["overwrites"] = self.find(fields.get("overwrites", ()))
        made = (len(self.storages),)
        self.ops.append(Op(name, "op", self.find(dict.fromkeys(reads)), made, **fields))
        self.storages.append(Storage(name, size, volatile=volatile))
        return name

    def turn(self, *outputs, tangent=0):
        self.boundary, self.outputs, self.side = len(self.ops), self.find(outputs), "backward"
        return self.given("tangent", tangent, "tangent")

    def done(self, *gradients, **fields):
        parts = tuple(self.storages), tuple(self.ops), self.boundary, self.outputs
        return Problem(*parts, self.find(gradients), **fields)

    def find(self, names):
        known = [storage.name for storage in self.storages]
        return tuple(known.index(name) for name in names)


def schedule(problem, text):
    """`"a b | a c"` runs a and b in forward, then a again and c in backward."""
    names = [op.name for op in problem.ops]
    forward, backward = ([names.index(name) for name in side.split()] for side in text.split("|"))
    return Schedule((*forward, *backward), len(forward))


def chain(layers, size=100):
    """Layer i's backward reads layer i's result."""
    sketch = Sketch()
    value = sketch.given("x")
    for i in range(layers):
        value = sketch.op(f"f{i}", [value], size)
    gradient = sketch.turn(sketch.op("loss", [value], 0))
    for i in reversed(range(layers)):
        gradient = sketch.op(f"b{i}", [gradient, f"f{i}", "loss"], size)
    return sketch.done(gradient)


def generated(seed, layers, plain=False):
    """A network with skips. Unless `plain`, with fusion, draws, effects, tags and workspace."""
    rng, sketch = random.Random(seed), Sketch()
    values = [sketch.given("x", 8, volatile=not plain and rng.random() < 0.3)]

    def traits(forward):
        fields = {"flops": rng.choice([1, 2, 5, 9]) * 1000}
        if plain:
            return fields
        kinds = [{}, {"workspace": 5}, {"fusion": "inline", "flops": 0}, {"fusion": "loop"}] * 2
        kinds += [{"random": True}, {"once": "it has an effect"}]
        kinds += [{"tag": "recompute"}, {"tag": "save"}] * forward
        return fields | rng.choice(kinds)

    for i in range(layers):
        reads = [values[-1], rng.choice(values)]
        values.append(sketch.op(f"f{i}", reads, rng.randint(1, 9) * 4, **traits(True)))
    gradients = [sketch.turn(sketch.op("loss", [values[-1]], 0))]
    for i in reversed(range(layers)):
        reads = [gradients[-1], "loss", values[i + rng.randint(0, 1)]]
        reads += [] if plain else [rng.choice(gradients)]
        gradients.append(sketch.op(f"b{i}", reads, rng.randint(1, 4) * 4, **traits(False)))
    return sketch.done(gradients[-1], rng_state=int(not plain), constants=int(not plain))
