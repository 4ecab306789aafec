"""The options that describe a job, and planning it for a card that is not here."""

import json
import re
import subprocess
import sys

import pytest
import torch
from test_cli import LLAMA_8B, command, folder, tightfit  # noqa: F401

from tightfit._cli.gpus import GPUS

MIB = 2**20
TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 64,
    "max_position_embeddings": 300,
}
CONFIGS = {
    "tiny": TINY,
    "deep": TINY | {"num_hidden_layers": 12},
    "wide": TINY
    | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    | {"num_key_value_heads": 2, "num_hidden_layers": 2, "vocab_size": 32000}
    | {"max_position_embeddings": 2**20},
    "vit": {"model_type": "vit", "num_hidden_layers": 1, "image_size": 32},
    "8b": LLAMA_8B | {"max_position_embeddings": 131072},
}


@pytest.fixture(scope="module", autouse=True)
def _configs(folder):  # noqa: F811
    for name, config in CONFIGS.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))


@pytest.fixture
def ask(tightfit):  # noqa: F811
    def answer(line, status=0):
        result = tightfit(line, "--json")
        assert result.exit_code == status, result.stderr
        return json.loads(result.stdout)

    return answer


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("plan --gpu h1000", "Did you mean h100? Choose from t4, "),
        ("plan --gpu h100 --device cpu", "Leave one of them out"),
        ("plan --gpu L4 --total 48GiB", "48GiB is more than the 24 GB that one l4 has"),
        ("plan --gpu t4 --dtype bf16", "Give --dtype float16"),
        ("run --dtype int4", "Choose from float32, bfloat16, float16"),
        ("compare --optimizer lion", "--optimizer 'lion' is not known"),
        ("run --accumulate 4 --step-in-backward", "--accumulate 4 cannot go with"),
        ("run --lora 8", "LoRA of rank 8 cannot be added to transformer"),
        ("plan hf:tiny --lora-dropout 0.1", "--lora-dropout 0.1 needs adapters to train"),
        ("plan hf:tiny --lora 8 --lora-dropout 1", "Give a probability from 0 to below 1"),
        ("plan hf:tiny --lora 8 --lora-dropout nan", "Give a probability from 0 to below 1"),
        ("plan hf:tiny --quantize nf4", "--quantize nf4 needs adapters to train"),
        ("plan hf:tiny --lora 8 --quantize int8", "Choose from nf4"),
        ("plan --lora 8 --quantize nf4 --gpu h100 --gpus 2", "or use --shard ddp"),
        ("plan hf:tiny --find width --gpu h100", "Choose from length, batch"),
        ("plan hf:tiny --find length", "Give --total"),
        ("plan hf:tiny --find length --gpu h100 --budget 50%", "and no budget"),
        ("plan hf:tiny --find length --gpu h100 --length 9", "what --length 9 fixes"),
        ("plan hf:tiny --find batch --gpu h100 --batch-size 2", "what --batch-size 2 fixes"),
        ("plan unet --find batch --gpu h100", "unet brings its own"),
        ("plan hf:vit --find length --gpu h100", "Use --find batch"),
        ("plan --gpu h100 --gpus 0", "Give from 1 to 1,024 cards"),
        ("plan --gpu h100 --shard ddp", "Give --gpus"),
        ("plan --gpus 8", "Give --gpu, such as"),
        ("plan --gpu h100 --gpus 8 --shard zero", "Choose from fsdp, ddp"),
        ("plan --gpu h100 --gpus 8 --shard ddp --step-in-backward", "cannot go with --shard ddp"),
        ("plan hf:tiny --gpu t4 --gpus 2 --dtype bf16", "Give --dtype float16"),
    ],
)
def test_bad_input_exits_with_2_and_its_remedy(ask, line, cause):
    assert cause in ask(line, status=2)["error"]["message"]


