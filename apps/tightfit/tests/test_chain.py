"""A step as a chain of blocks: what is traced, what is chosen, and that it is as in eager."""

import copy
import gc
import random
import weakref

import pretrained
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import tightfit
import tightfit_measure as measure

pytestmark = pytest.mark.usefixtures("fresh")
WIDTH, ROWS, WORDS = 32, 512, 256
X = ROWS * WIDTH * 4


def spec(compiler="eager", **remat):
    return {"compile": {"compiler": compiler}, "remat": remat}


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.dropout(F.gelu(self.up(self.norm(x)))))


class Net(nn.Module):
    def __init__(self, depth=8, block=Block, **settings):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(block(**settings) for _ in range(depth))

    def hidden(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, ids):
        return F.cross_entropy(self.head(self.hidden(self.words(ids))), ids)


def ids(rows=ROWS):
    return torch.randint(WORDS, (rows,), generator=torch.Generator().manual_seed(rows))


def run(model, batch, call=None):
    model.zero_grad()
    torch.manual_seed(1)
    return measure.peak(lambda: (call or model)(batch).backward())


def assert_alike(model, plain):
    grads = ([each.grad for each in x.parameters()] for x in (model, plain))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def train(model, budget, batches, **settings):
    """Trains beside eager, and returns the last report."""
    plain = copy.deepcopy(model)
    tightfit.apply(model, spec(**settings), budget=budget)
    for batch in batches:
        assert run(model, batch) <= budget
        run(plain, batch)
        assert_alike(model, plain)
    return tightfit.report(model)


def test_a_block_is_traced_once_for_every_layer_and_length():
    counters.clear()
    report = train(Net(), 40 * X, map(ids, (300, 100, 512, 77, 400)))
    assert [link.name for link in report.chain] == [*(f"blocks.{i}" for i in range(8)), "head"]
    assert counters["stats"]["unique_graphs"] == 2


def test_a_frozen_embedding_costs_the_first_block_no_trace_of_its_own():
    counters.clear()
    (model := Net()).words.requires_grad_(False)
    train(model, 40 * X, [ids()])
    assert counters["stats"]["unique_graphs"] == 2


def test_the_modules_that_a_function_calls_are_chained():
    model, batch = Net(), ids()
    plain, step = (
        copy.deepcopy(model),
        tightfit.compile(lambda x: 2 * model(x), spec(), budget=30 * X),
    )
    assert run(model, batch, step) <= 30 * X
    run(plain, batch, lambda x: 2 * plain(x))
    assert_alike(model, plain)
    assert tightfit.report(step).chain[0].name == "model.blocks.0"


@pytest.mark.parametrize(
    ("blocks", "depth", "links"), [("never", 8, 0), ("auto", 2, 0), (["blocks.*"], 2, 3)]
)
def test_the_spec_says_what_the_blocks_are(blocks, depth, links):
    assert len(train(Net(depth), 30 * X, [ids()], blocks=blocks).chain) == links


def test_a_pattern_that_matches_nothing_is_an_error():
    tightfit.apply(model := Net(), spec(blocks=["layers.*"]), budget="1GiB")
    for _ in range(2):
        with pytest.raises(tightfit.SpecError, match=r"matches no module.*blocks"):
            model(ids())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_inputs_are_rebuilt_with_the_same_dropout(compiler):
    model, batch, found = Net(24, dropout=0.2), ids(), []
    for budget in 1000 * X, 32 * X:
        tightfit.apply(model, spec(compiler), budget=budget)
        assert run(model, batch) <= budget
        found.append([each.grad for each in model.parameters()])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)
    assert "rebuilt" in {link.input for link in tightfit.report(model).chain}


def test_inputs_are_parked_before_they_are_rebuilt():
    report = train(Net(24), 32 * X, [ids()] * 2, offload="auto")
    assert {link.input for link in report.chain} == {"parked", "kept"}


def test_a_longer_batch_than_was_planned_for_compiles_no_more_than_it_must():
    report = train(Net(), 40 * X, map(ids, (100, 512, 100)))
    assert report.extra_compute == 0


