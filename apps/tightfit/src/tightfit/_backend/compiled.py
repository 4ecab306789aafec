"""A module's compiled call, which `apply` puts in and `remove` takes out.

Models that were saved before the format had a version name `Applied` and `Recipe` in this module.
"""

import copy
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.backend import Backend
from tightfit._backend.call import OWNER
from tightfit._backend.data_parallel import _refuse
from tightfit._backend.recipe import OPTIMIZER, Recipe
from tightfit_adapters import Adapters, follow_wrappers, has_budget, is_wrapper
from tightfit_step import release_patches

_APPLIED = "_tightfit_applied"
"""Torch leaves the compiled call out of a copy, so a module holds it under this name too."""


class Applied:
    """The compiled call that `apply` installs. Unpickling builds it before the module has state."""

    def __init__(
        self,
        module: torch.nn.Module,
        recipe: Recipe,
        optimizer: object = None,
        owner: Backend | None = None,
    ) -> None:
        if owner is None:  # Or the module wraps the one that the backend has adopted.
            owner = recipe.backend(module)
            owner.tracker.adopt(module, optimizer, is_in_place=True)
        self.module, self.recipe = module, recipe
        setattr(self, OPTIMIZER, optimizer)
        setattr(self, OWNER, owner)
        earlier = vars(module).get(_APPLIED)
        self.adapters: Adapters = earlier.adapters if earlier else Adapters(module)
        self.replaced: Any = earlier.replaced if earlier else _torch.compiled_call(module)
        self.wrappers: weakref.WeakSet[Any] = earlier.wrappers if earlier else weakref.WeakSet()
        self._plain, self._is_free = _torch.plain_call(module), recipe.spec.remat.limit is None
        call = _torch.with_a_frame(module, self._plain)
        self._step = recipe.step(call, module, owner, self.adapters)
        _torch.compile_in_place(module, self)
        _torch.on_replication(module, self.refuse_replication)
        vars(module)[_APPLIED] = self
        follow_wrappers(self, _apply_to_wrapper)
        if earlier:
            earlier.release(keeping=owner)
        for wrapper in self.wrappers:
            Applied(wrapper, recipe, optimizer, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the step. A parent's graph takes the module in, unless it would lose its budget."""
        is_traced = torch.compiler.is_dynamo_compiling()
        if is_traced and (self._is_free or has_budget() or _is_exporting()):
            return self._plain(*args, **kwargs)
        return self._step(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self.recipe.saved("applied", self.module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Applied":
        return Applied(copy.deepcopy(self.module, memo), self.recipe)

    def refuse_replication(self) -> None:
        """Raises for `nn.DataParallel`. As a method, it adds no name to a saved model."""
        _refuse()

    def release(self, keeping: Backend | None = None) -> None:
        """Undoes the patches that this call needs, and its backend's unless that is `keeping`."""
        release_patches(self)
        if (owner := getattr(self, OWNER)) is not keeping:
            owner.offloading.close(self.module)
            owner.release()
            owner.tracker.close()


def restore(module: torch.nn.Module, data: Mapping[str, Any]) -> Any:
    """Compiles a model that was saved whole as it was compiled before. `torch.load` calls this."""
    recipe = Recipe.from_saved(data)
    return Applied(module, recipe) if data["kind"] == "applied" else recipe.compile(module)


restore.__module__ = "tightfit"  # Pickles store this name.


def undo(model: torch.nn.Module) -> bool:
    """Undoes `apply`. Returns False if the model is not applied."""
    if (applied := vars(model).pop(_APPLIED, None)) is None:
        return False
    _torch.restore_call(model, applied.replaced)
    applied.adapters.detach()
    applied.release()
    for other in [*applied.wrappers, *(model.children() if is_wrapper(model) else ())]:
        undo(other)
    return True


def _apply_to_wrapper(wrapper: torch.nn.Module, child: torch.nn.Module) -> None:
    """Gives a wrapper that calls an applied model's `forward` directly the same budget."""
    if applied := vars(child).get(_APPLIED):
        applied.wrappers.add(wrapper)
        Applied(wrapper, applied.recipe, getattr(applied, OPTIMIZER), getattr(applied, OWNER))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """True under `torch.export`. Traced by torch 2.11, torch's own function would always be."""
    return torch.compiler.is_exporting()
