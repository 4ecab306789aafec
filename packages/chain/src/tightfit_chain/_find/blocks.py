"""Finds repeated blocks in a module tree: siblings of one class in a list."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

IsLayer = Callable[[nn.Module], bool]
_LISTS = nn.ModuleList, nn.Sequential, nn.ModuleDict
_POSITION = re.compile(r"(idx|index|id|number|num)$")
"""The attributes by which a block knows its place, and which its ops seldom depend on."""
_REPEATS = 4
"""With this many blocks to each kind, tracing each kind is quicker than tracing them all."""


@dataclass(frozen=True, eq=False)
class Block:
    name: str
    module: nn.Module
    parents: tuple[nn.Module, ...]
    """The modules that hold it, the outermost first."""
    kind: Hashable = field(repr=False)
    """Equal for blocks that are likely to run the same ops. Dynamo's guards have the last word."""


@dataclass(frozen=True)
class Stacks:
    """The lists of blocks in some modules."""

    roots: Mapping[str, nn.Module]
    lists: tuple[tuple[Block, ...], ...]
    _children: tuple[tuple[nn.Module, list[nn.Module]], ...] = field(repr=False)

    @property
    def blocks(self) -> list[Block]:
        return [block for blocks in self.lists for block in blocks]

    @property
    def repeat_often(self) -> bool:
        return len(self.blocks) >= _REPEATS * len({block.kind for block in self.blocks})

    def are_of(self, roots: Mapping[str, nn.Module]) -> bool:
        """True if these are the same modules, and no block has been added, moved or replaced."""
        return self.roots == roots and all([*x.children()] == own for x, own in self._children)


def find_stacks(
    roots: Mapping[str, nn.Module],
    patterns: Sequence[str] = (),
    is_layer: IsLayer = lambda _: False,
) -> Stacks:
    """Returns the modules whose paths match, or with no patterns the repeated blocks.

    Those count only if they have at least half of the weights, apart from embeddings and heads.
    A module in a list that `is_layer` is a block even if it has no sibling.
    """
    found: dict[nn.Module, dict[nn.Module, Block]] = {}
    for prefix, root in roots.items():
        for block in _search(prefix, root, (), patterns, is_layer):
            if not any(block.module in blocks for blocks in found.values()):
                found.setdefault(block.parents[-1], {})[block.module] = block
    lists = tuple(tuple(blocks.values()) for blocks in found.values())
    if not (patterns or _are_most_of(roots, [x for blocks in found.values() for x in blocks])):
        return Stacks(roots, (), ())
    holders = {parent for blocks in lists for parent in blocks[0].parents}
    return Stacks(roots, lists, tuple((each, [*each.children()]) for each in holders))


def _search(
    path: str,
    module: nn.Module,
    parents: tuple[nn.Module, ...],
    patterns: Sequence[str],
    is_layer: IsLayer,
) -> Iterator[Block]:
    parents, repeated = (*parents, module), () if patterns else _repeated(module, is_layer)
    for name, child in module.named_children():
        name = f"{path}.{name}" if path else name
        if child in repeated or any(_matches(name, pattern) for pattern in patterns):
            yield Block(name, child, parents, (_structure(child), _settings(child)))
        else:
            yield from _search(name, child, parents, patterns, is_layer)


def _matches(path: str, pattern: str) -> bool:
    return fnmatchcase(path, pattern) or fnmatchcase(f".{path}", pattern)


def _repeated(module: nn.Module, is_layer: IsLayer) -> list[nn.Module]:
    """Returns the blocks in a list. Stages, which hold lists of their own, are none."""
    if not isinstance(module, _LISTS):
        return []
    children = list(filter(_may_be_block, module.children()))
    counts = Counter(map(type, children))
    siblings = [child for child in children if counts[type(child)] > 1 or is_layer(child)]
    if siblings and all(isinstance(x, nn.Sequential) and _is_one_stack(x) for x in siblings):
        return []
    are_alike = 2 * len(set(map(_structure, siblings))) <= len(siblings)
    if are_alike or not any(_has_alike_blocks(each) for x in siblings for each in x.modules()):
        return siblings
    return []


def _is_one_stack(module: nn.Module) -> bool:
    children = list(module.children())
    is_one_class = len(children) > 1 and len(set(map(type, children))) == 1
    return is_one_class and all(map(_may_be_block, children))


def _has_alike_blocks(module: nn.Module) -> bool:
    children = filter(_may_be_block, module.children() if isinstance(module, _LISTS) else ())
    return any(count > 1 for count in Counter(map(type, children)).values())


def _may_be_block(module: nn.Module) -> bool:
    """True for a module with weights, unless it is a single layer or cannot be called."""
    weighty = sum(any(True for _ in each.parameters(recurse=False)) for each in module.modules())
    is_torchs = type(module).__module__.startswith("torch.nn.")
    is_wrapped_layer = hasattr(module, "get_base_layer") or hasattr(module, "parametrizations")
    is_single = is_wrapped_layer or (is_torchs and not any(True for _ in module.children()))
    return weighty > 0 and not (is_single or isinstance(module, nn.ModuleList | nn.ModuleDict))


def _structure(module: nn.Module) -> Hashable:
    shapes = ((each.shape, each.dtype) for each in module.parameters())
    return tuple(map(type, module.modules())), tuple(shapes)


def _settings(module: nn.Module) -> Hashable:
    return tuple(
        (key, value)
        for each in module.modules()
        for key, value in vars(each).items()
        if isinstance(value, int | float | str | None)
        and not (_POSITION.search(key) or key == "training")
    )


def _are_most_of(roots: Mapping[str, nn.Module], blocks: list[nn.Module]) -> bool:
    modules = {each for root in roots.values() for each in root.modules()}
    words = {each.num_embeddings for each in modules if isinstance(each, nn.Embedding)}
    inside = {weight for block in blocks for weight in block.parameters()}
    rest = {weight for root in roots.values() for weight in root.parameters()} - inside
    others = (weight for weight in rest if not words.intersection(weight.shape[:1]))
    return bool(blocks) and sum(x.numel() for x in inside) >= sum(x.numel() for x in others)
