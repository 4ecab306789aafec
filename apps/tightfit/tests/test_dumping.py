import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import tightfit
import tightfit_regional
from tightfit._stages.dumping import Drawing
from tightfit_graph import load_inputs
from tightfit_measure import peak
from tightfit_regional import Compiler


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def chain(x):
    for _ in range(6):
        x = nn.functional.dropout(x.sin(), 0.5)
    return x.sum()


def rerun(folder):
    return runpy.run_path(str(folder / "graph.py"))["forward"](*load_inputs(folder))


def test_a_dumped_backward_gives_the_steps_gradient(tmp_path):
    spec = {"graph": {"dump": tmp_path, "dump_inputs": True}, "compile": {"compiler": "eager"}}
    x = torch.randn(256, 256, requires_grad=True)
    tightfit.compile(chain, spec, budget="min")(x).backward()
    assert torch.equal(rerun(tmp_path / "0" / "backward")[0], x.grad)
    for role in ("joint", "forward"):
        assert rerun(tmp_path / "0" / role)[0].shape == ()
    for role in ("joint", "backward"):
        assert "recomputed" in (tmp_path / "0" / role / "graph.dot").read_text()


def test_inference_is_dumped_and_values_only_on_request(tmp_path):
    spec = {"graph": {"dump": tmp_path}, "compile": {"compiler": "eager"}}
    tightfit.compile(chain, spec)(torch.ones(4))
    files = {path.name for path in (tmp_path / "0" / "inference").iterdir()}
    assert files == {"graph.py", "graph.dot", "inputs.json"}


def test_the_draw_compiler_draws_each_graph(tmp_path):
    drawing = tightfit_regional.compiler("draw", folder=tmp_path, format="dot")
    assert isinstance(drawing, Drawing)
    x = torch.randn(4, requires_grad=True)
    tightfit.compile(lambda x: x.sin().sum(), {"compile": {"compiler": drawing}})(x).backward()
    assert torch.equal(x.grad, x.cos())
    assert len(list(tmp_path.glob("0/*/graph.dot"))) == 3


class Vandal(Compiler):
    def compile(self, graph, inputs, role):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.exp.default
        raise KeyError("no lowering")


def test_a_crash_leaves_the_graph_as_it_was_given():
    step = tightfit.compile(lambda x: x.sin(), {"compile": {"compiler": Vandal()}})
    with pytest.raises(Exception, match="crashed on the forward graph: KeyError") as caught:
        step(torch.ones(3, requires_grad=True))
    folder = Path(re.search(r"run (\S+)", str(caught.value))[1]).parent
    assert torch.equal(rerun(folder)[0], load_inputs(folder)[0].sin())


@pytest.fixture
def reproduction():
    spec = {"compile": {"inductor_configs": {"cpu_backend": "no_such_backend"}}}
    with pytest.raises(Exception, match=r"crashed.*no_such_backend") as caught:
        tightfit.compile(lambda x: x.relu() + 1, spec)(torch.ones(3, requires_grad=True))
    return re.search(r"run (\S+reproduce\.py)", str(caught.value))[1]


def test_the_reproduction_repeats_a_crash_in_inductor(reproduction):
    with pytest.raises(Exception, match="KeyError: 'no_such_backend'"):
        runpy.run_path(reproduction)


@pytest.mark.slow
def test_it_repeats_in_a_new_process_too(reproduction):
    done = subprocess.run([sys.executable, reproduction], capture_output=True, text=True)
    assert done.returncode
    assert "KeyError: 'no_such_backend'" in done.stderr


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return self.gate(x) * self.up(x)


def regional(*modules):
    return {"compile": {"compiler": "regional", "regions": [{"modules": list(modules)}]}}


def test_regions_from_a_spec_hold_the_budget():
    model, x = nn.Sequential(*(Gated() for _ in range(6))), torch.randn(1024, 64)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    step = tightfit.compile(lambda x: model(x).sum(), regional("[0-9]"), budget="60%")
    step(x).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))
    model.zero_grad()
    assert peak(lambda: step(x).backward()) <= tightfit.report(step).budget


def test_a_region_that_matches_nothing_is_a_spec_error():
    step = tightfit.compile(Gated(), regional("gat"))
    with pytest.raises(tightfit.SpecError, match=r"'gat'.*Nearest: gate"):
        step(torch.ones(2, 64))
