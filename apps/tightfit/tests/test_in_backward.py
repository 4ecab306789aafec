"""`step_in_backward` with compiled graphs and under training libraries."""

import copy

import accelerate
import pytest
import torch
import transformers
from stack import EAGER
from torch import nn

import tightfit

pytestmark = pytest.mark.usefixtures("fresh")


def small_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=50, **sizes)
    return transformers.LlamaForCausalLM(config)


def trainer_of(model, folder, in_backward, **settings):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if in_backward:
        tightfit.step_in_backward(optimizer)
    settings |= {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(folder, max_steps=3, **settings)
    rows = [{"input_ids": [*range(n, n + 8)], "labels": [*range(n, n + 8)]} for n in range(24)]
    return transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "max_grad_norm is 1.0"),
        ({"max_grad_norm": 0, "gradient_accumulation_steps": 2}, "accumulation_steps is 2"),
    ],
)
def test_trainers_conflicts_are_refused_before_any_weight_changes(settings, cause, tmp_path):
    with pytest.raises(RuntimeError, match=f"Trainer's .*{cause}"):
        trainer_of(model := small_llama(), tmp_path, True, **settings).train()
    torch.testing.assert_close(model.state_dict(), small_llama().state_dict(), rtol=0, atol=0)


def test_trainer_without_clipping_gives_the_plain_weights_and_logs_the_plain_norms(tmp_path):
    found = []
    for in_backward in (False, True):
        trainer = trainer_of(model := small_llama(), tmp_path, in_backward, max_grad_norm=0)
        trainer.train()
        norms = [entry["grad_norm"] for entry in trainer.state.log_history[:3]]
        found.append((model.state_dict(), torch.tensor(norms)))
    torch.testing.assert_close(*found)


def test_accelerates_accumulation_is_refused_before_any_weight_changes():
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    before = copy.deepcopy(model := nn.Linear(4, 1))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    tightfit.step_in_backward(optimizer)
    with pytest.raises(RuntimeError, match="accelerate's"), accelerator.accumulate(model):
        accelerator.backward(model(torch.ones(4)).sum())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.trainers
def test_lightning_gives_the_plain_weights_or_is_refused_before_any_changes():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, in_backward):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.in_backward = nn.Linear(4, 1), in_backward

        def training_step(self, batch):
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.1)
            if self.in_backward:
                tightfit.step_in_backward(optimizer)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def fit(task, **settings):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        loader = torch.utils.data.DataLoader(torch.eye(4))
        lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet, **settings).fit(task, loader)
        return task.state_dict()

    torch.testing.assert_close(fit(Task(True)), fit(Task(False)))
    for name in ("gradient_clip_val", "accumulate_grad_batches"):
        with pytest.raises(RuntimeError, match=f"Lightning's {name} is 2"):
            fit(task := Task(True), **{name: 2})
        torch.testing.assert_close(task.state_dict(), Task(False).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_graph_updates_no_weight_whose_memory_it_still_reads_through_another(is_trained):
    found = []
    for in_backward in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(*(x for _ in range(5) for x in (nn.Linear(64, 64), nn.Tanh())))
        model[2].weight = nn.Parameter(model[8].weight.data.t(), is_trained)
        optimizer = torch.optim.SGD(model.parameters(), 1.0, weight_decay=0.1)
        if in_backward:
            tightfit.apply(model, EAGER, budget="min")
            tightfit.step_in_backward(optimizer)
        for _ in range(2):
            model(torch.randn(8, 64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append(model.state_dict())
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_graph_is_traced_again_while_its_weights_are_watched(kind):
    weight = kind(torch.ones(4))
    step = tightfit.compile(lambda x: (x * weight * weight.data.sum()).sum(), EAGER)
    with tightfit.step_in_backward(torch.optim.SGD([weight], 0.125)):
        step(torch.ones(4)).backward()
        step(torch.ones(2, 4)).backward()
    torch.testing.assert_close(weight.detach(), torch.zeros(4))
