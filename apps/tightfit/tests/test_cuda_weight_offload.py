"""A model that is larger than the card: its values, its total, and the order of its copies."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from cards import ATEN, MIB, mlp
from streaming import Model, adamw, assert_same_weights, away, batch, size, train

import tightfit
from tightfit_graph import pool_of

pytestmark = pytest.mark.usefixtures("cuda")


def pair(model):
    """Returns a plain copy on the card, and the total that `model` is given on the host.

    Beside its margins and cuBLAS's workspace, that total holds about the model's weights alone.
    """
    plain = copy.deepcopy(model).cuda()
    total = size(model) + torch.cuda.memory_allocated() + 108 * MIB
    tightfit.apply(model, ATEN, total=total, device="cuda", offload="auto")
    return plain, total


@pytest.mark.card
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("form", [{"fused": True}, {"foreach": True}])
def test_the_weights_are_the_plain_loops_and_to_moves_only_what_stays(form):
    plain, _ = pair(model := Model())
    model.to("cuda")
    assert model.blocks[0].up.bias.is_cuda
    assert model.blocks[0].up.weight.is_cpu
    train(model, optimizer := adamw(model.parameters(), **form), steps=range(2))  # On the host.
    before = torch.cuda.memory_allocated()
    model.cuda()
    assert torch.cuda.memory_allocated() == before
    assert size(model) // 2 < size_away(model)
    train(plain, adamw(plain.parameters(), **form), "cuda", steps=range(2))
    assert_same_weights(model, plain)
    tightfit.remove(model)
    state = (x for each in optimizer.state.values() for x in each.values())
    assert all(each.is_cpu for each in (*model.parameters(), *state))
    torch.testing.assert_close(model(batch(0)), plain(batch(0).cuda()).cpu())


def size_away(model):
    return sum(each.nbytes for each in away(model))


@pytest.mark.card
@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
def test_a_scaler_skips_the_same_step(fused):
    def run(model):
        optimizer, scaler = adamw(model.parameters(), fused=fused), torch.amp.GradScaler()
        for step in range(3):
            scaler.scale(model(batch(step).cuda()) * (torch.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale()

    plain, _ = pair(model := Model())
    assert run(model) == run(plain) == 2**15
    assert away(model)
    assert_same_weights(model, plain)


@pytest.mark.card
def test_device_alone_moves_the_model_and_each_calls_arguments():
    plain = copy.deepcopy(model := Model(depth=4))
    tightfit.apply(model, ATEN, device="cuda")
    assert all(each.is_cuda for each in model.parameters())
    torch.testing.assert_close(model(batch(0)).cpu(), plain(batch(0)))


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "layers", "groups", "words", "is_tied"),
    [(5632, 22, 4, 32000, False), (8192, 16, 8, 128256, True)],
    ids=["TinyLlama", "Llama 3.2"],
)
def test_every_weight_of_a_1b_model_trains_in_1280_mib(hidden, layers, groups, words, is_tied):
    sizes = {"hidden_size": 2048, "intermediate_size": hidden, "num_hidden_layers": layers}
    sizes |= {"num_key_value_heads": groups, "vocab_size": words, "tie_word_embeddings": is_tied}
    config = transformers.LlamaConfig(**sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    spec = {"remat": {"host_budget": "12GiB"}}
    tightfit.apply(model, spec, total="1.25GiB", device="cuda", offload="auto")
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.zeros(1, 2048, dtype=int)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        for _ in range(2):
            model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    assert torch.cuda.max_memory_reserved() <= 1280 * MIB
    assert len(optimizer.state) == len([*model.parameters()])
    assert size(model) > 2 * 10**9
    held = tightfit.report(model).offloaded
    assert pool_of(torch.device("cuda")).size <= 1.1 * (
        held.weights + held.gradients + held.state + held.parked
    )


SANITIZED = """
import sys, torch, tightfit
from torch.cuda import _sanitizer
from streaming import MIB, Model, adamw, away, batch, size
from tightfit_graph._offload import pinned

# Or Dynamo would compile nothing under it.
_sanitizer.CUDASanitizerDispatchMode.ignore_compile_internals = classmethod(lambda _: True)
_sanitizer.enable_cuda_sanitizer()
if sys.argv[1] == "landing":
    pinned._land = lambda *_: None
elif sys.argv[1] == "starting":
    torch.cuda.Stream.wait_stream = lambda *_: None
model = Model(depth=32)
spec, total = {"compile": {"compiler": "eager"}}, size(model) + 112 * MIB
tightfit.apply(model, spec, total=total, device="cuda", offload="auto")
optimizer = adamw(model.parameters())
try:
    for step in range(2):
        for part in range(2):
            model(batch(part, 256)).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model(batch(0))
    is_whole = away(model) and all(x.graph is not None for x in tightfit.report(model).chain)
    print("clean" if is_whole else "not offloaded and compiled")
except _sanitizer.CUDASanitizerErrors:
    print("race")
"""


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("without", ["nothing", "landing", "starting"])
def test_the_sanitizer_finds_a_race_only_where_a_wait_is_removed(without):
    done = subprocess.run(
        [sys.executable, "-c", SANITIZED, without],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["clean" if without == "nothing" else "race"], done.stderr[-3000:]


@pytest.mark.card
@pytest.mark.slow
def test_an_8_bit_optimizer_gives_its_own_weights_after_a_resume():
    optimizers = pytest.importorskip("bitsandbytes.optim")

    def run(model):
        train(model, first := optimizers.AdamW8bit(model.parameters(), eps=1e-3), "cuda", range(1))
        (second := optimizers.AdamW8bit(model.parameters())).load_state_dict(first.state_dict())
        del first
        train(model, second, "cuda", range(1, 3))

    plain, _ = pair(model := Model(depth=16))
    run(model)
    run(plain)
    assert away(model)
    assert_same_weights(model, plain, rtol=0, atol=1e-4)  # A rounding may cross a level.


@pytest.mark.cuda
@pytest.mark.slow
def test_auto_offloads_what_the_free_memory_does_not_hold():
    model = torch.nn.Sequential(*(mlp(2048, 1, device="cpu") for _ in range(24)))
    card = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / card)
    tightfit.apply(model, ATEN, budget="auto", device="cuda", offload="auto")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.ones(512, 2048)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert 0 < len(away(model)) < 24
