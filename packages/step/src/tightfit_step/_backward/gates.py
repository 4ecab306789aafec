"""Hands a backward's gradients to autograd a segment at a time.

Each input that gets a gradient enters the compiled graph through the gate of its segment. The
graph's own autograd node then only starts the backward. Each gate runs it as far as its segment,
and autograd takes those gradients, hooks and all, before it comes to the next gate. That order
saves the memory, and no value depends on it.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tightfit_step import _torch

_Stages = Iterator[dict[int, Any]]
_PASSAGE = "tightfit_passage"


def gated(compiled: Callable[..., Any], segments: Sequence[Mapping[str, Any]]) -> Any:
    """Returns a forward for a `deferred` backward. A segment lists `results` and `arguments`."""

    def run(*inputs: Any) -> Any:
        passage, given = _Passage(), list(inputs)
        for number, segment in reversed(list(enumerate(segments))):  # The last made runs first.
            if places := segment["arguments"]:
                weights = (inputs[place] for place in places)
                aliases = _Gate.apply(passage, number, segment["results"], *weights)
                for place, alias in zip(places, aliases, strict=True):
                    given[place] = alias
        outputs, node = _torch.with_node(compiled, given)
        if node:
            setattr(node, _PASSAGE, passage)
            node.register_prehook(passage.note_mode)
        return outputs

    return run


def deferred(program: Callable[[list[Any]], _Stages], results: int) -> Callable[[list[Any]], Any]:
    """Returns a boxed backward that lets the gates run `program`, or runs it if there are none."""

    def run(inputs: list[Any]) -> list[Any]:
        passage, stages = getattr(_torch.running_node(), _PASSAGE, None), program(inputs)
        if passage is None or passage.creates_graph:  # Torch must see what it cannot differentiate.
            found = {position: each for stage in stages for position, each in stage.items()}
            return [found.get(position) for position in range(results)]
        passage.start(stages)
        return [None] * results

    return run


class _Backward:
    def __init__(self, stages: _Stages) -> None:
        self.gradients: dict[int, Any] = {}
        self._stages, self._done = stages, 0
        self._lock = threading.Lock()  # Autograd has a thread for each device.

    @_torch.untraced
    def advance(self, past: float) -> None:
        with self._lock, _torch.without_autocast(), torch.no_grad():
            while self._done <= past and (stage := next(self._stages, None)) is not None:
                self.gradients |= stage
                self._done += 1

    def finish(self) -> None:
        """Runs the rest. `autograd.grad` skips gates that it has no use for, but they may write."""
        self.advance(torch.inf)
        self.gradients.clear()


class _Passage:
    """The state that one call's gates share. With `retain_graph` it sees several backwards."""

    def __init__(self) -> None:
        self.creates_graph = False
        self._backwards = weakref.WeakValueDictionary[int, _Backward]()
        """Autograd's engine holds each, so that one which raises is freed with its task."""

    def note_mode(self, _: object) -> None:
        self.creates_graph = torch.is_grad_enabled()

    def start(self, stages: _Stages) -> None:
        backward = self._backwards[_torch.backward_id()] = _Backward(stages)
        _torch.after_backward(backward.finish)

    def take(self, number: int, results: Sequence[int]) -> list[Any]:
        if (backward := self._backwards.get(_torch.backward_id())) is None:
            return [None] * len(results)
        backward.advance(number)
        return [backward.gradients.pop(position, None) for position in results]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passage: _Passage, number: int, results: Sequence[int], *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.place = passage, number, results
        return tuple(each.detach() for each in inputs)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        passage, number, results = ctx.place
        pairs = zip(passage.take(number, results), given, strict=True)
        return None, None, None, *(other if ours is None else ours for ours, other in pairs)