def test_earlier_blocks_let_go_when_the_rest_of_the_step_turns_out_larger():
    class Late(Net):
        def forward(self, ids):
            hidden = self.hidden(self.words(ids))
            if ids[0] >= 0:  # No whole graph can take this.
                hidden = self.hidden(hidden)
            return F.cross_entropy(self.head(hidden), ids)

    report = train(Late(dropout=0.1), 60 * X, [ids()])
    assert report.chain[0].activations == "recomputed"


def test_later_micro_batches_fit_beside_the_gradients():
    model, batch, budget = Net(), ids(), 30 * X
    plain = copy.deepcopy(model)
    tightfit.apply(model, spec(), budget=budget)
    assert measure.peak(lambda: [model(batch).backward() for _ in range(3)]) <= budget
    [plain(batch).backward() for _ in range(3)]
    assert_alike(model, plain)


def test_a_second_backward_rebuilds_again():
    model, batch = Net(24, dropout=0.2), ids()
    plain = copy.deepcopy(model)
    tightfit.apply(model, spec(), budget=32 * X)
    for each in model, plain:
        torch.manual_seed(1)
        loss = each(batch)
        with (
            pytest.warns(UserWarning, match="retain_graph")
            if each is model
            else torch.enable_grad()
        ):
            loss.backward(retain_graph=True)
            loss.backward()
    assert_alike(model, plain)


def test_an_input_that_is_changed_between_the_blocks_is_copied_first():
    class Inner(Block):
        def forward(self, x):
            return self.down(F.gelu(self.up(x.tanh())))

    class InPlace(Net):
        def hidden(self, x):
            x = x + 0
            for block in self.blocks:
                x += block(x)
            return x

    assert train(InPlace(block=Inner), 36 * X, [ids()] * 2).chain


def test_a_bias_that_changes_before_backward_does_not_reach_the_rerun():
    model, batch = Net(24), ids()
    plain = copy.deepcopy(model)
    tightfit.apply(model, spec(), budget=32 * X)
    for each in model, plain:
        loss = each(batch)
        with torch.no_grad():
            each.blocks[0].up.bias += 1
        loss.backward()
    assert tightfit.report(model).chain[1].input == "rebuilt"
    assert_alike(model, plain)


def test_a_weight_that_changes_before_backward_is_an_error_as_in_eager():
    tightfit.apply(model := Net(24), spec(), budget=32 * X)
    loss = model(ids())
    with torch.no_grad():
        model.blocks[0].up.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Normed(Block):
    def __init__(self):
        super().__init__(0.1)
        self.norm = nn.BatchNorm1d(WIDTH)


def test_the_whole_graph_takes_over_from_a_chain_that_does_not_fit():
    # A block that updates statistics cannot be run again, so the chain rebuilds no input.
    report = train(Net(24, Normed), 34 * X, [ids()] * 2)
    assert not report.chain


def test_a_call_that_has_changed_python_objects_is_not_run_twice():
    class Counting(Net):
        calls = 0

        def forward(self, ids):
            self.calls += 1
            return super().forward(ids)

    tightfit.apply(model := Counting(24, Normed), spec(), budget=34 * X)
    with pytest.raises(tightfit.BudgetError, match="Call it again"):
        model(ids())
    assert run(model, ids()) <= 34 * X
    assert model.calls == 2


def test_a_block_with_a_graph_break_runs_as_several_links():
    class Broken(Block):
        def forward(self, x):
            wide = F.gelu(self.up(self.norm(x)))
            torch._dynamo.graph_break()
            return x + self.down(wide)

    report = train(Net(block=Broken), 56 * X, [ids()] * 2)
    assert [link.name for link in report.chain[:3]] == ["blocks.0", "blocks.0", "blocks.1"]


def test_the_scripts_own_checkpoints_are_traced_as_a_whole():
    class Checkpointed(Net):
        def forward(self, ids):
            x = self.words(ids)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return F.cross_entropy(self.head(x), ids)

    report = train(Checkpointed(4), 30 * X, [ids()])
    assert (len(report.graphs), report.chain) == (1, ())


