"""DistributedDataParallel's private names, and the store in which ranks meet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def running_ddp() -> DistributedDataParallel | None:
    running: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return running


def waits_for_every_rank(ddp: DistributedDataParallel) -> bool:
    """False under `Join`, where ranks that have run out of data call the model no more."""
    return not ddp._join_config.enable


@contextmanager
def around_preparing(ddp: DistributedDataParallel, call: Callable[..., Any]) -> Iterator[None]:
    """Has `call` take the method with which DDP starts a forward, and remakes its buckets."""
    vars(ddp)["_pre_forward"] = partial(call, ddp._pre_forward)
    try:
        yield
    finally:
        del vars(ddp)["_pre_forward"]


def around_finishing(ddp: DistributedDataParallel, call: Callable[..., Any]) -> None:
    """Has `call` take the method with which DDP ends the running forward, and its output.

    With a static graph, the first backward must pass through all that the method is given.
    """

    def once(output: Any) -> Any:
        vars(ddp).pop("_post_forward")
        return call(ddp._post_forward, output)

    if ddp.find_unused_parameters and not ddp.static_graph:
        vars(ddp)["_post_forward"] = once


def default_store() -> Any:
    """Returns the process group's key-value store, or None if the other ranks are fake."""
    if torch.distributed.get_backend() == "fake":
        return None
    return torch.distributed.distributed_c10d._get_default_store()


def uses_nccl() -> bool:
    return is_distributed() and "nccl" in str(torch.distributed.get_backend_config())
