"""The variants of a joint graph at one set of sizes, measured and constrained for a policy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from torch.fx import Graph, GraphModule

import tightfit_remat as remat
from tightfit_graph import Probe, Problem, Schedule
from tightfit_partition._settings import Arena
from tightfit_partition._variants import JointVariant, JointVariants
from tightfit_regional import UNREAD, Compiler, Workspace
from tightfit_step import Devices, Overhead


@dataclass
class Sized:
    """The variants at one set of sizes. Each is measured when it is first read."""

    variants: JointVariants
    sizes: Mapping[str, int]
    probe: Probe
    devices: Devices
    constrain: Callable[[GraphModule, Problem], Problem]
    """Adds what the job allows beyond the graph: gathering again, and early gradients."""
    _problems: list[Problem] = field(default_factory=list)
    _has_workspace: bool = True

    def __iter__(self) -> Iterator[JointVariant]:
        for index, variant in enumerate(self.variants):
            if index == len(self._problems):
                problem = self.probe.refine(variant.joint, variant.problem)
                problem = _drawing_at_most_twice(problem) if self.variants.is_captured else problem
                problem = self.constrain(variant.joint, problem)
                if index and _collectives(problem) != _collectives(self._problems[0]):
                    return  # Another rank may run the graph as it was traced.
                self._problems.append(problem)
            yield JointVariant(variant.joint, self._problems[index])

    def __getitem__(self, index: int) -> JointVariant:
        return list(islice(self, index + 1))[index]

    def make_room_for(self, arena: Arena, so_far: Overhead, every: bool) -> Overhead:
        """Returns the arena's overhead. Without `every`, only the traced graph will be planned."""
        read = [(each.joint, each.problem) for each in islice(self, None if every else 1)]
        overhead, self._problems = arena.overhead(read, self.variants.static, so_far)
        self._has_workspace = False
        return overhead

    def for_policy(self) -> Iterator[remat.Variant]:
        """Yields each problem in the allocator's blocks, with the compiler's account of it."""
        settings = self.variants.settings
        for variant in self:
            timeline = partial(self._timeline, variant)
            has_timeline = settings.compiler.has_timeline and not settings.card
            yield remat.Variant(
                self.devices.in_blocks(variant.problem), timeline if has_timeline else None
            )

    def _timeline(self, variant: JointVariant, schedule: Schedule) -> Sequence[int] | None:
        graphs, problem = self.variants.graphs(variant, schedule), variant.problem
        workspace: Workspace = self.probe.workspace if self._has_workspace else lambda *_: 0
        account = compiled_timeline(self.variants, graphs, problem, schedule, self.sizes, workspace)
        waste = self.devices.waste(problem, schedule)  # taken to be the same for the compiler
        return None if account is None else [size + waste for _, size in account]


def compiled_timeline(
    variants: JointVariants,
    graphs: tuple[GraphModule, GraphModule],
    problem: Problem,
    schedule: Schedule,
    sizes: Mapping[str, int],
    workspace: Workspace,
) -> list[tuple[str, int]] | None:
    """Returns the compiler's account of a schedule's graphs, if it gives one.

    If some of that is unknown, the simulated peak stands at both ends.
    """
    account = variants.settings.compiler.timeline(
        *graphs, num_fwd_outputs=variants.outputs, sizes=sizes, workspace=workspace
    )
    if account is None:
        return None
    if all(name != UNREAD for name, _ in account):
        return list(account)
    simulated = UNREAD, remat.simulate(problem, schedule).peak - problem.constants
    return [simulated, *account[:-1], simulated, account[-1]]


def body_peak(
    compiler: Compiler, sizes: Mapping[str, int], body: GraphModule, probe: Probe
) -> int | None:
    """Returns the peak of a tile loop's body by the compiler's own account, if it gives one."""
    if not compiler.has_timeline:
        return None
    (nothing := Graph()).output(())
    account = compiler.timeline(
        body,
        GraphModule({}, nothing),
        num_fwd_outputs=len(body.graph.output_node().args[0]),  # type: ignore[arg-type]
        sizes=sizes,
        workspace=probe.workspace,
    )
    is_read = account and all(name != UNREAD for name, _ in account)
    return max(size for _, size in account) if account and is_read else None


def _collectives(problem: Problem) -> list[str]:
    """Returns, in order, the collectives that no plan may move."""
    return [op.name for op in problem.ops if op.collective and not op.gathers]


def _drawing_at_most_twice(problem: Problem) -> Problem:
    """Forbids recomputing random ops, unless the user asked: a CUDA graph replays a draw once."""
    why = "a CUDA graph cannot restore the generator at will"
    ops = (
        replace(op, once=why) if op.random and op.tag != "recompute" else op for op in problem.ops
    )
    return replace(problem, ops=tuple(ops))