def test_max_sizes_is_checked_with_no_further_trace():
    counters.clear()
    tightfit.apply(model := Net(), spec(max_sizes={"ids": [512]}), budget=30 * X)
    model(ids(64)).backward()
    assert counters["stats"]["unique_graphs"] <= 2
    tightfit.apply(model, spec(max_sizes={"ids": [8192]}), budget=30 * X)
    with pytest.raises(tightfit.BudgetError, match="max_sizes"):
        model(ids(64))


def test_a_step_leaves_no_tensor_behind_and_does_not_hold_its_model():
    tightfit.apply(model := Net(), spec(), budget=30 * X)
    run(model, ids())
    outputs = []
    model.blocks[3].register_forward_hook(
        lambda *x: outputs.append(weakref.ref(x[2].untyped_storage()))
    )
    gc.disable()
    try:
        model(ids()).backward()
        assert outputs[0]() is None
    finally:
        gc.enable()
    weight = weakref.ref(model.blocks[0].up.weight)
    del model
    gc.collect()
    assert weight() is None


def language_model(**sizes):
    return pretrained.language_model(num_hidden_layers=4, **sizes)


def test_a_block_that_dynamo_cannot_take_is_checkpointed_and_named():
    model, batch = language_model(), pretrained.labelled(2, 64)
    for layer in model.model.layers:
        layer.mlp.forward = torch.compiler.disable(layer.mlp.forward)
    tightfit.apply(model, spec(), budget="min")
    model(**batch).loss.backward()
    report = tightfit.report(model)
    assert {link.activations for link in report.chain[:4]} == {"recomputed"}
    assert "Uncompiled in model.layers.0-3: " in str(report)


@torch._dynamo.config.patch(recompile_limit=2)
def test_a_block_whose_guards_keep_failing_runs_uncompiled(monkeypatch):
    monkeypatch.setattr("tightfit_chain._run.blocks._TRACES", 2)
    model, batch = language_model(), pretrained.labelled(2, 16)
    tightfit.apply(model, spec(), budget="1GiB")
    for number in range(4):
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.5 - number / 100
        model(**batch).loss.backward()
    assert "traced 2 times" in tightfit.report(model).chain[0].why_uncompiled


def test_the_cache_is_made_only_if_the_script_may_want_it():
    model, batch = language_model(), pretrained.labelled(2, 16)
    tightfit.apply(model, spec(), budget="1GiB")
    with pytest.raises(RuntimeError, match="use_cache=True"):
        model(**batch).past_key_values.get_seq_length()
    assert tightfit.report(model).chain
    with torch.no_grad():
        assert model(batch["input_ids"]).past_key_values.get_seq_length() == 16


@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_long_rows_have_no_square_mask(kind):
    length, model = 2048, language_model(max_position_embeddings=2048, use_cache=False)
    batch = pretrained.labelled(1, length)
    if kind == "padded":
        batch["attention_mask"] = (torch.arange(length) < 1500).long()[None]
    else:
        batch["position_ids"] = (torch.arange(length) % 700)[None]
    plain = copy.deepcopy(model)
    tightfit.apply(model, spec(), budget=length * length)
    for each in plain, model:
        peak = measure.peak(lambda each=each: each(**batch).loss.backward())
    assert peak <= length * length
    assert tightfit.report(model).chain
    assert_alike(model, plain)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_peak_is_as_predicted(compiler):
    model, batch = Net(), ids()
    tightfit.apply(model, spec(compiler), budget=40 * X)
    run(model, batch)
    peak, report = run(model, batch), tightfit.report(model)
    assert 0.97 * report.predicted_peak <= peak <= report.predicted_peak <= 40 * X
    model.zero_grad()
    flops = measure.read(lambda: model(batch).backward()).flops
    assert flops == sum(x.calls * x.flops for x in report.graphs) + sum(
        x.flops for x in report.chain
    )


def test_a_percentage_is_of_the_fastest_chains_peak():
    model, batch = Net(), ids()
    tightfit.apply(model, spec(), budget="1GiB")
    fastest = run(model, batch)
    tightfit.apply(model, spec(), budget="50%")
    assert (
        run(model, batch) <= tightfit.report(model).budget == pytest.approx(fastest / 2, rel=0.02)
    )


def test_blocks_under_the_scripts_own_disable_stay_uncompiled():
    class Disabled(Net):
        hidden = torch.compiler.disable(Net.hidden)

    report = train(Disabled(), 1000 * X, [ids()])
    assert "torch.compiler.disable" in report.chain[0].why_uncompiled


