"""Repeats a call on shape-only tensors without running its ops again."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tightfit_measure import _torch

Boxed = Callable[[list[Any]], Sequence[Any]]


class _Form(NamedTuple):
    """A tensor without its memory."""

    dtype: torch.dtype
    device: torch.device
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    bytes: int
    """The size of its whole storage."""
    owner: int
    """The position, among the arguments and then the results, of the first on that storage."""


def once_for_each_shape(run: Boxed) -> Boxed:
    """Returns `run`, a boxed call of a graph, as one that runs once for each form of arguments.

    Later calls get new tensors with the same shapes, strides and shared storages. Nothing is
    remembered of a call that takes or returns a tensor with values.
    """
    known: dict[Hashable, list[Any]] = {}

    def call(args: list[Any]) -> Sequence[Any]:
        given = list(args)
        if not all(map(_is_known_by_form, given)):
            return run(args)
        if (forms := known.get(key := tuple(_forms(given)))) is not None:
            args.clear()
            return _made(forms, given)
        results = run(args)
        if all(map(_is_known_by_form, results)):
            known[key] = _forms([*given, *results])[len(given) :]
        return results

    return call


def _is_known_by_form(value: object) -> bool:
    if isinstance(value, _torch.FakeTensor):
        return value.layout is torch.strided and not (value.is_conj() or value.is_neg())
    return value is None or isinstance(value, int | float)


def _forms(values: Sequence[Any]) -> list[Any]:
    owners, forms = dict[torch.UntypedStorage, int](), list(values)
    for position, x in enumerate(values):
        if isinstance(x, torch.Tensor):
            owner = owners.setdefault(storage := x.untyped_storage(), position)
            layout = int(x.storage_offset()), tuple(x.shape), x.stride()
            forms[position] = _Form(x.dtype, x.device, *layout, storage.nbytes(), owner)
    return forms


def _made(forms: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    values = list(given)
    for form in forms:
        values.append(_tensor(form, values) if isinstance(form, _Form) else form)
    return values[len(given) :]


def _tensor(form: _Form, earlier: Sequence[Any]) -> torch.Tensor:
    if form.owner < len(earlier):
        base: torch.Tensor = earlier[form.owner]
        if base.dtype == form.dtype:
            return base.as_strided(form.shape, form.strides, form.offset)
    else:
        base = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)
        if not form.offset and base.untyped_storage().nbytes() == form.bytes:
            return base
        base = torch.empty(form.bytes, dtype=torch.uint8, device=form.device)
    empty = torch.empty(0, dtype=form.dtype, device=form.device)
    return empty.set_(base.untyped_storage(), form.offset, form.shape, form.strides)
