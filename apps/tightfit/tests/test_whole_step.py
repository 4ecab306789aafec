"""One budget over graph breaks and changing shapes, for steps that are not planned as chains."""

import inspect
from functools import partial

import pytest
import torch
from stack import EAGER, Stack, gradients, plain, rows, training
from stack import unchained as compiled
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit_measure import peak, read

pytestmark = pytest.mark.usefixtures("fresh")


def settled(model, loss, batch, budget):
    """Holds the budget in the step that observes and in the one that compiles again."""
    step = training(model, loss, batch)
    assert peak(lambda: (step(), step())) <= budget
    counters.clear()
    reading = read(step)
    assert reading.peak <= budget
    assert not counters["stats"]["unique_graphs"]
    return reading


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.6, 0.4])
def test_graph_breaks_share_the_budget_and_cost_little_more(share):
    whole, broken, batch = Stack(15), Stack(15, breaks=(5, 10)), rows()
    before = plain(whole, batch)
    budget = int(share * before.peak)
    alone = settled(whole, compiled(whole, budget), batch, budget)
    loss = compiled(broken, budget)
    shared = settled(broken, loss, batch, budget)
    assert shared.peak <= tightfit.report(loss).predicted_peak <= budget
    assert shared.flops - before.flops <= 1.1 * (alone.flops - before.flops)
    torch.testing.assert_close(gradients(broken, loss, batch), gradients(broken, broken, batch))


def test_a_step_of_one_graph_is_compiled_once():
    model = Stack(3)
    counters.clear()
    settled_step = training(model, compiled(model, "60%"), rows())
    for _ in range(3):
        settled_step()
    assert counters["stats"]["unique_graphs"] == 1


def test_blocks_compiled_one_by_one_share_their_backends_budget():
    model, batch = Stack(8), rows()
    before = plain(model, batch)
    backend = tightfit.backend(EAGER, budget=int(0.6 * before.peak))
    for block in model.stages[0]:
        block.compile(backend=backend)
    reading = settled(model, model, batch, int(0.6 * before.peak))
    graphs = tightfit.report(backend).graphs
    assert sum(graph.calls for graph in graphs) == 8
    assert graphs[-1].recomputed_flops < graphs[0].recomputed_flops
    assert reading.flops == before.flops + sum(g.calls * g.recomputed_flops for g in graphs)


def test_by_name_it_starts_on_the_floor_and_then_uses_the_budget():
    model, batch = Stack(), rows()
    budget = int(0.7 * plain(model, batch).peak)
    loss = torch.compile(model, backend="tightfit", options={"spec": EAGER, "budget": budget})
    assert settled(model, loss, batch, budget).peak > 0.85 * budget


def test_what_uncompiled_code_holds_is_counted_and_told():
    model, batch = Stack(9, breaks=(3, 6)), rows()
    model.stages[1].forward = torch.compiler.disable(model.stages[1].forward)
    budget = int(0.8 * plain(model, batch).peak)
    loss = compiled(model, budget)
    with pytest.warns(UserWarning, match="Code that Dynamo did not compile holds"):
        settled(model, loss, batch, budget)
    assert tightfit.report(loss).uncompiled_bytes == 9 * batch.nbytes


def test_a_later_graph_that_cannot_fit_is_refused_before_it_runs():
    model, batch = Stack(9, breaks=(3, 6)), rows()
    budget = 5 * batch.nbytes
    with pytest.raises(tightfit.BudgetError, match="of this step needs") as caught:
        compiled(model, budget)(batch)
    assert caught.value.floor > budget


@pytest.mark.slow
def test_a_path_that_is_skipped_when_refused_is_not_refused_for_ever():
    model, batch = Stack(9, breaks=(3, 6)), rows()

    def function(x, is_long):
        h = model.stages[0](x)
        torch._dynamo.graph_break()
        return (model.stages[2](model.stages[1](h)) if is_long else h).mean()

    budget, refused = int(0.55 * plain(model, batch).peak), []
    loss = tightfit.compile(
        function, EAGER | {"remat": {"tile": False, "blocks": "never"}}, budget=budget
    )
    for index in range(8):
        try:
            assert peak(training(model, partial(loss, is_long=index % 2 == 1), batch)) <= budget
        except tightfit.BudgetError:
            refused.append(index)
    assert refused == [1, 3]