def test_room_is_made_before_an_autograd_function_that_no_step_has_shown():
    class Hungry(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + x.repeat(30, 1).mean()

        @staticmethod
        def backward(ctx, gradient):
            return gradient + gradient.sum() / gradient.numel()

    class Ending(Net):
        def forward(self, ids):
            return Hungry.apply(self.hidden(self.words(ids))).square().mean()

    train(Ending(), 48 * X, [ids()] * 3)


def test_a_pretrained_model_goes_on_as_a_whole_graph_where_the_chain_has_no_room():
    model, batch = language_model(), pretrained.labelled(2, 256)
    tightfit.apply(model, spec(), budget="min")
    model(**batch).loss.backward()
    model.zero_grad()
    tightfit.apply(model, spec(), budget=(floor := tightfit.report(model).budget))
    assert measure.peak(lambda: model(**batch).loss.backward()) <= floor


@pytest.mark.parametrize("effect", ["attribute", "random"])
def test_no_effect_of_a_refused_forward_happens_twice(effect):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(8))
            self.blocks, self.scale = nn.Sequential(*layers), torch.ones(())

        def forward(self, x):
            scale = self.scale.add_(1) if effect == "attribute" else random.uniform(0, 1)
            return self.blocks(x * scale).sum()

    plain, x = copy.deepcopy(model := Scaled()), torch.randn(ROWS, WIDTH)
    tightfit.apply(model, spec(), budget=int(5.6 * X))
    random.seed(0)
    if effect == "attribute":
        with pytest.raises(tightfit.BudgetError, match="Call it again"):
            model(x)
        assert model.scale == 2
    else:
        loss = model(x)
        random.seed(0)
        torch.testing.assert_close(loss, plain(x))
        assert not tightfit.report(model).chain


@pytest.mark.slow
def test_late_logits_refuse_a_partial_gradient_though_the_loss_was_needed_earlier():
    model = pretrained.language_model(num_hidden_layers=4)
    model.register_forward_hook(lambda _, __, result: result.loss.isfinite().item() and None)
    tightfit.apply(model, spec(), budget="1MiB")
    result = model(**pretrained.labelled(1, 128))
    result.logits.retain_grad()
    with pytest.raises(RuntimeError, match="only a part"):
        result.loss.backward()


def add_in_place(x, shift):
    x += shift
    return x


def add_through_data(x, shift):
    x.data.add_(shift.detach())
    return x


def free_the_output(x, shift):
    return x.pop() * 0.9 + shift


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("between", [add_in_place, add_through_data, free_the_output])
def test_an_input_is_rebuilt_only_if_it_is_the_last_blocks_output_as_that_was(between):
    class Steered(Net):
        def hidden(self, x):
            for index, block in enumerate(self.blocks):
                x = [block(x)] if between is free_the_output and index % 4 == 1 else block(x)
                x = between(x, self.words.weight[0]) if index % 4 == 1 else x
            return x

    report = train(Steered(24), 32 * X, [ids()] * 2, blocks=["blocks.*"])
    rebuilt = {i for i, link in enumerate(report.chain) if link.input == "rebuilt"}
    assert rebuilt
    assert rebuilt.isdisjoint(range(2, 24, 4))


def test_a_teachers_blocks_under_inference_mode_leave_the_chain_on():
    class Taught(Net):
        def forward(self, given):
            with torch.inference_mode():
                scale = self.hidden(self.words(given)).std().item()
            return scale * super().forward(given)

    assert train(Taught(4), 100 * X, [ids()] * 2).chain


