"""Reads off a finished forward's autograd graph what its links cannot see by themselves."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch

from tightfit_chain import _torch
from tightfit_step import is_reducing, saved_slots


class Walk:
    """One pass over the graph. A *position* counts stretches and links in turn, from a stretch.

    `marks` has the number of the first autograd node at each position. `results` are what the
    step returns, and `nodes` are those of its links, which the results may not lead to.
    """

    def __init__(
        self, marks: Sequence[int], results: Iterable[torch.Tensor], nodes: Iterable[Any]
    ) -> None:
        self._marks = marks
        self.nodes = defaultdict[int, list[Any]](list)
        self.leaves = defaultdict[int, list[torch.Tensor]](list)
        """The leaves that each position reads."""
        self.scratch = defaultdict[int, int](int)
        """An estimate of the temporaries of each stretch's backward."""
        self.saved = set[int]()
        """The memory that the stretches have saved."""
        self._flows: dict[tuple[Any, int], int] = {}
        """For each tensor that gets a gradient, the last position that reads it."""
        returned = {(x.grad_fn, x.output_nr) for x in results if x.grad_fn is not None}
        self._visit([*(node for node, _ in returned), *nodes])
        self.passing = self._between(self._flows)
        """For each position, the gradients that are on their way past it."""
        is_sure = any(each.dim() == 0 and each.grad_fn is not None for each in results)
        returned -= self._flows.keys() if is_sure else set()
        self.doubtful = self._between(dict.fromkeys(returned, len(marks) - 1))
        """The same for the gradients that the results would get from the script."""

    def _position(self, node: Any) -> int:
        return bisect_right(self._marks, _torch.node_number(node)) - 1

    def _visit(self, roots: list[Any]) -> None:
        seen = set(pending := list(dict.fromkeys(roots)))
        for node in pending:
            if (position := self._position(node)) < 0:  # It was made before the step.
                continue
            only_passes_on = _torch.is_alias(node) or is_reducing(node)
            is_idle = position % 2 or only_passes_on
            self.nodes[position] += [node] * (not only_passes_on)
            made = 0
            for parent, output in node.next_functions:
                if hasattr(parent, "variable"):
                    self.leaves[position].append(parent.variable)
                elif parent is not None:
                    if self._position(parent) != position:
                        self._flows[parent, output] = max(
                            position, self._flows.get((parent, output), 0)
                        )
                    made += 0 if is_idle else _torch.gradient_bytes(parent, output)
                    if parent not in seen:
                        seen.add(parent)
                        pending.append(parent)
            if not is_idle:
                self.scratch[position] = max(self.scratch[position], 2 * made)
                held = (slot.data for slot in saved_slots(node))
                self.saved.update(map(_torch.storage_id, filter(_torch.is_dense, held)))

    def _between(self, flows: dict[tuple[Any, int], int]) -> list[int]:
        changes = [0] * (len(self._marks) + 1)
        for (node, output), last in flows.items():
            if (first := self._position(node) + 1) < last:
                size = _torch.gradient_bytes(node, output)
                changes[first] += size
                changes[last] -= size
        return list(accumulate(changes))
