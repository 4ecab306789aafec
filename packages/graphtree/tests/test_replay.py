"""Warming up, recording, replaying and branching."""

import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from graphs import agree, batch, boxed, layer

from tightfit_graphtree import Tree, UncapturedWarning, wrap


def test_python_runs_to_warm_up_and_to_record_and_never_again(device, tree):
    function, w = boxed(layer), batch(device, 8)
    agree(wrap(function, tree=tree), layer, lambda: [batch(device), w], calls=6)
    counters = tree.counters
    assert (counters.warmups, counters.recordings, counters.replays) == (1, 1, 4)
    assert function.calls == 2


def test_every_kind_of_call_empties_its_list(device):
    run = wrap(lambda inputs: [inputs[0] + 1])
    for _ in range(3):
        inputs = [batch(device)]
        run(inputs)
        assert inputs == []
    assert run.tree.counters.replays == 1


def test_a_capture_runs_nothing_so_each_call_has_its_effect_once(device, tree):
    run, count = wrap(boxed(lambda n: [n.add_(1) * 1]), tree=tree), torch.zeros(1, device=device)
    assert [run([count])[0].item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert tree.counters.replays == 3


def test_library_operators_with_several_results_replay(device, tree):
    def mixed(x, kernel):
        y = torch.nn.functional.conv2d(x, kernel, padding=1)
        y = torch.nn.functional.scaled_dot_product_attention(y, y, y)
        top, where = y.max(-1)
        ramp = torch.arange(8, device=x.device) + torch.full((8,), 0.5, device=x.device)
        return [torch.cat([top, ramp.expand_as(top)]), y[:, :, where[0, 0]].to(torch.float64)]

    def inputs():
        return [torch.randn(2, 2, 8, 8, device=device), torch.randn(2, 2, 3, 3, device=device)]

    agree(wrap(boxed(mixed), tree=tree), mixed, inputs)
    assert tree.counters.replays == 3


def test_a_literal_that_is_written_to_starts_afresh_at_each_replay(tree):
    def shifted(x):
        return [torch.tensor([1.0, 2.0]).add_(x)]

    agree(wrap(boxed(shifted), tree=tree), shifted, lambda: [torch.randn(2)])
    assert tree.counters.replays == 3


def test_each_integer_and_each_shape_has_its_own_recording(device, tree):
    run = wrap(boxed(lambda n, x: [x * n]), tree=tree)
    for _, n, rows in itertools.product(range(3), (2, 3), (4, 5)):
        x = batch(device, rows)
        torch.testing.assert_close(run([n, x]), [x * n])
    assert (tree.counters.recordings, tree.counters.replays) == (4, 4)


def test_only_shapes_that_recur_are_recorded(device, tree):
    run = wrap(boxed(lambda x: [x + 1]), tree=tree)
    for rows in range(1, 400):
        run([batch(device, rows)])
    assert (tree.counters.recordings, tree.counters.arena_bytes) == (0, 0)
    for _ in range(4):
        run([batch(device, 500)])
    assert (tree.counters.recordings, tree.counters.replays) == (1, 1)


def test_shapes_past_the_default_cap_run_uncaptured(device, tree):
    run = wrap(boxed(lambda x: [x + 1]), tree=tree)

    def sweep():
        for _, rows in itertools.product(range(3), range(1, 12)):
            x = batch(device, rows)
            torch.testing.assert_close(run([x]), [x + 1])

    with pytest.warns(UncapturedWarning, match="8 of its shapes") as caught:
        sweep()
    assert (len(caught), tree.counters.recordings, tree.counters.replays) == (1, 8, 8)


def branches(tree):
    stem = wrap(boxed(lambda x: [x.sin()]), tree=tree, name="stem")
    left = wrap(boxed(lambda h: [h.repeat(64, 1).cos().sum(0)]), tree=tree, name="left")
    right = wrap(boxed(lambda h: [h.repeat(96, 1).exp().sum(0)]), tree=tree, name="right")

    def step(x, path):
        tree.mark_step()
        (h,) = stem([x])
        if path == "exit":
            return torch.testing.assert_close(h, x.sin())
        want = x.sin().cos().sum(0) * 64 if path == "left" else x.sin().exp().sum(0) * 96
        (y,) = (left if path == "left" else right)([h])
        return torch.testing.assert_close(y, want, rtol=1e-4, atol=1e-3)

    return step


def test_branches_and_early_exits_share_a_stem_and_print_as_a_tree(device, tree):
    step = branches(tree)
    for _, path in itertools.product(range(4), ("right", "left", "exit")):
        step(batch(device), path)
    assert [line.partition(", bytes")[0] for line in str(tree).splitlines()[1:]] == [
        "#1 stem: replays 10",
        "  #2 right: replays 2",
        "  #3 left: replays 2",
    ]


def test_alternative_paths_cost_their_maximum(device):
    def arena(paths):
        tree = Tree()
        step = branches(tree)
        for path in paths:
            step(batch(device, 16, 64), path)
        before = tree.counters
        for path in set(paths):
            step(batch(device, 16, 64), path)
        assert tree.counters.replays == before.replays + 2 * len(set(paths))
        return tree.counters.arena_bytes

    both = arena(["left"] * 3 + ["right", "left"] * 4)  # the smaller first, so it must be regrown
    assert arena(["left"] * 3) < both <= 1.02 * arena(["right"] * 3)


@pytest.mark.physical("the numbers of a captured draw")
def test_random_operators_advance_and_repeat_after_reseeding(device, tree):
    def noisy(x):
        return [torch.nn.functional.dropout(x, 0.5) + torch.rand_like(x)]

    run, x = wrap(boxed(noisy), tree=tree), batch(device, 16)

    def draws(function):
        torch.manual_seed(7)
        return torch.stack([function([x])[0].clone() for _ in range(4)])

    first = draws(run)
    assert len(first.unique(dim=0)) == 4
    assert torch.equal(first, draws(run))
    assert torch.equal(first, draws(boxed(noisy)))
    assert tree.counters.replays == 6


@pytest.mark.physical("the numbers of a captured draw")
def test_a_generator_given_as_input_is_followed(device, tree):
    def draw(x, generator):
        return [x + torch.rand(x.shape, generator=generator, device=x.device)]

    run, x = wrap(boxed(draw), tree=tree), batch(device)
    ours, theirs = (torch.Generator(device).manual_seed(3) for _ in range(2))
    for _ in range(4):
        torch.testing.assert_close(run([x, ours]), draw(x, theirs))
    assert tree.counters.replays == 2


def test_autocast_and_inference_mode_get_recordings_of_their_own(device, tree):
    run, w = wrap(boxed(layer), tree=tree), batch(device, 8)
    for _ in range(3):
        with torch.inference_mode():
            agree(run, layer, lambda: [batch(device), w], calls=1)
        with torch.autocast(device.type, torch.bfloat16):
            agree(run, layer, lambda: [batch(device), w], calls=1)
        agree(run, layer, lambda: [batch(device), w], calls=1)
    assert (tree.counters.recordings, tree.counters.replays) == (3, 3)


def test_threads_share_a_tree(device, tree):
    run, w, start = wrap(boxed(layer), tree=tree), batch(device, 8), threading.Barrier(3)

    # Torch 2.11 lets no thread draw on a card while another one captures.
    batches = [[batch(device) for _ in range(40)] for _ in range(3)]

    def work(own):
        start.wait()
        for x in own:
            torch.testing.assert_close(run([x, w]), layer(x, w))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, batches))
    assert tree.counters.replays > 100


