"""One of Dynamo's graphs as a link of a chain, with the plans that have been compiled for it."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.collector import no_full_collections
from tightfit._backend.stages import Stages
from tightfit._backend.traced import Sides, Traced
from tightfit._progress import PLANNING
from tightfit_chain import Compiled, Offer, Sizes, Step, first_plan, run_graph
from tightfit_graph import Collectives, can_run_twice, saved_by_eager
from tightfit_partition import Candidate, Menu, analyse
from tightfit_report import GraphReport

_Call = Callable[..., Any]
_BITS = 5
"""Sizes are priced with this many significant bits, so that most batches need no new figures."""
_PRICED = 512


class LinkGraph:
    """What Dynamo calls in place of a block's graph. `running` returns the step that calls it."""

    is_compiled, why = True, ""

    def __init__(
        self, stages: Stages, traced: Traced, running: Callable[[], Step], trace_again: _Call
    ) -> None:
        self._stages, self._traced, self._running = stages, traced, running
        self.trace_again, self._is_spent = trace_again, False
        self.has_backward = self.can_rerun = self.has_effects = self.has_collectives = False
        self.unsaved = self.reread = self.written = frozenset[int]()
        self._menu: Menu
        self._lowered, self._compiled = list[Candidate](), dict[Hashable, Compiled]()
        self._offers = lru_cache(_PRICED)(lambda _: dict[Candidate, Offer]())
        """Returns the offers that have been priced at some sizes."""

    def compile(self, inputs: Sequence[Any]) -> _Call:
        def choose(graph: GraphModule, outputs: int, static: frozenset[int]) -> Candidate:
            self._read(graph, outputs, static, inputs)
            return _candidate(first_plan(self._running(), self, inputs))

        self._stages.tracker.note(inputs, False)
        if not self._compile(inputs, choose):  # AOTAutograd has found nothing to compile.
            return self._unplanned
        weak = weakref.ref(self)
        is_usable = lambda: not getattr(weak(), "_is_spent", True)  # noqa: E731
        _torch.recompile_unless(is_usable, "the earlier trace cannot be planned again")
        return lambda *given: run_graph(self._running(), self, given)

    def sizes(self, inputs: Sequence[Any]) -> Sizes:
        return tuple(
            each for each in self._traced.sizes(inputs).items() if each[0] in self._menu.sized_by
        )

    def rounded(self, sizes: Sizes) -> Sizes:
        return tuple((name, n if name in self._menu.exact else _round_up(n)) for name, n in sizes)

    def ready(self, sizes: Sizes, is_sure: bool) -> list[Offer]:
        plans = self._lowered if self._may_compile else list(map(_candidate, self._compiled))
        return self._priced(plans, sizes)

    def is_ready(self, plan: Hashable) -> bool:
        return plan in self._lowered

    def others(self, sizes: Sizes, room: int) -> list[Offer]:
        if not self._may_compile:
            return []
        with self._planning(is_long=not self._menu.has_candidates(dict(sizes))):
            candidates = self._menu.candidates(dict(sizes), room)
        return self._priced([x for x in candidates if x not in self._lowered], sizes)

    def widen(self, sizes: Sizes, room: int, with_tiles: bool) -> bool:
        is_far = self._menu.is_far(dict(sizes))
        if not (self._may_compile and with_tiles) or (
            self._menu.is_complete(dict(sizes)) and not is_far
        ):
            return False
        with self._planning():
            if not is_far:
                return self._menu.tile_further(dict(sizes), room)
            self._menu.search_at(dict(sizes), room)
        return True

    def search_at(self, sizes: Sizes, room: int) -> None:
        """Has these sizes priced by a search of their own, as in a job that starts with them."""
        if self._may_compile and not self._menu.has_searched_at(dict(sizes)):
            with self._planning():
                self._menu.search_at(dict(sizes), room)

    def lower(self, plan: Hashable, sizes: Sizes, room: int) -> None:
        with self._planning():
            self._menu.lower(candidate := _candidate(plan))
            self._offers.cache_clear()  # The compiler's figures now stand for the simulated ones.
            self._priced([candidate], sizes)
        self._lowered.append(candidate)

    def compiled(self, plan: Hashable, inputs: Sequence[Any]) -> Compiled | None:
        if plan not in self._compiled and self._traced.trace.allows(inputs):
            cause = "another plan of a block suits these sizes"
            with self._stages.progress.waiting(PLANNING, lambda: cause), self._planning():
                self._compile(inputs, lambda *_: _candidate(plan))
        self._is_spent |= not self._traced.trace.allows(inputs)
        return self._compiled[plan] if self._traced.trace.allows(inputs) else None

    def explain(self, plan: Hashable, sizes: Sizes) -> GraphReport:
        with self._traced.trace.resumed():
            return self._menu.explain(_candidate(plan), dict(sizes))

    @property
    def _may_compile(self) -> bool:
        return not self._compiled or (self._traced.trace.can_repeat and not self._is_spent)

    @contextmanager
    def _planning(self, is_long: bool = True) -> Iterator[None]:
        if not is_long:
            yield
            return
        stages = self._stages
        try:
            with (
                stages.progress.waiting(PLANNING),
                no_full_collections(),
                self._traced.trace.resumed(),
                stages.compiler.tracing(),
            ):
                yield
        except BaseException as error:
            self._is_spent |= not isinstance(error, Exception) or bool(self._compiled)
            raise

    def _priced(self, candidates: Sequence[Candidate], sizes: Sizes) -> list[Offer]:
        known = self._offers(sizes)
        if new := [each for each in candidates if each not in known]:
            with self._traced.trace.resumed(), self._stages.compiler.tracing():
                needs = self._menu.needs(new, dict(sizes), _room(self._running))
            plain = self._menu.plain_flops(dict(sizes))
            for each, own in zip(new, needs, strict=True):
                known[each] = Offer(each, own, max(own.flops - plain, 0))
        return [known[each] for each in candidates]

    def _read(
        self, graph: GraphModule, outputs: int, static: frozenset[int], inputs: Sequence[Any]
    ) -> None:
        """Reads the joint graph, or the only graph of a call that has no backward."""
        stages, traced, ledger = self._stages, self._traced, self._running().ledger
        self.written = traced.trace.written.union(traced.written_through_data)
        if self.has_backward:
            batch = [
                i
                for i, x in enumerate(inputs)
                if isinstance(x, torch.Tensor) and i not in traced.parameters
            ]
            first = next((i for i in batch if inputs[i].requires_grad), None)
            made = {i for i in batch if ledger.is_fresh(inputs[i]) or i == first} - self.written
            graph = traced.prepared(graph, made)
            self.unsaved, self.reread = traced.unsaved, traced.unsaved & made
        else:
            graph, made = stages.compiler.prepare(graph), set()
        self.has_collectives = bool(Collectives.order(graph))
        self.has_effects = not can_run_twice(graph, traced.settings.run_once, made)
        self.can_rerun = self.has_backward and not (self.written or self.has_effects)
        stages.compiler.expect_several_plans(graph)
        settings = replace(traced.settings, offload=False)
        self._menu = Menu(
            graph, lambda own: analyse(own, settings, outputs, static), traced.sizes(inputs)
        )
        stages.tracker.prepare(self._menu.analysis.devices)

    def _compile(self, inputs: Sequence[Any], choose: Callable[..., Candidate]) -> bool:
        stages, traced, made = self._stages, self._traced, list[Any]()

        def plan(joint: GraphModule, outputs: int, static: frozenset[int]) -> Sides:
            self.has_backward = True
            with stages.progress.waiting(PLANNING):
                candidate = choose(joint, outputs, static)
                forward, backward = self._menu.graphs(candidate)
            saved = saved_by_eager(forward, backward)
            saved = replace(saved, moved_inputs=frozenset(saved.inputs))  # It may run again.
            made.append((candidate, saved, bool(_torch.optional_tangents(backward))))
            return Sides(forward, backward, self._menu.analysis.collectives)

        def build_inference(graph: GraphModule, given: Sequence[Any]) -> Any:
            outputs = len(_torch.tree_leaves(graph.graph.output_node().args))
            with stages.progress.waiting(PLANNING):
                candidate = choose(graph, outputs, frozenset())
                forward, _ = self._menu.graphs(candidate)
            made.append((candidate, None, False))
            return stages.build(forward, given, "forward")

        self._unplanned = run = traced.compile(inputs, plan, build_inference)
        for candidate, saved, may_skip in made:
            on_node = _skipping if may_skip else lambda _: None
            self._compiled[candidate] = Compiled(traced.wrapped(run, (), saved), run, on_node)
        return bool(made)


def _room(running: Callable[[], Step]) -> int:
    try:
        return running().ledger.free
    except LookupError:
        return 0


def _skipping(node: Any) -> None:
    node.set_materialize_grads(False)


def _candidate(plan: Hashable) -> Candidate:
    assert isinstance(plan, Candidate)
    return plan


def _round_up(size: int) -> int:
    step = 1 << max(size.bit_length() - _BITS, 0)
    return -(-size // step) * step
