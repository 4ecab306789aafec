"""The ops of a transfer, called directly."""

import gc
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

from tightfit_graph import link_to_host, pool_of, release_host
from tightfit_graph._offload import host, pinned
from tightfit_graph._offload.file import File
from tightfit_graph._offload.ops import fetch, fetched, send, sent
from tightfit_graph._offload.space import Space

MIB = 2**20
LIMIT = 256 * MIB
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc and writes /dev/full")


def park(value, limit=LIMIT):
    return sent(send(value, limit), value)


def back(ticket, like):
    order = sorted(range(like.dim()), key=lambda axis: -like.stride(axis))
    fetched(value := fetch(ticket, order, like.dtype, like.device), ticket)
    return value


@pytest.fixture
def folder(tmp_path, monkeypatch):
    gc.collect()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def open_in(folder, process="self"):
    files = [each for each in Path(f"/proc/{process}/fd").iterdir() if each.is_symlink()]
    return [each for each in files if each.is_symlink() and str(folder) in os.readlink(each)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.card)])
def test_values_come_back_whatever_the_order_and_layout(device, monkeypatch):
    monkeypatch.setattr(pinned, "_LEAST_SLAB", 2**12)
    rng, parked = random.Random(0), []
    for _ in range(300):
        if parked and rng.random() < 0.45:
            ticket, value = parked.pop(rng.randrange(len(parked)))
            assert torch.equal(found := back(ticket, value), value)
            assert found.stride() == value.stride()
        else:
            shape = [rng.randint(0, 12) for _ in range(rng.randint(0, 3))]
            dtype = rng.choice([torch.bool, torch.bfloat16, torch.int64, torch.complex64])
            value = torch.randint(2, shape, device=device).to(dtype)
            value = value.permute(rng.sample(range(len(shape)), len(shape)))
            parked.append((park(value), value))


def test_no_address_is_given_twice_or_above_the_limit():
    rng, space, taken = random.Random(0), Space(), []
    for _ in range(500):
        if (size := rng.randint(0, 30)) + space.used <= 100:
            taken.append(space.take(size, 100))
            assert sum(map(len, taken[-1])) == size
        else:
            space.give_back(taken.pop(rng.randrange(len(taken))))
        addresses = [address for parts in taken for part in parts for address in part]
        assert len(addresses) == len(set(addresses)) == space.used
        assert max(addresses, default=0) < 100


@on_linux
def test_the_file_is_private_and_goes_with_the_last_ticket(folder):
    ticket = park(torch.ones(1000))
    (file,) = open_in(folder)
    assert file.stat().st_mode & 0o777 == 0o600
    assert not list(folder.iterdir())
    assert link_to_host(torch.device("cpu"), LIMIT).taken == 4000
    del ticket
    assert not open_in(folder)


@on_linux
def test_a_killed_process_leaves_nothing(folder):
    script = (
        "import torch; from tightfit_graph._offload.ops import send, sent;"
        "x = torch.ones(99); ticket = sent(send(x, 999), x); print(flush=True); input()"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **options) as process:
        process.stdout.readline()
        assert open_in(folder, process.pid)
        process.kill()
    assert not [each for each in folder.rglob("*") if each.is_file()]


