"""Gathers inside the graph. Each function runs on both ranks at once."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from sharding import (
    MIB,
    NOISE,
    Chain,
    assert_gradients,
    batches,
    collectives_of,
    gathering_in_graph,
    held_after_forward,
    measured,
    on_each_rank,
    spec,
)
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit_remat import ScheduleError

GATHER = "all_gather_into_tensor"
PADDING = MIB if torch.__version__ < "2.16" else MIB // 2
"""DTensor pads an uneven gradient in a whole copy, where an even one needs only its shard.

An older one pads the last shard in a copy of its own first.
"""


def regathered(step):
    return sum(graph.regathered_bytes for graph in tightfit.report(step).graphs)


def trained_once(rank, whole, settings, inputs, **sharding):
    torch.compiler.reset()
    model = gathering_in_graph(whole, **sharding)
    step = tightfit.compile(model, settings)
    step(inputs[rank]).backward()
    assert_gradients(model, whole, inputs)
    return model, step


def _six_layers(rank, width, settings, most):
    inputs = batches(width, 8, 8)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*regather")
        model, step = trained_once(rank, Chain(width), settings, inputs)
    reading, held = measured(model, step, inputs[rank]), held_after_forward(step, inputs[rank])
    assert held < width * width * 4 / 4
    assert reading.between_ops <= most
    assert reading.peak <= tightfit.report(step).predicted_peak + NOISE
    assert regathered(step) >= 5 * 512 * width * 4


def always_holds_one_weight_at_a_time(rank):
    _six_layers(rank, 512, spec(regather="always"), 4.1 * MIB)


def uneven_shards_are_not_kept_either(rank):
    _six_layers(rank, 511, spec(regather="always", policy="save_all"), 4.1 * MIB + PADDING)


def saving_nothing_does_not_gather_everything_at_once(rank):
    """Four shards of gradient, one weight and its gradient. All the weights would be 6 MiB."""
    activations = 6 * 8 * 512 * 4
    _six_layers(rank, 512, spec(policy="min_cut", saved_ratio=0), 4 * MIB + activations + NOISE)


def a_cast_of_the_gathered_weight_is_not_kept(rank):
    whole, inputs = Chain(255, 3, bias=True), batches(255, 8, 8, dtype=torch.float64)
    model = gathering_in_graph(whole, torch.float64, axis=1)
    step = tightfit.compile(model, spec(regather="always", policy="min_cut"))
    step(inputs[rank]).backward()
    assert_gradients(model, whole.double(), inputs)
    assert held_after_forward(step, inputs[rank]) < 255 * 255 * 2


def auto_keeps_what_the_budget_allows(rank):
    whole, inputs = Chain(256), batches(256, 512, 512)
    _, free = trained_once(rank, whole, spec(), inputs)
    model, lowest = trained_once(rank, whole, spec(budget="min"), inputs)
    top, floor = (tightfit.report(each).predicted_peak for each in (free, lowest))
    assert measured(model, lowest, inputs[rank]).peak <= floor + NOISE
    model, middle = trained_once(rank, whole, spec(budget=(top + 2 * floor) // 3), inputs)
    assert measured(model, middle, inputs[rank]).peak <= tightfit.report(middle).budget + NOISE
    assert 0 == regathered(free) < regathered(middle) <= regathered(lowest)


def never_gathers_once_at_any_budget(rank):
    inputs = batches(64, 8, 8)
    _, step = trained_once(rank, Chain(64, 3), spec(regather="never", budget="min"), inputs)
    assert collectives_of(lambda: step(inputs[rank]).backward()).count(GATHER) == 3


def ranks_with_different_budgets_run_the_same_collectives(rank):
    inputs = batches(256, 512, 384)
    settings = spec(budget=["min", None][rank])
    model, step = trained_once(rank, Chain(256, 4), settings, inputs)
    planned = on_each_rank(regathered(step))
    assert planned[0] > planned[1] == 0
    assert measured(model, step, inputs[rank]).peak <= tightfit.report(step).predicted_peak + NOISE
    ran = on_each_rank(collectives_of(lambda: step(inputs[rank]).backward()))
    assert ran[0] == ran[1]
    assert ran[0].count(GATHER) == 4 + planned[0] // (256 * 256 * 4)


def ranks_may_recompile_at_different_steps(rank):
    whole = Chain(256, 4)
    model = gathering_in_graph(whole)
    step = tightfit.compile(model, spec(budget="2.2MiB"))
    plans = []
    for rows in (8, 8), (8, 512), (8, 512), (512, 8):
        inputs = batches(256, *rows)
        step(inputs[rank]).backward()
        assert_gradients(model, whole, inputs)
        plans.append([size > 0 for size in on_each_rank(regathered(step))])
        assert measured(model, step, inputs[rank]).peak <= 2.2 * MIB + NOISE
    assert plans[:2] == [[False, False], [False, True]]
    assert plans[3][0]


def a_rank_that_cannot_fit_stops_the_others(rank):
    step = tightfit.compile(gathering_in_graph(Chain(64, 2)), spec(budget="1MiB"))
    with pytest.raises(
        tightfit.BudgetError, match=["Rank 1 cannot fit", "and the budget is"][rank]
    ):
        step(batches(64, 8, 8192)[rank])


def different_models_are_an_error_on_every_rank(rank):
    step = tightfit.compile(gathering_in_graph(Chain(64, 2 + rank)), spec())
    with pytest.raises(ScheduleError, match="Ranks 0 and 1 disagree"):
        step(torch.randn(8, 64))


class Mixing(nn.Module):
    """Checkpointed layers that each add the other rank's input to their own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def layer(self, linear, h):
        total = all_reduce(h.detach()[:1].clone(), "sum", dist.group.WORLD)
        return nn.functional.dropout(linear(h * total.sin()), 0.2).tanh()

    def forward(self, h):
        for linear in self.layers:
            h = checkpoint(self.layer, linear, h, use_reentrant=False)
        return h.mean()


