"""A module's compiled call, which `apply` puts in and `remove` takes out.

peft calls the `forward` of the model that it wraps, which would pass that by. So a wrapper that it
puts around an applied model is applied too, with the same budget.

Pickled models name `Applied` and `Recipe` in this module.
"""

import functools
import weakref
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.backend import Backend
from tightfit._backend.call import OWNER
from tightfit._backend.checkpointing import give_back
from tightfit._backend.libraries import is_from
from tightfit._backend.recipe import OPTIMIZER, Recipe
from tightfit._backend.scope import has_budget

_APPLIED = "_tightfit_applied"
"""Torch leaves the compiled call out of a copy, so a module holds it under this name too."""


class Applied:
    """It is made while a copy of the module is still empty."""

    def __init__(
        self,
        module: torch.nn.Module,
        recipe: Recipe,
        optimizer: object = None,
        owner: Backend | None = None,
    ) -> None:
        self.module, self.recipe, owner = module, recipe, owner or recipe.backend(module, optimizer)
        setattr(self, OPTIMIZER, optimizer)
        setattr(self, OWNER, owner)
        self._plain, self._is_free = _torch.plain_call(module), recipe.spec.remat.limit is None
        self._step = recipe.step(self._plain, module, owner)
        earlier = vars(module).get(_APPLIED)
        self.replaced: Any = earlier.replaced if earlier else _torch.compiled_call(module)
        self.wrappers: weakref.WeakSet[Any] = earlier.wrappers if earlier else weakref.WeakSet()
        _torch.compile_in_place(module, self)
        vars(module)[_APPLIED] = self
        _follow_peft()
        for wrapper in self.wrappers:
            Applied(wrapper, recipe, optimizer, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A parent's graph takes the module in, unless that would leave it under no budget."""
        is_traced = torch.compiler.is_dynamo_compiling()
        if is_traced and (self._is_free or has_budget() or _is_exporting()):
            return self._plain(*args, **kwargs)
        return self._step(*args, **kwargs)

    def __reduce__(self) -> Any:
        return Applied, (self.module, self.recipe)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Traced by torch 2.11, this would always be true."""
    return torch.compiler.is_exporting()


def undo(model: torch.nn.Module) -> bool:
    """False if the model is not applied."""
    if (applied := vars(model).pop(_APPLIED, None)) is None:
        return False
    _torch.restore_call(model, applied.replaced)
    give_back(model)
    owner = getattr(applied, OWNER)
    owner.release()
    owner.ledger.job.leave()
    for other in [*applied.wrappers, *(model.children() if _wraps(model) else ())]:
        undo(other)
    return True


def _wraps(module: torch.nn.Module) -> bool:
    return is_from("peft", module) and not hasattr(type(module), "get_base_layer")


@functools.cache
def _follow_peft() -> None:
    def on_child(parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
        if child is None or torch.compiler.is_dynamo_compiling():
            return
        if (applied := vars(child).get(_APPLIED)) and _wraps(parent):
            applied.wrappers.add(parent)
            Applied(parent, applied.recipe, getattr(applied, OPTIMIZER), getattr(applied, OWNER))

    torch.nn.modules.module.register_module_module_registration_hook(on_child)
