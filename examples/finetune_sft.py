"""Fine-tunes a small pretrained model with TRL's SFTTrainer and a LoRA, inside a memory limit.

    python finetune_sft.py [--model NAME] [--total SIZE|none] [--compiler eager] [--epochs N]

It needs trl and peft, and downloads the model. On a card, every setting that bears on memory is
TRL's default. With `--total none` it is the plain script, whose losses are the same.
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
parser.add_argument("--epochs", type=int, default=1)
options = parser.parse_args()
transformers.set_seed(0)

# On a card, transformers would otherwise download kernels too.
model = transformers.AutoModelForCausalLM.from_pretrained(options.model, use_kernels=False)
for module in model.modules():  # A compiler draws other random numbers, so runs would differ.
    if isinstance(module, torch.nn.Dropout):
        module.p = 0.0
if options.total != "none":
    tightfit.apply(model, {"compile": {"compiler": options.compiler}}, total=options.total)

# Rows of over 512 tokens and of unequal lengths, so that each batch is padded.
tables = (" ".join(f"{a} times {b} is {a * b}." for b in range(90 + 2 * a)) for a in range(2, 10))
with tempfile.TemporaryDirectory() as folder:
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(
            folder,
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),  # Many CPUs are very slow in bfloat16.
            per_device_train_batch_size=2,
            learning_rate=2e-3,
            logging_steps=1,
            num_train_epochs=options.epochs,
        ),
        train_dataset=datasets.Dataset.from_list([{"text": text} for text in tables]),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.train()

if options.total != "none":
    print(tightfit.report(model))
