"""Keeps a graph's weights and buffers out of the script's saved-tensor hooks.

Eager unpacks what one op has saved at a time. A compiled backward unpacks all that its graph has
saved at once, so hooks that offload would bring back a copy of every weight. Weights stay in
memory anyway, so they are saved as they are.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch.utils import checkpoint

from tightfit_step import _torch


class _Spared(NamedTuple):
    tensor: torch.Tensor
    version: int


def sparing_weights(inputs: Iterable[object]) -> AbstractContextManager[object]:
    """Returns a context in which the script's hooks pack none of the weights among the inputs."""
    if (hooks := _torch.saved_tensor_hooks()) is None:
        return nullcontext()
    pack, unpack = hooks
    # A checkpoint copies nothing, and hooks that are graphs have been traced into the graph.
    if isinstance(pack, GraphModule) or getattr(pack, "__module__", "") == checkpoint.__name__:
        return nullcontext()
    weights = _torch.dense_parts(list(filter(_torch.is_static, inputs)))
    spared = set(map(_torch.storage_id, weights))

    def packing(tensor: torch.Tensor) -> Any:
        if _torch.has_storage(tensor) and _torch.storage_id(tensor) in spared:
            return _Spared(tensor.detach(), _torch.version(tensor))
        return pack(tensor)

    def unpacking(packed: Any) -> Any:
        if not isinstance(packed, _Spared):
            return unpack(packed)
        if _torch.version(packed.tensor) != packed.version:
            raise RuntimeError(
                f"A weight or buffer of the shape {list(packed.tensor.shape)} was modified by an "
                "inplace operation between forward and backward. tightfit gives no weight to "
                "saved-tensor hooks, so they hold no copy of it. Change it after backward."
            )
        return packed.tensor

    return torch.autograd.graph.saved_tensors_hooks(packing, unpacking)
