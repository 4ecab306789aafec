"""A chain of layers as a `Problem` and its report, and reports of made-up chains of blocks."""

from dataclasses import replace

from tightfit_graph import Op, Problem, Storage
from tightfit_remat import plan
from tightfit_report import LinkReport, Report, explain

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


def link(name, graph=0, **fields):
    usual = {"activations": "kept", "input": "kept", "held_bytes": 10 * KIB}
    return LinkReport(name=name, graph=graph, **usual | fields, forward_peak=0, backward_peak=0)


def chained(links, budget=None, problems=None):
    """Each link needs 20 KiB more in forward than is held by then, and 30 KiB more in backward."""
    held, placed = 0, []
    for each in links:
        held += each.held_bytes
        placed.append(replace(each, forward_peak=held + 20 * KIB, backward_peak=held + 30 * KIB))
    used = [each.graph for each in links if each.graph is not None]
    problems = problems or [chain(4)] * len(set(used))
    graphs = tuple(
        replace(reported(problem).graphs[0], calls=used.count(index))
        for index, problem in enumerate(problems)
    )
    return Report(budget, held + 30 * KIB, graphs, chain=tuple(placed))


def mixed(why="Dynamo cannot enter its kernel.", tower="visual.blocks"):
    """An uncompiled vision tower, 32 layers that make three different choices, and a head."""
    again = {"activations": "recomputed", "flops": 4 * 10**6, "recomputed_flops": 4 * 10**6}
    opaque = again | {"why_uncompiled": why, "held_bytes": KIB, "flops": 12 * 10**6}
    away = again | {"input": "parked", "held_bytes": 0, "parked_bytes": 2 * KIB}
    links = [link(f"{tower}.{i}", None, **opaque) for i in range(4)]
    links += [link(f"model.layers.{i}", **away) for i in range(18)]
    links += [link(f"model.layers.{i}", held_bytes=4 * KIB) for i in range(18, 28)]
    links += [link(f"model.layers.{i}", 1) for i in range(28, 32)]
    return chained([*links, link("head", 2)], 128 * KIB)
