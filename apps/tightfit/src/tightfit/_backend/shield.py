"""Keeps a forward's outputs apart from tensors that a custom backward writes to.

AOTAutograd reads the outputs after it has traced the backward. An output that the backward has
written to would then seem to depend on the incoming gradient.
"""

import torch
from torch.fx import GraphModule, Node

from tightfit import _torch


def shield_outputs(graph: GraphModule) -> None:
    """Changes Dynamo's graph so that it returns copies of such outputs."""
    written: set[int] = set()
    for body in _torch.backward_bodies(graph):
        examples = (_example(node) for node in body.graph.find_nodes(op="placeholder"))
        written |= {
            _torch.storage_id(e) for e in examples if e is not None and _torch.was_written(e)
        }
    if not written:
        return
    inputs = (_example(node) for node in graph.graph.find_nodes(op="placeholder"))
    written -= {_torch.storage_id(example) for example in inputs if example is not None}
    output = graph.graph.output_node()
    for node in output.all_input_nodes:
        if (example := _example(node)) is not None and _torch.storage_id(example) in written:
            with graph.graph.inserting_before(output):
                output.replace_input_with(node, graph.graph.call_method("clone", (node,)))
    graph.recompile()


def _example(node: Node) -> torch.Tensor | None:
    value = node.meta.get("example_value")
    return value if isinstance(value, torch.Tensor) and value.layout == torch.strided else None
