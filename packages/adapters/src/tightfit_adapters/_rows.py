"""Finds the longest batch that a running Trainer will give its model."""

import importlib
from typing import Any, NamedTuple

from tightfit_adapters._library import is_from

_COLUMN = "input_ids"
_ROWS_AT_ONCE = 10_000


class Longest(NamedTuple):
    """The most tokens in a row of `input_ids`."""

    length: int
    is_certain: bool
    """False if it is only a bound, so that the run may never meet such a batch."""


def longest_batch(trainer: Any, rows: int) -> Longest | None:
    """Returns the length of the longest training batch, given how many `rows` the first has."""
    arguments, collator = trainer.args, trainer.data_collator
    bounds = [getattr(each, "max_length", None) for each in (arguments, collator)]
    found = _longest_row(trainer.train_dataset)
    if not (lengths := [each for each in (found, *bounds) if isinstance(each, int)]):
        return None
    if rows == 1 and (count := arguments.per_device_train_batch_size) > 1:
        return Longest(count * min(lengths), is_certain=False)  # The collator joins the rows.
    is_known = is_from("transformers", collator) or is_from("trl", collator)
    reads_all = arguments.max_steps <= 0 and arguments.num_train_epochs >= 1
    is_certain = found is not None and is_known and reads_all and not arguments.dataloader_drop_last
    return Longest(min(lengths), is_certain)


def _longest_row(data: Any) -> int | None:
    """Returns None unless the rows are stored. Reading any other data set could change it."""
    if isinstance(data, list | tuple):
        has_ids = all(isinstance(row, dict) and _COLUMN in row for row in data)
        return max((len(row[_COLUMN]) for row in data), default=None) if has_ids else None
    is_stored = is_from("datasets", data) and type(data).__name__ == "Dataset"
    if not (is_stored and _COLUMN in data.column_names) or data.format["type"] == "custom":
        return None
    compute = importlib.import_module("pyarrow.compute")
    tables = data.select_columns(_COLUMN).with_format("arrow").iter(_ROWS_AT_ONCE)
    longest = (compute.max(compute.list_value_length(each[_COLUMN])).as_py() for each in tables)
    return max(filter(None, longest), default=None)
