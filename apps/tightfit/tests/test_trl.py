"""One `apply` in TRL's trainers, with their bfloat16, checkpointing and head left alone."""

import copy
import functools

import datasets
import peft
import pytest
import torch
import transformers
import trl
from pretrained import grads, language_model, tokenizer, tokens
from stack import EAGER

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")

wide = functools.partial(language_model, intermediate_size=16384)
"""Its peak is inside a block, where checkpointing cannot lower it."""


def text(length, seed=0):
    return "".join(f" w{token}" for token in tokens(length, seed=seed).tolist())


def texts(*lengths):
    return [{"text": text(length, length)} for length in lengths]


def four_bit(folder):
    wide(hidden_size=64, intermediate_size=8192).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def scoring(_):
    return wide(head=transformers.AutoModelForSequenceClassification, num_labels=1)


def lengths(completions, **_):
    return [float(len(each) % 7) for each in completions]


PAIR = [{"prompt": text(16), "chosen": text(47, 1), "rejected": text(30, 2)}]
JUDGED = [{"prompt": text(16, i), "completion": text(40, 9 + i), "label": i > 0} for i in range(2)]
LORA = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
ONE = {"per_device_train_batch_size": 1}
GROUP = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 24}
JOBS = {
    "sft with lora, padded": ("SFT", texts(64, 40), {}, LORA),
    "dpo": ("DPO", PAIR, {}, {}),
    "sft": ("SFT", texts(64, 64), {}, {}),
    "varied lengths": ("SFT", texts(128, 100, 75), ONE, LORA),
    "packed": ("SFT", texts(64, 50, 40, 33), ONE | {"packing": True, "max_length": 100}, {}),
    "accumulating": ("SFT", texts(64, 50), ONE | {"gradient_accumulation_steps": 2}, {}),
    "qlora": ("SFT", texts(256, 200), {}, LORA, four_bit),
    "dpo with lora": ("DPO", PAIR, {}, LORA),
    "kto": ("KTO", JUDGED, {}, {}),
    "reward": ("Reward", PAIR, {}, {}, scoring),
    "grpo": ("GRPO", [{"prompt": text(16)}], GROUP, {"reward_funcs": lengths}),
}


def train(folder, budget, method, rows, settings, arguments, make=lambda _: wide(), spec=EAGER):
    """Each step's loss, gradients and peak. A small rate keeps rounding from adding up."""
    model, steps = make(folder), []
    if method in ("DPO", "KTO") and not arguments:
        arguments = {"ref_model": copy.deepcopy(model)}
    if budget:
        tightfit.apply(model, spec, budget=budget)

    class Recording(getattr(trl, f"{method}Trainer")):
        def training_step(self, *args, **kwargs):
            step, losses = functools.partial(super().training_step, *args, **kwargs), []
            held = peak(lambda: losses.append(step()))
            made = [p.grad.float().flatten() for p in model.parameters() if p.grad is not None]
            steps.append((losses[0].item(), torch.cat(made), held))
            return losses[0]

    settings = settings | {"num_train_epochs": 2, "learning_rate": 1e-7, "save_strategy": "no"}
    config = getattr(trl, f"{method}Config")(folder, use_cpu=True, disable_tqdm=True, **settings)
    data, arguments = datasets.Dataset.from_list(rows), copy.deepcopy(arguments)
    Recording(
        model=model, args=config, train_dataset=data, processing_class=tokenizer(), **arguments
    ).train()
    return zip(*steps, strict=True)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow_after(2)
def test_the_line_saves_memory_from_the_first_step_and_changes_no_value(job, tmp_path):
    losses, gradients, peaks = train(tmp_path, None, *JOBS[job])
    budget = int(0.85 * max(peaks))
    our_losses, our_gradients, our_peaks = train(tmp_path, budget, *JOBS[job])
    assert max(our_peaks) <= budget
    assert our_losses == pytest.approx(losses, rel=3e-3, abs=3e-3)
    for ours, theirs in zip(our_gradients, gradients, strict=True):
        assert (ours - theirs).norm() <= 3e-2 * theirs.norm()


@pytest.mark.slow
def test_sft_with_inductor_parks_what_it_may_not_recompute(tmp_path):
    models = []

    def deep(_):
        models.append(language_model(num_hidden_layers=8, hidden_size=64, intermediate_size=2048))
        return models[-1]

    job = "SFT", texts(512, 512), {}, LORA, deep
    losses, gradients, peaks = train(tmp_path, None, *job)
    spec = {"remat": {"offload": "auto", "max_recompute": 1, "tile": False}}
    our_losses, our_gradients, our_peaks = train(
        tmp_path, budget := int(0.7 * max(peaks)), *job, spec
    )
    assert any(link.parked_bytes for link in tightfit.report(models[-1]).chain)
    assert max(our_peaks) <= budget
    assert our_losses == pytest.approx(losses, rel=3e-3, abs=3e-3)
    for ours, theirs in zip(our_gradients, gradients, strict=True):
        assert (ours - theirs).norm() <= 3e-2 * theirs.norm()


@pytest.mark.slow
def test_the_heads_memory_is_counted_as_it_grows_within_one_plan():
    model = language_model(num_hidden_layers=2, intermediate_size=2048, vocab_size=8192)
    tightfit.apply(model, EAGER, budget="36MiB")
    trl.trainer.add_fused_lm_head(model)
    for length in (40, 66, 66, 66, 96, 96):
        batch = dict.fromkeys(["input_ids", "labels"], tokens(1, length))
        model.zero_grad()
        held = peak(lambda b=batch: model(**b, fused_lm_head=True).loss.backward())
        assert held <= 36 * 2**20
    assert tightfit.report(model).predicted_peak == pytest.approx(held, rel=0.02)


@pytest.mark.slow
def test_on_the_cpu_the_head_gets_short_tiles_for_that_step_alone():
    ours, plain = (language_model(vocab_size=8192) for _ in "ab")
    tightfit.apply(ours, EAGER, budget="min")
    batch, peaks = dict.fromkeys(["input_ids", "labels"], tokens(4, 256)), []
    for model in (ours, plain):
        trl.trainer.add_fused_lm_head(model)
        peaks.append(peak(lambda m=model: m(**batch, fused_lm_head=True).loss.backward()))
    assert peaks[0] < peaks[1] / 4
    torch.testing.assert_close(grads(ours), grads(plain))


@pytest.mark.slow
def test_a_head_that_went_over_in_its_first_backward_is_refused_next():
    model = language_model(vocab_size=8192)
    tightfit.apply(model, EAGER, budget="30MiB")
    trl.trainer.add_fused_lm_head(model)
    batch = dict.fromkeys(["input_ids", "labels"], tokens(1, 128)) | {"fused_lm_head": True}
    with pytest.warns(UserWarning, match="last step went over its limit"):
        model(**batch).loss.backward()
    model.zero_grad()
    with pytest.raises(tightfit.BudgetError):
        model(**batch)
