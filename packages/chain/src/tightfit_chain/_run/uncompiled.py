"""A block that Dynamo cannot take whole. It runs as it is, or under a plain checkpoint."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from tightfit_chain import _torch
from tightfit_chain._plan.anchors import Anchors
from tightfit_chain._plan.visits import Offer, Sizes
from tightfit_chain._run.attributes import Attributes
from tightfit_chain._run.ledger import Call, Ledger
from tightfit_chain._saved.boxes import Box, View, check_version
from tightfit_remat import Needs
from tightfit_step import Meter, plain_tensors

AS_IT_IS, CHECKPOINT = "as it is", "checkpoint"
_RATES = {"cpu": 1.5e11, "cuda": 2e14}
"""FLOPs a second. They only rank a checkpoint's cost beside the compiled links' options."""
_UNSEEN = 1.08
"""A factor for the workspace inside kernels, which no meter sees."""
_GENERATOR_STATES = 2 * 5056
_SMALL_BUFFER = 2**16
_Call = Callable[..., Any]


class Uncompiled:
    """One kind of block in one mode, with its memory as measured at some sizes."""

    can_rerun = is_compiled = False

    def __init__(
        self,
        why: str,
        may_checkpoint: bool,
        module: torch.nn.Module,
        example: torch.Tensor,
        has_backward: bool,
        counts_flops: bool,
    ) -> None:
        self.why, self._has_backward = why, has_backward
        self._lean = CHECKPOINT if may_checkpoint and has_backward else AS_IT_IS
        self._weights = sum(each.numel() for each in module.parameters())
        self._trained = sum(each.numel() for each in module.parameters() if each.requires_grad)
        self._gradients = sum(each.nbytes for each in module.parameters() if each.requires_grad)
        rate = _RATES.get(example.device.type, _RATES["cuda"])
        self._of_a_flop, self._of_a_second = (1.0, rate) if counts_flops else (1 / rate, 1.0)
        self._states = _GENERATOR_STATES if example.is_cpu else 0
        self._communicates = False
        """True if it runs collectives. Every rank must then repeat them, or none."""
        self._bytes = defaultdict[Hashable, Anchors](partial(Anchors, 2))

    def ready(self, sizes: Sizes, is_sure: bool) -> list[Offer]:
        size = math.prod(n for _, n in sizes)

        def read(key: Hashable) -> int:
            anchors = self._bytes[key]
            return anchors.least(size) if is_sure else anchors.most(size)

        factor = 1.0 if is_sure else _UNSEEN
        outputs, forward, backward = (
            read("outputs"),
            read((self._lean, "forward")),
            read("backward"),
        )
        if not (self._bytes["backward"] or is_sure):  # It can save no more than it has made.
            backward = read("made") + forward + self._gradients
        backward = int(factor * backward) + outputs if self._has_backward else 0
        rows = size // max(sizes[-1][1], 1) if sizes else 0
        once = 2 * rows * self._weights
        flops = once + (once + 2 * rows * self._trained) * self._has_backward

        def offer(plan: str, forward: int, again: int) -> Offer:
            saved = read((plan, "saved")) + self._states * bool(again)
            cost, share = (flops + again) * self._of_a_flop, once * self._of_a_flop
            peaks = max(forward, saved), saved, max(backward + saved * bool(again), saved)
            return Offer(
                plan,
                Needs(*peaks, outputs, 0, cost, share, flops + again, once, self._of_a_second),
                again,
            )

        offers = [offer(self._lean, int(factor * forward), once * (self._lean == CHECKPOINT))]
        is_known = self._bytes[AS_IT_IS, "saved"] and self._bytes["backward"]
        if self._lean == CHECKPOINT and is_known and not self._communicates:
            offers.append(offer(AS_IT_IS, max(backward, forward), 0))
        return offers

    def others(self, sizes: Sizes, room: int) -> list[Offer]:
        return []

    def widen(self, sizes: Sizes, room: int, with_tiles: bool) -> bool:
        return False

    def is_ready(self, plan: Hashable) -> bool:
        return True

    def lower(self, plan: Hashable, sizes: Sizes, room: int) -> None:
        raise AssertionError("Every plan of an uncompiled block is ready.")

    def rounded(self, sizes: Sizes) -> Sizes:
        return sizes

    def run(
        self,
        ledger: Ledger,
        call: Call,
        module: torch.nn.Module,
        forward: _Call,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        again: Callable[[], AbstractContextManager[object]],
    ) -> Any:
        """Runs one call as a link. `again` gives the context for a checkpoint's second run."""
        choice = ledger.choose(call)
        option, boxes = choice.option, ledger.enter(call, choice)
        size, plan = math.prod(n for _, n in call.sizes), str(option.plan)
        is_measured = not self._bytes[plan, "forward"].covers(size)
        meter, later = _Counting(), Meter()
        with meter.reading() if is_measured else nullcontext():
            if plan == AS_IT_IS:
                result = forward(*args, **kwargs)
                ledger.hold.needed |= ledger.hold.given
            else:
                note = partial(self._bytes[AS_IT_IS, "saved"].add, size) if is_measured else None
                twice = _Twice(module, partial(forward, **kwargs), again, later, note)
                held = {_torch.storage_id(call.inputs[i]): x for i, x in boxes.items()}
                # Another rank may be measuring, and so repeat the block's last collective too.
                result = twice.run(args, held, stops_early=not (note or self._communicates))
        if is_measured:
            self._communicates |= meter.has_seen_collectives
            made = {_torch.storage_id(x): x.untyped_storage() for x in plain_tensors(result)}
            outputs = sum(each.nbytes() for each in made.values() if each in meter.storages)
            saved = meter.live - outputs
            figures: dict[Hashable, int] = {(plan, "forward"): meter.peak, (plan, "saved"): saved}
            for key, value in {**figures, "outputs": outputs, "made": meter.made}.items():
                self._bytes[key].add(size, value)
            kept = saved * (plan == AS_IT_IS)
            is_known = kept and self._bytes["backward"].covers(size)
            note_backward = partial(self._note_backward, size, later, kept, bool(is_known))
            ledger.measure_backward(later, note_backward)
            option = option._replace(held=saved)
        ledger.leave(option, result)
        return result

    def _note_backward(self, size: int, meter: Meter, saved: int, is_known: bool) -> None:
        if meter.peak and not is_known:
            self._bytes["backward"].add(size, meter.peak + saved)


