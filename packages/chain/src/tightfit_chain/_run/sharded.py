"""Follows FSDP2 through a chain's forward. Its hooks run as they are, between the links.

Its buffers are not measured, since `Engine` forecasts them. And the head's ops are deferred past
the end of their group's forward, so two things wait for them: emptying the gathered weights, and
hooking the output with what gathers them again.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch

from tightfit_chain import _torch
from tightfit_chain._deferred.program import Value, is_real
from tightfit_chain._deferred.recorder import Recorder
from tightfit_chain._deferred.tensor import Deferred, resolved
from tightfit_chain._find.blocks import Stacks
from tightfit_chain._plan.engine import Engine, Group
from tightfit_chain._plan.visits import Weights
from tightfit_step import FsdpGroup, following_outputs, in_backward, local_bytes, owner_of

_Call = Callable[..., Any]


class Forward(Protocol):
    """The step that is followed."""

    recorder: Recorder

    @property
    def links(self) -> int:
        """How many links have begun."""

    def aside(self) -> AbstractContextManager[None]:
        """Returns a context in which no op is recorded or measured."""

    def before_gather(self) -> None: ...

    def resolve(self, values: Sequence[Value]) -> None: ...


class Sharded:
    """FSDP2's groups in one step. With none, it changes nothing."""

    def __init__(self, groups: Sequence[FsdpGroup], stacks: Stacks, has_buffers: bool) -> None:
        self._groups, self._has_buffers = groups, has_buffers
        self._roots = list(stacks.roots.values()) * bool(groups)
        self._step = list[Forward]()
        names = {x: b.name for b in stacks.blocks * bool(groups) for x in b.module.modules()}
        self._blocks = {group: names.get(group.modules[0], "") for group in groups}
        self._placed: dict[FsdpGroup, Group] = {}
        self._was_gathered = {group for group in groups if group.is_gathered}
        self._kept, self._settled = set[FsdpGroup](), set[FsdpGroup]()
        self._head: FsdpGroup | None = None
        self._ended = list[FsdpGroup]()
        self._prefetch: _Call | None = None
        """A hook for the output of the block that has just ended."""
        self._ending = list[FsdpGroup]()
        """The groups whose forward is over, but for deferred ops that read their weights."""
        self._unhooked = list[tuple[set[Value], _Call]]()
        self._weights: dict[int, tuple[int, int]] = {}
        """The key and the gradient's bytes of a shard, and of what it is gathered into, by `id`."""
        self._owners: dict[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def mode(self) -> tuple[bool, ...]:
        """What, beside the batch and the room, decides how much memory the step takes."""
        return tuple(group.reduces for group in self._groups[:1])

    @contextmanager
    def following(self, step: Forward) -> Iterator[None]:
        with ExitStack() as stack:
            self._step.append(step)
            stack.callback(self._step.clear)
            stack.callback(self._unhooked.clear)  # They would keep activations alive.
            stack.enter_context(following_outputs(self._roots, self))
            for group in self._groups:
                stack.enter_context(group.followed(self))
            yield

    def engine(self) -> Engine:
        """Returns the groups as they are now."""
        for index, group in enumerate(self._groups):
            if group in self._settled:
                continue
            self._settled.update([group] * group.is_set_up)
            self._placed[group] = Group(
                group.bytes(owner_of), self._blocks[group], group in self._was_gathered
            )
            for shard, size in zip(group.shards, group.gradient_sizes, strict=True):
                self._weights[id(shard)], self._owners[id(shard)] = (id(shard), size), index
        groups = [
            x._replace(sizes=x.sizes._replace(after_forward=x.sizes.gathered))
            if group in self._kept or group is self._head
            else x
            for group, x in self._placed.items()
        ]
        return Engine(groups, self._owners, self._has_buffers)

    def as_it_now_reduces(self, engine: Engine) -> Engine:
        """Returns a step's groups after the script has turned gradient sync on or off."""
        groups = [
            old._replace(sizes=new.bytes(owner_of)._replace(after_forward=old.sizes.after_forward))
            for old, new in zip(engine.groups, self._groups, strict=True)
        ]
        return replace(engine, groups=groups)

    def weigh(self, parameters: Iterable[torch.Tensor]) -> Weights:
        """Returns the bytes of each one's gradient, by a key that gathering does not change."""
        return dict(self._weights.get(id(x)) or (id(x), local_bytes(x)) for x in parameters)

    def gathered(self, inputs: Sequence[Any]) -> set[int]:
        """Returns the positions of the weights that FSDP2 empties, and fills again in backward."""
        return {i for i, x in enumerate(inputs if self._weights else ()) if id(x) in self._weights}

    def readying(self, inputs: Sequence[Any]) -> list[Callable[[], None]]:
        """Returns what must be called before a link runs again in the next link's backward."""
        owners = {self._owners[self._weights[id(inputs[i])][0]] for i in self.gathered(inputs)}
        return [self._groups[index].finish_gather for index in owners]

    def keepable(self, room: int) -> int:
        """Returns how many of the last blocks' groups could stay gathered in this many bytes."""
        count = 0
        for group in self._last_first():
            if (room := room - group.gathered_bytes) < 0:
                break
            count += 1
        return count

    def keep(self, count: int) -> int:
        """Has that many stay gathered until their backward, and returns their bytes."""
        self._kept = set(self._last_first()[:count])
        return sum(group.gathered_bytes for group in self._kept)

    def note_made(self, made: Collection[Value], result: Any) -> None:
        """Takes in a deferred value that is now real, with those that it was `made` through."""
        hooks = [hook for values, hook in reversed(self._unhooked) if not values.isdisjoint(made)]
        if getattr(result, "requires_grad", False):
            for hook in hooks:  # The outermost group's first, as in eager.
                result.register_hook(hook)

    def release(self) -> None:
        """Ends the forward of each group that no deferred op needs any more."""
        for group in list(self._ending):
            if not self._step[0].recorder.readers(whole for whole, _ in group.pairs):
                self._ending.remove(group)
                self._placed[group] = self._placed[group]._replace(end=self._step[0].links)
                with self._step[0].aside():
                    if group in self._kept or group is self._head:
                        group.keep_until_backward()
                    else:
                        group.reshard_after_forward()

    def on_start(self, group: FsdpGroup, method: _Call, /, module: Any, *given: Any) -> Any:
        step = self._step[0]
        if group.is_in_forward or in_backward():  # A later module of the group gathers nothing.
            return method(module, *given)
        if any(isinstance(x, Deferred) and x.requires_grad for x in _torch.tree_leaves(given)):
            given = resolved(given)
        # Backward runs in the reverse order of the nodes, which must be the same on every rank.
        for earlier in [x for x in self._ending if x is group or torch.is_grad_enabled()]:
            step.resolve(step.recorder.readers(whole for whole, _ in earlier.pairs))
        self.engine()
        if self._placed[group].start is None:
            self._placed[group] = self._placed[group]._replace(start=step.links)
        with step.recorder.paused():
            result = method(module, *given)
        if step.recorder.follows(given):
            step.recorder.follow(result)
        return result

    def on_gather(self, group: FsdpGroup, method: _Call, /, *args: Any, **kwargs: Any) -> Any:
        with self._step[0].aside():
            if not (in_backward() or group.is_gathered):
                self._step[0].before_gather()
            return method(*args, **kwargs)

    def on_wait(self, group: FsdpGroup, method: _Call, /) -> None:
        with self._step[0].aside():
            method()
        self.engine()
        self._weights.update((id(whole), self._weights[id(shard)]) for whole, shard in group.pairs)

    def on_reshard(self, group: FsdpGroup, method: _Call, /) -> None:
        step, weights = self._step[0], [whole for whole, _ in group.pairs]
        if in_backward() or not group.is_in_forward:
            step.resolve(step.recorder.readers(weights))
            with step.aside():
                method()
            return
        if not torch.is_grad_enabled():
            self._kept.discard(group)
        elif self._head is None and step.recorder.has_widened(weights):
            self._head = group  # Its backward comes first. Until then, logits may be made from it.
        for earlier in self._ended[-1:] if self._blocks[group] else ():
            if self._blocks[earlier]:  # On every rank, since any may rebuild an input from it.
                self._prefetch = partial(earlier.prefetch_after, group)
        self._ended.append(group)
        self._ending.append(group)
        self.release()

    def on_output(self, hook: _Call, method: _Call, /, output: Any) -> Any:
        leaves = _torch.tree_leaves(output)
        values = {x.value for x in leaves if isinstance(x, Deferred) and not is_real(x.value)}
        prefetch, self._prefetch = self._prefetch, None
        if not values:
            output = method(output)
            for each in leaves if prefetch else ():
                if isinstance(each, torch.Tensor) and each.grad_fn is not None:
                    each.register_hook(prefetch)
            return output
        if torch.is_grad_enabled():
            self._unhooked.append((values, hook))
        method([x for x in leaves if not (isinstance(x, Deferred) and x.value in values)])
        return output

    def _last_first(self) -> list[FsdpGroup]:
        return [x for x in reversed(self._groups) if self._blocks[x] and x.reshards]
