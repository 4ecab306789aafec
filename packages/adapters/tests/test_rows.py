"""The longest batch of a trainer, and whether it is sure to come."""

from types import SimpleNamespace

import datasets
import pytest
import transformers

from tightfit_adapters._rows import longest_batch

ROWS = [{"input_ids": [1] * length} for length in (3, 9, 5)]
STORED = datasets.Dataset.from_list(ROWS)


@pytest.mark.parametrize(
    ("data", "rows", "settings", "expected"),
    [
        (ROWS, 2, {}, (9, True)),
        (STORED, 2, {"max_length": 64}, (9, True)),
        (STORED.select([2, 0]), 2, {}, (5, True)),
        (STORED, 2, {"max_steps": 1}, (9, False)),
        (STORED, 1, {}, (18, False)),
        (STORED.to_iterable_dataset(), 2, {"max_length": 64}, (64, False)),
        (STORED.with_transform(dict), 2, {}, None),
    ],
)
def test_the_longest_batch(data, rows, settings, expected):
    usual = {"max_steps": -1, "num_train_epochs": 1, "dataloader_drop_last": False}
    usual["gradient_accumulation_steps"] = 1
    arguments = SimpleNamespace(per_device_train_batch_size=2, **usual | settings)
    collator = transformers.DefaultDataCollator()
    trainer = SimpleNamespace(args=arguments, data_collator=collator, train_dataset=data)
    found = longest_batch(trainer, rows)
    assert (found and found[:2]) == expected
