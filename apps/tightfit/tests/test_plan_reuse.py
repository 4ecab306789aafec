"""The plan cache, and the partitioner for stock pipelines with its own cache key."""

import gc
import pickle
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from stack import EAGER, Stack, around, compiled, gradients, plain, rows, training, unchained
from torch._dynamo.backends.common import aot_autograd
from torch.distributed._functional_collectives import all_reduce
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import tightfit
import tightfit_remat
from tightfit._backend import sharing
from tightfit._stages.build import code_version
from tightfit_measure import peak
from tightfit_partition import _cache as cache
from tightfit_regional import compiler

pytestmark = pytest.mark.usefixtures("fresh")


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"version": 9}', "swap", "[" * 200_000], ids=range(5)
)
@pytest.mark.slow_after(2)
def test_a_stored_plan_is_reused_unless_it_is_damaged(tmp_path, monkeypatch, damage):
    monkeypatch.setattr("tightfit_partition._torch.cache_dir", lambda: tmp_path)
    planned, plan = [], tightfit_remat.plan
    monkeypatch.setattr("tightfit_remat.plan", lambda *a, **k: planned.append(k) or plan(*a, **k))
    model, batch = Stack(2), rows()

    def predicted(budget):
        torch.compiler.reset()
        loss = compiled(model, budget)
        loss(batch)
        return tightfit.report(loss).predicted_peak

    first = predicted("min")
    assert (predicted("min"), len(planned)) == (first, 1)
    (entry,) = tmp_path.glob("tightfit/*")
    text, swapped = entry.read_text(), (f'peak\\": {first}', 'peak\\": 1')
    entry.write_text(text.replace(*swapped) if damage == "swap" else damage)
    assert (predicted("min"), len(planned)) == (first, 2)
    assert predicted("1GiB") > first


@pytest.mark.parametrize("inside", ["aot_autograd", "inductor"])
@pytest.mark.slow_after(1)
def test_the_partitioner_holds_a_budget_in_a_stock_pipeline(inside):
    model, batch = Stack(), rows()
    budget = plain(model, batch).peak // 2
    partitioner = tightfit.partitioner({"remat": {"budget": budget}})
    if inside == "inductor":
        loss = torch.compile(model, options={"custom_partitioner_fn": partitioner})
    else:
        backend = aot_autograd(fw_compiler=compiler("eager"), partition_fn=partitioner)
        loss = torch.compile(model, backend=backend)
    assert peak(training(model, loss, batch)) <= budget
    torch.testing.assert_close(gradients(model, loss, batch), gradients(model, model, batch))


def test_the_partitioners_key_covers_the_spec_and_the_version(monkeypatch):
    def key(budget):
        made = tightfit.partitioner(budget=budget)
        assert pickle.loads(pickle.dumps(made)).uuid() == made.uuid()
        return made.uuid(), pickle.dumps(made)

    before = key("1GiB")
    assert before == key("1024 MiB") != key("2GiB")
    monkeypatch.setattr("tightfit._stages.build.code_version", lambda: "another release")
    assert key("1GiB")[0] != before[0]


@pytest.mark.parametrize(("tagged", "runs"), [(False, 1), (True, 2)])
def test_a_collective_runs_once_unless_the_user_checkpoints_it(tagged, runs):
    def layer(x, w):
        return (w * all_reduce(x, "sum", dist.group.WORLD)).sin()

    def function(x, w):
        return (checkpoint(layer, x, w, use_reentrant=False) if tagged else layer(x, w)).sum()

    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        spec = {"remat": {"policy": "min_cut", "saved_ratio": 0}, "compile": {"compiler": "eager"}}
        loss, args = tightfit.compile(function, spec), (rows(), rows().requires_grad_())
        loss(*args).backward()
        with profile() as run:
            loss(*args).backward()
        assert sum(event.name == "_c10d_functional::all_reduce" for event in run.events()) == runs
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_a_stored_plan_is_held_to_the_budget_asked_for_and_simulated_again(tmp_path, monkeypatch):
    monkeypatch.setattr("tightfit_partition._torch.cache_dir", lambda: tmp_path)
    model, batch, budget = Stack(4), rows(), 1_300_000

    def planned():
        torch.compiler.reset()
        loss = unchained(around(model), budget)
        assert peak(training(model, loss, batch)) <= budget

    unchained(around(model), "1GiB")(batch)
    (roomy,) = tmp_path.glob("tightfit/*")
    kept = cache._parse(roomy.read_text(), roomy.stem)
    understated = replace(tightfit_remat.Plan.from_json(kept["plan"]), peak=budget)
    planned()
    (entry,) = set(tmp_path.glob("tightfit/*")) - {roomy}
    for stored in kept, {"plan": understated.to_json(), "simulated": budget}:
        cache._write(entry, entry.stem, stored)
        planned()


def test_the_code_version_covers_files_in_folders(monkeypatch):
    read = []
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or b"")
    code_version.__wrapped__()
    assert {"descent.py", "division.py", "_analysis.py"} <= set(read)


def test_backends_by_name_last_as_long_as_their_graphs():
    def function(x):
        return x.sin().sum()

    x, before = torch.ones(2, requires_grad=True), set(sharing._BACKENDS.values())
    torch.compile(function, backend="tightfit", options={"spec": EAGER, "budget": "1MiB"})(x)
    gc.collect()
    (owner,) = map(weakref.ref, set(sharing._BACKENDS.values()) - before)
    torch.compiler.reset()
    gc.collect()
    assert owner() is None
