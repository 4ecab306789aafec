"""Has transformers' linear attention and state-space kernels traced as single ops.

Each modeling file has these functions under the same names. They call a fused kernel if its
package is installed, which Dynamo may not enter, and otherwise plain torch code.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from tightfit_adapters._library import pretrained_parts
from tightfit_graph import Scan, as_one_op

_PACKING = "cu_seqlens", "seq_idx"
_PLAIN_SEGMENT, _FUSED_SEGMENT = (1, 512), (2048, 2048)
"""Plain code takes several times a kernel's memory, and a kernel needs more to fill a card."""


class _Kind(NamedTuple):
    axis: int
    """The axis of the positions."""
    states: tuple[str, ...]
    """The keywords that give a state or ask for one, as a call with a cache does."""
    carry: tuple[str, str] | None = None
    """Those with which it runs in segments. Its plain form is then one op too, since Dynamo or
    Inductor would trace that again for other lengths."""
    is_pair: bool = False
    """True if it returns a pair even when no state is asked for."""


_FLA, _MAMBA2 = ("initial_state", "output_final_state"), ("initial_states", "return_final_states")
_HISTORY = "history", "returns_history"
_DELTA = _Kind(1, _FLA, _FLA, is_pair=True)
_KINDS = {
    "torch_chunk_gated_delta_rule": _DELTA,
    "chunk_kimi_delta_attention": _DELTA,
    "mamba2_chunk_scan": _Kind(1, _MAMBA2, _MAMBA2),
    "mamba2_split_conv1d_scan_combined": _Kind(1, _MAMBA2),
    "mamba_selective_scan": _Kind(2, ("return_last_state",)),
    "causal_conv1d_fn": _Kind(2, _MAMBA2, _HISTORY),
}


def files_with_scans(models: Iterable[torch.nn.Module]) -> list[ModuleType]:
    """Returns the models' modeling files that have such functions.

    Kernels from the Hub are left alone: they are active only inside the model's own forward.
    """
    roots = list(models)
    if any(getattr(x, "use_kernels", False) for root in roots for x in pretrained_parts(root)):
        return []
    kinds = {kind for root in roots for x in root.modules() for kind in type(x).__mro__}
    names = {x.__module__ for x in kinds if x.__module__.startswith("transformers.models.")}
    return [sys.modules[x] for x in sorted(names) if _KINDS.keys() & vars(sys.modules[x]).keys()]


@contextmanager
def scans_as_ops(files: Iterable[ModuleType]) -> Iterator[None]:
    """Replaces those functions with ones that differ only while Dynamo traces them."""
    found = [(vars(file), name) for file in files for name in _KINDS if name in vars(file)]
    found = [(x, name) for x, name in found if not hasattr(x[name], "tightfit_stands_for")]
    for names, name in found:
        names[name] = _standing_in(names[name], _KINDS[name])
    try:
        yield
    finally:
        for names, name in found:
            names[name] = getattr(names[name], "tightfit_stands_for", names[name])


@cache  # Dynamo guards on the function, so each call must see the same one.
def _standing_in(theirs: Callable[..., Any], kind: _Kind) -> Callable[..., Any]:
    fused_on, carry = _devices_with_a_kernel(theirs), kind.carry
    function = partial(_with_history, theirs) if carry is _HISTORY else theirs
    plain, fused = (
        as_one_op(Scan(function, kind.axis, carry, segment, _PACKING))
        for segment in (_FUSED_SEGMENT if carry is _HISTORY else _PLAIN_SEGMENT, _FUSED_SEGMENT)
    )

    def scan(*args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_dynamo_compiling() and args):
            return theirs(*args, **kwargs)
        is_fused = fused_on is None or args[0].device.type in fused_on
        asked = [kwargs.get(name) for name in kind.states]
        if any(x is not None and x is not False for x in asked) or not (is_fused or carry):
            return theirs(*args, **kwargs)
        result = (fused if is_fused else plain)(*args, **kwargs)
        return (result, None) if kind.is_pair else result

    vars(scan)["tightfit_stands_for"] = theirs
    return scan


def _with_history(convolve: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs a causal convolution as a scan, whose state is the inputs that it can still see."""
    history, is_segment = (kwargs.pop(name, None) for name in _HISTORY)
    if not is_segment:
        return convolve(x, *args, **kwargs)
    weight = args[0] if args else kwargs["weight"]
    seen = (weight.size(-1) - 1) * kwargs.get("dilation", 1)
    whole = torch.cat([x.new_zeros(*x.shape[:2], seen) if history is None else history, x], -1)
    return convolve(whole, *args, **kwargs)[..., seen:], whole[..., x.size(-1) :].clone()


def _devices_with_a_kernel(function: Any) -> tuple[str, ...] | None:
    """Returns the types of device on which it calls a fused kernel, or None if that may be any."""
    function = type(function).forward if isinstance(function, torch.nn.Module) else function
    own = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    if "is_new_implementation" in own:
        return own.get("supported_devices") if own["is_new_implementation"] else ()
    return _devices_with_a_kernel(own["func"]) if "func" in own else None
