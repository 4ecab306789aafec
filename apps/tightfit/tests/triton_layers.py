"""Layers around Triton kernels of their own, one for each way in which a kernel treats memory."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit
def span(size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return at, at < size


@triton.jit
def sine(source, target, size, scale, BLOCK: tl.constexpr):
    at, mask = span(size, BLOCK)
    tl.store(target + at, scale * tl.sin(tl.load(source + at, mask)).to(tl.float32), mask)


@triton.jit
def slope(saved, incoming, size, BLOCK: tl.constexpr):
    at, mask = span(size, BLOCK)
    tl.store(saved + at, tl.cos(tl.load(saved + at, mask)) * tl.load(incoming + at, mask), mask)


@triton.jit
def scale_rows(rows, stride, WIDTH: tl.constexpr):
    at = rows + tl.program_id(0) * stride + tl.arange(0, WIDTH)
    tl.store(at, 2 * tl.load(at))


@triton.jit
def add_up(source, total, size, BLOCK: tl.constexpr):
    at, mask = span(size, BLOCK)
    tl.atomic_add(total + tl.arange(0, BLOCK), tl.load(source + at, mask, 0.0))


CONFIGS = [triton.Config({"BLOCK": size}) for size in (BLOCK, 2 * BLOCK)]
tuned_sine = triton.autotune(CONFIGS, key=["size"], restore_value=["target"])(sine)


def blocks(x):
    return lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)


class Sine(torch.autograd.Function):
    """Its backward writes over the tensor that it saved."""

    @staticmethod
    def forward(ctx, x, is_tuned):
        result = torch.empty_like(x)
        if is_tuned:
            tuned_sine[blocks(x)](x, result, x.numel(), 1.0)
        else:
            sine[blocks(x)](x, result, x.numel(), 1.0, BLOCK=BLOCK, num_warps=2)
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx, incoming):
        (x,) = ctx.saved_tensors
        slope[blocks(x)](x, incoming.contiguous(), x.numel(), BLOCK=BLOCK)
        return x, None


@torch.library.triton_op("triton_layers::sine", mutates_args=())
def sine_op(x: torch.Tensor) -> torch.Tensor:
    result = x.clone()
    torch.library.wrap_triton(sine)[blocks(x)](result, result, x.numel(), 1.0, BLOCK=BLOCK)
    return result


sine_op.register_autograd(
    lambda ctx, incoming: incoming * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def on_a_slice(h):
    gate = h.detach().cos()
    half = gate[:, 128:]
    scale_rows[(len(half),)](half, half.stride(0), WIDTH=128)
    return h.tanh() * gate


def with_atomics(h):
    total = h.new_zeros(BLOCK)
    add_up[blocks(h)](h.detach(), total, h.numel(), BLOCK=BLOCK)
    return h.tanh() * total[:256]


LAYERS = {
    "plain": lambda h: Sine.apply(h, False),
    "autotuned": lambda h: Sine.apply(h, True),
    "triton_op": sine_op,
    "on_a_slice": on_a_slice,
    "atomics": with_atomics,
}
