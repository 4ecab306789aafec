"""The constraints on each call of a joint graph: what it reads, where it runs, and how often."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, Literal

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import gathers as _gathers
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.kernels import label, launch_of
from tightfit_graph._fx.repeating import is_replayable
from tightfit_graph._fx.values import Values

Side = Literal["forward", "backward", "either"]

_CHOOSING = frozenset(
    f"aten.{name}" for name in ("topk", "sort", "argsort", "argmax", "argmin", "max", "min")
)


class Rules:
    """The constraints of one graph. Storages are numbered as `Values.roots`, then one per write."""

    def __init__(
        self, graph: Graph, values: Values, num_fwd_outputs: int, run_once: Collection[str] = ()
    ) -> None:
        self._values, self._run_once = values, run_once
        self._traced = _nodes.traced_sides(graph)
        self.root = list(range(len(values.roots)))
        self.reads: dict[Node, tuple[int, ...]] = {}
        self.makes: dict[Node, tuple[int, ...]] = {}
        self.overwrites: dict[Node, tuple[int, ...]] = {}
        self.written_inputs: dict[str, set[int]] = {"forward": set(), "backward": set()}
        self._number_writes(_nodes.results(graph), num_fwd_outputs)
        self._maker = {storage: node for node in values.calls for storage in self.makes[node]}
        self._readers = defaultdict[int, list[Node]](list)
        for node in values.calls:
            for storage in self.reads[node]:
                self._readers[storage].append(node)
        self._changing = {s for written in self.overwrites.values() for s in written}
        self._changing -= self.written_inputs["forward"]  # Backward reads snapshots of these.
        self._changing.update(range(len(values.roots), len(self.root)))
        self.once = {node: why for node in values.calls if (why := self._why_once(node))}
        self.random = {node for node in values.calls if self._draws(node)}
        self._written_after_forward = _torch.inputs_written_after_forward(graph)
        self.gathers = _gathers.find(graph, self._may_repeat)
        self.side = self._sides()
        self.forward, self.backward = self._orders()

    def tag(self, node: Node) -> Literal["save", "recompute"] | None:
        asked = _torch.checkpoint_tag(node)
        if asked == "MUST_SAVE":
            return "save"
        if not asked.endswith("RECOMPUTE") or self.side[node] == "backward":
            return None
        if node in self.once:
            # Sizes and Inductor's seeds inherit a region's tag, but are not the user's values.
            is_ours = not _work.tensors(_nodes.value(node)) or "seeds" in _nodes.name(node.target)
            return "recompute" if asked == "MUST_RECOMPUTE" and not is_ours else None
        # A checkpointed region's outputs may be saved, since the next region starts from them.
        region = _torch.checkpoint_region(node)
        for storage in self.makes[node]:
            readers = [r for r in self._readers[storage] if self._traced[r] == "forward"]
            if any(_torch.checkpoint_region(r) != region for r in readers if self.makes[r]):
                return None
        return None if set(self.makes[node]) & set(self.outputs) else "recompute"

    def feeds_checkpoint(self, node: Node) -> bool:
        """True if the node's result is an input of a checkpointed region."""
        region = _torch.checkpoint_region(node)
        readers = (r for storage in self.makes[node] for r in self._readers[storage])
        return self._traced[node] == "forward" and any(
            self.tag(reader) == "recompute" and _torch.checkpoint_region(reader) != region
            for reader in readers
            if self._traced[reader] == "forward"
        )

    def _number_writes(self, results: list[Any], num_fwd_outputs: int) -> None:
        values = self._values
        latest: dict[int, int] = {}
        after_forward: dict[int, int] = {}
        for node in values.calls:
            targets = list(dict.fromkeys(values.held_by(_torch.written(node))))
            inputs = {root for root in targets if values.roots[root].node.op == "placeholder"}
            self.reads[node] = tuple(
                latest.get(r, r) for r in values.reads(node) if r not in inputs
            )
            self.makes[node] = tuple(values.made[node])
            if targets:
                self.overwrites[node] = tuple(latest.get(root, root) for root in targets)
                self.written_inputs[self._traced[node]] |= inputs
            for root in targets:
                latest[root] = len(self.root)
                if self._traced[node] == "forward":
                    after_forward[root] = len(self.root)
                self.makes[node] += (len(self.root),)
                self.root.append(root)

        def final(nodes: list[Any], version: dict[int, int]) -> tuple[int, ...]:
            roots = (r for node in nodes if isinstance(node, Node) for r in values.needs[node])
            return tuple(dict.fromkeys(version.get(root, root) for root in roots))

        self.outputs = final(results[:num_fwd_outputs], after_forward)
        self.gradients = final(results[num_fwd_outputs:], latest)

    def _why_once(self, node: Node) -> str | None:
        asked = _torch.checkpoint_tag(node)
        results = _torch.tree_leaves(_nodes.value(node))
        if _nodes.is_collective(node):
            return None if asked.endswith("RECOMPUTE") else "it is a collective"
        if _nodes.is_effect(node):
            return "it has an effect"
        if _torch.binds_symbols(node):
            return "the data decides the size of its result"
        if not any(isinstance(result, torch.Tensor) for result in results):
            return "its result is not a tensor"
        if not self._changing.isdisjoint((*self.reads[node], *self.makes[node])):
            return "it touches a tensor that is written in place"
        if self._addresses_an_input(node):
            return "it depends on where an input lies in memory"
        if asked == "MUST_SAVE":
            return "it is tagged MUST_SAVE"
        if _nodes.is_random(node) and not is_replayable(node):
            return "it draws random numbers that cannot be replayed"
        if label(node) in self._run_once:
            return "it is listed in run_once"
        if (why := _nodes.doubt(node)) and not _nodes.is_checkpointed(node):
            return why
        if _nodes.is_opaque(node) and not is_replayable(node):
            return "it is opaque, and may not give the same result twice"
        if _chooses(node) and asked != "MUST_RECOMPUTE":
            return "it chooses among numbers, which a second run may round otherwise"
        return None

    def _may_repeat(self, node: Node) -> bool:
        """True if a node on the way to a gather gives the same result whenever it runs."""
        written = self.written_inputs["forward"] | self.written_inputs["backward"]
        if not self._changing.isdisjoint(self._values.needs[node]):
            return False
        if not written.isdisjoint(self._values.reads(node)):
            return False
        if not self._written_after_forward.isdisjoint(node.all_input_nodes):
            return False
        if _nodes.is_collective(node):
            return _torch.checkpoint_tag(node) != "MUST_SAVE"
        return node not in self.once and node not in self.random

    def _addresses_an_input(self, node: Node) -> bool:
        values = self._values
        is_direct = "as_strided" in _nodes.name(node.target)
        direct = [arg for arg in node.all_input_nodes if is_direct or arg in values.addressed]
        return any(values.roots[root].node.op == "placeholder" for root in values.held_by(direct))

    def _draws(self, node: Node) -> bool:
        if node in self.once or _nodes.is_collective(node):
            return False
        return _nodes.is_random(node) or _nodes.is_opaque(node)

    def _sides(self) -> dict[Node, Side]:
        roots = enumerate(self._values.roots)
        late = {index for index, root in roots if _nodes.is_backward_input(root.node)}
        checkpointed = {
            storage
            for storage, maker in self._maker.items()
            if _torch.checkpoint_tag(maker).endswith("RECOMPUTE") and maker not in self.once
        }
        side: dict[Node, Side] = {}
        wanted = list(self.outputs)
        for node in self._values.calls:
            is_fixed = node in self.once or node in self.random
            stays_late = self._traced[node] == "backward" and not _nodes.is_size_query(node)
            # Moved to forward, it would save a result derived from a checkpointed value.
            is_fixed |= stays_late and not checkpointed.isdisjoint(self.reads[node])
            if (is_fixed and stays_late) or not late.isdisjoint(self.reads[node]):
                side[node] = "backward"
                late.update(self.makes[node])
            elif is_fixed:
                side[node] = "forward"
                wanted += self.reads[node]
            else:
                side[node] = "either"
        if clash := [self._values.roots[self.root[s]].node.name for s in self.outputs if s in late]:
            raise ValueError(
                f"The forward output {clash[0]} depends on the backward, which happens when a "
                "backward writes to a tensor that the forward returned. Return a clone of it."
            )
        while wanted:
            maker = self._maker.get(wanted.pop())
            if maker is not None and side[maker] == "either":
                side[maker] = "forward"
                wanted += self.reads[maker]
        return side

    def _orders(self) -> tuple[list[Node], list[Node]]:
        """Returns each side in traced order, with size queries early so that they pin no tensor."""
        forward: list[Node] = []
        backward: list[Node] = []
        late: set[int] = set()
        for node in self._with_sizes_first(self._values.calls):
            side = self.side[node]
            if side == "either" and late.isdisjoint(self.reads[node]):
                side = self._traced[node]
            if side == "forward":
                forward.append(node)
            else:
                backward.append(node)
                late.update(self.makes[node])
        return forward, backward

    def _with_sizes_first(self, calls: list[Node]) -> list[Node]:
        position = {node: index for index, node in enumerate(calls)}

        def rank(node: Node) -> tuple[int, int]:
            if not _nodes.is_size_query(node):
                return position[node], 0
            makers = (self._maker[s] for s in self.reads[node] if s in self._maker)
            return max((rank(maker)[0] for maker in makers), default=-1), position[node] + 1

        return sorted(calls, key=rank)


def _chooses(node: Node) -> bool:
    """True if the op picks indices from floats, as a router does. Backward needs the same ones."""
    if launch_of(node):
        has_floats = any(map(torch.is_floating_point, _work.operands(node)))
        may_choose = has_floats and not _nodes.is_checkpointed(node)
    else:
        is_listed = _nodes.name(node.target) in _CHOOSING
        may_choose = is_listed and _work.operands(node)[0].is_floating_point()
    results = _work.tensors(_nodes.value(node))
    return may_choose and not all(each.is_floating_point() for each in results)
