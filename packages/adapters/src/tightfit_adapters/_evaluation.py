"""Reads off a running Trainer the batches that it will evaluate, and what it does with logits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tightfit_adapters._library import pretrained_parts
from tightfit_adapters._rows import bound, has_known_collator, row_lengths
from tightfit_step import Batch

_METHODS = "evaluate", "get_eval_dataloader", "evaluation_loop", "prediction_step", "compute_loss"
_KNOWN = "transformers.trainer", "trl.trainer.sft_trainer"
"""The modules whose versions of those methods are understood here."""
_HALF, _FLOAT = 2, 4


@dataclass(frozen=True)
class Evaluation:
    """A trainer's evaluation, as plain data."""

    lengths: Sequence[Sequence[int]]
    """For each data set, the tokens of each row, in the order in which they are read."""
    size: int
    """The batch size."""
    is_certain: bool = True
    """False if the run may never evaluate, or not such batches."""
    joins: bool = False
    """True if the collator joins a batch's rows into one."""
    hidden: int = 0
    """The bytes of one token's hidden state."""
    logits: int = 0
    """The bytes of one token's logits, if the trainer reads those."""
    words: int = 0
    """The size of the vocabulary."""
    kept: int | None = 0
    """How many batches' logits it keeps on the device. None stands for all."""
    concatenates: bool = True
    """True if it pads those and copies them into one tensor, after each batch."""

    @cached_property
    def largest(self) -> tuple[int, int]:
        """The rows and the length of the batch with the most tokens."""
        batches = (batch for lengths in self.lengths for batch in self._batches(lengths))
        return max(batches, key=lambda batch: (batch[0] * batch[1], batch[1]))

    @property
    def batch(self) -> Batch:
        return Batch(*self.largest)

    @property
    def tokens(self) -> int:
        return self.largest[0] * self.largest[1]

    @cached_property
    def kept_bytes(self) -> int:
        """The most that the kept logits take, with the copy that adds a batch to them."""
        most = 0
        for lengths in self.lengths if self.logits and self.kept != 0 else ():
            for index, (rows, length) in enumerate(self._batches(lengths)):
                if index == 0 or (self.kept and index % self.kept == 0):
                    all_rows = longest = held = 0
                before, all_rows, longest = held, all_rows + rows, max(longest, length)
                held = all_rows * longest if self.concatenates else before + rows * length
                copied = before + rows * length if self.concatenates and before else 0
                most = max(most, held + copied)
        return most * self.logits

    def _batches(self, lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
        for start in range(0, len(lengths), self.size):
            rows = lengths[start : start + self.size]
            yield (1, sum(rows)) if self.joins else (len(rows), max(rows))


def coming_evaluation(trainer: Any, model: object) -> Evaluation | None:
    """Returns how the trainer will evaluate this model, or None if that cannot be told."""
    arguments, data, collator = trainer.args, trainer.eval_dataset, trainer.data_collator
    is_its_own = any(each is model for each in trainer.model.modules())
    if data is None or not is_its_own or getattr(arguments, "predict_with_generate", False):
        return None
    size, most = arguments.per_device_eval_batch_size, bound(trainer)
    found = list(map(row_lengths, data.values() if isinstance(data, Mapping) else [data]))
    every = (
        _as_read(trainer, x) if x is not None else [most] * size if most else [] for x in found
    )
    if not (lengths := [each for each in every if any(each)]):
        return None
    is_due = arguments.eval_strategy == "epoch" or (
        arguments.eval_strategy == "steps" and trainer.state.eval_steps <= trainer.state.max_steps
    )
    methods = (getattr(trainer, name) for name in _METHODS)
    is_known = all(getattr(each, "__module__", None) in _KNOWN for each in methods)
    reads = trainer.compute_metrics is not None and not arguments.prediction_loss_only
    keeps = trainer.preprocess_logits_for_metrics is None and not arguments.batch_eval_metrics
    hidden, words, each = _token_bytes(trainer)
    return Evaluation(
        lengths,
        size,
        is_certain=is_due and is_known and has_known_collator(trainer) and None not in found,
        joins=getattr(collator, "padding_free", False) or "Flattening" in type(collator).__name__,
        hidden=hidden,
        logits=words * each * reads,
        words=words,
        kept=arguments.eval_accumulation_steps if keeps else 0,
        concatenates=arguments.eval_do_concat_batches,
    )


def _as_read(trainer: Any, lengths: list[int]) -> list[int]:
    arguments, most = trainer.args, bound(trainer)
    if getattr(arguments, "train_sampling_strategy", None) == "group_by_length":
        lengths = sorted(lengths, reverse=True)
    if arguments.dataloader_drop_last:
        lengths = lengths[: len(lengths) - len(lengths) % arguments.per_device_eval_batch_size]
    return [min(each, most or each) for each in lengths]


def _token_bytes(trainer: Any) -> tuple[int, int, int]:
    """Returns the bytes of a hidden state, the logits of a token, and the bytes of each, or 0s."""
    if not (parts := pretrained_parts(trainer.model)):
        return 0, 0, 0
    try:
        table, head = parts[0].get_input_embeddings(), parts[0].get_output_embeddings()
    except NotImplementedError:  # A model of the user's own need not name them.
        return 0, 0, 0
    if not isinstance(weight := getattr(table, "weight", None), torch.Tensor) or weight.dim() != 2:
        return 0, 0, 0
    # Under mixed precision, accelerate turns the model's results into float32.
    each = _FLOAT if trainer.accelerator.native_amp else weight.element_size()
    words = 0 if parts[0].config.is_encoder_decoder else getattr(head, "out_features", 0)
    narrowest = _HALF if trainer.is_fsdp_enabled else weight.element_size()  # It casts weights.
    return weight.shape[1] * narrowest, words, each
