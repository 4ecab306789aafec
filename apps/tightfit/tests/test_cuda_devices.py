"""The allocator's settings, `auto` on a card, and facts that differ from card to card."""

import os
import platform
import subprocess
import sys
import threading

import pytest
import torch
from cards import ATEN, MIB, assert_holds, mean_of, mlp, peaks
from torch import nn

import tightfit
from tightfit_step import release_patches
from tightfit_step._device import sharing

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cuda")]


def settings():
    return torch.cuda.memory._snapshot()["allocator_settings"]


def limit_to(mebibytes, device=0):
    """Leaves this much on the card, beside what the process has reserved."""
    size = mebibytes * MIB + torch.cuda.memory_reserved(device)
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info(device)[1], device)


def test_a_budget_turns_expandable_segments_on_and_says_so_once(capsys):
    tightfit.compile(mean_of(mlp(64, 1), 8, 64), ATEN)()
    assert not settings()["expandable_segments"]
    for width in (64, 32):
        step = tightfit.compile(mean_of(mlp(width, 1), 8, width), ATEN, budget="1GiB")
        step()
    assert capsys.readouterr().err.count("turned on the CUDA allocator's expandable segments") == 1
    report = tightfit.report(step)
    assert report.allocated_bytes <= report.reserved_bytes == torch.cuda.max_memory_reserved()
    assert "reserved, in expandable segments" in str(report)


def test_a_graph_without_a_bias_takes_no_workspace_that_eager_would_not():
    """Older torch keeps one for cuBLASLt, on each thread that has added a bias."""
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh()).cuda()
    loss = mean_of(model, 64, 64)
    with torch.cuda.stream(torch.cuda.Stream()):  # Each stream has workspaces of its own.
        loss().backward()
        before = torch.cuda.memory_allocated()
        tightfit.compile(loss, ATEN, budget="min")().backward()
        assert torch.cuda.memory_allocated() == before


def test_under_wsl2_segments_stay_fixed(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    model = mlp(256, 4)
    report, _ = assert_holds(model, mean_of(model, 11400, 256), ATEN, "100%")
    assert (report.allocator, settings()["expandable_segments"]) == ("fixed segments", False)


def test_remove_gives_the_allocator_back_as_it_was_even_after_an_error_in_backward():
    model, batch = mlp(64, 1), torch.ones(8, 64, device="cuda", requires_grad=True)
    tightfit.apply(model, ATEN, total="1GiB")
    batch.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(batch).sum().backward()
    assert settings()["expandable_segments"]
    tightfit.remove(model)
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert (settings()["expandable_segments"], settings()["PYTORCH_CUDA_ALLOC_CONF"]) == (False, "")
    tightfit.apply(model, ATEN, total="1GiB")
    model(batch.detach())
    assert settings()["expandable_segments"]


def test_where_a_container_forbids_sharing_expandable_segments_a_shared_tensor_moves(monkeypatch):
    release_patches(sharing.keep_tensors_shareable)
    monkeypatch.setattr(sharing, "_may_take_descriptors", lambda: False)
    monkeypatch.setattr(torch.UntypedStorage, "_share_cuda_", lambda storage: storage.data_ptr())
    tightfit.compile(mean_of(mlp(64, 1), 8, 64), ATEN, budget="1GiB")()

    def is_expandable(address):
        segments = torch.cuda.memory_snapshot()
        (own,) = (s for s in segments if 0 <= address - s["address"] < s["total_size"])
        return own["is_expandable"]

    tensor = torch.arange(2**20).cuda()
    assert is_expandable(tensor.data_ptr())
    shared = tensor.untyped_storage()._share_cuda_()
    assert shared == tensor.data_ptr() == tensor.untyped_storage()._share_cuda_()
    assert not is_expandable(shared)
    assert torch.equal(tensor.cpu(), torch.arange(2**20))
    assert settings()["expandable_segments"]
    release_patches(sharing.keep_tensors_shareable)


@pytest.mark.cuda(count=2)
@pytest.mark.skipif("NULL_GPU" not in os.environ, reason="only the stub lists its contexts")
def test_a_process_on_card_1_opens_no_context_on_card_0():
    script = """import ctypes, torch, tightfit
torch.cuda.set_device(1)
layer, spec = torch.nn.Linear(64, 64).cuda(), {"compile": {"compiler": "eager"}}
tightfit.compile(lambda x: layer(x).sum(), spec, budget="1GiB")(layer.weight * 2).backward()
print(ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "null_contexts").value)"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) == 0b10


@pytest.mark.parametrize(
    "own", ["expandable_segments:False", "max_split_size_mb:32", "roundup_power2_divisions:4"]
)
@pytest.mark.parametrize("rows", [11400, 33000])
def test_a_users_own_settings_stay_and_their_waste_is_counted(own, rows):
    torch._C._accelerator_setAllocatorSettings(own)
    model = mlp(256, 4)
    assert assert_holds(model, mean_of(model, rows, 256), ATEN, "100%")[0].chain
    whole = ATEN | {"remat": {"blocks": "never"}}  # Its predicted peak leaves the waste out.
    report, _ = assert_holds(model, mean_of(model, rows, 256), whole, "100%")
    assert (settings()["PYTORCH_CUDA_ALLOC_CONF"], report.allocator) == (own, "fixed segments")
    assert report.predicted_peak < report.budget


@pytest.mark.parametrize("own", ["", "expandable_segments:False"])
@pytest.mark.parametrize("room", [900, 1300])
def test_auto_trains_on_a_small_card_whatever_the_allocator_wastes(own, room):
    torch._C._accelerator_setAllocatorSettings(own)
    widths = [(256, 1000), (1000, 300), (300, 700), (700, 256)] * 3
    model = nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.GELU()) for pair in widths)).cuda()
    loss = mean_of(model, 24000, 256)
    limit_to(room)
    step = tightfit.compile(loss, ATEN, budget="auto")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        step().backward()
        optimizer.step()
        optimizer.zero_grad()
    report = tightfit.report(step)
    assert report.budget < report.graphs[0].frontier[0].peak  # The fastest plan would not fit.
    assert 0.55 * room * MIB < report.budget < 0.8 * room * MIB


@pytest.mark.cuda(count=2)
def test_auto_reads_the_card_that_the_tensors_are_on():
    step = tightfit.compile(mean_of(mlp(64, 2, device="cuda:1"), 256, 64), ATEN, budget="auto")
    limit_to(2048, device=1)
    try:
        step().backward()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 1)
    assert 1024 * MIB < tightfit.report(step).budget < 2048 * MIB


def test_a_plan_is_priced_for_its_card_and_not_served_to_another_model(tmp_path, monkeypatch):
    monkeypatch.setattr("tightfit_partition._torch.cache_dir", lambda: tmp_path)
    real, costs = torch.cuda.get_device_properties(0), []

    class Smaller:
        name, multi_processor_count = "another model", real.multi_processor_count // 2
        __getattr__ = staticmethod(lambda key: getattr(real, key))

    for card in real, Smaller():
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_, card=card: card)
        step = tightfit.compile(mean_of(mlp(1024, 2), 4096, 1024), ATEN, budget="1GiB")
        step()
        costs.append(tightfit.report(step).graphs[0].cost)
    assert len([*tmp_path.glob("tightfit/*.json")]) == 2
    assert costs[1] > 1.5 * costs[0]


UNTILED = ATEN | {"remat": {"tile": False}}  # Tiles would hash the masks, and replay no dropout.


@pytest.fixture
def draws():
    """The generator's offset at each dropout. `draws.before` is called first, if it is set."""

    class Draws(list):
        before = None

    def dropout(x, p, train):
        if found.before:
            found.before()
        found.append(torch.cuda.default_generators[x.device.index].get_offset())
        return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)

    found = Draws()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("native_dropout", dropout, "CUDA")
        yield found


