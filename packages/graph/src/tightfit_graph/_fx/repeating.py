"""Whether a graph's whole forward may run a second time, in place of saving anything."""

from collections.abc import Collection

from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.kernels import label


def can_run_twice(joint: GraphModule, run_once: Collection[str], made: Collection[int]) -> bool:
    """True if a second run of the forward, under a `Tape`, has the same results and no effect.

    The caller must see to it that the graph writes to none of its inputs. `made` has the positions
    of those that the step has made. The others, such as quantized weights, exist in any case.
    """
    sides = _nodes.traced_sides(joint.graph)
    calls = (node for node in joint.graph.nodes if node.op == "call_function")
    lasting = {x for i, x in enumerate(joint.graph.find_nodes(op="placeholder")) if i not in made}
    unchecked = (node for node in joint.graph.nodes if node.meta.get(_torch.UNCHECKED))
    if any(_nodes.base_of(node) not in lasting for node in unchecked):
        return False  # Autograd does not hold such a tensor, so nothing can take it away.
    forward = (node for node in calls if sides[node] == "forward")
    return not any(label(node) in run_once or _runs_once(node) for node in forward)


def _runs_once(node: Node) -> bool:
    is_check = "assert" in _nodes.name(node.target) or "constrain" in _nodes.name(node.target)
    if _nodes.is_collective(node) or _torch.checkpoint_tag(node) == "MUST_SAVE":
        return True
    if _nodes.is_effect(node) and not (is_check or _torch.written(node)):
        return True
    if _nodes.doubt(node) and not _nodes.is_checkpointed(node):
        return True
    return may_draw(node) and not (is_seeding(node) or is_replayable(node))


def may_draw(node: Node) -> bool:
    """True if the node draws random numbers, or is code that may."""
    return _nodes.is_random(node) or (_nodes.is_opaque(node) and not _nodes.is_effect(node))


def is_seeding(node: Node) -> bool:
    """True for the op that draws the seeds of all the random numbers in Inductor's kernels."""
    return _nodes.name(node.target) == "prims.inductor_seeds"


def is_replayable(node: Node) -> bool:
    """True if the op draws from the default generator of a device that its arguments name."""
    has_device = bool(_work.operands(node)) or "device" in node.kwargs
    devices = {tensor.device.type for tensor in _work.tensors(_nodes.value(node))}
    if not (has_device and devices <= {"cpu", "cuda"} and _torch.is_op(node.target)):
        return False
    return _torch.arguments(node).get("generator") is None
