"""One node of the tree: when it may replay, and the replay itself."""

import operator
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from tightfit_graphtree import _torch
from tightfit_graphtree._arguments import Arguments, clusters
from tightfit_graphtree._graph import Graph
from tightfit_graphtree._memory.arena import Arena
from tightfit_graphtree._record.addresses import Addresses
from tightfit_graphtree._record.capture import capture
from tightfit_graphtree._record.staging import Staging, stand_ins
from tightfit_graphtree._trace import Alias, Constant, Fresh, Hollow, Trace
from tightfit_graphtree._view import as_bytes, unexpanded


class Recording:
    def __init__(
        self,
        graph: Graph,
        trace: Trace,
        arguments: Arguments,
        staging: Staging,
        addresses: Addresses,
        arena: Arena,
    ) -> None:
        """Captures the call. The arguments are left as they are, and nothing has run."""
        self.name = graph.name
        self.number = 0
        self.parent: int | None = None  # the number of the recording that came before it
        self.replays = 0
        self.arena, self.writes, self.staging = arena, addresses.writes, staging
        self._owner, self._written, self._versioned = trace.owner, trace.written, trace.versioned
        self._starts = [start for start, _ in addresses.writes]
        self._stops = [stop for _, stop in addresses.writes]
        self._donated = addresses.donated

        values = arguments.values
        self._fixed = _picker(staging.fixed)
        self._addresses = self._fixed(arguments.addresses)
        outside = [values[at] for at in staging.fixed if arena.lease_of(values[at]) is None]
        self._residents = [weakref.ref(tensor.untyped_storage()) for tensor in outside]
        copies = stand_ins(values, addresses.copies)
        self._copies = {position: unexpanded(copies[position]) for position in addresses.copies}
        del copies

        inputs = stand_ins(values, addresses.copies)
        self._captured = captured = capture(graph, trace, arena.device, inputs, addresses.buffers)
        self._constants = [(tensor, tensor.data_ptr()) for tensor, _ in captured.constants]
        fresh = [output for output in captured.outputs if isinstance(output, Fresh)]
        self._buffers = {
            each.buffer: (addresses.buffers[each.buffer], trace.buffers[each.buffer].nbytes)
            for each in fresh
        }
        self._losses = {
            each.buffer
            for each in fresh
            if not each.view.shape
            and each.view.dtype.is_floating_point
            and each.view.span == self._buffers[each.buffer][1]
        }
        # Making a tensor from one of these takes a quarter of the time of `torch.empty`.
        self._blanks = {
            each.view.dtype: torch.empty(0, dtype=each.view.dtype, device=trace.device)
            for each in fresh
        }
        aliased = {output.argument for output in captured.outputs if isinstance(output, Alias)}
        self._needed_after = aliased | (trace.written & self._copies.keys()) | trace.versioned
        first: dict[Any, int] = {}
        self._first_like = [
            first.setdefault(output, index) if isinstance(output, Fresh | Alias) else index
            for index, output in enumerate(captured.outputs)
        ]
        blank = _torch.unflatten([None] * len(captured.outputs), captured.structure)
        is_flat = type(blank) in (list, tuple) and all(each is None for each in blank)
        self._container = type(blank) if is_flat else None

    def is_stale(self) -> bool:
        """True if memory that the recording reads in place has been freed or replaced."""
        return self._constants_moved() or any(each() is None for each in self._residents)

    def admits(self, arguments: Arguments) -> bool:
        """True if the recording may replay. It has then released the inputs that it overwrites."""
        if self._fixed(arguments.addresses) != self._addresses or self._constants_moved():
            return False
        if self._copies and self._written:
            overlaps = clusters(arguments.addresses, self.staging.spans, self._written)
            if overlaps != self.staging.clusters:
                return False
        if len(arguments.release(self._donated, self.arena)) == len(
            self._donated
        ) and self.arena.is_free(self._starts, self._stops):
            return True
        arguments.restore(self.arena)
        return False

    def replay(self, arguments: Arguments, step: int, copied_out: Collection[int]) -> Any:
        values = arguments.take()
        self.arena.device.order(self.arena.segments)
        with torch.no_grad(), _torch.without_autocast():
            sources = [unexpanded(values[position]) for position in self._copies]
            _torch.copy_all(list(self._copies.values()), sources)
            del sources
            for position in self._copies.keys() - self._needed_after:
                values[position] = None
            self._captured.replay()
            self._write_back(values)
            outputs = self._outputs(values, self._storages(step, copied_out))
        if self._container is not None:
            return self._container(outputs)
        return _torch.unflatten(outputs, self._captured.structure)

    def _constants_moved(self) -> bool:
        return any(tensor.data_ptr() != address for tensor, address in self._constants)

    def _write_back(self, values: Sequence[Any]) -> None:
        back = [position for position in self._copies if position in self._written]
        # Through `.data`, since only the inputs that are known to have changed get a new version.
        targets = [unexpanded(values[position].data) for position in back]
        _torch.copy_all(targets, [self._copies[position] for position in back])
        changed = [values[at] for at in self._versioned if not values[at].is_inference()]
        if changed:
            torch.autograd.graph.increment_version(changed)

    def _storages(self, step: int, copied_out: Collection[int]) -> dict[int, torch.UntypedStorage]:
        arena, storages = self.arena, {}
        for buffer, (address, nbytes) in self._buffers.items():
            if buffer in self._losses or buffer in copied_out:
                inside = _torch.storage_at(address, nbytes, arena.device.where)
                storages[buffer] = as_bytes(inside).clone().untyped_storage()
            else:
                storages[buffer] = arena.lease(address, nbytes, self._owner, buffer, step)
        return storages

    def _outputs(
        self, values: Sequence[Any], storages: Mapping[int, torch.UntypedStorage]
    ) -> list[Any]:
        outputs: list[Any] = []
        for output, first in zip(self._captured.outputs, self._first_like, strict=True):
            if first < len(outputs):
                outputs.append(outputs[first])
            elif isinstance(output, Fresh):
                view = output.view
                blank, start = self._blanks[view.dtype].data, view.offset // view.dtype.itemsize
                outputs.append(blank.set_(storages[output.buffer], start, view.shape, view.stride))
            elif isinstance(output, Alias):
                outputs.append(output.view.beside(values[output.argument]))
            elif isinstance(output, Hollow):
                outputs.append(output.make())
            elif isinstance(output, Constant):
                outputs.append(output.value)
        return outputs


def _picker(positions: Sequence[int]) -> Callable[[Sequence[int]], object]:
    return operator.itemgetter(*positions) if positions else lambda _: ()
