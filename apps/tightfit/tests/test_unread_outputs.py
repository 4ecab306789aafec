"""Logits that a script does not read cost little. Those that it reads late are eager's."""

import copy
import pickle
import tempfile

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from pretrained import grads, labelled, language_model, tokens
from stack import EAGER, UNTILED
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput

import tightfit
from tightfit_adapters._outputs import kept
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")


class Own(transformers.PreTrainedModel):
    """A model that is quick to trace. `project(self, h)` is its head."""

    def __init__(self, project=lambda self, h: self.head(h), words=512):
        super().__init__(transformers.PretrainedConfig())
        self.table, self.head, self.project = nn.Embedding(512, 16), nn.Linear(16, words), project
        self.body = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2)))

    def forward(self, input_ids, labels):
        logits = self.project(self, self.body(self.table(input_ids)))
        return CausalLMOutput(F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits)


def pair(plain=None, spec=UNTILED, budget="1GiB"):
    plain = Own() if plain is None else plain
    tightfit.apply(ours := copy.deepcopy(plain), spec, budget=budget)
    return ours, plain


def is_left_out(result):
    return "logits" not in vars(result)


def read_late(model, batch, is_dropped=True):
    """Logits that are read after an update, and then logits that join the loss."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    first = model(**batch)
    first.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    second = model(**batch)
    if hasattr(model, "_tightfit_applied"):
        assert is_left_out(first) == is_left_out(second) == is_dropped
    (second.loss / 2 + second.logits.tanh().square().mean()).backward()
    return first.logits, second.logits, grads(model)


@pytest.fixture
def copies(monkeypatch):
    """The bytes of each copy that leaves the device."""
    sizes, off_device = [], kept._off_device
    monkeypatch.setattr(kept, "_off_device", lambda x: (sizes.append(x.nbytes), off_device(x))[1])
    return sizes


def adapted(model, *targets):
    lora = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=list(targets))
    return peft.get_peft_model(model, lora)


def gpt2(**sizes):
    model = language_model("gpt2", **sizes)
    model.loss_type = "ForCausalLM"  # Or it logs a warning, which breaks the graph on torch 2.11.
    return model


def bart():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "eos_token_id": 2}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    return language_model("bart", transformers.AutoModelForSeq2SeqLM, **sizes)


MODELS = {
    "tied, with dropout": gpt2,
    "biased": lambda: language_model("phi"),
    "capped": lambda: language_model("gemma2", head_dim=8, final_logit_softcapping=0.1),
    "scaled": lambda: language_model("granite", logits_scaling=4.0),
    "adapter on the head": lambda: adapted(language_model(), "lm_head", "q_proj"),
    "encoder and decoder": bart,
}


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow_after(1)
def test_real_heads_give_eagers_logits_and_gradients(name):
    torch.testing.assert_close(*(read_late(m, labelled(2, 8)) for m in pair(MODELS[name]())))


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow_after(1)
def test_logits_stay_out_when_the_length_changes(name):
    model, _ = pair(MODELS[name]())
    for length in 8, 12:
        result = model(**labelled(2, length))
    assert "logits" not in vars(result)
    assert result.logits.shape == (2, 12, 512)


def in_place(model, h):
    logits = model.head(h)
    logits /= 3
    logits[..., :2] = -9.0
    return F.relu(logits, True)


def inner_autocast(model, h):
    with torch.autocast("cpu", torch.bfloat16):
        return model.head(h).float()


def input_changed_afterwards(model, h):
    h = h.detach() * 2
    logits = F.linear(h, model.head.weight.detach()) + model.head.bias
    h += 1
    return logits


def by_its_sizes(model, h):
    weight = F.normalize(model.head.weight, dim=1)
    return (h.flatten(0, 1) @ weight.t()).view(*h.shape[:2], -1)


@pytest.mark.parametrize(
    ("project", "is_dropped"),
    [
        (in_place, True),
        (lambda model, h: F.dropout(model.head(h), 0.5), False),
        (by_its_sizes, True),
        (input_changed_afterwards, False),
        (lambda model, h: model.head(F.dropout(h, 0.5)), True),
        (lambda model, h: checkpoint(model.head, h, use_reentrant=False), False),
    ],
)
@pytest.mark.slow_after(2)
def test_logits_are_left_out_only_if_their_ops_can_run_again(project, is_dropped):
    found = (read_late(each, labelled(2, 8), is_dropped) for each in pair(Own(project)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("is_inner", [False, True])
def test_the_autocast_of_the_call_holds_and_not_that_of_the_read(is_inner):
    def program(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=not is_inner):
            result = model(**labelled(2, 8))
        with torch.inference_mode():
            result.logits.argmax(-1)
        result.logits.float().square().mean().backward()
        return result.logits, grads(model)

    torch.testing.assert_close(*map(program, pair(Own(inner_autocast) if is_inner else None)))


def test_lengths_that_vary_need_one_backward_each_and_read_late_too(monkeypatch):
    def program(model):
        results = []
        for length in (8, 12, 13):
            (result := model(**labelled(2, length))).loss.backward()
            results.append(result.logits.detach())
        model(**labelled(2, 14)).logits.square().mean().backward()
        return results, grads(model)

    roles, build = [], (stages := tightfit._backend.stages.Stages).build
    monkeypatch.setattr(stages, "build", lambda *a, role: (roles.append(role), build(*a, role))[1])
    torch.testing.assert_close(*(map(program, pair(Own(by_its_sizes)))))
    assert roles.count("backward") == roles.count("forward") + 1


def stepping(**options):
    def make(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, **options)
        return lambda backward: (backward(), optimizer.step())

    return make


def by_hand(model):
    def update(backward):
        backward()
        for each in model.parameters():
            each.data -= 0.1 * each.grad

    return update


def in_a_closure(model):
    return torch.optim.SGD(model.parameters(), 0.1).step


def in_backward(model):
    tightfit.step_in_backward(optimizer := torch.optim.SGD(model.parameters(), 0.1))
    return lambda backward: (backward(), optimizer.step())


@pytest.mark.parametrize("way", [stepping(fused=True), by_hand, in_backward, in_a_closure])
def test_any_update_copies_the_head_once_and_logits_are_those_from_before(way, copies):
    def train(model):
        update, results, seen = way(model), [], []

        def backward():
            for _ in range(1 if way is in_backward else 2):
                results[:] = [model(**labelled(2, 8))]
                results[0].loss.backward()

        for _ in range(3):
            update(backward)
            model.zero_grad()
            seen.append(results[0].logits.detach())
        return seen

    torch.testing.assert_close(*map(train, pair()), atol=1e-3, rtol=1e-3)
    assert sum(copies) == 3 * (512 * 16 + 512) * 4


def test_nothing_is_copied_for_a_frozen_head_or_a_result_that_is_gone(copies):
    (model, _), batch = pair(), labelled(2, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    model.head.requires_grad_(False)
    (result := model(**batch)).loss.backward()
    optimizer.step()
    assert is_left_out(result)
    assert not copies


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[7, 3].add_(1e-6),
        lambda weight: weight.neg_(),
        lambda weight: weight.copy_(weight.roll(1, 0)),
    ],
)
def test_a_change_that_gave_no_sign_is_refused(change):
    model, _ = pair()
    result = model(**labelled(2, 8))
    change(model.head.weight.data)
    with pytest.raises(RuntimeError, match=r'reads logits.*changed in place.*"loss", "logits"'):
        result.logits  # noqa: B018


def test_a_full_disk_stops_only_the_read(monkeypatch):
    def full():
        raise OSError("No space left on device")

    model, _ = pair()
    result = model(**labelled(2, 8))
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    by_hand(model)(result.loss.backward)
    with pytest.raises(RuntimeError, match="no copy from before"):
        result.logits  # noqa: B018


def test_the_models_python_runs_once_and_later_changes_to_it_do_not_matter():
    def program(model):
        calls, batch = [], labelled(2, 8)
        model.body.register_forward_hook(lambda *_: calls.append(None))
        result = model(**batch)
        batch["input_ids"].fill_(3)
        model.head, model.project = nn.Linear(16, 512), None
        return result.logits, len(calls)

    torch.testing.assert_close(*map(program, pair()))


def test_a_gradient_that_the_loss_would_not_reach_is_refused():
    result = pair()[0](**labelled(2, 8))
    result.logits.retain_grad()
    with pytest.raises(RuntimeError, match="only a part"):
        result.loss.backward()


def test_after_backward_they_have_a_gradient_only_if_the_graph_was_retained():
    def program(model):
        (result := model(**labelled(2, 8))).loss.backward(retain_graph=True)
        result.logits.square().mean().backward()
        (result := model(**labelled(2, 8))).loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            result.logits.square().mean().backward()
        return grads(model)

    torch.testing.assert_close(*map(program, pair()))


def test_a_read_before_backward_makes_later_calls_return_them():
    (model, _), batch = pair(), labelled(2, 8)
    (result := model(**batch)).loss.backward()
    result.logits.argmax(-1)
    result = model(**batch)
    assert is_left_out(result)
    result.logits.argmax(-1)
    assert not is_left_out(model(**batch))


@pytest.mark.slow
def test_the_first_step_leaves_room_for_a_read_and_the_next_ones_keep_the_budget_too():
    sizes = {"num_hidden_layers": 4, "intermediate_size": 1024}
    (model, plain), batch = pair(language_model(**sizes)), labelled(2, 128)

    def step(model):
        result = model(**batch)
        result.logits.argmax(-1)
        result.loss.backward()
        model.zero_grad()

    budget = int(0.6 * peak(lambda: step(plain)))
    tightfit.apply(model, UNTILED, budget=budget)
    assert max(peak(lambda: step(model)) for _ in range(2)) <= budget


def test_the_floor_is_that_of_outputs_by_name_and_a_read_there_is_refused():
    (model, named), batch = pair(Own(words=4096), EAGER, "min"), labelled(4, 128)
    tightfit.apply(named, EAGER, budget="min", outputs=["loss"])
    named(**batch).loss.backward()
    floor, results = tightfit.report(named).predicted_peak, []
    tightfit.apply(model, EAGER, budget=floor)
    results.append(model(**batch))
    with pytest.raises(tightfit.BudgetError, match="reads logits, for which there is no room"):
        results[0].logits  # noqa: B018
    results[0].loss.backward()
    torch.testing.assert_close(grads(model), grads(named))
    model.zero_grad()
    assert peak(lambda: (results.append(model(**batch)), results[1].loss.backward())) <= floor


def test_a_read_that_has_no_room_is_refused_and_loses_nothing():
    (model, plain), batch = pair(Own(words=4096), EAGER, "1800KiB"), labelled(2, 64)
    result = model(**batch)
    with pytest.raises(tightfit.BudgetError, match=r"(?s)needs 4.*no room"):
        result.logits  # noqa: B018
    (result.loss + plain(**batch).loss).backward()
    torch.testing.assert_close(grads(model), grads(plain))


def test_the_result_can_be_handled_like_the_models_own():
    (model, plain), batch = pair(), labelled(2, 8)
    expected = plain(**batch)
    first, second = model(**batch), model(**batch)
    assert isinstance(first, type(expected))
    assert (list(first), len(first), "logits" in first) == (list(expected), 2, True)
    assert (first.attentions, first.get("attentions")) == (None, None)
    torch.testing.assert_close(tree_leaves(first), tree_leaves(expected))
    torch.testing.assert_close(dict(pickle.loads(pickle.dumps(second))), dict(expected))
    assert type(first) is type(expected)


@pytest.mark.slow
def test_fields_that_are_asked_for_are_returned_and_another_cache_is_refused():
    (model, plain), batch = pair(language_model()), labelled(2, 8)
    cache = model(**batch).to_tuple()[-1]
    with pytest.raises(RuntimeError, match=r"uses (past_key_values|cache).*use_cache=True"):
        cache.get_seq_length()

    def program(model):
        result = model(**batch, use_cache=True, output_hidden_states=True)
        keys = result.past_key_values.layers[0].keys
        (keys.square().mean() + result.hidden_states[0].sum() + result.logits.mean()).backward()
        return keys, result.hidden_states, result.logits, grads(model)

    torch.testing.assert_close(program(model), program(plain))
    given = transformers.DynamicCache()
    assert model(**batch, past_key_values=given).past_key_values is given
    assert given.get_seq_length() == 8


@pytest.mark.slow
def test_logits_are_those_of_the_adapter_that_the_call_ran_with():
    def program(model):
        adapted_ = model(**labelled(2, 8))
        with model.disable_adapter():
            reference = model(**labelled(2, 8))
        F.mse_loss(adapted_.logits, reference.logits.detach()).backward()
        return reference.logits, grads(model)

    torch.testing.assert_close(*map(program, pair(adapted(language_model(), "q_proj"))))


@pytest.mark.slow
def test_a_graph_break_or_a_checkpoint_around_the_model_returns_them():
    def broken(model, h):
        torch._dynamo.graph_break()
        return model.head(h)

    batch = labelled(2, 8)
    torch.testing.assert_close(*(read_late(each, batch, False) for each in pair(Own(broken))))
    for each in (models := pair()):
        checkpoint(lambda m=each: m(**batch).logits.sum(), use_reentrant=False).backward()
    torch.testing.assert_close(*map(grads, models))


@pytest.mark.slow
def test_inductors_dropout_is_the_same_in_the_loss_and_in_logits_read_late():
    model, _ = pair(gpt2(resid_pdrop=0.5, initializer_range=1.0), spec=None)
    result = model(**labelled(2, 8))
    stepping()(model)(result.loss.backward)
    again = model.loss_function(result.logits, tokens(2, 8), model.config.vocab_size)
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


@pytest.mark.card
@pytest.mark.usefixtures("cuda")
def test_on_a_card_the_head_waits_in_pinned_memory(copies):
    def train(model):
        update, batch = stepping(fused=True)(model), labelled(2, 8)
        with torch.autocast("cuda", torch.bfloat16):
            result = model(**{key: value.cuda() for key, value in batch.items()})
        update(result.loss.backward)
        return result.logits

    torch.testing.assert_close(*map(train, pair(Own().cuda())))
    assert sum(copies) == (512 * 16 + 512) * 4
