"""Planning for one card of a node that is not here."""

import json
import runpy

import pytest
import torch
import torch.distributed as dist
import transformers
from sharded_models import ATEN, sharded
from test_cli import folder, tightfit  # noqa: F401
from test_cli_jobs import _configs, ask  # noqa: F401
from torch.distributed.fsdp import MixedPrecisionPolicy

from tightfit import apply
from tightfit_step import NCCL_MARGIN

PLAN = "plan hf:deep --spec eager.yaml --gpu h100 --dtype bf16 --batch-size 1"
WEIGHTS = 12 * (4 * 64 * 64 + 3 * 64 * 128 + 2 * 64) + 2 * 64 * 64 + 64


@pytest.mark.parametrize(
    ("options", "shard", "parameters", "other"),
    [
        ("--gpus 8", "fsdp", 4 * WEIGHTS // 8, 0),
        ("--gpus 8 --shard fsdp --accumulate 2", "fsdp", 4 * WEIGHTS // 8, 2 * WEIGHTS),
        ("--gpus 8 --shard ddp", "ddp", 2 * WEIGHTS, 2 * WEIGHTS),
        ("--gpus 1 --shard fsdp", None, 2 * WEIGHTS, 0),
    ],
)
@pytest.mark.slow
def test_a_card_holds_its_share_and_what_the_engine_keeps(ask, options, shard, parameters, other):  # noqa: F811
    found = ask(f"{PLAN} --total 8GiB {options}")
    footprint = found["report"]["footprint"]
    assert found["node"]["shard"] == shard
    assert footprint["parameters"] == found["report"]["parameter_bytes"] == parameters
    assert (footprint["gradients"], footprint["other"]) == (parameters, other)
    assert footprint["margin"] // NCCL_MARGIN == (shard is not None)
    assert not dist.is_initialized()


def test_a_card_of_four_holds_a_quarter_of_the_weights(ask):  # noqa: F811
    found = ask("plan net.py:plain --spec eager.yaml --gpu h100 --gpus 4 --budget min")
    whole = runpy.run_path("net.py")["plain"]()[0]
    shards = sum(x.chunk(4)[0].nbytes for x in whole.parameters())
    assert found["report"]["footprint"]["parameters"] == shards
    assert found["report"]["engine_bytes"] > 0


@pytest.mark.slow
def test_a_total_must_hold_nccls_margin_and_the_assumptions_are_shown(tightfit):  # noqa: F811
    result = tightfit("plan hf:tiny --spec eager.yaml --gpu h100 --gpus 4 --total 1GiB --length 16")
    assert result.exit_code == 1
    for words in "4 cards", "FSDP2", "1.00 GiB in the total's margin", "DOES NOT FIT":
        assert words in result.stdout


@pytest.mark.slow
def test_the_batch_that_is_found_for_a_node_fits_and_a_larger_one_does_not(ask):  # noqa: F811
    line = "plan hf:deep --spec eager.yaml --gpu h100 --gpus 8 --total 1.2GiB --length 128"
    size = ask(f"{line} --find batch")["found"]["batch"]
    assert ask(f"{line} --batch-size {size}")["ok"]
    assert ask(f"{line} --batch-size {int(1.1 * size) + 1}", status=1)["broken"]


FIRST_STEP = pytest.mark.xfail(
    reason="plan gives the first step's floor, and later steps hold 7% less with one more plan",
    raises=AssertionError,
    strict=True,
)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("micro_batches", [1, pytest.param(2, marks=FIRST_STEP)])
def test_a_sharded_job_on_a_card_holds_what_plan_says(ask, folder, micro_batches):  # noqa: F811
    config = json.loads((folder / "wide" / "config.json").read_text()) | {"num_hidden_layers": 8}
    (folder / "node").mkdir(exist_ok=True)
    (folder / "node" / "config.json").write_text(json.dumps(config))
    line = "plan hf:node --spec eager.yaml --gpu h100 --gpus 8 --dtype bf16 --budget min"
    planned = ask(f"{line} --batch-size 2 --length 2048 --accumulate {micro_batches}")
    torch.compiler.reset()
    dist.init_process_group("fake", rank=0, world_size=8)
    try:
        held = trained("node", micro_batches)
    finally:
        dist.destroy_process_group()
    if held > 1.03 * planned["device_peak"]:
        pytest.fail(f"The job holds {held} bytes, and plan says {planned['device_peak']}.")
    assert held == pytest.approx(planned["device_peak"], rel=0.03)


def trained(name, micro_batches):
    """Returns the most that a later iteration holds, apart from cuBLAS's workspace."""
    config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        ids = torch.randint(config.vocab_size, (2, 2048))
    sharded(model, device="cuda", mp_policy=MixedPrecisionPolicy(*[torch.bfloat16] * 3))
    apply(model, ATEN, budget="min")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        for left in reversed(range(micro_batches)):
            model.set_requires_gradient_sync(not left)
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    lasting = 3 * sum(each.to_local().nbytes for each in model.parameters())
    return lasting + torch.cuda.max_memory_allocated() - before
