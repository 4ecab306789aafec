"""What torch's CUDA allocator adds to a plan, and the setting that makes that little.

By default it hands out a whole block where under 1 MiB would be left over, and cannot join free
blocks of different segments. With expandable segments it does neither.
"""

import ctypes
import logging
import platform
from dataclasses import dataclass
from typing import Any

import torch

from tightfit_step import _torch
from tightfit_step._device.sharing import keep_tensors_shareable, stop_if_all_are_shareable
from tightfit_step._divide.limit import Margin
from tightfit_step._patches import install_patch

_log = logging.getLogger("tightfit")
_ON, _OFF = "expandable_segments:True", "expandable_segments:False"
_has_expanded = False
_CAPPED: dict[torch.device, tuple[float, set["Cap"]]] = {}
"""For each capped card: the memory fraction that it had before, and the caps that are held."""
_DEVICE_POINTER = 3  # CU_POINTER_ATTRIBUTE_DEVICE_POINTER
_MIB = 2**20
_UNSPLIT = _MIB
"""A request above this size may get a block that is larger by up to this much."""
_UNSPLIT_OVERSIZE = 20 * _MIB
"""The same for a request above the user's `max_split_size_mb`."""
_FRAGMENTATION = 1.6
"""Reserved over allocated bytes with fixed segments: the most seen on the null GPU."""
_UNCHECKED = (20 - 2) * _MIB
"""The allocator checks a large request against its cap in steps of 2 MiB, then maps whole pages."""
_PART_USED = 0.02
"""The share of a total that is left for pages which live blocks fill only in part."""
_PAGES = 2 * (20 + 2) * _MIB + _UNCHECKED
"""And two pages of each of the allocator's pools below the cap, whatever the total."""
LEAST_MARGIN = Margin(_PART_USED, _PAGES)
"""The margin with expandable segments, with no CUDA graph."""


@dataclass(frozen=True)
class Allocator:
    expands: bool = False
    max_split: int | None = None
    divisions: int = 0
    """The fewest steps between two powers of two that the user has sizes rounded up to."""

    @staticmethod
    def current() -> "Allocator":
        settings = _torch.allocator_settings()
        steps = filter(None, settings.get("roundup_power2_divisions", {}).values())
        max_split = settings.get("max_split_size", -1)
        return Allocator(
            settings.get("expandable_segments", False),
            max_split if max_split > 0 else None,
            min(steps, default=0),
        )

    @property
    def is_exact(self) -> bool:
        """True if a block is its request, rounded up to 512 bytes as every plan does."""
        return self.expands and not self.max_split and not self.divisions

    @property
    def fragmentation(self) -> float:
        return 1.0 if self.expands else _FRAGMENTATION

    def block(self, size: int) -> int:
        """Returns the most that a request of `size` may take."""
        size += size // self.divisions if self.divisions else 0
        if self.max_split and size >= self.max_split:
            return size + _UNSPLIT_OVERSIZE
        return size + _UNSPLIT * (size > _UNSPLIT and not self.expands)

    def __str__(self) -> str:
        return "expandable segments" if self.expands else "fixed segments"


def expand_segments(card: torch.device) -> Allocator:
    """Turns on expandable segments, unless the user has any allocator setting of their own."""
    global _has_expanded
    if _torch.allocator_settings().get("PYTORCH_CUDA_ALLOC_CONF") == "":
        _torch.set_allocator_settings(_ON)
        if _driver_takes_them(card):
            _has_expanded = True
            keep_tensors_shareable()
            _log.warning(
                "tightfit turned on the CUDA allocator's expandable segments, against "
                "fragmentation. To keep them off, set PYTORCH_CUDA_ALLOC_CONF=%s.",
                _OFF,
            )
        else:
            _torch.set_allocator_settings(_OFF)
            _log.warning("This CUDA driver lacks expandable segments, so plans leave more room.")
        torch.cuda.empty_cache()  # Or the cached segments of the other kind would be used first.
    return Allocator.current()


def keep_allocator(user: object) -> None:
    """Has what `expand_segments` sets stay until this user, and every other, is released."""
    install_patch(expand_segments, user, lambda: _stop_expanding)


