"""What only one device does. The CUDA layer's order of calls is also checked with no GPU."""

import inspect
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from graphs import agree, batch, boxed, layer

from tightfit_graphtree import UncapturedWarning, _torch, wrap
from tightfit_graphtree._memory.cpu import Cpu
from tightfit_graphtree._memory.cuda import Cuda


def test_a_cpu_capture_defers_its_kernels_and_binds_them_to_addresses():
    x = torch.zeros(2)
    memory = x.data
    replay = Cpu().capture(lambda submit: submit(torch.ops.aten.add_.Tensor, (x, 1), {}), ())
    assert memory.tolist() == [0, 0]
    x.data = torch.zeros(2)
    replay()
    assert (memory.tolist(), x.tolist()) == ([1, 1], [0, 0])


@pytest.fixture
def calls(monkeypatch):
    """Stands in for `torch.cuda`, with the installed release's signatures, and lists the calls."""
    log = mock.Mock()
    real_graph = torch.cuda.CUDAGraph

    def checked(name, real, result=None):
        def call(*args, **kwargs):
            inspect.signature(real).bind(*args, **kwargs)
            getattr(log, name)(*args, **kwargs)
            return result

        return call

    for name in ("synchronize", "current_blas_handle", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, checked(name, getattr(torch.cuda, name), name))
    for name in ("device", "stream"):
        real = getattr(torch.cuda, name)
        monkeypatch.setattr(torch.cuda, name, checked(name, real, nullcontext()))
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    methods = {
        name: checked(name, getattr(real_graph, name))
        for name in ("capture_begin", "capture_end", "replay")
    }
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), methods))
    monkeypatch.setattr(_torch, "clear_cublas_workspaces", log.clear_workspaces)
    monkeypatch.setattr(_torch, "stop_allocating_to_pool", log.stop_allocating)
    return log


def names(log):
    return " ".join(name for name, _, _ in log.mock_calls)


def test_the_cuda_layer_keeps_its_pool_and_clears_workspaces_around_a_capture(calls):
    cuda = Cuda(torch.device("cuda", 0))
    cuda.capture(lambda submit: submit(calls.kernel, (), {}), ())()
    assert names(calls) == (
        "current_stream synchronize device current_blas_handle device stream "
        "graph_pool_handle capture_begin capture_end "
        "clear_workspaces capture_begin kernel capture_end clear_workspaces replay"
    )
    cuda.capture(lambda _: None, ())
    options = {"pool": "graph_pool_handle", "capture_error_mode": "thread_local"}
    assert [call.kwargs for call in calls.capture_begin.mock_calls] == [options] * 3
    assert calls.graph_pool_handle.call_count == 1


def test_the_cuda_layer_ends_a_failed_capture_and_reports_the_first_error(calls):
    cuda = Cuda(torch.device("cuda", 0))
    calls.kernel.side_effect = RuntimeError("first")
    calls.capture_end.side_effect = [None, RuntimeError("invalidated"), None]
    with pytest.raises(RuntimeError, match="first"):
        cuda.capture(lambda submit: submit(calls.kernel, (), {}), ())
    assert names(calls).endswith(
        "kernel capture_end stop_allocating graph_pool_handle capture_begin capture_end "
        "clear_workspaces"
    )


@torch.library.custom_op("graphtree_tests::secretly_waits", mutates_args=())
def secretly_waits(x: torch.Tensor) -> torch.Tensor:
    return x * x.sum().item()


@pytest.mark.card
def test_cuda_works_on_after_it_has_invalidated_a_capture(tree):
    def waits(x):
        return [secretly_waits(x) + torch.rand_like(x) * 0]

    with pytest.warns(UncapturedWarning, match="its capture failed"):
        agree(wrap(boxed(waits), tree=tree), waits, lambda: [batch("cuda")])
    agree(wrap(boxed(layer), tree=tree), layer, lambda: [batch("cuda"), batch("cuda", 8)])
    assert tree.counters.replays == 3
    torch.cuda.empty_cache()


@pytest.mark.card
def test_cuda_streams_take_turns_in_the_arena(tree):
    run, w = wrap(boxed(layer), tree=tree), batch("cuda", 1024, 1024) / 32
    batches, sums = [batch("cuda", 2048, 1024) for _ in range(12)], []
    torch.cuda.synchronize()
    for x, stream in zip(batches, [torch.cuda.Stream(), torch.cuda.Stream()] * 6, strict=True):
        with torch.cuda.stream(stream):
            sums.append(run([x, w])[0].sum(0))
    torch.cuda.synchronize()
    torch.testing.assert_close(sums, [layer(x, w)[0].sum(0) for x in batches])
    assert tree.counters.replays == 10


@pytest.mark.card(count=2)
def test_two_cuda_devices_in_one_call_are_refused(tree):
    def both(x, y):
        return [x + 1, y + 1]

    with pytest.warns(UncapturedWarning, match=r"several devices \(cuda:0, cuda:1\)"):
        agree(wrap(boxed(both), tree=tree), both, lambda: [batch("cuda:0"), batch("cuda:1")])


@pytest.mark.cuda
def test_other_graphs_replay_after_a_capture_has_failed(tree):
    def waits(x):
        result = x.sin()
        torch.cuda.synchronize()
        return [result]

    def call(function):
        run = wrap(boxed(function), tree=tree, opaque=False)
        for _ in range(4):
            tree.mark_step()
            run([batch("cuda")])

    call(lambda x: [x.exp()])
    with pytest.warns(UncapturedWarning, match="its capture failed"):
        call(waits)
    call(lambda x: [x.cos()])
    assert tree.counters.replays == 4
