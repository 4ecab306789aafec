"""Finds the repeated blocks of a model, the ones that a person would checkpoint, by structure.

A block is a module with several weight matrices whose kind appears more than once among the
children of one module. Where blocks nest, the outer one is taken (a layer, not its experts),
unless it is only a stage: a run of inner blocks with at most one weight matrix of its own.
"""

from collections import Counter
from collections.abc import Iterable

from torch import nn

_LISTS = (nn.ModuleList, nn.ModuleDict)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the blocks in the model's order, or an empty list if no module repeats."""
    everything = list(model.modules())
    containers = [module for module in everything if isinstance(module, (*_LISTS, nn.Sequential))]
    # Each later attempt is looser: blocks held as attributes, then blocks of a single matrix.
    for parents, least in ((containers, 2), (everything, 2), (everything, 1)):
        if blocks := _outermost(model, _repeated_kinds(parents, least)):
            return list(dict.fromkeys(blocks))
    return []


def _repeated_kinds(parents: Iterable[nn.Module], least_matrices: int) -> set[object]:
    kinds: set[object] = set()
    for parent in parents:
        counts = Counter(
            _kind(child)
            for child in parent.children()
            if any(True for _ in child.children())
            and not isinstance(child, _LISTS)
            and len(_matrices(child)) >= least_matrices
        )
        kinds.update(kind for kind, count in counts.items() if count > 1)
    return kinds


def _outermost(module: nn.Module, kinds: set[object]) -> list[nn.Module]:
    blocks = []
    for child in module.children():
        inner = _outermost(child, kinds)
        is_block = _kind(child) in kinds and not _is_stage(child, inner)
        blocks += [child] if is_block else inner
    return blocks


def _is_stage(module: nn.Module, inner: list[nn.Module]) -> bool:
    return bool(inner) and len(_matrices(module).difference(*map(_matrices, inner))) <= 1


def _kind(module: nn.Module) -> object:
    """Returns the module's type, or for a plain ``Sequential`` the kinds of its children."""
    if type(module) is nn.Sequential:
        return tuple(_kind(child) for child in module)
    return type(module)


def _matrices(module: nn.Module) -> set[int]:
    return {id(parameter) for parameter in module.parameters() if parameter.ndim > 1}
