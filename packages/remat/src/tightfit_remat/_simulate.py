"""The memory simulator: what a schedule holds at each moment.

This is the reference version of the memory model, which the checker trusts. Policies use the faster
`Lifetimes`.

- A kernel is one op, or a run of fusible ops. Its inputs and outputs are all live while it runs.
- A copy of a storage lives from the kernel that produces it to the last kernel that reads it.
- An `inline` result that only its own kernel reads takes no memory.
- An op that overwrites a value takes over its memory.
- Inputs are free. Outputs, incoming gradients and new gradients live until the step ends.
- A gradient that is handed to its parameter at a cut in backward, and freed there, lives until that
  cut. The workspace for accumulating or applying it counts in the kernel before the cut.
- If backward reads a volatile storage, which the caller may overwrite, a snapshot is kept too.
- A parked (offloaded) value is live until it is freed, and again from when it is fetched.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate

from tightfit_graph import Problem, Schedule

_SCALAR = 512
"""The most bytes that a loss takes, once an allocator has rounded it up."""


@dataclass(frozen=True, slots=True)
class Held:
    """Some of the memory in use at the peak."""

    bytes: int
    what: str
    module: str = ""
    source: str = ""


@dataclass(frozen=True, slots=True)
class Simulation:
    peak: int
    timeline: tuple[int, ...]
    """Bytes held during each kernel, and last when autograd stores the gradients."""
    live: tuple[Held, ...]
    """What makes up the peak, largest first."""
    saved_bytes: int
    """The activations that are kept from forward only because backward reads them."""
    flops: int
    returned_bytes: int
    """The non-scalar outputs, such as logits, and their incoming gradients."""
    backward_starts: int
    """The index in `timeline` of backward's first kernel."""
    parked: tuple[int, ...] = ()
    """If the schedule has transfers: the bytes on the host, for each entry of `timeline`."""


@dataclass(slots=True)
class _Copy:
    held: Held
    born: int
    last: int
    inline: bool = False

    @property
    def bytes(self) -> int:
        return 0 if self.inline and self.born == self.last else self.held.bytes


def simulate(problem: Problem, schedule: Schedule) -> Simulation:
    """Returns a schedule's memory use. It assumes that the schedule is valid: see `check`."""
    problem = problem.at()
    kernels = _kernels(problem, schedule)
    end = kernels[-1]
    boundary = kernels[schedule.boundary]
    copies: list[_Copy] = []
    saved: dict[int, _Copy] = {}
    latest: dict[int, _Copy] = {}
    exposed: dict[int, _Copy] = {}

    def hold(held: Held, born: int, last: int, inline: bool = False) -> _Copy:
        copies.append(_Copy(held, born, last, inline))
        return copies[-1]

    for index, storage in enumerate(problem.storages):
        if storage.role == "tangent":
            latest[index] = hold(Held(int(storage.bytes), "incoming gradient"), boundary, end)
        elif storage.role == "input":
            latest[index] = exposed[index] = hold(Held(0, storage.name), 0, end)

    sent, fetched = defaultdict(list), defaultdict(list)
    on_host = [0] * (end + 2)
    for moved in schedule.transfers:
        sent[moved.sent].append(moved)
        fetched[moved.fetched].append(moved.storage)
        # Counted one kernel early: it is sent while the next kernel's inputs are still on the host.
        on_host[kernels[moved.sent - 1]] += int(problem.storages[moved.storage].bytes)
        on_host[kernels[moved.needed]] -= int(problem.storages[moved.storage].bytes)

    for position in range(len(schedule.ops) + 1):
        now = kernels[position]
        for moved in sent.get(position, ()):
            copy = latest[moved.storage]
            copy.last, copy.inline = kernels[moved.freed - 1], False
        for index in fetched.get(position, ()):
            latest[index] = hold(latest[index].held, now, now)
        if position == schedule.boundary:
            for index in problem.outputs:
                exposed[index] = latest[index]
                latest[index].last = end
        op = problem.ops[schedule.ops[position]] if position < len(schedule.ops) else None
        for index in op.reads if op else problem.gradients:
            copy, storage = latest[index], problem.storages[index]
            if position >= schedule.boundary and copy is exposed.get(index):
                if storage.volatile:
                    snapshot = Held(int(storage.bytes), f"snapshot of {storage.name}")
                    copy = saved[index] = latest[index] = hold(snapshot, copy.born, now)
            elif copy.born < boundary <= now:
                saved[index] = copy
            copy.last = max(copy.last, now)
        if op:
            hold(
                Held(int(op.workspace), f"workspace of {op.target}", op.module, op.source), now, now
            )
            for index in op.overwrites:
                if index not in exposed and problem.storages[index].role == "value":
                    latest[index].last, latest[index].inline = now - 1, False
            for index in op.makes:
                what = "gradient" if index in problem.gradients else op.target
                held = Held(int(problem.storages[index].bytes), what, op.module, op.source)
                latest[index] = hold(held, now, now, op.fusion == "inline")

    waiting = {each.gradient: each for each in problem.handovers}
    for position, gradients in (*schedule.cuts, (len(kernels), waiting)):
        now, taken = kernels[position - 1], [waiting.pop(index) for index in list(gradients)]
        hold(Held(max((each.workspace for each in taken), default=0), "taking gradients"), now, now)
        for each in taken:
            copy = latest[each.gradient]
            copy.last, copy.inline = end if each.stays else now, False
    hold(Held(int(problem.epilogue), "copies of gradients"), end, end)
    hold(Held(problem.constants, "constants"), 0, end)
    runs = Counter(schedule.ops)
    if replayed := sum(problem.ops[index].random and n > 1 for index, n in runs.items()):
        # Replaying a random op also saves the generator's current state.
        hold(Held((replayed + 1) * problem.rng_state, "generator states"), 0, end)

    changes = [0] * (end + 2)
    for copy in copies:
        changes[copy.born] += copy.bytes
        changes[copy.last + 1] -= copy.bytes
    timeline = tuple(accumulate(changes[:-1]))
    worst = timeline.index(max(timeline))
    live = [copy.held for copy in copies if copy.born <= worst <= copy.last and copy.bytes]
    return Simulation(
        peak=timeline[worst],
        timeline=timeline,
        live=tuple(sorted(live, key=lambda held: -held.bytes)),
        saved_bytes=sum(copy.bytes for copy in saved.values()),
        flops=sum(int(problem.ops[index].flops) * n for index, n in runs.items()),
        returned_bytes=_returned_bytes(problem),
        backward_starts=boundary,
        parked=tuple(accumulate(on_host[:-1])) if schedule.transfers else (),
    )


def _returned_bytes(problem: Problem) -> int:
    outputs = set(problem.outputs)
    sizes = (
        int(storage.bytes)
        for index, storage in enumerate(problem.storages)
        if storage.role == "tangent" or (storage.role == "value" and index in outputs)
    )
    return sum(size for size in sizes if size > _SCALAR)


def _kernels(problem: Problem, schedule: Schedule) -> list[int]:
    """Returns the kernel of each position, and one for the end. Kernel 0 precedes the step."""
    kernels, kernel, is_open = [], 0, False
    starts = {schedule.boundary, *dict(schedule.cuts)}
    starts.update(p for t in schedule.transfers for p in (t.sent, t.freed, t.fetched, t.needed))
    for position, index in enumerate(schedule.ops):
        fusible = problem.ops[index].fusion is not None
        if not (is_open and fusible) or position in starts:
            kernel += 1
        kernels.append(kernel)
        is_open = fusible
    return [*kernels, kernel + 1]
