"""Finds the all-gathers of sharded parameters, and the memory that collectives need.

Any rank can repeat such a gather at any moment, since it reads nothing but a parameter. That is
what lets a rank take part in a gather that only another rank's plan asks for.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import rereading as _rereading
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.programs import program_of

_NUMBER = "tightfit_gather"
"""The key in `Node.meta` for a gather's number, which is the same on every rank."""
_WORKSPACE = "tightfit_workspace"
HEAD_GROUP = "tightfit_head_group"
"""The key in an output's `meta` for the process group over which a loss head gathers its logits."""


def find(graph: Graph, may_repeat: Callable[[Node], bool]) -> dict[Node, list[Node]]:
    """Returns each gather with its recipe: the nodes from the shard to the gather, in order.

    Only the process group that gathers the most bytes is included. Ranks agree on an order within
    one group, and gathers that moved on two groups could deadlock.
    """
    candidates = list(filter(_is_candidate, graph.nodes))
    local: set[Node] = set()
    for node in graph.nodes if candidates else ():
        if local.issuperset(node.all_input_nodes) and _is_step(node, may_repeat):
            local.add(node)
    recipes = {
        node: _recipe(node)
        for node in candidates
        if local.issuperset(node.all_input_nodes) and may_repeat(node)
    }
    recipes = {node: steps for node, steps in recipes.items() if steps[0].op == "placeholder"}
    sizes: Counter[str | None] = Counter()
    for node in recipes:
        sizes[_nodes.group_name(node)] += _work.dense_bytes(_nodes.value(node))
    groups = [group for group, _ in sizes.most_common(1)]
    return {node: steps for node, steps in recipes.items() if _nodes.group_name(node) in groups}


def _recipe(gather: Node) -> list[Node]:
    return sorted(_nodes.with_ancestors([gather]))


def note(graph: Graph, gathers: Mapping[Node, list[Node]]) -> None:
    """Numbers the gathers, and records each collective's workspace in its metadata.

    The workspace includes room for a gather that another rank's plan adds just before the
    collective. In forward that gather may also come just after, while the result is still held.
    """
    room = room_for_one(gathers)
    numbers = {node: index for index, node in enumerate(gathers)}
    for node in filter(_nodes.is_launch, graph.nodes):
        node.meta[_NUMBER] = numbers.get(node)
        results = _work.result_bytes(node) if _torch.traced_side(node) == "backward" else 0
        node.meta[_WORKSPACE] = _work.largest(_staging(node), room - results)


def noted(joint: Graph) -> list[list[Node]]:
    """Returns the recipes of an extracted graph's gathers, in the order of their numbers."""
    return [_recipe(node) for node in joint.nodes if number(node) is not None]


def number(node: Node) -> int | None:
    return node.meta.get(_NUMBER) if _nodes.is_launch(node) else None


def workspace(node: Node) -> Any:
    """Returns the workspace that `note` recorded for a collective, or None."""
    return node.meta.get(_WORKSPACE) if _nodes.is_launch(node) else None


def room_for_one(gathers: Mapping[Node, list[Node]]) -> int:
    """Returns the most bytes that any one gather allocates, from its shard to its result."""

    def size(step: Node) -> int:
        is_free = step.op == "placeholder" or _nodes.is_view(step) or _nodes.is_getitem(step)
        return 0 if is_free else _work.result_bytes(step)

    return max((sum(map(size, steps)) + _staging(g) for g, steps in gathers.items()), default=0)


def _staging(launch: Node) -> Any:
    """Returns what gloo copies: the result, and a reduction's operand. NCCL copies nothing."""
    operands, results = _work.operands(launch), _work.tensors(_nodes.value(launch))
    if program_of(launch) or not all(tensor.is_cpu for tensor in operands):  # A body has its own.
        return 0
    copied = results if "all_gather" in _nodes.name(launch.target) else [*operands, *results]
    return sum(map(_work.storage_bytes, copied))


def _is_candidate(node: Node) -> bool:
    return (
        _nodes.name(node.target) == "_c10d_functional.all_gather_into_tensor"
        and _nodes.group_name(node) is not None
        and _torch.traced_side(node) != "backward"
        and (wait := _nodes.wait_of(node)) is not None
        and bool(wait.users)
    )


def _is_step(node: Node, may_repeat: Callable[[Node], bool]) -> bool:
    results = _work.tensors(_nodes.value(node))
    if not results or _torch.symbols_in(results) or _nodes.is_collective(node):
        return False
    if node.op == "placeholder":
        return _rereading.is_parameter(node)
    return node.op == "call_function" and not _nodes.is_random(node) and may_repeat(node)
