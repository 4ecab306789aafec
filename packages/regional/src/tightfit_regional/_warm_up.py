"""Gets Inductor's C++ toolchain ready while the graph is still being traced and planned.

On a cold cache the first CPU kernel waits for probes of the processor and a precompiled header,
which take as long as all of a layer's kernels. They run in other processes, so they can overlap.
"""

import logging
from collections.abc import Callable
from threading import Thread

import torch

from tightfit_regional import _torch

log = logging.getLogger("tightfit.regional")


class WarmUp:
    def __init__(self) -> None:
        self._thread: Thread | None = None

    def start(self) -> None:
        if not (self._thread or torch.accelerator.is_available() or _torch.has_built_cpp()):
            self._thread = Thread(target=_attempt, args=(_torch.empty_kernel_builder(),))
            self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()


def _attempt(build: Callable[[], object]) -> None:
    try:
        build()
    except Exception:  # The first real kernel will fail in the same way, and report the error.
        log.debug("The C++ toolchain could not be warmed up.", exc_info=True)
