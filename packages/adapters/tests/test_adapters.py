"""What each adapter does to a real model, with Dynamo's own `eager` backend, and its undo."""

import copy
from contextlib import contextmanager
from functools import partial

import accelerate
import peft
import pytest
import torch
import transformers
from trl.kernels import ChunkedLogProbFunction, chunked_logprob
from trl.trainer.utils import add_fused_lm_head

from tightfit_adapters import (
    BUDGETED,
    Adapters,
    follow_wrappers,
    from_checkpoints,
    in_checkpoints,
    step_in_backward,
    with_fewer_outputs,
    without_unread,
)
from tightfit_step import Tracker, release_patches

BATCH = dict.fromkeys(["input_ids", "labels"], torch.arange(12).view(2, 6))


def llama():
    torch.compiler.reset()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=256, **sizes)
    return transformers.LlamaForCausalLM(config)


@contextmanager
def planned(model, **arguments):
    (adapters := Adapters(model)).before_call(arguments, is_planned=True)
    BUDGETED.set(adapters)
    try:
        yield
    finally:
        BUDGETED.set(None)
        adapters.detach()


def traced(model, **arguments):
    """The graphs of one call, each with its inputs."""
    graphs = []
    torch.compile(model, backend=lambda *given: graphs.append(given) or given[0])(**arguments)
    return graphs


def test_checkpointing_is_left_out_of_the_trace_and_given_back():
    (model := llama()).gradient_checkpointing_enable()
    layer = model.model.layers[0]
    theirs = layer._gradient_checkpointing_func
    with planned(model):
        ((graph, inputs),) = traced(model, **BATCH, use_cache=False)
        assert "checkpoint" not in graph.code
        assert from_checkpoints(graph.graph)
        assert {id(inputs[i]) for i in in_checkpoints(inputs)} == set(map(id, layer.parameters()))
        assert copy.deepcopy(layer)._gradient_checkpointing_func.func is theirs.func
    assert layer._gradient_checkpointing_func is theirs


def test_turning_checkpointing_on_again_adds_no_hook():
    adapters = Adapters(model := llama())
    for _ in range(3):
        model.gradient_checkpointing_enable()
        adapters.before_call({}, is_planned=True)
    assert len(model.model.embed_tokens._forward_hooks) == 1


def test_hidden_states_are_collected_without_a_graph_break():
    with planned(model := llama(), output_hidden_states=True):
        assert len(traced(model, **BATCH, output_hidden_states=True)) == 1


def test_a_renamed_function_of_transformers_is_an_error_at_each_call(monkeypatch):
    adapters = Adapters(llama())
    monkeypatch.delattr("transformers.utils.output_capturing.capture_outputs")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="relies on `transformers"):
            adapters.before_call({}, is_planned=True)


def test_a_peft_wrapper_is_reported_until_the_user_is_released():
    user, wrapped = torch.nn.Module(), []
    follow_wrappers(user, lambda _, child: wrapped.append(child))
    wrap = partial(peft.get_peft_model, peft_config=peft.LoraConfig())
    outer = wrap(model := llama())
    assert wrapped == [model, outer.base_model]
    release_patches(user)
    wrap(llama())
    assert len(wrapped) == 2


def test_trls_head_stays_out_of_the_graphs_and_its_tiles_are_short_only_while_it_runs(monkeypatch):
    add_fused_lm_head(model := llama())
    rows, usual, methods = [], chunked_logprob.TOKEN_CHUNK_SIZE, dict(vars(ChunkedLogProbFunction))

    def failing(*_, **__):
        rows.append(chunked_logprob.TOKEN_CHUNK_SIZE)
        raise ZeroDivisionError

    with planned(llama()), planned(model):  # The second meets what the first has patched.
        graphs = traced(model, **BATCH, fused_lm_head=True)
        assert not any(x is model.lm_head.weight for _, inputs in graphs for x in inputs)
        loss = model(**BATCH, fused_lm_head=True).loss
        monkeypatch.setattr(chunked_logprob, "_backward_tile", failing)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
        assert (rows, chunked_logprob.TOKEN_CHUNK_SIZE) == ([128], usual)
    assert dict(vars(ChunkedLogProbFunction)) == methods
    assert not hasattr(model.forward, "_torchdynamo_disable")


def test_ligers_dispatch_is_replaced_and_given_back():
    rope = pytest.importorskip("liger_kernel.transformers.rope")
    release_patches(torch.nn.Module())  # Earlier tests' adapters.
    theirs = rope.dispatch
    with planned(llama()):
        assert rope.dispatch.args == (theirs,)
    assert rope.dispatch is theirs


def test_accelerates_accumulation_is_refused_before_a_weight_changes():
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), llama()
    before = copy.deepcopy(model.state_dict())
    with (
        step_in_backward(torch.optim.SGD(model.parameters(), 1.0)),
        accelerator.accumulate(model),
        pytest.raises(RuntimeError, match="accelerate's gradient_accumulation_steps is 2"),
    ):
        accelerator.backward(model(**BATCH).loss)
    torch.testing.assert_close(model.state_dict(), before)


def with_outputs(model, outputs, tracker, graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return without_unread(graph, inputs, tracker, lambda *_: graph.forward)

    compile_call = partial(torch.compile, backend=backend)
    return with_fewer_outputs(model.__call__, model, compile_call, outputs, is_budgeted=True)


def test_logits_are_left_out_and_are_the_calls_own_when_read_after_the_update():
    model, graphs = llama(), []
    expected, tracker = model(**BATCH).logits.detach(), Tracker(None)
    result = with_outputs(model, None, tracker, graphs)(**BATCH)
    returned = graphs[0].graph.output_node().all_input_nodes
    assert all(node.meta["example_value"].shape != expected.shape for node in returned)
    result.loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    torch.testing.assert_close(result.logits, expected)
    tracker.close()


def test_named_outputs_drop_the_rest_and_generating_is_not_compiled():
    model, graphs = llama(), []
    step = with_outputs(model, ["loss"], Tracker(None), graphs)
    with torch.no_grad():
        step(**BATCH, past_key_values=transformers.DynamicCache())
    assert not graphs
    assert list(step(**BATCH)) == ["loss"]
    assert with_outputs(torch.nn.Linear(2, 2), None, None, graphs) is None
