"""Measures a training step from outside, whatever compiled it."""

import gc
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from tightfit_measure._flops import executed_flops
from tightfit_measure._torch import raw_events

Step = Callable[[], object]
Device = torch.device | str


@dataclass(frozen=True)
class Reading:
    """What one step held and did."""

    peak: int  # most bytes held at once, above what was held before the step
    flops: int  # of matrix products, convolutions and fused attention
    reserved: int | None = None  # on CUDA, the same as `peak` for what torch takes from the card

    def __str__(self) -> str:
        return f"{self.peak / 2**20:.0f} MiB, {self.flops / 1e9:.1f} GFLOP"


@dataclass(frozen=True)
class Timing:
    """Medians over alternating runs of two steps."""

    ratio: float  # of ours to theirs within a pair, which cancels the machine's drift
    ours: float  # seconds
    theirs: float


def read(step: Step, device: Device = "cpu") -> Reading:
    """Runs a warmed ``step`` once. Drop the previous gradients first, so that new ones count."""
    device = _supported(device)
    if device.type == "cpu":
        events = _profile(step, shapes=True)
        return Reading(_cpu_peak(events), executed_flops(events))
    events = []
    gc.collect()
    torch.cuda.empty_cache()  # or the step would seem to reserve nothing
    before = torch.cuda.memory_reserved(device)
    held = _cuda_peak(lambda: events.extend(_profile(step, shapes=True)), device)
    return Reading(held, executed_flops(events), torch.cuda.max_memory_reserved(device) - before)


def peak(steps: Step, device: Device = "cpu") -> int:
    """Returns the peak of `steps`. Pass the first steps to count warm-up and cached memory too."""
    device = _supported(device)
    if device.type == "cpu":
        return _cpu_peak(_profile(steps, shapes=False))
    return _cuda_peak(steps, device)


def time_pairs(ours: Step, theirs: Step, device: Device = "cpu", *, pairs: int = 7) -> Timing:
    """Times two warmed steps in turn, ``pairs`` times each."""
    device = _supported(device)
    if pairs < 1:
        raise ValueError(f"pairs={pairs} times nothing. Pass at least 1.")
    runs = [(_seconds(ours, device), _seconds(theirs, device)) for _ in range(pairs)]
    return Timing(
        ratio=statistics.median(first / second for first, second in runs),
        ours=statistics.median(first for first, _ in runs),
        theirs=statistics.median(second for _, second in runs),
    )


def _supported(device: Device) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"There is no meter for the device {str(device)!r}. Use cpu or cuda.")
    return device


def _profile(step: Step, shapes: bool) -> list[Any]:
    gc.collect()
    activities = [ProfilerActivity.CPU]  # ATen ops are host events on every device
    run = profile(activities=activities, profile_memory=True, record_shapes=shapes)
    with warnings.catch_warnings():  # torch 2.11 warns about cycles even when there is only one
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        run.start()
    try:
        step()
    finally:
        run.stop()
    return raw_events(run)


def _cpu_peak(events: list[Any]) -> int:
    changes = [
        event
        for event in events
        if event.name() == "[memory]" and event.device_type().name == "CPU"
    ]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((int(event.nbytes()) for event in changes), initial=0))


def _cuda_peak(steps: Step, device: torch.device) -> int:
    gc.collect()
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    steps()
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_allocated(device) - before


def _seconds(step: Step, device: torch.device) -> float:
    _finish(device)
    start = time.perf_counter()
    step()
    _finish(device)
    return time.perf_counter() - start


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
