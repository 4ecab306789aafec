"""A total holds for evaluation and for what a script does around its steps, or it is refused."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from pretrained import grads, labelled, language_model
from stack import EAGER, Block, Stack, rows
from torch import nn

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")

MIB = 2**20


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(2048, 16), nn.Linear(16, 2048)

    def forward(self, ids, labels=None):
        logits = self.head(self.table(ids).tanh())
        return logits if labels is None else F.cross_entropy(logits, labels)


def words(count=512):
    return torch.randint(2048, (count,))


def iteration(model, loss):
    def run():
        loss().backward()
        model.zero_grad()

    return run


def weights(model):
    return sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_call_without_gradients_is_tiled_at_every_length(mode):
    plain = Words().requires_grad_(mode is not torch.enable_grad)
    tightfit.apply(model := copy.deepcopy(plain), EAGER, total=3 * MIB)
    for count in (32, 48, 512, 700, 40):
        ids = words(count)
        with mode():
            torch.testing.assert_close(model(ids, ids), plain(ids, ids))
            assert weights(model) + peak(lambda ids=ids: model(ids, ids)) <= 3 * MIB


@pytest.mark.parametrize("depth", [1, 4], ids=["whole", "chain"])
def test_a_planned_call_without_gradients_updates_its_buffers(depth):
    plain, ids = Words(), words()
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)) for _ in range(depth))
    plain.table = nn.Sequential(plain.table, nn.Sequential(*blocks))
    tightfit.apply(model := copy.deepcopy(plain), EAGER, total=3 * MIB)
    with torch.no_grad():
        torch.testing.assert_close(model(ids, ids), plain(ids, ids))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_logits_that_cannot_fit_are_refused_under_a_total_and_warned_of_under_a_budget():
    tightfit.apply(model := Words(), EAGER, total=3 * MIB)
    with torch.no_grad(), pytest.raises(tightfit.BudgetError, match=r"read no logits.*about 3\d\d"):
        model(words())
    tightfit.apply(model, EAGER, budget=3 * MIB)
    with torch.no_grad(), pytest.warns(UserWarning, match="without gradients may hold 4"):
        model(words())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_leaves_the_logits_out_until_they_are_read(mode):
    plain, batch = language_model(vocab_size=4096).eval(), labelled(2, 128)
    tightfit.apply(model := copy.deepcopy(plain), EAGER, total=6 * MIB)
    with mode():
        result = model(**batch)
        assert peak(lambda: model(**batch)) < 2 * 128 * 4096 * 4
        expected = plain(**batch)
    torch.testing.assert_close([result.loss, result.logits], [expected.loss, expected.logits])
    assert not result.logits.requires_grad


def test_trainer_evaluates_within_the_total(tmp_path):
    plain, data = language_model(vocab_size=4096), [labelled(256)] * 8
    tightfit.apply(model := copy.deepcopy(plain), EAGER, total=8 * MIB)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True)
    ours, theirs = (transformers.Trainer(x, arguments, eval_dataset=data) for x in (model, plain))
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"])
    assert weights(model) + peak(ours.evaluate) <= 8 * MIB
    with pytest.raises(tightfit.BudgetError, match="prediction_loss_only=True"):
        ours.predict(data)


@pytest.mark.parametrize("has_gradient", [True, False])
def test_plans_make_room_for_a_critic_after_the_model(has_gradient):
    model, x = nn.Sequential(*Stack(8).stages[0]), rows()
    critic = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)).requires_grad_(False)

    def loss():
        made = model(x)
        with torch.set_grad_enabled(has_gradient):
            score = critic(made)
        return (made * score).mean()

    step = iteration(model, loss)
    total = int(0.9 * peak(step))
    tightfit.apply(model, EAGER, total=total)
    with pytest.warns(UserWarning, match="Later steps are planned to leave room"):
        step()
    with warnings.catch_warnings(action="error", category=UserWarning):
        step()
        assert weights(model) + x.nbytes + peak(step) <= total


def test_a_loss_outside_the_model_is_refused_once_it_is_known_not_to_fit():
    tightfit.apply(model := Words(), EAGER, total=10 * MIB)
    ids = words()
    step = iteration(model, lambda: F.cross_entropy(model(ids), ids))
    with pytest.warns(UserWarning, match="No plan has room"):
        step()
    with pytest.raises(tightfit.BudgetError, match="compute the loss inside") as refusal:
        step()
    assert all(each.grad is None for each in model.parameters())
    tightfit.apply(model, EAGER, total=refusal.value.floor)
    step(), step()
    assert weights(model) + peak(step) <= refusal.value.floor


def test_forward_called_by_name_is_refused_only_if_it_does_not_fit():
    tightfit.apply(model := Words(), EAGER, total=3 * MIB)
    few, many = words(16), words()
    for _ in range(2):
        iteration(model, lambda: model.forward(few, few))()
    with pytest.raises(tightfit.BudgetError, match=r"call model\(x\)"):
        model.forward(many, many).backward()


def test_plans_make_room_for_retain_graph():
    model, x = Stack(12), rows()
    budget = int(0.9 * peak(iteration(model, lambda: model(x))))
    step = tightfit.compile(model, EAGER, budget=budget)

    def twice():
        (loss := step(x)).backward(retain_graph=True)
        loss.backward()
        model.zero_grad()

    with pytest.warns(UserWarning, match="retain_graph"):
        twice()
    twice()
    assert peak(twice) <= budget


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("blocks", ["never", "auto"])
def test_plans_make_room_for_the_gradients_that_autograd_grad_returns(blocks):
    model, x = Stack(8, width=128), torch.randn(256, 128)
    model(x).backward()
    budget = int(3.3 * weights(model))
    step = tightfit.compile(model, EAGER | {"remat": {"blocks": blocks}}, budget=budget)

    def asking():
        torch.autograd.grad(step(x), [*model.parameters()])

    with pytest.warns(UserWarning, match="autograd.grad returns"):
        asking()
    asking()
    assert weights(model) + peak(asking) <= budget


def two_forwards(model, x):
    return iteration(model, lambda: model(x) + model(x))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("forwards", [4, 2, 0])
@pytest.mark.filterwarnings("error:This (step|job) may hold")
def test_a_waiting_chain_makes_room_for_other_calls_from_the_first_step(forwards):
    def loss(model):
        first = model(x)
        with torch.set_grad_enabled(forwards > 0):
            others = [model(x * 2) for _ in range(max(forwards - 1, 1))]
        return first + sum(others)

    plain, x = copy.deepcopy(model := Stack(12)), rows()
    total = int(peak(iteration(model, lambda: model(x))) * (1.8 if forwards == 4 else 1.05))
    tightfit.apply(model, EAGER, total=total)
    for _ in range(3):
        assert weights(model) + x.nbytes + peak(iteration(model, lambda: loss(model))) <= total
    for each in model, plain:
        loss(each).backward()
    torch.testing.assert_close(grads(model), grads(plain))


@pytest.mark.slow
def test_one_chain_is_not_charged_for_the_next():
    first, second, x = *(nn.Sequential(*(Block(16) for _ in range(8))) for _ in range(2)), rows()
    tightfit.apply(first, EAGER, total="2MiB")
    tightfit.apply(second, EAGER, total="20MiB")
    for _ in range(2):
        second(first(x)).mean().backward()
    assert tightfit.report(second).predicted_peak > 2 * MIB


def test_plans_make_room_for_two_forwards_before_one_backward():
    model, x = Stack(3), rows()
    total = int(1.1 * peak(iteration(model, lambda: model(x))))
    tightfit.apply(model, EAGER, total=total)
    with pytest.warns(UserWarning, match="Several forwards|Two forwards") as said:
        two_forwards(model, x)()
    assert "Later steps are planned to leave room" in str(said[-1].message)
    with warnings.catch_warnings(action="error", category=UserWarning):
        two_forwards(model, x)()
        assert weights(model) + x.nbytes + peak(two_forwards(model, x)) <= total


@pytest.mark.parametrize("depth", [3, 8], ids=["whole", "chain"])
def test_two_forwards_whose_gradients_cannot_fit_are_refused(depth):
    model, x = Stack(depth, width=128), torch.randn(16 * (depth - 2), 128)
    tightfit.apply(model, EAGER, total=int(2.4 * weights(model)))
    iteration(model, lambda: model(x))()
    refusal = pytest.raises(tightfit.BudgetError, match=r"backward\(\) after each forward")
    with warnings.catch_warnings(action="ignore"), refusal:
        two_forwards(model, x)(), two_forwards(model, x)()
    assert all(each.grad is None for each in model.parameters())


def test_a_forward_that_no_backward_reaches_is_never_refused():
    model, x = Stack(3, width=128), torch.randn(16, 128)
    tightfit.apply(model, EAGER, total=int(2.4 * weights(model)))
    with warnings.catch_warnings(action="ignore"):
        validation = model(x)
        for _ in range(3):
            iteration(model, lambda: model(x))()
    assert validation.requires_grad


def test_a_chain_that_evaluates_over_its_budget_warns():
    tightfit.apply(model := Stack(8), EAGER, budget=MIB)
    with torch.no_grad():
        with warnings.catch_warnings(action="error", category=UserWarning):
            model(rows(1024))
        with pytest.warns(UserWarning, match="without gradients may hold"):
            model(rows(16384))


def test_a_refusal_names_a_size_that_was_planned():
    step = tightfit.compile(model := Stack(2), EAGER, budget=MIB, dynamic=True)
    with pytest.raises(tightfit.BudgetError, match=r"size of 16384 to \d+, which fits") as refusal:
        step(rows(16384))
    x = rows(int(refusal.value.remedies[0].split()[-3].rstrip(",")))
    assert MIB / 2 < peak(iteration(model, lambda: step(x))) <= MIB


@pytest.mark.parametrize("is_certain", [True, False])
def test_a_trainers_longest_batch_is_checked_before_the_first_step(tmp_path, is_certain):
    tightfit.apply(model := language_model(), EAGER, total=2 * MIB)
    settings = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    settings |= {"max_steps": -1 if is_certain else 1, "save_strategy": "no", "use_cpu": True}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path, disable_tqdm=True, **settings),
        transformers.DefaultDataCollator(),
        [labelled(16), labelled(8192)],
    )
    expect = pytest.raises if is_certain else pytest.warns
    kind = tightfit.BudgetError if is_certain else UserWarning
    with expect(kind, match=r"(?s)rows of 8192 tokens.*which fits"):
        trainer.train()
    assert trainer.state.global_step == (0 if is_certain else 1)
