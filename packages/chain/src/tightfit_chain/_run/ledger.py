"""Accounts for one forward as it runs, and has each link run on the option chosen for it.

Memory is measured, not assumed: a meter sees every tensor that the code between the links makes.
At each link the rest of the step is forecast. If that turns out wrong, earlier links let go of what
they hold, so a step on a new path still fits if any plan does.
"""

import math
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tightfit_chain import _torch
from tightfit_chain._find.blocks import Stacks
from tightfit_chain._plan.describe import Ran, Situation
from tightfit_chain._plan.forecast import END, forecast, with_history
from tightfit_chain._plan.planner import Decision, Effort
from tightfit_chain._plan.streams import Streams
from tightfit_chain._plan.visits import Path, Sizes, Subject, Visit
from tightfit_chain._run.ending import (
    Measurement,
    from_an_equal_step,
    from_the_graph,
    measure_backward,
    measure_gap,
    watch_sync,
)
from tightfit_chain._run.job import Finished, Job, Unfit
from tightfit_chain._run.refusals import (
    check_largest,
    note_refused,
    too_large,
    too_much_fetched,
    too_much_gathered,
    too_much_uncompiled,
)
from tightfit_chain._run.sharded import Sharded
from tightfit_chain._run.streamed import Streamed
from tightfit_chain._run.walk import Walk
from tightfit_chain._saved.boxes import Box
from tightfit_chain._saved.hold import Hold
from tightfit_chain._saved.waiting import Waiting
from tightfit_remat import LinkOption
from tightfit_step import Meter, owner_of, plain_tensors

_PLENTY = 1 / 256
"""A step that holds less than this share of its memory makes no room for unknown code."""
_BLOCK = 512
"""The CUDA allocator rounds every request up to a multiple of this."""


class Call(NamedTuple):
    """A link that is about to run."""

    name: str
    subject: Subject
    sizes: Sizes
    inputs: Sequence[Any]
    leaves: Sequence[torch.Tensor]
    """The parameters that it trains."""
    has_backward: bool
    copies: int = 0
    written: Collection[int] = ()
    """The positions of the inputs that it changes, which are therefore not kept for it."""

    @property
    def read(self) -> list[tuple[int, Any]]:
        return [(i, each) for i, each in enumerate(self.inputs) if i not in self.written]


class Choice(NamedTuple):
    visit: Visit
    decision: Decision
    option: LinkOption


