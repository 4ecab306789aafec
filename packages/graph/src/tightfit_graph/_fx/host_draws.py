"""Replays the draws of a custom op from generators other than torch's default one.

Their states are appended to torch's saved state, with a digest of their states after the first run.
A replay starts from the saved states, must end at that digest, and then restores the generators.
"""

import hashlib
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tightfit_graph import _torch
from tightfit_graph._fx.purity import generators_of

_BYTES, _DIGEST = 5632, 16
"""Bytes for one state and for the digest. The largest state is torch's CPU one: 5,056 bytes."""


def state_bytes(op: Any) -> int:
    """Returns the bytes that `op`'s own generators add to the saved state."""
    count = len(generators_of(op))
    return count and count * _BYTES + _DIGEST


def draw(inner: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (generators := generators_of(op)):
        return inner(op, *args, **kwargs)
    before = pickle.dumps(list(map(_state, generators))).ljust(len(generators) * _BYTES)
    state, result = inner(op, *args, **kwargs)
    ours = torch.frombuffer(bytearray(before + _digest(generators)), dtype=torch.uint8)
    return torch.cat([state, ours]), result


def redraw(
    inner: Callable[..., Any], state: torch.Tensor, op: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not (generators := generators_of(op)):
        return inner(state, op, *args, **kwargs)
    size, found = state_bytes(op), list(map(_state, generators))
    ours = bytes(state[-size:].tolist())
    try:
        _restore(generators, pickle.loads(ours))
        result = inner(state[:-size], op, *args, **kwargs)
        is_same = _digest(generators) == ours[-_DIGEST:]
    finally:
        _restore(generators, found)
    if not is_same:
        raise RuntimeError(
            f"Backward cannot repeat the random numbers of {op}, because another thread drew from "
            "its generator at the same moment. Give that thread a generator of its own, or list "
            "the op in remat.run_once."
        )
    return result


def _state(generator: Any) -> Any:
    """Returns a generator's state as plain Python values."""
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().tolist())
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_new = hasattr(generator, "bit_generator")
    state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
    return _torch.tree_map(lambda each: each.tolist() if hasattr(each, "tolist") else each, state)


def _restore(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        elif hasattr(generator, "bit_generator"):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def _digest(generators: Sequence[Any]) -> bytes:
    return hashlib.sha256(repr(list(map(_state, generators))).encode()).digest()[:_DIGEST]
