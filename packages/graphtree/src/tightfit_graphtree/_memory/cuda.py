"""The CUDA device: a thin layer over `torch.cuda.CUDAGraph`.

Buffers live in the arena. The graph pool holds only what an operator allocates for itself, which
is dead when a replay ends; so all recordings share one pool and may replay in any order.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from tightfit_graphtree import _torch
from tightfit_graphtree._memory.device import Replay, Submit


class Cuda:
    alignment = 512  # that of torch's allocator, so that libraries choose the same kernels

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self._capture_stream = torch.cuda.Stream(where)
        self._last_stream = torch.cuda.current_stream(where)
        self._pool: Any = None
        self._pool_keeper: torch.cuda.CUDAGraph | None = None

    def allocate(self, nbytes: int) -> torch.Tensor:
        with torch.cuda.device(self.where):
            torch.cuda.empty_cache()  # Frees the warm-up's blocks, which the arena replaces.
        return torch.empty(nbytes, dtype=torch.uint8, device=self.where)

    def capture(
        self, body: Callable[[Submit], None], generators: Sequence[torch.Generator]
    ) -> Replay:
        generators = [each for each in generators if each.device.type == "cuda"]
        torch.cuda.synchronize(self.where)
        with torch.cuda.device(self.where):
            # Each thread has its own handle, and a capture can make none. Asked for on the capture
            # stream, it would come with a second workspace.
            torch.cuda.current_blas_handle()
        with torch.cuda.device(self.where), torch.cuda.stream(self._capture_stream):
            if self._pool_keeper is None:
                # A pool cannot be used again once its last graph is gone.
                self._pool = torch.cuda.graph_pool_handle()
                self._pool_keeper = self._record(lambda _: None, (), self._pool)
            # A workspace cached earlier may be freed under the graph, and one cached during the
            # capture would be used by eager code while the pool lends it to another graph.
            _torch.clear_cublas_workspaces()
            try:
                return self._record(body, generators, self._pool).replay
            except BaseException:
                self._recover(generators)
                raise
            finally:
                _torch.clear_cublas_workspaces()

    def order(self, segments: Sequence[torch.Tensor]) -> None:
        current = torch.cuda.current_stream(self.where)
        if current != self._last_stream:
            current.wait_stream(self._last_stream)
            for segment in segments:
                segment.record_stream(current)
            self._last_stream = current

    def release(self) -> None:
        torch.cuda.synchronize(self.where)
        self._pool = self._pool_keeper = None

    def _record(
        self, body: Callable[[Submit], None], generators: Sequence[torch.Generator], pool: Any
    ) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with warnings.catch_warnings(), _collector_paused():
            # Torch 2.11 and 2.13 need the registration. In 2.16 it does nothing but warn.
            warnings.filterwarnings("ignore", ".*register_generator_state.. is deprecated")
            for generator in generators:
                graph.register_generator_state(generator)
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                body(_enqueue)
            except BaseException:
                with suppress(RuntimeError):  # the first error is the one that explains
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph

    def _recover(self, generators: Sequence[torch.Generator]) -> None:
        """Cleans up what `capture_end` leaves behind when CUDA has invalidated the capture."""
        with suppress(RuntimeError):  # raised if `capture_end` got this far after all
            _torch.stop_allocating_to_pool(self.where, self._pool)
        self._pool = self._pool_keeper = None  # The pinned allocator thinks it is still capturing.
        # Generators refuse eager use until a capture that they took part in has ended well.
        self._record(lambda _: None, generators, torch.cuda.graph_pool_handle())


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, since freeing another CUDA graph would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _enqueue(run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    run(*args, **kwargs)
