"""Forecasts the links of a step that are still to come: from earlier steps, or the module tree."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from tightfit_chain._find.blocks import Block, Stacks
from tightfit_chain._plan.visits import History, Stretch, Visit, Weigh

END = "end", 0
_HEAD = 6
"""A tiled head is taken to need this many times its input, beside its weight's gradient."""
_LOSS = 2
"""The same for what follows the blocks of a model that has no weights for a head."""


def forecast(
    seen: Sequence[Visit], history: History, sides: tuple[int, ...], stacks: Stacks, weigh: Weigh
) -> list[Visit]:
    """Returns the whole step, given its links so far. `sides` are those of its arguments."""
    *past, visit = seen
    earlier, later = history.like(seen, sides), list[Visit]()
    places = [each.place for each in earlier]
    if earlier:
        then = earlier[at := places.index(visit.place)]
        visit = _shared(with_history(visit, then), then.input)
        rise = visit.other + visit.input - then.other - then.input
        later = [replace(each, other=max(each.other + rise, 0)) for each in earlier[at + 1 :]]
    elif not past:  # The caller of the first block mostly holds its inputs, as embeddings.
        visit = _shared(visit, 0)
    if not earlier or len(history.paths) > 1:  # Blocks that were skipped then may run now.
        known = {name for name, _ in places}
        blocks = _blocks_after(visit.place[0], stacks, all_stacks=not earlier)
        between = history.forward[visit.place].most(visit.volume) * bool(past)
        unknown = [block for block in blocks if block.name not in known]
        later[:0] = _repeating([*past, visit], unknown, stacks, Stretch(scratch=between), weigh)
    whole = [*past, visit, *later]
    return whole if earlier else [*whole, _ending(whole, stacks, weigh)]


def with_history(visit: Visit, earlier: Visit) -> Visit:
    """Returns a visit with what only the end of an earlier step has shown of its place."""
    was_shared = earlier.input == 0 and earlier.subject is visit.subject
    follows = visit.follows and not was_shared
    return replace(
        visit, before=earlier.before, late=earlier.late, doubt=earlier.doubt, follows=follows
    )


def _shared(visit: Visit, own: int) -> Visit:
    """Returns a visit of whose inputs the script will go on holding all but `own` bytes."""
    held = max(visit.input - own, 0)
    return replace(visit, input=visit.input - held, other=visit.other + held)


def _blocks_after(name: str, stacks: Stacks, all_stacks: bool) -> list[Block]:
    """Returns the blocks that follow one in its stack, and with `all_stacks` in later ones too."""
    for index, blocks in enumerate(stacks.lists):
        if name in (names := [block.name for block in blocks]):
            later = [block for each in stacks.lists[index + 1 :] for block in each] * all_stacks
            return [*blocks[names.index(name) + 1 :], *later]
    return []


def _repeating(
    seen: Sequence[Visit], blocks: Sequence[Block], stacks: Stacks, before: Stretch, weigh: Weigh
) -> list[Visit]:
    """Returns visits for these blocks, each like the latest of its kind or else the latest one."""
    kinds = {block.name: block.kind for block in stacks.blocks}
    last, found = seen[-1], list[Visit]()
    by_name: dict[str, list[Visit]] = {}
    for visit in seen:
        by_name.setdefault(visit.place[0], []).append(visit)
    models: dict[object, list[Visit]] = {}
    for name, visits in by_name.items():  # The running block may not have shown all its links.
        if name != last.place[0] or len(visits) >= len(models.get(kinds.get(name), ())):
            models[kinds.get(name)] = (
                visits[-1:] if len({x.subject for x in visits}) == 1 else visits
            )
    is_repeat = len(seen) > 2 and all(x.place[0] in kinds for x in seen[-3:])
    rise = max(last.other - seen[-2].other, 0) if is_repeat else 0
    for block in blocks:
        for number, visit in enumerate(models.get(block.kind, [last])):
            other = last.other + max(last.input - last.volume, 0) + rise * (len(found) + 1)
            found.append(
                replace(
                    visit,
                    place=(block.name, number),
                    other=other,
                    input=min(visit.volume, visit.input)
                    or visit.volume * (len(seen) == 1 and bool(visit.weights)),
                    follows=True,
                    weights={}
                    if number
                    else weigh(x for x in block.module.parameters() if x.requires_grad),
                    before=before,
                )
            )
    return found


def _ending(visits: Sequence[Visit], stacks: Stacks, weigh: Weigh) -> Visit:
    """Returns a last visit that leaves room for a head, with the weights that nothing has read."""
    modules = {module for root in stacks.roots.values() for module in root.modules()}
    uses = Counter[torch.Tensor](x for module in modules for x in module.parameters(recurse=False))
    looked_up = (each.weight for each in modules if isinstance(each, nn.Embedding))
    known = {key for visit in visits for key in visit.weights}
    known.update(weigh(weight for weight in looked_up if uses[weight] == 1))
    trained = weigh(each for each in uses if each.requires_grad)
    weights = {key: size for key, size in trained.items() if key not in known}
    last = visits[-1]
    if last.place[0] not in {block.name for block in stacks.blocks}:  # It is the head itself.
        return Visit(END, None, volume=last.volume, other=last.other)
    in_blocks = {each for block in stacks.blocks for each in block.module.parameters()}
    has_head = any(each.dim() > 1 for each in uses if each not in in_blocks)
    scratch = (_HEAD if has_head else _LOSS) * last.volume + max(weights.values(), default=0)
    return Visit(END, None, volume=last.volume, other=last.other, before=Stretch(weights, scratch))
