"""Writes the page of `plan --html` atomically, so that no partial file is left."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class OutputError(ValueError):
    """The page cannot be written where it was asked for."""


def check_page(path: Path) -> None:
    """Raises now if the page could not be written, and not after minutes of planning."""
    from tightfit_report import Report

    with _draft(path):
        pass
    try:
        Report(budget=None, predicted_peak=0, graphs=()).to_html()
    except ModuleNotFoundError as error:
        raise OutputError(f"--html: {error}") from None


def write_page(path: Path, page: str) -> None:
    with _draft(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="xmlcharrefreplace")
        os.replace(draft, path.expanduser().resolve())


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    try:
        target = path.expanduser().resolve()
        if target.exists() and not target.is_file():
            raise OutputError(f"--html: {path} is not a plain file. Name one, such as plan.html.")
        with tempfile.TemporaryDirectory(prefix=".tightfit-", dir=target.parent) as folder:
            yield Path(folder, target.name)
    except OSError as error:
        raise OutputError(
            f"--html: {path} cannot be written: {error.strerror}. "
            "Name a file in a folder that exists and that you may write to."
        ) from None
