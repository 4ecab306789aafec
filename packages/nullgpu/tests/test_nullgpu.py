import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tightfit_nullgpu import _build, _command

pytest_plugins = ["pytester"]


def test_a_machine_with_no_cuda_build_of_torch_is_told_so(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(_build.sysconfig, "get_path", lambda _: tmp_path)
    monkeypatch.setattr(sys, "argv", ["nullgpu", "script.py"])
    with pytest.raises(SystemExit, match=str(_command.UNAVAILABLE)):
        _command.main()
    assert "no CUDA 13 build of torch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("devices", "is_null", "passed"), [(0, False, 0), (1, True, 1), (1, False, 2), (2, True, 2)]
)
def test_each_test_runs_only_where_its_device_is(pytester, monkeypatch, devices, is_null, passed):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: devices)
    monkeypatch.delenv(_command.RUNNING, raising=False)
    if is_null:
        monkeypatch.setenv(_command.RUNNING, "1")
    marks = ["cuda", "card", "cuda(count=2)"]
    tests = (f"@pytest.mark.{mark}\ndef test_{i}(): pass" for i, mark in enumerate(marks))
    pytester.makepyfile("\n".join(["import pytest", *tests]))
    pytester.runpytest("--strict-markers").assert_outcomes(passed=passed, skipped=3 - passed)


def test_no_product_code_asks_whether_its_gpu_is_null():
    root = Path(__file__).parents[3]
    sources = [path for path in root.glob("[ap]*/*/src/**/*.py") if "nullgpu" not in path.parts]
    assert sources
    assert [path for path in sources if _command.RUNNING in path.read_text()] == []


@pytest.mark.cuda
@pytest.mark.skipif(_command.RUNNING not in os.environ, reason="tests the stub itself")
def test_the_command_gives_a_script_cards_of_the_size_asked_for():
    script = """import torch
held = torch.empty(60 * 2**20, dtype=torch.uint8, device="cuda:2")
print(torch.cuda.mem_get_info(2)[0] >> 20, torch.cuda.mem_get_info(0)[0] >> 20)
held.clone()"""
    command = [sys.executable, "-c", "from tightfit_nullgpu._command import main; main()"]
    cards = {"NULL_GPU_MIB": "100", "NULL_GPU_COUNT": "3", "LD_PRELOAD": ""}
    done = subprocess.run(
        [*command, "-c", script], env=os.environ | cards, capture_output=True, text=True
    )
    assert done.stdout.split() == ["40", "100"]
    assert "OutOfMemoryError" in done.stderr
