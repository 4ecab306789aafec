"""`tightfit.partitioner`: our planning inside somebody else's pipeline."""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from tightfit import _torch
from tightfit._ledger import Ledger
from tightfit._max_sizes import without_max_sizes
from tightfit._plan_cache import spec_key
from tightfit._planner import Planner
from tightfit._runtime import Runtime
from tightfit._spec import PipelineSpec, SpecSource, load_spec
from tightfit_regional import compiler as build_compiler


class Partitioner(_torch.CustomPartitionerFn):
    def __init__(self, spec: PipelineSpec) -> None:
        self._spec = spec
        # Nothing is known of a custom stage's code or of tomorrow's free memory: those never hit.
        is_auto = spec.remat.budget is not None and spec.remat.budget.kind == "auto"
        self._key = (None if is_auto else spec_key(spec)) or uuid.uuid4().hex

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
        ledger = Ledger(remat.budget, remat.reserve, lambda budget: budget)

        static = static_lifetime_input_indices or ()
        direct = Runtime(load_spec())
        planner = Planner(spec, stage, direct, gm, num_fwd_outputs, static, cached=False)
        has_budget = remat.budget is not None and joint_inputs
        planned = planner.partition(partial(ledger.aim, is_whole=True) if has_budget else None)
        return planned.forward, planned.backward

    def uuid(self) -> str:
        return self._key

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor's cache key covers the pickled object, so equal specs must pickle alike."""
        return _restore, (
            self._spec.model_dump_json(exclude_unset=True) if spec_key(self._spec) else None,
            self._key,
        )

    def __deepcopy__(self, _: Any) -> "Partitioner":
        return self


def partitioner(spec: SpecSource = None, *, budget: object = None) -> Partitioner:
    """For Inductor's `custom_partitioner_fn`, or as AOTAutograd's `partition_fn`.

    It reads the spec's `remat` section. A budget applies to each graph alone.
    """
    return Partitioner(without_max_sizes(load_spec(spec, budget=budget)))


def _restore(spec: str | None, key: str) -> Partitioner:
    if spec is None:
        raise TypeError("A partitioner with a custom stage cannot be unpickled. Build it again.")
    restored = Partitioner(PipelineSpec.model_validate_json(spec))
    restored._key = key
    return restored
