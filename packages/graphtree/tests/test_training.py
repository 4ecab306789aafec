"""Training loops over graphed blocks, with no `mark_step` and no clone."""

import gc

import pytest
import torch
from graphs import batch, eager_block, graphed_block, weight
from torch.utils.checkpoint import checkpoint

from tightfit_graphtree import Tree


def loss_of(block, x, weights):
    for w in weights:
        x = block(x, w)
    return x.square().mean()


def plain(block, batches, weights, optimizer):
    optimizer.zero_grad()
    loss_of(block, batches[0], weights).backward()


def zero_grad_after_forward(block, batches, weights, optimizer):
    loss = loss_of(block, batches[0], weights)
    optimizer.zero_grad()
    loss.backward()


def zero_grad_in_place(block, batches, weights, optimizer):
    optimizer.zero_grad(set_to_none=False)
    loss_of(block, batches[0], weights).backward()


def accumulation(block, batches, weights, optimizer):
    optimizer.zero_grad()
    for x in batches:
        loss_of(block, x, weights).backward()


def pending_forwards(block, batches, weights, optimizer):
    optimizer.zero_grad()
    losses = [loss_of(block, x, weights) for x in batches]
    for index in (1, 0, 2):
        losses[index].backward()


def retain_graph(block, batches, weights, optimizer):
    optimizer.zero_grad()
    loss = loss_of(block, batches[0], weights)
    loss.backward(retain_graph=True)
    (loss * 3).backward()


def abandoned_forward(block, batches, weights, optimizer):
    loss_of(block, batches[1], weights)
    plain(block, batches, weights, optimizer)


def checkpointed(reentrant):
    def step(block, batches, weights, optimizer):
        def recomputed(x, w):
            return checkpoint(block, x, w, use_reentrant=reentrant)

        plain(recomputed, batches, weights, optimizer)

    step.__name__ = f"checkpoint_reentrant_{reentrant}"
    return step


LOOPS = [
    plain,
    zero_grad_after_forward,
    zero_grad_in_place,
    accumulation,
    pending_forwards,
    retain_graph,
    abandoned_forward,
    checkpointed(True),
    checkpointed(False),
]


def trainer(loop, block, device, layers=2):
    torch.manual_seed(0)
    weights = [weight(device) for _ in range(layers)]
    optimizer = torch.optim.SGD(weights, lr=0.1)

    def step(seed):
        torch.manual_seed(seed)
        loop(block, [batch(device) for _ in range(3)], weights, optimizer)
        optimizer.step()
        return [(w.detach().clone(), w.grad.clone()) for w in weights]

    return step


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_the_loop_matches_eager_and_settles_into_replays(device, tree, loop):
    ours, theirs = trainer(loop, graphed_block(tree), device), trainer(loop, eager_block, device)
    for seed in range(12):
        if seed == 8:
            settled = tree.counters
        torch.testing.assert_close(ours(seed), theirs(seed))
    counters = tree.counters
    assert (counters.warmups, counters.recordings) == (settled.warmups, settled.recordings)
    assert counters.uncaptured == 0
    assert counters.replays >= settled.replays + 4 * 4


def test_one_block_serves_more_layers_than_there_may_be_siblings(device, tree):
    ours = trainer(plain, graphed_block(tree), device, layers=12)
    theirs = trainer(plain, eager_block, device, layers=12)
    for seed in range(3):
        torch.testing.assert_close(ours(seed), theirs(seed))
    counters = tree.counters
    assert (counters.warmups, counters.recordings, counters.replays) == (24, 24, 24)


def test_a_thousand_steady_steps_add_no_recording_and_no_memory(device):
    tree = Tree()
    step = trainer(plain, graphed_block(tree), device, layers=1)

    def held():
        gc.collect()  # Or what earlier tests left could be freed between two readings.
        on_gpu = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        leases = sum(len(arena.live()) for arena in tree._recorder.arenas.values())
        return tree.counters.recordings, tree.counters.arena_bytes, on_gpu, leases

    for seed in range(4):
        step(seed)
    before, replays = held(), tree.counters.replays
    for seed in range(1000):
        step(seed)
    assert held() == before
    assert tree.counters.replays == replays + 2000
