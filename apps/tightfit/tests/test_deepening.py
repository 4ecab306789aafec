"""A deep model's problem from a trace of a few layers, against a trace of all."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

from tightfit._cli import sketch
from tightfit._cli.dry_run import Setup
from tightfit._cli.layers import stack_of
from tightfit._planning.deepen import Stack, UnrepeatableError, deepened
from tightfit._spec import load_spec
from tightfit_graph import Card, Op, Problem, Schedule, Storage
from tightfit_measure import load_workload, shapes_only
from tightfit_remat import check

SMALL = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 512}
GROUPED = SMALL | {"num_key_value_heads": 2}


def chain(layers, skip=False):
    """A layer reads its weight, the one before it and a mask. With `skip`, the loss reads all."""
    storages, ops, index = [], [], {}

    def storage(name, role="value"):
        index[name] = len(storages)
        storages.append(Storage(name, 8 if name.startswith("h") else 4, role))
        return index[name]

    def op(target, reads, makes, side, layer=None):
        module = "" if layer is None else f"model.layers.{layer}.inner"
        reads, made = tuple(map(index.get, reads)), tuple(map(storage, makes))
        ops.append(Op(makes[0], target, reads, made, side, module=module))

    for name in "h0", "mask", *(f"w{i}" for i in range(layers)):
        storage(name, "input")
    for i in range(layers):
        op("layer", [f"h{i}", f"w{i}", "mask"], [f"h{i + 1}"], "forward", i)
    op("loss", [f"h{i}" for i in range(1 if skip else layers, layers + 1)], ["loss"], "forward")
    op("seed", ["loss"], [f"g{layers}"], "backward")
    for i in reversed(range(layers)):
        op("back", [f"g{i + 1}", f"h{i}", f"w{i}"], [f"g{i}", f"dw{i}"], "backward", i)
    gradients = tuple(index[f"dw{i}"] for i in range(layers))
    return Problem(tuple(storages), tuple(ops), layers + 1, (index["loss"],), gradients)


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


@pytest.mark.parametrize("layers", [5, 9])
def test_a_chain_grows_to_the_deeper_chain(layers):
    deep = deepened(chain(4), Stack("layers", layers))
    assert wiring(deep) == wiring(chain(layers))
    check(deep, Schedule(tuple(range(len(deep.ops))), deep.boundary))


def test_a_value_that_skips_layers_is_refused():
    with pytest.raises(UnrepeatableError, match="neighbours"):
        deepened(chain(4, skip=True), Stack("layers", 8))


def test_unequal_layers_are_refused():
    problem = chain(4)
    ops = (replace(op, flops=int(op.name == "h2")) for op in problem.ops)
    with pytest.raises(UnrepeatableError, match="different ops"):
        deepened(replace(problem, ops=tuple(ops)), Stack("layers", 8))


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
        short, whole = (sketch._traced(workload, setup, stack)._problems for stack in stacks)
    torch.compiler.reset()
    assert stacks[0]
    assert len(whole) > 1
    assert whole[0].handovers
    assert list(map(wiring, short)) == list(map(wiring, whole))
