"""CUDA's own paths give eager's values, and call the kernels that they should."""

import collections
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cards import ATEN
from cuda_sweep import Case, assert_close, check
from torch.profiler import ProfilerActivity, profile

import tightfit
from tightfit_graph._runs import attention_kernels

pytestmark = [pytest.mark.card, pytest.mark.usefixtures("cuda")]
HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
USUAL = {"kind": "attention", "mask": "usual", "widths": (32, 32), "fill": "bool", "budget": "min"}
LLAMA = {"kind": "language", "family": "llama", "head_dim": 16, "mask": "right", "budget": "min"}
CASES = {
    "padded and packed": USUAL | {"heads": (4, 2), "batches": ["right", "left", "packed"]},
    "in tiles": USUAL | {"heads": (4, 2), "mask": "holes", "layout": "heads", "budget": None},
    "random replay": {"kind": "replay", "noise": "attention"},
    "windows": USUAL | {"batches": ["window", "window right", "window left"], "dynamic": 1},
    "wide heads": USUAL | {"widths": (256, 256), "mask": "flag"},
    "split keys": USUAL
    | {"heads": (4, 4), "widths": (160, 160), "mask": "none", "length": 577, "dynamic": 1},
    "a float32 mask": USUAL | {"widths": (64, 64), "mask": "prefix", "fill": "float32"},
    "float32": USUAL | {"dtype": SINGLE, "heads": (4, 1)},
    "a replayed seed": {"kind": "replay", "noise": "attention"}
    | {"dtype": SINGLE, "compiler": "inductor"},
    "tile loops": {"kind": "tiles", "autocast": False},
    "offload": {"kind": "offload"},
    "a padded llama": LLAMA | {"dtype": BRAIN},
    "an unpadded llama": LLAMA | {"mask": "causal"},
    "gemma": LLAMA | {"family": "gemma", "head_dim": 256, "mask": "causal", "dtype": BRAIN},
    "phi3 with no budget": LLAMA | {"family": "phi3", "budget": None, "dtype": BRAIN},
    "the default pipeline": LLAMA | {"compiler": "inductor"},
    "four bits": {"kind": "four_bit", "budget": "min"},
    "TRL's head": {"kind": "trl_head", "dtype": BRAIN},
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_after(3)
def test_a_program_has_eagers_gradients(name):
    check(Case(0, **{"compiler": "eager", "dtype": HALF, "rows": 2} | CASES[name]))


def attend(x, documents, is_real):
    query, key, value = (each.transpose(1, 2) for each in x * 2)
    at = torch.arange(x.size(2), device=x.device)
    mask = (at <= at[:, None]) & (documents[:, None, :, None] == documents[:, None, None])
    mixed = F.scaled_dot_product_attention(query, key, value, mask & is_real[:, None, None])
    return mixed.float().square().sum()


def kernels_of(step, x, *given):
    """The step's results, and how often it called each attention kernel."""
    step(x, *given).backward()
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        found = {"loss": (loss := step(x, *given)), "x": torch.autograd.grad(loss, x)[0].float()}
    events = [event for event in seen.events() if event.name.startswith("aten::_")]
    names = (e.name for e in events if not (e.cpu_parent and e.cpu_parent.name == e.name))
    return found, collections.Counter(n for n in names if "_attention_" in n and "dot" not in n)


@pytest.fixture
def batch():
    x = torch.randn(3, 4, 512, 2, 64).to("cuda", HALF).requires_grad_()
    return x, torch.arange(512).repeat(4, 1).cuda()


def test_a_plain_causal_call_gets_the_kernel_that_eager_picks(batch):
    def flagged(x):
        operands = (each.transpose(1, 2) for each in x * 2)
        return F.scaled_dot_product_attention(*operands, is_causal=True).float().square().sum()

    x, at = batch
    want, theirs = kernels_of(flagged, x)
    got, ours = kernels_of(tightfit.compile(attend, ATEN), x, at * 0, at >= 0)
    assert ours == theirs
    assert ours.total() == 2
    assert_close(got, want, HALF)


def test_padded_and_packed_rows_go_to_flash_attention_as_sequences(batch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no flash attention")
    (x, at), step = batch, tightfit.compile(attend, ATEN)
    cut = torch.tensor([[512], [100], [300], [511]], device="cuda")
    # A query in the padding on the right still sees its row's keys, which takes a second call.
    for given, calls in ((at // 200, at >= 0), 1), ((at * 0, at < cut), 2):
        got, kernels = kernels_of(step, x, *given)
        assert kernels == {
            f"aten::_flash_attention_{way}": calls for way in ("forward", "backward")
        }
        assert_close(got, kernels_of(attend, x, *given)[0], HALF)


@pytest.mark.slow
def test_without_the_kernel_for_sequences_rows_go_in_tiles_and_a_warning_says_so(batch):
    def missing(*_, **__):
        raise NotImplementedError

    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no flash attention")
    (x, at), asked = batch, attention_kernels.has_sequences
    with mock.patch.object(torch.ops.aten, "_flash_attention_forward", missing):
        asked.cache_clear()
        with pytest.warns(UserWarning, match="go in tiles"):
            got, kernels = kernels_of(tightfit.compile(attend, ATEN), x, at // 200, at >= 0)
    asked.cache_clear()
    assert {*kernels} == {f"aten::_efficient_attention_{way}" for way in ("forward", "backward")}
    assert_close(got, kernels_of(attend, x, at // 200, at >= 0)[0], HALF)
