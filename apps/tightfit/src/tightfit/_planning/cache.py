"""Plans on disk, beside Inductor's own cache. A damaged or foreign entry is planned again."""

import contextlib
import functools
import hashlib
import importlib
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch
from filelock import FileLock
from torch.fx import GraphModule

import tightfit_remat as remat
from tightfit import _torch
from tightfit._spec.model import COMPILER_KEYS, POLICY_KEYS, PipelineSpec
from tightfit_graph import Problem, Schedule, Transfer
from tightfit_step import Aim

_FORMAT = 4
_PLANNING_CODE = (
    "tightfit",
    "tightfit_graph",
    "tightfit_knapsack",
    "tightfit_regional",
    "tightfit_remat",
    "tightfit_step",
)


@functools.cache
def code_version() -> str:
    """A digest of the source, which unlike a version number also tells two checkouts apart."""
    digest = hashlib.sha256()
    for name in _PLANNING_CODE:
        for file in sorted(Path(importlib.import_module(name).__path__[0]).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def spec_key(spec: PipelineSpec) -> str | None:
    """None if the spec runs code that `code_version` does not cover."""
    stages = spec.remat.policy, spec.compile.compiler, spec.remat.solver
    built_in = [*POLICY_KEYS, *COMPILER_KEYS, "dp", "greedy", "hirschberg", "ilp"]
    if not all(isinstance(stage, str) and stage in built_in for stage in stages):
        return None
    return _digest(repr((spec.remat, spec.compile, spec.runtime, code_version())))


class PlanCache:
    def __init__(self, joint: GraphModule, spec: PipelineSpec | None, allocator: object) -> None:
        key = None if spec is None or _torch.caches_disabled() else spec_key(spec)
        self._context = key and repr((key, _machine(), allocator, _describe(joint)))

    def get(
        self, variant: Callable[[int], Problem], aim: Aim, make: Callable[[], remat.Plan]
    ) -> remat.Plan:
        if not self._context:
            return make()
        problem = variant(0)
        untimed = [replace(op, seconds=None) if op.seconds else op for op in problem.ops]
        link = problem.link and replace(problem.link, speed=0)
        key = _digest(repr((self._context, replace(problem, ops=tuple(untimed), link=link), aim)))
        path = Path(_torch.cache_dir(), "tightfit", f"{key}.json")
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # A cache that cannot be written costs only time.
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(
                    FileLock(Path(_torch.cache_dir(), "locks", f"{key}.lock"))
                )  # Other ranks wait for it.
            with contextlib.suppress(Exception):  # So does an entry, however it is damaged.
                plan, simulated = _parse(path.read_text(encoding="utf-8"), key)
                budget = aim.budget if isinstance(aim.budget, int) else plan.budget
                remat.check(variant(plan.variant), plan.schedule, budget, peak=plan.peak)
                # The stored peak may be a compiler's. It stands if the simulator's has not changed.
                if remat.simulate(variant(plan.variant), plan.schedule).peak == simulated:
                    return plan
            plan = make()
            with contextlib.suppress(OSError):
                _write(path, key, plan, remat.simulate(variant(plan.variant), plan.schedule).peak)
            return plan


def _machine() -> object:
    return torch.__version__, torch.get_num_threads(), _torch.inductor_settings()


def _describe(graph: GraphModule) -> str:
    """What a compiler sees of a graph and a `Problem` leaves out: arguments and strides."""
    lines = []
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            value = node.meta.get("val")
            is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
            form = (value.dtype, value.shape, value.stride()) if is_strided else ()
            lines.append(f"{node.name} {node.target} {node.args} {node.kwargs} {form}")
    return _digest("\n".join(lines))


def _parse(text: str, key: str) -> tuple[remat.Plan, int]:
    entry = json.loads(text)
    fields = entry["plan"]
    if (entry["version"], entry["digest"]) != (_FORMAT, _digest(key + json.dumps(fields))):
        raise ValueError("not this entry")
    stored = fields["schedule"]
    cuts = tuple((position, tuple(gradients)) for position, gradients in stored["cuts"])
    transfers = tuple(Transfer(**each) for each in stored["transfers"])
    schedule = Schedule(tuple(stored["ops"]), stored["boundary"], cuts, transfers)
    options = tuple(remat.Option(**option) for option in fields["options"])
    simulated = fields.pop("simulated")
    return remat.Plan(**fields | {"schedule": schedule, "options": options}), simulated


def _write(path: Path, key: str, plan: remat.Plan, simulated: int) -> None:
    fields = asdict(plan) | {"simulated": simulated}
    entry = {"version": _FORMAT, "digest": _digest(key + json.dumps(fields)), "plan": fields}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(json.dumps(entry), encoding="utf-8")
        os.replace(draft, path)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
