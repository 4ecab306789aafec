"""Every private torch name that the benchmarks use."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config as functorch_config

# The peers of the `solvers` and `planning` commands: measured, never relied on.
from torch._functorch._activation_checkpointing import knapsack  # noqa: TID251
from torch._functorch.partitioners import min_cut_rematerialization_partition  # noqa: TID251
from torch._inductor import config as inductor_config

Partition = Callable[..., tuple[torch.fx.GraphModule, torch.fx.GraphModule]]
StockSolver = Callable[[list[float], list[float], float], tuple[float, list[int], list[int]]]

# torch's table solvers round each weight to the nearest multiple of one part in this many.
STOCK_RESOLUTION = 10_000


def stock_solver(name: str) -> StockSolver | None:
    """torch's counterpart of one of our solvers, or None if this version has none."""
    function = {"hirschberg": "dp_knapsack_sliding_hirschberg"}.get(name, f"{name}_knapsack")
    solver: StockSolver | None = getattr(knapsack, function, None)
    return solver


def stock_partition(ratio: float) -> Partition:
    """torch's partitioner at `activation_memory_budget=ratio`."""

    def partition(*args: Any, **kwargs: Any) -> tuple[torch.fx.GraphModule, torch.fx.GraphModule]:
        with functorch_config.patch(activation_memory_budget=ratio):
            return min_cut_rematerialization_partition(*args, **kwargs)

    return partition


def partitioning_backend(partition: Partition) -> Callable[..., Any]:
    """A Dynamo backend that hands `partition` the joint graph of ATen ops."""
    return aot_autograd(
        fw_compiler=boxed_nop, partition_fn=partition, keep_inference_input_mutations=True
    )


def auto_chunking() -> dict[str, Any] | None:
    """The `torch.compile` options for Inductor's own chunker, or None if this version has none."""
    return {"auto_chunker.enable": True} if hasattr(inductor_config, "auto_chunker") else None


@contextmanager
def fresh_dynamo() -> Iterator[None]:
    """Forget earlier compilations, and leave room for many of one model.

    After a graph break, every contender compiles the same frames. At the usual limit the later
    ones would run uncompiled, and be measured as if they were not.
    """
    torch.compiler.reset()
    with dynamo_config.patch(
        recompile_limit=1024, accumulated_recompile_limit=1024, fail_on_recompile_limit_hit=True
    ):
        yield


@contextmanager
def counting_copies(copied: Counter[str]) -> Iterator[None]:
    """Adds up the bytes that are copied between the host and a card, by where they go.

    It wraps the kernel of `copy_`, which every such copy goes through on any thread.
    """
    copy = torch.ops.aten.copy_.default
    real = torch.library.get_kernel(copy, "CUDA")

    def counted(keys: Any, target: torch.Tensor, source: torch.Tensor, *rest: Any) -> Any:
        if target.device.type != source.device.type:
            copied[target.device.type] += target.nbytes
        return real.call_boxed(keys, target, source, *rest)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(copy, counted, "CUDA", with_keyset=True, allow_override=True)
        yield
