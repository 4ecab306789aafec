"""Runs a step's Python as it is written, with each block and the head as a link."""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch

from tightfit_chain import _torch
from tightfit_chain._deferred.program import Program, Value, ancestors, is_real, program_for
from tightfit_chain._deferred.recorder import Recorder
from tightfit_chain._deferred.stages import stages
from tightfit_chain._deferred.tensor import Deferred, become
from tightfit_chain._find.blocks import Block, Stacks
from tightfit_chain._run.blocks import Blocks
from tightfit_chain._run.job import Job, Unfit
from tightfit_chain._run.ledger import Ledger
from tightfit_chain._run.sharded import Sharded
from tightfit_chain._run.streamed import Streamed
from tightfit_graph import KnownMasks, unread
from tightfit_step import Stay, in_backward, packs_saved_tensors, stand_in_of

_Call = Callable[..., Any]
_WORTH_COMPILING = 1 / 8
"""Deferred ops are compiled if their tensors come to this share of the step's memory."""
_UNCOMPILED = 4
"""They are also compiled if this many times their tensors, for temporaries, would not fit."""
_TINY = 2**12
_PROGRAMS = 16
"""The most programs to compile for one job. Any others run as they are, and are measured."""


class Step:
    """One call of a model or function, as a chain. `taken` bytes count against its limit."""

    def __init__(
        self,
        job: Job,
        stacks: Stacks,
        sides: tuple[int, ...],
        device: torch.device,
        taken: int,
        sharded: Sharded | None = None,
        streamed: Streamed | None = None,
        fills_cache: bool = False,
    ) -> None:
        self._streamed = streamed
        self.sharded = sharded = Sharded((), stacks, False) if sharded is None else sharded
        self._job, self._stacks, self._blocks = job, stacks, Blocks(job, streamed, fills_cache)
        self._masks = KnownMasks()
        self._new_ledger = partial(Ledger, job, stacks, sides, device, taken, sharded, streamed)
        self.ledger, self.recorder = self._new_ledger(), Recorder(self)
        self.peak, self.has_recomputed = 0, False
        self.written = set[int]()
        """The memory that the step has changed, and had not made."""
        self.has_effects = False
        """True once code has run that may do more than make tensors or write to them."""
        self.name = ""
        """The name of the link that is running, if one is."""
        self.has_called_blocks = self._has_met_checkpoint = False
        self._thread, self._latest, self._is_open = threading.get_ident(), "the input", True
        self._is_training, self._is_inference = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
        )
        self._unfit: Unfit | None = None
        self._fed = defaultdict[Value, list[weakref.ref[torch.Tensor]]](list)
        """For a wide value that is still deferred, the tensors that have been made through it."""

    @property
    def is_hindered(self) -> bool:
        """True if the step has shown that Dynamo would do better by tracing all of it."""
        return self._has_met_checkpoint or self._blocks.has_given_up

    @property
    def links(self) -> int:
        return self.ledger.links

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Has no op recorded or measured, for an engine's own work."""
        with self.recorder.paused(), self.ledger.unmetered():
            yield

    def before_gather(self) -> None:
        self.ledger.check_gather()
        self._job.peers.meet()

    def run(self, call: Callable[[], Any], largest: Mapping[int, int] | None) -> Any:
        streamed = self._streamed
        try:
            self.ledger.meter.start()
            with self.sharded.following(self), streamed.following() if streamed else nullcontext():
                planning = self._job.tools.planning(self._stacks.blocks)
                with planning, self._catching(), self._masks, self.recorder:
                    result = call()
                    if self._unfit:  # The script has swallowed it.
                        raise self._unfit
                    self._drop_garbage()
                    self.resolve(list(self.recorder.waiting))
                self.ledger.meter.stop()
                self._fed.clear()
                self._end(result := _with_late_fields(result), largest)
                self._job.peers.meet(is_last=True)
                if streamed:
                    streamed.hang_on(result)
        finally:
            self._is_open, self._unfit, self._streamed = False, None, None
            self.has_effects |= self.ledger.meter.has_seen_collectives
            self.ledger.close()
        return result

    def resolve(self, values: Sequence[Value]) -> None:
        waiting = self.recorder.waiting
        with self.recorder.paused() if self._is_open else nullcontext():
            for group in stages(values, waiting):
                made = list(ancestors(group, is_real))
                self.fetch(each.real for each in made)
                program = program_for(group)
                unmade = [{x for x in ancestors([y], is_real) if not is_real(x)} for y in group]
                has_grad = any(x.op and x.op.context.has_grad for x in made if not is_real(x))
                with (
                    _torch.inference_mode(self._is_inference),
                    _torch.without_saved_tensor_hooks(),
                    _torch.without_autocast(),
                    torch.set_grad_enabled(has_grad),
                ):
                    results = self._run(program, made)
                    for value, real, through in zip(group, results, unmade, strict=True):
                        self._settle(value, real, through)
                trained = [x.real for x in group if isinstance(x.real, torch.Tensor)]
                for value in (x for x in made if x.is_wide and x in waiting):
                    self._fed[value] += map(weakref.ref, trained)
        if self._is_open:
            self.sharded.release()

    def fetch(self, values: Iterable[Any]) -> None:
        """Brings the offloaded weights among these to the device, for the rest of the step."""
        if self._streamed and (wanted := self._streamed.wants("", values)):
            with self._link(self.name), self.ledger.unmetered():
                self._streamed.hold(wanted, self.ledger)

    @contextmanager
    def reading(self, name: str, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        wanted = self._streamed.wants(name, tensors) if self._streamed else []
        if self._streamed and wanted and name == "embedding":
            with self._link(self.name), self._streamed.looking_up(wanted, self.ledger):
                yield
        else:
            self.fetch(tensors if wanted else ())
            yield

    def before_write(self, tensor: torch.Tensor) -> None:
        if stand_in := stand_in_of(tensor):
            stand_in.is_written = True
        self._masks.clear()
        if not self.ledger.is_fresh(tensor):
            self.written.add(_torch.storage_id(tensor))
        self.ledger.before_write(tensor)

    def before_unknown(self) -> None:
        with self.recorder.paused():
            self.ledger.make_room()

    def note_effect(self) -> None:
        self.has_effects = True

    def before_backward(self, roots: object) -> None:
        """The step calls backward itself. What it runs afterwards is a new forward."""
        if self._streamed:
            raise RuntimeError(
                "This step calls backward itself, which it cannot while weights are offloaded. "
                "Have it return the loss, and call backward outside it."
            )
        self.has_effects = True
        if self.sharded:  # Backward empties the weights that they are made from.
            self.resolve(list(self.recorder.waiting))
        given = (x.real for x in ancestors(list(self.recorder.waiting), is_real))
        hooked = [x for x in given if _torch.is_dense(x) and _torch.has_gradient_hooks(x)]
        self.resolve(self.recorder.readers(hooked))  # A hook may update its weight.
        if self.ledger.links and self.ledger.meter.stop():
            self._end(roots, None)
            self.ledger.close()
            self.ledger = self._new_ledger()
            self.ledger.meter.start()

    def _drop_garbage(self) -> None:
        """Makes sure that the script itself holds a wide value, before that is made whole."""
        wide = [
            x for x in self.recorder.waiting if x.is_wide and x.op and x.op.target is not unread
        ]
        if wide and self._job.has_garbage:
            gc.collect()
        self._job.has_garbage = False

    def _settle(self, value: Value, real: Any, through: Collection[Value]) -> None:
        """Takes in a value that has been made, `through` some that were deferred too."""
        held = self.recorder.waiting.pop(value, None)
        if held is not None and isinstance(real, torch.Tensor):
            is_real_now = become(held, real) or become(held, real.view_as(real))
            real = held if is_real_now else real
        value.settle(real)
        self.sharded.note_made(through, real)
        if value.is_mask:
            return
        self.recorder.follow(real)
        is_late = value.op is not None and value.op.target is unread
        fed = (each() for x in (through if is_late else [value]) for each in self._fed.get(x, ()))
        self._job.tools.guard(real, [each for each in fed if each is not None])

    def _run(self, program: Program, made: list[Value]) -> Sequence[Any]:
        programs = self._job.programs
        if not self._is_open or self.name or all(x.is_mask or is_real(x) for x in made):
            return _as_new_tensors(program)
        if program.function not in programs:
            if len(programs) >= _PROGRAMS or not self._is_worth_compiling(made):
                return _as_new_tensors(program)
            compiled = self._job.tools.compiled(
                program.function, ["rows"], is_whole=False, most=_PROGRAMS
            )
            programs[program.function] = compiled
        with self._link("head" if any(x.is_wide for x in made) else f"after {self._latest}"):
            results: Sequence[Any] = programs[program.function](
                program.rows, program.weights, program.numbers
            )
        # The backend holds its results, and they must not turn into something else.
        return [_torch.Alias.apply(x) if isinstance(x, torch.Tensor) else x for x in results]

    def _is_worth_compiling(self, made: list[Value]) -> bool:
        sizes = {_torch.storage_id(x.form): x.form.nbytes for x in made if not is_real(x)}
        for value in filter(is_real, made):
            sizes.pop(_torch.storage_id(value.form), None)
        wide = sum(x.form.nbytes for x in made if x.is_wide and is_real(x))
        size, aim = sum(sizes.values()) + wide, self._job.target.aim
        is_large = size >= _WORTH_COMPILING * (aim or self.ledger.held)
        is_tight = aim > 0 and _UNCOMPILED * size > self.ledger.free
        has_late = any(x.op and x.op.target is unread for x in made)
        return has_late or (bool(sizes) and (is_large or is_tight) and size > _TINY)

    @contextmanager
    def _link(self, name: str) -> Iterator[None]:
        earlier, self.name = self.name, name
        try:
            yield
        except Unfit as unfit:
            self._unfit = unfit
            raise
        finally:
            self.name = earlier

    @contextmanager
    def _catching(self) -> Iterator[None]:
        """Has each block's `forward` come here. Its hooks stay outside, and run as written."""
        earlier = {block: vars(block.module).get("forward") for block in self._stacks.blocks}
        last = {blocks[-1] for blocks in self._stacks.lists}
        for block in earlier:
            forward = block.module.forward
            caught = partial(self._caught, block, forward, block in last)
            vars(block.module)["forward"] = update_wrapper(caught, forward, (), ())
        try:
            yield
        finally:
            for block, own in earlier.items():
                del vars(block.module)["forward"]
                if own is not None:
                    vars(block.module)["forward"] = own

    def _caught(
        self, block: Block, forward: _Call, is_last: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        return self._block(block, forward, is_last, args, kwargs)

    @_torch.untraced
    def _block(
        self,
        block: Block,
        forward: _Call,
        is_last: bool,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if self.name or not self._is_open or threading.get_ident() != self._thread or in_backward():
            return forward(*args, **kwargs)
        if packs_saved_tensors() or _torch.is_nested_in(self.recorder.state):
            if self._streamed:
                raise RuntimeError(
                    f"{block.name} is called inside a checkpoint, saved-tensor hooks, an autograd "
                    "function or a transform, where its offloaded weights cannot be fetched. Call "
                    "it directly: the plan recomputes and offloads as much as it must."
                )
            self._has_met_checkpoint = True  # It will run again, and must then save the same.
            return forward(*args, **kwargs)
        recorder = self.recorder
        with recorder.paused():
            given = (x for x in _torch.tree_leaves((args, kwargs)) if isinstance(x, Deferred))
            self.resolve([each.value for each in given if not each.value.is_mask])
            with self._link(block.name):
                stay = self._enter(block, args, kwargs)
                result = self._blocks.call(self.ledger, block, forward, args, kwargs)
                if self._streamed and stay:
                    with self.ledger.unmetered():
                        self._streamed.leave(stay, result)
        self.has_effects |= self._blocks.has_run_uncompiled
        self._latest, self.has_called_blocks, recorder.expects_head = block.name, True, True
        if is_last:
            recorder.follow(result)
        return result

    def _enter(self, block: Block, args: Sequence[Any], kwargs: dict[str, Any]) -> Stay | None:
        if not self._streamed:
            return None
        with self.ledger.unmetered():
            stay = self._streamed.enter(block.name, self.ledger)
        self.fetch(_torch.tree_leaves((args, kwargs)))
        return stay

    def _end(self, results: object, largest: Mapping[int, int] | None) -> None:
        with torch.set_grad_enabled(self._is_training):
            finished, node = self.ledger.end(results, largest)
        self.peak, self.has_recomputed = finished.peak, finished.decision.plan.recomputed > 0
        if self._is_training:
            self._job.latest = finished
        step, waiting = finished.as_one_graph(self._job, self.ledger.held), self.ledger.waiting()
        let_go = weakref.WeakMethod(waiting.let_go) if waiting else None
        self._job.tracker.count_chain(step, node, let_go)


def _as_new_tensors(program: Program) -> list[torch.Tensor]:
    """Runs a program uncompiled. No result is the same object as an input or another result."""
    taken, results = [*program.rows, *program.weights], list[torch.Tensor]()
    for each in program():
        results.append(each.view_as(each) if any(each is x for x in (*taken, *results)) else each)
    return results


def _with_late_fields(result: Any) -> Any:
    """Returns the result with what the backend has left in the place of each unread field."""
    if isinstance(result, Deferred):
        return result.value.real
    if type(result) is tuple:
        return tuple(map(_with_late_fields, result))
    if type(result) is dict and any(isinstance(each, Deferred) for each in result.values()):
        return {key: _with_late_fields(each) for key, each in result.items()}
    return result