def _stop_expanding() -> None:
    global _has_expanded
    if _has_expanded and _torch.allocator_settings()["PYTORCH_CUDA_ALLOC_CONF"] == _ON:
        _torch.set_allocator_settings(_OFF)
        _torch.set_allocator_settings("")  # This alone would leave them on.
        torch.cuda.empty_cache()
        stop_if_all_are_shareable()
    _has_expanded = False


def allocator_figures(card: torch.device) -> dict[str, Any]:
    """Returns the fields of `Figures` that the allocator tells."""
    return {
        "allocator": str(Allocator.current()),
        "allocated": torch.cuda.max_memory_allocated(card),
        "reserved": torch.cuda.max_memory_reserved(card),
    }


def card_margin(allocator: Allocator, card: torch.device) -> Margin:
    """Returns the margin, with the idle memory that only CUDA graphs' pools can use."""
    segments = (
        torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else []
    )
    pooled = (s for s in segments if s["device"] == card.index and any(s["segment_pool_id"]))
    idle = sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)
    return Margin(_PART_USED, _PAGES + idle, allocator.fragmentation)


def held_bytes(card: torch.device) -> int:
    """Returns the allocated bytes, with the free parts of fixed segments that are in use."""
    stats = torch.cuda.memory_stats_as_nested_dict(card)
    return sum(stats[key]["all"]["current"] for key in ("allocated_bytes", "inactive_split_bytes"))


class Cap:
    """Has the allocator give back its cached blocks before it would reserve over `size` bytes.

    That is a setting of the process, so it is in force only while there is a reason for it.
    """

    def __init__(self, card: torch.device | None = None, size: int = 0) -> None:
        is_native = card is not None and torch.cuda.get_allocator_backend() == "native"
        self.card = card if is_native else None
        """None if there is nothing to cap."""
        self._size = size - _UNCHECKED if is_native and size > _PAGES else size
        self._reasons: set[str] = set()

    def hold(self, reason: str) -> None:
        if self.card is not None:
            self._reasons.add(reason)
            self._apply(self.card)

    def release(self, reason: str) -> None:
        if self.card is not None and reason in self._reasons:
            self._reasons.discard(reason)
            self._apply(self.card)

    def lift(self) -> None:
        """Releases every reason."""
        for reason in list(self._reasons):
            self.release(reason)

    def _apply(self, card: torch.device) -> None:
        """Sets the largest of the caps that are held on the card, or else the script's own."""
        if card not in _CAPPED:
            _CAPPED[card] = torch.cuda.get_per_process_memory_fraction(card), set()
        share, held = _CAPPED[card]
        held.add(self) if self._reasons else held.discard(self)
        if held:
            size = max(each._size for each in held)
            share = min(share, size / torch.cuda.get_device_properties(card).total_memory)
            if torch.cuda.memory_reserved(card) > size:
                torch.cuda.empty_cache()
        else:
            del _CAPPED[card]
        torch.cuda.set_per_process_memory_fraction(share, card)

    def end_forward(self, results: object) -> None:
        """Lifts the cap until the backward of these results, which may begin in uncompiled code."""
        self.release("forward")
        for each in _torch.plain_tensors(results):
            if each.grad_fn:
                each.grad_fn.register_prehook(self.hold_in_backward)

    def hold_in_backward(self, *_: object) -> None:
        if "backward" not in self._reasons:
            self.hold("backward")
            _torch.after_backward(lambda: self.release("backward"))


def _driver_takes_them(card: torch.device) -> bool:
    """True if expandable segments work. A virtual GPU may refuse them, or Triton's queries."""
    if "microsoft" in platform.release().lower():
        return False  # WSL2 maps a first page, and fails on later ones.
    try:
        with _torch.outside_tracing(), torch.cuda.stream(torch.cuda.Stream(card)):
            fresh = torch.empty(1, device=card)  # A new stream has no segment yet.
        ask = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    except (RuntimeError, OSError):
        return False
    found = ctypes.byref(ctypes.c_uint64())
    return not ask(found, _DEVICE_POINTER, ctypes.c_uint64(fresh.data_ptr()))
