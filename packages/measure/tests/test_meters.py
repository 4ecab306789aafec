import time

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tightfit_measure import peak, read, time_pairs
from tightfit_measure._flops import op_flops

MIB = 2**20


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def mebibytes(count, device):
    return torch.empty(count * MIB, dtype=torch.uint8, device=device)


def test_the_peak_is_the_most_held_at_once_above_what_was_held_before(device):
    held_before = mebibytes(16, device)

    def step():
        first, second = mebibytes(2, device), mebibytes(4, device)
        del first, second
        return mebibytes(2, device), held_before[:MIB]

    assert peak(step, device) == read(step, device).peak == 6 * MIB


def test_memory_kept_between_steps_counts(device):
    kept = []
    assert peak(lambda: [kept.append(mebibytes(2, device)) for _ in range(3)], device) == 6 * MIB


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (torch.mm, [(3, 5), (5, 7)]),
        (torch.bmm, [(2, 30, 50), (2, 50, 70)]),
        (functional.linear, [(2, 3, 5), (7, 5), (7,)]),
        (torch.baddbmm, [(2, 3, 7), (2, 3, 5), (2, 5, 7)]),
        (lambda x, w: functional.conv1d(x, w, dilation=2), [(2, 4, 11), (6, 4, 3)]),
        (lambda x, w: functional.conv2d(x, w, stride=[2], padding=1), [(2, 4, 9, 8), (6, 4, 3, 3)]),
        (lambda x, w: functional.conv_transpose2d(x, w, stride=2), [(2, 4, 5, 6), (4, 6, 3, 3)]),
    ],
)
def test_flops_agree_with_torchs_counter_in_forward_and_backward(op, shapes, device):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]

    def step():
        op(*inputs).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    assert read(step, device).flops == counter.get_total_flops() > 0


def test_a_grouped_product_counts_each_row_once():
    rows, experts = torch.randn(24, 16, requires_grad=True), torch.randn(3, 16, 8).requires_grad_()
    ends = torch.tensor([8, 8, 24], dtype=torch.int32)
    step = lambda: functional.grouped_mm(rows, experts, offs=ends).square().sum().backward()  # noqa: E731
    assert read(step).flops == 3 * 2 * 24 * 16 * 8


def test_a_grouped_convolution_pays_only_within_groups_and_for_wanted_gradients(device):
    image = torch.randn(2, 8, 5, 5, device=device)
    weight = torch.randn(8, 2, 1, 1, device=device, requires_grad=True)
    forward = 2 * (2 * 5 * 5) * 8 * 2
    step = lambda: functional.conv2d(image, weight, groups=4).sum().backward()  # noqa: E731
    assert read(step, device).flops == 2 * forward


def test_a_product_inside_another_is_counted_once():
    bias, left, right = torch.randn(3, 7), torch.randn(2, 3, 5), torch.randn(2, 5, 7)
    assert read(lambda: torch.addbmm(bias, left, right)).flops == 2 * 2 * 3 * 5 * 7


@pytest.mark.parametrize(
    ("device", "kernel"),
    [
        ("cpu", SDPBackend.FLASH_ATTENTION),
        pytest.param("cuda", SDPBackend.FLASH_ATTENTION, marks=pytest.mark.cuda),
        pytest.param("cuda", SDPBackend.EFFICIENT_ATTENTION, marks=pytest.mark.cuda),
        pytest.param("cuda", SDPBackend.CUDNN_ATTENTION, marks=pytest.mark.cuda),
    ],
)
def test_fused_attention_is_two_products_forward_and_five_backward(device, kernel):
    dtype = torch.float16 if device == "cuda" else torch.float32
    query, key, value = (
        torch.randn(2, 3, length, 64, device=device, dtype=dtype, requires_grad=True)
        for length in (64, 128, 128)
    )

    def step():
        with sdpa_kernel(kernel):
            functional.scaled_dot_product_attention(query, key, value).sum().backward()

    assert read(step, device).flops == 7 * (2 * 2 * 3 * 64 * 128 * 64)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize(("suffix", "widths"), [("", 8 + 4), ("_backward", 3 * 8 + 2 * 4)])
def test_cuda_attention_formulas_follow_the_ops_schemas(kernel, suffix, widths):
    name = f"_scaled_dot_product_{kernel}_attention{suffix}"
    known = {"query": [2, 3, 5, 8], "key": [2, 3, 7, 8], "value": [2, 3, 7, 4]}
    arguments = getattr(torch.ops.aten, name).default._schema.arguments
    shapes = [known.get(argument.name, []) for argument in arguments]
    assert op_flops(name, shapes, []) == 2 * (2 * 3 * 5 * 7) * widths


def test_pairs_alternate_so_that_drift_and_an_outlier_cancel(monkeypatch, device):
    clock = [0.0]
    durations = iter([2, 1, 4, 2, 90, 3])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def step():
        clock[0] += next(durations)

    timing = time_pairs(step, lambda: step(), device, pairs=3)
    assert (timing.ratio, timing.ours, timing.theirs) == (2, 4, 2)


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(ValueError, match=r"'meta'.*cpu or cuda"):
        peak(list, "meta")
    with pytest.raises(ValueError, match="at least 1"):
        time_pairs(list, list, pairs=0)


@pytest.mark.cuda
def test_reserved_bytes_count_the_segment_that_a_small_block_lies_in():
    reading = read(lambda: mebibytes(2, "cuda"), "cuda")
    assert (reading.peak, reading.reserved) == (2 * MIB, 20 * MIB)
