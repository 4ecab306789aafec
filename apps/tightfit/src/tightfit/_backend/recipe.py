"""What `compile` makes. A copy or a pickle of a model is compiled anew, as it was."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.backend import Backend
from tightfit._backend.call import as_step
from tightfit._backend.data_parallel import refuse_data_parallel
from tightfit._backend.libraries import has_cache, is_pretrained
from tightfit._backend.outputs.named import Fields, returning_only
from tightfit._backend.outputs.unread import deferring_unread
from tightfit._backend.sharing import backend_for
from tightfit._spec.model import PipelineSpec

OPTIMIZER = "tightfit_optimizer"
"""The attribute by which a step holds the optimizer that was named. Its backend holds it weakly."""


@dataclass(frozen=True)
class Recipe:
    spec: PipelineSpec
    outputs: Fields | None
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if refused := sorted(self.options.keys() & {"backend", "mode", "options"}):
            raise TypeError(
                f"tightfit takes no {refused[0]}=. Put compiler settings in the spec's `compile` "
                "section, and use `runtime: {kind: graph_tree}` for CUDA graphs."
            )

    def __deepcopy__(self, _: object) -> "Recipe":
        return self

    def compile(self, model: Any, owner: Backend | None = None, optimizer: object = None) -> Any:
        if not callable(model):
            raise TypeError(
                f"A {type(model).__name__} cannot be compiled. Pass a module or a function."
            )
        if not isinstance(model, torch.nn.Module):
            step = self.step(model, model, owner or self.backend(model, optimizer))
            vars(step)[OPTIMIZER] = optimizer
            return step
        module = _torch.uncompiled(model)
        owner = owner or self.backend(module, optimizer)
        wrapper = self._through(module, owner)
        if self.outputs is None and not is_pretrained(module):
            wrapper.forward = as_step(lambda b: self._through(module, b).forward, owner, module)
        else:
            wrapper.forward = self.step(module.__call__, module, owner)
        vars(wrapper.forward)[OPTIMIZER] = optimizer
        refuse_data_parallel(wrapper)
        # On the instance, since Dynamo does not know a subclass of its wrapper.
        vars(wrapper)["__reduce_ex__"] = lambda _: (self.compile, (module,))
        vars(wrapper)["__deepcopy__"] = lambda memo: self.compile(copy.deepcopy(module, memo))
        return wrapper

    def backend(self, model: object, optimizer: object = None) -> Backend:
        owner = backend_for(model, self.spec, {"outputs": self.outputs, **self.options})
        owner.ledger.job.beside.adopt(model)
        if optimizer is not None:
            owner.ledger.job.name_optimizer(optimizer)
        return owner

    def step(self, call: Any, model: Any, owner: Backend) -> Any:
        def step_of(function: Callable[..., Any]) -> Callable[..., Any]:
            return as_step(lambda backend: self._through(function, backend), owner, model)

        if self.outputs is not None:
            step = returning_only(self.outputs, call, model, step_of)
        elif not is_pretrained(model):
            return step_of(call)
        elif self.spec.remat.limit is None:
            step = step_of(call)
        else:
            step = deferring_unread(step_of(call), call, step_of)

        @functools.wraps(step)
        def unless_generating(*args: Any, **kwargs: Any) -> Any:
            """A growing cache would be compiled several times, and no plan lowers its memory."""
            is_generating = not torch.is_grad_enabled() and has_cache(kwargs)
            return (call if is_generating else step)(*args, **kwargs)

        return _torch.untraced(unless_generating)

    def _through(self, model: Any, backend: Backend) -> Any:
        compiled = torch.compile(model, backend=backend, **self.options)
        return _torch.compiling_under(compiled, backend.compilations.compiling)
