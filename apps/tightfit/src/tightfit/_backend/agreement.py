"""Ranks compare their plans each time they enter a graph that gathers parameters.

They are about to communicate there anyway, and each has finished planning by then. So planning
waits for nobody, and ranks may compile at different steps.
"""

import copy
import hashlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.unused import CompileGraph
from tightfit_graph import Collectives
from tightfit_remat import BudgetError, ScheduleError

_REFUSED = -1  # in place of a digest, which is never negative


def agreeing(
    graph: GraphModule,
    inputs: Sequence[Any],
    compile_graph: CompileGraph,
    collectives: Collectives,
    is_backward: bool,
) -> Any:
    """Returns a boxed call of `graph`, or of a copy that also joins the other ranks' gathers."""
    if collectives.group is None:
        return compile_graph(graph, inputs)
    peers, own = _Peers(collectives.group), collectives.order(graph)
    summary = [_digest((is_backward, collectives.outline(graph))), _digest(own), len(own)]
    pristine = GraphModule(graph, copy.deepcopy(graph.graph))
    resume = _torch.compile_context()
    compiled_for = {own: compile_graph(graph, inputs)}
    merged: dict[tuple[tuple[int, ...], ...], tuple[int, ...]] = {}

    def agreed_order() -> tuple[int, ...]:
        summaries = peers.exchange(summary)
        if all(other == summary for other in summaries):
            return own
        peers.insist_on(summaries, "backward" if is_backward else "forward")
        lengths = [length for *_, length in summaries]
        padded = peers.exchange([*own, *[0] * (max(lengths) - len(own))])
        orders = tuple(tuple(order[:n]) for order, n in zip(padded, lengths, strict=True))
        if orders not in merged:
            merged[orders] = collectives.merged(orders)
        return merged[orders]

    def run(given: list[Any]) -> Any:
        if (order := agreed_order()) not in compiled_for:
            with resume():
                following = collectives.following(pristine, order, is_backward)
                compiled_for[order] = compile_graph(following, inputs)
        return compiled_for[order](given)

    return _torch.as_boxed(run)


def refuse(collectives: Collectives, error: BudgetError) -> None:
    """Tells the ranks that are entering this graph that this one has refused. It does not wait."""
    if collectives.group is not None:
        with _torch.real_tensors():
            _Peers(collectives.group).post([_REFUSED, error.floor, 0])


def warn_of_nothing_sharded() -> None:
    warnings.warn(
        "remat.regather is 'always', but no compiled graph has a sharded parameter, so it changes "
        "nothing. Shard the model, give tightfit.partitioner its `sharded` inputs, or remove "
        "the key.",
        stacklevel=2,
    )


class _Peers:
    def __init__(self, group_name: str) -> None:
        self._name = group_name

    def exchange(self, numbers: list[int]) -> list[list[int]]:
        """Returns every rank's numbers. Each rank must give equally many."""
        received, work = self.post(numbers)
        work.wait()
        rows: list[list[int]] = torch.stack(received).tolist()
        return rows

    def insist_on(self, summaries: list[list[int]], side: str) -> None:
        """Raises on every rank, unless the graphs differ only in their gathers."""
        ranks = dist.get_process_group_ranks(_torch.process_group(self._name))
        for rank, (outline, floor, _) in zip(ranks, summaries, strict=True):
            if outline == _REFUSED:
                cause = f"Rank {rank} cannot fit this step, so no rank can go on."
                raise BudgetError(floor, causes=(cause,), subject=f"The step on rank {rank}")
        for rank, (outline, *_) in zip(ranks, summaries, strict=True):
            if outline != summaries[0][0]:
                raise ScheduleError(
                    f"Ranks {ranks[0]} and {rank} disagree: entering a {side} graph, they have "
                    "different sharded parameters or collectives, and would wait for ever. "
                    "Every rank must run the same model along the same path, compiled alike."
                )

    def post(self, numbers: list[int]) -> tuple[list[torch.Tensor], Any]:
        group = _torch.process_group(self._name)
        mine = torch.tensor(numbers, dtype=torch.int64, device=_torch.cheapest_device(group))
        received = [torch.empty_like(mine) for _ in range(group.size())]
        return received, dist.all_gather(received, mine, group, async_op=True)


def _digest(what: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(what).encode()).digest()[:7])
