"""A pytest plugin that keeps the collector from walking all of torch again and again.

A full collection takes a third of a second once torch is loaded, and each meter asks for one.
"""

import gc

import pytest

gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_is_loaded() -> None:
    gc.collect()
    gc.freeze()
