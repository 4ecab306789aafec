"""Attention that is spelled out, experts and dropout: each tiled variant has eager's gradients.

`python test_grids.py FIRST LAST` tries other seeds of the random attentions.
"""

import math
import random
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, nop
from splitting import as_traced
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import inductor_prims
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from tightfit_graph import emit, extract, tiled, without_square_masks
from tightfit_graph._fx.programs import program_of

LOW = torch.finfo(torch.float32).min
HEADS, WIDTH = 4, 8


def in_tiles(function, variant=-1, decomposed=False, dynamic=False):
    """The function as one of its tiled variants, and a record that its first call fills in."""
    seen = SimpleNamespace(notes=[])

    def partition(joint, _, *, num_fwd_outputs, **__):
        outputs = {"num_fwd_outputs": num_fwd_outputs}
        extract(joint, **outputs)
        variants = [*tiled(joint, heads=False, on_refusal=seen.notes.append, **outputs)]
        joint = (variants or [joint])[variant]
        seen.grids = [x for x in map(program_of, joint.graph.nodes) if x and x.name == "grid"]
        made = (node.meta.get("val") for node in joint.graph.nodes if node.op == "call_function")
        seen.values = [value for value in made if isinstance(value, torch.Tensor)]
        problem = extract(joint, **outputs)
        return emit(joint, problem, as_traced(problem), **outputs)

    table = select_decomp_table() if decomposed else None
    how = {"fw_compiler": nop, "partition_fn": partition, "decompositions": table}
    if dynamic:  # Only Dynamo makes each symbolic size an input.
        torch._dynamo.reset()
        return torch.compile(function, backend=aot_autograd(**how), dynamic=True), seen
    return aot_function(function, **how), seen


def with_gradients(function, inputs):
    leaves = [each for each in inputs if each is not None and each.requires_grad]
    value = function(*inputs)
    return value, torch.autograd.grad((3 * value).sin().sum(), leaves, materialize_grads=True)


def operands(batch=2, queries=257, keys=257):
    def new(*sides):
        return torch.randn(*sides, dtype=torch.float64, requires_grad=True)

    is_real = torch.ones(batch, keys, dtype=torch.bool)
    is_real[-1, :70] = False  # So under a causal mask, some queries see no key.
    heads = (new(batch, length, HEADS, WIDTH) for length in (queries, keys, keys))
    return *heads, new(HEADS), new(16, HEADS), is_real


def distance(scores):
    queries, keys = (torch.arange(side, device=scores.device) for side in scores.shape[-2:])
    return queries[:, None] - keys


def window(scores):
    return (distance(scores) >= 0) & (distance(scores) < 40)


def padded(scores, given):
    return (distance(scores) >= 0) & given.is_real[:, None, None]


def with_sinks(scores, given):
    sinks = given.sinks.view(1, -1, 1, 1).expand(len(scores), -1, scores.size(2), -1)
    both = torch.cat([scores, sinks], -1)
    return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1]


def by_hand(scores, _):
    raised = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return raised / raised.sum(-1, keepdim=True)


SCORES = {
    "plain": lambda s, _: s / 3,
    "soft cap": lambda s, _: (s / 5).tanh() * 5,
    "alibi": lambda s, given: s - given.sinks.detach().abs()[:, None, None] * distance(s) / 64,
    "table": lambda s, given: (
        s + F.embedding(distance(s).abs().clamp(max=15), given.table).permute(2, 0, 1)
    ),
    "temperature": lambda s, given: s * given.sinks[:, None, None],
    "normalized": lambda s, _: s.log_softmax(-1).sin(),
    "by rows": lambda s, _: s * s.square().mean(-1, keepdim=True).rsqrt(),
    "padded apart": lambda s, given: (s - 1e9 * ~given.is_real[:, None, None]) * 1.0,
    "across queries": lambda s, _: s - s.mean(2, keepdim=True),
}
MASKS = {
    "none": lambda s, _: s,
    "causal": lambda s, _: s + torch.where(distance(s) >= 0, 0.0, LOW),
    "window": lambda s, _: s.masked_fill(~window(s), LOW),
    "padded": lambda s, given: s + torch.where(padded(s, given), 0.0, LOW),
    "filled": lambda s, given: torch.where(padded(s, given), s, LOW),
    "two": lambda s, given: (
        s
        + torch.where(distance(s) >= 0, 0.0, -1e9)
        + torch.where(given.is_real[:, None, None], 0.0, -1e9)
    ),
    "soft": lambda s, _: s + torch.where(window(s), 0.0, -5.0),
    "before a cap": lambda s, _: (s + torch.where(window(s), 0.0, LOW)).tanh(),
}
WEIGHTS = {
    "softmax": lambda s, _: s.softmax(-1),
    "sinks": with_sinks,
    "by hand": by_hand,
    "merged": lambda s, _: s.flatten(0, 1).softmax(-1).view_as(s),
    "smoothed": lambda s, _: 0.9 * s.softmax(-1) + 1e-3,
    "centred": lambda s, _: (p := s.softmax(-1)) - p.mean(-1, keepdim=True),
    "gated": lambda s, given: s.softmax(-1) * given.sinks[:, None, None],
    "shifted": lambda s, _: F.pad(s.softmax(-1), (0, 1))[..., 1:],
    "summed": lambda s, _: s.softmax(-1).cumsum(2) / 64,
}


