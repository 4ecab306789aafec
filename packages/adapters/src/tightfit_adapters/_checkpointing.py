"""Takes over the checkpointing that transformers and diffusers put around a model's layers.

Theirs recomputes the same whatever the budget, and often cannot be traced. The model's switch stays
on, so the model still makes no cache, and a layer that runs uncompiled is still checkpointed. The
hook that makes the embeddings need a gradient is skipped too, since only a checkpoint needs it.
"""

import logging
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import checkpoint as torchs_checkpoint

from tightfit_adapters import _torch
from tightfit_adapters._caches import is_cache
from tightfit_adapters._library import Adapter
from tightfit_adapters._scope import BUDGETED, CHAINED, has_budget

_log = logging.getLogger("tightfit")
_SWITCH, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"
_SUPPORTS = "supports_gradient_checkpointing"
_LIBRARIES = "transformers.", "peft.", "diffusers."
_HOOKS = "make_inputs_require_grads", "make_inputs_require_grad"  # transformers' and peft's
_SETTINGS = "use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "early_stop"
"""The keywords that are a checkpoint's own, and not its layer's."""
_SEEN = weakref.WeakSet[torch.nn.Module]()
"""The modules that have the switch, in every model."""


class Checkpointing(Adapter):
    """It looks before every call: trainers turn checkpointing on late, or off and on each step."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        _SEEN.update(layers := [module for module in model.modules() if hasattr(module, _SWITCH)])
        self._layers: list[dict[str, Any]] = [vars(layer) for layer in layers]
        self._embeddings = [x for x in model.modules() if isinstance(x, torch.nn.Embedding)]
        self._first_hooks: dict[torch.nn.Module, tuple[int, Any]] = {}
        self._has_said = False

    @staticmethod
    def matches(model: object) -> bool:
        return any(hasattr(module, _SWITCH) for module in _modules(model))

    def before_call(self, arguments: Mapping[str, Any], is_planned: bool) -> None:
        self._merge_hooks()
        if is_planned:
            self._take_over()

    def _take_over(self) -> None:
        is_on = False
        for layer in self._layers:
            if layer.get(_SWITCH) and (theirs := layer.get(_FUNCTION)):
                is_on = True
                if not _is_ours(theirs):
                    layer[_FUNCTION] = _standing_in(_unless_planned, theirs)
                    self._say()
        for embedding, (key, hook) in self._first_hooks.items():
            if key in (hooks := _torch.forward_hooks(embedding)):
                hooks[key] = hook if is_on else hook.args[0]

    def _merge_hooks(self) -> None:
        """Keeps one of the equal hooks that each turning on adds, since a new hook recompiles."""
        for embedding in self._embeddings:
            hooks = _torch.forward_hooks(embedding)
            for key, hook in list(hooks.items()):
                if getattr(hook, "__name__", "") in _HOOKS:
                    ours = key, _standing_in(_unless_traced, hook)
                    first_key, first = self._first_hooks.setdefault(embedding, ours)
                    if key != first_key:
                        del hooks[key]
                        hooks.setdefault(first_key, first.args[0])

    def _say(self) -> None:
        if not self._has_said:
            self._has_said = True
            _log.warning(
                "tightfit takes over %s's gradient checkpointing, and recomputes only what the "
                "budget needs.",
                type(self.model).__name__,
            )


def in_checkpoints(inputs: Sequence[object]) -> frozenset[int]:
    """Returns the positions of the weights that lie in checkpoints which were taken over."""
    on = {
        m for m in _SEEN if m.training and getattr(m, _SWITCH) and _is_ours(vars(m).get(_FUNCTION))
    }
    layers = (module for module in on if sum(each in on for each in module.modules()) == 1)
    weights = {id(weight) for layer in layers for weight in layer.parameters()}
    return frozenset(i for i, each in enumerate(inputs) if id(each) in weights)


@contextmanager
def planning_layers(layers: Collection[torch.nn.Module]) -> Iterator[None]:
    """Has the library's checkpoints around these layers skipped, since a chain plans them."""
    token = CHAINED.set(layers)
    try:
        yield
    finally:
        CHAINED.reset(token)


def is_layer(module: torch.nn.Module) -> bool:
    """True for a module that transformers would put a checkpoint around."""
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


def offers_checkpoint(
    layer: torch.nn.Module, parents: Sequence[torch.nn.Module], arguments: Sequence[object]
) -> bool:
    """True if the script has the layer checkpointed, or its library would on request.

    Without the script's word, a hook inside the layer rules that out, since it would run twice.
    """
    switched = [each for each in (*parents, layer) if hasattr(each, _SWITCH)][-1:]
    if not switched or any(map(is_cache, arguments)):
        return False
    if getattr(switched[0], _SWITCH) and layer.training:
        return True
    supports = [getattr(x, _SUPPORTS, getattr(x, f"_{_SUPPORTS}", None)) for x in parents]
    inside = (each for child in layer.children() for each in child.modules())
    hooks = (hook for each in inside for hook in _torch.hooks_in_forward(each))
    is_quiet = all(str(getattr(x, "__module__", "")).startswith(_LIBRARIES) for x in hooks)
    return is_quiet and bool(next((x for x in reversed(supports) if x is not None), False))


def from_checkpoints(graph: Graph) -> list[Node]:
    """Returns the nodes that were traced inside checkpoints which were taken over."""
    frame = f", in {_unless_planned.__name__}\n"
    return [node for node in graph.nodes if frame in (node.meta.get("stack_trace") or "")]


def give_back(model: object) -> None:
    """Puts the model's own checkpoint functions and hooks back."""
    for module in _modules(model):
        places: list[dict[Any, Any]] = [vars(module), _torch.forward_hooks(module)]
        for place in places:
            place.update({key: each.args[0] for key, each in place.items() if _is_ours(each)})


def _modules(model: object) -> Iterable[torch.nn.Module]:
    return model.modules() if isinstance(model, torch.nn.Module) else ()


def _standing_in(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Any:
    """Returns `ours` bound to `theirs`. A copy or a pickle of the result is plain `theirs`."""
    bound = partial(ours, theirs)
    vars(bound)["__reduce_ex__"] = lambda _: (operator.getitem, ([theirs], 0))
    return bound


def _is_ours(value: object) -> bool:
    return isinstance(value, partial) and value.func in (_unless_planned, _unless_traced)


def _unless_planned(
    checkpoint: Callable[..., Any], layer: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if has_budget() if torch.compiler.is_compiling() else _module_of(layer) in CHAINED.get():
        return layer(*args, **{key: each for key, each in kwargs.items() if key not in _SETTINGS})
    if BUDGETED.get():  # The hook may have been left out, and a reentrant one would need it.
        if "use_reentrant" not in getattr(checkpoint, "keywords", ()):  # It may be of either kind.
            checkpoint = torchs_checkpoint
        kwargs["use_reentrant"] = False
    return checkpoint(layer, *args, **kwargs)


def _unless_traced(hook: Callable[..., Any], /, *args: Any) -> None:
    if not (has_budget() if torch.compiler.is_compiling() else CHAINED.get()):
        hook(*args)


def _module_of(layer: Any) -> object:
    """Returns the module that a checkpoint is to call: itself, its method, or a partial of one."""
    if isinstance(layer, partial):
        return _module_of(layer.args[0] if layer.args else layer.func)
    return getattr(layer, "__self__", layer) if callable(layer) else None
