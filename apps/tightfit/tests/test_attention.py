"""Long masked attention holds no length-by-length mask, and gives eager's values for any mask."""

import pytest
import torch
import torch.nn.functional as F
from stack import EAGER
from torch import nn
from torch.profiler import profile

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")

LENGTH, HEADS, SHARED, SIDE = 1201, 4, 2, 8
SQUARE = 2 * LENGTH * LENGTH * 4


class Attending(nn.Module):
    """As transformers does, it makes its mask from positions and repeats its keys and values."""

    def __init__(self, finite=False):
        super().__init__()
        self.finite, self.query = finite, nn.Linear(16, HEADS * SIDE)
        self.shared = nn.ModuleList(nn.Linear(16, SHARED * SIDE, bias=False) for _ in "kv")

    def forward(self, x, documents, is_real, window):
        batch, length, _ = x.shape
        query, *shared = (
            layer(x).view(batch, length, -1, SIDE).transpose(1, 2)
            for layer in (self.query, *self.shared)
        )
        sides = batch, SHARED, HEADS // SHARED, length, SIDE
        key, value = (each[:, :, None].expand(sides).reshape(query.shape) for each in shared)
        at = torch.arange(length, device=x.device)
        mask = (at <= at[:, None]) & (at > at[:, None] - window) & is_real[:, None, None, :]
        mask = mask & (documents[:, None, :, None] == documents[:, None, None, :])
        if self.finite:
            mask = torch.where(mask, 0, torch.finfo(x.dtype).min).to(x.dtype)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, scale=0.4)
        return (mixed.transpose(1, 2).flatten(2) * is_real[..., None]).float().square().mean()


def batch(kind, length=LENGTH, dtype=torch.float32, device="cpu"):
    at = torch.arange(length).repeat(2, 1)
    is_real = {"left": at >= torch.tensor([[300], [70]]), "right": at < torch.tensor([[900], [5]])}
    parts = (
        torch.randn(2, length, 16).to(dtype),
        at // 333 * (kind == "packed"),
        is_real.get(kind, at >= 0),
        torch.tensor({"window": 100, "nearly causal": length - 1}.get(kind, length)),
    )
    return [part.to(device) for part in parts]


KINDS = "causal", "nearly causal", "left", "right", "packed", "window"


def assert_like_eager(model, step, given, tolerance):
    found = [
        (x := call(*given), *torch.autograd.grad(x, [*model.parameters()]))
        for call in (step, model)
    ]
    for got, want in zip(*found, strict=True):
        assert (got - want).float().norm() <= tolerance * want.float().norm()


@pytest.mark.parametrize(
    ("spec", "budget", "dtype", "finite"),
    [
        (EAGER, None, torch.float32, False),
        (EAGER, "min", torch.float32, True),
        (EAGER, "min", torch.bfloat16, False),
        (EAGER | {"runtime": {"kind": "graph_tree"}}, SQUARE // 2, torch.float32, False),
        pytest.param({}, "min", torch.float32, False, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_one_compilation_serves_every_mask(spec, budget, dtype, finite):
    model = Attending(finite).to(dtype)
    step = tightfit.compile(model, spec, budget=budget)
    for kind in KINDS:
        given = batch(kind, dtype=dtype)
        assert_like_eager(model, step, given, 1e-5 if dtype == torch.float32 else 2e-2)
        measured = peak(lambda given=given: step(*given).backward())
        assert measured <= tightfit.report(step).predicted_peak <= SQUARE // 2
        model.zero_grad()


@pytest.mark.parametrize("kind", ["causal", "nearly causal"])
def test_only_a_plain_causal_mask_reaches_the_kernel_as_a_flag(kind):
    step, given = tightfit.compile(Attending(), EAGER), batch(kind)
    step(*given)
    with profile(record_shapes=True) as seen:
        step(*given)
    calls = [event for event in seen.events() if event.name.endswith("attention_for_cpu")]
    assert {(call.concrete_inputs[4], bool(call.input_shapes[5])) for call in calls} == {
        (kind == "causal", kind != "causal")
    }


def test_symbolic_lengths():
    model = Attending()
    step = tightfit.compile(model, EAGER, budget=SQUARE // 2, dynamic=True)
    for length, kind in (LENGTH, "packed"), (1024, "causal"), (1025, "left"):
        assert_like_eager(model, step, batch(kind, length), 1e-5)


@pytest.mark.cuda
@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "spec",
    [EAGER, {}, EAGER | {"runtime": {"kind": "graph_tree"}}],
    ids=["eager", "inductor", "tree"],
)
def test_on_a_card_the_budget_holds_with_no_room_for_the_mask(spec, dtype):
    model, given = Attending().to("cuda", dtype), batch("packed", 16383, dtype, "cuda")
    step = tightfit.compile(model, spec, budget="200MiB")
    assert peak(lambda: [step(*given).backward() for _ in range(3)], "cuda") <= 200 * 2**20


@pytest.mark.card
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("budget", [None, "min"])
def test_a_cards_kernels_give_eagers_values(budget, dtype):
    model = Attending().to("cuda", dtype)
    step = tightfit.compile(model, EAGER, budget=budget)
    for kind in KINDS:
        given = batch(kind, dtype=dtype, device="cuda")
        assert_like_eager(model, step, given, 1e-4 if dtype == torch.float32 else 2e-2)
