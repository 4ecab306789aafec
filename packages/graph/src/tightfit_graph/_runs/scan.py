"""Runs a scan, a function along the positions of a sequence, in segments and without tracing it.

Forward keeps only the state between segments. Backward runs each segment again under autograd,
from the last to the first, and passes the state's gradient on.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tightfit_graph import _torch


@dataclass(frozen=True)
class Slot:
    """Stands for an argument that changes between calls: an index into its tensors, then sizes."""

    index: int


@dataclass(frozen=True)
class Form:
    """A tensor's dtype and shape for one row, and its axes from the outermost in memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        inner = sorted(range(1, tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
        return cls(tensor.dtype, (1, *tensor.shape[1:]), (0, *inner))

    def empty(self, rows: Any, axis: int, length: Any, device: torch.device) -> Tensor:
        shape = [rows, *self.shape[1:]]
        shape[axis] = length
        return torch.empty_permuted(shape, self.order, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Call:
    """One way to call a scan. Positions are among the tensors of `arguments`."""

    function: Callable[..., Any]
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    axis: int
    sequences: tuple[int, ...]
    """The tensors that have rows on their first axis, and positions on `axis`."""
    trained: tuple[int, ...]
    """The tensors that get a gradient."""
    autocast: torch.dtype | None
    carry: tuple[str, str] | None
    """The keywords that give a state and that ask for one. With None there is one segment."""
    chunk: int
    """The positions that the function takes together."""
    chunks: tuple[int, int]
    """The fewest and the most chunks in a segment. Between those, a segment is half a row."""

    def piece(
        self, tensors: Sequence[Any], sizes: Sequence[int], state: Tensor | None
    ) -> tuple[Tensor, Any]:
        """Returns the function's result for one segment, and the state after it."""
        values = [*tensors, *sizes]
        args, kwargs = _torch.tree_map(
            lambda x: values[x.index] if isinstance(x, Slot) else x, self.arguments
        )
        if self.carry:
            kwargs = {**kwargs, self.carry[0]: state, self.carry[1]: True}
        kind = tensors[self.sequences[0]].device.type
        with torch.autocast(kind, self.autocast, bool(self.autocast), cache_enabled=False):
            result = self.function(*args, **kwargs)
        if self.carry:
            return result[0], result[1]
        return result[0] if isinstance(result, tuple) else result, None

    def piece_backward(
        self, tensors: Sequence[Any], sizes: Sequence[int], state: Tensor | None, given: list[Any]
    ) -> Sequence[Tensor]:
        """Returns the gradients of the trained tensors, and then that of any `state`.

        `given` has the gradient of the result, and then that of the state after it, if any.
        """
        leaves = [tensors[i] for i in self.trained] + ([] if state is None else [state])
        with torch.enable_grad():
            for leaf in leaves:
                leaf.requires_grad_()
            results = self.piece(tensors, sizes, state)[: len(given)]
            pairs = [pair for pair in zip(results, given, strict=True) if pair[0].requires_grad]
            ends, gradients = zip(*pairs, strict=True)
            return torch.autograd.grad(ends, leaves, gradients, materialize_grads=True)

    def spans(self, tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
        """Returns the start and the length of each segment."""
        length = tensors[self.sequences[0]].size(self.axis)
        fewest, most = self.chunks
        half = -(-length // (2 * self.chunk))
        step = self.chunk * min(max(half, fewest), most) if self.carry else length
        return [(start, min(step, length - start)) for start in range(0, length, step)]

    def cut(self, tensors: Sequence[Any], start: int, length: int) -> list[Any]:
        """Returns one segment's tensors. Sequences are copied, so their memory is as measured."""
        own: list[Any] = [x if x is None else x.detach() for x in tensors]
        for i in self.sequences:
            own[i] = own[i].narrow(self.axis, start, length).clone()
        return own


def scan_results(call: Call, tensors: Sequence[Tensor], result: Form, state: Form | None) -> Any:
    """Allocates the result, and the states between segments if there can be any."""
    first = tensors[call.sequences[0]]
    rows, length = first.size(0), first.size(call.axis)
    made = [result.empty(rows, call.axis, length, first.device)]
    if state:
        count = (length - 1) // (call.chunk * call.chunks[1]) + 1
        # It is flat, since torch would guard on whether an axis has the size 1.
        made.append(first.new_empty(count * rows * math.prod(state.shape), dtype=state.dtype))
    return made


def run_scan(
    call: Call, tensors: Sequence[Tensor], sizes: Sequence[int], result: Form, state: Form | None
) -> list[Tensor]:
    made: list[Tensor] = scan_results(call, tensors, result, state)
    carried: Any = None
    with _torch.as_in_eager(), torch.no_grad():
        for index, span in enumerate(call.spans(tensors)):
            if index:
                _state(made[1], index, len(made[0]), state).copy_(carried)
            part, carried = call.piece(call.cut(tensors, *span), sizes, carried)
            made[0].narrow(call.axis, *span).copy_(part)
            del part
    return made


def scan_gradients(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensors[i].new_empty(tensors[i].shape) for i in call.trained]


def run_scan_backward(
    call: Call, tensors: Sequence[Tensor], sizes: Sequence[int], state: Form | None
) -> list[Tensor]:
    """`tensors` are the forward's, then its states if it has made any, then the gradient."""
    *tensors, gradient = tensors
    states: Any = tensors.pop() if state else None
    made, carried = scan_gradients(call, tensors), list[Tensor]()
    sums = dict[int, Tensor]()
    with _torch.as_in_eager(), torch.no_grad():
        for index, span in reversed(list(enumerate(call.spans(tensors)))):
            before = _state(states, index, len(gradient), state).clone() if index else None
            given = [gradient.narrow(call.axis, *span).clone(), *carried]
            parts = call.piece_backward(call.cut(tensors, *span), sizes, before, given)
            carried = list(parts[len(made) :])
            for place, i in enumerate(call.trained):
                if i in call.sequences:
                    made[place].narrow(call.axis, *span).copy_(parts[place])
                elif place in sums:  # In 16 bits, each segment would add a rounding.
                    wide = torch.promote_types(parts[place].dtype, torch.float32)
                    sums[place] = sums[place].to(wide) + parts[place]
                else:
                    sums[place] = parts[place]
            del parts, given
        for place, total in sums.items():
            made[place].copy_(total)
    return made


def _state(states: Tensor, segment: int, rows: int, form: Form | None) -> Tensor:
    """Returns the place of the state before a segment, which is not the first."""
    assert form is not None
    size = rows * math.prod(form.shape)
    return states.narrow(0, (segment - 1) * size, size).view(rows, *form.shape[1:])
