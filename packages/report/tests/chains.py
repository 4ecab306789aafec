"""A chain of layers as a `Problem`, and its report."""

from dataclasses import replace

from tightfit_graph import Op, Problem, Storage
from tightfit_remat import plan
from tightfit_report import Report, explain

KIB = 1024
HOSTILE = '</td><img src="x" onerror="window.ran = true"><script>window.ran = true</script>[/b]'


def chain(depth=8, **first_layer):
    """Layer `i` makes `i + 1` KiB, which its backward reads. Each gradient is 1 KiB."""
    storages = [Storage("x", KIB, "input")]
    storages += [Storage(f"h{i}", (i + 1) * KIB) for i in range(depth)]
    storages += [Storage("loss", 4), Storage("dloss", 4, "tangent")]
    storages += [Storage(f"g{i}", KIB) for i in range(depth)]

    def layer(name, i, reads, made, side):
        place = {"module": f"layers.{i}", "source": "net.py:7"}
        return Op(f"{name}{i}", "aten.mm", reads, (made,), side, flops=10**6, **place)

    ops = [layer("f", i, (i,), i + 1, "forward") for i in range(depth)]
    ops += [Op("loss", "aten.sum", (depth,), (depth + 1,), "forward")]
    for done, i in enumerate(reversed(range(depth))):
        ops += [layer("b", i, (i + 1, depth + 2 + done), depth + 3 + done, "backward")]
    ops[0] = replace(ops[0], **first_layer)
    outputs, gradients = (depth + 1,), (len(storages) - 1,)
    return Problem(tuple(storages), tuple(ops), depth + 1, outputs, gradients)


def reported(problem, budget=None, **options):
    chosen = plan(problem, budget, **options)
    return Report(chosen.budget, chosen.peak, (explain(problem, chosen),))
