"""FSDP2's parameter groups: their sizes, and the places where a step can follow them."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

_Call = Callable[..., Any]


class GroupBytes(NamedTuple):
    """The memory that FSDP2 takes for one group in the coming step."""

    gathered: int
    """The whole parameters. The buffer that they arrive in is as large."""
    sending: int = 0
    """What a gather takes beside that buffer while it starts."""
    after_forward: int = 0
    """What stays gathered from forward until backward."""
    after_backward: int = 0
    gradients: int = 0
    """The whole gradients, as autograd makes them."""
    reducing: int = 0
    """The buffer in which they are reduced, which lives until a later group's is made."""
    reduced: int = 0
    """The temporaries of that reduction."""
    left: int = 0
    """The gradients that backward leaves, less those of earlier micro-batches that it frees."""
    unreduced: int = 0
    """The whole gradients that it leaves, if it does not reduce them."""
    ahead_in_forward: int = 0
    """The buffers that the script has asked to have prefetched."""
    ahead_in_backward: int = 0
    reductions: int = 1
    """How many groups' buffers for reducing may live at once."""


class Follower(Protocol):
    """Is called in the place of each of FSDP2's own methods, which it is given with the group."""

    def on_gather(self, group: "FsdpGroup", method: _Call, /, *args: Any, **kwargs: Any) -> Any: ...

    def on_wait(self, group: "FsdpGroup", method: _Call, /) -> Any: ...

    def on_start(self, group: "FsdpGroup", method: _Call, /, module: Any, *given: Any) -> Any: ...

    def on_reshard(self, group: "FsdpGroup", method: _Call, /) -> Any: ...

    def on_output(self, hook: _Call, method: _Call, /, output: Any) -> Any:
        """The method gives a module's output the `hook`, which gathers again in backward."""


