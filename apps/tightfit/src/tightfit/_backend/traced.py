"""Takes one of Dynamo's graphs through AOTAutograd and the compiler, once for each plan."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.agreement import agreeing
from tightfit._backend.stages import Stages
from tightfit._backend.unused import skipping_unused
from tightfit._torch.trace import Trace
from tightfit_adapters import from_checkpoints, guarding_features, in_checkpoints
from tightfit_graph import (
    Collectives,
    SavedByEager,
    adopt_kernels,
    drop_spare_results,
    keep_unread_calls,
    not_saved_by_eager,
    note_checkpointed,
    note_held_by_caller,
    note_rereadable,
    restore_checkpoints,
    written_through_data,
)
from tightfit_partition import Planned, Request, Settings, analyse, partition, split_head_gathers
from tightfit_step import checking_data_writes, gated

_Call = Callable[..., Any]


class Sides(NamedTuple):
    """The two graphs that run a plan."""

    forward: GraphModule
    backward: GraphModule
    collectives: Collectives


PlanJoint = Callable[[GraphModule, int, frozenset[int]], Planned | Sides]
"""Plans a joint graph, given the number of forward outputs and the static inputs."""


class Traced:
    """One of Dynamo's graphs. AOTAutograd traces it once, and it may be compiled several times.

    `kept` are the positions of the outputs that seldom get a gradient, and `held` the bytes that
    the caller makes beside each call's results.
    """

    def __init__(
        self, stages: Stages, graph: GraphModule, inputs: Sequence[Any], kept: range, held: int
    ) -> None:
        self._stages, self._graph, self._kept, self._held = stages, graph, kept, held
        self.settings = self._settings_for(graph)
        self.parameters = frozenset(
            i for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)
        )
        self._checkpointed = in_checkpoints(inputs)
        self.unsaved = frozenset[int]()
        """The inputs that the script may change before backward, once the graph is `prepared`."""
        self.symbols = _torch.symbol_positions(inputs)
        drop_spare_results(graph)
        keep_unread_calls(graph)
        self.written_through_data = written_through_data(graph)
        self.guarded, self.trace = guarding_features(graph), Trace(self.symbols)
        self._is_traced = False

    def sizes(self, inputs: Sequence[Any]) -> dict[str, int]:
        """Returns the value of each symbolic size in a call."""
        return {name: _torch.size_now(inputs[i]) for name, i in self.symbols.items()}

    def prepared(self, joint: GraphModule, rereadable: Collection[int] = ()) -> GraphModule:
        """Returns the joint graph as it is planned. Backward may read the `rereadable` inputs."""
        checkpointed = self._checkpointed.union(rereadable)
        note_rereadable(joint, parameters=self.parameters, checkpointed=checkpointed)
        self.unsaved = not_saved_by_eager(joint) - self._checkpointed
        note_checkpointed(taken_over := from_checkpoints(joint.graph))
        restore_checkpoints(taken_over)
        note_held_by_caller(joint := self._stages.compiler.prepare(joint), self._held)
        return joint

    def compile(self, inputs: Sequence[Any], plan: PlanJoint, build_inference: _Call) -> _Call:
        """Returns AOTAutograd's function for the plan that `plan` makes.

        A graph that has no backward is given to `build_inference` instead, with its inputs.
        """
        stages, collectives = self._stages, list[Collectives]()

        def split(joint: GraphModule, joint_inputs: Any, **given: Any) -> Any:
            outputs = given["num_fwd_outputs"]
            static = frozenset(given.get("static_lifetime_input_indices") or ())
            if joint_inputs:
                planned = plan(joint, outputs, static)
                collectives.append(planned.collectives)
            else:  # The body of an `invoke_subgraph`, which is one op of the step.
                note_rereadable(joint)
                settings = self._settings_for(joint)
                analysis = analyse(stages.compiler.prepare(joint), settings, outputs, static)
                planned = partition(analysis, Request())
            return planned.forward, planned.backward

        def compile_inference(graph: GraphModule, inputs: Sequence[Any]) -> Any:
            adopt_kernels(graph.graph)
            _torch.forget_sides(graph)
            # Before planning, since one rank may run the graph as it is while another plans it.
            split_head_gathers(graph, self.settings, len(graph.graph.output_node().args[0]))  # type: ignore[arg-type]
            return agreeing(graph, inputs, build_inference, Collectives(graph), is_backward=False)

        def compile_side(role: str, side: GraphModule, inputs: Sequence[Any]) -> Any:
            own = collectives[0] if collectives else Collectives(self._graph)
            return agreeing(side, inputs, partial(stages.build, role=role), own, role == "backward")

        through: _Call = self.trace.compile_again
        if not self._is_traced:
            decompositions = dict(stages.compiler.decompositions())
            through = partial(self.trace.compile, self._graph, inputs, decompositions)
        self._is_traced = True
        compile_backward = _torch.outside_autocast(partial(compile_side, "backward"))
        with stages.compiler.tracing(), _torch.like_eager():
            run: _Call = through(
                partition_fn=split,
                fw_compiler=partial(compile_side, "forward"),
                bw_compiler=partial(
                    skipping_unused, compile_graph=compile_backward, seldom=self._kept
                ),
                inference_compiler=compile_inference,
            )
        return run

    def wrapped(self, run: _Call, segments: Sequence[Any], saved: SavedByEager | None) -> _Call:
        """Returns a training graph's function with its gates and checks.

        `segments` say what each part of its backward hands over, if that has cuts. `saved` is None
        if an engine replaces the weights as it likes.
        """
        run = gated(run, segments) if segments else run
        return self.guarded(
            checking_data_writes(run, saved, self.written_through_data) if saved else run
        )

    def _settings_for(self, graph: GraphModule) -> Settings:
        return replace(self._stages.settings, may_probe=self._stages.stand_ins.may_probe(graph))
