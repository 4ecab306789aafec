"""Gathers that ranks planned apart are brought into one order."""

import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from functorch.compile import aot_function, nop
from splitting import as_traced
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.testing._internal.distributed.fake_pg import FakeStore

from tightfit_graph import Collectives, emit, extract, note_rereadable

OTHER = -1


def contains(merged, order):
    rest = iter(merged)
    return all(item in rest for item in order)


@pytest.mark.parametrize("seed", range(20))
def test_the_merged_order_contains_each_ranks_and_adds_only_gathers(seed):
    rng = random.Random(seed)

    def order():
        stretches = ([*rng.choices(range(4), k=rng.randint(0, 4)), OTHER] for _ in range(3))
        return [item for stretch in stretches for item in stretch]

    orders = [order() for _ in range(3)]
    merged = Collectives.merged(orders)
    assert all(contains(merged, each) for each in orders)
    assert merged.count(OTHER) == 3
    assert Collectives.merged([orders[0]] * 2) == tuple(orders[0])


@pytest.fixture
def two_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("two_ranks")
def test_a_backward_takes_part_in_a_gather_that_only_another_rank_needs():
    found = []

    def loss(first, second, x):
        for shard in first, second:
            x = x @ all_gather_tensor_autograd(shard, 0, dist.group.WORLD)
        return x.sum()

    def partition(joint, _, *, num_fwd_outputs, **__):
        note_rereadable(joint, parameters=[0, 1])
        problem = extract(joint, num_fwd_outputs=num_fwd_outputs)
        keeps, cut = as_traced(problem), problem.boundary
        gather = next(i for i, op in enumerate(problem.ops) if op.gathers)
        repeats = replace(keeps, ops=(*keeps.ops[:cut], gather, *keeps.ops[cut:]))
        graphs = [
            emit(joint, problem, s, num_fwd_outputs=num_fwd_outputs) for s in (keeps, repeats)
        ]
        found.extend([Collectives(joint), *(backward for _, backward in graphs)])
        return graphs[0]

    shards = [torch.ones(2, 4, requires_grad=True) for _ in range(2)]
    aot_function(loss, nop, partition_fn=partition)(*shards, torch.ones(3, 4, requires_grad=True))
    collectives, ours, theirs = found
    assert collectives.outline(ours) == collectives.outline(theirs)
    assert (collectives.order(ours), collectives.order(theirs)) == (
        (OTHER, OTHER),
        (0, OTHER, OTHER),
    )
    following = collectives.following(ours, collectives.order(theirs), is_backward=True)
    following.graph.lint()
    assert collectives.order(following) == collectives.order(theirs)