def test_a_wrapped_callable_inside_another_becomes_part_of_it(device, tree):
    inner = wrap(boxed(layer), tree=tree)
    outer = wrap(boxed(lambda x, w: [inner([x, w])[0] + 1]), tree=tree)
    agree(outer, lambda x, w: [layer(x, w)[0] + 1], lambda: [batch(device), batch(device, 8)])
    assert (tree.counters.recordings, tree.counters.replays) == (1, 3)


def segments(tree):
    arenas = tree._recorder.arenas.values()
    return [weakref.ref(each.untyped_storage()) for arena in arenas for each in arena.segments]


def test_reset_frees_everything_but_what_the_caller_holds(device, tree):
    run, x, w = wrap(boxed(layer), tree=tree), batch(device), batch(device, 8)
    agree(run, layer, lambda: [x, w])
    held, memory = run([x, w]), segments(tree)
    tree.reset()
    assert tree.counters == Tree().counters
    agree(run, layer, lambda: [batch(device), w])
    assert tree.counters.replays == 3
    torch.testing.assert_close(held, layer(x, w))
    del held
    assert [each() for each in memory] == [None]


def test_the_arena_goes_with_the_last_callable_and_needs_no_collector(device):
    run = wrap(boxed(layer))
    agree(run, layer, lambda: [batch(device), batch(device, 8)])
    memory = segments(run.tree)
    gc.disable()
    try:
        del run
        assert [each() for each in memory] == [None]
    finally:
        gc.enable()


def test_an_error_in_the_callable_reaches_the_caller_and_spoils_nothing(device, tree):
    run = wrap(boxed(layer), tree=tree)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        run([batch(device), batch(device)])
    agree(run, layer, lambda: [batch(device), batch(device, 8)])
    assert tree.counters.replays == 3


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: Tree(max_bytes=0), ValueError, "max_bytes=0 is not a whole number above 0"),
        (lambda: Tree(max_shapes=1.5), ValueError, "max_shapes=1.5"),
        (lambda: wrap(tuple, role="train"), ValueError, "forward, backward, inference"),
        (lambda: wrap(3), TypeError, "3 is not callable"),
        (lambda: wrap(tuple)(torch.ones(2)), TypeError, r"Call it as f\(\[x, y\]\)"),
    ],
)
def test_misuse_is_explained(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()
