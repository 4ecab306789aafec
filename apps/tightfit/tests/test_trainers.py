"""`apply` under real training loops. With dropout off, their losses are eager's."""

import copy

import pytest
import torch
import transformers
from stack import EAGER, Stack, rows

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")

NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "use_cache": False}


def padded(examples):
    ids = torch.nn.utils.rnn.pad_sequence([e["input_ids"] for e in examples], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


def losses(model, folder, lengths, **settings):
    generator = torch.Generator().manual_seed(0)
    data = [{"input_ids": torch.randint(1, 50, (n,), generator=generator)} for n in lengths]
    defaults = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "use_cpu": True}
    defaults |= {"logging_steps": 1, "num_train_epochs": 1, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **defaults | settings)
    trainer = transformers.Trainer(model, arguments, padded, data, eval_dataset=data[:2])
    trainer.train()
    history = trainer.state.log_history
    return [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry]


def train_both(model, spec, budget, folder, lengths, tolerance, **settings):
    expected = losses(copy.deepcopy(model), folder, lengths, **settings)
    tightfit.apply(model, spec, budget=budget)
    assert losses(model, folder, lengths, **settings) == pytest.approx(expected, rel=tolerance)
    return tightfit.report(model)


def test_trainer_on_a_small_random_model(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, **NO_DROPOUT)
    model = transformers.GPT2LMHeadModel(config)
    prompt = {"input_ids": torch.tensor([[3, 4]]), "max_new_tokens": 2, "do_sample": False}
    assert train_both(model, EAGER, "min", tmp_path, [12] * 6, 1e-4).graphs
    model.save_pretrained(tmp_path / "saved")
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "saved")
    assert torch.equal(model.generate(**prompt), loaded.generate(**prompt))


def test_a_budget_takes_over_the_checkpointing_that_is_turned_on_after_apply(capsys):
    sizes = {"hidden_size": 16, "intermediate_size": 4096, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=50, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (2, 64))
    plain = copy.deepcopy(model)
    tightfit.apply(model, EAGER, budget="min")

    def held(model, call):
        model.zero_grad()
        return peak(lambda: call(input_ids=ids, labels=ids).loss.backward())

    for each in (plain, model):
        each.gradient_checkpointing_enable()
    held(model, model)
    assert held(model, model) < held(plain, plain) / 2
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))

    model.gradient_checkpointing_disable()  # as TRL does around each pass of a reference model
    model.gradient_checkpointing_enable()
    with torch.compiler.set_stance("fail_on_recompile"):
        held(model, model)
    assert capsys.readouterr().err.count("takes over LlamaForCausalLM's gradient checkp") == 1

    runs = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(None))
    held(model, model.forward)
    assert len(runs) == 2  # Uncompiled, the layer is checkpointed as before.


@pytest.mark.trainers
@pytest.mark.parametrize(("tuning", "mib"), [("full", 600), ("lora", 150)])
def test_trainer_on_distilgpt2(tmp_path, tuning, mib):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **NO_DROPOUT)
    if tuning == "lora":
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        )
    settings = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    scale = 1 if tuning == "lora" else 8  # Many CPUs are very slow at bfloat16.
    lengths = [scale * n for n in (3, 4, 3, 3, 2, 4, 3, 2)]
    report = train_both(
        model, EAGER, mib * 2**20, tmp_path, lengths, 2e-2, bf16=tuning == "lora", **settings
    )
    batch = padded([{"input_ids": torch.randint(1, 50, (n,))} for n in lengths[:2]])
    model.train().zero_grad()
    assert max(report.predicted_peak, peak(lambda: model(**batch).loss.backward())) <= mib * 2**20


@pytest.mark.trainers
def test_compile_works_beside_lightning_which_copies_its_arguments():
    import lightning  # noqa: F401

    model, x = torch.nn.Linear(4, 4), torch.ones(4)
    torch.testing.assert_close(tightfit.compile(model, EAGER, budget="1MiB")(x), model(x))


@pytest.mark.trainers
def test_lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.losses = model, []

        def training_step(self, batch):
            loss = self.model(batch)
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    ours, data = Task(Stack()), [rows(count) for count in (2048, 1024, 2000)]
    eager = copy.deepcopy(ours)
    tightfit.apply(ours.model, EAGER, budget="1.2MB")
    for task in ours, eager:
        settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(max_epochs=1, accelerator="cpu", **settings).fit(task, iter(data))
    assert ours.losses == pytest.approx(eager.losses, rel=1e-4)
    assert tightfit.report(ours.model).graphs[0].recomputed_flops > 0


@pytest.mark.trainers
def test_distilgpt2_in_less_than_its_gradients_and_logits(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **NO_DROPOUT)
    data, settings = [256] * 8, {"per_device_train_batch_size": 4}
    expected = losses(copy.deepcopy(model), tmp_path, data, **settings)
    tightfit.apply(model, EAGER, budget="480MiB", outputs=["loss"])
    assert losses(model, tmp_path, data, **settings) == pytest.approx(expected, rel=1e-3)
    batch = padded([{"input_ids": torch.randint(1, 50, (256,))}] * 4)
    model.train().zero_grad()
    assert peak(lambda: model(**batch).loss.backward()) <= 480 * 2**20
