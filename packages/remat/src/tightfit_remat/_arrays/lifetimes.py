"""The memory model of `_simulate`, in NumPy, for policies that try thousands of schedules.

Each run of an op makes a *copy* of each of its storages, which lives from that position to its last
read. Sorting the copies lets every read find its own in a few steps, and the bytes held are then a
cumulative sum over kernels. A gradient is taken to be handed over as soon as it may. Tests check
that the peak equals the simulator's. The sequence is assumed to be valid: only the checker proves
that.
"""

from functools import cached_property

import numpy as np

from tightfit_remat._arrays.tables import Ints, Tables

_STEPS = 3
"""How many copies of a storage to step through before bisecting. Few reads need more."""


class Lifetimes:
    """A sequence of ops with its copies, sorted by storage and then by position."""

    def __init__(self, tables: Tables, sequence: Ints) -> None:
        self.tables, self.sequence = tables, sequence
        length = len(sequence)
        self.boundary = int(np.flatnonzero(sequence == tables.boundary_mark)[0])
        made, made_at = tables.all_makes.gather(sequence)
        bits = length.bit_length()
        keys = np.sort(made << bits | made_at)
        self.storage, self.born = keys >> bits, keys & (1 << bits) - 1
        counts = np.bincount(made, minlength=len(tables.maker))
        self.first_copy = np.concatenate(([0], np.cumsum(counts)))
        """The index of each storage's first copy, followed by the number of copies."""
        read, self.read_at = tables.all_reads.gather(sequence)
        self.read_copy = self.first_copy[read]
        following = np.append(keys[1:], len(counts) << bits)
        wanted = read << bits | self.read_at
        # Few storages have many copies, so stepping through those is quicker than bisecting.
        later = np.flatnonzero(following[self.read_copy] < wanted)
        for _ in range(_STEPS):
            self.read_copy[later] = copies = self.read_copy[later] + 1
            later = later[following[copies] < wanted[later]]
        self.read_copy[later] = np.searchsorted(keys, wanted[later]) - 1
        self.last = self.born.copy()
        self.handed, read_at = self.read_copy[tables.handed], self.read_at.copy()
        read_at[tables.handed] = self.boundary + 1
        np.maximum.at(self.last, self.read_copy, read_at)
        weights = self.first_copy[tables.handed_weight]
        self.ready = np.maximum(self.last[self.handed], self.last[weights])
        """For each handover: the position after which it may happen."""
        self.last[self.handed] = np.where(tables.dropped, self.ready, length - 1)

    @cached_property
    def kernel(self) -> Ints:
        """The kernel of each position."""
        fusible = self.tables.fusible[self.sequence]
        return np.concatenate(([0], np.cumsum(~(fusible[1:] & fusible[:-1]))))

    @cached_property
    def held(self) -> Ints:
        """The copies that the caller holds: inputs, outputs and tangents."""
        is_held = (self.born == 0) | (self.born == self.boundary)
        is_held[self.read_copy[self.read_at == self.boundary]] = True
        return np.flatnonzero(is_held)

    @cached_property
    def size(self) -> Ints:
        """The bytes of each copy until its last read. For one the caller holds, of its snapshot."""
        tables, held = self.tables, self.held
        virtual = tables.inline[self.storage] & (self.kernel[self.born] == self.kernel[self.last])
        virtual[self.handed] = False
        size = np.where(virtual, 0, tables.bytes[self.storage])
        size[held] *= tables.volatile[self.storage[held]] & (self.last[held] > self.boundary)
        return size

    @cached_property
    def taking(self) -> Ints:
        """For each kernel, the workspace of the handovers that follow it."""
        taking = np.zeros(int(self.kernel[-1]) + 1, np.int64)
        np.maximum.at(taking, self.kernel[self.ready], self.tables.handed_workspace)
        return taking

    @cached_property
    def profile(self) -> Ints:
        """The bytes held during each kernel."""
        tables, kernel = self.tables, self.kernel
        count = int(kernel[-1]) + 1
        held = self.held[self.born[self.held] > 0]
        changes = np.zeros(count + 1, np.int64)
        np.add.at(changes, kernel[self.born], self.size)
        np.subtract.at(changes, kernel[self.last] + ~tables.overwritten[self.storage], self.size)
        np.add.at(changes, kernel[self.born[held]], tables.bytes[self.storage[held]])
        profile = np.cumsum(changes[:-1]) + tables.problem.constants + self.taking
        np.add.at(profile, kernel, tables.workspace[self.sequence])
        draws = np.bincount(self.sequence[tables.random[self.sequence]])
        if replayed := int(np.count_nonzero(draws > 1)):
            profile += (replayed + 1) * tables.problem.rng_state
        return profile

    @cached_property
    def peak(self) -> int:
        return int(self.profile.max())

    @cached_property
    def cost(self) -> float:
        tables, held = self.tables, self.held
        stored = self.size > 0
        snapshots = 2 * tables.load_cost[self.storage[held[stored[held]]]].sum()
        stored[held] = True
        ops = tables.op_cost[self.sequence].sum()
        return float(ops + tables.store_cost[self.storage[stored]].sum() + snapshots)

    @property
    def flops(self) -> int:
        return int(self.tables.flops[self.sequence].sum())

    @property
    def saved(self) -> Ints:
        """The storages that pass from forward to backward."""
        saved: Ints = self.storage[(self.born < self.boundary) & (self.last > self.boundary)]
        return saved

    @cached_property
    def held_bytes(self) -> int:
        """The bytes kept from forward to backward: saved activations and outputs."""
        saved = self.size[(self.born < self.boundary) & (self.last > self.boundary)].sum()
        outputs = self.held[(self.born[self.held] > 0) & (self.born[self.held] < self.boundary)]
        return int(saved + self.tables.bytes[self.storage[outputs]].sum())

    def pruned(self) -> "Lifetimes":
        """Returns the same sequence without the op runs whose results nothing reads."""
        tables, sequence = self.tables, self.sequence
        makers = self.born[self.read_copy]
        readers = np.bincount(makers, minlength=len(sequence))
        readers[tables.once[sequence]] += 1
        if len(draws := np.flatnonzero(tables.random[sequence])):
            readers[draws[np.unique(sequence[draws], return_index=True)[1]]] += 1
        unread = np.flatnonzero(readers == 0).tolist()
        if not unread:
            return self
        stops, left = np.cumsum(tables.all_reads.lengths[sequence]).data, readers.data
        for position in unread:
            for maker in makers.data[stops[position - 1] : stops[position]]:
                left[maker] -= 1
                if not left[maker]:
                    unread.append(maker)
        return Lifetimes(tables, sequence[readers > 0])