class FsdpGroup:
    """The parameters that `fully_shard` gathers together."""

    def __init__(self, state: Any, group: Any) -> None:
        self._state, self._group, self._is_kept = state, group, False
        self.modules: tuple[torch.nn.Module, ...] = group.modules
        self.device: torch.device = group.device

    @property
    def root(self) -> int:
        """The same for all the groups of one model, once that has run."""
        return id(self._group.comm_ctx)

    @property
    def shards(self) -> list[torch.Tensor]:
        return [each.sharded_param for each in self._group.fsdp_params]

    @property
    def pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter as gathered and as sharded. Empty before the first gather."""
        gathered = (each for each in self._group.fsdp_params if hasattr(each, "_unsharded_param"))
        return [(each._unsharded_param, each.sharded_param) for each in gathered]

    @property
    def gradient_sizes(self) -> list[int]:
        """For each of the `shards`, the bytes of its whole gradient."""
        return [x._orig_size.numel() * _dtype(x).itemsize for x in self._group.fsdp_params]

    @property
    def is_set_up(self) -> bool:
        """False until its model's first forward, which settles some of its settings."""
        return self._state._is_root is not None

    @property
    def is_gathered(self) -> bool:
        return bool(self._group.is_unsharded)

    @property
    def gathered_bytes(self) -> int:
        return _gathered(self._group)

    @property
    def reshards(self) -> bool:
        """True if it frees the gathered parameters after its forward."""
        return self._group.post_forward_mesh_info is not None

    @property
    def reduces(self) -> bool:
        """False while gradients accumulate without sync."""
        return bool(self._group.reduce_grads)

    @property
    def is_in_forward(self) -> bool:
        return bool(self._group._training_state.name == "FORWARD")

    @property
    def is_split_further(self) -> bool:
        """True if its parameters are still DTensors once gathered, as under tensor parallelism."""
        return any(each.is_dtensor for each in self._group.fsdp_params)

    @property
    def ranks(self) -> list[int]:
        """The global ranks that hold its shards and their replicas."""
        meshes = (each.sharded_param.device_mesh for each in self._group.fsdp_params[:1])
        return [rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()]

    @property
    def held(self) -> int:
        """What it holds just now beyond its shards and their gradients."""
        partial_sum = self._group._partial_reduce_output
        whole = self._unreduced() + (0 if partial_sum is None else partial_sum.nbytes)
        return whole + (_gathered(self._group) if self.is_gathered else 0)

    def bytes(self, is_stepped: Callable[[torch.Tensor], object]) -> GroupBytes:
        """Returns its sizes. A shard that `is_stepped` in backward keeps no gradient."""
        group, state, world = self._group, self._state, _world(self._group.mesh_info)
        gathered, casts = _gathered(group), 0
        gradients = reducing = shards = new = 0
        for each in group.fsdp_params:
            size, shard = each.padded_sharded_param_size.numel(), each.sharded_param
            is_copied = each.offload_to_cpu or _dtype(each) != shard.dtype
            casts += (
                size * (_dtype(each).itemsize + shard.itemsize * each.offload_to_cpu) * is_copied
            )
            if shard.requires_grad:
                gradients += size * world * _dtype(each).itemsize
                reducing += size * world * _reduce_dtype(each).itemsize
                shards += size * shard.itemsize
                stays = shard.grad is None and not (each.offload_to_cpu or is_stepped(shard))
                new += size * shard.itemsize * stays
        has_copies = world > 1 and _backend(group) == "gloo"  # It works on a copy of each buffer.
        later = group.post_forward_mesh_info
        after_forward = gathered if later is None else 0
        if later is not None and later != group.mesh_info:
            after_forward = gathered // _world(later)
        sizes = GroupBytes(
            gathered,
            sending=max(casts, gathered * has_copies),
            after_forward=after_forward,
            after_backward=gathered * (not group.reshard_after_backward),
            gradients=gradients,
            ahead_in_forward=_ahead(state._states_to_forward_prefetch),
            ahead_in_backward=_ahead(state._states_to_backward_prefetch),
            reductions=getattr(group.comm_ctx, "reduce_scatter_max_input_buffers", 1),
        )
        if not group.reduce_grads:
            # On a CPU, adding a gradient to one of another type makes a copy.
            largest = max(self.gradient_sizes, default=0) * reducing // max(gradients, 1)
            is_copied = reducing > gradients and self.device.type == "cpu" and self._unreduced() > 0
            unreduced = max(reducing - self._unreduced(), 0)
            return sizes._replace(unreduced=unreduced, reduced=largest * is_copied)
        part, is_replicated = reducing // world, hasattr(group.mesh_info, "replicate_mesh_size")
        is_the_gradient = new == part == shards
        left = new + part * (is_replicated and not is_the_gradient)  # It waits for an all-reduce.
        return sizes._replace(
            reducing=reducing,
            reduced=max(part + shards * (part != shards), reducing * has_copies + part, left),
            left=left - self._unreduced(),
        )

    def stop_keeping(self, before: Callable[[list[torch.Tensor]], None]) -> None:
        """Frees the parameters if an earlier step has kept them, and its backward has not come."""
        if vars(self._group).pop("unshard", None):
            before([whole for whole, _ in self.pairs] * self.is_gathered)
            self._group._to_sharded()

    @contextmanager
    def followed(self, follower: Follower) -> Iterator[None]:
        """Has the follower called for one step. If that fails, FSDP2 is left ready for another."""
        group = self._group
        order = getattr(group.comm_ctx, "post_forward_order", [])
        lengths = len(order), len(group._post_forward_indices)
        own = {
            "unshard": partial(follower.on_gather, self, self._gather),
            "wait_for_unshard": partial(follower.on_wait, self, group.wait_for_unshard),
            "pre_forward": partial(follower.on_start, self, group.pre_forward),
            "reshard": partial(follower.on_reshard, self, group.reshard),
        }
        vars(group).update(own)
        try:
            try:
                yield
            finally:
                for name in own:
                    del vars(group)[name]
        except BaseException:
            self._abandon(*lengths)
            raise
        if self._is_kept:
            vars(group)["unshard"] = self._gather_once

    def prefetch_after(self, later: "FsdpGroup", _: object) -> None:
        """Prefetches it in a later group's backward. FSDP2 does so only in the first backward."""
        if not later._state._states_to_backward_prefetch:
            self._group._prefetch_unshard(self._group, "backward")

    def finish_gather(self) -> None:
        """Waits for the parameters that backward has prefetched. It starts no collective."""
        self._group.wait_for_unshard()
        if not self.is_gathered:
            raise RuntimeError(
                f"FSDP2 has not prefetched {type(self.modules[0]).__name__}, which the plan runs "
                "again in the next block's backward. Do not change its prefetching within a step."
            )

    def reshard_after_forward(self) -> None:
        """Does what its forward would have done at its end."""
        with self._group.use_training_state(type(self._group._training_state).FORWARD):
            type(self._group).reshard(self._group)

    def keep_until_backward(self) -> None:
        """Leaves the parameters gathered. The modules show their shards, as they would have."""
        if self.reshards and self.is_gathered:
            self._is_kept = True
            for each in self._group.fsdp_params:
                each._setattr_on_modules(each.sharded_param)

    def _gather(self, *args: Any, **kwargs: Any) -> None:
        group, was_kept, self._is_kept = self._group, self._is_kept, False
        if was_kept and group.is_unsharded and group._training_state.name == "PRE_BACKWARD":
            for each in group.fsdp_params:
                each._setattr_on_modules(each._unsharded_param)
        elif was_kept:  # The shards may have been updated since.
            group._to_sharded()
        type(group).unshard(group, *args, **kwargs)

    def _gather_once(self, *args: Any, **kwargs: Any) -> None:
        del vars(self._group)["unshard"]
        self._gather(*args, **kwargs)

    def _abandon(self, forwards: int, own_forwards: int) -> None:
        """Undoes a forward that has stopped half way, so that all ranks next gather the same."""
        group = self._group
        group._training_state = type(group._training_state).IDLE
        group.wait_for_unshard()
        group._to_sharded()
        del getattr(group.comm_ctx, "post_forward_order", [])[forwards:]
        del group._post_forward_indices[own_forwards:]

    def _unreduced(self) -> int:
        """Returns the bytes of the whole gradients that earlier micro-batches have left."""
        found: list[Any] = [
            getattr(x, "unsharded_accumulated_grad", None) for x in self._group.fsdp_params
        ]
        found += [whole.grad for whole, _ in self.pairs]
        return sum(getattr(x, "_local_tensor", x).nbytes for x in set(found) - {None})


