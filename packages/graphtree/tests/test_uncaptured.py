"""What cannot be recorded runs as it is, with one warning; hidden kernels are noticed."""

import ctypes
import itertools

import pytest
import torch
from graphs import agree, batch, boxed, layer, weight
from torch.utils.flop_counter import FlopCounterMode

from tightfit_graphtree import Tree, UncapturedWarning, wrap

REFUSED = {
    "_local_scalar_dense.* wait for a tensor's value": lambda x: [x * x.sum().item()],
    "Tensor.tolist makes the host wait": lambda x: [x * x.tolist()[0][0]],
    "nonzero.* wait for the size": lambda x: [(x > 0).nonzero()],
    "index.* wait for the size": lambda x: [x[x > 0]],
    "resize_.* replaces a tensor's memory": lambda x: [x.clone().resize_(64)[:32]],
    "changes the shape of an input": lambda x: [x.t_() + 1],
    "resizes its out= argument": lambda x: [torch.sin(x, out=x.new_empty(0))],
    "tensor_split makes the host wait": lambda x: x.tensor_split(x[0, :1].long().abs().cpu()),
    "sets the state of a random": lambda x: [(torch.manual_seed(9), torch.rand_like(x))[1]],
    "conjugate": lambda x: [torch.complex(x, x).conj().imag * 2],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_it_runs_uncaptured_with_one_warning_that_says_why(device, tree, reason):
    run = wrap(boxed(REFUSED[reason]), tree=tree, name="block")
    with pytest.warns(UncapturedWarning, match=f"^block runs uncaptured.*{reason}") as caught:
        agree(run, REFUSED[reason], lambda: [batch(device)])
    assert (len(caught), tree.counters.recordings, tree.counters.uncaptured) == (1, 0, 4)


def test_a_second_device_is_refused(device, tree):
    other = "meta" if device.type == "cpu" else "cpu"
    run, x = wrap(boxed(lambda x, y: [x + 1, y + 1]), tree=tree), batch(device)
    with pytest.warns(UncapturedWarning, match="CPU tensors beside others"):
        outputs = [run([x, torch.ones(2, device=other)])[0] for _ in range(3)]
    torch.testing.assert_close(outputs, [x + 1] * 3)
    assert tree.counters.recordings == 0


def test_autograd_keeps_working_through_a_call_that_it_is_recording(device, tree):
    run, x, w = wrap(boxed(layer), tree=tree), batch(device), weight(device)
    with pytest.warns(UncapturedWarning, match="input 1 requires a gradient"):
        grads = [torch.autograd.grad(run([x, w])[0].sum(), w) for _ in range(3)]
    torch.testing.assert_close(grads[-1], torch.autograd.grad(layer(x, w)[0].sum(), w))


def test_an_input_of_unknown_kind_is_refused(device, tree):
    run = wrap(boxed(lambda x, options: [x * options["scale"]]), tree=tree)
    x = batch(device)
    with pytest.warns(UncapturedWarning, match="input 1 is a dict"):
        outputs = [run([x, {"scale": scale}])[0] for scale in range(3)]
    torch.testing.assert_close(outputs, [x * scale for scale in range(3)])


def test_a_callable_that_keeps_what_it_makes_is_refused(device, tree):
    log, batches = [], [batch(device) for _ in range(3)]
    run = wrap(boxed(lambda x: log.append(x + 1)), tree=tree)
    with pytest.warns(UncapturedWarning, match="keeps a tensor"):
        [run([x]) for x in batches]
    torch.testing.assert_close(log, [x + 1 for x in batches])


def test_a_dispatch_mode_sees_every_operator(device, tree):
    run, x, w = wrap(boxed(layer), tree=tree), batch(device), batch(device, 8)
    agree(run, layer, lambda: [x, w])
    with pytest.warns(UncapturedWarning, match="Mode"), FlopCounterMode(display=False) as flops:
        run([x, w])
    assert flops.get_total_flops() == 2 * 4 * 8 * 8


def test_past_the_limit_on_recording_again_old_recordings_still_replay(device):
    tree = Tree(max_siblings=1, debug=True)
    run = wrap(boxed(lambda x: [x.as_strided((8,), (1,)) + 1]), tree=tree)
    batches = [batch(device) for _ in range(5)]
    with pytest.warns(UncapturedWarning, match="limit on recording again") as caught:
        outputs = [run([x])[0].clone() for x in batches * 2]
    torch.testing.assert_close(outputs, [x[0] + 1 for x in batches * 2])
    assert (len(caught), tree.counters.recordings, tree.counters.replays) == (1, 2, 2)


def fail():
    raise RuntimeError("not now")


SECOND_THOUGHTS = {
    "failed with RuntimeError: not now": lambda x, kept: fail(),
    "wait for a tensor's value": lambda x, kept: x.item(),
    "in a way that it did not in its warm-up": lambda x, kept: x.cos(),
    "longer than it did in its warm-up": lambda x, kept: kept.append(x),
}


@pytest.mark.parametrize("reason", SECOND_THOUGHTS)
def test_a_failed_capture_has_no_effect_and_leaves_the_process_usable(device, tree, reason):
    calls, kept = itertools.count(), []

    def fickle(count):
        h = count.add_(1) * 1
        if next(calls) == 1:
            SECOND_THOUGHTS[reason](h, kept)
        h = h * 1
        return [h * 1]

    run, count = wrap(boxed(fickle), tree=tree), torch.zeros(1, device=device)
    with pytest.warns(UncapturedWarning, match=reason) as caught:
        assert [run([count])[0].item() for _ in range(4)] == [1, 2, 3, 4]
    assert len(caught) == 1
    agree(wrap(boxed(layer), tree=tree), layer, lambda: [batch(device), batch(device, 8)])
    assert tree.counters.replays == 3


def test_an_opaque_callable_replays_with_its_outputs_and_writes_copied(device, tree):
    def both(x, y):
        return x.mul_(2)[1], y.sin(), 7

    agree(wrap(boxed(both), tree=tree, opaque=True), both, lambda: [batch(device), batch(device)])
    assert tree.counters.replays == 3


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def fills_an_empty_tensor(x):
    y = torch.empty_like(x)
    ctypes.memmove(address(y), address(x), x.nbytes)
    return [y + 1]


def overwrites_a_result(x):
    y = x.sin()
    ctypes.memmove(address(y), address(x), 8)
    return [y]


def overwrites_an_input(x):
    ctypes.memset(address(x), 0, 8)
    return []


def allocates_unseen(x):
    return [torch.frombuffer(bytearray(ctypes.string_at(address(x), 8)), dtype=x.dtype)]


@pytest.mark.parametrize(
    "function", [fills_an_empty_tensor, overwrites_a_result, overwrites_an_input, allocates_unseen]
)
def test_a_kernel_that_avoids_the_dispatcher_is_noticed(tree, function):
    agree(wrap(boxed(function), tree=tree), function, lambda: [batch("cpu")])
    assert tree.counters.replays == 3


@torch.library.custom_op("graphtree_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


def test_an_untagged_operator_whose_shape_depends_on_data_is_an_error(tree):
    run = wrap(boxed(lambda x: [positives(x)]), tree=tree)
    for _ in range(3):
        run([torch.tensor([1.0, 2.0])])
    with pytest.raises(RuntimeError, match=r"returned shape \(1,\).*dynamic_output_shape"):
        run([torch.tensor([1.0, -2.0])])
