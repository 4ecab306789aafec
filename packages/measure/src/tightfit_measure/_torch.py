"""The private torch names that this package uses."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.profiler import profile
from torch.utils._pytree import tree_leaves

__all__ = ["FakeTensor", "tree_leaves", "unset_fake_temporarily"]

Backend = Callable[[torch.fx.GraphModule, Sequence[Any]], Any]
Dispatch = Callable[..., Any]

NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
ATTENTION = {
    "cudnn": torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    "flash": torch.ops.aten._scaled_dot_product_flash_attention.default,
    "efficient": torch.ops.aten._scaled_dot_product_efficient_attention.default,
    "math": torch.ops.aten._scaled_dot_product_attention_math.default,
}
EFFICIENT_SHARES_HEADS = torch.__version__ >= "2.16"
"""True if the memory-efficient kernel takes fewer key heads than query heads."""
CUDNN_DROPS_ANY_SHARE = torch.__version__ < "2.13"
"""True if cuDNN attention takes any dropout rate. Later versions need a multiple of 1/16."""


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


@contextmanager
def cpu_attention(kernel: Dispatch) -> Iterator[None]:
    """Replaces `scaled_dot_product_attention` on the CPU with `kernel`, for every caller."""
    # Tracing remembers which kernel each key led to, and is not told of a change.
    remembered = torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
            library.impl("scaled_dot_product_attention", kernel, "AutogradCPU")
        remembered.clear()
        try:
            yield
        finally:
            remembered.clear()


@contextmanager
def faking(dispatch: Dispatch) -> Iterator[None]:
    """Fake tensors, with the parts of torch that build a model made to work on them.

    ``dispatch`` gets each op, after the mode's own way to run it. A subclass of the mode would
    lose its rules for higher-order ops.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    swap = torch.utils.swap_tensors

    def forget_and_swap(one: torch.Tensor, other: torch.Tensor) -> None:
        """``Module.to`` swaps fake parameters, which the mode's weak references would prevent."""
        mode.fake_tensor_converter.meta_converter.tensor_memo.clear()
        swap(one, other)  # type: ignore[no-untyped-call]

    with (
        mode,
        mock.patch.object(mode, "dispatch", partial(dispatch, mode.dispatch)),
        mock.patch.object(torch.utils, "swap_tensors", forget_and_swap),
        # It draws until every value is in range.
        mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", lambda x, *_, **__: x),
        # It logs a traceback for each error that it then raises.
        mock.patch.object(logging.getLogger(fake_tensor.__name__), "disabled", True),
    ):
        yield
