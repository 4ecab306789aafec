"""Reads the speeds of a CUDA device, and the workspace that cuBLAS takes on it."""

from dataclasses import replace

import torch

from tightfit_graph import _torch
from tightfit_graph._problem import Card

_FLOPS_PER_CLOCK = {
    (7, 0): (128, 1024),
    (8, 0): (128, 2048),
    (8, 6): (256, 1024),
    (9, 0): (256, 4096),
    (10, 0): (256, 8192),
    (12, 0): (256, 1024),
}
"""FLOPs per clock of one multiprocessor, in float32 and 16 bits, from each capability on."""


def card_of(device: torch.device, multiplies: bool) -> Card:
    """Describes a CUDA device. `multiplies` says if the graph has a matmul, and so uses cuBLAS."""
    card = torch.cuda.get_device_properties(device)
    known = [key for key in _FLOPS_PER_CLOCK if key <= (card.major, card.minor)]
    single, half = _FLOPS_PER_CLOCK[max(known, default=min(_FLOPS_PER_CLOCK))]
    if "GeForce" in card.name:  # These accumulate 16-bit matmuls in float32 at half the rate.
        half //= 2
    clocks = card.multi_processor_count * card.clock_rate * 1e3
    found = Card.nominal(
        name=card.name,
        flops=clocks * single,
        half_flops=clocks * half,
        bytes=2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8,
        blas_workspace=_blas_workspace(device) if multiplies else 0,
    )
    uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return replace(found, flops=found.half_flops / 2) if uses_tf32 else found


def allocated_so_far(device: torch.device) -> int:
    """Returns the total bytes ever allocated. Unlike a peak, this needs no counter to be reset."""
    return int(torch.cuda.memory_stats(device).get("allocated_bytes.all.allocated", 0))


def _blas_workspace(device: torch.device) -> int:
    with _torch.outside_tracing():
        tiny = torch.zeros(2, 2, device=device)
        result = torch.mm(tiny, tiny)
        before = allocated_so_far(device)
        torch.mm(tiny, tiny, out=result)
        return allocated_so_far(device) - before
