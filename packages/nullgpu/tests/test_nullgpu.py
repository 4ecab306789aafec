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
    ("devices", "null", "passed"),
    [(0, None, 0), (1, "0", 1), (1, "1", 2), (1, None, 3), (2, "0", 2)],
)
def test_each_test_runs_only_where_its_device_is(pytester, monkeypatch, devices, null, passed):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: devices)
    monkeypatch.delenv(_command.RUNNING, raising=False)
    if null:
        monkeypatch.setenv(_command.RUNNING, "1")
        monkeypatch.setenv(_command.VALUES, null)
    marks = ["cuda", "card", "cuda(count=2)", "card\n@pytest.mark.physical('times')"]
    tests = (f"@pytest.mark.{mark}\ndef test_{i}(): pass" for i, mark in enumerate(marks))
    pytester.makepyfile("\n".join(["import pytest", *tests]))
    pytester.runpytest("--strict-markers").assert_outcomes(passed=passed, skipped=4 - passed)


@pytest.mark.parametrize(("name", "given"), [("NULL_GPU_SM", "8.9"), (_command.VALUES, "yes")])
def test_a_setting_that_is_not_known_is_refused(monkeypatch, name, given):
    monkeypatch.setenv(name, given)
    monkeypatch.setattr(sys, "argv", ["nullgpu", "script.py"])
    with pytest.raises(SystemExit, match=f"{name} is '{given}'. Set it to one of"):
        _command.main()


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
print(*torch.cuda.get_device_capability(1))
held.clone()"""
    command = [sys.executable, "-c", "from tightfit_nullgpu._command import main; main()"]
    cards = {"NULL_GPU_MIB": "100", "NULL_GPU_COUNT": "3", "NULL_GPU_SM": "89", "LD_PRELOAD": ""}
    done = subprocess.run(
        [*command, "-c", script], env=os.environ | cards, capture_output=True, text=True
    )
    assert done.stdout.split() == ["40", "100", "8", "9"]
    assert "OutOfMemoryError" in done.stderr
