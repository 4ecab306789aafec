"""`tightfit plan --offload`."""

import json

import pytest
from test_cli import LLAMA_8B, folder, tightfit  # noqa: F401
from test_cli_jobs import TINY, ask  # noqa: F401

pytest.importorskip("transformers")
WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
CONFIGS = {
    "large": TINY | WIDE | {"num_hidden_layers": 12},
    "llama-8b": LLAMA_8B | {"max_position_embeddings": 131072},
    "llama-70b": LLAMA_8B | LLAMA_70B | {"num_attention_heads": 64},
}
SMALL = "plan hf:large --gpu rtx4090 --dtype bfloat16 --batch-size 1 --length 128"
LARGE = "--gpu rtx4090 --dtype bfloat16 --batch-size 1 --offload"


@pytest.fixture(scope="module", autouse=True)
def _configs(folder):  # noqa: F811
    for name, config in CONFIGS.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))


def test_it_gives_the_hosts_memory_and_the_bytes_that_an_update_moves(ask):  # noqa: F811
    report = ask(f"{SMALL} --total 1200MiB --offload --accumulate 3")["report"]
    away, footprint = report["offloaded"], report["footprint"]
    assert away["weights"] + footprint["parameters"] == report["parameter_bytes"]
    assert (away["gradients"], away["micro_batches"]) == (away["weights"], 3)
    assert away["state"] == pytest.approx(2 * away["weights"], rel=1e-3)
    # Each step fetches the weights twice, each later one the gradients, and the update all four.
    assert away["fetched"] - 3 * away["parked"] == pytest.approx(12 * away["weights"], rel=0.02)
    assert away["sent"] - 3 * away["parked"] == pytest.approx(6 * away["weights"], rel=0.02)
    assert 0 < away["waiting_seconds"] < away["copying_seconds"]


@pytest.mark.slow
def test_a_refusal_names_offload_and_a_total_that_holds_the_job_moves_nothing(ask):  # noqa: F811
    assert 'offload="auto"' in ask(f"{SMALL} --total 1200MiB", 1)["broken"][0]
    assert ask(f"{SMALL} --offload")["report"]["offloaded"] is None
    (refusal,) = ask(f"{SMALL} --total 160MiB --offload", 1)["broken"]
    assert "This job needs" in refusal


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("plan hf:large --offload", "needs the memory of the whole device"),
        ("plan hf:large --offload --gpu h100 --gpus 2", "only in a job of one process"),
        ("plan hf:large --offload --gpu h100 --find length", "Plan one size"),
    ],
)
def test_what_it_cannot_go_with_is_refused(line, cause, ask):  # noqa: F811
    assert cause in ask(line, 2)["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", ["hf:llama-8b --total 8GiB", "hf:llama-70b --total 12GiB --lora 16 --quantize nf4"]
)
def test_a_large_llama_trains_on_a_small_card(job, ask):  # noqa: F811
    found = ask(f"plan {job} {LARGE} --length 2048")
    assert found["device_peak"] < found["report"]["footprint"]["total"]
    assert found["report"]["offloaded"]["weights"] > found["report"]["footprint"]["total"]


@pytest.mark.slow
def test_by_the_cost_model_a_long_row_hides_most_of_the_copying(ask):  # noqa: F811
    away = ask(f"plan hf:llama-8b {LARGE} --length 16384")["report"]["offloaded"]
    assert away["fitting_seconds"] >= 0.7 * away["seconds"]
