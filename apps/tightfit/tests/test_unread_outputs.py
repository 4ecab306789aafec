"""What a script does not read of a transformers result costs nothing. The rest is eager's."""

import copy
import pickle

import pytest
import torch
import transformers
from pretrained import grads, labelled, language_model
from stack import EAGER, UNTILED
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")


def pair(kind="llama", spec=UNTILED, budget="1GiB", **sizes):
    plain = language_model(kind, **sizes)
    tightfit.apply(ours := copy.deepcopy(plain), spec, budget=budget)
    return ours, plain


def test_they_cost_what_they_do_when_dropped_by_name():
    (model, named), batch = pair(spec=EAGER, budget="min", vocab_size=4096), labelled(2, 64)
    tightfit.apply(named, EAGER, budget="min", outputs=["loss"])
    ours, theirs = (
        peak(lambda m=each: m(**batch, output_hidden_states=True).loss.backward())
        for each in (model, named)
    )
    assert ours == theirs < 2 * 64 * 4096 * 4


def in_the_loss(result, finish):
    finish(result.loss + result.logits.square().mean() + result.hidden_states[0].sum())


def after_the_update(result, finish):
    finish(result.loss)
    return result.logits


def after_using_the_loss(result, finish):
    loss = result.loss / 2
    finish(loss + result["logits"].tanh().mean())


def from_the_cache(result, finish):
    finish(result[0] + result[2].layers[0].keys.square().mean())


def without_gradients_first(result, finish):
    with torch.no_grad():
        best = result.logits.argmax(-1)
    finish(result.get("logits").mean())
    return best


@pytest.mark.filterwarnings("ignore:The script first reads")
@pytest.mark.parametrize(
    "read",
    [after_the_update, in_the_loss, after_using_the_loss, from_the_cache, without_gradients_first],
)
@pytest.mark.slow_after(2)
def test_what_is_read_in_a_later_step_is_eagers_dropout_included(read):
    def train(model):
        seen = []

        def finish(loss):
            loss.backward()
            seen.append([loss.detach(), *grads(model)])
            for each in model.parameters():
                each.data -= 0.1 * each.grad
            model.zero_grad()

        torch.manual_seed(1)
        for step in range(3):
            result = model(**labelled(2, 8), output_hidden_states=True)
            seen.append(read(result, finish) if step else finish(result.loss))
        return seen, torch.rand(1)

    torch.testing.assert_close(*map(train, pair("gpt2")))


def test_the_step_of_the_first_read_keeps_the_budget_and_later_ones_run_once():
    (model, plain), batch = pair(intermediate_size=2048), labelled(2, 64)

    def step(model):
        result = model(**batch)
        (result.loss + result.logits.mean()).backward()
        model.zero_grad()

    budget = int(1.1 * peak(lambda: step(plain)))
    tightfit.apply(model, UNTILED, budget=budget)
    assert peak(lambda: step(model)) <= budget
    assert "logits" in vars(model(**batch))


def test_the_result_can_be_handled_like_the_models_own():
    (model, plain), batch = pair(), labelled(2, 8) | {"use_cache": False}
    expected = plain(**batch)
    first, second = model(**batch), model(**batch)
    assert isinstance(first, type(expected))
    assert (list(first), len(first), "logits" in first) == (list(expected), 2, True)
    assert (first.attentions, first.get("attentions")) == (None, None)
    torch.testing.assert_close(tree_leaves(first), tree_leaves(expected))
    torch.testing.assert_close(dict(pickle.loads(pickle.dumps(second))), dict(expected))
    assert type(first) is type(expected)