def checkpointed_collectives_repeat_alike_at_any_budget(rank):
    model, batch = Mixing(), batches(32, 64, 4096)[rank]
    eager = copy.deepcopy(model)
    step = tightfit.compile(model, spec(budget=[None, "min"][rank]))
    for each in step, eager:
        torch.manual_seed(1)
        each(batch).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, eager)))
    step(batch).backward()  # Adding to gradients has a plan of its own, whose tracing would count.
    for _ in "adding", "first":
        assert collectives_of(lambda: step(batch).backward()) == ["all_reduce"] * 8
        model.zero_grad()


def inductor_keeps_the_gathers_apart(rank):
    _six_layers(rank, 511, spec("inductor", regather="always"), 4.1 * MIB + PADDING)


def inductor_joins_the_other_ranks_gathers(rank):
    inputs = batches(255, 512, 384)
    settings = spec("inductor", budget=["min", None][rank])
    model, step = trained_once(rank, Chain(255, 4, bias=True), settings, inputs)
    assert measured(model, step, inputs[rank]).peak <= tightfit.report(step).predicted_peak + NOISE
    assert on_each_rank(regathered(step) > 0) == [True, False]


def the_graph_tree_runtime_joins_them_too(rank):
    whole, inputs = Chain(256, 4), batches(256, 512, 384)
    settings = spec(budget=["min", None][rank]) | {"runtime": {"kind": "graph_tree"}}
    model, step = trained_once(rank, whole, settings, inputs)
    for _ in range(3):
        step(inputs[rank]).backward()
        assert_gradients(model, whole, inputs)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(4001, 32), nn.Linear(32, 4001, bias=False)
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(2))
        self.mixes = nn.ModuleList(nn.Linear(32, 96) for _ in range(2))
        self.mixes[0].requires_grad_(False)

    def block(self, index, h):
        q, k, v = self.mixes[index](self.norms[index](h))[None, None].chunk(3, -1)
        return h + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)[0, 0]

    def forward(self, tokens):
        h = checkpoint(self.block, 0, self.embed(tokens), use_reentrant=False)
        torch._dynamo.graph_break()
        return nn.functional.cross_entropy(self.head(self.block(1, h)), tokens)


def a_language_model_in_two_graphs_shares_its_budget(rank):
    whole = Language()
    inputs = [torch.randint(4001, (count,)) for count in (512, 64)]
    for mode in "auto", "always":
        model, step = trained_once(rank, whole, spec(budget="9MiB", regather=mode), inputs)
        for _ in range(2):
            step(inputs[rank]).backward()
            assert_gradients(model, whole, inputs)
        assert measured(model, step, inputs[rank]).peak <= 9 * MIB + NOISE
