"""Every private torch name that this package uses."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from tightfit_step import install_patch

__all__ = ["tree_leaves"]

_Call = TypeVar("_Call", bound=Callable[..., Any])
NOT_INLINED = "_torchdynamo_disable"
"""The attribute of a function that Dynamo calls with a graph break, and does not trace into."""


def skip_frames(user: object, function: Any, *, with_callees: bool) -> None:
    """Has Dynamo not compile a function that it could not inline, until `user` is released."""
    code, skip, usual = function.__code__, _FrameAction.SKIP, _FrameAction.DEFAULT
    set_code_exec_strategy(code, _FrameExecStrategy(skip, skip if with_callees else usual))
    undo = partial(set_code_exec_strategy, code, _FrameExecStrategy(usual, usual))
    install_patch(code, user, lambda: undo)


def untraced(function: _Call) -> _Call:
    disabled: _Call = torch._dynamo.disable(function)
    return disabled


def forward_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def hooks_in_forward(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def packs_saved_tensors() -> bool:
    """True under saved-tensor hooks, as inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def keeps_graph() -> bool:
    """True if the running backward was given `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def has_hooks_after_storing(leaf: torch.Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def before_updates(hook: Callable[..., None]) -> Callable[[], None]:
    """Shows the hook the optimizer and the arguments of each `step()`. Returns the undo."""
    return register_optimizer_step_pre_hook(untraced(hook)).remove


def user_hooks(tensor: torch.Tensor) -> Any:
    return tensor._backward_hooks


def edge_of(node: Any, output: int) -> tuple[int, int]:
    """Returns an output's place in the autograd graph, in a form that keeps nothing alive."""
    return int(node._sequence_nr()), output


def thread_frames() -> list[FrameType]:
    return list(sys._current_frames().values())