def test_a_read_that_has_no_room_is_refused_and_loses_nothing():
    (model, plain), batch = pair(spec=EAGER, budget="1MiB", vocab_size=4096), labelled(2, 64)
    result = model(**batch)
    with pytest.raises(tightfit.BudgetError, match="reads logits, for which there is no room"):
        result.logits  # noqa: B018
    result.loss.backward()
    plain(**batch).loss.backward()
    torch.testing.assert_close(grads(model), grads(plain))


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.slow_after(1)
def test_a_read_that_is_cut_short_loses_nothing(error, monkeypatch):
    def fail(*_):
        raise error

    (model, plain), batch = pair(), labelled(2, 8)
    result = model(**batch)
    with monkeypatch.context() as patch:
        patch.setattr("tightfit._backend.graph.Graph.compile", fail)
        with pytest.raises((error, BackendCompilerFailed)):
            result.logits  # noqa: B018
    result.loss.backward()
    plain(**batch).loss.backward()
    torch.testing.assert_close(grads(model), grads(plain))


def test_a_loss_that_cannot_be_made_again_is_not_left_out_of_a_backward_in_silence():
    (model, plain), batch = pair(), labelled(2, 8)
    result, weight = model(**batch), model.lm_head.weight
    weight.data *= 64  # No version counts this.
    with torch.no_grad(), pytest.raises(RuntimeError, match="now gives another loss"):
        result.logits  # noqa: B018
    with pytest.raises(RuntimeError, match="lost its graph"):
        torch.autograd.grad(result.loss + weight.sum(), weight)
    weight.data /= 64
    expected = plain(**batch)
    torch.testing.assert_close(result.logits, expected.logits)
    (result.loss + expected.loss).backward()
    torch.testing.assert_close(grads(model), grads(plain))


def test_a_read_after_the_batch_was_changed_is_refused():
    (model, _), batch = pair(), labelled(2, 8)
    result = model(**batch)
    batch["input_ids"].fill_(3)
    with pytest.raises(RuntimeError, match=r'reads logits.*changed since.*"loss", "logits"'):
        result.logits  # noqa: B018


@pytest.mark.slow
def test_a_hook_of_the_users_runs_once_and_a_given_cache_grows_once():
    (model, _), calls, cache = pair(), [], transformers.DynamicCache()
    assert model(**labelled(2, 8), past_key_values=cache).logits.shape[1] == cache.get_seq_length()
    model.lm_head.register_forward_hook(lambda *_: calls.append(None))
    assert model(**labelled(2, 8)).logits is not None
    assert len(calls) == 1


@pytest.mark.slow
def test_a_checkpoint_around_the_model_repeats_the_same_graph():
    (model, plain), batch = pair(), labelled(2, 8) | {"use_cache": False}
    for each in (model, plain):
        checkpoint(lambda m=each: m(**batch).logits.sum(), use_reentrant=False).backward()
    torch.testing.assert_close(grads(model), grads(plain))


@pytest.mark.slow
def test_running_statistics_move_once():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    plain, pixels = transformers.ResNetForImageClassification(config), torch.randn(2, 3, 16, 16)
    tightfit.apply(model := copy.deepcopy(plain), EAGER, budget="1GiB")
    states = [each(pixels, output_hidden_states=True).hidden_states for each in (model, plain)]
    torch.testing.assert_close(*states)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.slow
def test_inductors_dropout_is_the_same_in_the_loss_and_in_logits_read_late():
    (model, _), batch = (
        pair("gpt2", spec=None, resid_pdrop=0.5, initializer_range=1.0),
        labelled(2, 8),
    )
    result = model(**batch)
    result.loss.backward()
    again = model.loss_function(result.logits, batch["labels"], model.config.vocab_size)
    torch.testing.assert_close(again, result.loss)


@pytest.mark.cuda
@pytest.mark.usefixtures("cuda")
def test_on_a_card_a_loop_that_holds_the_result_needs_no_room_for_logits():
    model = language_model(vocab_size=32768).cuda()
    batch = {key: value.cuda() for key, value in labelled(2, 512).items()}
    tightfit.apply(model, EAGER, budget="64MiB")

    def train():
        for _ in range(2):
            result = model(**batch)
            result.loss.backward()
            model.zero_grad()

    assert peak(train, torch.device("cuda")) <= 64 * 2**20 < 2 * 512 * 32768 * 4
