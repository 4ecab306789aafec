"""Fetches the weights that are off the device as a chain's forward reaches them.

For the length of the call, a stand-in on the device has each such weight's place in its module. A
block's are filled while it runs, and the next block's meanwhile. Any other is filled when an op
first reads it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from tightfit_chain import _torch
from tightfit_chain._find.weights import Slot, Slots
from tightfit_chain._plan.streams import Moved, Streams
from tightfit_chain._plan.visits import Weights
from tightfit_graph import ADDING
from tightfit_step import Residence, StandIn, Stay, local_bytes, slots_of, stand_in_of

_WITH_VALUES = ".data", ".T", ".mT", ".H", ".mH", ".real", ".imag"
"""The properties of a tensor that share its memory."""


class Accounts(Protocol):
    def take(self, size: int, is_lasting: bool) -> None:
        """Raises unless these bytes fit just now. If they last, later links leave them free."""


def streams_of(slots: Slots, late: Collection[int], is_card: bool) -> Streams:
    """Returns the bytes of these weights. `late` are the keys of those read after the blocks."""

    def moved(own: Iterable[Slot]) -> Moved:
        weights = [each.weight for each in own]
        return Moved(*(sum(map(local_bytes, x)) for x in (weights, filter(_is_trained, weights))))

    is_trained = any(_is_trained(each.weight) for each in slots.each)
    return Streams(
        {name: moved(own) for name, own in slots.blocks.items()},
        slots.following,
        [moved([x]) for x in slots.outside if isinstance(x.module, nn.Embedding)],
        moved(x for x in slots.outside if x.key in late or isinstance(x.module, nn.Linear)),
        {key for each in slots.each for key in (each.key, id(each.weight))},
        ADDING * (is_card and is_trained),
        is_card,
    )


class Streamed:
    """The weights of one step that are off the device. `late` is the job's, and may grow."""

    def __init__(self, residence: Residence, slots: Slots, late: set[int], is_card: bool) -> None:
        assert residence.stream is not None
        self._residence, self._stream, self._slots = residence, residence.stream, slots
        self._late, self._is_card, self.device = late, is_card, residence.device
        self.streams = streams_of(slots, late, is_card)
        self._stays = self._stream.begin()
        made = {x.key: (x, *self._stream.stand_in(x.weight, self._stays)) for x in slots.each}
        self._parameters = {key: (slot, parameter) for key, (slot, _, parameter) in made.items()}
        self._keys = {stand_in: key for key, (_, stand_in, _) in made.items()}
        self._blocks = {name: [made[x.key][1] for x in own] for name, own in slots.blocks.items()}
        self._outside = {each.key for each in slots.outside}
        self._held: dict[StandIn, Stay] = {}
        """Those that code outside their block has read. They stay filled until the step ends."""
        self._counted = set[StandIn]()
        self._now, self._ahead = list[StandIn](), list[StandIn]()
        self._latest: tuple[str, Stay] | None = None
        self._start = _torch.next_node_number()

    @contextmanager
    def following(self) -> Iterator[None]:
        """A context for the step. What a head has read stays filled for its backward."""
        kept = list[StandIn]()
        try:
            with _in_place(self._parameters.values()):
                yield
            kept += self._held if torch.is_grad_enabled() else ()
        finally:
            for stay in self._stays.each:
                stay.stop = min(stay.stop, _torch.next_node_number())
            self._parameters.clear()
            self._stream.keep(kept)
            for each in (x for x in self._keys if x.is_replaced):
                self._residence.keep_on_device(each.weight)

    @property
    def filled(self) -> int:
        """The bytes of those that are on the device just now."""
        return _bytes({*self._held, *self._now, *self._ahead})

    def hang_on(self, results: object) -> None:
        self._stays.hang_on(results)

    def weigh(self, parameters: Iterable[torch.Tensor]) -> Weights:
        """Returns the bytes of each one's gradient, by a key that is the same in every step."""
        owners = ((x, stand_in_of(x)) for x in parameters)
        return {self._keys.get(own, id(x)) if own else id(x): local_bytes(x) for x, own in owners}

    def enter(self, name: str, accounts: Accounts) -> Stay:
        """Fills a block's weights, and starts on the next block's."""
        for each in self._held.keys() - self._counted:  # It was no head's, after all.
            self._late.discard(self._keys[each])
            self._stray(each, accounts)
        now, ahead = self._blocks[name], self._blocks.get(self._slots.following.get(name, ""), [])
        accounts.take(_bytes({*now, *ahead}), is_lasting=False)
        self._now, self._ahead = now, ahead
        self._stream.fill([*self._held, *now], ahead)
        is_next = self._latest and self._slots.following.get(self._latest[0]) == name
        earlier = self._latest[1] if self._latest and is_next else None
        self._stays.each.append(stay := Stay(now, _torch.next_node_number(), earlier=earlier))
        stay.is_block, self._latest = True, (name, stay)
        return stay

    def leave(self, stay: Stay, results: object) -> None:
        self._start = stay.stop = _torch.next_node_number()
        self._stays.hang_on(results)
        self._now = []
        self._refill()

    def rerunning(self, name: str) -> Callable[[], AbstractContextManager[None]]:
        """Returns what puts a block's stand-ins back in their places, for a checkpoint."""
        return partial(_in_place, [self._parameters[each.key] for each in self._slots.blocks[name]])

    def wants(self, name: str, values: Iterable[Any]) -> list[StandIn]:
        """Returns the stand-ins among an op's arguments that must be filled before it runs."""
        if name.startswith(".") and name not in _WITH_VALUES:
            return []
        owners = dict.fromkeys(filter(None, map(stand_in_of, values)))
        return [x for x in owners if x in self._keys and x not in self._held and x not in self._now]

    @contextmanager
    def looking_up(self, tables: Sequence[StandIn], accounts: Accounts) -> Iterator[None]:
        """Has an embedding filled for one op. Its backward does not read it."""
        accounts.take(_bytes({*tables, *self._ahead}), is_lasting=False)
        self._refill(tables)
        try:
            yield
        finally:
            self._refill()

    def hold(self, stand_ins: Sequence[StandIn], accounts: Accounts) -> None:
        """Fills these until the step ends, and in backward until it is back at this place."""
        for each in stand_ins:
            self._stays.each.append(stay := Stay([each], self._start))
            self._held[each], key = stay, self._keys[each]
            if key in self._outside and self._latest and not self._now:
                self._late.add(key)
                self.streams = streams_of(self._slots, self._late, self._is_card)
            else:
                self._stray(each, accounts)
        self._ahead = self._ahead if self._now else []
        accounts.take(_bytes({*self._held, *self._now, *self._ahead} - self._counted), False)
        self._refill()

    def _stray(self, stand_in: StandIn, accounts: Accounts) -> None:
        """Counts a weight that is read out of turn. Later steps keep it on the device."""
        self._residence.keep_on_device(stand_in.weight)
        self._counted.add(stand_in)
        accounts.take(stand_in.weight.nbytes, is_lasting=True)

    def _refill(self, more: Sequence[StandIn] = ()) -> None:
        self._stream.fill([*self._held, *self._now, *more], self._ahead)


@contextmanager
def _in_place(parameters: Iterable[tuple[Slot, torch.Tensor]]) -> Iterator[None]:
    pairs = list(parameters)
    try:
        for slot, parameter in pairs:
            slots_of(slot.module)[slot.name] = parameter
        yield
    finally:
        for slot, parameter in pairs:
            if slots_of(slot.module).get(slot.name) is parameter:
                slots_of(slot.module)[slot.name] = slot.weight


def _bytes(stand_ins: Iterable[StandIn]) -> int:
    return sum(each.weight.nbytes for each in stand_ins)


def _is_trained(weight: torch.Tensor) -> bool:
    return weight.requires_grad