def attention(scores="plain", mask="none", weights="softmax", layers=1):
    def function(query, key, value, sinks, table, is_real):
        given = SimpleNamespace(sinks=sinks, table=table, is_real=is_real)
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        for _ in range(layers):
            found = MASKS[mask](SCORES[scores](query @ key.mT, given), given)
            query = WEIGHTS[weights](found, given) @ value
        return query

    return function


def squares(seen, side=257):
    return [x for x in seen.values if sum(int(each) >= side for each in x.shape) > 1]


@pytest.mark.parametrize(
    ("form", "skips", "decomposed"),
    [
        (("soft cap", "window", "softmax"), True, False),
        (("plain", "padded", "sinks"), True, True),
        (("alibi", "filled", "by hand"), True, False),
        (("temperature", "two", "merged"), True, True),
        (("table", "none", "gated"), False, False),
        (("normalized", "window", "softmax"), False, False),
        (("plain", "causal", "smoothed"), False, False),
        (("plain", "window", "centred"), False, True),
    ],
)
def test_attention_keeps_no_square_value(form, skips, decomposed):
    torch.manual_seed(0)
    function, inputs = attention(*form), operands()
    step, seen = in_tiles(function, decomposed=decomposed)
    torch.testing.assert_close(with_gradients(step, inputs), with_gradients(function, inputs))
    assert (squares(seen), seen.notes) == ([], [])
    assert [each.settings["guide"] for each in seen.grids] == ["spans" if skips else None] * 2


def test_a_window_skips_most_of_the_products():
    step, _ = in_tiles(attention(mask="window"))
    inputs = operands(1, 1024, 1024)
    step(*inputs)
    with torch.profiler.profile(with_flops=True) as profile:
        step(*inputs)
    flops = sum(event.flops for event in profile.events() if event.name == "aten::bmm")
    assert 0 < flops < 4 * HEADS * 1024**2 * WIDTH / 4


@pytest.mark.parametrize("decomposed", [False, True])
def test_layers_that_share_a_trained_bias_keep_no_square_value(decomposed):
    def function(query, key, value, _, table, __):
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        apart = distance(query.new_empty(query.size(2), key.size(2)))
        bias = F.embedding(apart.abs().clamp(max=15), table).permute(2, 0, 1)[None]
        bias = torch.where(apart >= 0, bias, LOW)
        for _ in range(3):
            query = (query @ key.mT + bias).softmax(-1) @ value
        return query

    inputs, (step, seen) = operands(), in_tiles(function, decomposed=decomposed)
    torch.testing.assert_close(with_gradients(step, inputs), with_gradients(function, inputs))
    assert (squares(seen), seen.notes) == ([], [])


def test_one_trace_serves_other_sizes():
    function = attention("soft cap", "padded", "sinks")
    step, seen = in_tiles(function, dynamic=True)
    for sizes in (2, 257, 257), (3, 130, 130), (5, 401, 401):
        inputs = operands(*sizes)
        torch.testing.assert_close(with_gradients(step, inputs), with_gradients(function, inputs))
    assert len(seen.grids) == 2


def test_a_value_that_stays_whole_is_named():
    function, inputs = attention(weights="summed"), operands()
    step, seen = in_tiles(function)
    torch.testing.assert_close(with_gradients(step, inputs), with_gradients(function, inputs))
    assert "aten.cumsum needs all of it" in seen.notes[0]


def test_a_large_value_that_is_not_recognized_is_named_once():
    def function(x, weight):
        rows = x @ weight
        return (rows @ rows.mT).sigmoid().square() @ rows

    step, seen = in_tiles(function)
    step(torch.randn(2, 300, WIDTH), torch.randn(WIDTH, WIDTH, requires_grad=True))
    (note,) = seen.notes
    assert "aten.bmm, of shape (2, 300, 300), stays whole" in note


