"""A small language model in the forms that DDP and FSDP2 give it."""

import peft
import pretrained
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

ATEN = {"compile": {"compiler": "eager"}}


def llama(lora=False, **sizes):
    model = pretrained.language_model(**{"num_hidden_layers": 4} | sizes)
    if lora:
        settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        peft.inject_adapter_in_model(settings, model)
    return model


def sharded(model, head="accelerate", shape=None, device="cpu", **settings):
    """Shards each block. `head` says where the embedding, the last norm and the head go."""
    shape = shape or (torch.distributed.get_world_size(),)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    words, norm, last = model.model.embed_tokens, model.model.norm, model.lm_head
    others = {
        "root": [],
        "alone": [words, last],
        "accelerate": [[norm, words, last]]
        if words.weight is last.weight
        else [words, [norm, last]],
    }[head]
    for group in model.model.layers:
        fully_shard(group, mesh=mesh, **settings)
    for group in others:
        stays = {"reshard_after_forward": False} if isinstance(group, list) else {}
        fully_shard(group, mesh=mesh, **settings | stays)
    return fully_shard(model, mesh=mesh, **settings)


def batch(length, seed=0):
    return dict.fromkeys(["input_ids", "labels"], pretrained.tokens(1, length, seed=seed))


def collectives(run):
    """Returns the names of those that `run` issues."""
    with torch.profiler.profile() as recording:
        run()
    return [event.name for event in recording.events() if event.name.startswith("c10d::")]