def test_each_length_fits_and_short_ones_recompute_nothing():
    model = Stack()
    budget = plain(model, rows(4096)).peak // 2
    loss = compiled(model, budget)
    counters.clear()
    for count in (512, 768, 1536, 4096, 1024, 3200):
        batch = rows(count)
        assert peak(training(model, loss, batch)) <= budget
        assert (tightfit.report(loss).graphs[0].recomputed_flops > 0) == (count > 2000)
    assert counters["stats"]["unique_graphs"] == 2  # One is static.
    with pytest.raises(tightfit.BudgetError):
        loss(rows(20_000))


def test_a_frozen_graph_before_a_break_is_counted():
    frozen, model = Stack(1, width=16).stages[0].requires_grad_(False), Stack(1)

    def function(x):
        h = frozen(x.repeat(8, 1))[:2048].clone()
        torch._dynamo.graph_break()
        return model(h)

    loss, batch = compiled(function, "min"), rows()
    assert peak(training(model, loss, batch)) <= tightfit.report(loss).budget
    with pytest.raises(tightfit.BudgetError):
        compiled(function, "2MiB")(batch)


def test_a_step_of_which_nothing_is_compiled_is_not_passed_in_silence():
    model = Stack(3)
    with pytest.raises(tightfit.BudgetError, match="Dynamo did not compile"):
        compiled(lambda x: torch.compiler.disable(model)(x), "100KiB")(rows())


def test_a_graph_refused_for_what_uncompiled_code_holds_says_so():
    model, batch = torch.compiler.disable(Stack(3)), rows()
    with pytest.raises(tightfit.BudgetError, match=r"(?s)already held.*Dynamo did not compile"):
        compiled(lambda x: model(x).sin(), "100KiB")(batch)


@pytest.mark.filterwarnings("ignore:Code that Dynamo")
def test_uncompiled_code_is_checked_again_when_the_batch_grows():
    model = Stack(9, breaks=(1, 8))
    model.stages[1].forward = torch.compiler.disable(model.stages[1].forward)
    loss = compiled(model, "1MiB")
    for _ in range(3):
        training(model, loss, rows(16))()
    with pytest.raises(tightfit.BudgetError):
        loss(rows(1024))


def test_checkpointing_around_a_step_repeats_the_plan_that_it_ran():
    model, batch = Stack(3, breaks=(1, 2)), rows()
    loss = partial(checkpoint, compiled(model, "1GiB"), use_reentrant=False)
    torch.testing.assert_close(gradients(model, loss, batch), gradients(model, model, batch))


def test_a_size_that_makes_a_tensor_smaller_is_not_rounded_up():
    model, batch = Stack(1), rows(3000)
    loss = compiled(lambda x, prompt: model(x[len(prompt) :]), "min", dynamic=True)
    for prompt in torch.empty(2100), torch.empty(1700):
        step = training(model, partial(loss, prompt=prompt), batch)
        assert peak(step) <= tightfit.report(loss).budget


def test_lengths_near_the_limit_do_not_each_compile():
    model = Stack(1)
    loss = compiled(model, plain(model, rows(1100)).peak, dynamic=True)
    counters.clear()
    for count in range(1025, 1035):
        loss(rows(count))
    assert counters["stats"]["unique_graphs"] == 1


def test_evaluation_does_not_turn_the_budget_off():
    with torch._dynamo.config.patch(recompile_limit=1):
        loss = compiled(Stack(1), "100KiB", dynamic=False)
        loss(rows(10))
        with torch.no_grad():
            loss(rows(10))
        with pytest.raises(tightfit.BudgetError):
            loss(rows())


