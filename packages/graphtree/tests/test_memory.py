"""The layout's size, the byte limit, and the debug mode."""

import itertools
import random

import pytest
import torch
from graphs import agree, batch, boxed, eager_block, graphed_block, layer, weight
from torch.profiler import ProfilerActivity, profile

from tightfit_graphtree import Tree, UncapturedWarning, wrap
from tightfit_graphtree._memory.packing import BEYOND, Block, collides, pack

WIDTH, ROWS, LAYERS = 32, 1024, 6


def peak(work, device):
    """The most bytes that torch's allocator held during `work`, above what it held before."""
    if device.type == "cuda":
        (batch(device) @ batch(device, 8)).sum().item()
        torch._C._cuda_clearCublasWorkspaces()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    events = [each for each in run.profiler.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate((each.nbytes() for each in events), initial=0))


def training(block, device, rows):
    torch.manual_seed(0)
    weights = [weight(device, WIDTH) for _ in range(LAYERS)]
    batches, grads = [batch(device, count, WIDTH) for count in rows], []

    def work():
        for x in batches:
            for w in weights:
                x = block(x, w)
            grads.append([each.sum() for each in torch.autograd.grad(x.sum(), weights)])

    return work, grads


def unrecorded(device):
    """The peak of the same callables when nothing is recorded."""
    with pytest.warns(UncapturedWarning):
        return peak(training(graphed_block(Tree(max_bytes=1)), device, [ROWS] * 2)[0], device)


def test_forward_and_backward_share_one_segment_no_larger_than_their_peak(device):
    tree = Tree()
    training(graphed_block(tree), device, [ROWS] * 4)[0]()
    assert tree.counters.replays == 2 * 2 * LAYERS
    assert len(next(iter(tree._recorder.arenas.values())).segments) == 1
    assert tree.counters.arena_bytes <= 1.05 * unrecorded(device)


def test_a_new_shape_warms_up_inside_the_arena_under_a_limit(device):
    limit = int(1.25 * unrecorded(device))
    tree, rows = Tree(max_bytes=limit), [ROWS] * 3 + [ROWS - 8] * 3 + [ROWS - 16, ROWS]
    work, grads = training(graphed_block(tree), device, rows)
    assert peak(work, device) <= limit
    assert tree.counters.replays == 3 * 2 * LAYERS
    reference, wanted = training(eager_block, device, rows)
    reference()
    torch.testing.assert_close(grads, wanted, rtol=1e-3, atol=1e-3)


def test_a_step_that_would_pass_the_limit_allocates_no_arena(device):
    tree = Tree(max_bytes=10 * ROWS * WIDTH * 4)
    with pytest.warns(UncapturedWarning, match=f"limit of {tree.max_bytes} bytes") as caught:
        training(graphed_block(tree), device, [ROWS] * 7)[0]()
    assert (len(caught), tree.counters.arena_bytes, tree.counters.recordings) == (1, 0, 0)
    assert tree.counters.uncaptured == 6 * 2 * LAYERS


def test_an_opaque_callable_is_not_recorded_under_a_limit(device):
    run = wrap(boxed(layer), tree=Tree(max_bytes=2**30), opaque=True)
    with pytest.warns(UncapturedWarning, match="opaque"):
        agree(run, layer, lambda: [batch(device), batch(device, 8)])
    assert run.tree.counters.recordings == 0


@pytest.mark.parametrize("debug", [False, True])
def test_debug_mode_poisons_an_output_once_it_is_dead(device, debug):
    tree = Tree(debug=debug)
    both = wrap(boxed(lambda x: [x.sin(), x.cos()]), tree=tree)
    other = wrap(boxed(lambda x: [x.add_(1)]), tree=tree)
    x = batch(device)
    for run in (other, other, both, both):
        run([x])
    dead, alive = both([x])
    address, want = dead.data_ptr(), x.cos()
    del dead
    other([x])
    (segment,) = next(iter(tree._recorder.arenas.values())).segments
    left = segment[address - segment.data_ptr() :][: x.nbytes].view(torch.float32)
    assert left.isnan().all() == debug
    torch.testing.assert_close(alive, want)


def test_the_audit_finds_two_tensors_in_one_place(device, tree):
    run, x = wrap(boxed(lambda x: [x.sin()]), tree=tree), batch(device)
    run([x])
    (held,) = run([x])
    (arena,) = tree._recorder.arenas.values()
    arena.audit()
    intruder = arena.lease(held.data_ptr() + 4, 4, None, 0, 0)
    with pytest.raises(RuntimeError, match=f"{intruder.data_ptr():#x} overlap"):
        arena.audit()


@pytest.mark.parametrize("seed", range(20))
def test_packed_blocks_stay_inside_segments_and_never_meet(seed):
    rng = random.Random(seed)
    births = [rng.randrange(30) for _ in range(40)]
    blocks = [Block(64 * rng.randint(1, 9), born, born + rng.randint(1, 12)) for born in births]
    segments = [(4096, 5120), (5120, 5632), (8192, 9216)]
    placed = [(4096 + 256, Block(128)), (8192, Block(512, died=10))]
    for address, block in zip(pack(blocks, placed, segments), blocks, strict=True):
        inside = any(start <= address <= stop - block.nbytes for start, stop in segments)
        assert inside or address >= BEYOND
        assert not collides(address, block, placed)
        placed.append((address, block))
