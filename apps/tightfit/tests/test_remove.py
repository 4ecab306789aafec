"""`remove` undoes `apply`, and `apply` follows a model into peft's wrappers."""

import copy
import pickle

import peft
import pytest
import torch
from pretrained import grads, labelled, language_model
from stack import EAGER, Stack, rows

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")


def adapted(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.slow_after(1)
def test_lora_keeps_the_budget_and_remove_leaves_no_trace(is_first):
    base, batch = language_model(intermediate_size=4096), labelled(2, 64) | {"use_cache": False}
    plain = adapted(copy.deepcopy(base))
    if is_first:
        tightfit.apply(base, EAGER, budget="2MiB")
    model = adapted(base)
    if not is_first:
        tightfit.apply(model, EAGER, budget="2MiB")

    def held(model):
        model.zero_grad()
        return peak(lambda: model(**batch).loss.backward())

    for each in (plain, model):
        each.gradient_checkpointing_enable({"use_reentrant": True})
    assert held(model) <= 2 * 2**20 < held(plain)
    torch.testing.assert_close(grads(model), grads(plain))
    assert len(tightfit.report(base if is_first else model).graphs) == 1

    tightfit.remove(base if is_first else model)
    assert held(model) == held(plain)
    model.disable_input_require_grads()  # That hook cannot be pickled.
    assert b"tightfit" not in pickle.dumps(model)


def test_a_removed_total_no_longer_refuses_an_optimizer():
    model = Stack(2, width=256)
    tightfit.apply(model, EAGER, total="5MiB")
    model(torch.randn(4, 256)).backward()
    with pytest.raises(tightfit.BudgetError):
        torch.optim.AdamW(model.parameters()).step()
    tightfit.remove(model)
    (optimizer := torch.optim.AdamW(model.parameters())).step()
    assert optimizer.state


def test_remove_brings_back_what_apply_replaced():
    model, graphs = Stack(1), []
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    for budget in ("min", "1GiB"):
        tightfit.apply(model, EAGER, budget=budget)
    tightfit.remove(model)
    model(rows(4))
    assert len(graphs) == 1
    with pytest.raises(ValueError, match=r"Stack was not given to tightfit\.apply"):
        tightfit.remove(model)
