"""The private torch names that this package uses."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.profiler import profile

from tightfit_measure._workload import WorkloadError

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


@contextmanager
def shapes_only() -> Iterator[None]:
    """Tensors made inside have a shape, a dtype and a device, but no memory and no values.

    Code that needs a value raises ``WorkloadError``.
    """
    from torch._subclasses import fake_tensor

    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    swap = torch.utils.swap_tensors

    def forget_and_swap(one: torch.Tensor, other: torch.Tensor) -> None:
        """``Module.to`` swaps fake parameters, which the mode's weak references would prevent."""
        mode.fake_tensor_converter.meta_converter.tensor_memo.clear()
        swap(one, other)

    needs_values = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
    try:
        with mode, mock.patch.object(torch.utils, "swap_tensors", forget_and_swap):
            yield
    except Exception as error:
        if isinstance(cause := error.__cause__ or error, needs_values):
            raise WorkloadError(
                f"{_users_line(cause)}{cause.func} needs the values of a tensor, and this workload "
                "was built with shapes only. Remove that read, or run the workload for real."
            ) from error
        raise


def _users_line(error: BaseException) -> str:
    libraries = [Path(torch.__file__).parent, Path(__file__).parent]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(map(Path(frame.filename).is_relative_to, libraries)):
            return f"{Path(frame.filename).name}:{frame.lineno}: "
    return ""