def test_dropout_is_drawn_in_tiles_and_backward_uses_the_same_mask():
    def function(query, key, value):
        return F.dropout((query @ key.mT).softmax(-1), 0.25) @ value

    # With equal scores and an identity for values, the result is the mask.
    query, key = torch.zeros(2, 2, HEADS, 256, WIDTH, dtype=torch.float64)
    value = torch.eye(256, dtype=torch.float64).repeat(2, HEADS, 1, 1).requires_grad_()
    step, seen = in_tiles(function)
    result = step(query, key, value)
    (gradient,) = torch.autograd.grad(result, value, value.detach())
    torch.testing.assert_close(gradient, result.mT)
    assert not any(each.dtype in (torch.bool, torch.int32) for each in squares(seen, 256))

    kept = (result > 0).double().flatten(0, 2)
    torch.testing.assert_close(result.flatten(0, 2), kept / 256 / 0.75)
    unit = (kept - 0.75) / math.sqrt(0.75 * 0.25)
    again = ((step(query, key, value) > 0).double().flatten(0, 2) - 0.75) / math.sqrt(0.75 * 0.25)
    pairs = unit * unit.roll(1, 0)
    for product in unit, pairs, unit * unit.roll(1, 1), pairs * pairs.roll(1, 1), unit * again:
        assert abs(product.mean()) < 4 / math.sqrt(unit.numel())
    for dim in 0, 1:  # No row and no column is biased.
        assert unit.mean(dim).var() * unit.size(dim) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_inductors_dropout_draws_only_keys_in_any_dtype(dtype):
    def mask(seed):
        drawn = inductor_prims.random([2, 300, 400], seed, "rand")
        if dtype != drawn.dtype:
            drawn = torch.ops.prims.convert_element_type(drawn, dtype)
        return drawn > 0.25

    graph = make_fx(mask, tracing_mode="fake")(seed := torch.tensor(0))
    without_square_masks(graph)
    (draw,) = graph.graph.find_nodes(op="call_function", target=inductor_prims.random)
    assert draw.meta["val"].shape == (2 * 300 + 400,)
    graph.recompile()
    assert graph(seed).double().mean().item() == pytest.approx(0.75, abs=0.005)


@pytest.mark.card
@pytest.mark.parametrize(
    ("form", "hook", "has_flash"),
    [
        (("plain", "none", "softmax"), None, True),
        (("plain", "causal", "sinks"), None, True),
        (("plain", "filled", "by hand"), None, True),
        (("soft cap", "causal", "softmax"), None, False),
        (("plain", "causal", "gated"), None, False),
        (("plain", "causal", "softmax"), lambda gradient: 1.01 * gradient, False),
        (("plain", "causal", "softmax"), lambda gradient: gradient.clamp(-100, 100), False),
    ],
)
@pytest.mark.parametrize("decomposed", [False, True])
def test_flash_attention_is_used_only_where_it_computes_the_same(
    monkeypatch, form, hook, has_flash, decomposed
):
    class Hooked(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: hook(gradient))

    if hook:
        monkeypatch.setitem(WEIGHTS, "softmax", lambda s, _: Hooked.apply(s.softmax(-1)))
    monkeypatch.setitem(MASKS, "causal", lambda s, _: s.masked_fill(distance(s) < 0, -math.inf))
    monkeypatch.setitem(MASKS, "filled", lambda s, _: s.where(distance(s) >= 0, -math.inf))
    function, inputs = attention(*form), [each.detach().cuda() for each in operands()[:5]]
    short = [*(each.bfloat16().requires_grad_() for each in inputs), None]
    exact = [*(each.detach().double().requires_grad_() for each in short[:5]), None]
    step, seen = in_tiles(function, decomposed=decomposed)
    got, want = (with_gradients(*each)[1] for each in ((step, short), (function, exact)))
    for ours, right in zip(got, want, strict=True):
        assert (ours - right).norm() <= 0.03 * right.norm()
    assert bool(seen.grids[-1].settings["flash"]) == has_flash


