"""`outputs=` drops the fields that training does not need, and the memory that they force."""

import collections
import dataclasses
import pickle

import heads
import pytest
import torch
import transformers
from stack import EAGER

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")

Named = collections.namedtuple("Named", ["loss", "logits"])


@dataclasses.dataclass
class Record:
    loss: torch.Tensor
    logits: torch.Tensor


def returning(kind):
    def both(model, h, labels):
        logits = model.project(h)
        return kind(heads.flat(logits, labels), logits)

    return heads.Model(both)


@pytest.mark.parametrize(
    ("kind", "field", "expected"),
    [
        (Named, "loss", lambda loss: Named(loss, None)),
        (Record, "loss", lambda loss: Record(loss, None)),
        (lambda loss, logits: {"loss": loss, "logits": logits}, "loss", lambda x: {"loss": x}),
        (lambda loss, logits: (logits, loss), 1, lambda loss: (None, loss)),
    ],
)
def test_the_container_keeps_its_form(kind, field, expected):
    model, batch = returning(kind), heads.batch()
    result = tightfit.compile(model, EAGER, outputs=[field])(*batch)
    loss = getattr(result, field) if kind in (Named, Record) else result[field]
    assert result == expected(loss)
    torch.testing.assert_close(
        loss, heads.plain(model, model.mix(model.embed(batch[0])).tanh(), batch[1])
    )


@pytest.mark.parametrize("kind", [Named, Record])
def test_a_dropped_field_is_refused_by_name_and_the_rest_can_be_handled(kind):
    result = tightfit.compile(returning(kind), EAGER, outputs=["loss"])(*heads.batch())
    with pytest.raises(AttributeError, match="'logits' is read"):
        result.logits  # noqa: B018
    assert "logits=None" in repr(result)
    assert pickle.loads(pickle.dumps(result)) == kind(result.loss, None)
    changed = result._replace(loss=1) if kind is Named else dataclasses.replace(result, loss=1)
    assert changed == kind(1, None)


def test_the_refusal_names_the_remedy_and_the_remedy_works():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=4096)
    model, ids = transformers.GPT2LMHeadModel(config), torch.randint(4096, (4, 32))
    model.loss_type = "ForCausalLM"
    batch, budget = {"input_ids": ids, "labels": ids, "use_cache": False}, 2**20
    with pytest.raises(tightfit.BudgetError, match=r'outputs=\["loss"\]'):
        tightfit.compile(model, EAGER, budget=budget)(**batch, return_dict=False)

    tightfit.apply(model, EAGER, budget=budget, outputs=["loss"])
    result = model(**batch)
    assert list(result) == ["loss"]
    with pytest.raises(AttributeError, match="'logits' is read, but outputs= drops it"):
        result.logits  # noqa: B018
    assert result[0] is result.loss
    assert peak(lambda: model(**batch).loss.backward()) <= budget
    assert model.eval()(input_ids=ids[:1, :2]).logits.shape == (1, 2, 4096)


def test_a_call_without_gradients_returns_everything():
    model, batch = returning(Named), heads.batch()
    with torch.no_grad():
        step = tightfit.compile(lambda *batch: model(*batch), EAGER, outputs=["loss"])
        torch.testing.assert_close(step(*batch), model(*batch))


def test_a_missing_field_lists_the_real_ones():
    with pytest.raises(ValueError, match=r"'los'.*Named with 'loss', 'logits'"):
        tightfit.compile(returning(Named), EAGER, outputs=["los"])(*heads.batch())


@pytest.mark.parametrize("outputs", ["loss", [], [1.5], True])
def test_outputs_must_be_a_list_of_fields(outputs):
    with pytest.raises(TypeError, match=r'outputs=\["loss"\]'):
        tightfit.compile(returning(Named), EAGER, outputs=outputs)