@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.cuda(count=2))])
def test_backward_repeats_the_draws_of_the_tensors_card_and_leaves_its_generator(draws, index):
    model = mlp(256, 4, nn.Dropout(), device=f"cuda:{index}")
    step = tightfit.compile(mean_of(model, 16384, 256), UNTILED, budget="min")
    peaks(step, model, 1)
    draws.clear()
    loss, generator = step(), torch.cuda.default_generators[index]
    forward, offset = [*draws], generator.get_offset()
    loss.backward()
    assert set() < set(draws[len(forward) :]) <= set(forward)
    assert generator.get_offset() == offset


def test_a_thread_that_drew_during_the_forwards_draw_is_an_error_and_no_wrong_gradient(draws):
    model = mlp(256, 4, nn.Dropout())
    step = tightfit.compile(mean_of(model, 16384, 256), UNTILED, budget="min")
    peaks(step, model, 1)

    def interfere():
        thread = threading.Thread(target=lambda: torch.rand(8, device="cuda"))
        thread.start()
        thread.join()

    draws.before = interfere
    loss = step()
    draws.before = None
    with pytest.raises(RuntimeError, match="another thread drew"):
        loss.backward()


def test_inductor_calls_a_replayed_attention_with_dropout():
    weight = torch.ones(64, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    x = torch.ones(4, 4, 1024, 64, device="cuda", dtype=torch.bfloat16)

    def attend(h):
        return nn.functional.scaled_dot_product_attention(h, h, h, dropout_p=0.1) @ weight

    def loss():
        return torch.utils.checkpoint.checkpoint(attend, x @ weight, use_reentrant=False).sum()

    value, generator = tightfit.compile(loss, budget="1GiB")(), torch.cuda.default_generators[0]
    offset = generator.get_offset()
    value.backward()
    assert generator.get_offset() == offset > 0


@pytest.mark.cuda(count=2)
@pytest.mark.parametrize("order", ["applied inside", "compiled inside", "around"])
def test_data_parallel_is_refused_by_name(order, monkeypatch):
    def copies(tensors, devices, *_):  # NCCL is no part of this test.
        return [[tensor.detach().to(device) for tensor in tensors] for device in devices]

    def train():
        model = mlp(64, 1)
        if order == "applied inside":
            tightfit.apply(model, ATEN, budget="1GiB")
        model = tightfit.compile(model, ATEN) if order == "compiled inside" else model
        model = nn.DataParallel(model)
        (tightfit.compile(model, ATEN) if order == "around" else model)(torch.ones(8, 64).cuda())

    monkeypatch.setattr(nn.parallel.comm, "broadcast_coalesced", copies)
    with pytest.raises(RuntimeError, match=r"nn\.DataParallel.*torchrun"):
        train()


@pytest.mark.card
@pytest.mark.parametrize("budget", ["60%", "min"])
def test_the_default_pipeline_gives_eagers_gradients_within_the_budget(budget):
    model, x = mlp(256, 6, nn.LayerNorm(256)), torch.randn(32768, 256, device="cuda")
    loss = lambda: (model(x) * x).mean()  # noqa: E731
    step = tightfit.compile(loss, budget=budget)
    assert max(peaks(step, model, 2)) <= tightfit.report(step).budget
    got, want = (torch.autograd.grad(run(), [*model.parameters()]) for run in (step, loss))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)
