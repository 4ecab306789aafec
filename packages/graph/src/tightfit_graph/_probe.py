"""Measures what shapes do not tell: an op's workspace, its real result sizes, and its time.

Each distinct ATen call runs on dummy tensors. That happens in a thread of its own, which has none
of the tracing modes of the compiling thread and can be profiled while the caller is profiling too.
"""

import itertools
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.fx import GraphModule, Node, map_arg

from tightfit_graph import _gathers, _nodes, _torch, _work
from tightfit_graph._problem import Problem
from tightfit_graph._sizes import evaluate

_TIMED_RUNS = 3
_SMALL_INPUTS = 2**24


@dataclass(frozen=True)
class _Dummy:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_conjugate: bool

    @property
    def length(self) -> int:
        last = sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        return last + 1 if all(self.shape) else 0

    def build(self) -> torch.Tensor:
        # Zero is a valid index, and one a valid probability, divisor and mask.
        is_index = self.dtype in (torch.int32, torch.int64)
        flat = torch.full((self.length,), int(not is_index), dtype=self.dtype, device=self.device)
        tensor = flat.as_strided(self.shape, self.stride)
        return tensor.conj() if self.is_conjugate else tensor


@dataclass(frozen=True)
class _Reading:
    workspace: int
    results: tuple[int, ...]
    seconds: float | None


class Probe:
    """A context manager. A call is estimated, not run, if its operands exceed `limit` bytes.

    Nor is it run if they exceed what the step needs anyway, as a large frozen weight may.
    """

    def __init__(
        self, sizes: Mapping[str, int], *, limit: int | None = None, timed: bool = False
    ) -> None:
        self._sizes, self._limit, self._timed = sizes, math.inf if limit is None else limit, timed
        self._readings: dict[str, _Reading | None] = {}
        self._thread = ThreadPoolExecutor(1, "tightfit-probe")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def refine(self, joint: GraphModule, problem: Problem) -> Problem:
        """`problem` at these sizes, with measured figures wherever an op could be run."""
        problem = problem.at(self._sizes)
        nodes = {node.name: node for node in joint.graph.nodes}
        self._limit = min(self._limit, _needed_anyway(problem))
        ops, storages = list(problem.ops), list(problem.storages)
        for index, op in enumerate(ops):
            node = nodes[op.name]
            if op.fusion or not _is_safe_to_run(node):
                continue
            if reading := self._read(node.target, *self._arguments(node)):
                ops[index] = replace(op, workspace=reading.workspace, seconds=reading.seconds)
                if len(reading.results) == len(op.makes) and not _torch.binds_symbols(node):
                    for made, size in zip(op.makes, reading.results, strict=True):
                        size = max(size, int(storages[made].bytes))
                        storages[made] = replace(storages[made], bytes=size)
                else:
                    excess = sum(reading.results) - sum(int(storages[s].bytes) for s in op.makes)
                    ops[index] = replace(ops[index], workspace=reading.workspace + max(excess, 0))
        return replace(problem, ops=tuple(ops), storages=tuple(storages))

    def workspace(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
        """The scratch bytes of `node`'s op on these fake arguments."""
        if _is_safe_to_run(node) and (reading := self._read(node.target, args, kwargs)):
            return reading.workspace
        return self._integer(_gathers.workspace(node))

    @staticmethod
    def _arguments(node: Node) -> tuple[Any, Any]:
        args, kwargs = map_arg((node.args, node.kwargs), _nodes.value)
        return args, kwargs

    def _read(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Reading | None:
        if not _torch.is_op(op) or op.namespace != "aten":
            return None
        try:
            call = self._describe(tuple(args)), {k: self._describe(v) for k, v in kwargs.items()}
        except TypeError:
            return None
        key = repr((op, call))
        if key not in self._readings:
            dummies = [leaf for leaf in _torch.tree_leaves(call) if isinstance(leaf, _Dummy)]
            size = sum(dummy.length * dummy.dtype.itemsize for dummy in dummies)
            fits = size <= self._limit
            self._readings[key] = (
                self._thread.submit(self._run, op, call).result() if fits else None
            )
        return self._readings[key]

    def _describe(self, argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(map(self._describe, argument))
        if isinstance(argument, torch.SymInt):
            return self._integer(argument)
        if isinstance(argument, (*_nodes.SCALARS, torch.Generator)):
            raise TypeError("its value is known only when the step runs")
        if not isinstance(argument, torch.Tensor):
            return argument
        if argument.layout != torch.strided or argument.is_meta:
            raise TypeError("it has no dummy")
        shape, stride = self._describe(argument.shape), self._describe(argument.stride())
        return _Dummy(shape, stride, argument.dtype, argument.device, argument.is_conj())

    def _integer(self, size: Any) -> int:
        size = _torch.expression(size)
        return size if isinstance(size, int) else evaluate(_torch.python_source(size), self._sizes)

    def _run(self, op: Any, call: Any) -> _Reading | None:
        leaves = _torch.tree_leaves(call)
        devices = {leaf.device if isinstance(leaf, _Dummy) else leaf for leaf in leaves}
        gpus = [d for d in devices if isinstance(d, torch.device) and d.type == "cuda"]
        try:
            args, kwargs = _torch.tree_map(
                lambda leaf: leaf.build() if isinstance(leaf, _Dummy) else leaf, call
            )

            def run() -> Any:
                result = op(*args, **kwargs)
                for gpu in gpus:
                    torch.cuda.synchronize(gpu)
                return result

            with torch.no_grad(), torch.random.fork_rng(devices=gpus):
                if gpus:
                    run()  # A library sets itself up in its first call.
                result, changes = _torch.allocations(run)
                given = {
                    tensor.untyped_storage() for tensor in _work.tensors([args, [*kwargs.values()]])
                }
                made = [tensor.untyped_storage() for tensor in _work.tensors(result)]
                sizes = tuple(0 if storage in given else storage.nbytes() for storage in made)
                del result, made
                seconds = [_seconds(run) for _ in range(_TIMED_RUNS * self._timed)]
        except (RuntimeError, IndexError, ValueError):
            return None  # The dummies are not valid input for this op, so the estimate stands.
        peak = max(itertools.accumulate(changes, initial=0))
        return _Reading(
            max(peak - sum(sizes), 0), sizes, statistics.median(seconds) if seconds else None
        )


def _is_safe_to_run(node: Node) -> bool:
    """Writing to a dummy is harmless. Any other effect, such as a check or a print, is not."""
    has_result = bool(_work.tensors(_nodes.value(node)))
    return has_result and (bool(_torch.written(node)) or not _nodes.is_effect(node))


def _needed_anyway(problem: Problem) -> int:
    """The gradients and the largest op's own values, with room for small inputs."""
    size = [0 if storage.role == "input" else int(storage.bytes) for storage in problem.storages]
    largest = max((sum(size[s] for s in (*op.reads, *op.makes)) for op in problem.ops), default=0)
    return largest + sum(size[storage] for storage in problem.gradients) + _SMALL_INPUTS


def _seconds(run: Any) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
