"""`tightfit.apply` on two real ranks, in plain loops and under the trainers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import LOOPBACK
from test_distributed import checks_in, run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it needs gloo")]


def torchrun(*command, folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done = subprocess.run(
        [*launcher, *options, *command],
        env=os.environ | LOOPBACK,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_plain_loops(tmp_path, subtests):
    run(checks_in("one_line_checks"), tmp_path, subtests, seconds=900)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_the_trainers_give_the_plain_scripts_losses_and_weights(engine, tmp_path):
    script = Path(__file__).with_name("trainer_on_ranks.py")
    assert torchrun(script, engine, tmp_path, folder=tmp_path).count("is as without") == 6
