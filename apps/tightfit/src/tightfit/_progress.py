"""Tells standard error what a wait is for, once that has lasted two seconds.

Only the first rank speaks. On a terminal one line is rewritten; elsewhere each stage gets its own.
"""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch

Style = Literal["any", "plain", "none"]
"""`plain` never rewrites a line, as when something else owns the terminal's last line."""

_PATIENCE = 2.0
_BETWEEN_PLAIN_LINES = 30.0
"""Seconds after which a log gets the same stage again."""
_TICK = 0.25
TRACING, DIFFERENTIATING = "[1/4] tracing the forward", "[2/4] tracing the backward"
PLANNING, COMPILING = "[3/4] planning", "[4/4] compiling"
_ERASE = "\r\x1b[K"


class Progress:
    """One backend's messages. `detail` returns how far the running stage is."""

    def __init__(self, detail: Callable[[], str], style: Style = "any") -> None:
        self._detail, self._style, self._has_spoken = detail, style, False
        self._stage, self._depth, self._conclusion = "", 0, ""
        self._cause: Callable[[], str] = str

    @contextmanager
    def waiting(self, stage: str, cause: Callable[[], str] = str) -> Iterator[None]:
        """Marks one wait, or a stage of the running one. `cause` says why it is compiling again."""
        ended = threading.Event()
        teller = threading.Thread(target=self._tell, args=(ended,), daemon=True)
        self._stage, self._depth = stage, self._depth + 1
        try:
            if self._depth == 1 and self._style != "none" and _is_wanted():
                self._cause = cause
                teller.start()
            yield
        finally:
            self._depth -= 1
            ended.set()
            if teller.is_alive():
                teller.join()

    def conclude(self, summary: Callable[[], str]) -> None:
        """Prints the plan's summary after a forward, if a wait was shown and the summary is new."""
        if self._has_spoken and (line := summary()) != self._conclusion:
            self._conclusion = line
            print(f"tightfit: {line}", file=sys.stderr, flush=True)
        self._has_spoken = False

    def _tell(self, ended: threading.Event) -> None:
        start = time.monotonic()
        is_plain = "plain" in (self._style, os.environ.get("TIGHTFIT_PROGRESS"))
        is_terminal = sys.stderr.isatty() and not is_plain
        told, told_at = set[str](), 0.0
        ended.wait(_PATIENCE)
        while not ended.is_set():
            stage, seconds = self._stage, time.monotonic() - start
            if not told and (cause := self._cause()):
                self._conclusion = ""
                print(f"tightfit: compiling again: {cause}", file=sys.stderr)
            line = f"tightfit: {', '.join(filter(None, [stage, self._detail()]))} ({seconds:.0f} s)"
            if is_terminal:
                width = shutil.get_terminal_size().columns
                print(_ERASE + line[: width - 1], end="", file=sys.stderr, flush=True)
            elif stage not in told or seconds > told_at + _BETWEEN_PLAIN_LINES:
                told_at = seconds
                print(line, file=sys.stderr, flush=True)
            told.add(stage)
            self._has_spoken = True
            ended.wait(_TICK)
        if told and is_terminal:
            print(_ERASE, end="", file=sys.stderr, flush=True)


def _is_wanted() -> bool:
    is_grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_grouped else 0
    return not rank and os.environ.get("TIGHTFIT_PROGRESS") != "0"
