"""Offload space for a CPU device: a temporary file, written and read by a worker thread.

The file has no name and only its owner may read it. It disappears however the process ends.
"""

import ctypes
import tempfile
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from tightfit_graph._offload.space import Space, Wait

_SAMPLE = 2**23
"""Bytes of the copy that measures the speed: a few milliseconds' worth."""


class File:
    def __init__(self) -> None:
        self.space = Space()
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise failure(error) from error
        self._worker = ThreadPoolExecutor(1, "tightfit-offload")
        weakref.finalize(self, self._file.close)

    def copy(self, tensor: torch.Tensor, parts: list[range], *, out: bool, limit: int) -> Wait:
        """Starts copying a dense tensor's bytes to `parts` if `out`, or else from them."""
        done = self._worker.submit(self._move, [tensor], parts, out)
        return lambda: (done.result(), tensor)

    @staticmethod
    def speed(device: torch.device) -> float:
        """Times a copy, and returns its bytes per second."""
        file, sample = File(), torch.frombuffer(bytearray(b"?" * _SAMPLE), dtype=torch.uint8)
        start = time.perf_counter()
        for out in (True, False):
            file._move([sample], [range(_SAMPLE)], out)
        return 2 * _SAMPLE / (time.perf_counter() - start)

    def _move(self, held: list[torch.Tensor], parts: list[range], out: bool) -> None:
        """Copies `held[0]`, and drops it before finishing, so that the caller's thread frees it."""
        address, move = held[0].data_ptr(), self._file.write if out else self._file.readinto
        try:
            for part in parts:
                rest = memoryview((ctypes.c_char * len(part)).from_address(address))
                self._file.seek(part.start)
                while rest:
                    rest = rest[move(rest) :]
                address += len(part)
        except OSError as error:
            raise failure(error) from error
        finally:
            held.clear()


def failure(error: OSError) -> RuntimeError:
    return RuntimeError(
        f"Offload cannot use a temporary file in {tempfile.gettempdir()}: {error.strerror}. Make "
        "room there, point TMPDIR at another disk, or lower remat.host_budget."
    )
