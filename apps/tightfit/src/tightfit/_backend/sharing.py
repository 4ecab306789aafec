"""Which requests get the same backend. Dynamo reuses a graph only for the one that compiled it."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from tightfit._backend.backend import Backend
from tightfit._spec.model import PipelineSpec

_BACKENDS = weakref.WeakValueDictionary[Hashable, Backend]()
"""Each backend lasts as long as a step or a graph of its own does."""


def backend_for(
    subject: object, spec: PipelineSpec, options: Mapping[str, Any], device: torch.device | None
) -> Backend:
    """Returns the one backend for a model or function and its settings, made when first needed."""
    remat = spec.remat
    if remat.max_sizes or str(remat.budget) == "auto":  # Each first step reads or checks anew.
        return _released_with(subject, Backend(spec, device=device))
    key = *map(_Same, _parts(subject)), repr(spec), repr(options), device
    return _shared(key, lambda: _released_with(subject, Backend(spec, device=device)))


def backend_for_options(options: Mapping[str, Any] | None, spec: PipelineSpec) -> Backend:
    """Returns the one backend for an `options` dict.

    Dynamo passes the same `options` object for every graph of one `torch.compile` call.
    """
    return _shared((_Same(options, keeps=True), repr(spec)), lambda: Backend(spec))


def _shared(key: Hashable, make: Callable[[], Backend]) -> Backend:
    if (backend := _BACKENDS.get(key)) is None:
        backend = _BACKENDS[key] = make()
    return backend


def _released_with(subject: object, backend: Backend) -> Backend:
    if isinstance(subject, torch.nn.Module) and backend.spec.runtime.kind == "graph_tree":
        weakref.finalize(subject, backend.release).atexit = False
    return backend


def _parts(subject: Any) -> Iterator[object]:
    """Yields what identifies a callable. A lambda or a bound method is a new object each time."""
    if isinstance(subject, torch.nn.Module) or not hasattr(subject, "__code__"):
        yield subject
        return
    yield from (subject.__code__, getattr(subject, "__self__", None), *(subject.__defaults__ or ()))
    for cell in subject.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield cell.cell_contents


class _Same:
    """A key that is equal for the very same object, and not for a later one at its address."""

    def __init__(self, value: object, keeps: bool = False) -> None:
        self._id = id(value)
        self._get: Callable[[], object] = (lambda: value) if keeps else (lambda: None)
        with contextlib.suppress(TypeError):  # A number or a list goes by its address alone.
            self._get = self._get if keeps else weakref.ref(value)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._id == self._id and other._get() is self._get()
