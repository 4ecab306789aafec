"""Every private torch name that this package uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import _pop_mode, _push_mode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

_Call = TypeVar("_Call", bound=Callable[..., Any])
PLAIN = torch.Tensor, torch.nn.Parameter, FakeTensor


def untraced(function: _Call) -> _Call:
    disabled: _Call = torch._dynamo.disable(function)
    return disabled


def version(tensor: torch.Tensor) -> int:
    """Returns how often a tensor has been changed in place. Inference tensors do not count that."""
    return 0 if tensor.is_inference() else tensor._version


def address(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def storage_users(tensor: torch.Tensor) -> int:
    """Returns how many tensors share this one's memory, itself among them."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1


def is_dense(value: Any) -> bool:
    """True for an ordinary tensor, whose memory, shape and strides say all about it."""
    if type(value) not in PLAIN or value.layout is not torch.strided or value.is_nested:
        return False
    return torch._C._has_storage(value) and not (value.is_conj() or value.is_neg())


def clone_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy that a graph which was compiled for the tensor's strides can take."""
    if not tensor.numel() or torch.empty_like(tensor, device="meta").stride() == tensor.stride():
        return tensor.clone()
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    span = tensor.as_strided([1 + sum((size - 1) * step for size, step in pairs)], [1])
    return span.clone().as_strided(tensor.shape, tensor.stride())


def written_arguments(op: Any, args: Sequence[Any]) -> list[Any]:
    pairs = zip(op._schema.arguments, args, strict=False)
    return [
        given for declared, given in pairs if declared.alias_info and declared.alias_info.is_write
    ]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def gradient_bytes(node: Any, output: int) -> int:
    """Returns the size of the gradient that an autograd node gets for one of its outputs."""
    meta = node._input_metadata[output]
    return 0 if meta.is_nested_tensor else torch.Size(meta.shape).numel() * meta.dtype.itemsize


def after_backward(call: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(call)


def without_autocast() -> AbstractContextManager[None]:
    return torch._C._DisableAutocast()


def as_plain_tensors() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunctionSubclass()


def autograd_state() -> tuple[bool, ...]:
    """Returns what differs in an autograd function, a transform such as `vmap`, or a checkpoint."""
    return (
        torch._C._is_fwd_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch._C._are_functorch_transforms_active(),
        torch._C._autograd._top_saved_tensors_default_hooks(True) is not None,
    )


def is_nested_in(state: tuple[bool, ...]) -> bool:
    """True if the state has changed since, by more than turning inference mode on."""
    start = 2 if torch.is_inference_mode_enabled() else 0
    return autograd_state()[start:] != state[start:]


def inference_mode(is_on: bool) -> AbstractContextManager[object]:
    """Like torch's, but it leaves the other modes alone if there is nothing to change."""
    return (
        nullcontext() if is_on == torch.is_inference_mode_enabled() else torch.inference_mode(is_on)
    )


def collective_methods() -> list[tuple[type, str]]:
    """Returns the methods behind `torch.distributed`'s functions, of which no mode sees some."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    kinds = "all", "_all", "broadcast", "gather", "recv", "reduce", "_reduce", "scatter", "send"
    group = torch.distributed.ProcessGroup
    return [
        (group, name)
        for name in vars(group)
        if name.startswith(kinds) and callable(getattr(group, name))
    ]


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd, popped = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        popped.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            autograd._push_saved_tensors_default_hooks(*hooks)


@contextmanager
def without_mode(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Takes a function mode off the stack for a while, from under any that came after it."""
    stack = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    others = [each for each in stack if each is not mode]
    for each in others:
        _push_mode(each)
    try:
        yield
    finally:
        for _ in others:
            _pop_mode()
        for each in stack:
            _push_mode(each)


def shapes_mode() -> Any:
    """Returns a mode in which ops give only shapes: the one that is on, if there is one."""
    return active_fake_mode() or FakeTensorMode()


@contextmanager
def only_in(mode: FakeTensorMode) -> Iterator[None]:
    """Runs ops on shapes alone, unseen by other modes and by a profiler."""
    torch._C._autograd._enable_record_function(False)
    try:
        with _disable_current_modes(), mode:
            yield
    finally:
        torch._C._autograd._enable_record_function(True)


def without_memory(kind: type[torch.Tensor], like: torch.Tensor) -> Any:
    """Returns a tensor of a subclass that has the form of `like`, and no memory."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=like.device
    )


def trade_places(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Makes each Python object the tensor that the other was.

    Returns False if it cannot, which is once a profiler that records shapes has seen one of them.
    """
    try:
        torch._C._swap_tensor_impl(one, other)
    except RuntimeError:
        return False
    one.__class__, other.__class__ = other.__class__, one.__class__
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    return True


class Alias(torch.autograd.Function):
    """A new tensor on the same memory and with the same gradient, which is no view to autograd."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor | None = None) -> torch.Tensor:
        """If the `anchor` needs a gradient, the alias does even where the tensor does not."""
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (
            (*gradients, None)[: len(ctx.needs_input_grad)]
            if ctx.needs_input_grad[0]
            else (None, None)
        )


def is_alias(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) is Alias
