"""Finds the values of a joint graph that may be offloaded to the host."""

from dataclasses import replace

import torch
from torch.fx import GraphModule

from tightfit_graph import _torch
from tightfit_graph._extract.extract import device_of
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.values import Root, Values
from tightfit_graph._problem import Link, Problem


def offloading(joint: GraphModule, problem: Problem, link: Link) -> Problem:
    """Returns `problem` with `link`, marking as movable each storage that a byte copy restores."""
    values = Values(joint.graph)
    device, storages = device_of(values), list(problem.storages)
    staying = {*problem.outputs, *problem.gradients}
    staying.update(s for op in problem.ops if op.overwrites for s in (*op.overwrites, *op.makes))
    for index, (root, storage) in enumerate(zip(values.roots, storages, strict=False)):
        if storage.role == "value" and index not in staying and not storage.volatile:
            storages[index] = replace(storage, movable=_is_plain(root, device))
    return replace(problem, storages=tuple(storages), link=link)


def _is_plain(root: Root, device: torch.device) -> bool:
    """True if dense, with no data-dependent size, and not from a collective that may still run."""
    value = root.value
    if not isinstance(value, torch.Tensor) or _nodes.is_collective(root.node):
        return False
    if value.device != device or value.layout != torch.strided or value.is_conj() or value.is_neg():
        return False
    is_known = None not in map(_torch.traced_size, value.shape)
    is_dense = is_known and _torch.surely_contiguous(value, _torch.outermost_first(value))
    return is_dense and _torch.surely(value.storage_offset() == 0)