class Ledger:
    """One forward. `sides` are those of the step's arguments. `taken` bytes count against it."""

    def __init__(
        self,
        job: Job,
        stacks: Stacks,
        sides: tuple[int, ...],
        device: torch.device,
        taken: int,
        sharded: Sharded,
        streamed: Streamed | None,
    ) -> None:
        self._sharded, self._streamed = sharded, streamed
        self._weigh = (streamed or sharded).weigh
        self._job, self._stacks, self._sides, self._taken = job, stacks, sides, taken
        self._is_training = torch.is_grad_enabled()
        self._history, self._host = job.histories[self._is_training], job.host(device)
        self._rounding = _BLOCK if device.type == "cuda" else 1
        paths = self._history.paths
        self._is_steady = not paths or paths[0].sides == sides
        self.meter = Meter()
        self._visits, self._ran, self._holds = list[Visit](), list[Ran](), list[Hold]()
        self._boxes = weakref.WeakValueDictionary[int, Box]()
        self._marks, self._names = [_torch.next_node_number()], Counter[str]()
        self._decision: Decision | None = None
        self._made_room_after = 0
        self._last_node: Any = None
        self._looked_at = set[Subject | None]()
        roots = stacks.roots.values() if job.tracker.room.use.stepped else ()
        self._stepped = {id(x) for root in roots for x in root.parameters() if owner_of(x)}
        self._forward_peaks, self._highest = list[int](), 0
        self._measured: dict[int, Measurement] = {}
        """The uncompiled links whose backward is to be measured, by position."""
        self._sources: dict[int, list[int]] = {}
        """For a link that follows another, where its inputs are among that one's outputs."""

    @property
    def links(self) -> int:
        """How many links have begun."""
        return len(self._visits)

    @property
    def held(self) -> int:
        """What the step holds just now."""
        return self.meter.live + sum(each.option.held for each in self._ran)

    @property
    def free(self) -> int:
        fetched = self._streamed.filled if self._streamed else 0
        return max(self._job.target.aim - self.held - fetched, 0)

    def is_fresh(self, value: Any) -> bool:
        """True for a tensor that this step has made."""
        return _is_activation(value) and value.untyped_storage() in self.meter.storages

    @contextmanager
    def unmetered(self) -> Iterator[None]:
        was_on = self.meter.stop()
        try:
            yield
        finally:
            if was_on:
                self.meter.start()

    def before_write(self, tensor: torch.Tensor) -> None:
        for hold in self._holds[-1:]:
            hold.note_write(tensor)
        for hold in () if self.is_fresh(tensor) else self._holds:
            if hold.forward:
                hold.forward.before_write(_torch.storage_id(tensor))
        if box := self._boxes.pop(_torch.storage_id(tensor), None):
            box.copy()

    def make_room(self) -> None:
        """Has every link let go of what it can, if no step has shown what the coming code needs."""
        if self._made_room_after == len(self._ran) or self._is_in_link:
            return
        self._made_room_after, place = len(self._ran), self._visits[-1].place
        is_known = any(x.place == place for path in self._history.paths for x in path.visits)
        if is_known or self.held < _PLENTY * self._job.target.aim:
            return
        self._empty()

    @property
    def _is_in_link(self) -> bool:
        return len(self._ran) < len(self._visits)

    def _empty(self) -> None:
        self._decision = None
        self._settle_previous()
        with self.unmetered():
            self._note_what_can_rerun()
            emptiest = self._job.planner.emptiest(self._situation(self._visits))
            if emptiest.plan.peak <= (self._job.target.most or math.inf):
                self._apply(emptiest)

    def check_gather(self) -> None:
        """Raises if a gather has no room. From the first link on, the plan has seen to that."""
        if self._visits or (most := self._job.target.most) is None:
            return
        engine = self._sharded.engine()
        begun = replace(engine, groups=[x for x in engine.groups if x.start is not None])
        (beside,) = begun.beside([Visit(END, None)], has_backward=False)
        if (peak := self.held + max(beside)) > most:
            places = [*((block.name, 0) for block in self._stacks.blocks), END]
            whole = engine.beside([Visit(place, None) for place in places], self._is_training)
            raise Unfit(too_much_gathered(max(peak, self.held + max(map(max, whole))), most))

    def take(self, size: int, is_lasting: bool) -> None:
        """Makes room for weights that are about to be fetched. Raises if there is none."""
        if is_lasting:
            self._taken, self._decision = self._taken + size, None
            return
        if (most := self._job.target.most) is None:
            return
        if self.held + self._taken + size > most and self._ran and not self._is_in_link:
            self._empty()
        if (peak := self.held + self._taken + size) > most:
            raise Unfit(too_much_fetched(peak, size, most))
        self._highest = max(self._highest, peak)

    def choose(self, call: Call) -> Choice:
        """Returns what a link is to run. It changes no tensor, so it may be asked while tracing."""
        self._note_stretch(visit := self._visit(call))
        visit, decision = self._choose(visit)
        return Choice(visit, decision, decision.plan.options[len(self._ran)])

    def enter(self, call: Call, choice: Choice) -> dict[int, Box]:
        """Makes room for a link, and returns the boxes of its inputs by position."""
        visit, decision, _ = choice
        self._apply(decision)
        index, boxes, carried, storages = len(self._ran), dict[int, Box](), list[Box](), list[int]()
        for position, tensor in call.read if call.has_backward else ():
            if self.is_fresh(tensor):
                if (box := self._boxes.get(storage := _torch.storage_id(tensor))) is None:
                    box = self._boxes[storage] = Box(tensor)
                    carried.append(box)
                    storages.append(storage)
                    if visit.follows:
                        source = self._holds[-1].source_of(tensor)
                        assert source is not None
                        self._sources.setdefault(index, []).append(source)
                boxes[position] = box
        self._visits.append(visit)
        self._names[call.name] += 1
        self._holds.append(Hold(carried, call.inputs))
        for earlier in self._holds[-2:-1] * visit.follows:  # Such as a block that ends in a ReLU.
            for storage, box in zip(storages, carried, strict=True):
                if earlier.hand_over(box, storage):
                    self.hold.share(box, earlier)
        self._marks.append(_torch.next_node_number())
        self._forward_peaks.append(decision.peaks[index][0])
        return boxes

    @property
    def hold(self) -> Hold:
        return self._holds[-1]

    def leave(self, option: LinkOption, outputs: object, node: Any = None) -> None:
        """Counts a link that has run. `node` is its autograd node, if it is a compiled graph's."""
        hold, made = self._holds[-1], _torch.tree_leaves(outputs)
        self._marks.append(_torch.next_node_number())
        fresh = [(i, x) for i, x in enumerate(made) if _torch.is_dense(x) and x.numel()]
        fresh = [
            (i, x)
            for i, x in fresh
            if not self.is_fresh(x) and _torch.storage_id(x) not in hold.given
        ]
        hold.note_outputs(dict(fresh))
        self.meter.storages.add(len(self._visits), (x for _, x in fresh))
        nodes = (x.grad_fn for x in made if isinstance(x, torch.Tensor) and x.grad_fn is not None)
        self._last_node = node or next(nodes, self._last_node)
        if node is not None:
            hold.take_over(node, self._boxes)
            self._taken += max(hold.saved - option.held, 0) * (option.activations == "kept")
        for earlier in self._holds[-2:-1]:
            earlier.finish_sending()
        self._ran.append(Ran(option._replace(activations="kept", parks_input=False)))
        self._let_go(len(self._ran) - 1, option._replace(parks_input=False))
        self.meter.label, self.meter.peak = len(self._visits), self.meter.live

    def measure_backward(self, meter: Meter, when_done: Callable[[], None]) -> None:
        """Has the running link's backward measured, as its forward has just been."""
        self._measured[2 * len(self._visits) - 1] = Measurement(meter, when_done)
        self._decision = None

    def end(
        self, results: object, largest: Mapping[int, int] | None = None
    ) -> tuple[Finished, Any]:
        """Settles the step before its backward. Returns it with the node that comes first there."""
        self._settle_previous()
        volume = self._visits[-1].volume if self._visits else 0
        self._visits.append(last := Visit(END, None, volume=volume, other=self._other(0)))
        self._note_stretch(last)
        tensors = plain_tensors(results)
        if self._is_training:
            self._complete(tensors)
        decision = self._decide(self._visits, len(self._visits))
        self._apply(decision)
        for earlier, later in zip(self._holds, [*self._holds[1:], None], strict=False):
            earlier.finish_sending()
            earlier.fetch_during(later or earlier)
        self._history.add(Path(tuple(self._visits), self._sides))
        self._job.planner.note_step(decision)
        if self._sharded and self._last_node:
            watch_sync(self._job, self._sharded, decision, self._last_node)
        if largest:
            check_largest(self._job, decision.situation, self._sides, largest, self.free)
        peak = max([decision.plan.peak, self._highest, *self._forward_peaks])
        if peak > decision.budget and self._job.target.most is not None:  # Estimates are not peaks.
            peak = max(decision.budget, self._highest)
        finished = Finished(decision, peak, self._forward_peaks, last.other - self._taken)
        return finished, self._last_node

    def waiting(self) -> Waiting | None:
        """Returns what the ended step can still let go of, if it has a backward."""
        pairs = zip(self._holds, self._ran, strict=True)
        kept = (
            (x, min(x.saved, ran.option.held))
            for x, ran in pairs
            if ran.option.activations == "kept"
        )
        return Waiting(kept, self._last_node) if self._last_node else None

    def close(self) -> None:
        """Lets go of every tensor, so that backward frees each as it passes."""
        self.meter.stop()
        self._holds.clear()
        self._last_node = None
        self._measured.clear()

    def _visit(self, call: Call) -> Visit:
        self._settle_previous()
        fresh = {_torch.storage_id(x): x for _, x in call.read if self.is_fresh(x)}
        new = {key: x for key, x in fresh.items() if key not in self._boxes and call.has_backward}
        carried = sum(self._rounded(x.untyped_storage().nbytes()) for x in new.values())
        batch = (x for x in call.inputs if _is_activation(x))
        sizes = (x.nbytes for x in batch if x.is_floating_point() and x.dim() > 1)
        return Visit(
            (call.name, self._names[call.name]),
            call.subject,
            call.sizes,
            volume=next(sizes, 0) if not call.subject.is_compiled else max(sizes, default=0),
            other=self._other(carried),
            input=carried,
            follows=bool(new and self._holds)
            and None not in map(self.hold.source_of, new.values()),
            copies=call.copies,
            weights=self._weigh(call.leaves),
            taking=self._job.tracker.taking(call.leaves),
        )

    def _other(self, carried: int) -> int:
        boxes = (box for hold in self._holds for box in hold.carried if box.is_here)
        linked = sum(self._rounded(box.bytes) for box in boxes) + carried
        rounding = (self._rounding - 1) * len(self.meter.storages)
        return max(self.meter.live + rounding - linked, 0) + self._taken

    def _rounded(self, size: int) -> int:
        return -(-size // self._rounding) * self._rounding

    def _settle_previous(self) -> None:
        """Counts as the script's those inputs of the last link that something else still holds."""
        if self._holds and (shared := [box for box in self.hold.carried if box.is_shared]):
            self.hold.carried = [box for box in self.hold.carried if box not in shared]
            size, visit = sum(self._rounded(box.bytes) for box in shared), self._visits[-1]
            self._visits[-1] = replace(
                visit, input=visit.input - size, other=visit.other + size, follows=False
            )

    def _note_stretch(self, visit: Visit) -> None:
        """Takes in the peak of the code that has run since the last link."""
        if scratch := self.meter.peak - self.meter.live:
            self._history.forward[visit.place].add(visit.volume, scratch)
        peak, most = self.held + scratch, self._job.target.most
        self._highest = max(self._highest, peak)
        if most is not None and peak > most:
            error = too_much_uncompiled(peak, most)
            warnings.warn(f"This step has gone over its limit. {error.causes[0]}", stacklevel=1)
            raise Unfit(error)

    def _choose(self, visit: Visit) -> tuple[Visit, Decision]:
        """Returns the visit with what earlier steps tell of it, and a decision that covers it."""
        index, decision = len(self._ran), self._decision
        if decision and index < len(expected := decision.situation.visits):
            same = with_history(visit, expected[index])
            if self._is_as_expected(same, expected[index], decision):
                return same, decision
        whole = forecast(
            [*self._visits, visit], self._history, self._sides, self._stacks, self._weigh
        )
        self._decision = self._decide(whole, index + 1)
        return replace(whole[index], input=visit.input, other=visit.other), self._decision

    def _is_as_expected(self, visit: Visit, expected: Visit, decision: Decision) -> bool:
        index, plan = len(self._ran), decision.plan
        if len({(each.place, each.subject, each.sizes) for each in (visit, expected)}) > 1:
            return False
        if visit.copies > expected.copies or visit.taking > expected.taking:
            return False
        if any(plan.rebuilt[index - 1 : index]) and not self._can_drop(index - 1):
            return False
        more = visit.other + visit.input - expected.other - expected.input
        more = max(more, 0) + max(visit.input - expected.input, 0) * len(plan.options)
        if decision.peaks[index][0] + more > (self._job.target.most or math.inf):
            return False
        return plan.peak + more <= max(decision.aim, plan.peak)

    def _can_drop(self, index: int) -> bool:
        forward = self._holds[index - 1].forward if index else None
        is_free = self._visits[index].follows and bool(self._holds[index].carried)
        return self._ran[index].is_dropped or bool(is_free and forward and forward.is_intact)

    def _decide(self, visits: Sequence[Visit], known: int) -> Decision:
        """Decides for these visits, of which the first `known` are no forecast."""
        job, target, subject = self._job, self._job.target, visits[known - 1].subject
        self._note_what_can_rerun()
        now = self._situation(visits)
        effort: Effort = "best" if self._is_steady else "enough"
        effort = "least" if subject in self._looked_at or subject is None else effort
        self._looked_at.add(subject)
        decision = job.planner.decide(now, target, self.free, self._is_steady, effort)
        most = target.most if subject or target.fraction is None else decision.budget
        if most is None or decision.plan.peak <= most:
            return decision
        least, sure = job.planner.floor(replace(now, visits=visits[:known]), self.free)
        if least > most:
            note_refused(job, now, self._sides, self._taken, most)
            raise Unfit(too_large(sure, max(least, decision.plan.peak), most))
        if subject and decision.peaks[known - 1][0] > most:
            return job.planner.decide(sure.situation, target, self.free, True, "least")
        return decision

    def _note_what_can_rerun(self) -> None:
        for index, (hold, ran) in enumerate(zip(self._holds, self._ran, strict=True)):
            is_intact = hold.forward is not None and hold.forward.is_intact
            is_used = ran.option.activations != "kept" or any(
                x.is_dropped for x in self._ran[index + 1 : index + 2]
            )
            if not (is_intact or is_used):
                self._ran[index] = ran._replace(can_rerun=False)

    def _situation(self, visits: Sequence[Visit]) -> Situation:
        job, adds = self._job, self._job.tracker.room.use.adds
        settings = self._history, self._host, job.most_recompute, adds, self._stepped
        engine, streams = self._sharded.engine(), self._streamed.streams if self._streamed else None
        return Situation(
            tuple(visits),
            tuple(self._ran),
            *settings,
            engine,
            self._is_training,
            streams or Streams(),
        )

    def _apply(self, decision: Decision) -> None:
        """Has the links that have run let go of all that the decision says."""
        plan = decision.plan
        for index, ran in enumerate(self._ran):
            if plan.options[index] is not ran.option:
                self._let_go(index, plan.options[index])
            if plan.rebuilt[index] and not ran.is_dropped:
                self._forget(self._holds[index].carried)
                self._holds[index].drop_input(self._holds[index - 1], self._sources[index])
                self._ran[index] = self._ran[index]._replace(is_dropped=True)

    def _let_go(self, index: int, option: LinkOption) -> None:
        hold, old = self._holds[index], self._ran[index].option
        if option.activations == "recomputed" != old.activations and hold.forward:
            hold.recompute()
        elif option.activations == "parked" != old.activations:
            hold.park(self._host.limit)
        if option.parks_input and not old.parks_input:
            self._forget(hold.carried)
            hold.park_input(self._host.limit)
        if index < len(self._ran) - 1:
            hold.finish_sending()
        self._ran[index] = self._ran[index]._replace(option=option)

    def _forget(self, boxes: Sequence[Box]) -> None:
        """Other memory may come to have the address of these boxes' own."""
        for key in [key for key, box in self._boxes.items() if box in boxes]:
            del self._boxes[key]

    def _complete(self, results: list[torch.Tensor]) -> None:
        """Fills in what each link's backward meets, and has new uncompiled code measured there."""
        if not self._measured and (equal := from_an_equal_step(self._visits, self._history)):
            self._visits = equal
            return
        walk = Walk(self._marks, results, filter(None, (hold.node() for hold in self._holds)))
        lasting = self._lasting(results, walk)
        self._visits, stretches = from_the_graph(
            self._visits, self._history, walk, lasting, self._weigh
        )
        measure_backward(self._job, walk, self._measured | stretches)
        last, is_loss = self._visits[-1], all(x.dim() == 0 for x in results if x.requires_grad)
        if last.before.scratch and self._last_node and not is_loss:
            measure_gap(self._job, self._history.gap, last.volume, self._last_node)

    def _lasting(self, results: list[torch.Tensor], walk: Walk) -> Counter[int]:
        """Returns what the script holds through backward, by the link that it precedes."""
        returned = {_torch.storage_id(x) for x in results if _torch.is_dense(x)}
        freed = walk.saved.union(*(hold.needed for hold in self._holds))
        freed.update(key for key, box in self._boxes.items() if not box.is_shared)
        lasting = Counter[int]()
        for storage, born in self.meter.storages.living():
            if (key := _torch.address(storage)) in returned or key not in freed:
                lasting[born or 0] += storage.nbytes()
        return lasting


def _is_activation(value: Any) -> bool:
    """True for a dense tensor that is no parameter. A fake parameter's own type does not say."""
    return _torch.is_dense(value) and not isinstance(value, torch.nn.Parameter)
