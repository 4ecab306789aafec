"""What a user would run instead: no compiler, stock ``torch.compile``, or block checkpointing."""

import functools
from collections.abc import Callable

import torch
from torch.utils.checkpoint import checkpoint

from tightfit_measure._blocks import find_blocks
from tightfit_measure._torch import stock_backend
from tightfit_measure._workload import Workload, WorkloadError


def peer_step(
    workload: Workload, peer: str | float, compiler: str = "inductor"
) -> Callable[[], None]:
    """A warmed training step. Several can share one workload, and leave its model as it was.

    ``peer`` is ``"uncompiled"``, ``"blocks"`` (each repeated block compiled and checkpointed), or
    a number from 0 to 1: stock ``torch.compile`` with that ``activation_memory_budget``.
    ``compiler`` is ``"inductor"``, or ``"eager"`` for ATen kernels.
    """
    if compiler not in ("inductor", "eager"):
        raise ValueError(f"Peers have no compiler {compiler!r}. Use 'inductor' or 'eager'.")
    loss = workload.loss_function()
    if peer == "uncompiled":
        step = workload.step(loss)
    elif peer == "blocks":
        step = _checkpointing_step(workload, compiler)
    elif isinstance(peer, int | float) and 0 <= peer <= 1:
        step = workload.step(torch.compile(loss, backend=stock_backend(compiler, float(peer))))
    else:
        raise ValueError(
            f"{peer!r} is not a peer. Use 'uncompiled', 'blocks' or a number from 0 to 1."
        )
    step()
    step()  # some models change their config in the first call, and compile again
    return step


def _checkpointing_step(workload: Workload, compiler: str) -> Callable[[], None]:
    blocks = find_blocks(workload.model)
    if not blocks:
        raise WorkloadError(
            f"{workload.name} has no repeated blocks to checkpoint. Compare with another peer."
        )
    backend = stock_backend(compiler, 1.0)
    checkpointed = [
        functools.partial(
            checkpoint, torch.compile(block.forward, backend=backend), use_reentrant=False
        )
        for block in blocks
    ]
    plain_step = workload.step(workload.loss_function())

    def step() -> None:
        own = [vars(block).get("forward") for block in blocks]
        for block, forward in zip(blocks, checkpointed, strict=True):
            vars(block)["forward"] = forward
        try:
            plain_step()
        finally:
            for block, original in zip(blocks, own, strict=True):
                del vars(block)["forward"]
                if original is not None:
                    vars(block)["forward"] = original

    return step
