"""SFTTrainer on a language model that is larger than its total, on the CPU and on a card."""

import gc

import datasets
import peft
import pytest
import torch
import transformers
import trl
from pretrained import language_model, tokenizer, tokens
from stack import EAGER
from streaming import MIB, assert_same_weights, away, size

import tightfit
from tightfit_measure import peak

SIZES = {"num_hidden_layers": 16, "hidden_size": 256, "intermediate_size": 512}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.card)]


@pytest.fixture
def device(request, fresh):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


def fit(model, device, spec=EAGER, share=0.5):
    """Applies a share of the weights' size as the total, beside a card's margins and cuBLAS."""
    gc.collect()
    total = int(share * size(model))
    if device == "cuda":
        total += torch.cuda.memory_allocated() + 104 * MIB
    tightfit.apply(model, spec, total=total, device=device, offload="auto")
    return total


def trainer_for(model, device, folder, lora=False, **settings):
    data = datasets.Dataset.from_list([{"input_ids": tokens(24, seed=i)} for i in range(6)])
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    settings |= {"per_device_eval_batch_size": 1, "num_train_epochs": 1, "save_steps": 1}
    # A large epsilon keeps rounding in a gradient near zero from deciding a whole step.
    settings |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "eval_strategy": "epoch"}
    config = trl.SFTConfig(folder, use_cpu=device == "cpu", **settings)
    config._n_gpu = int(device == "cuda")
    torch.manual_seed(0)
    return trl.SFTTrainer(
        model,
        config,
        train_dataset=data,
        eval_dataset=data.take(1),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=64) if lora else None,
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_sft_trainer_trains_evaluates_resumes_and_generates_as_without_offload(device, tmp_path):
    def run(name, resume=None):
        model = language_model(**SIZES, tie_word_embeddings=True)
        total = fit(model, device) if name != "plain" else None
        trainer = trainer_for(model, device, tmp_path / name, bf16=False)
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        trainer.train(resume)
        assert not total or device == "cpu" or torch.cuda.max_memory_reserved() <= total
        losses = [x.get("eval_loss") for x in trainer.state.log_history if "eval_loss" in x]
        made = model.eval().generate(tokens(1, 6).to(device), max_new_tokens=3, do_sample=False)
        if total:
            assert sum(each.nbytes for each in away(model)) > size(model) // 2
            tightfit.remove(model)
        return model.cpu(), losses, made.cpu()

    plain, *expected = run("plain")
    for name, resume in ("whole", None), ("resumed", str(tmp_path / "whole/checkpoint-1")):
        model, *found = run(name, resume)
        assert_same_weights(model, plain)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-3")
    assert_same_weights(saved, plain)


def four_bit(folder):
    language_model(**SIZES | {"intermediate_size": 2048}).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("kind", ["whole", "lora", "qlora"])
def test_the_trainers_defaults_and_inductor_follow_the_plain_run(kind, device, tmp_path):
    def run(is_offloaded):
        model = four_bit(tmp_path) if kind == "qlora" else language_model(**SIZES).bfloat16()
        if is_offloaded:
            # The small weights and the scales of 4-bit ones stay, and take more than half.
            fit(model, device, spec=None, share=1.5 if device == "cpu" else 1.25)
        elif kind == "qlora":
            model.to(device)
        trainer = trainer_for(model, device, tmp_path / "run", lora=kind != "whole")
        trained = [each for each in trainer.model.parameters() if each.requires_grad]
        before = torch.cat([each.detach().float().cpu().flatten() for each in trained])
        trainer.train()
        assert bool(away(model)) == is_offloaded
        return torch.cat([each.detach().float().cpu().flatten() for each in trained]) - before

    theirs, ours = run(False), run(True)
    assert (ours - theirs).norm() <= 0.1 * theirs.norm()  # As far as bfloat16 allows.


@pytest.mark.slow
def test_logits_that_are_read_late_are_those_of_the_call(fresh):
    model, plain = language_model(**SIZES), language_model(**SIZES)
    total, optimizer = fit(model, "cpu"), torch.optim.SGD(model.parameters(), lr=0.1)
    given = dict.fromkeys(["input_ids", "labels"], tokens(1, 24))
    expected, results = plain(**given).logits, []

    def step():
        results.append(model(**given))
        results[-1].loss.backward()

    with torch.no_grad():
        evaluated = model(**given)
    assert peak(step) <= total
    step()
    assert any(each is model.lm_head.weight for each in away(model))
    for read in (evaluated.__getitem__, results[0].__getitem__):
        torch.testing.assert_close(read("logits"), expected)
    optimizer.step()
    torch.testing.assert_close(results[1]["logits"], expected)


def with_a_break(model):
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = torch.compiler.disable(layer.mlp.act_fn.forward)
    return model


T5 = {"d_model": 256, "d_ff": 512, "num_layers": 8, "num_decoder_layers": 8, "num_heads": 4}
MODELS = {
    "checkpointed": lambda: with_a_break(language_model(**SIZES)),
    "gpt2": lambda: language_model("gpt2", **SIZES, n_positions=128),
    "t5": lambda: language_model(
        "t5", transformers.AutoModelForSeq2SeqLM, **T5, hidden_size=256, decoder_start_token_id=0
    ),
    "mixtral": lambda: language_model("mixtral", **SIZES, num_local_experts=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_other_architectures_and_growing_rows_give_the_plain_loops_weights(name, fresh):
    def run(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for length in 12, 20, 16, 64:
            torch.manual_seed(length)  # For dropout.
            model(**dict.fromkeys(["input_ids", "labels"], tokens(2, length))).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    run(plain := MODELS[name]())
    total = size(model := MODELS[name]())
    tightfit.apply(model, EAGER, total=total, offload="auto")
    assert peak(lambda: run(model)) <= total
    assert_same_weights(model, plain, rtol=1e-4, atol=1e-4)
