"""Runs the second half of AOTAutograd again, on a trace that was kept from the first."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import convert_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import (
    GmWrapper,
    _disable_saved_tensors_hooks_during_tracing,
    preserve_rng_state,
)
from torch._functorch._aot_autograd import graph_compile
from torch._guards import TracingContext
from torch._logging._internal import trace_log
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.utils._python_dispatch import (
    _disable_current_modes,
)

from tightfit._torch import compile_context

aot_module: Any = torch._functorch.aot_autograd


class Trace:
    """AOTAutograd's trace of one graph, which may be partitioned and compiled more than once.

    `symbols` has the position among the inputs of each size that varies.
    """

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self._symbols, self.can_repeat = symbols, False
        self.written = frozenset[int]()
        """The positions of the inputs that the graph changes in place."""
        self._assumed: list[Any] = []
        """What compilations have taken to hold of the sizes since Dynamo's guards were fixed."""
        self._allowed: set[tuple[int, ...]] = set()

    def compile(
        self, graph: GraphModule, inputs: Sequence[Any], decompositions: Any, **stages: Any
    ) -> Callable[..., Any]:
        finish = aot_module.aot_stage2_compile

        def keep(state: Any, capture: Any, partition: Any, *compilers: Any) -> Any:
            if partition is stages["partition_fn"]:
                state = _without_unread_logs(state)
                self._keep(graph, state, capture)
            return _second_stage(finish, state, capture, partition, *compilers)

        with mock.patch.object(aot_module, "aot_stage2_compile", keep):
            run: Callable[..., Any] = aot_autograd(
                decompositions=decompositions, keep_inference_input_mutations=True, **stages
            )(graph, inputs)
        return run

    def compile_again(
        self, partition_fn: Any, fw_compiler: Any, bw_compiler: Any, inference_compiler: Any
    ) -> Callable[..., Any]:
        disable: Any = torch._dynamo.disable
        backward = disable(lambda *given: disable(bw_compiler(*given)))
        state, stages = _with_own_metadata(self._state), (fw_compiler, backward, inference_compiler)
        # Its floats are tensors already, and only Dynamo can restart as this pass may ask.
        with self.resumed(), mock.patch.object(graph_compile, "_apply_tensorify_python_scalars"):
            finish = aot_module.aot_stage2_compile
            run, _ = _second_stage(finish, state, self._capture, partition_fn, *stages)
        return lambda *inputs: run(list(inputs))

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Goes back into the compilation that made the trace, unless that is still running."""
        if TracingContext.try_get() is self._context:
            yield
            return
        env = self._mode.shape_env
        known = len(env.guards)
        with (
            convert_frame.compile_lock,
            _use_lazy_graph_module(True),
            _disable_current_modes(),
            self._resume(),
            mock.patch.object(env, "frozen", False),
            torch.autograd.set_multithreading_enabled(False),
            preserve_rng_state(),
            self._mode,
            enable_python_dispatcher(),
            _disable_saved_tensors_hooks_during_tracing(),
        ):
            try:
                yield
            finally:
                self._assumed += (guard.expr for guard in env.guards[known:])
                self._allowed.clear()

    def allows(self, inputs: Sequence[Any]) -> bool:
        """False if these sizes break a guard that a later compilation has added."""
        if not self._assumed:
            return True
        if (sizes := tuple(inputs[i] for i in self._symbols.values())) not in self._allowed:
            values = dict(zip(self._symbols, sizes, strict=True))
            for each in self._assumed:
                if each.subs({s: values.get(s.name, s) for s in each.free_symbols}) != sympy.true:
                    return False
            self._allowed.add(sizes)
        return True

    def _keep(self, graph: GraphModule, state: Any, capture: Any) -> None:
        """Keeps the trace, unless the second stage changes more than metadata or DDP drives it."""
        joint, inputs = capture.graph_module, enumerate(state.fw_metadata.input_info)
        self.written = frozenset(i for i, x in inputs if x.mutates_data or x.mutates_metadata)
        context: Any = TracingContext.try_get()
        self.can_repeat = not (
            context is None
            or getattr(context, "ddp_optimizer_ctx", None)
            or context.fake_mode.shape_env is None
            or capture.maybe_subclass_meta
            or state.fw_metadata.tokens
            or isinstance(graph, GmWrapper)
            or [*graph.parameters(), *graph.buffers()]
            or any("invoke_subgraph" in str(node.target) for node in joint.graph.nodes)
        )
        if self.can_repeat:
            self._state, self._capture = _with_own_metadata(state), capture
        if context is not None:
            self._context, self._mode = context, context.fake_mode
            self._resume = compile_context(autocast=True)


def _second_stage(finish: Callable[..., Any], state: Any, *given: Any) -> Any:
    """Runs `aot_stage2_compile`, and drops the functions that plan, which hold a call's inputs.

    torch 2.11 stores them in the config, which lives as long as the compiled function.
    """
    try:
        return finish(state, *given)
    finally:
        for name in "partition_fn", "inference_compiler":
            vars(state.aot_config).pop(name, None)


def _without_unread_logs(state: Any) -> Any:
    """Returns the state with logging off if no log reads it. Printing the graphs costs seconds."""
    logs = graph_compile.aot_graphs_log, graph_compile.aot_joint_log
    if trace_log.handlers or any(log.isEnabledFor(logging.INFO) for log in logs):
        return state
    return dataclasses.replace(
        state, aot_config=dataclasses.replace(state.aot_config, enable_log=False)
    )


def _with_own_metadata(state: Any) -> Any:
    metadata = copy.copy(state.fw_metadata)
    metadata.dynamic_saved_tensors_idxs = dict(metadata.dynamic_saved_tensors_idxs)
    return dataclasses.replace(state, fw_metadata=metadata)
