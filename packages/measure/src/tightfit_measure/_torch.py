"""The private torch names that this package uses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.profiler import profile

Backend = Callable[[torch.fx.GraphModule, Sequence[Any]], Any]


def raw_events(run: profile) -> list[Any]:
    """The profiler's events, without the slow conversion that ``run.events()`` makes."""
    assert run.profiler is not None
    assert run.profiler.kineto_results is not None
    return list(run.profiler.kineto_results.events())


def stock_backend(compiler: str, dial: float) -> Backend:
    """torch's own partitioner at ``activation_memory_budget=dial``, with Inductor or ATen kernels.

    Each call gives a new backend, so Dynamo never reuses code that was compiled at another dial.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._dynamo.backends.registry import lookup_backend
    from torch._functorch import config
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    inner: Any = lookup_backend("inductor")
    if compiler == "eager":
        inner = aot_autograd(
            fw_compiler=boxed_nop,
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )

    def stock(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        with config.patch(activation_memory_budget=dial):
            return inner(graph, inputs)

    return stock