@pytest.mark.slow
def test_leaving_out_the_cache_does_not_split_a_row_whose_positions_restart():
    plain = copy.deepcopy(model := pretrained.language_model(num_hidden_layers=4))
    tightfit.apply(model, spec(), budget="1GiB")
    for each in model, plain:
        given = pretrained.labelled(1, 32) | {"position_ids": torch.arange(8).repeat(1, 4)}
        each(**given).loss.backward()
    assert_alike(model, plain)
    assert tightfit.report(model).chain


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("offload", "fate"), [("never", "rebuilt"), ("auto", "parked")])
def test_an_output_that_its_block_saves_is_let_go_with_the_next_input(offload, fate):
    model = Net(24, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    report = train(model, 16 * X, [ids()] * 2, blocks=["blocks.*"], offload=offload)
    assert fate in {link.input for link in report.chain}
    once = [each.grad.clone() for each in model.parameters()]
    model.zero_grad()
    tightfit.apply(model, spec(blocks=["blocks.*"], offload=offload), budget="min")
    (loss := model(ids())).backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close([each.grad / 2 for each in model.parameters()], once)


class Shifted(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(WIDTH))

    def forward(self, x):
        return super().forward(x + self.shift)


class Shifting(Net):
    def hidden(self, x):
        for block in self.blocks:
            x = block(x)
            block.shift.data.add_(torch.arange(WIDTH) / WIDTH)
        return x


class Inverting(Block):
    def forward(self, x, mask):
        result = super().forward(x) * mask.float().mean(1, keepdim=True)
        mask.logical_not_()
        return result


class Masking(Net):
    def hidden(self, x):
        mask = (places := torch.arange(len(x)))[:, None] >= places[None]
        for block in self.blocks:
            x = block(x, mask)
        return x


class InPlace(Block):
    def forward(self, x):
        x += self.down(F.gelu(self.up(x * 2)))
        return x


class PostNorm(Block):
    def forward(self, x):
        return self.norm(x + self.down(F.gelu(self.up(x * 2))))


class Sliced(Net):
    table = torch.linspace(-1, 1, 2 * ROWS * WIDTH).view(ROWS, -1)

    def hidden(self, x):
        return x + super().hidden(self.table[:, :WIDTH])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "size", "compiler"),
    [
        (lambda: Shifting(24, Shifted), 32, "eager"),
        (lambda: Masking(4, Inverting), 1000, "eager"),
        (lambda: Net(4, InPlace), 1000, "eager"),
        (lambda: Sliced(4, PostNorm), 1000, "inductor"),
    ],
    ids=["a write through data", "a write to the mask", "a write to the input", "a sliced input"],
)
def test_an_input_that_is_written_or_sliced_gives_eagers_gradients(make, size, compiler):
    assert train(make(), size * X, [ids()] * 2, compiler=compiler).chain


@pytest.mark.parametrize(
    ("rows", "is_head_compiled", "compiler"),
    [
        (4, False, "eager"),
        (64, True, "eager"),
        pytest.param(64, True, "inductor", marks=pytest.mark.slow),
    ],
)
def test_the_sum_of_a_tied_weights_gradients_is_planned(rows, is_head_compiled, compiler):
    model, words = Net(), 64 * WORDS
    model.words, model.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words)
    model.head.weight = model.words.weight
    # A compiled head's term is added to in place. Otherwise the sum is a third copy, as in eager.
    budget = int((2.9 if is_head_compiled else 3.9) * model.words.weight.nbytes)
    report = train(model, budget, [ids(rows)] * 3, compiler=compiler)
    assert len(report.chain) == len(model.blocks) + is_head_compiled
    assert run(model, ids(rows)) <= report.predicted_peak


class Stashing(torch.autograd.Function):
    """Keeps its frozen weight on `ctx` and not through autograd, as bitsandbytes does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight.view(WIDTH, WIDTH)
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.T, None


class Quantized(Block):
    def __init__(self):
        super().__init__()
        self.packed = nn.Parameter(torch.randn(WIDTH * WIDTH) / WIDTH, requires_grad=False)

    def forward(self, x):
        return super().forward(x + Stashing.apply(x, self.packed))


def test_a_block_that_stashes_a_frozen_weight_can_run_again():
    report = train(Net(block=Quantized), 18 * X, [ids()] * 2, blocks=["blocks.*"])
    assert any(x.activations == "recomputed" or x.input == "rebuilt" for x in report.chain)


@pytest.mark.slow
def test_a_first_call_at_the_chains_floor_keeps_its_budget():
    """On torch 2.11 the chain is given up at its head, and nothing of it may stay alive."""
    train(Net(block=Quantized), 16 * X, [ids()], blocks=["blocks.*"])
