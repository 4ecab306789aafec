"""The plans that a graph offers as one link of a chain, each of which serves every size.

A frontier is searched at one set of sizes. Its schedules stay valid at any other, where they only
need to be priced again. So a new size takes no search and no compilation.
"""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from torch.fx import GraphModule

import tightfit_remat as remat
from tightfit_graph import Probe, Problem, Readings, Schedule, as_if_traced_at
from tightfit_partition import _torch
from tightfit_partition._analysis import Analysis, Request, Sizes, probe_for
from tightfit_partition._buckets import Bucket
from tightfit_partition._sized import compiled_timeline
from tightfit_partition._variants import JointVariant
from tightfit_regional import BOUNDARY
from tightfit_remat import Aim, Needs, Option, Pricer
from tightfit_report import GraphReport, explain

_FAR = 2
"""A search serves sizes up to this many times as large or as small as its own."""


@dataclass(eq=False)
class Candidate:
    """One schedule of one variant of the graph."""

    page: "_Page" = field(repr=False)
    variant: int
    schedule: Schedule = field(repr=False)
    graphs: tuple[GraphModule, GraphModule] | None = field(default=None, repr=False)
    """Set by `Menu.lower`. From then on its figures are the compiler's."""


@dataclass(eq=False)
class _Page:
    """The candidates that were searched at one set of sizes. Tiled variants are added on demand."""

    analysis: Analysis
    sizes: Sizes
    variants: list[JointVariant] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    is_complete: bool = False
    seconds: float = 0.0

    @cached_property
    def bucket(self) -> Bucket:
        traced = self.analysis.variants.traced
        return Bucket(traced.joint, traced.problem, budgeted=True)


