"""The ops that replay a random op: `draw` runs it first, and `redraw` repeats its numbers.

`draw` gives eager's numbers and advances the global generator as eager would. Neither op ever
rewinds that generator, since another thread, such as a data loader's, may be drawing from it.

On the CPU the op is passed a private generator. CUDA's fused kernels take no generator, so there
the device's generator is pointed at a private state during the call. The offset of that state then
shows whether another thread drew in between.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from tightfit_graph import _torch
from tightfit_graph._fx import host_draws as _host
from tightfit_graph._fx import work as _work

_OFFSET_BYTES = 8
"""Bytes of an offset. A saved CUDA state is the generator's, then the offset after the draw."""
_TRIES = 8
"""Attempts at a replay. Each races other threads for only microseconds, so all of them fail only if
the forward's own draw was disturbed."""


class Tape:
    """The generator's state at each `draw` of one forward, so that it can be run again.

    The first `with` records the states. In each later one, the draws repeat their numbers.
    """

    def __init__(self) -> None:
        self.states: list[torch.Tensor] = []
        self._left: Iterator[torch.Tensor] | None = None
        self._has_recorded = False

    def __enter__(self) -> None:
        self._left = iter(self.states) if self._has_recorded else None
        self._token = _TAPE.set(self)

    def __exit__(self, *_: object) -> None:
        self._has_recorded = True
        _TAPE.reset(self._token)

    def draw(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if self._left is not None:
            state = next(self._left)
            return state.clone(), _host.redraw(_redraw, state, op, *args, **kwargs)
        state, result = _host.draw(_draw, op, *args, **kwargs)
        self.states.append(state.clone())  # A compiler may reuse the buffer of a result.
        return state, result


_TAPE: ContextVar[Tape | None] = ContextVar("tightfit_tape", default=None)


def state_bytes(device: torch.device) -> int:
    with _torch.real_tensors():
        return torch.get_rng_state().numel() if device.type == "cpu" else 3 * _OFFSET_BYTES


def as_torch_keeps_it(state: torch.Tensor, device: torch.device) -> torch.Tensor:
    return state[: state_bytes(device) - (0 if device.type == "cpu" else _OFFSET_BYTES)]


def _draw(op: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
    device = _device(args, kwargs)
    if device.type != "cpu":
        shared = torch.cuda.default_generators[device.index]
        state, result = shared.get_state(), op(*args, **kwargs)
        return torch.cat([state, _offset(shared)]), result
    shared, state = torch.default_generator, torch.get_rng_state()
    own = torch.Generator().set_state(state)
    result = _DrawingFrom(own).run(op, args, kwargs)
    if torch.equal(shared.get_state(), state):
        shared.set_state(own.get_state())
        return state, result
    # Another thread drew meanwhile, so the run is not reproducible anyway. Use a fresh seed.
    del result, state
    own.manual_seed(int(torch.randint(2**62, ())))
    return own.get_state(), _DrawingFrom(own).run(op, args, kwargs)


def _redraw(state: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
    device = _device(args, kwargs)
    if device.type == "cpu":
        return _DrawingFrom(torch.Generator().set_state(state)).run(op, args, kwargs)
    shared = torch.cuda.default_generators[device.index]
    for _ in range(_TRIES):
        own = torch.Generator(device).set_state(as_torch_keeps_it(state, device))
        theirs = shared.graphsafe_get_state()
        shared.graphsafe_set_state(own)
        try:
            result = op(*args, **kwargs)
        finally:
            shared.graphsafe_set_state(theirs)
        if torch.equal(_offset(own), state[-_OFFSET_BYTES:]):
            return result
        del result
    raise RuntimeError(
        f"Backward cannot repeat the random numbers of {op}, because another thread drew from the "
        f"generator of {device} at the same moment. Give that thread a torch.Generator of its own."
    )


def _fake_draw(op: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
    size = state_bytes(_device(args, kwargs)) + _host.state_bytes(op)
    return torch.empty(size, dtype=torch.uint8, device="cpu"), op(*args, **kwargs)


def _draw_on_tape(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    tape = _TAPE.get()
    return tape.draw(op, *args, **kwargs) if tape else _host.draw(_draw, op, *args, **kwargs)


draw = _torch.wrapping_op("tightfit_draw", _draw_on_tape, _fake_draw)
redraw = _torch.wrapping_op(
    "tightfit_redraw",
    partial(_host.redraw, _redraw),
    lambda _, op, *args, **kwargs: op(*args, **kwargs),
)
TORCHS_OWN = {draw: _torch.run_and_save_rng_state, redraw: _torch.run_with_rng_state}
"""The torch ops that a dumped script calls instead, since it may import only torch."""


class _DrawingFrom(_torch.TorchDispatchMode):
    """A dispatch mode that passes a generator to each random op that a CPU kernel calls."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = generator

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if taking := _torch.with_generator_argument(op):
            named = _torch.named_arguments(op, args, kwargs)
            named["generator"] = named.get("generator") or self._generator
            args, kwargs = _torch.as_call(taking, named)
            return taking(*args, **kwargs)
        with _torch.on_this_thread(self):
            return _torch.call_cpu_kernel(op, args, kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        may_draw = func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags
        if may_draw and _device(args, kwargs or {}).type == "cpu":
            return self.run(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _device(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device:
    given = (tensor.device for tensor in _work.tensors([args, [*kwargs.values()]]))
    device = kwargs.get("device") or next((d for d in given if d.type != "cpu"), "cpu")
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _offset(generator: torch.Generator) -> torch.Tensor:
    return generator.get_state()[-_OFFSET_BYTES:]
