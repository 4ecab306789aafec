"""What users stored with earlier releases still opens."""

import json
import pickle
import pickletools
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from pretrained import labelled, language_model
from stack import EAGER, Stack, compiled, rows

import tightfit
from tightfit_graph import load_inputs

STORED = Path(__file__).with_name("released")


def test_a_stored_spec_opens_whole_and_without_torch():
    program = f"""import sys
from tightfit._spec.model import load_spec
print(load_spec({str(STORED / "spec.yaml")!r}).model_dump_json(exclude_unset=True))
sys.exit("torch" in sys.modules)"""
    read = json.loads(subprocess.check_output([sys.executable, "-c", program], text=True))
    written = yaml.safe_load((STORED / "spec.yaml").read_text())
    assert {key: set(part) for key, part in written.items() if key != "version"} == {
        key: set(part) for key, part in read.items() if key != "version"
    }
    assert (read["remat"]["budget"], read["remat"]["reserve"]) == ("auto", "2GiB")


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


def saved(model):
    """The model after a round trip, and the names of ours in its pickle."""
    data = pickle.dumps(model, protocol=2)
    names = {arg for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    return pickle.loads(data), {name for name in names if name.startswith("tightfit")}


@pytest.mark.usefixtures("fresh")
def test_a_model_is_saved_with_one_public_name_and_its_spec_as_data():
    remat = {"budget": "auto", "reserve": "512B", "max_sizes": {"input_ids": [2, None]}}
    model, spec = language_model(), EAGER | {"remat": remat}
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()  # That hook cannot be pickled.
    tightfit.apply(model, spec)
    loss = model(**labelled(2, 8)).loss
    loaded, names = saved(model)
    assert names == {"tightfit restore"}
    assert loaded._tightfit_applied.recipe == model._tightfit_applied.recipe
    torch.testing.assert_close(loaded(**labelled(2, 8)).loss, loss)
    assert tightfit.report(loaded).graphs

    loaded, names = saved(tightfit.compile(Stack(1), EAGER, budget="1GiB"))
    loaded(rows(4))
    assert (names, tightfit.report(loaded).budget) == ({"tightfit restore"}, 2**30)


def test_a_model_from_a_newer_release_is_refused():
    with pytest.raises(ValueError, match=r"format 2.*Upgrade tightfit"):
        tightfit.restore(Stack(1), {"version": 2})
