"""The ways in: `compile`, `apply`, `remove`, `backend`, and the name that `torch.compile` knows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tightfit import _torch
from tightfit._backend.backend import Backend
from tightfit._backend.call import OWNER
from tightfit._backend.compiled import Applied, undo
from tightfit._backend.data_parallel import refuse_data_parallel
from tightfit._backend.offloading import read_device
from tightfit._backend.recipe import Recipe
from tightfit._backend.sharing import backend_for_options
from tightfit._spec.model import SpecError, SpecSource, load_spec, without_max_sizes
from tightfit_adapters import Fields
from tightfit_adapters import step_in_backward as step_in_backward
from tightfit_remat import BudgetError as BudgetError
from tightfit_remat import ScheduleError as ScheduleError
from tightfit_report import Report


def backend(spec: SpecSource = None, *, budget: object = None, total: object = None) -> Backend:
    """Returns a backend for `torch.compile`. All the graphs that it compiles share one budget."""
    return Backend(without_max_sizes(load_spec(spec, budget=budget, total=total)))


def compile(
    model: Any,
    spec: SpecSource = None,
    *,
    budget: object = None,
    outputs: Fields | None = None,
    total: object = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    device: torch.device | str | int | None = None,
    offload: Literal["auto", "never"] | None = None,
    **options: Any,
) -> Any:
    """Like `torch.compile`, to which `options` such as `dynamic` and `fullgraph` are passed on.

    A step is one call of the result and its backward. `total` bounds all that the job holds on the
    device, for which an `optimizer` or a list of them may be named; `budget` bounds the step alone.
    A call raises `BudgetError` if the step cannot fit, before any gradient changes. While
    training, only the fields named in `outputs` are returned.

    `device` is where the job runs: the model and each call's arguments are moved there. With
    `offload="auto"`, what does not fit in the total stays on the host, weights included.
    """
    spec = load_spec(spec, budget=budget, total=total, offload=offload)
    recipe = Recipe(spec, outputs, options, read_device(device))
    step = recipe.compile(model, optimizer=optimizer)
    recipe.welcome(_torch.uncompiled(model), _owner_of(step))
    return step


def apply(
    model: torch.nn.Module,
    spec: SpecSource = None,
    *,
    budget: object = None,
    outputs: Fields | None = None,
    total: object = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    device: torch.device | str | int | None = None,
    offload: Literal["auto", "never"] | None = None,
    **options: Any,
) -> None:
    """Compiles a model in place, as `compile` would. Its class and `state_dict` keys stay."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"apply changes a torch.nn.Module in place, but got a {type(model).__name__}. "
            "Use tightfit.compile for a function."
        )
    spec = load_spec(spec, budget=budget, total=total, offload=offload)
    recipe = Recipe(spec, outputs, options, read_device(device))
    refuse_data_parallel(model)
    Applied(module := _without_ddp(model), recipe, optimizer)
    recipe.welcome(module, _owner_of(module))


def remove(model: torch.nn.Module) -> None:
    """Undoes `apply`, for the model and any LoRA wrapper, and its hooks and patches of torch."""
    if not (isinstance(model, torch.nn.Module) and undo(_without_ddp(model))):
        raise ValueError(
            f"This {type(model).__name__} was not given to tightfit.apply, so there is nothing to "
            "remove. After tightfit.compile, call the original model, which is unchanged."
        )


def report(step: Any) -> Report:
    """Returns the plan of the latest step of a compiled function, an applied model or a backend."""
    return _owner_of(step).report()


def _owner_of(step: Any) -> Backend:
    for holder in (_torch.compiled_call(_without_ddp(step)), getattr(step, "forward", None), step):
        owner = getattr(holder, OWNER, holder)
        if isinstance(owner, Backend):
            return owner
    raise TypeError(
        f"This {type(step).__name__} was not compiled by tightfit. Pass the result of "
        "tightfit.compile or tightfit.backend, or a model given to tightfit.apply."
    )


def _without_ddp(model: Any) -> Any:
    """Returns the module inside a DDP wrapper, so that the order of the two does not matter."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def by_name(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """The backend behind `torch.compile(model, backend="tightfit", options={"budget": ...})`."""
    given = options or {}
    if unknown := [
        *(set(given) - {"budget", "total", "spec"}),
        *([f"mode={mode}"] if mode else []),
    ]:
        raise SpecError(
            f"The tightfit backend does not take {unknown[0]!r}. Its options are 'budget', "
            "'total' and 'spec'; other settings go in the spec."
        )
    spec = load_spec(given.get("spec"), budget=given.get("budget"), total=given.get("total"))
    return backend_for_options(options, without_max_sizes(spec))(graph, inputs)
