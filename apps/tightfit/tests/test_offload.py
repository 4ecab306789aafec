"""Steps that park values. Eager is the oracle."""

import copy
import gc
import json
import random
import time

import cards
import pytest
import torch
from pretrained import language_model
from stack import Stack, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit_graph import link_to_host
from tightfit_graph._offload.file import File
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")


def spec(compiler="eager", **remat):
    remat = {
        "offload": "auto",
        "max_recompute": 1,
        "tile": False,
        "budget": "min",
        "blocks": "never",
    } | remat
    return {"remat": remat, "compile": {"compiler": compiler}}


def parking(model=None, *settings, **remat):
    model = model or Stack()
    return model, copy.deepcopy(model), tightfit.compile(model, spec(*settings, **remat))


def assert_same_gradients(model, twin):
    torch.testing.assert_close(*([each.grad for each in m.parameters()] for m in (model, twin)))


def parked(device="cpu"):
    return link_to_host(torch.device(device), 0).taken


@pytest.fixture
def delayed(monkeypatch):
    """Copies start late, and a buffer that is fetched into holds NaN until then."""
    rng, move, start = random.Random(0), File._move, File.copy

    def late(*given):
        time.sleep(rng.choice([0, 0, 0.002, 0.01]))
        move(*given)

    def poisoned(self, tensor, parts, *, out, limit):
        if not out:
            tensor.untyped_storage().fill_(255)
        return start(self, tensor, parts, out=out, limit=limit)

    parked()  # The link is timed first.
    monkeypatch.setattr(File, "_move", late)
    monkeypatch.setattr(File, "copy", poisoned)


def convolutions():
    layers = (nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Tanh()) for _ in range(8))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(0))


@pytest.mark.parametrize("compiler", ["eager", "inductor", "checked"])
@pytest.mark.slow_after(2)
def test_the_floor_falls_and_holds_and_gradients_are_eagers(compiler, delayed):
    (model, twin, step), x = parking(Stack(12), compiler), rows()
    held = peak(lambda: [step(x).backward() for _ in range(2)])
    for _ in range(2):
        twin(x).backward()
    assert_same_gradients(model, twin)
    (kept := tightfit.compile(twin, spec(offload="never")))(x)
    assert held <= tightfit.report(step).budget < 0.3 * tightfit.report(kept).budget
    assert parked() == 0


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["min", "60%"])
def test_a_graph_that_inductor_compiles_whole(budget, delayed):
    (model, twin, step), x = (
        parking(convolutions(), "inductor", budget=budget),
        torch.randn(8, 16, 32, 32),
    )
    held = peak(lambda: step(x).sum().backward())
    twin(x).sum().backward()
    assert_same_gradients(model, twin)
    assert tightfit.report(step).graphs[0].offload
    assert held <= tightfit.report(step).budget


def test_two_pending_forwards_retain_graph_and_accumulation(delayed):
    (model, twin, step), x = parking(budget="50%"), rows()
    for each in (step, twin):
        first, second = each(x), each(2 * x)
        first.backward(retain_graph=True)
        (first + second).backward()
        each(3 * x).backward()
    assert_same_gradients(model, twin)
    assert tightfit.report(step).graphs[0].offload
    assert parked() == 0


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.slow_after(1)
def test_changing_lengths(compiler, delayed):
    model, twin, step = parking(Stack(), compiler, budget="1MiB")
    for x in map(rows, (1024, 900, 700, 1000)):
        assert peak(lambda x=x: step(x).backward()) <= 2**20
        twin(x).backward()
        assert tightfit.report(step).graphs[0].offload
    assert_same_gradients(model, twin)


def test_several_graphs_share_the_budget(delayed):
    (model, twin, step), x = parking(Stack(9, breaks=(3, 6)), budget="1.6MiB"), rows()
    for _ in range(3):
        assert peak(lambda: step(x).backward()) <= 1.6 * 2**20
        twin(x).backward()
    assert_same_gradients(model, twin)
    assert sum(bool(graph.offload) for graph in tightfit.report(step).graphs) >= 2


def test_dropout_checkpoints_and_an_unused_output(delayed):
    class Mixed(Stack):
        def forward(self, h):
            for block in self.stages[0]:
                h = nn.functional.dropout(checkpoint(block, h, use_reentrant=False), 0.3)
            return h.mean(), h.square().sum()

    (model, twin, step), x = parking(Mixed(8), max_recompute=1.4), rows()
    for each in (step, twin):
        torch.manual_seed(1)
        each(x)[0].backward()
    assert_same_gradients(model, twin)
    assert tightfit.report(step).graphs[0].offload


