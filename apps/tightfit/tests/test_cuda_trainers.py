"""SFTTrainer with its defaults on a card: TRL's Triton head, bfloat16, a LoRA and accumulation."""

import contextlib
import warnings

import datasets
import peft
import pytest
import torch
import transformers
import trl
from pretrained import language_model, tokenizer, tokens
from stack import EAGER

import tightfit

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cuda")]
SIZES = {
    "num_attention_heads": 8,
    "hidden_size": 512,
    "intermediate_size": 4096,
    "vocab_size": 32000,
}


def reserved(model, folder, lengths, **limit):
    if limit:
        tightfit.apply(model, **limit)
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    config = trl.SFTConfig(folder, max_length=None, save_strategy="no", **settings)
    config._n_gpu = 1  # Or Trainer would use DataParallel on a machine with two.
    trainer = trl.SFTTrainer(
        model,
        config,
        train_dataset=datasets.Dataset.from_list([{"input_ids": tokens(n)} for n in lengths]),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    return torch.cuda.max_memory_reserved()


@pytest.fixture(autouse=True)
def every_row_is_scored(monkeypatch):
    """The null GPU cannot count the labels that are not masked."""
    monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda _: False)


def test_trainer_trains_evaluates_saves_and_resumes_within_a_total(tmp_path):
    model, total = language_model(**SIZES).bfloat16(), 400 * 2**20
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    tightfit.apply(model, EAGER, total=total)
    data = [dict.fromkeys(["input_ids", "labels"], tokens(1024))] * 8
    settings = {"per_device_train_batch_size": 4, "eval_strategy": "epoch", "num_train_epochs": 1}
    arguments = transformers.TrainingArguments(tmp_path, save_steps=1, **settings)
    arguments._n_gpu = 1
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert any("eval_loss" in entry for entry in trainer.state.log_history)
    assert torch.cuda.max_memory_reserved() <= total
    assert torch.cuda.get_per_process_memory_fraction() == 1


def llama_8b():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    sizes |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        return language_model(**sizes, dtype=torch.bfloat16)


def with_defaults(kind, model, folder):
    """Returns a trainer whose only settings are when it evaluates, saves and stops."""
    lengths = torch.randint(200, 1024, (24,), generator=torch.Generator().manual_seed(0)).tolist()
    data = datasets.Dataset.from_list([{"input_ids": tokens(n)} for n in [*lengths[1:], 1024]])
    settings = {"eval_strategy": "epoch", "save_steps": 2, "num_train_epochs": 1}
    given = {"train_dataset": data, "eval_dataset": data.select(range(4, 24))}
    if kind is trl.SFTTrainer:
        arguments, given["processing_class"] = trl.SFTConfig(folder, **settings), tokenizer()
    else:
        arguments = transformers.TrainingArguments(folder, **settings)
        given["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer(), False)
    arguments._n_gpu = 1
    return kind(model, arguments, **given)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [transformers.Trainer, trl.SFTTrainer])
def test_llama_8b_trains_evaluates_saves_and_resumes_in_23_gib(tmp_path, kind):
    total = 23 * 2**30
    if torch.cuda.get_device_properties().total_memory < total:
        pytest.skip("The card is too small.")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    tightfit.apply(model := peft.get_peft_model(llama_8b(), lora), total=total)
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        torch.cuda.reset_peak_memory_stats()
        trainer = with_defaults(kind, model, tmp_path)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "(?s).*(may be refused|over (its|the) )")
            assert trainer.train(resume_from_checkpoint=checkpoint).global_step == 3
        assert any("eval_loss" in entry for entry in trainer.state.log_history)
        assert torch.cuda.max_memory_reserved() <= total


@pytest.mark.parametrize("raises_in", ["nothing", "backward", "update"])
def test_two_totals_leave_the_card_uncapped(raises_in):
    def fail(*_):
        raise KeyboardInterrupt

    first, second = (torch.nn.Linear(256, 256, device="cuda") for _ in range(2))
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()])
    tightfit.apply(first, EAGER, total="1GiB"), tightfit.apply(second, EAGER, total="2GiB")
    if raises_in == "backward":
        first.weight.register_hook(fail)
    if raises_in == "update":
        optimizer.register_step_pre_hook(fail)
    with contextlib.suppress(KeyboardInterrupt):
        second(first(torch.ones(64, 256, device="cuda"))).sum().backward()
        optimizer.step()
    assert torch.cuda.get_per_process_memory_fraction() == 1


@pytest.mark.parametrize("kind", ["one length", "two lengths with Inductor", "qlora"])
@pytest.mark.slow_after(1)
def test_a_total_holds_from_the_first_step(tmp_path, kind):
    is_quick = kind != "two lengths with Inductor"
    model = language_model(num_hidden_layers=2 if is_quick else 4, **SIZES).bfloat16()
    if kind == "qlora":
        model.save_pretrained(tmp_path)
        four_bit = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **four_bit)
        model = type(model).from_pretrained(
            tmp_path, quantization_config=config, device_map=0, use_kernels=False
        )
    total, lengths = 640 * 2**20, [8192, 8192 if is_quick else 7000]
    assert (
        reserved(model, tmp_path, lengths, spec=EAGER if is_quick else None, total=total) <= total
    )
    assert tightfit.report(model).extra_compute > 0
