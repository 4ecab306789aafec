"""How a model is compiled. A copy or a pickle of the model is compiled anew in the same way."""

import copy
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.backend import Backend
from tightfit._backend.call import as_step
from tightfit._backend.data_parallel import refuse_data_parallel
from tightfit._backend.engines import has_ranks
from tightfit._backend.router import Router
from tightfit._backend.sharing import backend_for
from tightfit._backend.streaming import PlacingRouter
from tightfit._spec.model import PipelineSpec, load_spec, spec_as_data
from tightfit._torch import frames
from tightfit_adapters import CACHES, Adapters, Fields, is_generating, with_fewer_outputs

OPTIMIZER = "tightfit_optimizer"
"""The attribute by which a step holds the optimizer that was named. Its backend holds it weakly."""
_FORMAT = 1
_Call = Callable[..., Any]


@dataclass(frozen=True)
class Recipe:
    """The arguments of `compile` or `apply`. `options` go to `torch.compile`."""

    spec: PipelineSpec
    outputs: Fields | None
    options: Mapping[str, Any]
    device: torch.device | None = None

    def __post_init__(self) -> None:
        if refused := sorted(self.options.keys() & {"backend", "mode", "options"}):
            raise TypeError(
                f"tightfit takes no {refused[0]}=. Put compiler settings in the spec's `compile` "
                "section, and use `runtime: {kind: graph_tree}` for CUDA graphs."
            )

    def compile(self, model: Any, owner: Backend | None = None, optimizer: object = None) -> Any:
        if not callable(model):
            raise TypeError(
                f"A {type(model).__name__} cannot be compiled. Pass a module or a function."
            )
        module = _torch.uncompiled(model)
        owner, adapters = owner or self.backend(module), Adapters(module)
        owner.tracker.adopt(module, optimizer)
        if not isinstance(module, torch.nn.Module):
            step = self.step(model, model, owner, adapters)
            vars(step)[OPTIMIZER] = optimizer
            return step
        wrapper = self._through(module, owner)
        whole = lambda backend: self._through(module, backend).forward  # noqa: E731
        wrapper.forward = self.step(module.__call__, module, owner, adapters, whole)
        vars(wrapper.forward)[OPTIMIZER] = optimizer
        refuse_data_parallel(wrapper)
        # On the instance, since Dynamo does not know a subclass of its wrapper.
        vars(wrapper)["__reduce_ex__"] = lambda _: self.saved("compiled", module)
        vars(wrapper)["__deepcopy__"] = lambda memo: self.compile(copy.deepcopy(module, memo))
        return wrapper

    def backend(self, model: object) -> Backend:
        return backend_for(model, self.spec, {"outputs": self.outputs, **self.options}, self.device)

    def welcome(self, model: object, owner: Backend) -> None:
        """Moves a model to the device that was named, as far as that is known to hold it."""
        if isinstance(model, torch.nn.Module):
            owner.offloading.welcome(model, self._may_chain() and not has_ranks())

    def step(
        self,
        call: _Call,
        model: Any,
        owner: Backend,
        adapters: Adapters,
        whole: Callable[[Backend], _Call] | None = None,
    ) -> Any:
        """Returns `call` of the model as one step. `whole` compiles it if no output is dropped."""

        def step_of(function: _Call) -> _Call:
            return as_step(
                function, partial(self._through, function), owner, model, adapters, route
            )

        def uncompiled(function: _Call, _: _Call) -> Router:
            router = route(function, function)
            assert isinstance(router, PlacingRouter)
            router.compiles = False
            return router

        def route(function: _Call, compiled: _Call) -> Router:
            owner.chain.is_symbolic = self.options.get("dynamic") is not False
            compile_call = partial(self._through, backend=owner)
            kind = PlacingRouter if owner.offloading else Router
            return kind(owner, model, function, compiled, compile_call, self._may_chain())

        is_budgeted = self.spec.remat.limit is not None
        if step := with_fewer_outputs(call, model, step_of, self.outputs, is_budgeted):
            if owner.offloading:
                generating = as_step(call, lambda _: call, owner, model, adapters, uncompiled)
                step = _unless_generating(step, generating)
            return _torch.untraced(step)
        return as_step(call, whole, owner, model, adapters, route) if whole else step_of(call)

    def saved(self, kind: str, module: torch.nn.Module) -> tuple[Any, ...]:
        """Returns the `__reduce__` of a model's step: `tightfit.restore`, and versioned data."""
        data = {"version": _FORMAT, "kind": kind, "spec": spec_as_data(self.spec)}
        data |= {"outputs": self.outputs, "options": dict(self.options)}
        data |= {"device": str(self.device)} if self.device else {}
        return importlib.import_module("tightfit").restore, (module, data)

    @staticmethod
    def from_saved(data: Mapping[str, Any]) -> "Recipe":
        if data["version"] != _FORMAT:
            raise ValueError(
                f"This model was saved in tightfit's format {data['version']!r}, and this release "
                f"reads {_FORMAT}. Upgrade tightfit."
            )
        device = torch.device(data["device"]) if "device" in data else None
        return Recipe(load_spec(data["spec"]), data["outputs"], data["options"], device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrates a model that was saved before there was a format, whose spec may lack keys."""
        vars(self).update(state, spec=load_spec(spec_as_data(state["spec"])))

    def _may_chain(self) -> bool:
        """False if the settings ask for something that only a whole graph has."""
        remat, compiler = self.spec.remat, self.spec.compile.compiler
        is_plain = (
            remat.policy == "peak" and self.spec.runtime.kind == "direct" and compiler != "regional"
        )
        is_whole = (
            self.options.get("fullgraph")
            or self.options.get("disable")
            or remat.regather == "always"
            or not set(CACHES).isdisjoint(self.outputs or ())
        )
        return remat.limit is not None and remat.blocks != "never" and is_plain and not is_whole

    def _through(self, model: Any, backend: Backend) -> Any:
        compiled = torch.compile(model, backend=backend, **self.options)
        return frames.compiling_under(compiled, backend.compilations.compiling)


def _unless_generating(step: _Call, generating: _Call) -> _Call:
    """Has the calls of `generate`, which are not compiled, still find their weights."""

    @wraps(step)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (generating if is_generating(kwargs) else step)(*args, **kwargs)

    return choose
