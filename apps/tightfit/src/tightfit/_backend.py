"""The Dynamo backend: assembles the stages around AOTAutograd."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._agreement import agreeing, refuse
from tightfit._allocator import Allocator
from tightfit._dumping import Watched
from tightfit._engines import Engines, sharded_inputs, warn_of_nothing_sharded
from tightfit._ledger import Entry, Ledger
from tightfit._outputs import shield_outputs
from tightfit._parameters import Parameters
from tightfit._planner import Planned, Planner, as_traced
from tightfit._runtime import Runtime
from tightfit._spec import PipelineSpec
from tightfit._unused import skipping_unused
from tightfit_graph import Collectives, note_rereadable
from tightfit_remat import BudgetError
from tightfit_report import Report


class Backend:
    """One budget, shared by every graph that is compiled with this object."""

    __name__ = "tightfit"

    def __init__(self, spec: PipelineSpec) -> None:
        self.spec = spec
        self.caller: FrameType | None = None
        """The frame that is running a step, if steps are marked out by `compile` or `apply`."""
        self.is_training = False
        self._compiler = Watched(spec)
        self.check_patterns = self._compiler.check_patterns
        self._runtime = runtime = Runtime(spec)
        self.largest: dict[int, int] | None = None
        """In the first step: for a side of the batch, the most that the spec lets it grow to."""
        self.has_tried_largest = False
        self.ledger = Ledger(
            spec.remat.budget, spec.remat.reserve, runtime.allowance, runtime.gross
        )
        self.probed = True
        """Whether planning may run ops on dummy tensors."""
        self._parameters, self._engines = Parameters(), Engines()
        self._owes_warning = spec.remat.regather == "always"
        """Until something sharded has been seen, or the user has been told that nothing is."""
        self._cards: set[torch.device] = set()
        self._first_node: Callable[[], object] = lambda: None

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        is_whole = not self.ledger.has_calls and _torch.is_whole_call(graph, self.caller)
        parameters = {i for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)}
        sharded = sharded_inputs(inputs)
        gradients = sum(
            sharded.get(i, _torch.local_bytes(x))
            for i, x in enumerate(inputs)
            if isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf
        )
        collectives = Collectives(graph)  # None are known until there is a joint graph.
        found: list[tuple[Entry, frozenset[int], bool]] = []

        def partition(
            joint: GraphModule,
            joint_inputs: Any,
            *,
            num_fwd_outputs: int,
            static_lifetime_input_indices: Sequence[int] | None = None,
            **_: Any,
        ) -> tuple[GraphModule, GraphModule]:
            nonlocal collectives
            is_nested = not joint_inputs  # The body of an `invoke_subgraph`: one op of the step.
            note_rereadable(joint, parameters=() if is_nested else parameters)
            static = frozenset(static_lifetime_input_indices or ())
            emptied = () if is_nested else _torch.primal_positions(joint, sharded)
            joint = self._compiler.prepare(joint)
            planner = Planner(
                self.spec,
                self._compiler,
                self._runtime,
                joint,
                num_fwd_outputs,
                static,
                probed=self.probed,
                sharded=emptied,
            )
            self._owes_warning &= not (emptied or planner.collectives.group)
            try:
                planned = planner.partition(None) if is_nested else self._plan(planner, is_whole)
            except BudgetError as error:
                refuse(planner.collectives, error)
                raise
            if not is_nested:
                collectives = planned.collectives
                entry = Entry(
                    planned.key,
                    planned.plan,
                    planned.explained(),
                    gradients,
                    is_whole,
                    planned.waste,
                )
                may_skip = bool(_torch.optional_tangents(planned.backward))
                found.append((entry, static, may_skip))
            return planned.forward, planned.backward

        def compile_inference(graph: GraphModule, inputs: Sequence[Any]) -> Any:
            """A frozen part of a training step takes memory too, though no plan can lower it."""
            if self.caller is not None and self.spec.remat.budget and not is_whole:
                planned = as_traced(self.spec, graph, self.probed)
                entry = Entry(planned.key, planned.plan, None, gradients=0, is_whole=False)
                found.append((entry, frozenset(parameters), False))
            return self._stage("inference")(graph, inputs)

        def compile_side(role: str, graph: GraphModule, inputs: Sequence[Any]) -> Any:
            return agreeing(graph, inputs, self._stage(role), collectives, role == "backward")

        shield_outputs(graph)
        with self._compiler.tracing(), _torch.like_eager():
            compiled: Callable[..., Any] = _torch.aot_autograd(
                fw_compiler=partial(compile_side, "forward"),
                bw_compiler=partial(
                    skipping_unused, compile_graph=partial(compile_side, "backward")
                ),
                inference_compiler=compile_inference,
                partition_fn=partition,
                decompositions=dict(self._compiler.decompositions()),
                keep_inference_input_mutations=True,
            )(graph, inputs)
        if not found:
            return compiled
        entry, static, may_skip = found[0]
        if not is_whole:
            # Checkpointing outside the graph must repeat the very plan that its forward ran.
            _torch.recompile_unless(
                lambda: not entry.is_stale or _torch.in_backward(), "tightfit has a new plan"
            )
        if self.caller is None and self.spec.remat.budget and _torch.is_last_compilation():
            warnings.warn(
                "This function has reached Dynamo's recompile limit. The next new shape or plan "
                "will run uncompiled, outside the budget. Raise "
                "torch._dynamo.config.recompile_limit, or use tightfit.compile.",
                stacklevel=1,
            )
        return self._accounted(compiled, entry, static, may_skip, collectives)

    def report(self) -> Report:
        latest = self.ledger.latest
        return Report(
            budget=latest.budget,
            predicted_peak=latest.peak - max((entry.waste for entry in latest.calls), default=0),
            graphs=tuple(entry.report for entry in dict.fromkeys(latest.calls) if entry.report),
            uncompiled_bytes=latest.uncompiled,
            replays=self._runtime.replays,
            engine_bytes=self._engines.bytes,
            parameter_bytes=self._parameters.bytes,
            trained_bytes=self._parameters.trained_bytes,
            **self._measured(),
        )

    def _measured(self) -> dict[str, Any]:
        """Torch's own counters for the card whose memory ran highest."""
        if not self._cards:
            return {}
        card = max(self._cards, key=torch.cuda.max_memory_reserved)
        return {
            "allocator": str(Allocator.current()),
            "allocated_bytes": torch.cuda.max_memory_allocated(card),
            "reserved_bytes": torch.cuda.max_memory_reserved(card),
        }

    def _plan(self, planner: Planner, is_whole: bool) -> Planned:
        if self.largest:
            whole = partial(self.ledger.aim, is_whole=True)
            self.has_tried_largest |= planner.try_largest(self.largest, whole)
        has_budget = self.spec.remat.budget is not None
        return planner.partition(
            partial(self.ledger.aim, is_whole=is_whole) if has_budget else None
        )

    def _check_something_is_sharded(self, _: object) -> None:
        """In the first backward, when all the graphs of a step have been seen."""
        if self._owes_warning:
            self._owes_warning = False
            warn_of_nothing_sharded()

    def _stage(self, role: Any) -> Callable[..., Any]:
        def compile_graph(graph: GraphModule, inputs: Sequence[Any]) -> Any:
            _torch.donate_nothing()
            compiled = self._compiler.compile(graph, inputs, role)
            return self._runtime.wrap(compiled, graph, inputs, role)

        return compile_graph

    def _accounted(
        self,
        compiled: Callable[..., Any],
        entry: Entry,
        static: frozenset[int],
        may_skip: bool,
        collectives: Collectives,
    ) -> Callable[..., Any]:
        ledger, is_marked = self.ledger, entry.report is None

        def run(*inputs: Any) -> Any:
            nonlocal is_marked
            first_id = _torch.next_node_id()
            if _torch.in_backward():  # Checkpointing outside the graph is repeating it.
                return compiled(*inputs)
            if _torch.is_compiling():  # DDP runs each bucket's graph to learn its shapes.
                return compiled(*inputs)
            if entry.report is None and not (self.caller and self.is_training):
                return compiled(*inputs)
            # With no marks, a step runs from a forward until any backward, or until it is dropped.
            is_first = self.caller is None and not (ledger.has_calls and self._first_node())
            if is_first:
                ledger.begin()
            if not ledger.has_calls:
                latest = ledger.latest
                self._runtime.begin_step(ledger.bytes or latest.budget, latest.uncompiled)
                self._engines.begin_step()
            if not ledger.latest.calls:
                tensors = (x for x in inputs if isinstance(x, torch.Tensor))
                self._cards |= {x.device for x in tensors if x.is_cuda and not _torch.is_fake(x)}
                self._parameters.note(inputs)
            self._engines.note(inputs)
            try:
                ledger.enter(entry, (x for i, x in enumerate(inputs) if i not in static))
            except BudgetError as error:
                refuse(collectives, error)
                raise
            outputs = compiled(*inputs)
            ledger.leave(outputs)
            needs_node = may_skip or self.caller is None or self._owes_warning or not is_marked
            node = needs_node and _torch.compiled_node(outputs, first_id)
            if node and not is_marked:
                _torch.mark_planned(node)
                is_marked = True
            if node and self._owes_warning:
                node.register_prehook(self._check_something_is_sharded)
            if node and may_skip:
                node.set_materialize_grads(False)
            if node and self.caller is None:
                node.register_prehook(lambda _: ledger.end())
                self._first_node = weakref.ref(node) if is_first else self._first_node
            return outputs

        return _torch.untraced(run)
