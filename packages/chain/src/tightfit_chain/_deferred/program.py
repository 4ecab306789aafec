"""Ops that have been recorded and not yet run, and the functions that run them.

A function is made from the ops' structure alone. Tensors and numbers are its arguments, so one
function, and one trace of it, serves every step that records the same ops.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule

from tightfit_chain import _torch

_NUMBERS = count()
_SMALL = 8
"""Integers up to this size are taken for axes and the like, and are part of the structure."""


class Context(NamedTuple):
    """The modes under which an op was called."""

    has_grad: bool
    autocast: tuple[str, torch.dtype] | None


@dataclass(eq=False)
class Op:
    """One call. Each tensor among its arguments has been replaced by its `Value`."""

    target: str | Callable[..., Any]
    """A function, a tensor method's name, or a tensor property's name after a dot."""
    args: Sequence[Any]
    kwargs: dict[str, Any]
    reads: Sequence["Value"]
    context: Context
    number: int = field(default_factory=lambda: next(_NUMBERS))


@dataclass(eq=False)
class Value:
    """A real tensor that a recorded op reads, or one result of such an op."""

    form: torch.Tensor
    """A tensor of the same shape and strides, with no memory."""
    op: Op | None = None
    index: int | None = None
    """Its place among the op's results, if there are several."""
    real: Any = None
    version: int = 0
    is_mask: bool = False
    is_wide: bool = False
    """True if it is a product that widens its rows, or is made from one and about as large."""

    def settle(self, real: Any) -> None:
        self.real = real
        self.version = _torch.version(real) if isinstance(real, torch.Tensor) else 0


@dataclass(frozen=True)
class Program:
    """A function that makes some values, with its arguments. Calling it makes them, uncompiled."""

    function: Callable[..., tuple[Any, ...]]
    rows: list[torch.Tensor]
    """The tensors whose sizes may change with the batch."""
    weights: list[torch.Tensor]
    numbers: list[Any]

    def __call__(self) -> tuple[Any, ...]:
        return self.function(self.rows, self.weights, self.numbers)


def ancestors(values: Sequence[Value], is_given: Callable[[Value], bool]) -> Iterator[Value]:
    """Yields the values and all that they are made from, as far as those that are given."""
    seen, pending = set(values), list(values)
    for value in pending:
        yield value
        if value.op and not is_given(value):
            pending += (new := [each for each in dict.fromkeys(value.op.reads) if each not in seen])
            seen.update(new)


def is_real(value: Value) -> bool:
    return value.real is not None


def program_for(targets: Sequence[Value], is_given: Callable[[Value], bool] = is_real) -> Program:
    """Returns the program that makes the targets from the values that are given."""
    needed = (value for value in ancestors(targets, is_given) if not is_given(value))
    ops = sorted({value.op for value in needed if value.op}, key=lambda op: op.number)
    lifts_floats = not all(value.is_mask for value in targets)
    encoder = _Encoder({op: place for place, op in enumerate(ops)}, is_given, lifts_floats)
    steps = tuple(
        (
            op.target,
            encoder(op.args),
            tuple((k, encoder(x)) for k, x in op.kwargs.items()),
            op.context,
        )
        for op in ops
    )
    return Program(_function(steps, encoder(tuple(targets))), **encoder.inputs)


class _Encoder:
    """Writes arguments as nested tuples, and collects the tensors and numbers that they name."""

    def __init__(
        self, places: dict[Op, int], is_given: Callable[[Value], bool], lifts_floats: bool
    ) -> None:
        self._places, self._is_given, self._lifts_floats = places, is_given, lifts_floats
        self.inputs: dict[str, list[Any]] = {"rows": [], "weights": [], "numbers": []}
        self._slots: dict[int, tuple[str, int]] = {}

    def __call__(self, x: Any) -> Any:
        if isinstance(x, Value) and x.op and not self._is_given(x):
            return "made", self._places[x.op], x.index
        if isinstance(x, Value):
            _check_unchanged(x)
            if id(x.real) not in self._slots:
                group = "weights" if isinstance(x.real, torch.nn.Parameter) else "rows"
                self._slots[id(x.real)] = self._input(group, x.real)
            return self._slots[id(x.real)]
        if isinstance(x, slice):
            return slice, *map(self, (x.start, x.stop, x.step))
        if isinstance(x, tuple | list):
            return tuple if isinstance(x, tuple) else list, *map(self, x)
        x = float(x) if isinstance(x, float) else x  # NumPy's would be printed by its own name.
        if (type(x) is int and abs(x) > _SMALL) or (type(x) is float and self._lifts_floats):
            return self._input("numbers", x)
        return "constant", x, type(x)

    def _input(self, group: str, value: Any) -> tuple[str, int]:
        self.inputs[group].append(value)
        return group, len(self.inputs[group]) - 1


def _check_unchanged(value: Value) -> None:
    if value.form.numel() and not value.real.untyped_storage().nbytes():
        raise RuntimeError(
            "This tensor was never computed, since its step stopped with an error, and the weight "
            "that it is made from is no longer gathered."
        )
    if _torch.version(value.real) != value.version:
        raise RuntimeError(
            f"A tensor of shape {list(value.form.shape)} was changed in place by compiled code or "
            "a kernel, after an op between the model's blocks had read it. tightfit runs that op "
            "later than eager does. Change a clone() of the tensor, or set remat.blocks to never."
        )


@lru_cache(maxsize=256)
def _function(steps: tuple[Any, ...], results: Any) -> Callable[..., tuple[Any, ...]]:
    graph, made = Graph(), list[Any]()
    inputs = {name: graph.placeholder(name) for name in ("rows", "weights", "numbers")}

    def decode(code: Any) -> Any:
        kind, *rest = code
        if kind == "made":
            node, index = made[rest[0]], rest[1]
            return node if index is None else graph.call_function(operator.getitem, (node, index))
        if kind in inputs:
            return graph.call_function(operator.getitem, (inputs[kind], rest[0]))
        if kind == "constant":
            return rest[0]
        return slice(*map(decode, rest)) if kind is slice else kind(map(decode, rest))

    targets = tuple(step[0] for step in steps)
    contexts = tuple(step[3] for step in steps)

    def run(place: int, /, *args: Any, **kwargs: Any) -> Any:
        has_grad, autocast = contexts[place]
        with nullcontext() if autocast is None else torch.autocast(*autocast):
            if has_grad or not torch.is_grad_enabled():
                return call(targets[place], args, kwargs)
            with torch.no_grad():
                return call(targets[place], args, kwargs)

    for place, (_, args, kwargs, _) in enumerate(steps):
        named = {key: decode(each) for key, each in kwargs}
        made.append(graph.call_function(run, (place, *decode(args)), named))
    graph.output(decode(results))
    forward: Callable[..., tuple[Any, ...]] = GraphModule({}, graph).forward
    return forward


def call(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not isinstance(target, str):
        return target(*args, **kwargs)
    if target.startswith("."):
        return getattr(args[0], target[1:])
    return getattr(args[0], target)(*args[1:], **kwargs)
