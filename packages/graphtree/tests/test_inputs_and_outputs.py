"""Inputs that move, overlap or are written to, and outputs that alias or are kept."""

import pytest
import torch
from graphs import agree, batch, boxed, layer, weight

from tightfit_graphtree import wrap

LAYOUTS = {
    "transposed": lambda device: batch(device, 8, 4).t(),
    "expanded": lambda device: batch(device, 1).expand(4, 8),
    "misaligned": lambda device: torch.randn(33, device=device)[1:].view(4, 8),
    "gapped": lambda device: batch(device, 4, 16)[:, ::2],
    "windows": lambda device: torch.randn(11, device=device).unfold(0, 8, 1),
    "empty": lambda device: batch(device, 0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copied_input_keeps_its_strides_and_alignment(device, tree, layout):
    def probe(x, w):
        return [
            *layer(x, w),
            *x.stride(),
            (x.untyped_storage().data_ptr() + 4 * x.storage_offset()) % 16,
        ]

    w = batch(device, 8)
    agree(wrap(boxed(probe), tree=tree), probe, lambda: [LAYOUTS[layout](device), w])
    assert (tree.counters.recordings, tree.counters.replays) == (1, 3)


def test_rows_of_one_data_set_are_copied(device, tree):
    run, data = wrap(boxed(lambda x: [x * 2]), tree=tree), batch(device, 6)
    for row in data:
        torch.testing.assert_close(run([row]), [row * 2])
    assert (tree.counters.recordings, tree.counters.replays) == (1, 4)


@torch.no_grad()
def test_a_parameter_is_read_in_place_before_and_after_it_moves(device, tree):
    run, w = wrap(boxed(layer), tree=tree), weight(device)
    for _ in range(2):
        for _ in range(4):
            w.mul_(0.9)
            agree(run, layer, lambda: [batch(device), w], calls=1)
        assert str(tree).endswith("inputs copied 1")
        old, w.data = w.data, w.data + 1
        old.fill_(torch.nan)
    assert (tree.counters.recordings, tree.counters.replays) == (2, 5)


@torch.no_grad()
def test_a_parameter_that_moves_at_every_step_ends_up_copied(device, tree):
    run, w, old = wrap(boxed(layer), tree=tree), weight(device), []
    for _ in range(20):
        old.append(w.data)
        w.data = w.data * 0.9
        agree(run, layer, lambda: [batch(device), w], calls=1)
    assert tree.counters.recordings <= 5
    assert tree.counters.replays >= 14


@torch.no_grad()
def test_weights_in_a_closure_may_change_and_move(device, tree):
    model = torch.nn.Linear(8, 8, device=device)
    run = wrap(boxed(lambda x: [model(x)]), tree=tree)
    for _ in range(2):
        agree(run, lambda x: [model(x)], lambda: [batch(device)])
        model.weight.data = model.weight.data * 2
    assert (tree.counters.recordings, tree.counters.replays) == (2, 7)


@pytest.mark.parametrize("layout", ["transposed", "misaligned", "gapped"])
def test_a_write_to_a_copied_input_reaches_the_original(device, tree, layout):
    def bump(x):
        return [x.mul_(2) + 1]

    agree(wrap(boxed(bump), tree=tree), bump, lambda: [LAYOUTS[layout](device)])
    assert tree.counters.replays == 3


def test_autograd_learns_which_inputs_a_replay_wrote(device, tree):
    run = wrap(boxed(lambda x, y: [x.add_(y)]), tree=tree)
    for _ in range(4):
        x, y = batch(device), batch(device)
        run([x, y])
        assert (x._version, y._version) == (1, 0)
    assert tree.counters.replays == 2


def test_running_statistics_are_written_although_the_schema_hides_it(device, tree):
    def normalise(x, mean, var):
        return [torch.native_batch_norm(x, None, None, mean, var, True, 0.1, 1e-5)[0]]

    def inputs():
        return [batch(device), torch.zeros(8, device=device), torch.ones(8, device=device)]

    agree(wrap(boxed(normalise), tree=tree), normalise, inputs)
    assert tree.counters.replays == 3


def test_a_write_shows_in_an_input_only_when_the_two_overlap(device, tree):
    def write_then_read(a, b):
        a.add_(1)
        return [b * 2]

    def inputs(shift):
        base = batch(device, 8)
        return [base[:4], base[shift : shift + 4]]

    run = wrap(boxed(write_then_read), tree=tree)
    for shift in (0, 2, 4):
        agree(run, write_then_read, lambda shift=shift: inputs(shift))
    assert (tree.counters.recordings, tree.counters.replays) == (3, 11)


def test_inputs_that_were_one_tensor_may_become_two(device, tree):
    run = wrap(boxed(lambda a, b: [a - b, b]), tree=tree)
    for call in range(5):
        a = batch(device)
        b = a if call < 2 else batch(device)
        difference, same = run([a, b])
        torch.testing.assert_close(difference, a - b)
        assert same is b
        del difference
    assert tree.counters.replays == 3


def test_an_input_addressed_through_its_storage_is_never_copied(device, tree):
    def before(x):
        return [x.as_strided((8,), (1,), 0) + x]

    run, bases = wrap(boxed(before), tree=tree), [batch(device), batch(device)]
    for base in bases * 3:
        torch.testing.assert_close(run([base[1]]), [base[0] + base[1]])
    assert tree.counters.replays == 3


def test_outputs_alias_inputs_and_each_other_as_they_do_in_eager(device, tree):
    def aliases(x):
        h = x.sin()
        return x, x[1:3], x.view(torch.int32), h, h, h.t()[2:]

    run = wrap(boxed(aliases), tree=tree)
    for _ in range(4):
        x = batch(device)
        outputs = run([x])
        assert type(outputs) is tuple
        assert outputs[0] is x
        assert outputs[3] is outputs[4]
        torch.testing.assert_close(outputs, aliases(x))
        assert outputs[1].data_ptr() == x[1].data_ptr()
        assert outputs[2].data_ptr() == x.data_ptr()
        assert outputs[5].untyped_storage() is outputs[3].untyped_storage()
        del outputs
    assert tree.counters.replays == 2


def test_a_view_of_an_earlier_output_keeps_it_alive(device, tree):
    first = wrap(boxed(lambda x: [x.sin()]), tree=tree)
    second = wrap(boxed(lambda h: [h[1], h.cos()]), tree=tree)
    kept = []
    for _ in range(6):
        x = batch(device)
        kept = [*kept[-1:], (second(first([x]))[0], x[1].sin())]
        for got, want in kept:
            torch.testing.assert_close(got, want)
        del got
    assert tree.counters.replays >= 2


def test_outputs_may_be_nested_empty_or_no_tensors(device, tree):
    def assorted(x, n):
        return {"size": (n + x.shape[0], 0.5, None), "tensors": [x[:0] * 2, x.sum()]}

    agree(wrap(boxed(assorted), tree=tree), assorted, lambda: [batch(device), 3])
    assert tree.counters.replays == 3


def test_each_output_has_a_version_of_its_own(device, tree):
    run, x = wrap(boxed(lambda x: [x.sin(), x.cos()]), tree=tree), batch(device)
    for _ in range(3):
        sine, cosine = run([x])
        version = cosine._version
        sine.add_(1)
        assert cosine._version == version
        del sine, cosine
    assert tree.counters.replays == 1


def test_an_output_may_be_the_next_input(device, tree):
    run = wrap(boxed(lambda x: [x.sin() + 1]), tree=tree)
    ours = theirs = batch(device)
    for _ in range(12):
        (ours,), theirs = run([ours]), theirs.sin() + 1
    torch.testing.assert_close(ours, theirs)
    assert tree.counters.replays >= 8


def test_holding_the_last_output_takes_one_sibling(device, tree):
    run, w, held = wrap(boxed(layer), tree=tree), batch(device, 8), []
    for _ in range(12):
        x = batch(device)
        held = [*held[-1:], (run([x, w]), layer(x, w))]
        torch.testing.assert_close(*zip(*held, strict=True))
        del held[:-1]
    assert (tree.counters.recordings, tree.counters.replays) == (2, 9)


def test_keeping_every_output_stops_recording_and_overwrites_none(device, tree):
    run, w = wrap(boxed(layer), tree=tree), batch(device, 8)
    batches = [batch(device) for _ in range(40)]
    kept = [run([x, w])[0][1:] for x in batches]
    torch.testing.assert_close(kept, [layer(x, w)[0][1:] for x in batches])
    assert (tree.counters.recordings, tree.counters.replays) == (5, 34)


def test_keeping_every_loss_takes_no_sibling(device, tree):
    run = wrap(boxed(lambda x: [x.square().mean()]), tree=tree)
    batches = [batch(device) for _ in range(10)]
    losses = [run([x])[0] for x in batches]
    torch.testing.assert_close(losses, [x.square().mean() for x in batches])
    assert (tree.counters.recordings, tree.counters.replays) == (1, 8)
