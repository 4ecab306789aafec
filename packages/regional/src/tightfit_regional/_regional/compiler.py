"""The `regional` compiler: Inductor for the marked ops, ATen kernels for the rest."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.fx import GraphModule, Node

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed, Compiler, Role
from tightfit_regional._inductor.settings import check_keys
from tightfit_regional._inductor.store import Store
from tightfit_regional._nodes import nested, subgraphs
from tightfit_regional._pieces.runs import runs
from tightfit_regional._regional.builder import RegionBuilder
from tightfit_regional._regional.marks import Mark, mark_gradient_sums, mark_of, merged, set_mark
from tightfit_regional._regional.rules import Matcher, Rule
from tightfit_regional._warm_up import WarmUp

_SETTLED = "tightfit_regions_marked"


class Regional(Compiler):
    """Compiles the marked regions with Inductor, and runs all other ops on ATen kernels.

    `inductor_configs` apply to every region that does not set the same key itself.
    With `keep_peak`, a region that would raise its graph's peak is compiled in smaller parts.
    """

    def __init__(
        self,
        regions: Sequence[Mapping[str, Any]] = (),
        inductor_configs: Mapping[str, Any] | None = None,
        keep_peak: bool = False,
    ) -> None:
        self._keep_peak = keep_peak
        self._configs = inductor_configs or {}
        check_keys(self._configs, "the compiler")
        rules = [Rule.parse(given, f"regions[{index}]") for index, given in enumerate(regions)]
        self._matcher, self._store = Matcher(rules), Store()
        self._expects_regions, self._warm_up = bool(rules), WarmUp()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        if self._expects_regions:
            self._warm_up.start()
        try:
            yield
        finally:
            self._warm_up.wait()

    def prepare(self, joint: GraphModule) -> GraphModule:
        self._mark(joint, "forward")
        return joint

    def check_patterns(self) -> None:
        self._matcher.check()

    def finish(self) -> None:
        self._store.build()

    @property
    def status(self) -> str:
        return self._store.status

    def compile(self, graph: GraphModule, inputs: Sequence[Any], role: Role) -> Boxed:
        if not any(node.meta.get(_SETTLED) for node in graph.graph.nodes):
            self._mark(graph, role)
        self._warm_up.wait()
        RegionBuilder(self._store, role, self._configs, self._keep_peak).build(graph)
        run = _torch.boxed(graph)
        if role != "backward":
            return run

        def backward(inputs: list[Any]) -> Sequence[Any]:
            self.check_patterns()  # Every forward graph has been traced by now.
            return run(inputs)

        return _torch.as_boxed(backward)

    def _mark(self, graph: GraphModule, role: Role) -> None:
        """Marks every node of every region with all of that region's settings."""
        self._matcher.mark(graph)
        for module in nested(graph):
            for node in module.graph.nodes:
                _mark_bodies(node)
            mark_gradient_sums(module)

        named: dict[Hashable, list[Node]] = defaultdict(list)
        unnamed: list[Sequence[Node]] = []
        for module in nested(graph):
            for node in module.graph.nodes:
                node.meta[_SETTLED] = True
                if (mark := mark_of(node)) is not None:
                    check_keys(mark.configs, mark)
                    if mark.region != Mark().region:
                        named[mark.region].append(node)
            if role != "backward":
                unnamed += runs(module, _unnamed_in_forward)
        for nodes in (*named.values(), *unnamed):
            marks = [mark for node in nodes if (mark := mark_of(node))]
            whole = Mark(*marks[0].region, merged(marks))
            for node in nodes:
                set_mark(node, whole)


def _mark_bodies(node: Node) -> None:
    """Gives a higher-order op's mark to the unmarked ops in its subgraphs."""
    mark = mark_of(node)
    if mark is not None:
        for body in subgraphs(node):
            for inner in body.graph.nodes:
                if inner.op == "call_function" and mark_of(inner) is None:
                    set_mark(inner, mark)


def _unnamed_in_forward(node: Node) -> bool | None:
    """True for a forward op with an unnamed mark, and otherwise None.

    Such ops form one region where they are adjacent in the model, not where a plan joins them.
    """
    mark = mark_of(node)
    as_written = node.meta.get("partitioner_tag") != "is_backward"
    return True if mark is not None and mark.region == Mark().region and as_written else None
