"""Row-wise regions in tiles give eager's gradients, in less than one of their wide values."""

import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from families import dropout_as_in_tiles
from stack import EAGER
from torch import nn

import tightfit
from tightfit_measure import peak, read

pytestmark = pytest.mark.usefixtures("fresh")
slow = pytest.mark.slow

ROWS, WIDTH, WIDE = 2 * 509, 16, 1024
ONE_WIDE = ROWS * WIDE * 4
TIGHT = ONE_WIDE * 6 // 10


class Block(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.gain = form, nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.gate, self.up = nn.Linear(WIDTH, WIDE), nn.Linear(WIDTH, WIDE, bias=False)
        self.down, self.both = nn.Linear(WIDE, WIDTH), nn.Linear(WIDTH, 2 * WIDE)
        self.adapter = nn.Sequential(
            nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDE, bias=False)
        )

    def forward(self, h):
        normed = self.gain * (h * h.square().mean(-1, keepdim=True).rsqrt())
        # Rows mix between blocks, as attention makes them.
        return (h + self.down(self.form(self, normed))).roll(1, 1)


def gated(block, h):
    return F.silu(block.gate(h)) * block.up(h)


def fused(block, h):
    gate, up = block.both(h).chunk(2, -1)
    return F.gelu(gate) * up


def adapted(block, h):
    return F.linear(h, block.up.weight.detach()).add(block.adapter(h), alpha=2).relu().square()


def dropped(block, h):
    return F.dropout(block.gate(h).tanh(), 0.25)


def network(form=gated, dtype=torch.float32, depth=2):
    model = nn.Sequential(*(Block(form) for _ in range(depth))).to(dtype)
    x = torch.randn(2, ROWS // 2, WIDTH, dtype=dtype)
    return model, (lambda x: model(x).float().square().mean()), x


def gradients(model, loss, *batch):
    torch.manual_seed(1)
    model.zero_grad()
    loss(*batch).backward()
    return [each.grad for each in model.parameters() if each.grad is not None]


def assert_like_eager(model, step, loss, *batch, tolerance=1e-5):
    found = gradients(model, step, *batch)
    with dropout_as_in_tiles():
        wanted = gradients(model, loss, *batch)
    for got, want in zip(found, wanted, strict=True):
        assert (got - want).float().norm() <= tolerance * want.float().norm()


def held(model, step, *batch):
    model.zero_grad()
    return peak(lambda: step(*batch).backward())


@pytest.mark.parametrize(
    ("form", "dtype", "compiler"),
    [
        (gated, torch.float32, "eager"),
        (gated, torch.bfloat16, "eager"),
        (fused, torch.float32, "eager"),
        (adapted, torch.float32, "eager"),
        (dropped, torch.float32, "eager"),
        *(pytest.param(f, torch.float32, "inductor", marks=slow) for f in (gated, fused, adapted)),
        pytest.param(gated, torch.bfloat16, "inductor", marks=slow),
    ],
)
def test_an_mlp_fits_in_less_than_one_wide_value(form, dtype, compiler):
    model, loss, x = network(form, dtype)
    step = tightfit.compile(loss, {"compile": {"compiler": compiler}}, budget="min")
    assert_like_eager(model, step, loss, x, tolerance=1e-5 if dtype == torch.float32 else 2e-2)
    measured, report = held(model, step, x), tightfit.report(step)
    assert measured <= report.predicted_peak <= min(1.05 * measured, TIGHT)


@slow
def test_under_inductor_backward_uses_the_forwards_dropout_mask():
    model, _, x = network(dropped, torch.float64, depth=1)
    step = tightfit.compile(lambda x: model(x).square().mean(), budget="min")
    bias = model[0].gate.bias
    gradients(model, step, x)
    direction, values = torch.randn_like(bias), []
    slope = bias.grad @ direction
    for move in (1e-3, -2e-3):
        bias.data += move * direction
        torch.manual_seed(1)
        values.append(step(x).item())
    assert (values[0] - values[1]) / 2e-3 == pytest.approx(slope.item(), rel=1e-4)
    assert held(model, step, x) < 2 * ONE_WIDE


def test_a_16_bit_norm_and_an_adapter_are_tiled_though_they_widen_nothing():
    model = nn.Sequential(nn.PReLU(), nn.Linear(64, 64), nn.Linear(64, 4), nn.Linear(4, 64))
    model, x = model.bfloat16(), torch.randn(8191, 64).bfloat16()

    def loss(x):
        h = model[0](x).roll(1, 0).float()
        h = (h * h.square().mean(-1, keepdim=True).rsqrt()).bfloat16()
        return (model[1](h) + 2 * model[3](model[2](h))).roll(1, 0).square().mean()

    floors = []
    for tile in (False, True):
        step = tightfit.compile(loss, EAGER | {"remat": {"tile": tile}}, budget="min")
        floors.append(held(model, step, x))
    assert floors[1] < 0.75 * floors[0]
    assert_like_eager(model, step, loss, x, tolerance=2e-2)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=slow)])
