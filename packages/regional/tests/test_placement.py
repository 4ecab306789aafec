import pytest
import torch
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.utils import align_inputs_from_check_idxs

from tightfit_regional._inductor.placement import placeable

CUDA = pytest.param("cuda", marks=pytest.mark.card)


def accumulate(x, w, total):
    y = (x @ w).sin()
    total.add_(y)
    return y


def inductor(device, **settings):
    """What `compile_fx_inner` returns for `accumulate`."""
    made = []

    def inner(*args, **kwargs):
        made.append(compile_fx_inner(*args, **kwargs))
        return made[-1]

    def backend(graph, inputs):
        return compile_fx(graph, inputs, inner_compile=inner)

    torch._dynamo.reset()
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(settings),
    ):
        torch.compile(accumulate, backend=backend, dynamic=False)(*arguments(device))
    return made[0]


def arguments(device):
    torch.manual_seed(0)
    return [torch.randn(4, 4, device=device) for _ in range(3)]


@pytest.fixture(scope="module", params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=[True, False], ids=["runner", "function"])
def compiled(request, device):
    return inductor(device, graph_partition=request.param)


def noting(buffers):
    def allocate(shape, stride, dtype, device):
        buffers.append(torch.empty_strided(shape, stride, dtype=dtype, device=device))
        return buffers[-1]

    return allocate


def test_outputs_lie_in_the_buffers_that_the_allocator_gave(compiled, device):
    buffers, inputs = [], arguments(device)
    (y,) = placeable(compiled).with_allocator(noting(buffers))(inputs)
    assert not inputs
    assert y.data_ptr() in [buffer.data_ptr() for buffer in buffers]
    torch.testing.assert_close(y, accumulate(*arguments(device)))


def test_the_original_keeps_its_own_allocator(compiled, device):
    buffers, offer = [], placeable(compiled)
    offer.with_allocator(noting(buffers))(arguments(device))
    buffers.clear()
    torch.testing.assert_close(offer(arguments(device)), compiled(arguments(device)))
    assert not buffers


def test_a_launcher_decides_when_kernels_run(compiled, device):
    queue, inputs = [], arguments(device)
    total = inputs[2]
    deferred = placeable(compiled).with_launcher(lambda run, *a, **k: queue.append((run, a, k)))
    (y,) = deferred(inputs)
    assert torch.equal(total, arguments(device)[2])
    for run, args, kwargs in queue:
        run(*args, **kwargs)
    torch.testing.assert_close(y, accumulate(*arguments(device)))
    torch.testing.assert_close(total, arguments(device)[2] + y)


def test_it_is_boxed_and_says_which_inputs_it_writes(compiled):
    offer = placeable(compiled)
    assert offer._boxed_call
    assert offer.mutated_inputs == {2}


def test_a_misaligned_input_is_still_copied_first(compiled, device, monkeypatch):
    checked = align_inputs_from_check_idxs(compiled.current_callable, [2], {2})
    monkeypatch.setattr(compiled, "current_callable", checked)
    x, w, _ = arguments(device)
    total, seen = torch.zeros(17, device=device)[1:].view(4, 4), []

    def launch(run, *args, **kwargs):
        seen.extend(each.data_ptr() % 16 for each in args if isinstance(each, torch.Tensor))
        run(*args, **kwargs)

    (y,) = placeable(compiled).with_launcher(launch)([x, w, total])
    assert set(seen) == {0}
    torch.testing.assert_close(total, y)


def test_anything_else_comes_back_with_no_offer():
    assert placeable(tuple) is tuple
