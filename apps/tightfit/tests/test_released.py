"""What programs and stored files of earlier releases rely on is still there."""

import importlib
import json
import pickle
import runpy
import subprocess
import sys
from types import ModuleType

import pytest
import surface
import torch
from stack import Stack, compiled, rows

import tightfit
from tightfit_graph import load_inputs

STORED = surface.RECORD.parent


def test_no_export_argument_flag_or_key_is_gone_or_has_moved():
    assert set(surface.RECORD.read_text().splitlines()) - set(surface.lines()) == set()


@pytest.mark.parametrize("package", surface.PACKAGES)
def test_no_folder_hides_an_export(package):
    module = importlib.import_module(package)
    assert not [name for name in module.__all__ if isinstance(getattr(module, name), ModuleType)]


def test_a_stored_spec_opens_without_torch_and_equals_its_pickle():
    program = f"""import sys, tightfit
from tightfit._spec import load_spec
print(load_spec({str(STORED / "spec.yaml")!r}).model_dump_json(), "torch" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    pickled = pickle.loads((STORED / "objects.pickle").read_bytes())["spec"]
    assert printed.strip() == f"{pickled.model_dump_json()} False"
    assert (str(pickled.remat.budget), pickled.remat.reserve) == ("auto", 2 * 2**30)


def test_stored_pickles_load():
    stored = pickle.loads((STORED / "objects.pickle").read_bytes())
    assert type(stored["partitioner"]) is type(tightfit.partitioner())
    assert (type(stored["error"]), stored["error"].floor) == (tightfit.BudgetError, 7)
    assert "Predicted peak" in str(stored["report"])


def test_a_stored_dump_runs():
    forward = runpy.run_path(str(STORED / "dump/graph.py"))["forward"]
    torch.testing.assert_close(
        forward(*load_inputs(STORED / "dump"))[0], torch.arange(4.0).sin().sum()
    )


def test_a_report_has_every_field_of_a_stored_one(fresh):
    def paths(value, path=""):
        if isinstance(value, dict):
            return {path}.union(*(paths(item, f"{path}.{key}") for key, item in value.items()))
        items = value if isinstance(value, list) else []
        return {path}.union(*(paths(item, path) for item in items))

    step = compiled(Stack(1), "min")
    step(rows())
    stored, now = json.loads((STORED / "report.json").read_text()), tightfit.report(step).to_json()
    assert paths(stored) <= paths(json.loads(now))
    assert json.loads(now)["version"] == stored["version"]


@pytest.mark.usefixtures("fresh")
def test_a_stored_applied_model_keeps_its_budget_and_can_be_given_back():
    model = torch.load(STORED / "applied.pt", weights_only=False)
    model(torch.ones(4, 2)).sum().backward()
    assert tightfit.report(model).budget == 2**20
    tightfit.remove(model)
    assert b"tightfit" not in pickle.dumps(model)
