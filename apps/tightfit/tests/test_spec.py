import json
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import pydantic
import pytest

from tightfit._budget import Budget
from tightfit._spec import values as _spec_values
from tightfit._spec.model import PipelineSpec, SpecError, load_spec

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").glob("*.yaml"))


def test_every_key_is_optional():
    assert load_spec(None) == load_spec({}) == load_spec({"remat": None}) == PipelineSpec()
    assert load_spec(None).model_dump(mode="json") == {
        "version": 1,
        "graph": {"dump": None, "dump_inputs": False},
        "remat": {
            "policy": "peak",
            "budget": None,
            "total": None,
            "blocks": "auto",
            "max_recompute": 2.0,
            "effort": 1.0,
            "split_loss": True,
            "tile": True,
            "offload": "never",
            "run_once": [],
            "cost": "roofline",
            "regather": "auto",
        },
        "compile": {"compiler": "inductor", "inductor_configs": {}},
        "runtime": {"kind": "direct"},
    }


def test_a_spec_is_frozen():
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        load_spec(None).remat.effort = 2


@pytest.mark.parametrize(
    "source",
    [*EXAMPLES, None, {"graph": {"dump": "out"}, "remat": {"policy": "save_all"}}],
    ids=str,
)
def test_a_spec_round_trips_through_json(source):
    spec = load_spec(source)
    assert load_spec(json.loads(json.dumps(spec.model_dump(mode="json")))) == spec


def test_keys_and_names_take_any_letter_case_but_inductors_keys_are_kept():
    spec = load_spec(
        {
            "Remat": {"POLICY": "Min-Cut", "Saved-Ratio": "0.5", "solver": "ILP", "cost": "FLOPs"},
            "compile": {"inductor_configs": {"Odd-Key": "Value"}},
            "runtime": {"kind": "Graph Tree"},
        }
    )
    assert (spec.remat.policy, spec.remat.saved_ratio) == ("min_cut", 0.5)
    assert (spec.remat.solver, spec.remat.cost, spec.runtime.kind) == ("ilp", "flops", "graph_tree")
    assert spec.compile.inductor_configs == {"Odd-Key": "Value"}


@pytest.mark.parametrize("load_first", [False, True])
def test_a_budget_argument_replaces_the_budget_and_nothing_else(load_first):
    source = {"remat": {"Budget": "auto", "reserve": "1GiB", "effort": 3}, "graph": {"dump": "x"}}
    source = load_spec(source) if load_first else source
    spec = load_spec(source, budget="2GiB")
    assert (spec.remat.budget, spec.remat.reserve) == (Budget("bytes", 2**31), 0)
    assert (spec.remat.effort, spec.graph.dump) == (3, Path("x"))
    assert load_spec(source, budget="auto").remat.reserve == 2**30


def test_an_object_stands_in_for_a_stage_and_may_read_any_key():
    policy, solver, compiler = object(), lambda: None, object()
    source = {
        "remat": {"policy": policy, "solver": solver, "saved_ratio": 0.5},
        "compile": {"compiler": compiler},
    }
    spec = load_spec(load_spec(source), budget="min")
    assert spec.remat.policy is policy
    assert spec.remat.solver is solver
    assert spec.compile.compiler is compiler


def test_an_installed_stage_is_accepted_by_name_without_being_loaded(monkeypatch):
    point = EntryPoint("MyPolicy", "module_that_does_not_exist:Policy", "tightfit.policies")
    monkeypatch.setattr(_spec_values, "entry_points", lambda group: EntryPoints([point]))
    assert load_spec({"remat": {"policy": "mypolicy"}}, budget="1GB").remat.policy == "MyPolicy"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"remat": {"budgt": "1GiB"}}, "remat.budgt: unknown key. Did you mean 'budget'"),
        ({"budget": "1GiB"}, "Move it to remat.budget"),
        ({"remat": {"compilr": "eager"}}, "Did you mean 'compile.compiler'"),
        ({"remat": {"recompute_views": True}}, "unknown key"),
        ({"remat": {"effort": 1, "Effort": 2}}, "remat.effort: duplicate key"),
        ({"remat": {"policy": "peek"}}, "Did you mean 'peak'.*tightfit.policies"),
        ({"remat": {"policy": "min_cut", "solver": "gredy"}}, "Did you mean 'greedy'"),
        ({"remat": {"policy": 3}}, "3 is not an installed policy"),
        ({"compile": {"compiler": "os:system"}}, "not an installed compiler"),
        ({"remat": {"cost": "time"}}, "Choose from roofline, flops, profile"),
        ({"remat": {"budget": 0.5}}, "remat.budget: 0.5 is ambiguous"),
        ({"remat": {"max_recompute": 0.5}}, "0.5 is out of range: it must be at least 1"),
        ({"remat": {"max_recompute": True}}, "must be a number"),
        ({"remat": {"max_recompute": float("inf")}}, "finite"),
        ({"remat": {"effort": 0}}, "must be above 0"),
        ({"remat": {"policy": "min_cut", "saved_ratio": 2}}, "at most 1"),
        ({"remat": {"saved_ratio": 1.0}}, "'peak' does not use it.*'min_cut'"),
        ({"remat": {"policy": "min_cut", "budget": "1GiB"}}, "'min_cut' does not use it.*'peak'"),
        ({"remat": {"policy": "save_all", "cost": "flops"}}, "'peak' or 'min_cut'"),
        ({"remat": {"budget": "1GiB", "reserve": "1MiB"}}, "only to 'budget: auto'"),
        ({"compile": {"regions": [{"ops": "mm"}]}}, "'inductor' does not use it.*'regional'"),
        ({"compile": {"compiler": "eager", "inductor_configs": {}}}, "'eager' does not use it"),
        ({"compile": {"compiler": "regional", "regions": [{}]}}, r"regions\[0\]: .*nothing"),
        ({"compile": {"compiler": "regional", "regions": "mlp"}}, "must be a list"),
        ({"compile": "eager"}, "compile: 'eager' must be a set of 'key: value' lines"),
        ({"graph": {"dump": ""}}, "not a path"),
        ({"version": 2, "future": {}}, "^version: 2 .*upgrade tightfit.$"),
        (2**30, "a budget goes in budget="),
        ("6GiB", "no such file.*budget='6GiB'"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(source, message):
    with pytest.raises(SpecError, match=message):
        load_spec(source)


def test_a_bad_budget_argument_is_a_spec_error():
    with pytest.raises(SpecError, match="ambiguous"):
        load_spec(None, budget=6)
    with pytest.raises(SpecError, match="'save_all' does not use it"):
        load_spec({"remat": {"policy": "save_all"}}, budget="1GiB")


@pytest.mark.parametrize("huge", ["x" * 500_000, "x " * 250_000], ids=["one word", "many"])
def test_a_message_never_echoes_a_huge_value(huge):
    sections = [{key: huge} for key in ("budget", "policy", "effort")] + [{huge: 1}]
    for spec in [{"graph": {"dump": f"{huge}\0"}}, *({"remat": each} for each in sections)]:
        with pytest.raises(SpecError) as refusal:
            load_spec(spec)
        assert len(str(refusal.value)) <= 2000
