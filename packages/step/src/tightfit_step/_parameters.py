"""The parameters that a step reads, which are held beside its budget."""

from collections.abc import Iterable, Iterator

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_step import _torch


class Parameters:
    """The parameters that a step's graphs read, each once. It keeps none of them alive."""

    def __init__(self) -> None:
        self._seen = WeakIdKeyDictionary()

    def note(self, inputs: Iterable[object]) -> None:
        self._seen.update((x, None) for x in inputs if isinstance(x, torch.nn.Parameter))

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._seen

    def __iter__(self) -> Iterator[torch.Tensor]:
        yield from self._seen

    @property
    def bytes(self) -> int:
        return sum(map(_resting_bytes, self._seen))

    @property
    def trained_bytes(self) -> int:
        return sum(_resting_bytes(each) for each in self._seen if each.requires_grad)


def _resting_bytes(parameter: torch.Tensor) -> int:
    """A sharding engine empties a gathered parameter between steps, and we never see its shard."""
    return min(_torch.local_bytes(parameter), parameter.untyped_storage().nbytes())