def test_lora_asks_for_peft(ask, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install peft" in ask("plan hf:tiny --lora 4", status=2)["error"]["message"]


@pytest.mark.parametrize(
    "options",
    [
        "--budget 70% --accumulate 2 --optimizer adamw",
        "--budget min --step-in-backward",
        "--total 3MiB --accumulate 3",
        "--total 2MiB --optimizer sgd-momentum --dtype bfloat16",
    ],
)
@pytest.mark.slow_after(2)
def test_run_holds_what_plan_predicts_for_the_same_job(ask, options):
    line = f"net.py:plain --spec whole.yaml {options}"
    planned, ran = ask(f"plan {line}"), ask(f"run {line} --steps 2")
    assert planned["training"] == ran["training"]
    assert planned["predicted_peak"] == ran["report"]["predicted_peak"]
    assert 0.9 * ran["predicted_peak"] <= ran["tightfit"]["peak"] <= ran["budget"]
    assert ran["gradients"]["matches"]
    assert ran["losses"][1] <= ran["losses"][0]
    footprint = planned["report"]["footprint"]
    assert (footprint["accumulated"] > 0) == ("accumulate" in options)
    assert (footprint["gradients"] == 0) == ("in-backward" in options)


@pytest.mark.slow
def test_compare_gives_each_peer_the_same_job(ask):
    line = "hf:tiny --spec eager.yaml --lora 4 --budget 100% --steps 1 --length 64"
    once, twice = ask(f"compare {line} --step-in-backward"), ask(f"compare {line} --accumulate 2")
    assert twice["eager"]["flops"] == 2 * once["eager"]["flops"] == twice["peers"][0]["flops"]


@pytest.fixture
def dry_runs(monkeypatch):
    """A list that grows by one with each dry run, which starts its traces anew."""
    runs, reset = [], torch.compiler.reset
    monkeypatch.setattr(torch.compiler, "reset", lambda: runs.append(reset()))
    return runs


def test_plan_finds_a_whole_graphs_floor_in_the_one_trace(ask, dry_runs):
    found = ask("plan net.py:plain --spec whole.yaml --budget 100%")
    assert len(dry_runs) == 1
    assert found["floor"] == ask("plan net.py:plain --spec whole.yaml --budget min")["budget"]
    assert found["floor"] < found["predicted_peak"]


def test_the_floor_of_a_chain_is_the_chains_own_under_min_too(ask):
    line = "plan net.py:plain --spec eager.yaml --budget"
    loose, lowest = ask(f"{line} 100%"), ask(f"{line} min")
    assert loose["floor"] == lowest["floor"] == lowest["budget"] < loose["predicted_peak"]
    assert len(lowest["report"]["chain"]) >= 4


DEEP = "plan hf:deep --spec eager.yaml --gpu h100 --total 160MiB --length 128"


def test_one_dry_run_finds_a_chains_largest_batch(ask, dry_runs):
    found = ask(f"{DEEP} --find batch")
    *smaller, last = found["found"]["costs"]
    assert len(dry_runs) == 1
    assert len(found["report"]["chain"]) >= 12
    assert last["size"] == found["found"]["batch"]
    assert smaller[0]["recomputed"] < last["recomputed"]
    # Most blocks run their forward again, which the cost of each graph's own plan leaves out.
    assert smaller[0]["cost"] < 1.25 < last["cost"]


@pytest.mark.slow
def test_a_plan_of_the_size_found_for_a_chain_agrees_and_a_larger_one_does_not_fit(ask):
    found = ask(f"{DEEP} --find batch")
    size = found["found"]["batch"]
    assert ask(f"{DEEP} --batch-size {size}")["floor"] < 1.03 * found["floor"]
    assert ask(f"{DEEP} --batch-size {int(1.1 * size) + 1}", status=1)["broken"]


@pytest.mark.parametrize("workload", ["broken", "plain"])
@pytest.mark.slow_after(1)
def test_a_budgets_floor_covers_accumulated_gradients_and_a_totals_does_not(ask, workload):
    line = f"plan net.py:{workload} --spec eager.yaml --accumulate 2"
    budget, total = ask(f"{line} --budget min"), ask(f"{line} --total 1GiB")
    assert budget["floor"] - total["floor"] == total["report"]["footprint"]["accumulated"] > 0


@pytest.mark.slow
def test_find_reaches_further_with_offload_at_the_speed_of_the_cards_link(ask, folder):  # noqa: F811
    lengths = {}
    for mode, host in ("never", ""), ("auto", ", host_budget: 64GiB"):
        remat = f"{{offload: {mode}, max_recompute: 1{host}}}"
        (folder / "far.yaml").write_text(f"remat: {remat}\ncompile: {{compiler: eager}}\n")
        found = ask("plan hf:wide --spec far.yaml --gpu a10 --total 3GiB --lora 4 --find length")
        lengths[mode] = found["found"]["length"]
    assert lengths["auto"] > 1.2 * lengths["never"]
    assert found["report"]["graphs"][0]["offload"]["link_speed"] == 0.6 * GPUS["a10"].link


def test_a_card_gives_the_total_and_every_layer_counts(ask):
    found = ask("plan hf:deep --spec eager.yaml --gpu RTX-4090 --lora 2 --dtype bf16 --length 16")
    footprint, links = found["report"]["footprint"], found["report"]["chain"]
    assert (found["gpu"], found["device"]) == ("rtx4090", "cuda")
    assert 22 * 2**30 < footprint["total"] == GPUS["rtx4090"].total < 24 * 2**30
    adapters = 12 * 2 * (4 * (64 + 64) + 3 * (64 + 128)) * 4
    assert footprint["gradients"] == adapters
    assert footprint["state"] == 2 * adapters + 12 * 7 * 2 * 4  # with a count of steps for each
    assert sum(".layers." in link["name"] for link in links) == 12


def test_a_step_of_several_graphs_is_planned_for_a_card_too(ask):
    found = ask("plan net.py:broken --spec whole.yaml --gpu a100 --budget 90%")
    assert [graph["device"] for graph in found["report"]["graphs"]] == ["cuda", "cuda"]
    assert found["floor"] < found["predicted_peak"] <= found["budget"]


@pytest.mark.slow
def test_the_batch_that_is_found_fits_and_a_larger_one_does_not(ask):
    line = "plan hf:tiny --spec eager.yaml --gpu h100 --total 128MiB"
    found = ask(f"{line} --find batch")["found"]
    *smaller, last = found["costs"]
    assert (found["limit"], found["length"], last["size"]) == ("memory", 256, found["batch"])
    assert smaller[0]["recomputed"] < last["recomputed"]
    assert ask(f"{line} --batch-size {last['size']}")["predicted_peak"] == last["predicted_peak"]
    assert ask(f"{line} --batch-size {int(1.05 * last['size']) + 1}", status=1)["broken"]


@pytest.mark.slow
def test_a_size_is_found_for_this_machines_own_device(ask):
    line = "hf:tiny --spec eager.yaml --total 6MiB --optimizer adamw --length 128 --device cpu"
    found = ask(f"plan {line} --find batch")["found"]["batch"]
    assert ask(f"run {line} --batch-size {found}")["ok"]
    assert ask(f"plan {line} --batch-size {found + 1}", status=1)["broken"]


def test_a_length_that_the_model_limits_says_so(tightfit):  # noqa: F811
    result = tightfit("plan hf:tiny --spec eager.yaml --gpu h100 --find length")
    assert result.exit_code == 0
    assert re.search(r"longest length, 300, fits.*max_position_embeddings", result.stdout)


@pytest.mark.parametrize("model", ["tiny", "deep"])
def test_if_nothing_fits_the_status_is_1_and_the_cause_is_given(ask, model):
    line = f"plan hf:{model} --spec eager.yaml --gpu h100 --total 32MiB --find length"
    found = ask(line, status=1)
    assert (found["ok"], found["found"]["length"]) == (False, None)
    assert "AdamW's update needs" in found["broken"][0]


def trained(name, length, total):
    """The most that a fine-tuning script holds."""
    import peft
    import transformers

    from tightfit import apply

    torch.compiler.reset()
    before = torch.cuda.memory_allocated()
    config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
        ids = torch.randint(config.vocab_size, (1, length))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    apply(model, total=total, outputs=["loss"], optimizer=optimizer)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.cuda
@pytest.mark.slow
def test_the_length_that_is_found_trains_on_a_card(ask):
    line = "plan hf:wide --gpu h100 --total 2GiB --lora 8 --dtype bfloat16 --batch-size 1"
    found = ask(f"{line} --find length")
    footprint, length = found["report"]["footprint"], found["found"]["length"]
    total = footprint["total"] - footprint["total"] // 20  # A card that small keeps this back.
    assert found["floor"] > 0.8 * found["budget"]
    assert trained("wide", length, total) <= total - 44 * MIB


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_an_8b_llama_takes_over_32600_tokens_in_24_gib(folder):  # noqa: F811
    line = "--gpu h100 --total 24GiB --lora 32 --batch-size 1 --find length --json"
    at_exit = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    arguments = command("plan", "hf:8b", *line.split(), prelude=at_exit)
    output = subprocess.check_output(arguments, text=True, cwd=folder)
    assert json.JSONDecoder().raw_decode(output)[0]["found"]["length"] >= 32_600
    assert int(re.search(r"VmHWM:\s+(\d+) kB", output)[1]) < 2 * MIB


@pytest.mark.parametrize(("name", "reported"), [("rtx4090", 23.52), ("l4", 22.03), ("t4", 14.56)])
def test_a_cards_total_leaves_room_for_the_context_in_what_torch_reports(name, reported):
    assert 0.5 <= reported - GPUS[name].total / 2**30 <= 1
