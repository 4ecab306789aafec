"""The two ops that stand for a scan in a joint graph, and what a call of them costs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from tightfit_graph import _torch
from tightfit_graph._runs import scan


class Usage(NamedTuple):
    """What some work takes, as integers or SymPy expressions."""

    workspace: Any
    flops: Any
    traffic: Any
    launches: Any


class Measured(NamedTuple):
    """One side of a scan on one row: for a single chunk, and for each of several on average."""

    first: Usage
    each: Usage


@dataclass(frozen=True)
class Known:
    """A call with the forms of its results, and with what it was measured to take."""

    call: scan.Call
    result: scan.Form
    state: scan.Form | None
    documents: tuple[int, ...]
    """The tensors that list where packed documents start. Each may begin a chunk of its own."""
    forward: Measured
    backward: Measured | None = None

    def register(self) -> str:
        """Returns the key by which the ops find this. Compilers' caches store it."""
        text = repr([len(_KNOWN), replace(self.call, function=repr), self.result, self.state])
        _KNOWN[key := hashlib.sha256(text.encode()).hexdigest()[:20]] = self
        return key


_KNOWN: dict[str, Known] = {}


def scan_usage(node: Node) -> Usage | None:
    """Returns what the node takes if it is a scan or its backward, and else None.

    Each moment's memory grows linearly with the chunks, from a base of its own. So the peak of one
    chunk bounds every base, and the average over several bounds every slope.
    """
    if node.target not in (SCAN, SCAN_BACKWARD):
        return None
    arguments: Any = node.args
    known, tensors = _KNOWN[arguments[0]], [each.meta["val"] for each in arguments[1]]
    call, measured = known.call, known.forward if node.target is SCAN else known.backward
    assert measured is not None
    first, each = measured
    rows, length = (_torch.expression(tensors[call.sequences[0]].size(i)) for i in (0, call.axis))
    chunks = (length + call.chunk - 1) // call.chunk
    chunks += sum(_torch.expression(tensors[i].size(0)) for i in known.documents)
    half = sympy.Max((chunks + 1) // 2, call.chunks[0])
    at_once = sympy.Min(chunks, half, call.chunks[1]) if call.carry else chunks
    return Usage(
        rows * (first.workspace + (at_once - 1) * each.workspace),
        rows * chunks * each.flops,
        rows * chunks * each.traffic,
        chunks * each.launches,
    )


def _forward(key: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Any:
    known = _KNOWN[key]
    return scan.run_scan(known.call, tensors, sizes, known.result, known.state)


def _results(key: str, tensors: Sequence[torch.Tensor], _: object) -> Any:
    known = _KNOWN[key]
    return scan.scan_results(known.call, tensors, known.result, known.state)


def _backward(key: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Any:
    return scan.run_scan_backward(_KNOWN[key].call, tensors, sizes, _KNOWN[key].state)


def _gradients(key: str, tensors: Sequence[torch.Tensor], _: object) -> Any:
    return scan.scan_gradients(_KNOWN[key].call, tensors)


_SCHEMA = "(str key, Tensor[] tensors, SymInt[] sizes) -> Tensor[]"
SCAN = _torch.plain_op("scan", _SCHEMA, _forward, _results, capturable=False)
SCAN_BACKWARD = _torch.plain_op("scan_backward", _SCHEMA, _backward, _gradients, capturable=False)