def test_nothing_stays_after_an_error_or_a_forward_alone():
    (model, twin, step), x = parking(), rows().requires_grad_()
    loss = step(x)
    assert 0 < parked() <= tightfit.report(step).graphs[0].offload.parked_bytes
    del loss
    assert parked() == 0
    with x.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        step(x).backward()
    gc.collect()
    assert parked() == 0
    model.zero_grad()
    step(x).backward()
    twin(x).backward()
    assert_same_gradients(model, twin)


def test_the_host_budget_bounds_the_plan_and_what_is_pending():
    (model, twin, step), x = parking(host_budget="1 MiB"), rows()
    loss = step(x)
    assert 2**19 < parked() <= 2**20
    with pytest.raises(RuntimeError, match=r"would exceed remat.host_budget, 1048576 bytes"):
        step(x)
    loss.backward()
    twin(x).backward()
    assert_same_gradients(model, twin)


def test_the_report_shows_what_is_parked():
    (_, _, step), x = parking(), rows()
    step(x).backward()
    (graph,) = (report := tightfit.report(step)).graphs
    sums = {a: sum(r.bytes for r in graph.decisions if r.action == a) for a in ("kept", "parked")}
    assert sums["kept"] == graph.saved_bytes
    assert sums["parked"] == graph.offload.sent_bytes >= graph.offload.parked_bytes > 0
    assert len(graph.offload.timeline) == len(graph.timeline)
    assert "of a host budget of" in str(report)
    assert "on the host</text>" in report.to_html()
    assert json.loads(report.to_json())["graphs"][0]["offload"]["sent_bytes"] == sums["parked"]


def test_a_restart_reads_the_transfers_from_the_cache(monkeypatch):
    (model, _, step), x = parking(), rows()
    step(x)
    torch.compiler.reset()
    monkeypatch.delattr("tightfit_remat.plan")
    (again := tightfit.compile(model, spec()))(x).backward()
    assert tightfit.report(again).graphs[0].decisions == tightfit.report(step).graphs[0].decisions


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (
            spec() | {"runtime": {"kind": "graph_tree"}},
            "graph_tree.* cannot be given with 'offload",
        ),
        ({"remat": {"host_budget": "1GiB"}}, "applies only to 'offload: auto'"),
        ({"remat": {"offload": True}}, "never.*auto"),
        ({"remat": {"offload": "auto", "policy": "min_cut"}}, "choose the policy 'peak'"),
        (spec(host_budget="50%"), "host_budget"),
    ],
)
def test_the_spec_refuses(given, cause):
    with pytest.raises(tightfit.SpecError, match=cause):
        tightfit.backend(given)


def test_a_partitioner_refuses():
    with pytest.raises(tightfit.SpecError, match="another pipeline"):
        tightfit.partitioner(spec())


@pytest.mark.cuda
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_on_a_card_the_budget_holds_from_the_first_step(compiler, cuda):
    model = cards.mlp(256, 24)
    loss = cards.mean_of(model, 16384, 256)
    report, held = cards.assert_holds(model, loss, spec(compiler), "128MiB")
    assert report.graphs[0].offload.parked_bytes > 200 * cards.MIB
    assert held[-1] >= 0.9 * report.predicted_peak
    assert parked("cuda") == 0


@pytest.mark.cuda
@pytest.mark.slow
def test_measuring_attention_stays_within_a_floor_that_is_little_more_than_attention(cuda):
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        model = language_model(max_position_embeddings=2**17, use_cache=False, **sizes).bfloat16()
    model.requires_grad_(False).model.embed_tokens.requires_grad_()
    ids = torch.zeros(1, 2**17, dtype=torch.long, device="cuda")
    settings = spec(tile=True, host_budget="32GiB")
    cards.assert_holds(model, lambda: model(ids, labels=ids).loss, settings, "min", steps=1)


@pytest.mark.card
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_on_a_card_gradients_are_eagers_when_copies_are_late(compiler, cuda, monkeypatch):
    (model, twin, step), x = parking(Stack(12).cuda(), compiler), rows(2**16).cuda()
    rng, wait = random.Random(0), torch.cuda.Stream.wait_stream

    def late(side, own):
        wait(side, own)
        with torch.cuda.stream(side):
            torch.cuda._sleep(rng.choice([0, 10**7]))

    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", late)
    for each in (step, step, twin, twin):
        each(x).backward()
    assert tightfit.report(step).graphs[0].offload
    assert_same_gradients(model, twin)
