"""One script for one card and for several, with the same line. The total is for each card.

    python examples/train_accelerate.py [--total SIZE] [--compiler eager]
    accelerate launch --multi_gpu examples/train_accelerate.py
    accelerate launch --use_fsdp --fsdp_version 2 \
        --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP examples/train_accelerate.py
    torchrun --standalone --nproc-per-node 2 examples/train_accelerate.py

It needs accelerate and transformers. With no card, torchrun runs it under DDP on the CPU.
"""

import argparse

import accelerate
import torch
import transformers

import tightfit

parser = argparse.ArgumentParser()
parser.add_argument("--total", default="2GiB", help="all that the job may hold on each card")
parser.add_argument("--compiler", default="inductor", help="eager starts sooner, and runs slower")
options = parser.parse_args()
accelerator = accelerate.Accelerator(cpu=not torch.cuda.is_available())
transformers.set_seed(0)

config = transformers.LlamaConfig(
    vocab_size=4096,
    hidden_size=64,
    intermediate_size=256,
    num_hidden_layers=6,
    num_attention_heads=2,
)
model = transformers.LlamaForCausalLM(config)
tightfit.apply(model, {"compile": {"compiler": options.compiler}}, total=options.total)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, optimizer = accelerator.prepare(model, optimizer)

# Each rank has a row of its own, and the rows differ in length.
length = 1024 - 64 * (accelerator.process_index % 8)
ids = torch.arange(length, device=accelerator.device)[None] + accelerator.process_index
for _ in range(4):
    loss = model(input_ids=ids, labels=ids).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.6g}")

report = tightfit.report(model)
accelerator.print(f"planned {report.device_peak} of {report.footprint.total} bytes")
accelerator.end_training()