class Menu:
    """All the candidates of one joint graph. `analyse` reads a copy of it, which it may change.

    `room` is how much memory may be used to measure the workspace of an op on a card. Methods
    that search or lower must run in the compilation that made the graph.
    """

    def __init__(
        self, joint: GraphModule, analyse: Callable[[GraphModule], Analysis], sizes: Sizes
    ) -> None:
        self._joint, self._analyse, self._readings = joint, analyse, Readings()
        self._pages: list[_Page] = []
        first = self._new_page(sizes)
        self.analysis, self._defaults = first.analysis, first.bucket.candidates()[-1]
        self.sized_by, self.exact = first.bucket.sized_by, first.bucket.pinned
        """The symbols that any bytes depend on, and those of them that must not be rounded up."""

    def candidates(self, sizes: Sizes, room: int) -> list[Candidate]:
        """Returns the candidates that were searched nearest to these sizes."""
        if not (page := self._nearest(sizes)).candidates:
            self._add_variant(page, room)
        return page.candidates

    def has_candidates(self, sizes: Sizes) -> bool:
        return bool(self._nearest(sizes).candidates)

    def is_complete(self, sizes: Sizes) -> bool:
        """True if the search nearest to these sizes has no further variant."""
        return self._nearest(sizes).is_complete

    def is_far(self, sizes: Sizes) -> bool:
        """True if no search was near these sizes, so that tiles of another size might do better."""
        return _distance(self._nearest(sizes).sizes, sizes) > _FAR

    def has_searched_at(self, sizes: Sizes) -> bool:
        return _distance(self._nearest(sizes).sizes, sizes) == 1

    def search_at(self, sizes: Sizes, room: int) -> None:
        self._add_variant(self._new_page(sizes), room)

    def tile_further(self, sizes: Sizes, room: int) -> bool:
        """Adds the candidates of the next tiled variant. Returns False if there is none."""
        return self._add_variant(self._nearest(sizes), room)

    def lower(self, candidate: Candidate) -> None:
        """Checks a candidate and writes its graphs, which the compiler is then asked about."""
        with as_if_traced_at(candidate.page.sizes):
            problem = candidate.page.variants[candidate.variant].problem
            remat.check(problem.at(self._all(candidate.page.sizes)), candidate.schedule)
            candidate.graphs = self.graphs(candidate)

    def graphs(self, candidate: Candidate) -> tuple[GraphModule, GraphModule]:
        """Returns new copies of a candidate's forward and backward graph."""
        variant, variants = (
            candidate.page.variants[candidate.variant],
            candidate.page.analysis.variants,
        )
        return variants.graphs(variant, candidate.schedule, is_repeatable=True)

    def needs(self, candidates: Sequence[Candidate], sizes: Sizes, room: int) -> list[Needs]:
        """Returns what each candidate needs at these sizes."""
        found: dict[Candidate, Needs] = {}
        for page, variant in dict.fromkeys((each.page, each.variant) for each in candidates):
            with self._probing(page, sizes, room) as probe:
                pricer = Pricer(self._problem(page, variant, probe), _cost_model(page))
                for each in candidates:
                    if (each.page, each.variant) == (page, variant):
                        compiled = self._compiled(each, pricer.problem, sizes, probe)
                        found[each] = pricer.needs(each.schedule, compiled)
        return [found[each] for each in candidates]

    def plain_flops(self, sizes: Sizes) -> int:
        """Returns the FLOPs of the graph as it was traced."""
        return self.analysis.variants.traced.problem.flops_at(self._all(sizes))

    def explain(self, candidate: Candidate, sizes: Sizes) -> GraphReport:
        """Returns the report of one call that runs the candidate."""
        page, others = candidate.page, self.needs(candidate.page.candidates, sizes, 0)
        with self._probing(page, sizes, 0) as probe:
            problem = self._problem(page, candidate.variant, probe)
            sides = self._compiled(candidate, problem, sizes, probe)
        timeline = (lambda _: [*sides[0], *sides[1]]) if sides else None
        plan = remat.plan(problem, policy=_Fixed(candidate, _cost_model(page)), timeline=timeline)
        frontier: list[Option] = []
        for each in sorted(others, key=lambda each: (each.cost, each.backward)):
            peak = max(each.forward, each.backward + each.outputs)
            if not frontier or peak < frontier[-1].peak:
                frontier.append(Option(peak, each.saved + each.outputs, each.cost))
        again = max(plan.flops - self.plain_flops(sizes), plan.recomputed_flops)
        return explain(
            problem,
            replace(plan, options=tuple(frontier), recomputed_flops=again),
            planning_seconds=page.seconds,
            sizes=self._all(sizes),
            unbounded=page.bucket.unbounded,
            unsplit=page.analysis.variants.refusals,
        )

    def _all(self, sizes: Sizes) -> dict[str, int]:
        """Returns the sizes with those that the data decides."""
        return self._defaults | dict(sizes)

    def _nearest(self, sizes: Sizes) -> _Page:
        return min(self._pages, key=lambda page: _distance(page.sizes, sizes))

    def _new_page(self, sizes: Sizes) -> _Page:
        joint = _torch.module(self._joint, copy.deepcopy(self._joint.graph))
        with as_if_traced_at(sizes):
            analysis = self._analyse(joint)
        self._pages.append(_Page(analysis, sizes, seconds=analysis.seconds))
        return self._pages[-1]

    def _add_variant(self, page: _Page, room: int) -> bool:
        start, index, analysis = time.perf_counter(), len(page.variants), page.analysis
        if page.is_complete:
            return False
        with self._probing(page, page.sizes, room) as probe:
            if (variant := next(islice(analysis.variants, index, None), None)) is None:
                page.is_complete = True
                return False
            problem = analysis.devices.in_blocks(probe.refine(variant.joint, variant.problem))
        policy = analysis.settings.policy
        assert isinstance(policy, remat.Peak)
        schedules = analysis.cache.schedules(problem, lambda: remat.shortlist(problem, policy))
        page.variants.append(variant)
        page.candidates += [Candidate(page, index, schedule) for schedule in schedules]
        page.seconds += time.perf_counter() - start
        return True

    @contextmanager
    def _probing(self, page: _Page, sizes: Sizes, room: int) -> Iterator[Probe]:
        analysis, every = page.analysis, self._all(sizes)
        with (
            as_if_traced_at(page.sizes),
            probe_for(analysis, Request(), every, Aim(room), self._readings) as probe,
        ):
            yield probe

    def _problem(self, page: _Page, variant: int, probe: Probe) -> Problem:
        own = page.variants[variant]
        return page.analysis.devices.in_blocks(probe.refine(own.joint, own.problem))

    def _compiled(
        self, candidate: Candidate, problem: Problem, sizes: Sizes, probe: Probe
    ) -> tuple[list[int], list[int]] | None:
        """Returns the compiler's account of the bytes held in forward and in backward, if any."""
        analysis = candidate.page.analysis
        if (
            not (candidate.graphs and analysis.settings.compiler.has_timeline)
            or analysis.settings.card
        ):
            return None
        account = compiled_timeline(
            analysis.variants,
            candidate.graphs,
            problem,
            candidate.schedule,
            self._all(sizes),
            probe.workspace,
        )
        if account is None:
            return None
        names, held = [name for name, _ in account], [size for _, size in account]
        waste = analysis.devices.waste(problem, candidate.schedule)
        held = [size + waste for size in held]
        if BOUNDARY not in names:  # Any of it may be the forward's, and may be saved.
            return [*held, max(held)], held
        stop = names.index(BOUNDARY) + 1
        return held[:stop], held[stop:]


@dataclass(frozen=True)
class _Fixed:
    """A policy that returns one candidate's schedule."""

    candidate: Candidate
    cost: str

    def __call__(self, _: Problem) -> Schedule:
        return self.candidate.schedule


def _cost_model(page: _Page) -> str:
    return str(getattr(page.analysis.settings.policy, "cost", "roofline"))


def _distance(one: Sizes, other: Sizes) -> float:
    """Returns the largest factor between two values of one symbol."""
    pairs = ((max(size, 1), max(other[name], 1)) for name, size in one.items() if name in other)
    return max((max(pair) / min(pair) for pair in pairs), default=1)