def test_a_symbolic_length_only_changes_the_number_of_tiles(compiler):
    model, loss, x = network(depth=1)
    spec = {"compile": {"compiler": compiler}}
    step = tightfit.compile(loss, spec, budget=TIGHT, dynamic=True)
    for length in (509, 500, 384, 257):
        assert_like_eager(model, step, loss, batch := x[:, :length].contiguous())
        assert held(model, step, batch) <= TIGHT


def test_tiles_are_used_only_as_far_as_the_budget_needs():
    _, loss, x = network()
    plain, tiles = read(lambda: loss(x).backward()), []
    for budget in (2 * plain.peak, TIGHT, "min"):
        step = tightfit.compile(loss, EAGER, budget=budget)
        step(x).backward()
        rows = tightfit.report(step).graphs[0].decisions
        counts = (re.search(r"in (\d+) chunks", row.why) for row in rows if row.action == "split")
        tiles.append(max((int(count[1]) for count in counts), default=0))
    assert tiles[0] == 0 < tiles[1] <= tiles[2]


def test_the_spec_can_forbid_tiles_and_split_loss_forbids_only_the_heads():
    _, loss, x = network(depth=1)
    tightfit.compile(loss, EAGER | {"remat": {"split_loss": False}}, budget=ONE_WIDE)(x)
    with pytest.raises(tightfit.BudgetError):
        tightfit.compile(loss, EAGER | {"remat": {"tile": False}}, budget=ONE_WIDE)(x)


def test_a_refusal_says_why_a_region_stayed_whole():
    _, loss, x = network(lambda block, h: block.gate(h).cumsum(1), depth=1)
    with pytest.raises(tightfit.BudgetError, match=r"stays whole: aten.cumsum .* all the rows"):
        tightfit.compile(loss, EAGER, budget=ONE_WIDE)(x)


@pytest.mark.parametrize("given", [False, True], ids=["teacher", "stored logits"])
def test_distillation_is_tiled(given):
    model, teacher = nn.Linear(WIDTH, WIDE), nn.Linear(WIDTH, WIDE).requires_grad_(False)
    x = torch.randn(ROWS, WIDTH)

    def loss(x, stored):
        wanted = (stored if given else teacher(x)).log_softmax(-1)
        return F.kl_div(model(x).log_softmax(-1), wanted, log_target=True, reduction="batchmean")

    step, batch = tightfit.compile(loss, EAGER, budget=TIGHT), (x, teacher(x))
    assert_like_eager(model, step, loss, *batch)
    assert held(model, step, *batch) <= TIGHT


def test_a_confident_16_bit_softmax_keeps_the_digits_of_its_gradient():
    model, labels = nn.Linear(WIDTH, WIDE, bias=False), torch.randint(WIDE, (ROWS,))
    model.weight.data = F.normalize(model.weight.data)
    x = (40 * model.weight.detach()[labels]).bfloat16()
    loss = lambda x: F.cross_entropy(model(x).float(), labels)  # noqa: E731
    step = tightfit.compile(loss, EAGER, budget="min")
    assert_like_eager(model.bfloat16(), step, loss, x, tolerance=1e-2)


def test_a_dump_of_a_tiled_graph_runs_with_torch_alone(tmp_path):
    _, loss, x = network(depth=1)
    spec = EAGER | {"graph": {"dump": str(tmp_path), "dump_inputs": True}}
    value = tightfit.compile(loss, spec, budget=TIGHT)(x)
    (script,) = tmp_path.glob("**/forward/graph.py")
    assert "run_loop(" in script.read_text()
    assert "tightfit." not in script.read_text().partition('"""\n')[2]
    names = runpy.run_path(str(script))
    torch.testing.assert_close(names["forward"](*names["load_inputs"](script.parent))[0], value)


def test_routing_is_never_decided_twice():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))

    def loss(h):
        for layer in model:
            h = layer(h).gather(1, layer(h).topk(WIDTH).indices)
        return h.sum()

    step = tightfit.compile(loss, EAGER, budget="min")
    step(torch.randn(ROWS, WIDTH))
    rows = tightfit.report(step).graphs[0].decisions
    assert {row.action for row in rows if row.what == "aten.topk"} == {"kept"}
