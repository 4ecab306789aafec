"""Makes a workload that of one card among several, as accelerate would prepare it.

The process poses as rank 0 of torch's fake process group, and the model is really wrapped or
sharded. So the step is planned by the code that plans it in a job.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tightfit._cli.options import Node, OptionError
from tightfit_adapters import is_layer
from tightfit_chain import Block, find_stacks
from tightfit_measure import Workload, WorkloadError


@contextmanager
def as_first_rank(node: Node) -> Iterator[Callable[[Workload], Workload]]:
    """Yields a function that puts a workload under the node's engine, if it has one."""
    if node.shard is None:
        yield lambda workload: workload
        return
    if not dist.is_available():
        raise OptionError(
            f"--gpus {node.gpus} needs torch.distributed, which this build of torch lacks. "
            "Install another build, or leave --gpus out."
        )
    dist.init_process_group("fake", rank=0, world_size=node.gpus)
    try:
        mesh = init_device_mesh("cpu", (node.gpus,))
        yield _replicated if node.shard == "ddp" else partial(_sharded, mesh)
    finally:
        dist.destroy_process_group()


def hold_gradients(model: nn.Module) -> None:
    """Gives the model the gradients of earlier micro-batches. FSDP2 keeps them whole."""
    sharded = _sharded_modules(model)
    for module in sharded:
        module.unshard()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.empty_like(parameter)
    reshard(model)


def reshard(model: nn.Module) -> None:
    """Frees what FSDP2 has left gathered for a backward, which a dry run never makes."""
    for module in _sharded_modules(model):
        module.reshard()


def _sharded_modules(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _replicated(workload: Workload) -> Workload:
    return replace(workload, model=DistributedDataParallel(workload.model, init_sync=False))


def _sharded(mesh: DeviceMesh, workload: Workload) -> Workload:
    """Shards in place. A 16-bit model computes and reduces in its type, on float32 shards."""
    model = workload.model
    half = next((x.dtype for x in model.parameters() if x.dtype.itemsize == 2), None)
    for parameter in model.parameters():
        if half and parameter.requires_grad:
            parameter.data = parameter.data.float()
    shard = partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(half, half, half))
    blocks = find_stacks({"": model}, (), is_layer).blocks
    words, head = (_named(model, f"get_{end}_embeddings") for end in ("input", "output"))
    try:
        for module in (*(block.module for block in blocks), *words):
            if not _shares_weights(module, model):
                shard(module)
        if head and not _shares_weights(head[0], model):
            shard([*_last_norm(blocks), *head], reshard_after_forward=False)
        shard(model)  # The root has the rest, such as tied weights, and stays gathered too.
    except ValueError as error:
        raise WorkloadError(f"FSDP2 cannot shard {workload.name}: {error}") from error
    return workload


def _named(model: nn.Module, getter: str) -> list[nn.Module]:
    """Returns the module that this method of transformers gives, if the model has one."""
    try:
        found = getattr(model, getter)()
    except (AttributeError, NotImplementedError):
        return []
    return [found] if isinstance(found, nn.Module) else []


def _last_norm(blocks: list[Block]) -> list[nn.Module]:
    beside = blocks[-1].parents[-2:][0].children() if blocks else ()
    return [each for each in beside if "norm" in type(each).__name__.lower()][-1:]


def _shares_weights(module: nn.Module, model: nn.Module) -> bool:
    own, everywhere = (
        Counter(weight for _, weight in each.named_parameters(remove_duplicate=False))
        for each in (module, model)
    )
    return any(everywhere[weight] > count for weight, count in own.items())
