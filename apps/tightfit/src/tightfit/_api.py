"""The ways in: `compile`, `apply`, `backend`, and the name that `torch.compile` knows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.backend import Backend
from tightfit._backend.call import OWNER, as_step
from tightfit._backend.data_parallel import refuse_data_parallel
from tightfit._backend.fields import Fields, returning_only
from tightfit._spec.model import SpecError, SpecSource, load_spec, without_max_sizes
from tightfit_report import Report


def backend(spec: SpecSource = None, *, budget: object = None) -> Backend:
    """A backend for `torch.compile`. All the graphs that it compiles share its one budget."""
    return Backend(without_max_sizes(load_spec(spec, budget=budget)))


def compile(
    model: Any,
    spec: SpecSource = None,
    *,
    budget: object = None,
    outputs: Fields | None = None,
    **options: Any,
) -> Any:
    """Like `torch.compile`, to which `options` such as `dynamic` and `fullgraph` are passed on.

    A step is one call of the result and its backward. A call raises `BudgetError`, before it runs,
    if the step cannot fit. While training, only the fields named in `outputs` are returned.
    """
    return compile_with(Backend(load_spec(spec, budget=budget)), model, outputs, **options)


def compile_with(owner: Backend, model: Any, outputs: Fields | None = None, **options: Any) -> Any:
    if not isinstance(model, torch.nn.Module):
        return _step(model, model, owner, outputs, options)
    model = _torch.uncompiled(model)

    def forward_for(backend: Backend) -> Any:
        return _torch_compile(model, backend, options).forward

    wrapper = _torch_compile(model, owner, options)
    refuse_data_parallel(wrapper)
    if outputs is None:
        wrapper.forward = as_step(forward_for, owner, model.forward)
    else:
        wrapper.forward = _step(model.__call__, model, owner, outputs, options)
    return wrapper


def apply(
    model: torch.nn.Module,
    spec: SpecSource = None,
    *,
    budget: object = None,
    outputs: Fields | None = None,
    **options: Any,
) -> None:
    """`compile`, in place: the model keeps its class, signature and `state_dict` keys."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"apply changes a torch.nn.Module in place, but got a {type(model).__name__}. "
            "Use tightfit.compile for a function."
        )
    owner = Backend(load_spec(spec, budget=budget))
    refuse_data_parallel(model)
    _torch.compile_in_place(model, lambda call: _step(call, model, owner, outputs, options))


def report(step: Any) -> Report:
    """The plan of the latest step of what `compile`, `apply` or `backend` gave or changed."""
    for holder in (_torch.compiled_call(step), getattr(step, "forward", None), step):
        owner = getattr(holder, OWNER, holder)
        if isinstance(owner, Backend):
            return owner.report()
    raise TypeError(
        f"This {type(step).__name__} was not compiled by tightfit. Pass the result of "
        "tightfit.compile or tightfit.backend, or a model given to tightfit.apply."
    )


def by_name(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="tightfit", options={"budget": ..., "spec": ...})`."""
    given = options or {}
    if unknown := [*(set(given) - {"budget", "spec"}), *([f"mode={mode}"] if mode else [])]:
        raise SpecError(
            f"The tightfit backend does not take {unknown[0]!r}. Its options are 'budget' and "
            "'spec'; other settings go in the spec."
        )
    spec = load_spec(given.get("spec"), budget=given.get("budget"))
    key = _Same(options), repr(spec)
    if (owner := _BY_OPTIONS.get(key)) is None:
        owner = _BY_OPTIONS[key] = backend(spec)
    return owner(graph, inputs)


class _Same:
    """Dynamo passes the same `options` object for every graph of one `torch.compile` call."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self.options = options

    def __hash__(self) -> int:
        return id(self.options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.options is self.options


_BY_OPTIONS = WeakValueDictionary[tuple[_Same, str], Backend]()
"""A backend lasts as long as its graphs do, and its key keeps its `options` alive until then."""


def _step(
    call: Any, model: object, owner: Backend, outputs: Fields | None, options: Mapping[str, Any]
) -> Any:
    original = model.forward if isinstance(model, torch.nn.Module) else call

    def step_of(function: Callable[..., Any]) -> Callable[..., Any]:
        return as_step(lambda backend: _torch_compile(function, backend, options), owner, original)

    if outputs is None:
        return step_of(call)
    return _torch.untraced(returning_only(outputs, call, model, step_of))


def _torch_compile(model: Any, owner: Backend, options: Mapping[str, Any]) -> Any:
    if refused := sorted(options.keys() & {"backend", "mode", "options"}):
        raise TypeError(
            f"tightfit takes no {refused[0]}=. Put compiler settings in the spec's `compile` "
            "section, and use `runtime: {kind: graph_tree}` for CUDA graphs."
        )
    if not callable(model):
        raise TypeError(
            f"A {type(model).__name__} cannot be compiled. Pass a module or a function."
        )
    return torch.compile(model, backend=owner, **options)
