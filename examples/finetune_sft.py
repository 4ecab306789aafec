"""Fine-tunes a small pretrained model with TRL's SFTTrainer and a LoRA, inside a memory limit.

    python finetune_sft.py [--model NAME] [--total SIZE] [--compiler eager]

It needs trl and peft, and downloads the model. Every setting that bears on memory is TRL's default.
"""

import argparse
import tempfile

import datasets
import peft
import torch
import transformers
import trl

import tightfit

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--total", default="600MiB", help="all that the job may hold on its device")
parser.add_argument("--compiler", default="inductor", help="eager starts sooner, and runs slower")
options = parser.parse_args()

model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
tightfit.apply(model, {"compile": {"compiler": options.compiler}}, total=options.total)

tables = (" ".join(f"{a} times {b} is {a * b}." for b in range(1, 21)) for a in range(2, 18))
with tempfile.TemporaryDirectory() as folder:
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(
            folder,
            use_cpu=not torch.cuda.is_available(),
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            logging_steps=4,
        ),
        train_dataset=datasets.Dataset.from_list([{"text": text} for text in tables]),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.train()

print(tightfit.report(model))