@on_linux
def test_ctrl_c_during_a_copy_leaves_nothing(folder, monkeypatch, request):
    move, before = File._move, signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))  # A job may ignore it.

    def interrupted(*given):
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        move(*given)

    monkeypatch.setattr(File, "_move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        park(torch.ones(1000))
    deadline = time.monotonic() + 20
    while open_in(folder) and time.monotonic() < deadline:
        gc.collect()
    assert not open_in(folder)


@on_linux
def test_a_full_disk_is_a_clear_error(folder, monkeypatch):
    with monkeypatch.context() as patch, open("/dev/full", "r+b", buffering=0) as full:
        patch.setattr(tempfile, "TemporaryFile", lambda **_: full)
        with pytest.raises(RuntimeError, match=f"{folder}: No space left.*TMPDIR"):
            park(torch.ones(1000))
    gc.collect()
    assert back(park(value := torch.ones(9)), value).sum() == 9


def test_the_host_budget_is_a_clear_error_and_loses_nothing(folder):
    ticket = park(value := torch.randn(100), limit=700)
    with pytest.raises(RuntimeError, match=r"400 bytes beside the 400 .*host_budget, 700 bytes"):
        park(value, limit=700)
    assert torch.equal(back(ticket, value), value)


def test_a_copied_ticket_is_a_clear_error():
    ticket = park(value := torch.ones(9))
    with pytest.raises(RuntimeError, match="saved-tensor hooks that copy"):
        back(ticket.clone(), value)


@pytest.fixture
def pool():
    release_host()
    gc.collect()
    return host.memory_of(torch.device("cuda"))


@pytest.mark.cuda
def test_the_pool_is_bounded_and_taken_once(pool):
    value, limit = torch.ones(25 * MIB, dtype=torch.uint8, device="cuda"), 100 * MIB
    for _ in range(3):
        tickets = [park(value, limit) for _ in range(4)]
        assert [len(slab) for slab in pool._slabs] == [25 * MIB] * 4
        assert all(slab.is_pinned() for slab in pool._slabs)
        with pytest.raises(RuntimeError, match="host_budget"):
            park(value, limit)
        tickets.clear()


@pytest.mark.cuda
def test_parked_values_take_little_more_than_their_bytes_of_the_weights_pool():
    release_host()
    gc.collect()
    pool, value = pool_of(torch.device("cuda")), torch.ones(75_000, device="cuda")
    before, tickets = pool.used, [park(value, 2**30) for _ in range(200)]
    assert 200 * value.nbytes <= pool.used - before <= 1.07 * 200 * value.nbytes
    assert release_host() == pool.used - before > 0
    tickets.clear()
    assert pool.used == before


@pytest.mark.cuda
def test_memory_that_the_host_lacks_is_a_clear_error(pool):
    with pytest.raises(RuntimeError, match=r"cannot take another .* lower remat.host_budget"):
        pool._grow(2**60, 2**60)


@pytest.mark.cuda
@pytest.mark.parametrize("is_abandoned", [False, True])
@pytest.mark.parametrize("direction", ["out", "in"])
def test_no_buffer_is_reused_while_its_copy_is_in_flight(direction, is_abandoned, monkeypatch):
    """The allocator has its block back only after its stream was told to wait."""
    size, waits, wait = 4 * MIB, [], torch.cuda.Stream.wait_event
    before, buffer = torch.cuda.memory_allocated(), torch.ones(size // 4, device="cuda")
    if direction == "out":
        ticket = send(buffer, LIMIT)
    else:
        ticket = park(buffer)
        buffer = fetch(ticket, [0], buffer.dtype, buffer.device)

    def noting(stream, event):
        waits.append((stream, torch.cuda.memory_allocated() - before))
        wait(stream, event)

    monkeypatch.setattr(torch.cuda.Stream, "wait_event", noting)
    address, other = buffer.data_ptr(), torch.ones(0, device="cuda")
    del buffer
    assert torch.ones(size // 4, device="cuda").data_ptr() != address
    if is_abandoned:
        del ticket
    else:
        sent(ticket, other) if direction == "out" else fetched(other, ticket)
    assert waits == [(torch.cuda.current_stream(), size)]
    assert torch.cuda.memory_allocated() == before


SANITIZED = """
import torch
from torch.cuda import _sanitizer
from tightfit_graph._offload import pinned
from tightfit_graph._offload.ops import Parked

def step():  # The sanitizer cannot see into a custom op, so this does what those do.
    values = [torch.ones(64, 64, device="cuda").t() * 2 for _ in range(3)]
    parked = [Parked(value, 2**20) for value in values]
    for each, value in zip(parked, values):
        each.start(value, out=True)
    for each, value in zip(parked, values):
        each.finish()
        value.zero_()
    for each, value in zip(parked, values):
        each.start(value, out=False)
    for each, value in zip(parked, values):
        each.finish()
        value.add_(1)

def outcome():
    try:
        step(), step()
    except _sanitizer.CUDASanitizerErrors:
        return "race"
    return "clean"

print(outcome())
for owner, wait in (pinned, "_land"), (torch.cuda.Stream, "wait_stream"):
    torch.cuda.synchronize()
    kept = getattr(owner, wait)
    setattr(owner, wait, lambda *_: None)
    print(outcome())
    setattr(owner, wait, kept)
    torch.cuda.synchronize()
    print(outcome())
"""


@pytest.mark.cuda
def test_the_sanitizer_finds_a_race_only_where_a_wait_is_removed():
    environment = os.environ | {"TORCH_CUDA_SANITIZER": "1"}
    command = [sys.executable, "-c", SANITIZED]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["clean", "race", "clean", "race", "clean"], done.stderr[-3000:]
