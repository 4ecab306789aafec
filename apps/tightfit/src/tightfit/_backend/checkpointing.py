"""Takes over the checkpointing that transformers puts around each layer of a model.

It fixes what is recomputed whatever the budget, and often cannot be traced. The model's switch
stays on, so the model still makes no cache, and a layer that runs uncompiled is still checkpointed.
With it comes a hook that makes the embeddings need a gradient, which only a checkpoint has use for.
"""

import logging
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import checkpoint as torchs_checkpoint

from tightfit import _torch
from tightfit._backend.scope import BUDGETED, has_budget

_log = logging.getLogger("tightfit")
_SWITCH, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"
_HOOKS = "make_inputs_require_grads", "make_inputs_require_grad"  # transformers' and peft's
_SETTINGS = "use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "early_stop"
"""The keywords that are a checkpoint's own, and not its layer's."""
_SEEN = weakref.WeakSet[torch.nn.Module]()
"""The modules that have the switch, in every model."""


class Checkpointing:
    """A trainer turns it on after `apply`, and some turn it off and on at every step."""

    def __init__(self, model: object) -> None:
        self._model, self._has_said = model, False
        self._first_hooks: dict[torch.nn.Module, tuple[int, Any]] = {}

    def take_over(self) -> None:
        is_on = False
        for layer in self._layers:
            if layer.get(_SWITCH) and (theirs := layer.get(_FUNCTION)):
                is_on = True
                if not _is_ours(theirs):
                    layer[_FUNCTION] = partial(_unless_planned, theirs)
                    self._say()
        for embedding, (key, hook) in self._first_hooks.items():
            if key in (hooks := _torch.forward_hooks(embedding)):
                hooks[key] = hook if is_on else hook.args[0]

    def merge_hooks(self) -> None:
        """Each turning on adds one more of the same hook, and a new hook is a new compilation."""
        for embedding in self._embeddings:
            hooks = _torch.forward_hooks(embedding)
            for key, hook in list(hooks.items()):
                if getattr(hook, "__name__", "") in _HOOKS:
                    ours = key, partial(_unless_traced, hook)
                    first_key, first = self._first_hooks.setdefault(embedding, ours)
                    if key != first_key:
                        del hooks[key]
                        hooks.setdefault(first_key, first.args[0])

    @cached_property
    def _layers(self) -> list[dict[str, Any]]:
        """The attributes of each module that has the switch."""
        _SEEN.update(found := [module for module in self._modules() if hasattr(module, _SWITCH)])
        return list(map(vars, found))

    @cached_property
    def _embeddings(self) -> list[torch.nn.Module]:
        modules = self._modules() if self._layers else ()
        return [module for module in modules if isinstance(module, torch.nn.Embedding)]

    def _modules(self) -> Iterable[torch.nn.Module]:
        return self._model.modules() if isinstance(self._model, torch.nn.Module) else ()

    def _say(self) -> None:
        if not self._has_said:
            self._has_said = True
            _log.warning(
                "tightfit takes over %s's gradient checkpointing, and recomputes only what the "
                "budget needs.",
                type(self._model).__name__,
            )


def in_checkpoints(inputs: Sequence[object]) -> frozenset[int]:
    """The positions of the weights that a checkpoint would read again, had it not been left out."""
    on = {
        m for m in _SEEN if m.training and getattr(m, _SWITCH) and _is_ours(vars(m).get(_FUNCTION))
    }
    layers = (module for module in on if sum(each in on for each in module.modules()) == 1)
    weights = {id(weight) for layer in layers for weight in layer.parameters()}
    return frozenset(i for i, each in enumerate(inputs) if id(each) in weights)


def from_checkpoints(graph: Graph) -> list[Node]:
    """The nodes that a checkpoint would run again, had it not been left out."""
    frame = f", in {_unless_planned.__name__}\n"
    return [node for node in graph.nodes if frame in (node.meta.get("stack_trace") or "")]


def give_back(model: torch.nn.Module) -> None:
    for module in model.modules():
        places: list[dict[Any, Any]] = [vars(module), _torch.forward_hooks(module)]
        for place in places:
            place.update({key: each.args[0] for key, each in place.items() if _is_ours(each)})


def _is_ours(value: object) -> bool:
    return isinstance(value, partial) and value.func in (_unless_planned, _unless_traced)


def _unless_planned(
    checkpoint: Callable[..., Any], layer: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() and has_budget():
        return layer(*args, **{key: each for key, each in kwargs.items() if key not in _SETTINGS})
    if BUDGETED.get():  # The hook may have been left out, and a reentrant one would need it.
        if "use_reentrant" not in getattr(checkpoint, "keywords", ()):  # It may be of either kind.
            checkpoint = torchs_checkpoint
        kwargs["use_reentrant"] = False
    return checkpoint(layer, *args, **kwargs)


def _unless_traced(hook: Callable[..., Any], /, *args: Any) -> None:
    if not (torch.compiler.is_compiling() and has_budget()):
        hook(*args)
