"""A chain's links in groups, so that a stack of many blocks takes a few lines."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from tightfit_report._chain import LinkReport

_NUMBERED = re.compile(r"(|.*\.)(0|[1-9][0-9]*)(|\..*)")
"""A module path, split around its last number."""
_LISTED = 4
"""The most evenly spaced numbers that are written out in full."""


class Choice(NamedTuple):
    """How one link runs, in the words that the report prints."""

    plan: str
    activations: str
    input: str


@dataclass(frozen=True, slots=True)
class Row:
    """The links of one stack that made the same choice. `peak` is their highest, the rest sums."""

    blocks: str
    choice: Choice
    count: int
    held_bytes: int
    parked_bytes: int
    peak: int


def choice(link: LinkReport) -> Choice:
    plan = "uncompiled" if link.graph is None else f"plan {link.graph + 1}"
    return Choice(plan, link.activations, link.input)


def peak(link: LinkReport) -> int:
    return max(link.forward_peak, link.backward_peak)


def is_block(link: LinkReport) -> bool:
    """True if the link's name has a number, as a repeated block's has and the head's has not."""
    return _NUMBERED.fullmatch(link.name) is not None


def rows(chain: Iterable[LinkReport]) -> list[Row]:
    """Returns a row for each stack and choice, in the order in which forward first reaches them.

    The links of a row need not be neighbours. Otherwise kinds of block that alternate, or blocks
    that graph breaks cut into several links, would take a row for each link.
    """
    groups: dict[tuple[tuple[str, ...], Choice], list[LinkReport]] = {}
    for link in chain:
        groups.setdefault((_split(link.name)[0], choice(link)), []).append(link)
    return [_row(names(links), chosen, links) for (_, chosen), links in groups.items()]


def total(chain: Sequence[LinkReport]) -> Row:
    return _row("total", Choice("", "", ""), chain)


def _row(blocks: str, chosen: Choice, links: Sequence[LinkReport]) -> Row:
    held, parked = sum(link.held_bytes for link in links), sum(link.parked_bytes for link in links)
    return Row(blocks, chosen, len(links), held, parked, max(map(peak, links)))


def names(links: Iterable[LinkReport]) -> str:
    """Returns the links' names with their numbers merged: `visual.{0-3, 7}, layers.0-17, head`."""
    stacks: dict[tuple[str, ...], set[int]] = {}
    for link in links:
        stack, numbers = _split(link.name)
        stacks.setdefault(stack, set()).update(numbers)
    return ", ".join(_spans(sorted(numbers)).join(stack) for stack, numbers in stacks.items())


def _split(name: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Returns the text around a name's last number, and that number if there is one."""
    if found := _NUMBERED.fullmatch(name):
        return (found[1], found[3]), (int(found[2]),)
    return (name,), ()


def _spans(numbers: Sequence[int]) -> str:
    """Returns ascending numbers as `0-17`, `{0-3, 7}` or `{1, 3, ..., 31}`."""
    gaps = {after - before for before, after in pairwise(numbers)}
    if len(numbers) > _LISTED and len(gaps) == 1 and gaps != {1}:
        return f"{{{numbers[0]}, {numbers[1]}, ..., {numbers[-1]}}}"
    spans = []
    for _, run in groupby(enumerate(numbers), key=lambda each: each[1] - each[0]):
        first, *rest = (number for _, number in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return "{" + ", ".join(spans) + "}" if len(spans) > 1 else "".join(spans)
