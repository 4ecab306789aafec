"""Trainer and SFTTrainer with the one line, beside the plain script. Start it with torchrun.

Its arguments are `ddp` or `fsdp`, and a folder.
"""

import sys
from unittest import mock

import accelerate
import datasets
import peft
import torch
import transformers
import trl
from pretrained import language_model, tokenizer, tokens
from sharded_models import ATEN
from torch.distributed.tensor import DTensor

import tightfit

ENGINE, FOLDER = sys.argv[1:]
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_grad_norm": 0.1,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,  # Or rounding would decide the updates of the smallest gradients.
    "max_steps": 3,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_strategy": "no",
    "disable_tqdm": True,
}
if ENGINE == "fsdp":
    SETTINGS |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}


def rows(count, seed):
    lengths = torch.randint(8, 90, [count], generator=torch.Generator().manual_seed(seed)).tolist()
    ids = [tokens(n, seed=seed + i).tolist() for i, n in enumerate(lengths)]
    return datasets.Dataset.from_dict({"input_ids": ids})


def trainer_for(kind, model):
    given = {"model": model, "train_dataset": rows(24, 0), "eval_dataset": rows(12, 100)}
    config = (transformers.TrainingArguments if kind == "plain" else trl.SFTConfig)(
        FOLDER, **SETTINGS
    )
    if ENGINE == "fsdp":  # accelerate shards only on cards, though FSDP2 runs on CPUs too.
        accelerate.PartialState._shared_state["distributed_type"] = (
            accelerate.DistributedType.MULTI_GPU
        )
    if kind == "plain":
        collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
        return transformers.Trainer(args=config, data_collator=collator, **given)
    lora = peft.LoraConfig(task_type="CAUSAL_LM") if kind == "lora" else None
    return trl.SFTTrainer(args=config, processing_class=tokenizer(), peft_config=lora, **given)


def train(kind, total):
    model = language_model(num_hidden_layers=4)
    if total:
        tightfit.apply(model, ATEN, total=total)
    trainer = trainer_for(kind, model)
    trainer.train()
    is_sharded = any(isinstance(each, DTensor) for each in model.state_dict().values())
    assert is_sharded == (ENGINE == "fsdp")
    assert not total or len(tightfit.report(model).chain) >= 4
    keys = "loss", "grad_norm", "eval_loss"
    logged = [float(each[key]) for each in trainer.state.log_history for key in keys if key in each]
    weights = model.state_dict().values()
    return logged, [x.to_local() if isinstance(x, DTensor) else x for x in weights]


with mock.patch(
    "torch._C._get_accelerator", return_value=torch.device("cpu")
):  # For the default mesh.
    for kind, total in ("plain", "2MiB"), ("sft", "256MiB"), ("lora", "256MiB"):
        ours, plain = train(kind, total), train(kind, None)
        assert len(plain[0]) == 8
        torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-5)
        print(f"{kind} is as without tightfit")
torch.distributed.destroy_process_group()
