"""Runs checks on two gloo ranks, which meet through a file and talk over loopback."""

import datetime
import importlib
import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def launch(folder, checks, seconds):
    """For each `module:function` that finished, a list of what went wrong on each rank."""
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "WORLD_SIZE": "2"}
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, str(folder), str(seconds), *checks],
            env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(2)
    ]
    deadline = time.monotonic() + seconds
    try:
        codes = [worker.wait(max(deadline - time.monotonic(), 0)) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert codes == [0, 0]
    outcomes = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]
    return {check: [each[check] for each in outcomes if each[check]] for check in checks}


def work(folder, seconds, *checks):
    import torch
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(Path(folder, "store")), 2),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=float(seconds) / 3),
    )
    outcomes = {}
    for check in checks:
        module, name = check.split(":")
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name)(rank)
            outcomes[check] = None
        except Exception:
            outcomes[check] = f"On rank {rank}: {traceback.format_exc(-6)}"
            print(check, outcomes[check], file=sys.stderr)
        dist.monitored_barrier(timeout=datetime.timedelta(seconds=60))  # One rank may be stuck.
    Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    work(*sys.argv[1:])
