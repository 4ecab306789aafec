"""The private torch names with which weights are kept off the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.amp.grad_scaler import _MultiDeviceReplicator
from torch.optim import Optimizer
from torch.utils._python_dispatch import _get_current_dispatch_mode

CONVERTING = "_apply"
"""The method of a module through which `to`, `cuda`, `half` and the like change its tensors."""
SCALER_COPY = _MultiDeviceReplicator, "get"
"""How a `GradScaler` hands its scale to each device that has gradients."""
_DATA: Any = torch._C.TensorBase.data


def waiting_for_the_host(get: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Returns `SCALER_COPY` with a wait. torch has the CPU read its copy before it has arrived."""

    def waited(replicator: Any, device: torch.device) -> torch.Tensor:
        copy = get(replicator, device)
        if copy.is_cpu and replicator.master.is_cuda:
            torch.cuda.current_stream(replicator.master.device).synchronize()
        return copy

    return waited


def unversioned(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor.data` as a plain tensor, unseen by whatever watches that attribute."""
    with torch._C.DisableTorchFunction():
        made: torch.Tensor = _DATA.__get__(tensor)
    return made


def unallocated_like(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a tensor of this form on a device, with an empty storage. It never takes memory."""
    if is_fake(like):
        return torch.empty_like(like.detach(), device=device)
    nothing = torch.empty(0, dtype=like.dtype, device=device)
    return unversioned(torch.ops.aten._reshape_alias(nothing, like.shape, like.stride()))


def parameter_like(weight: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Returns a parameter on `data`'s memory, with a weight's class and attributes."""
    made: torch.Tensor
    if is_fake(weight):
        made = torch.nn.Parameter(unversioned(data), weight.requires_grad)
    else:
        made = torch.Tensor._make_subclass(type(weight), unversioned(data), weight.requires_grad)
    vars(made).update(vars(weight) | vars(made))
    return made


def bar_access(storage: torch.UntypedStorage, message: str | None) -> None:
    """Has any kernel that is given this memory raise the message. None lifts that."""
    if not hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg"):  # As in torch 2.11.
        return
    if message is None:
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    else:
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def slots_of(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the dict that holds a module's own parameters. Setting one there runs no hook."""
    return module._parameters


def hook_innermost(
    optimizer: Optimizer, before: Callable[..., Any], after: Callable[..., None]
) -> Callable[[], None]:
    """Adds the last hook before `step()` and the first one after it. Returns the undo."""
    first = optimizer.register_step_pre_hook(before)
    second = optimizer.register_step_post_hook(after)
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(second.id, last=False)

    def remove() -> None:
        first.remove()
        second.remove()

    return remove


@contextmanager
def unwatched() -> Iterator[None]:
    """Takes the meters that are on off this thread, and turns gradients off."""
    stopped = list[Any]()
    while hasattr(mode := _get_current_dispatch_mode(), "saw"):
        stopped.append(mode)
        torch._C._pop_torch_dispatch_stack(None)
    try:
        with torch.no_grad():
            yield
    finally:
        for mode in reversed(stopped):
            torch._C._push_on_torch_dispatch_stack(mode)
