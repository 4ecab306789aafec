"""Memory that CUDA's libraries take for themselves, outside any one op's workspace."""

import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import torch

from tightfit_step import _torch


def start_cublas(cards: Collection[torch.device], has_bias: bool) -> int:
    """Starts cuBLAS on the cards, and returns the bytes that it has just taken for good.

    Older torch keeps a workspace for each thread and stream, from the first product on: here, and
    on the thread that autograd has for each card. A product with a bias goes to cuBLASLt, which
    keeps one more.
    """
    with _torch.outside_tracing():
        before = sum(map(torch.cuda.memory_allocated, cards))
        for card in cards:
            _multiply(card, has_bias)
            if not _torch.in_backward():  # That thread is then this one.
                with ThreadPoolExecutor(1) as plain_thread:  # Tracing keeps backward on its own.
                    stream = torch.cuda.current_stream(card)
                    plain_thread.submit(_multiply_in_backward, card, has_bias, stream).result()
        return max(sum(map(torch.cuda.memory_allocated, cards)) - before, 0)


def warn_of_cudnn_benchmark() -> None:
    if torch.backends.cudnn.benchmark:
        warnings.warn(
            "torch.backends.cudnn.benchmark is on, so cuDNN tries workspaces of any size that is "
            "free in the first step with each shape. That step may exceed the budget. Turn it "
            "off, or leave room for that.",
            stacklevel=1,
        )


def _multiply(card: torch.device, has_bias: bool) -> None:
    tiny = torch.zeros(8, 8, device=card)
    product = tiny @ tiny
    if has_bias:
        torch.addmm(tiny[0], tiny, product)


def _multiply_in_backward(card: torch.device, has_bias: bool, stream: torch.cuda.Stream) -> None:
    torch.cuda.set_device(card)  # A new thread is on card 0, and would open a context there.
    with torch.cuda.stream(stream):
        root = torch.zeros((), device=card, requires_grad=True).clone()
        root.register_hook(lambda _: _multiply(card, has_bias))
        root.backward()
