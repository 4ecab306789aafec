"""A deep model's problem from a trace of a few layers, against a trace of all."""

from collections import Counter

import pytest
import torch
import transformers

from tightfit._cli.attempt import Sketch
from tightfit._cli.dry_run import Setup
from tightfit._spec.model import load_spec
from tightfit_adapters import stack_of
from tightfit_graph import Card
from tightfit_measure import load_workload, shapes_only

SMALL = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 512}
GROUPED = SMALL | {"num_key_value_heads": 2}


def wiring(problem):
    """Each op by all that it is made from, whatever the storages are called and numbered."""
    known, found = {}, Counter()
    for op in problem.ops:
        sizes = tuple(problem.storages[s].bytes for s in (*op.reads, *op.makes))
        reads = tuple(known.get(s) for s in op.reads)
        blocks = -(-op.workspace // 512)  # Inductor draws the seeds of all layers in one op.
        key = hash((op.target, op.module, op.side, op.flops, blocks, sizes, reads))
        known |= {s: (key, place) for place, s in enumerate(op.makes)}
        found[key] += 1
    handed = Counter((known[each.gradient], each.workspace) for each in problem.handovers)
    results = (Counter(map(known.get, each)) for each in (problem.outputs, problem.gradients))
    return found, handed, *results, len(problem.storages), problem.boundary


def hub(folder, family, **settings):
    getattr(transformers, f"{family}Config")(**settings).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.parametrize(
    ("family", "settings", "period"),
    [
        ("Llama", GROUPED | {"num_hidden_layers": 6}, 1),
        ("Llama", GROUPED | {"num_hidden_layers": 4}, None),
        ("Gemma2", GROUPED | {"num_hidden_layers": 10}, 2),
        ("Qwen2", GROUPED | {"use_sliding_window": True, "max_window_layers": 20}, None),
        ("T5", {"num_layers": 6, "d_model": 8, "d_ff": 8, "vocab_size": 32}, None),
    ],
)
def test_only_layers_that_repeat_make_a_stack(tmp_path, family, settings, period):
    with shapes_only():
        stack = stack_of(load_workload(hub(tmp_path, family, **settings)).model)
    assert (stack and stack.period) == period


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("GPT2", {"n_layer": 5, "n_embd": 64, "n_head": 4, "vocab_size": 512}, {"length": 32}),
        ("Llama", GROUPED | {"num_hidden_layers": 6}, {"length": 1024, "lora": 4}),
        ("Mistral", GROUPED | {"num_hidden_layers": 6, "sliding_window": 256}, {"length": 1024}),
        ("Bert", SMALL | {"num_hidden_layers": 6}, {"length": 512}),
        ("Gemma2", GROUPED | {"num_hidden_layers": 10, "head_dim": 16}, {"length": 64}),
    ],
)
@pytest.mark.slow_after(1)
def test_each_variant_of_a_model_is_wired_as_its_whole_trace(tmp_path, family, settings, options):
    spec = load_spec({"compile": {"compiler": "eager" if family == "GPT2" else "inductor"}})
    setup = Setup(load_spec(spec, budget="min"), card=Card.nominal("any", 1e13, 1e14, 1e12, 0))
    with shapes_only("flash"):
        workload = load_workload(hub(tmp_path, family, **settings), dtype=torch.bfloat16, **options)
        for parameter in workload.model.parameters():  # so that gradients are handed over
            parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
        stacks = stack_of(workload.model), None
        short, whole = (Sketch(workload, setup, stack).problems for stack in stacks)
    torch.compiler.reset()
    assert stacks[0]
    assert len(whole) > 1
    assert whole[0].handovers
    assert list(map(wiring, short)) == list(map(wiring, whole))
