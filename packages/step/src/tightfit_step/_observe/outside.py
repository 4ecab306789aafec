"""Reads off the autograd graph what the script has computed since a step's call returned.

That is a loss or a critic outside the model, or a forward that went past the compiled call.
"""

from collections.abc import Iterable
from typing import Any

import torch

from tightfit_step import _torch
from tightfit_step._observe.meter import Meter


class Outside:
    """The nodes of a backward that are newer than the step, whose nodes have the `step` ids."""

    def __init__(self, roots: Iterable[Any], step: range) -> None:
        self.leaves: list[torch.Tensor] = []
        self.reaches_step = False
        self.reaches_earlier = False
        """True if it goes, past the step, to a node that was made before that."""
        self.nodes: list[Any] = []
        self._entries: list[tuple[Any, int]] = []
        pending, seen = _torch.root_edges(roots), set()
        for edge in pending:
            if (node := edge[0]) is None or node in seen:
                continue
            if hasattr(node, "variable"):
                seen.add(node)
                self.leaves.append(node.variable)
            elif (number := _torch.node_id(node)) in step:
                self.reaches_step = True
                self._entries.append(edge)
            elif number >= step.stop:
                seen.add(node)
                pending += node.next_functions
                if not _torch.is_planned(node):  # Another model's limit accounts for it.
                    self.nodes.append(node)
            else:
                self.reaches_earlier = True

    @property
    def incoming(self) -> int:
        """The bytes of the gradients that the nodes hand to the step."""
        return sum(_torch.incoming_bytes(node, only) for node, only in set(self._entries))

    @property
    def largest(self) -> int:
        """The most that one of the nodes receives."""
        return max(map(_torch.incoming_bytes, self.nodes), default=0)

    def saved(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Returns the weights that the nodes have saved, and the other tensors.

        A small view, such as a batch of a data set in memory, is neither.
        """
        saved = _torch.plain_tensors([list(_torch.saved_tensors(node)) for node in self.nodes])
        weights, others = list[torch.Tensor](), list[torch.Tensor]()
        for each in filter(_torch.has_storage, saved):
            if isinstance(_torch.base_of(each), torch.nn.Parameter):
                weights.append(each)
            elif 2 * each.nbytes >= each.untyped_storage().nbytes():
                others.append(each)
        return weights, others

    def measure(self, meter: Meter) -> None:
        """Has the nodes run under the meter in their next backward."""
        for node in self.nodes:
            _measure_once(node, meter)


def _measure_once(node: Any, meter: Meter) -> None:
    def after(*_: object) -> None:
        meter.stop()
        for handle in handles:
            handle.remove()

    handles = node.register_prehook(lambda _: meter.start()), node.register_hook(after)
