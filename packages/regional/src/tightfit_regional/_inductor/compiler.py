"""The `inductor` compiler: compiles a graph, whole or in pieces, keeping the planned order."""

import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed, Compiler, Fusion, Role, Workspace
from tightfit_regional._errors import MissingToolError
from tightfit_regional._inductor import fusion as _inductor_fusion
from tightfit_regional._inductor.generated import Generated
from tightfit_regional._inductor.pieces import is_in_pieces, mark, mark_if_repetitive, pieces_of
from tightfit_regional._inductor.placement import placeable
from tightfit_regional._inductor.settings import as_traced, check_keys, needs_whole_graphs, untimed
from tightfit_regional._inductor.store import Store
from tightfit_regional._inductor.timeline import Code, PiecewiseGraph, step_timeline
from tightfit_regional._nodes import values_in
from tightfit_regional._pieces.outline import replace
from tightfit_regional._warm_up import WarmUp

_KEEPS_THE_PLAN = {
    "reorder_for_peak_memory": False,
    "reorder_for_locality": False,
    # A dead buffer waiting to be reused is memory that the plan has given to something else.
    "allow_buffer_reuse": False,
    # On a GPU this pass would merge a recomputed cast with the original one.
    "disabled_passes": "REUSE_DTYPE_CONVERSIONS",
    "graph_partition": False,
    "triton.cudagraphs": False,
}
_PASSES = {
    "post_grad_custom_pre_pass": _inductor_fusion.pin_products,
    "post_grad_custom_post_pass": _inductor_fusion.store_across_library_calls,
}


class Inductor(Compiler):
    """Compiles every op with Inductor.

    With `stock`, Inductor keeps its own settings, and may reorder and fuse as it likes. With
    `keep_peak` it benchmarks no kernel on a GPU, since that takes memory in the first step. With
    `whole` even a repetitive graph becomes one function, whose buffers a runtime can allocate.
    """

    def __init__(
        self,
        inductor_configs: Mapping[str, Any] | None = None,
        stock: bool = False,
        keep_peak: bool = False,
        whole: bool = False,
    ) -> None:
        given = inductor_configs or {}
        check_keys(given, "the compiler")
        shaping: Any = _inductor_fusion, _torch.fusion_between_library_calls, _torch.store_op
        digest = hashlib.sha256("".join(map(inspect.getsource, shaping)).encode()).hexdigest()
        passes = {name: _torch.graph_pass(run, digest) for name, run in _PASSES.items()}
        ours = {} if stock else {**_KEEPS_THE_PLAN, **passes}
        self._configs, self._stock, self._keep_peak = {**ours, **given}, stock, keep_peak
        self._may_cut = not (stock or whole)
        self._pieces = Store()
        self._lowered = WeakKeyDictionary[GraphModule, Code]()
        """The graphs that `timeline` has read, so that it reads them quickly at other sizes."""
        self._warm_up = WarmUp()

    def tracing(self) -> AbstractContextManager[object]:
        return _torch.inductor_tracing(self._configs)

    def decompositions(self) -> Mapping[Any, Callable[..., Any]]:
        table: Mapping[Any, Callable[..., Any]] = _torch.inductor_decompositions()
        return table

    def prepare(self, joint: GraphModule) -> GraphModule:
        values = values_in(joint.graph)
        on_cpu = {value.is_cpu for value in values if isinstance(value, torch.Tensor)}
        if on_cpu == {True} and not _torch.has_cpp_compiler():
            raise MissingToolError(
                "Inductor needs a C++ compiler for CPU kernels, and none was found. Install g++ or "
                "clang++ (or point CXX at one), or put `compiler: eager` in the spec's `compile` "
                "section."
            )
        joint = _torch.joint_passes(joint, _example_inputs(joint), self._configs_for(joint))
        if self._may_cut and not needs_whole_graphs(self._configs):
            mark_if_repetitive(joint)
        return joint

    def expect_several_plans(self, joint: GraphModule) -> None:
        if self._may_cut and not needs_whole_graphs(self._configs):
            mark(joint)

    def fusion(self, joint: GraphModule) -> Mapping[str, Fusion]:
        kinds = {node.name: _inductor_fusion.fusion_of(node) for node in joint.graph.nodes}
        return {name: kind for name, kind in kinds.items() if kind}

    def timeline(
        self,
        forward: GraphModule,
        backward: GraphModule,
        *,
        num_fwd_outputs: int,
        sizes: Mapping[str, int],
        workspace: Workspace,
    ) -> Sequence[tuple[str, int]]:
        def generate(graph: GraphModule, inputs: Sequence[Any], role: Role) -> Code:
            if graph not in self._lowered:
                self._lowered[graph] = lower(graph, inputs, role)
            return self._lowered[graph]

        def lower(graph: GraphModule, inputs: Sequence[Any], role: Role) -> Code:
            if not is_in_pieces(graph):
                return self._generate(_torch.copy_of(graph), inputs, role)
            cut = PiecewiseGraph(_torch.with_own_nodes(graph))
            for piece in pieces_of(cut.graph):
                code = self._pieces.generated(piece, self._generate_piece)
                cut.pieces[replace(piece, list)] = code
            return cut

        return step_timeline(forward, backward, num_fwd_outputs, generate, sizes, workspace)

    def compile(self, graph: GraphModule, inputs: Sequence[Any], role: Role) -> Boxed:
        self._warm_up.wait()
        if role == "inference":
            graph = self.prepare(graph)
        if not is_in_pieces(graph):
            return placeable(self._compile(graph, inputs, role))
        graph = _torch.with_own_nodes(graph)
        for piece in pieces_of(graph):
            code = self._pieces.generated(piece, self._generate_piece)
            replace(piece, self._pieces.function(code))
        return _torch.boxed(graph)

    def warm_up(self) -> None:
        self._warm_up.start()

    def finish(self) -> None:
        self._pieces.build()

    @property
    def status(self) -> str:
        return self._pieces.status

    def _generate(self, graph: GraphModule, inputs: Sequence[Any], role: Role) -> Generated:
        return _torch.generate(graph, lambda: self._compile(graph, inputs, role))

    def _generate_piece(self, piece: GraphModule) -> Generated:
        graph = _torch.copy_of(piece)
        with _torch.apart_from_the_graph(values_in(piece.graph)):
            return self._generate(graph, _torch.own_values(graph), "forward")

    def _compile(self, graph: GraphModule, inputs: Sequence[Any], role: Role) -> Boxed:
        _torch.leave_to_aten(filter(_is_untraced, {node.target for node in graph.graph.nodes}))
        with nullcontext() if self._stock else _torch.fusion_between_library_calls():
            return _torch.compile_whole(graph, inputs, role, self._configs_for(graph))

    def _configs_for(self, graph: GraphModule) -> Mapping[str, Any]:
        ours = untimed(graph.graph, self._configs) if self._keep_peak else {}
        return {**ours, **self._configs, **as_traced(graph.graph)}


def _is_untraced(op: Any) -> bool:
    """True for an op that tightfit adds after tracing.

    When `CI` is set, Inductor refuses such an op unless it has a registered fallback.
    """
    rewritten = torch.ops.aten.addmm_.default, _torch.to_copy
    is_ours = str(op) == "tightfit.add_product.default"
    return op in rewritten or is_ours or getattr(op, "wraps_one_op", False)


def _example_inputs(graph: GraphModule) -> list[Any]:
    return [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
