"""`remove` undoes `apply`, and `apply` follows a model into peft's wrappers."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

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


def test_remove_leaves_no_hook_or_patch_in_the_process():
    program = """
import peft, torch, trl.trainer.utils, tightfit
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_pre_hooks, _global_optimizer_post_hooks
from trl.kernels import ChunkedLogProbFunction
from pretrained import labelled, language_model
from stack import EAGER

def read():
    hooks = [x for name, x in vars(module).items() if name.startswith("_global_") and x]
    hooks += _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    classes = torch.Tensor, torch.nn.Parameter, ChunkedLogProbFunction
    return [dict(x) for x in hooks], [dict(vars(x)) for x in classes]

models = [language_model(num_hidden_layers=1) for _ in "ab"]
optimizer = torch.optim.SGD(models[0].parameters())
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
before = read()
for model in models:
    tightfit.apply(model, EAGER, total="1GiB")
result = models[0](**labelled(2, 8))
expected = torch.nn.Module._call_impl(models[0], **labelled(2, 8)).logits
result.loss.backward()
tightfit.remove(models[1])
assert read() != before
tightfit.remove(models[0])
assert read() == before
optimizer.step()
torch.testing.assert_close(result.logits, expected)
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)


def test_a_model_of_torchs_own_layers_is_one_planned_graph():
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()))
    tightfit.apply(model, EAGER, budget="1MiB")
    model(torch.ones(4, 8)).sum().backward()
    report = tightfit.report(model)
    assert (len(report.graphs), report.uncompiled_bytes) == (1, 0)
