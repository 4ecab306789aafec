"""Runs many programs of a Triton kernel's grid in lockstep, since the interpreter is slow.

Every value gets an extra last axis, with a lane for each program. A value that is the same in all
programs has one lane. Where programs take different branches, or a kernel uses an op that is not
handled here, their stores are undone and they run again separately.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tightfit_nullgpu._values.language import BUILDER, Handle, interpreting

_ELEMENTS = 2**16
"""The target size of a value: enough that NumPy's work outweighs the interpreter's, in cache."""
_FOR_ONE_PROGRAM = re.compile(
    r"create_(atomic.*|dot.*|trans|cat|join|split|gather|histogram|unsplat|print|advance"
    r"|.*(block_ptr|tensor_pointer|descriptor).*)"
)
"""The builder's methods that depend on a value's axes, or on the order of programs."""


class _ApartError(Exception):
    """The programs cannot continue in lockstep. If `groups` is set, those of one group can."""

    def __init__(self, groups: Any = None) -> None:
        self.groups = groups


def run_grid(program: Callable[[], Any], sides: list[int]) -> None:
    places = np.indices(sides, dtype=np.int32).reshape(3, -1)
    BUILDER.set_grid_dim(*sides)
    lanes, pending = _Lanes(), [places] if places.size else []
    with interpreting() as scope:
        lanes.install(scope)
        while pending:
            waiting = pending.pop()
            count = max(_ELEMENTS // lanes.largest, 1)
            now, rest = waiting[:, :count], waiting[:, count:]
            pending += [rest] if rest.size else []
            try:
                lanes.run(program, now)
            except _ApartError as apart:
                if apart.groups is None:
                    pending.append(now)
                    break
                pending += [now[:, apart.groups == each] for each in np.unique(apart.groups)]
    if pending:
        with interpreting():
            for place in np.concatenate(pending[::-1], axis=1).T.tolist():
                BUILDER.set_grid_idx(*place)
                program()


class _Lanes:
    def __init__(self) -> None:
        self.largest = _ELEMENTS
        """The elements of one program's largest block. Until that is known, one runs alone."""
        self._places: Any = None
        self._overwritten: list[tuple[Any, ...]] = []

    def run(self, program: Callable[[], Any], places: Any) -> None:
        self._places, self._overwritten, self.largest = places, [], 1
        try:
            program()
        except _ApartError:
            for earlier in reversed(self._overwritten):
                interpreter._interpreter.store(*earlier)
            raise

    def install(self, scope: Any) -> None:
        builder, load = type(BUILDER), BUILDER.create_masked_load
        methods: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(filter(_FOR_ONE_PROGRAM.fullmatch, dir(builder)), _refuse),
            "create_get_program_id": lambda axis: Handle(self._places[axis], tl.int32),
            "create_make_range": lambda _, *ends: self._range(*ends),
            "create_splat": lambda kind, value: self._spread(value, kind.shape),
            "create_broadcast": self._spread,
            "create_reshape": lambda x, shape, _: Handle(x.data.reshape(*shape, -1), x.dtype),
            "create_masked_load": lambda at, mask, other, *rest: load(
                *_in_equal_lanes(at, mask, other), *rest
            ),
            "create_masked_store": self._store,
        }
        for name, method in methods.items():
            scope.set_attr(builder, name, staticmethod(method))
        scope.set_attr(interpreter.ScanOps, "apply", _refuse)
        scope.set_attr(tl.tensor, "T", property(_refuse))
        scope.set_attr(
            tl.tensor, "__bool__", lambda x: bool(x.shape or _agreed(x.handle.data != 0))
        )
        scope.set_attr(tl.tensor, "__index__", lambda x: int(_agreed(x.handle.data)))

    def _range(self, start: int, stop: int) -> Any:
        self.largest = max(self.largest, stop - start)
        return Handle(np.arange(start, stop, dtype=np.int32)[:, None], tl.int32)

    def _spread(self, value: Any, shape: Any) -> Any:
        sides = [int(side) for side in shape]
        self.largest = max(self.largest, math.prod(sides))
        data = np.broadcast_to(value.data, (*sides, value.data.shape[-1]))
        return Handle(data, value.dtype.scalar)

    def _store(self, *operands: Any) -> None:
        at, value, mask = (each.data for each in _in_equal_lanes(*operands[:3]))
        earlier = interpreter._interpreter.load(at, mask, value, value.dtype)
        self._overwritten.append((at, earlier, mask))
        interpreter._interpreter.store(at, value, mask)


def _in_equal_lanes(*values: Any) -> list[Any]:
    shape = np.broadcast_shapes(*(each.data.shape for each in values if each is not None))
    return [
        None if each is None else Handle(np.broadcast_to(each.data, shape).copy(), each.dtype)
        for each in values
    ]


def _agreed(lanes: Any) -> Any:
    if (lanes != lanes.flat[0]).any():
        raise _ApartError(lanes.reshape(-1))
    return lanes.flat[0]


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise _ApartError
