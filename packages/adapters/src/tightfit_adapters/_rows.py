"""Reads the lengths of a running Trainer's rows, and finds its longest training batch."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tightfit_adapters._library import is_from

_COLUMN = "input_ids"
_DEFAULTS = ("transformers.data.data_collator",)
_ROWS_AT_ONCE = 10_000


class Longest(NamedTuple):
    """The most tokens in a row of `input_ids`."""

    length: int
    is_certain: bool
    """False if it is only a bound, so that the run may never meet such a batch."""
    accumulates: bool = False
    """True if a step has several micro-batches."""


def longest_batch(trainer: Any, rows: int) -> Longest | None:
    """Returns the length of the longest training batch, given how many `rows` the first has."""
    arguments, found = trainer.args, row_lengths(trainer.train_dataset)
    if not (lengths := [each for each in (found and max(found), bound(trainer)) if each]):
        return None
    accumulates = arguments.gradient_accumulation_steps > 1
    if rows == 1 and (count := arguments.per_device_train_batch_size) > 1:
        return Longest(count * min(lengths), False, accumulates)  # The collator joins the rows.
    reads_all = arguments.max_steps <= 0 and arguments.num_train_epochs >= 1
    is_certain = bool(found) and has_known_collator(trainer) and reads_all
    return Longest(min(lengths), is_certain and not arguments.dataloader_drop_last, accumulates)


def bound(trainer: Any) -> int | None:
    """Returns the `max_length` of the trainer's arguments or collator, if either has one."""
    bounds = (getattr(each, "max_length", None) for each in (trainer.args, trainer.data_collator))
    return min((each for each in bounds if isinstance(each, int)), default=None)


def has_known_collator(trainer: Any) -> bool:
    """True if the collator is transformers' or TRL's, which give a batch all its rows' tokens."""
    collator = trainer.data_collator
    module = getattr(collator, "__module__", None) or ""  # It may be a function.
    return is_from("transformers", collator) or is_from("trl", collator) or module in _DEFAULTS


def row_lengths(data: Any) -> list[int] | None:
    """Returns None unless the rows are stored. Reading any other data set could change it."""
    if isinstance(data, list | tuple):
        has_ids = all(isinstance(row, Mapping) and _COLUMN in row for row in data)
        return [len(row[_COLUMN]) for row in data] if has_ids else None
    is_stored = is_from("datasets", data) and type(data).__name__ == "Dataset"
    if not (is_stored and _COLUMN in data.column_names) or data.format["type"] == "custom":
        return None
    compute = importlib.import_module("pyarrow.compute")
    tables = data.select_columns(_COLUMN).with_format("arrow").iter(_ROWS_AT_ONCE)
    return [n or 0 for x in tables for n in compute.list_value_length(x[_COLUMN]).to_pylist()]
