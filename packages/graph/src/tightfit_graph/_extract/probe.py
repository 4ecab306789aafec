"""Measures what shapes do not tell: an op's workspace, its real result sizes, and its time.

Each distinct ATen call runs on dummy tensors, on a separate thread that can be profiled while the
caller is profiling too. Only a CUDA matmul stays on the caller's thread, since cuBLAS may keep a
permanent workspace for each thread.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import tee
from typing import Any, Self

import torch
from torch.fx import GraphModule, Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._extract import workspace as _workspace
from tightfit_graph._extract.extract import extract
from tightfit_graph._extract.readings import Readings
from tightfit_graph._extract.trial import Dummy, Reading, Trial
from tightfit_graph._fx import gathers as _gathers
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.programs import ADD_PRODUCT, Program, program_of
from tightfit_graph._problem import Card, Op, Problem
from tightfit_graph._sizes import evaluate

_ATTENTION = "tightfit.attention", "aten._scaled_dot_product"
_SMALL_INPUTS = 2**24
"""Bytes allowed for dummies of the batch and of small weights, which no plan counts."""


class Probe:
    """A context manager that measures ops, or estimates those that would hold over `limit` bytes.

    It also estimates a call that would hold more than the step needs anyway, as one on a large
    frozen weight may. `compiled` returns the peak of a compiled loop body, or None to use ATen's.
    `known` has the readings of earlier probes, and gets this one's.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        *,
        limit: int | None = None,
        timed: bool = False,
        compiled: Callable[[Mapping[str, int], GraphModule, "Probe"], int | None] = lambda *_: None,
        known: Readings | None = None,
    ) -> None:
        self._compiled, self._bodies = compiled, dict[Any, int]()
        self._known, self._may_scale = known or Readings(), known is not None
        self._sizes, self._limit, self._timed = sizes, math.inf if limit is None else limit, timed
        self._card: Card | None = None
        self._may_attend: Callable[[str, int, int], bool] = lambda *_: True
        self._thread = ThreadPoolExecutor(1, "tightfit-probe")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def confine(self, budget: int, fraction: float, problems: Iterable[Problem]) -> None:
        """Limits measuring to `budget`, or if larger to what every plan of `problems` must hold.

        A budget may also be given as a `fraction` of the first problem's unbudgeted peak. A higher
        budget only measures more, so a budget that was found with a budget of 0 still works.
        Attention's workspace can be several times its tensors, so its estimated workspace counts
        against the limit too, unless no problem has a smaller form of that attention. Under a
        fraction it does not count, since a fraction needs the first problem's real peak.
        """
        least, (problems, again) = math.inf, tee(each.at(self._sizes) for each in problems)
        for problem in problems:
            least = min(least, _least_peak(problem))
            if least <= (budget := max(budget, int(fraction * least))):
                break
        self._limit = min(self._limit, max(budget, least))
        finest = cache(lambda: _finest_attention(again))
        if not fraction:
            self._may_attend = lambda name, held, estimate: (
                held + estimate <= max(budget, least) or estimate <= finest().get(name, -1)
            )

    def refine(self, joint: GraphModule, problem: Problem) -> Problem:
        """Returns `problem` at the probe's sizes, with measured figures for each op that ran."""
        problem = problem.at(self._sizes)
        self._limit, self._card = min(self._limit, _needed_anyway(problem)), problem.card
        return self._measured(joint, problem)

    def _measured(self, joint: GraphModule, problem: Problem) -> Problem:
        nodes = {node.name: node for node in joint.graph.nodes}
        ops, storages = list(problem.ops), list(problem.storages)
        for index, op in enumerate(ops):
            node = nodes[op.name]
            args, kwargs = map_arg((node.args, node.kwargs), _nodes.value)
            if op.fusion or not (reading := self._read(node, args, kwargs)):
                continue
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
        """Returns the workspace, in bytes, of `node`'s op on these fake arguments."""
        if reading := self._read(node, args, kwargs):
            return reading.workspace
        return self._estimate(node)

    def _estimate(self, node: Node) -> int:
        return self._integer(_workspace.estimate(node, self._card))

    def _read(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Reading | None:
        op: Any = node.target
        is_atens = _torch.is_op(op) and op.namespace == "aten"
        if program := program_of(node):
            reading = self._read_program(node, program, args)
        elif op is ADD_PRODUCT or (is_atens and _has_no_effect(node)):
            reading = self._read_call(node, args, kwargs)
        else:
            return None
        most = _workspace.split_keys(node)
        if reading and getattr(most, "free_symbols", None):  # A plan serves smaller sizes too.
            return replace(reading, workspace=max(reading.workspace, self._integer(most)))
        return reading

    def _read_program(self, node: Node, program: Program, args: Sequence[Any]) -> Reading | None:
        if program.body and program.body_sizes:
            sizes = {name: self._integer(size) for name, size in program.body_sizes.items()}
            if (key := (args[0], *sizes.values())) not in self._known.bodies:
                inner = copy.copy(self)
                inner._sizes, inner._may_scale = sizes, False
                self._known.bodies[key] = inner._body_peak(program.body)
            return Reading(self._known.bodies[key] + self._integer(program.workspace), (), None)
        if program.body and program.is_loop:
            values = (_nodes.value(each) for each in program.body.graph.nodes)
            is_known = (key := args[0]) in self._known.bodies or key in self._bodies
            if not is_known:
                is_fixed = not _torch.symbols_in(_torch.tree_leaves(list(values)))
                kept = self._known.bodies if is_fixed else self._bodies
                kept[key] = self._body_peak(program.body)
            peak = self._known.bodies.get(key) or self._bodies.get(key, 0)
            for_gathers = self._integer(_gathers.workspace(node) or 0)
            return Reading(max(peak + self._integer(program.workspace), for_gathers), (), None)
        # A dummy mask always takes the tiled path, so the causal and block paths are forced too.
        settings, forms = program.settings, [program]
        if settings.get("has_spans"):
            kinds = ["causal", "blocks"] if settings["has_blocks"] else ["causal"]
            forms += [replace(program, settings={**settings, "assumed": kind}) for kind in kinds]
        readings = [self._read_call(node, (form.register(), *args[1:]), {}) for form in forms]
        return None if None in readings else max(filter(None, readings), key=lambda r: r.workspace)

    def _body_peak(self, body: GraphModule) -> int:
        with _torch.tracing_with([_nodes.value(node) for node in body.graph.nodes]):
            if (peak := self._compiled(self._sizes, body, self)) is not None:
                return peak
        body = _torch.copy_of(body)
        places = {node.name: place for place, node in enumerate(body.graph.nodes)}
        problem = self._measured(body, self._extracted(body).at(self._sizes))
        # A body runs in its written order, but extraction has moved its mutations to the end.
        ops = sorted(problem.ops, key=lambda op: places[op.name])
        return _peak_in_order(replace(problem, ops=tuple(ops)))

    def _extracted(self, body: GraphModule) -> Problem:
        return extract(body, num_fwd_outputs=len(_nodes.results(body.graph)))

    def _read_call(
        self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Reading | None:
        op: Any = node.target
        written = _torch.written_values(op, args, kwargs)
        try:
            named = {name: self._describe(value, written) for name, value in kwargs.items()}
            call = self._describe(args, written), named
        except TypeError:
            return None
        key, known = repr((op, call)), self._known
        if key in known.exact:
            return known.exact[key]
        trial = Trial(op, call)
        if not self._may_scale:
            return known.exact.setdefault(key, self._try(node, trial))
        results = self._integer(_work.result_bytes(node))
        size, symbolic = trial.operand_bytes + results, (op, *_symbolic([args, kwargs]))
        if near := known.near(symbolic, size):
            return near
        if reading := self._try(node, trial):
            known.exact[key] = reading
            known.add(symbolic, size, results, reading)
        return reading

    def _try(self, node: Node, trial: Trial) -> Reading | None:
        held = trial.operand_bytes
        held += 0 if _torch.written(node) else self._integer(_work.result_bytes(node))
        held += self._card.blas_workspace if self._card and _work.is_product(node) else 0
        if held > self._limit:
            return None
        name = _nodes.name(node.target)
        if name.startswith(_ATTENTION) and not self._may_attend(name, held, self._estimate(node)):
            return None
        if trial.cards:
            # No index is valid in an empty tensor, and only torch's own allocator is observed.
            is_safe = _workspace.cannot_assert(node) and all(each.length for each in trial.dummies)
            if not is_safe or torch.cuda.get_allocator_backend() != "native":
                return None
            if _work.is_product(node):
                return trial.run(self._timed, profiled=False)
        return self._thread.submit(trial.run, self._timed, profiled=True).result()

    def _describe(self, argument: Any, written: Sequence[Any]) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(self._describe(item, written) for item in argument)
        if isinstance(argument, torch.SymInt):
            return self._integer(argument)
        if isinstance(argument, (*_nodes.SCALARS, torch.Generator)):
            raise TypeError("its value is known only when the step runs")
        if not isinstance(argument, torch.Tensor):
            return argument
        if argument.layout != torch.strided or argument.is_meta:
            raise TypeError("it has no dummy")
        shape, stride = self._describe((argument.shape, argument.stride()), ())
        written_as = next((i for i, each in enumerate(written) if each is argument), None)
        return Dummy(shape, stride, argument.dtype, argument.device, argument.is_conj(), written_as)

    def _integer(self, size: Any) -> int:
        size = _torch.expression(size)
        return size if isinstance(size, int) else evaluate(_torch.python_source(size), self._sizes)


def _symbolic(arguments: Any) -> list[Any]:
    """Returns what tells a call from any other at every size."""
    return [
        (x.dtype, *map(_torch.expression, (*x.shape, *x.stride())))
        if isinstance(x, torch.Tensor)
        else _torch.expression(x)
        for x in _torch.tree_leaves(arguments)
    ]


def _has_no_effect(node: Node) -> bool:
    """True if the op is safe on dummies: it may write to them, but not assert or print."""
    has_result = bool(_work.tensors(_nodes.value(node)))
    return has_result and (bool(_torch.written(node)) or not _nodes.is_effect(node))


def _peak_in_order(problem: Problem) -> int:
    kernels: list[list[Op]] = []
    for op in problem.ops:
        if op.fusion and kernels and kernels[-1][-1].fusion:
            kernels[-1].append(op)
        else:
            kernels.append([op])
    last = {s: i for i, ops in enumerate(kernels) for op in ops for s in (*op.makes, *op.reads)}
    last |= dict.fromkeys(problem.outputs, len(kernels))
    live: dict[int, int] = {}
    peak = 0
    for index, ops in enumerate(kernels):
        made = (s for op in ops for s in op.makes if op.fusion != "inline" or last[s] > index)
        live |= {storage: int(problem.storages[storage].bytes) for storage in made}
        peak = max(peak, sum(live.values()) + sum(int(op.workspace) for op in ops))
        live = {storage: size for storage, size in live.items() if last[storage] > index}
    return peak


def _needed_anyway(problem: Problem) -> int:
    """Returns the bytes of the gradients, the largest op's tensors, and some small inputs."""
    largest = max((_own_bytes(problem, op) for op in problem.ops), default=0)
    return largest + _gradient_bytes(replace(problem, handovers=())) + _SMALL_INPUTS


def _least_peak(problem: Problem) -> int:
    """Returns a lower bound on any peak. It skips fused ops, whose results may need no memory."""
    own = (_own_bytes(problem, op) for op in problem.ops if not op.fusion)
    return max([_gradient_bytes(problem), *own])


def _finest_attention(problems: Iterable[Problem]) -> dict[str, int]:
    """Returns each attention op's largest workspace, in the problem where these are smallest."""
    found = []
    for problem in problems:
        ops = (op for op in problem.ops if op.target.startswith(_ATTENTION))
        found.append(
            {op.target: int(op.workspace) for op in sorted(ops, key=lambda op: op.workspace)}
        )
    return min(filter(None, found), key=lambda each: max(each.values()), default={})


def _own_bytes(problem: Problem, op: Op) -> int:
    storages = (problem.storages[index] for index in {*op.reads, *op.makes} - {*op.overwrites})
    size = sum(int(storage.bytes) for storage in storages if storage.role != "input")
    calls_cublas = op.target in ("aten.mm", "aten.bmm")  # `addmm` may take cuBLASLt's smaller one.
    return size + (problem.card.blas_workspace if problem.card and calls_cublas else 0)


def _gradient_bytes(problem: Problem) -> int:
    dropped = {each.gradient for each in problem.handovers if not each.stays}
    storages = (problem.storages[index] for index in problem.gradients if index not in dropped)
    return sum(int(storage.bytes) for storage in storages if storage.role != "input")