def test_a_range_declared_with_mark_dynamic_is_planned_at_its_top():
    model, batch = Stack(2), rows(100)
    torch._dynamo.mark_dynamic(batch, 0, min=2, max=50_000)
    with pytest.raises(tightfit.BudgetError):
        compiled(model, "1MiB")(batch)


def test_max_sizes_make_an_impossible_budget_fail_at_the_start():
    def spec(most):
        return EAGER | {"remat": {"budget": "1MiB", "max_sizes": {"h": [most, None]}}}

    with pytest.raises(tightfit.BudgetError, match="max_sizes"):
        tightfit.compile(Stack(2), spec(50_000))(rows(100))
    loss = tightfit.compile(Stack(2), spec(2000))
    loss(rows(100))
    assert tightfit.report(loss).graphs[0].recomputed_flops == 0
    with pytest.raises(tightfit.SpecError, match=r"'x' is not a tensor argument.*\['h'\]"):
        tightfit.compile(Stack(2), {"remat": {"budget": "1MiB", "max_sizes": {"x": [9]}}})(rows())


def test_past_the_recompile_limit_a_step_runs_uncompiled_if_that_fits(monkeypatch):
    monkeypatch.setattr("tightfit._backend.compilations._MOST", 1)
    with torch._dynamo.config.patch(recompile_limit=1):
        loss = compiled(Stack(1), "1MiB", dynamic=False)
        loss(rows(10))
        with pytest.warns(UserWarning, match="now runs uncompiled"):
            loss(rows(20)).backward()
        with pytest.raises(tightfit.BudgetError, match="Dynamo did not compile"):
            loss(rows(8192))


def test_apply_changes_the_step_and_nothing_else():
    model, batch = Stack(), rows()
    keys, signature, before = (
        list(model.state_dict()),
        inspect.signature(model.forward),
        plain(model, batch),
    )
    tightfit.apply(model, EAGER, budget=before.peak // 2)
    assert peak(training(model, model, batch)) <= tightfit.report(model).budget == before.peak // 2
    assert (type(model), list(model.state_dict())) == (Stack, keys)
    assert inspect.signature(model.forward) == signature


@pytest.mark.filterwarnings("ignore:Code that Dynamo")
def test_room_is_left_for_a_module_that_runs_before_the_backward():
    model, reference, batch, longer = Stack(6), Stack(1), rows(), rows(4096)
    last = torch.compiler.disable(lambda h: h.exp())
    budget = plain(model, batch).peak
    outer = torch.nn.Sequential(compiled(torch.nn.Sequential(model, Applying(last)), budget))

    def step():
        loss = outer(batch)
        with torch.no_grad():
            reference(longer)
        loss.backward()
        model.zero_grad()

    assert peak(lambda: [step() for _ in range(3)]) <= budget
    assert tightfit.report(outer[0]).predicted_peak > budget / 2  # It has left its floor.

    first = outer(rows(100))
    assert torch.nn.modules.module._global_forward_hooks
    second = outer(rows(200))
    del first, second  # Neither has a backward.
    assert not torch.nn.modules.module._global_forward_hooks
    assert not torch._C._len_torch_dispatch_stack()


def test_the_first_layer_of_a_broken_sequential_is_not_taken_for_the_whole_step():
    between = Applying(torch.compiler.disable(lambda h: h))
    model, batch = torch.nn.Sequential(Stack(3).stages[0], between, Stack(3)), rows()
    budget = int(0.7 * plain(model, batch).peak)
    step = training(model, compiled(model, budget), batch)
    assert peak(lambda: (step(), step())) <= budget


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h):
        return self.function(h)


def test_a_checkpoint_repeats_its_forwards_plan_when_a_newer_one_covers_the_size_too():
    model = Stack(2)
    loss = torch.compile(model, backend=tightfit.backend(EAGER, budget="1GiB"), dynamic=True)
    for count in (1500, 1500, 1900, 1500):
        batch, weights = rows(count), list(model.parameters())
        ours = torch.utils.checkpoint.checkpoint(loss, batch, use_reentrant=False)
        torch.testing.assert_close(*(torch.autograd.grad(x, weights) for x in (ours, model(batch))))
