"""Reads off the autograd graph what uncompiled code between the graphs holds.

A graph that some other backend compiled counts as uncompiled.
"""

from dataclasses import dataclass
from weakref import WeakSet

import torch

from tightfit_step import _torch


@dataclass(frozen=True)
class Stretch:
    """The uncompiled code that leads up to one graph, or to the step's result."""

    held: int = 0
    scratch: int = 0
    """An estimate of its backward's temporaries: a gradient coming in, going out and summed."""
    gradients: int = 0
    constants: int = 0
    """What it hands over that needs no gradient. That may be a mask it made, or the batch."""


class Walker:
    """Counts each node and each storage once in a step. It keeps neither alive."""

    def __init__(self, arguments: object) -> None:
        self._nodes: set[int] = set()
        self._storages: WeakSet[torch.UntypedStorage] = WeakSet()
        self.exclude(arguments)

    def exclude(self, values: object) -> None:
        """Marks tensors that are counted elsewhere, or that were there before the step."""
        self._storages.update(tensor.untyped_storage() for tensor in _plain_tensors(values))

    def reach(self, values: object) -> Stretch:
        tensors = _plain_tensors(values)
        pending = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
        kept = [tensor for tensor in tensors if tensor.grad_fn is not None]
        largest = 0
        leaves = set()
        while pending:
            node = pending.pop()
            if hasattr(node, "variable"):
                leaves.add(node.variable)
            elif not _torch.is_planned(node) and _torch.node_id(node) not in self._nodes:
                self._nodes.add(_torch.node_id(node))
                kept += _plain_tensors(list(_torch.saved_tensors(node)))
                largest = max(largest, _torch.incoming_bytes(node))
                pending += [parent for parent, _ in node.next_functions if parent is not None]
        gradients = sum(_torch.local_bytes(leaf) for leaf in leaves)
        self.exclude(list(leaves))
        held = self._new(kept)
        constants = self._new([tensor for tensor in tensors if not tensor.requires_grad])
        return Stretch(sum(held), 3 * max(largest, *held, 0) + gradients, gradients, sum(constants))

    def _new(self, tensors: list[torch.Tensor]) -> list[int]:
        """The sizes of the storages that have not been counted yet."""
        storages = {t.untyped_storage() for t in tensors if not isinstance(t, torch.nn.Parameter)}
        sizes = [storage.nbytes() for storage in storages if storage not in self._storages]
        self._storages.update(storages)
        return sizes


def _plain_tensors(nest: object) -> list[torch.Tensor]:
    values = _torch.tree_leaves(nest)
    plain = (torch.Tensor, torch.nn.Parameter, _torch.FakeTensor)
    return [value for value in values if type(value) in plain and value.layout == torch.strided]
