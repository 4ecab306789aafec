"""Puts back the checkpoints that the trace has left out, where they hold collectives.

Ranks plan apart, so no plan may repeat a collective that carries activations, and each must keep
the results of those. That can be far more than a checkpoint keeps. A checkpoint that the script
asked for is there on every rank, so it may repeat them.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from torch.fx import Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.rereading import is_parameter

_LAYER = re.compile(r".*?\.\d+\b")
"""A module's path up to its first index. Any grouping is right, and this one keeps least."""


def restore_checkpoints(nodes: Sequence[Node]) -> None:
    """Tags for recomputation each layer of these checkpointed nodes that communicates activations.

    Call `note_rereadable` first, so that the parameters are known.
    """
    if not any(map(_nodes.is_launch, nodes)):
        return
    graph, layers = nodes[0].graph, defaultdict[str, list[Node]](list)
    inputs = filter(_nodes.is_tensor, graph.find_nodes(op="placeholder"))
    activations = _nodes.with_descendants(node for node in inputs if not is_parameter(node))
    sides = _nodes.traced_sides(graph)
    for node in (node for node in nodes if sides.get(node) == "forward"):
        if (path := _LAYER.match(_nodes.module_path(node))) and not _torch.checkpoint_tag(node):
            layers[path[0]].append(node)
    for number, layer in enumerate(layers.values()):
        if any(_nodes.is_launch(node) and node in activations for node in layer):
            _torch.put_in_checkpoint(layer, region=-1 - number)  # torch's own count up from 0.
