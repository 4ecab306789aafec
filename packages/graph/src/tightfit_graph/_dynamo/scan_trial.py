"""Runs a scan on one short row of dummies, to learn its results and what it takes.

The tensors are real, since a fused kernel cannot run on others.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from tightfit_graph import _torch
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.scans import Known, Measured, Usage
from tightfit_graph._runs.scan import Call, Form

_POSITIONS = 512
"""The longest row that is tried, unless one chunk is longer."""


def tried(
    call: Call,
    forms: Sequence[Form | None],
    first: torch.Tensor,
    sizes: Sequence[Any],
    documents: tuple[int, ...],
) -> Known:
    """Raises `NotImplementedError` if the scan fails, which Dynamo makes a graph break.

    `first` is the first sequence of the call that is traced. The trial fits one of its segments.
    """
    length, chunk = min(_torch.traced_size(first.size(call.axis)) // 2, _POSITIONS), call.chunk
    chunks, device = max(length // chunk, 1), first.device
    trial = _Trial(call, forms, [_torch.traced_size(each) for each in sizes], device)
    try:
        with (
            _torch.outside_tracing(),
            _torch.as_in_eager(),
            torch.autograd.set_multithreading_enabled(False),
        ):
            trial.run(chunks * chunk)  # It shows the state, and lets autotuners finish.
            trial.run(chunks * chunk)
            several, one = trial.run(chunks * chunk), trial.run(chunk)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It is somebody else's code, and may fail in any way.
        raise NotImplementedError(f"a scan fails on dummy tensors: {error!r}") from error
    forward, *backward = (
        Measured(single, Usage(*(-(-amount // chunks) for amount in total)))
        for single, total in zip(one, several, strict=True)
    )
    return Known(call, trial.result, trial.state, documents, forward, *backward)


class _Trial:
    def __init__(
        self, call: Call, forms: Sequence[Form | None], sizes: Sequence[int], device: torch.device
    ) -> None:
        self._call, self._forms, self._sizes, self._device = call, forms, sizes, device
        self.result: Form
        self.state: Form | None = None

    def run(self, length: int) -> list[Usage]:
        """Returns what one segment of this length takes in forward, and then in any backward."""
        call, sizes = self._call, self._sizes
        tensors = [x and self._zeros(x, length, i) for i, x in enumerate(self._forms)]
        with _Meter() as forward:
            result, state = call.piece(call.cut(tensors, 0, length), sizes, self._state())
        if (result.size(0), result.size(call.axis)) != (1, length):
            raise ValueError(f"one row of {length} gives a result of {tuple(result.shape)}")
        self.result = self.result if hasattr(self, "result") else Form.of(result)
        had_state, self.state = self.state is not None, None if state is None else Form.of(state)
        if not call.trained:
            return [forward.usage]
        del state
        with _Meter() as backward:
            given = [torch.zeros_like(result), *[self._state()] * had_state]
            before = self._state() if had_state else None
            call.piece_backward(call.cut(tensors, 0, length), sizes, before, given)
        return [forward.usage, backward.usage]

    def _zeros(self, form: Form, length: int, place: int) -> torch.Tensor:
        if place in self._call.sequences:
            return form.empty(1, self._call.axis, length, self._device).zero_()
        return torch.zeros(form.shape, dtype=form.dtype, device=self._device)

    def _state(self) -> torch.Tensor | None:
        form = self.state
        return torch.zeros(form.shape, dtype=form.dtype, device=self._device) if form else None


class _Meter(_torch.TorchDispatchMode):
    """Sums up the ops that run under it. A library's kernel may copy its operands and results."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.usage = Usage(0, 0, 0, 0)
        self._live = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise ValueError(f"it draws random numbers in {op}")
        result = op(*args, **(kwargs := kwargs or {}))
        if op.is_view:
            return result
        given, made = (_work.tensors(_torch.tree_leaves(x)) for x in ((args, kwargs), result))
        for storage in {x.untyped_storage() for x in made} - {x.untyped_storage() for x in given}:
            self._live[storage] = _work.rounded(storage.nbytes(), storage.device)
        touched = sum(map(_work.copy_bytes, [*given, *made]))
        held = sum(self._live.values()) + touched * (torch.Tag.pointwise not in op.tags)
        flops = _flops(op, args, kwargs, result)
        most, done, traffic, launches = self.usage
        self.usage = Usage(max(most, held), done + flops, traffic + touched, launches + 1)
        return result


def _flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    if op is torch.ops.aten.convolution_backward.default:  # torch's formula ignores groups.
        return int(2 * sum(args[10][:2]) * args[0].numel() * args[2].shape[1:].numel())
    count = flop_registry.get(op.overloadpacket)
    return int(count(*args, **kwargs, out_val=result)) if count else 0