def check(seed):
    """Tries a random attention, and returns whether it was tiled."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    form = [rng.choice(list(table)) for table in (SCORES, MASKS, WEIGHTS)]
    function = attention(*form, layers=rng.choice([1, 1, 2]))
    inputs = operands(*rng.choice([(1, 289, 289), (2, 257, 257), (3, 129, 200), (2, 300, 161)]))
    step, seen = in_tiles(function, -rng.randint(0, 1), rng.random() < 0.5, rng.random() < 0.2)
    got, want = with_gradients(step, inputs), with_gradients(function, inputs)
    torch.testing.assert_close(got, want, msg=lambda text: f"{form}: {text}")
    return bool(seen.grids)


def test_random_attention_has_eagers_gradients():
    assert sum(map(check, range(5))) >= 3


def mixture(form):
    def function(x, router, up, bias, down):
        weights, experts = (x.float() @ router.float()).softmax(-1).topk(2)
        experts, order = experts.flatten().sort()
        ends = (experts[:, None] <= torch.arange(len(up))).sum(0).int()
        hidden = F.grouped_mm(x[order // 2], up, offs=ends) + bias[experts]
        gate, linear = (
            hidden.chunk(2, -1) if form != "copied" else (hidden[:, ::2], hidden[:, 1::2])
        )
        rows = F.grouped_mm(F.silu(gate) * linear, down, offs=ends)
        if form == "copied":
            rows = torch.empty_like(rows).index_copy_(0, order, rows)
            return (rows.view(len(x), 2, -1) * weights[..., None]).sum(1)
        rows = rows * weights.flatten()[order, None]
        if form == "added":
            return torch.zeros_like(x, dtype=rows.dtype).index_put((order // 2,), rows, True)
        rows = rows[order.argsort()].view(len(x), 2, -1)
        return rows.sum(1) if form == "gathered" else rows.amax(1)

    return function


def experts_operands():
    """One expert gets no token, one a single token, and one more than a tile holds."""
    torch.manual_seed(0)
    x, router = torch.randn(1500, 32), torch.randn(32, 6) / 4
    x[:, :2], x[0, 1], router[:2] = 1, -1, 0
    router[0, 0], router[0, 1], router[1, 2] = -30, 30, -30
    leaves = (
        x,
        router,
        torch.randn(6, 32, 128) / 6,
        torch.randn(6, 128),
        torch.randn(6, 64, 32) / 64,
    )
    return [each.bfloat16().requires_grad_() for each in leaves]


@pytest.mark.parametrize(
    ("form", "decomposed"),
    [("copied", False), ("copied", True), ("gathered", False), ("added", True), ("highest", False)],
)
def test_experts_keep_no_row_for_each_token_and_choice(form, decomposed):
    function, inputs = mixture(form), experts_operands()
    step, seen = in_tiles(function, decomposed=decomposed)
    _, exact = with_gradients(function, [x.detach().float().requires_grad_() for x in inputs])
    (value, got), (want, rounded) = with_gradients(step, inputs), with_gradients(function, inputs)
    assert (value - want).norm() < 0.01 * want.norm()
    for ours, eagers, right in zip(got, rounded, exact, strict=True):
        assert (ours - right).norm() <= 1.5 * (eagers - right).norm()
    assert (got[2][0] == 0).all()
    assert (got[2][2] - exact[2][2]).norm() < 0.1 * exact[2][2].norm()
    whole = [x for x in seen.values if x.numel() >= 3000 * 32 and x._base is None]
    assert bool(whole) == bool(seen.notes) == (form == "highest")


@pytest.mark.parametrize("oddity", ["other groups", "reversed", "a gain for each choice"])
def test_an_unusual_mixture_has_eagers_gradients(oddity):
    def function(x, router, up, bias, down):
        experts, order = (x.float() @ router.float()).topk(2).indices.flatten().sort()
        ends = (experts[:, None] <= torch.arange(len(up))).sum(0).int()
        hidden = F.grouped_mm(x[order // 2], up, offs=ends)[:, :64].tanh()
        others = torch.arange(500, 3001, 500).int() if oddity == "other groups" else ends
        rows = F.grouped_mm(hidden, down, offs=others)
        rows = rows[order.argsort(descending=oddity == "reversed")].view(len(x), 2, -1)
        return (rows * bias[:2, :32] if oddity == "a gain for each choice" else rows).sum(1)

    inputs, (step, _) = experts_operands(), in_tiles(function)
    (value, got), (want, wanted) = with_gradients(step, inputs), with_gradients(function, inputs)
    for ours, right in zip((value, *got), (want, *wanted), strict=True):
        assert (ours - right).norm() <= 0.03 * right.norm()


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(seed)
        except Exception as error:
            print(f"Seed {seed} fails: {error!r:.300}", flush=True)
