"""What a refusal names must work, and a trainer's later batches are checked at its first step."""

import re
import warnings

import pytest
import torch
import transformers
from pretrained import labelled, language_model
from stack import EAGER, Block
from torch import nn

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")

KIB, MIB = 2**10, 2**20


class Broken(nn.Module):
    """A deep model with a graph break, which can run only as a chain."""

    def __init__(self, width=16, depth=8):
        super().__init__()
        self.table = nn.Embedding(8, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, ids):
        h = self.table(ids)
        for block in self.blocks:
            h = block(h)
        torch._dynamo.graph_break()
        return h.mean()


def ids(*shape):
    return torch.randint(8, shape)


def weights(model):
    return sum(each.nbytes for each in model.parameters())


def refusal_of(call):
    with pytest.raises(tightfit.BudgetError) as refusal:
        call()
    return str(refusal.value)


def number(pattern, text):
    found = re.search(pattern, text)
    assert found, text
    return int(found[1])


def held(model, *batches, optimizer=None):
    """Returns the peak of an iteration with these micro-batches, once it has been compiled."""

    def iteration():
        for batch in batches:
            model(batch).backward()
        optimizer.step() if optimizer else model.zero_grad()

    iteration()
    return weights(model) + peak(iteration)


def test_a_chain_fits_at_the_sizes_that_its_refusal_names():
    tightfit.apply(model := Broken(), EAGER, total=MIB)
    text = refusal_of(lambda: model(ids(16, 512)))
    rows = number(r"lower the batch size to (\d+) and accumulate", text)
    length = number(r"shorten the rows to (\d+) tokens", text)
    assert MIB / 2 < held(model, ids(rows, 512), ids(rows, 512)) <= MIB
    assert MIB / 2 < held(model, ids(16, length)) <= MIB


@pytest.mark.slow
def test_offload_is_named_only_if_the_chain_fits_with_it():
    batch, budget = ids(4, 512), 1400 * KIB
    tightfit.apply(model := Broken(depth=24), EAGER, budget=budget)
    assert "set remat.offload to auto" in refusal_of(lambda: model(batch))
    assert "offload" not in refusal_of(lambda: model(ids(32, 512)))
    tightfit.apply(model, EAGER | {"remat": {"offload": "auto"}}, budget=budget)
    assert held(model, batch) - weights(model) <= budget


def test_a_chain_whose_gradients_do_not_fit_is_told_to_step_in_backward():
    model, batch = Broken(width=128, depth=16), ids(2, 8)
    optimizer, total = torch.optim.SGD(model.parameters()), int(1.5 * weights(model))
    tightfit.apply(model, EAGER, total=total)
    with warnings.catch_warnings(action="ignore"):
        text = refusal_of(lambda: model(batch))
    assert "step_in_backward" in text
    assert "batch size" not in text
    with tightfit.step_in_backward(optimizer):
        assert held(model, batch, optimizer=optimizer) <= total


def trainer_of(model, folder, lengths, evaluated=None, more=(), **settings):
    usual = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    usual |= {"save_strategy": "no", "use_cpu": True, "num_train_epochs": 1, "disable_tqdm": True}
    usual |= {"eval_strategy": "epoch" if evaluated else "no"}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **usual | settings),
        train_dataset=list(map(labelled, lengths)),
        eval_dataset=evaluated and list(map(labelled, evaluated)),
        **dict(more),
    )


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 4])
def test_an_evaluation_batch_that_cannot_fit_is_refused_at_the_first_step(tmp_path, depth):
    model, total = language_model(num_hidden_layers=depth, hidden_size=64), 6 * MIB
    tightfit.apply(model, EAGER, total=total)
    settings = {"lengths": [64] * 2, "evaluated": [256] * 64}
    trainer = trainer_of(model, tmp_path, per_device_eval_batch_size=64, **settings)
    text = refusal_of(trainer.train)
    assert "largest evaluation batch, of 64 by 256 tokens" in text
    assert trainer.state.global_step == 0
    size = number(r"per_device_eval_batch_size to (\d+)", text)
    trainer = trainer_of(model, tmp_path, per_device_eval_batch_size=size, **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Evaluation may be refused")
        trainer.train()
    assert total / 4 < peak(trainer.evaluate) <= total - 3 * weights(model)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 4])
def test_logits_for_metrics_are_checked_at_the_first_step(tmp_path, depth):
    model, total = language_model(num_hidden_layers=depth, vocab_size=2048), 8 * MIB
    tightfit.apply(model, EAGER, total=total)
    metrics = {"compute_metrics": lambda found: {"rows": len(found.predictions)}}
    settings = {"lengths": [64] * 2, "evaluated": [128] * 16}
    trainer = trainer_of(model, tmp_path, more=metrics, **settings)
    text = refusal_of(trainer.train)
    assert "set prediction_loss_only=True" in text
    assert trainer.state.global_step == 0
    size = number(r"preprocess_logits_for_metrics.*?eval_batch_size to (\d+)", text)
    metrics["preprocess_logits_for_metrics"] = lambda logits, _: logits.argmax(-1)
    trainer = trainer_of(model, tmp_path, more=metrics, per_device_eval_batch_size=size, **settings)
    trainer.train()
    assert trainer.state.log_history[0]["eval_rows"] == 16
    assert peak(trainer.evaluate) <= total - 3 * weights(model)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 4], ids=["whole", "chain"])
def test_the_longest_batch_is_checked_beside_the_state_and_earlier_gradients(tmp_path, depth):
    model = language_model(num_hidden_layers=depth, hidden_size=128, intermediate_size=512)
    if depth > 1:
        model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    total = int(4.5 * weights(model)) + 2 * MIB
    tightfit.apply(model, EAGER, total=total)
    settings = {"gradient_accumulation_steps": 2}
    trainer = trainer_of(model, tmp_path, [16, 16, 16, 1024], **settings)
    text = refusal_of(trainer.train)
    assert trainer.state.global_step == 0
    length = number(r"(?:size of 1024|shorten the rows) to (\d+)(?: tokens)?, which fits", text)
    trainer = trainer_of(model, tmp_path, [16, 16, 16, length], **settings)
    assert trainer.train().global_step == 2


@pytest.mark.slow
def test_an_evaluation_that_only_an_estimate_rules_out_is_warned_of(tmp_path):
    model = language_model(num_hidden_layers=4, hidden_size=64)
    tightfit.apply(model, EAGER, total=6 * MIB)
    trainer = trainer_of(model, tmp_path, [64], [256] * 24, per_device_eval_batch_size=24)
    with pytest.warns(UserWarning, match=r"(?s)Evaluation may be refused.*eval_batch_size to"):
        refusal_of(trainer.train)
    assert trainer.state.global_step == 1
