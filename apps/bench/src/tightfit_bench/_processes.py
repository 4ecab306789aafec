"""Runs a contender in a new process with an empty cache, so that it pays a user's full startup."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

Answering = Callable[..., Any]


@contextmanager
def in_process(make: Callable[..., Answering], name: str, *more: Any) -> Iterator[Answering]:
    """Calls `make(name, *more)` in a new process, and yields a proxy for its result."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()

    def ask(*arguments: Any) -> Any:
        try:
            ours.send(arguments)
            return ours.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"The process for {name!r} ended. See its error above.") from None

    with tempfile.TemporaryDirectory() as cache, ours:
        process = context.Process(target=_serve, args=(theirs, make, name, *more))
        # Inductor keeps precompiled headers under the temporary folder, whatever its cache is.
        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache, TMPDIR=cache):
            process.start()
        theirs.close()
        try:
            yield ask
            ours.send(None)
            process.join()
        finally:
            process.kill()
            process.join()


def _serve(pipe: Connection, make: Callable[..., Answering], *arguments: Any) -> None:
    answer = make(*arguments)
    while (request := pipe.recv()) is not None:
        pipe.send(answer(*request))
