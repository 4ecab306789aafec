"""A trainer's largest evaluation batch, and the logits that it keeps."""

import pytest
import torch
import transformers
from transformers.trainer_pt_utils import EvalLoopContainer

from tightfit_adapters._evaluation import Evaluation, coming_evaluation

LENGTHS = [3, 5, 4, 2, 9]
ROWS = [{"input_ids": [1] * length} for length in LENGTHS]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 32}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))

    def read(given=(), **settings):
        usual = {"eval_strategy": "epoch", "per_device_eval_batch_size": 2, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path_factory.mktemp("x"), **usual | settings)
        trainer = transformers.Trainer(model, arguments, **{"eval_dataset": ROWS} | dict(given))
        return coming_evaluation(trainer, model)

    return read


@pytest.mark.parametrize(
    ("given", "settings", "largest", "is_certain"),
    [
        ({}, {}, (2, 5), True),
        ({}, {"per_device_eval_batch_size": 64}, (5, 9), True),
        ({}, {"per_device_eval_batch_size": 1, "eval_strategy": "no"}, (1, 9), False),
        ({}, {"per_device_eval_batch_size": 3, "dataloader_drop_last": True}, (3, 5), True),
        ({}, {"train_sampling_strategy": "group_by_length"}, (2, 9), True),
        ({"eval_dataset": {"a": ROWS[:2], "b": ROWS[3:]}}, {}, (2, 9), True),
        ({"data_collator": transformers.DataCollatorWithFlattening()}, {}, (1, 9), True),
        ({"data_collator": lambda rows: rows}, {}, (2, 5), False),
    ],
)
def test_the_largest_batch(read, given, settings, largest, is_certain):
    found = read(given, **settings)
    assert (found.largest, found.is_certain, found.hidden) == (largest, is_certain, 8 * 4)


def test_logits_count_only_if_metrics_read_them(read):
    metrics = {"compute_metrics": print}
    assert read().logits == read(metrics, prediction_loss_only=True).logits == 0
    assert read(metrics).logits == 32 * 4
    assert read(metrics, eval_accumulation_steps=1).kept_bytes == 10 * 32 * 4
    assert read(metrics | {"preprocess_logits_for_metrics": print}).kept_bytes == 0


def test_the_kept_logits_are_those_of_trainers_own_container():
    kept = EvalLoopContainer()
    for shape in [(2, 5), (2, 4), (1, 9)]:
        before = kept.tensors
        kept.add(last := torch.zeros(shape))
    expected = before.nbytes + last.nbytes + kept.tensors.nbytes
    assert Evaluation([LENGTHS], 2, logits=4, kept=None).kept_bytes == expected
