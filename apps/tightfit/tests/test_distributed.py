"""Two real ranks. One launch serves many checks, each of which is a subtest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import LOOPBACK, launch

ROOT = Path(__file__).parents[3]
QUICK = (
    "gather_checks:always_holds_one_weight_at_a_time",
    "gather_checks:a_rank_that_cannot_fit_stops_the_others",
    "gather_checks:different_models_are_an_error_on_every_rank",
    "engine_checks:ddp_buckets_share_one_budget",
    "engine_checks:ddp_accumulates_in_segments",
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the meter needs glibc")


def checks_in(module):
    source = Path(__file__).with_name(f"{module}.py").read_text()
    return [f"{module}:{name}" for name in re.findall(r"^def ([a-z]\w*)\(rank\)", source, re.M)]


def run(checks, folder, subtests, seconds):
    for check, failures in launch(folder, checks, seconds).items():
        with subtests.test(check):
            assert not failures, "\n".join(failures)


def test_sharded_and_replicated_training(tmp_path, subtests):
    run(QUICK, tmp_path, subtests, seconds=300)


@pytest.mark.slow
@pytest.mark.parametrize("module", ["gather_checks", "engine_checks", "parallel_checks"])
def test_the_longer_checks(module, tmp_path, subtests):
    run([check for check in checks_in(module) if check not in QUICK], tmp_path, subtests, 900)


@pytest.mark.slow
@pytest.mark.card
def test_context_parallelism(tmp_path, subtests):
    run(checks_in("context_checks"), tmp_path, subtests, seconds=900)


@pytest.mark.deepspeed
def test_deepspeed(tmp_path, subtests):
    run(checks_in("deepspeed_checks"), tmp_path, subtests, seconds=900)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        pytest.param("accelerate", "--total 32MiB --compiler eager", marks=pytest.mark.slow),
        pytest.param("dtensor", "", marks=pytest.mark.slow),
        pytest.param("zero3", "", marks=pytest.mark.deepspeed),
    ],
)
def test_an_example_runs_under_torchrun(name, arguments, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done = subprocess.run(
        [*torchrun, *options, ROOT / "examples" / f"train_{name}.py", *arguments.split()],
        env=os.environ | LOOPBACK | {"DS_ACCELERATOR": "cpu"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0]
    peak, budget = re.search(r"planned (\d+) of (\d+) bytes", done.stdout).groups()
    assert 0 < int(peak) <= int(budget)


def test_the_manual_shows_lines_of_each_example():
    page = (ROOT / "docs" / "distributed.md").read_text()
    shown = re.findall(r"```python\n([^`]*)```\s+```sh\n[^`]*?torchrun [^\n]* (\S+\.py)", page)
    assert {Path(path).name for _, path in shown} == {p.name for p in ROOT.glob("examples/train_*")}
    for code, path in shown:
        assert set(code.splitlines()) <= set((ROOT / path).read_text().splitlines())
