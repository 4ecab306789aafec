"""torch's context parallelism, whose ring attention needs CUDA. Both ranks share one card."""

import functools

import torch
import transformers as tf
from sharding import MIB, on_each_rank, spec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel

import tightfit
from tightfit_step._device.allocator import LEAST_MARGIN

LENGTH, VOCABULARY = 512, 1024
MARGIN = LEAST_MARGIN.bytes + MIB
"""What a total leaves for the allocator, on top of its tensors."""


@functools.cache
def _mesh():
    torch.cuda.set_device(0)
    torch.cuda.init()
    return init_device_mesh("cuda", (2,))


def _always_causal(_, args, kwargs):
    """As accelerate has it. A rank's positions are not in one piece, which looks like packing."""
    return args, kwargs | {"attention_mask": None, "is_causal": True}


def _llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = tf.LlamaConfig(num_hidden_layers=4, vocab_size=VOCABULARY, use_cache=False, **sizes)
    model = tf.LlamaForCausalLM(config).cuda().train()
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(_always_causal, with_kwargs=True)
    return model


def _step(model):
    """Returns the loss and the gradients, on the host."""
    tokens = torch.randint(VOCABULARY, (4, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": tokens[:, :-1], "shift_labels": tokens[:, 1:]}
    batch["position_ids"] = torch.arange(LENGTH).expand(4, -1)
    batch = {name: value.contiguous().cuda() for name, value in batch.items()}
    with context_parallel(_mesh(), buffers=[*batch.values()], buffer_seq_dims=[1, 1, 1]):
        result = model(**batch, labels=batch["shift_labels"])
        result.loss.backward()
    found = [result.loss.detach().cpu(), *(each.grad.cpu() for each in model.parameters())]
    model.zero_grad()
    return found


def _peak(model):
    torch.cuda.reset_peak_memory_stats()
    _step(model)
    return torch.cuda.max_memory_allocated()


def ring_attention_keeps_eagers_gradients_and_the_total(rank):
    """Rank 0 has ample memory, and rank 1 what plain checkpointing takes."""
    _mesh()
    wanted = _step(model := _llama())
    eager = _peak(model)
    model.activation_checkpointing_enable()
    total = [2 * eager, _peak(model)][rank] + MARGIN
    model = _llama()
    optimizer = torch.optim.SGD(model.parameters())
    tightfit.apply(model, spec(), total=total, optimizer=optimizer)
    got = _step(model)
    peaks = on_each_rank(_peak(model))
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()
    assert peaks[rank] <= total - MARGIN
    assert peaks[1] < peaks[0]