class _Counting(Meter):
    """A meter that also adds up all that was made, whether or not it has been freed."""

    made = 0

    def saw(self, op: Any, given: Any, result: Any) -> None:
        before = self.live
        super().saw(op, given, result)
        self.made += max(self.live - before, 0)


class _Twice:
    """One call under a plain checkpoint. Its second run sees the state that the first did.

    With `note_saved` it must not stop early. Its result is then compared with the first, and
    what it saves is read off the `meter`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        forward: _Call,
        again: Callable[[], AbstractContextManager[object]],
        meter: Meter,
        note_saved: Callable[[int], None] | None,
    ) -> None:
        self._name, self._forward, self._again = type(module).__name__, forward, again
        self._meter, self._note_saved = meter, note_saved
        held = [
            (each, *pair) for each in module.modules() for pair in each.named_buffers(recurse=False)
        ]
        self._buffers = [
            (x, name, old.clone()) for x, name, old in held if old.nbytes <= _SMALL_BUFFER
        ]
        self._large = [
            (old, _torch.version(old)) for _, _, old in held if old.nbytes > _SMALL_BUFFER
        ]
        self._attributes = Attributes(module)
        self._has_run, self._first = False, list[torch.Tensor]()

    def run(self, args: Sequence[Any], boxes: dict[int, Box], stops_early: bool) -> Any:
        def pack(tensor: torch.Tensor) -> Any:
            box = boxes.get(_torch.storage_id(tensor)) if _torch.is_dense(tensor) else None
            return View.of(box, tensor) if box else (tensor.detach(), _torch.version(tensor))

        saving = torch.autograd.graph.saved_tensors_hooks(pack, _unpacked)
        try:
            with saving, set_checkpoint_early_stop(stops_early):
                return checkpoint(self._call, *args, use_reentrant=False)
        finally:
            boxes.clear()  # The hooks outlive the call.

    def _call(self, *args: Any) -> Any:
        if not self._has_run:
            self._has_run, result = True, self._forward(*args)
            self._first = _summary(result) if self._note_saved else []
            return result
        before = self._meter.live
        with self._earlier_buffers(), self._attributes.restored(), self._again():
            result = self._forward(*args)
        if self._note_saved:
            outputs = {x.untyped_storage() for x in plain_tensors(result)}
            made = sum(each.nbytes() for each in outputs if each in self._meter.storages)
            if self._meter.live:
                self._note_saved(max(self._meter.live - before - made, 0))
            self._compare(_summary(result))
        return result

    @contextmanager
    def _earlier_buffers(self) -> Iterator[None]:
        for buffer, version in self._large:
            check_version(buffer, version)
        now = [getattr(module, name) for module, name, _ in self._buffers]
        for module, name, earlier in self._buffers:
            setattr(module, name, earlier.clone())
        try:
            yield
        finally:
            for (module, name, _), own in zip(self._buffers, now, strict=True):
                setattr(module, name, own)

    def _compare(self, second: list[torch.Tensor]) -> None:
        for one, other in zip(self._first, second, strict=True):
            *_, allowed = one
            if bool(((one - other).abs() > allowed).any()):
                raise RuntimeError(
                    f"{self._name} gave another result when its checkpoint ran it again, so the "
                    "gradients would be wrong. It may have state, or random numbers that are not "
                    "torch's. Remove those, or set remat.blocks to never."
                )


def _unpacked(kept: Any) -> torch.Tensor:
    if isinstance(kept, View):
        return kept.tensor()
    check_version(*kept)
    tensor: torch.Tensor = kept[0]
    return tensor


@torch.no_grad()
def _summary(result: Any) -> list[torch.Tensor]:
    """Returns each output's sum and norm, and how far rounding may move them."""
    found = []
    for each in (x for x in plain_tensors(result) if x.is_floating_point()):
        rows = each.sum(-1).float() if each.dim() else each.float()
        norm = torch.linalg.vector_norm(rows)
        found.append(
            torch.stack([rows.sum(), norm, norm * max(8 * torch.finfo(each.dtype).eps, 1e-4)])
        )
    return found
