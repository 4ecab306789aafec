"""Puts a function along a sequence into Dynamo's graph as one op, without tracing into it.

That suits a fused kernel, which Dynamo may not enter, and a loop over chunks, which it would unroll
anew for each length. The op's backward calls the function again.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tightfit_graph import _torch
from tightfit_graph._dynamo.scan_trial import tried
from tightfit_graph._fx.scans import SCAN, SCAN_BACKWARD
from tightfit_graph._runs.scan import Call, Form, Slot

_CHUNK = 64
"""The positions that a scan takes together, unless it is given a `chunk_size`."""


@dataclass(frozen=True)
class Scan:
    """A function without effects, whose result has a value for each row and position.

    Its floating arguments of three or more axes are *sequences*: they have rows first, and
    positions on `axis`, as the result does. Its memory grows linearly with both.
    """

    function: Callable[..., Any]
    axis: int
    carry: tuple[str, str] | None = None
    """The keyword that takes a state, and the one that has the last state returned beside the
    result. With them, a row runs in segments."""
    segment: tuple[int, int] = (1, 512)
    """The fewest and the most positions in a segment, which are rounded up to whole chunks."""
    packing: tuple[str, ...] = ()
    """The keywords that divide a row into documents. A row that has any runs whole."""


def as_one_op(scan: Scan) -> Callable[..., torch.Tensor]:
    """Returns a function for compiled code to call in place of the scan. It returns one tensor.

    The scan is first tried on small dummies. If that fails, the graph breaks at the call.
    """
    keys = dict[Hashable, str]()

    def untraced_scan(*args: Any, **kwargs: Any) -> Any:
        if not _torch.is_tracing():  # After a graph break.
            result = scan.function(*args, **kwargs)
            return result[0] if isinstance(result, tuple) else result
        leaves = _torch.tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        sizes = [each for each in leaves if isinstance(each, torch.SymInt)]
        call = _described(scan, args, kwargs, tensors, sizes)
        forms = [
            _form(x, call.axis if i in call.sequences else None) for i, x in enumerate(tensors)
        ]
        first = tensors[call.sequences[0]]
        if (kind := repr((call, forms, first.device))) not in keys:
            lists = [each for name in scan.packing if (each := kwargs.get(name)) is not None]
            documents = [_place(each, tensors) for each in lists if each.dim() == 1]
            keys[kind] = tried(call, forms, first, sizes, tuple(documents)).register()
        return _Scanning.apply(keys[kind], call.trained, sizes, *tensors)

    allowed: Callable[..., torch.Tensor] = torch.compiler.allow_in_graph(untraced_scan)
    return allowed


def _described(
    scan: Scan, args: Any, kwargs: Any, tensors: Sequence[torch.Tensor], sizes: Sequence[Any]
) -> Call:
    """Returns the call without its tensors and sizes."""
    places = iter(range(len(tensors))), iter(range(len(tensors), len(tensors) + len(sizes)))

    def fixed(value: Any) -> Any:
        if isinstance(value, torch.Tensor | torch.SymInt):
            return Slot(next(places[isinstance(value, torch.SymInt)]))
        if isinstance(value, torch.SymBool):
            return bool(value)
        return float(value) if isinstance(value, torch.SymFloat) else value

    sequences = tuple(i for i, x in enumerate(tensors) if x.is_floating_point() and x.dim() >= 3)
    kind, chunk = tensors[sequences[0]].device.type, int(kwargs.get("chunk_size") or _CHUNK)
    is_packed = any(kwargs.get(name) is not None for name in scan.packing)
    return Call(
        scan.function,
        _torch.tree_map(fixed, (args, kwargs)),
        scan.axis,
        sequences,
        tuple(i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()),
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
        None if is_packed else scan.carry,
        chunk,
        (-(-scan.segment[0] // chunk), -(-scan.segment[1] // chunk)),
    )


def _form(tensor: torch.Tensor, axis: int | None) -> Form | None:
    """Returns the form of a sequence of one position, or of a weight. Indices have none.

    All other sizes are fixed for this trace, by guards.
    """
    if not tensor.is_floating_point():
        return None
    varying = () if axis is None else (0, axis)
    shape = tuple(1 if i in varying else int(side) for i, side in enumerate(tensor.shape))
    strides = [-_torch.traced_size(step) for step in tensor.stride()]
    return Form(tensor.dtype, shape, tuple(sorted(range(tensor.dim()), key=strides.__getitem__)))


def _place(tensor: torch.Tensor, tensors: Sequence[torch.Tensor]) -> int:
    return next(i for i, each in enumerate(tensors) if each is tensor)


class _Scanning(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, trained: Sequence[int], sizes: Any, *tensors: Any) -> Any:
        result, *states = SCAN(key, list(tensors), sizes)
        ctx.key, ctx.trained, ctx.sizes, ctx.count = key, trained, sizes, len(tensors)
        ctx.save_for_backward(*tensors, *states)
        return result

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        made = SCAN_BACKWARD(ctx.key, [*ctx.saved_tensors, *given], ctx.sizes)
        gradients = dict(zip(ctx.trained, made, strict=True))
        return None, None, None, *map(gradients.get, range(ctx.count))
