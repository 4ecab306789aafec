"""Every private torch name that this package uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
)

Op = OpOverload | HigherOrderOperator
Structure = _pytree.TreeSpec
Schema = torch._C.FunctionSchema


class Interceptor(TorchDispatchMode):
    """Sees each operator that this thread calls, and each kernel given to `launch`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which a user of this package alone may not want

    def operator(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def kernel(self, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _lazy_bits_honoured():
            return self.operator(func, args, kwargs or {})

    @contextmanager
    def active(self) -> Iterator[None]:
        # `with self` would also set flags that the whole process shares.
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def _lazy_bits_honoured() -> Iterator[None]:
    """Re-enables lazy conjugation, which a dispatch mode turns off and kernels like `pinv` use."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.Negative, False),
    ):
        yield


def launch(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Shows the active `Interceptor` a kernel that does not go through the dispatcher."""
    if not is_intercepted():
        return kernel(*args, **kwargs)
    mode = torch._C._pop_torch_dispatch_stack(None)
    try:
        return mode.kernel(kernel, args, kwargs)
    finally:
        torch._C._push_on_torch_dispatch_stack(mode)


def is_intercepted() -> bool:
    return under_dispatch_mode() and isinstance(_get_current_dispatch_mode(), Interceptor)


def is_tracing() -> bool:
    """True if operators are being faked or traced into a graph, rather than run."""
    return under_dispatch_mode() and any(
        mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack()
    )


def under_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_backward() -> bool:
    """True if autograd's engine is running on this thread."""
    return torch._C._current_graph_task_id() != -1


def without_autocast() -> AbstractContextManager[object]:
    guard: AbstractContextManager[object] = torch._C._DisableAutocast()
    return guard


def storage_at(address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
    """A storage over memory that it neither owns nor keeps alive."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return storage  # type: ignore[no-any-return]


storage_slice: Callable[[torch.UntypedStorage, slice], torch.UntypedStorage] = (
    torch._C.StorageBase.__getitem__  # type: ignore[misc]
)
"""Slices a storage in a third of the time of indexing. A replay does so for each output."""


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def schema(op: Op) -> Schema | None:
    return op._schema if isinstance(op, OpOverload) else None


def qualified_name(op: Any) -> str:
    return str(op.name())


def has_kernel(op: Op, key: str) -> bool:
    name = qualified_name(op)
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )


def unwrapped(run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `run` without the Python frame that an operator object adds to each call."""
    return run._op if type(run) is OpOverload else run


def flatten(value: Any) -> tuple[list[Any], Structure]:
    return _pytree.tree_flatten(value)


def unflatten(leaves: list[Any], structure: Structure) -> Any:
    return _pytree.tree_unflatten(leaves, structure)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, change, value)


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(device.index, pool)
