"""Finds the weights that a chain can fetch as it goes: those of blocks, embeddings and heads."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

from tightfit_chain import _torch
from tightfit_chain._find.blocks import Stacks


class Slot(NamedTuple):
    """A module's place for a weight. Tied weights have several."""

    module: nn.Module
    name: str
    weight: torch.Tensor

    @property
    def key(self) -> int:
        """What names the gradient that is made through this place, in every step."""
        return hash((id(self.module), self.name))


@dataclass(frozen=True)
class Slots:
    """The places of some weights."""

    blocks: Mapping[str, Sequence[Slot]]
    following: Mapping[str, str]
    """The name of the next block in each one's stack."""
    outside: Sequence[Slot]

    @property
    def each(self) -> list[Slot]:
        inside = (slot for own in self.blocks.values() for slot in own)
        return list({slot.key: slot for slot in (*inside, *self.outside)}.values())

    def only(self, is_wanted: Callable[[torch.Tensor], bool]) -> "Slots":
        blocks = {
            name: [x for x in own if is_wanted(x.weight)] for name, own in self.blocks.items()
        }
        return Slots(blocks, self.following, [x for x in self.outside if is_wanted(x.weight)])


def find_slots(stacks: Stacks, may_move: Callable[[torch.Tensor], bool]) -> Slots:
    """Returns the places of the weights that may be off the device between their uses."""
    modules = list({each: None for root in stacks.roots.values() for each in root.modules()})
    blocks = {block.name: _slots(block.module.modules()) for block in stacks.blocks}
    inside = {each for block in stacks.blocks for each in block.module.modules()}
    outside = _slots(each for each in modules if each not in inside)
    words = {each.num_embeddings for each in modules if isinstance(each, nn.Embedding)}
    wanted = {slot.weight for own in blocks.values() for slot in own}
    wanted.update(slot.weight for slot in outside if _is_table_or_head(slot.module, words))
    wanted.difference_update(x.weight for x in _slots(filter(_keeps_its_own, modules)))
    wanted = set(filter(may_move, wanted))
    # Copies of two parameters in one storage would no longer change together.
    users = Counter(map(_torch.storage_id, wanted))
    wanted = {each for each in wanted if users[_torch.storage_id(each)] == 1}
    following = {one.name: other.name for own in stacks.lists for one, other in pairwise(own)}
    return Slots(blocks, following, outside).only(wanted.__contains__)


def _slots(modules: Iterable[nn.Module]) -> list[Slot]:
    return [
        Slot(module, name, weight)
        for module in modules
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def _is_table_or_head(module: nn.Module, words: set[int]) -> bool:
    return isinstance(module, nn.Embedding) or (
        isinstance(module, nn.Linear)
        and (module.out_features in words or module.out_features >= 2 * module.in_features)
    )


def _keeps_its_own(module: nn.Module) -> bool:
    """True for a module that packs its weights together, or whose gradient is sparse."""
    return isinstance(module, nn.RNNBase) or getattr(module, "sparse", False) is True
