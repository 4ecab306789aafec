"""Launches of hand-written Triton kernels as plain ops."""

import pytest
import torch
from functorch.compile import nop
from splitting import as_traced, op
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.fx_passes.post_grad import remove_noop_ops

from tightfit_graph import emit, extract

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def spread(source, low, high):
    at = tl.arange(0, 8)
    tl.store(low + at, tl.load(low + at) - 1)
    tl.store(high + at, tl.load(high + at) + tl.load(source + at))


def after_removing_copies(joint, _, *, num_fwd_outputs, **__):
    """Inductor runs this pass before it calls a custom partitioner."""
    remove_noop_ops(joint.graph)
    problem = extract(joint, num_fwd_outputs=num_fwd_outputs)
    return emit(joint, problem, as_traced(problem), num_fwd_outputs=num_fwd_outputs)


def copies(x):
    low, high = x.clone(), x.clone()
    spread[(1,)](x, low, high)
    return low * high


def one_tensor_twice(x):
    both = x.clone()
    spread[(1,)](x, both, both)
    return both


@pytest.mark.card
@pytest.mark.parametrize("function", [copies, one_tensor_twice])
def test_a_kernels_arguments_alias_as_in_eager_after_a_pass_has_removed_copies(function):
    weight, x = torch.ones(8, device="cuda", requires_grad=True), torch.arange(8.0, device="cuda")
    backend = aot_autograd(fw_compiler=nop, partition_fn=after_removing_copies)
    loss = torch.compile(lambda: (weight * function(x)).sum(), backend=backend, fullgraph=True)
    loss().backward()
    torch.testing.assert_close(weight.grad, function(x))


@triton.jit
def add_plainly(place, value):
    tl.store(place, tl.load(place) + value)


@triton.jit
def add_atomically(place, value):
    tl.atomic_add(place, value)


@triton.jit
def accumulate(source, total, add: tl.constexpr):
    at = tl.arange(0, 8)
    add(total + at, tl.load(source + at))


@pytest.mark.card
@pytest.mark.parametrize("add", [add_plainly, add_atomically], ids=["plain", "atomic"])
def test_a_kernel_runs_once_if_a_function_that_it_is_passed_has_atomics(add):
    weight, x = torch.ones(8, device="cuda", requires_grad=True), torch.arange(8.0, device="cuda")
    problems = []

    @torch.library.triton_op(f"kernels::{add.fn.__name__}", mutates_args=())
    def added(x: torch.Tensor) -> torch.Tensor:
        """Dynamo refuses a function as a kernel's argument, but does not look into this op."""
        torch.library.wrap_triton(accumulate)[(1,)](x, total := x.cos(), add)
        return total

    def partition(joint, _, *, num_fwd_outputs, **__):
        problems.append(problem := extract(joint, num_fwd_outputs=num_fwd_outputs))
        return emit(joint, problem, as_traced(problem), num_fwd_outputs=num_fwd_outputs)

    backend = aot_autograd(fw_compiler=nop, partition_fn=partition)
    torch.compile(lambda: (weight * added(x)).sum(), backend=backend, fullgraph=True)()
    why = "its atomics may fall in another order" if add is add_atomically else None
    assert op(problems[0], "triton.accumulate").once == why
