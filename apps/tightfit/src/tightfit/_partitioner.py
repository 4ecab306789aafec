"""`tightfit.partitioner`: only the planner, for a pipeline that the user already has."""

import reprlib
import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.agreement import warn_of_nothing_sharded
from tightfit._spec.model import PipelineSpec, SpecError, SpecSource, load_spec, without_max_sizes
from tightfit._stages.build import planning_settings, spec_key
from tightfit_graph import compile_loops
from tightfit_partition import Request, analyse, partition
from tightfit_regional import compiler as build_compiler
from tightfit_step import Tracker

Sharded = tuple[int, ...] | Literal["parameters"]


class Partitioner(_torch.CustomPartitionerFn):
    def __init__(self, spec: PipelineSpec, sharded: Sharded = ()) -> None:
        self._spec, self._sharded = spec, sharded
        # Nothing is known of a custom stage's code or of tomorrow's free memory: those never hit.
        is_auto = spec.remat.budget is not None and spec.remat.budget.kind == "auto"
        self._key = f"{(None if is_auto else spec_key(spec)) or uuid.uuid4().hex} {sharded}"

    def __call__(
        self,
        gm: GraphModule,
        joint_inputs: Sequence[object],
        *,
        num_fwd_outputs: int = 0,
        static_lifetime_input_indices: Sequence[int] | None = None,
        compiler: str | None = None,
        **_: Any,
    ) -> tuple[GraphModule, GraphModule]:
        spec, remat = self._spec, self._spec.remat
        is_inductor = compiler == "inductor"
        stage = build_compiler("inductor", stock=True) if is_inductor else build_compiler("eager")
        settings = replace(planning_settings(spec, stage), cache_key=None)
        static, sharded = static_lifetime_input_indices or (), self._sharded_among(joint_inputs)
        analysis = analyse(gm, settings, num_fwd_outputs, static, sharded)
        self._tracker = Tracker(remat.budget, remat.reserve)  # It keeps the allocator's setting.
        aiming = partial(self._tracker.aim, is_whole=True)
        planned = partition(analysis, Request(aiming if remat.budget and joint_inputs else None))
        planned.guard()
        for side in (planned.forward, planned.backward):
            compile_loops(side, partial(stage.compile, role="forward"), f"stock {is_inductor}")
            if any(
                getattr(node.target, "namespace", "") == "tightfit" for node in side.graph.nodes
            ):
                _torch.keep_out_of_caches(side)
        return planned.forward, planned.backward

    def _sharded_among(self, joint_inputs: Sequence[Any]) -> Collection[int]:
        if not joint_inputs:  # The body of an `invoke_subgraph`, whose inputs are numbered anew.
            return ()
        if not isinstance(self._sharded, str):
            return self._sharded
        return [i for i, x in enumerate(joint_inputs[0]) if isinstance(x, torch.nn.Parameter)]

    def uuid(self) -> str:
        return self._key

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles equal specs alike, since Inductor's cache key covers the pickled object."""
        return _restore, (
            self._spec.model_dump_json(exclude_unset=True) if spec_key(self._spec) else None,
            self._sharded,
            self._key,
        )

    def __deepcopy__(self, _: Any) -> "Partitioner":
        return self


def partitioner(
    spec: SpecSource = None,
    *,
    budget: object = None,
    sharded: Collection[int] | Literal["parameters"] = (),
) -> Partitioner:
    """Returns a `custom_partitioner_fn` for Inductor, which is also a `partition_fn`.

    It reads the spec's `remat` section. A budget applies to each graph alone. `sharded` says which
    inputs an engine gathers outside the graph: their positions, or all the `"parameters"`.
    """
    loaded = without_max_sizes(load_spec(spec, budget=budget))
    if loaded.remat.total is not None:
        raise SpecError(
            "remat.total covers a whole job, of which a partitioner sees one graph. Give it a "
            "budget, or use tightfit.compile or tightfit.apply."
        )
    if loaded.remat.offload == "auto":
        raise SpecError(
            "remat.offload needs its copies and waits to stay in order, which another pipeline's "
            "compiler does not promise. Remove it, or use tightfit.compile or tightfit.apply."
        )
    if sharded == "parameters":
        return Partitioner(loaded, "parameters")
    is_list = isinstance(sharded, Collection) and not isinstance(sharded, str)
    if not is_list or not all(type(item) is int and item >= 0 for item in sharded):
        raise ValueError(
            f"sharded={reprlib.repr(sharded)} names no inputs. Give their positions among "
            "the graph's inputs, "
            'such as [0, 2], or "parameters".'
        )
    if loaded.remat.regather == "always" and not sharded:
        warn_of_nothing_sharded()
    return Partitioner(loaded, tuple(sorted(map(int, sharded))))


def _restore(spec: str | None, sharded: Sharded, key: str) -> Partitioner:
    if spec is None:
        raise TypeError("A partitioner with a custom stage cannot be unpickled. Build it again.")
    restored = Partitioner(PipelineSpec.model_validate_json(spec), sharded)
    restored._key = key
    return restored