def fsdp_groups(roots: Collection[torch.nn.Module] | None = None) -> list[FsdpGroup]:
    """Returns the groups within these modules, in their order, or else those of every model.

    Raises if a module is sharded and no group is found.
    """
    sharded = _sharded_modules(roots)
    found = [FsdpGroup(state, group) for state in _states(sharded) for group in _groups_of(state)]
    for module in () if found else sharded:
        if [*module.parameters()]:
            raise RuntimeError(
                f"{type(module).__name__} is sharded with fully_shard, but tightfit cannot find "
                f"its parameter groups in torch {torch.__version__}, and so cannot count their "
                "memory. Upgrade tightfit, or use a torch that it supports."
            )
    return found


@contextmanager
def following_outputs(roots: Collection[torch.nn.Module], follower: Follower) -> Iterator[None]:
    """Does for the outputs of sharded modules, with or without weights, as `followed` does."""
    states = _states(_sharded_modules(roots))
    for state in states:
        given = state._pre_backward, state._register_pre_backward_hook
        vars(state)["_register_pre_backward_hook"] = partial(follower.on_output, *given)
    try:
        yield
    except BaseException:
        for state in states:
            state._training_state = type(state._training_state).IDLE
            state._modules_to_run_forward.clear()
            state._state_ctx.iter_forward_root = None
        raise
    finally:
        for state in states:
            del vars(state)["_register_pre_backward_hook"]


def is_reducing(node: Any) -> bool:
    """True for the autograd node at which FSDP2 reduces a group's gradients."""
    return type(node).__name__ == "RegisterPostBackwardFunctionBackward"


def _sharded_modules(roots: Collection[torch.nn.Module] | None) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if not (fsdp and fsdp.FSDPModule.__subclasses__()):  # `fully_shard` makes one for each class.
        return []
    modules = _registry() if roots is None else (x for root in roots for x in root.modules())
    return [each for each in modules if isinstance(each, fsdp.FSDPModule)]


def _states(modules: list[Any]) -> list[Any]:
    return list(dict.fromkeys(_registry()[each]() for each in modules if each in _registry()))


def _registry() -> Any:
    return sys.modules["torch.distributed._composable_state"]._module_state_mapping


def _groups_of(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)  # Before 2.12 a module has one group.
    return list(filter(None, groups or [getattr(state, "_fsdp_param_group", None)]))


def _dtype(parameter: Any) -> torch.dtype:
    own: torch.dtype = parameter.sharded_param.dtype
    return (parameter.mp_policy.param_dtype or own) if own.is_floating_point else own


def _reduce_dtype(parameter: Any) -> torch.dtype:
    """Returns the policy's type. The default is the shard's from torch 2.15 on."""
    given = getattr(parameter, "unsharded_grad_dtype", None) or parameter.mp_policy.reduce_dtype
    return given or _dtype(parameter)


def _world(mesh: Any) -> int:
    return int(getattr(mesh, "shard_mesh_size", 1))


def _gathered(group: Any) -> int:
    sizes = (x.padded_sharded_param_size.numel() * _dtype(x).itemsize for x in group.fsdp_params)
    return _world(group.mesh_info) * int(sum(sizes))


def _ahead(states: Collection[Any]) -> int:
    return sum(_gathered(group) for state in states for group in _groups_of(state))


def _backend(group: Any) -> str:
    return str(group.mesh_info.shard_process_group._get_backend(group.device).name())
