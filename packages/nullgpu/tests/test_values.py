"""The emulated kernels give the CPU's values, and refuse what a card's would get wrong."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile

from tightfit_nullgpu._command import RUNNING

pytestmark = pytest.mark.card
aten = torch.ops.aten
emulated = pytest.mark.skipif(RUNNING not in os.environ, reason="a card would not notice")


def assert_like_the_cpus(function, inputs, tolerance, on_card=None):
    def results(function, device, dtype=None):
        given = [x.to(device, dtype or x.dtype).detach().requires_grad_() for x in inputs]
        made = function(*given)
        return made, *torch.autograd.grad(made.float().sin().sum(), given)

    wanted = results(function, "cpu", torch.float32)
    for got, want in zip(results(on_card or function, "cuda"), wanted, strict=True):
        assert (got.cpu() - want).norm() <= tolerance * want.norm()


def heads(*counts, length=70, dtype=torch.float16):
    torch.manual_seed(0)
    return [torch.randn(2, length, count, 16).to(dtype).transpose(1, 2) for count in counts]


PROGRAMS = {
    "product": lambda x, y: (x @ y.T).relu(),
    "norms": lambda x, y: F.rms_norm(F.layer_norm(x, [32], y[0], y[1]), [32], y[2]),
    "batch norm": lambda x, y: F.batch_norm(x, None, None, y[0], y[1], training=True),
    "convolution": lambda x, y: F.conv2d(x.view(1, 2, 8, 32), y.view(64, 2, 2, 2)),
    "softmax": lambda x, y: x.softmax(-1, torch.float32) * y.log_softmax(0),
    "masks": lambda x, y: x[x > 0].mean() * y.index_put((y > 1,), x[0, 0]),
    "numbers": lambda x, y: 2**x * torch.xlogy(2, y.abs() + 1) * ((x > 0).long() & 1),
    "in place": lambda x, y: x.clone().cumsum_(0).mul_(0.5).add_(y),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-3), (torch.float16, 3e-2)])
def test_ops_give_the_cpus_values_and_gradients(program, dtype, tolerance):
    torch.manual_seed(0)
    assert_like_the_cpus(program, torch.randn(2, 16, 32).to(dtype), tolerance)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_each_attention_kernel_gives_the_cpus(kernel, is_causal):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=is_causal)

    on_card = sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION"))(attend)
    assert_like_the_cpus(attend, heads(4, 4, 4), 1e-2, on_card)


@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attentions_backward_drops_what_its_forward_did(kernel):
    query, key, value = (each.cuda().requires_grad_() for each in heads(2, 2, 2, length=64))
    with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
        made, other = (F.scaled_dot_product_attention(query, key, value, None, 0.5) for _ in "ab")
    assert not torch.equal(made, other)
    made.backward(made.detach())  # It is linear in the values.
    got, want = (value.grad.float() * value).sum(), made.float().square().sum()
    assert got.item() == pytest.approx(want.item(), rel=1e-2)


def test_random_numbers_follow_the_generators_state():
    state, first, second = (
        torch.cuda.get_rng_state(),
        *(torch.rand(99, device="cuda") for _ in "ab"),
    )
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(99, device="cuda"), first)
    assert not torch.equal(first, second)


def test_a_graph_computes_at_each_replay_and_not_in_its_capture():
    total, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += 2 * total
    graph.replay()
    graph.replay()
    assert total.tolist() == [9] * 4


def test_the_emulation_takes_no_memory_that_a_profiler_sees():
    x = torch.ones(256, 256, dtype=torch.bfloat16, device="cuda")
    with profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
        x @ x
    assert max(event.cpu_memory_usage for event in seen.events()) < 1024


@triton.jit
def _squares(source, target, width, BLOCK: tl.constexpr):
    at, row = tl.arange(0, BLOCK), tl.program_id(0)
    x = tl.load(source + row * width + at, at < width, other=0)
    tl.store(target + row, tl.sum((x * x + x).to(tl.float32)))


def test_a_triton_kernel_computes_in_bfloat16():
    x, made = torch.randn(5, 50).bfloat16(), torch.empty(5, device="cuda")
    _squares[(5,)](x.cuda(), made, 50, BLOCK=64)
    torch.testing.assert_close(made.cpu(), (x * x + x).float().sum(1), rtol=1e-2, atol=0.1)


@triton.jit
def _branching(rows, totals, ADDS: tl.constexpr):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    x = tl.load(rows + at)
    tl.store(rows + at, x + 1)
    for _ in range(tl.program_id(0) % 3):
        tl.store(rows + at, 2 * tl.load(rows + at))
    if ADDS and tl.program_id(0) > 4:
        tl.atomic_add(totals + tl.arange(0, 8), tl.cumsum(x, 0))


@pytest.mark.parametrize("adds", [False, True])
def test_programs_that_part_ways_after_a_store_each_write_once(adds):
    x = torch.randn(40, 8)
    rows, totals = x.cuda(), torch.zeros(8, device="cuda")
    _branching[(40,)](rows, totals, adds)
    torch.testing.assert_close(rows.cpu(), (x + 1) * 2 ** (torch.arange(40)[:, None] % 3))
    torch.testing.assert_close(totals.cpu(), x[5:].cumsum(1).sum(0) * adds, atol=1e-4, rtol=0)


@triton.jit
def _tally(source, totals):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.atomic_add(totals + at % 3, tl.load(source + at), tl.program_id(0) + tl.arange(0, 1) < 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_atomics_add_numbers_of_each_type(dtype):
    totals = torch.ones(3, dtype=dtype, device="cuda")
    _tally[(3,)](torch.arange(24.0).to("cuda", dtype), totals)
    assert totals.tolist() == [1 + sum(range(first, 16, 3)) for first in range(3)]


def test_inductors_kernels_give_the_cpus():
    def program(x, y):
        return nn.functional.gelu(F.layer_norm(x, [300])).log_softmax(-1) * y.amax(0)

    torch.manual_seed(0)
    assert_like_the_cpus(program, torch.randn(2, 700, 300), 1e-4, torch.compile(program))


def _efficient_backward(change_output=lambda x: x, change_sums=lambda x: x):
    operands = [each.cuda() for each in heads(4, 4, 4)]
    output, sums, *state = aten._scaled_dot_product_efficient_attention(*operands, None, True)
    saved = change_output(output), change_sums(sums)
    backward = aten._scaled_dot_product_efficient_attention_backward
    return backward(output, *operands, None, *saved, *state, 0.0, [True, True, True, False])


def _packed(bounds, longest):
    query = heads(4)[0].cuda()[0].transpose(0, 1)
    bounds = torch.tensor(bounds, dtype=torch.int32, device="cuda")
    how = bounds, bounds, longest, longest, 0.0, True, False
    return aten._flash_attention_forward(query, query, query, *how)


def _shifted():
    query = torch.ones(1, 2, 8, 24, dtype=torch.float16, device="cuda")[..., 1:17]
    return aten._scaled_dot_product_flash_attention(query, query, query)


BREACHES = {
    "heads times width": lambda: _efficient_backward(change_output=torch.Tensor.contiguous),
    "padded to 32": lambda: _efficient_backward(change_sums=lambda x: x[..., :72].contiguous()),
    "from 0 to 70": lambda: _packed([0, 30, 60], 30),
    "at most 30 apart": lambda: _packed([0, 30, 70], 30),
    "16.byte": _shifted,
    "a CPU tensor": lambda: _squares[(1,)](torch.ones(4), torch.ones(1).cuda(), 4, BLOCK=4),
}


@emulated
@pytest.mark.parametrize("words", BREACHES)
def test_a_call_that_breaks_a_kernels_contract_is_refused(words):
    from tightfit_nullgpu._values.device import ContractError

    with pytest.raises((ContractError, RuntimeError), match=words):  # Newer torch checks some.
        BREACHES[words]()


@emulated
def test_row_sums_that_are_not_padded_with_infinity_spoil_the_gradients():
    assert _efficient_backward()[0].isfinite().all()
    zeros = _efficient_backward(change_sums=lambda x: x.masked_fill(x == math.inf, 0))
    assert zeros[0].isnan().all()


def test_a_product_runs_while_a_dispatch_mode_is_suspended_as_when_inductor_times_one():
    matrices = torch.randn(2, 8, 8)
    on_card = matrices.cuda()
    with torch._subclasses.FakeTensorMode(), torch.utils._mode_utils.no_dispatch():
        product = torch.bmm(on_card, on_card)
    torch.testing.assert_close(product.cpu(), matrices @ matrices)
