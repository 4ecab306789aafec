"""Plans on disk, beside Inductor's own cache. A damaged or foreign entry is planned again."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock
from torch.fx import GraphModule

import tightfit_remat as remat
from tightfit_graph import Problem, Schedule
from tightfit_partition import _torch
from tightfit_remat import Aim

_Made = TypeVar("_Made")


class PlanCache:
    """The stored plans of one joint graph. With no `key` for the settings, it stores none."""

    def __init__(self, joint: GraphModule, key: str | None, allocator: object) -> None:
        is_on = key and not _torch.caches_disabled()
        self._context = repr((key, _machine(), allocator, _describe(joint))) if is_on else None

    def get(
        self, variant: Callable[[int], Problem], aim: Aim, make: Callable[[], remat.Plan]
    ) -> remat.Plan:
        """Returns the stored plan, once it has been checked again, or makes and stores one."""

        def simulated(plan: remat.Plan) -> int:
            return remat.simulate(variant(plan.variant), plan.schedule).peak

        def read(stored: Any) -> remat.Plan:
            plan = remat.Plan.from_json(stored["plan"])
            budget = aim.budget if isinstance(aim.budget, int) else plan.budget
            remat.check(variant(plan.variant), plan.schedule, budget, peak=plan.peak)
            # The stored peak may be a compiler's. It stands if the simulator's has not changed.
            if simulated(plan) != stored["simulated"]:
                raise ValueError("This entry was made for other workspaces.")
            return plan

        def write(plan: remat.Plan) -> object:
            return {"simulated": simulated(plan), "plan": plan.to_json()}

        return self._cached(variant(0), aim, make, read, write) if self._context else make()

    def schedules(self, problem: Problem, make: Callable[[], list[Schedule]]) -> list[Schedule]:
        """Returns the stored shortlist of a link's problem, or makes and stores one."""

        def read(stored: Any) -> list[Schedule]:
            return [Schedule(tuple(ops), boundary) for ops, boundary in stored]

        def write(schedules: list[Schedule]) -> object:
            return [(each.ops, each.boundary) for each in schedules]

        return self._cached(problem, None, make, read, write) if self._context else make()

    def _cached(
        self,
        problem: Problem,
        aim: Aim | None,
        make: Callable[[], _Made],
        read: Callable[[Any], _Made],
        write: Callable[[_Made], object],
    ) -> _Made:
        untimed = [replace(op, seconds=None) if op.seconds else op for op in problem.ops]
        link = problem.link and replace(problem.link, speed=0)
        key = _digest(repr((self._context, replace(problem, ops=tuple(untimed), link=link), aim)))
        path = Path(_torch.cache_dir(), "tightfit", f"{key}.json")
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # A cache that cannot be written costs only time.
                path.parent.mkdir(parents=True, exist_ok=True)
                # Other ranks wait here while one of them searches.
                stack.enter_context(FileLock(Path(_torch.cache_dir(), "locks", f"{key}.lock")))
            with contextlib.suppress(Exception):  # So does an entry, however it is damaged.
                return read(_parse(path.read_text(encoding="utf-8"), key))
            made = make()
            with contextlib.suppress(OSError):
                _write(path, key, write(made))
            return made


def _machine() -> object:
    return torch.__version__, torch.get_num_threads(), _torch.inductor_settings()


def _describe(graph: GraphModule) -> str:
    """Returns a digest of what a compiler sees and a `Problem` lacks: arguments and strides."""
    lines = []
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            value = node.meta.get("val")
            is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
            form = (value.dtype, value.shape, value.stride()) if is_strided else ()
            lines.append(f"{node.name} {node.target} {node.args} {node.kwargs} {form}")
    return _digest("\n".join(lines))


def _parse(text: str, key: str) -> Any:
    entry = json.loads(text)
    if entry["digest"] != _digest(f"{key} {json.dumps(entry['stored'])}"):
        raise ValueError("This entry is damaged, or is another's.")
    return entry["stored"]


def _write(path: Path, key: str, stored: object) -> None:
    entry = {"digest": _digest(f"{key} {json.dumps(stored)}"), "stored": stored}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(json.dumps(entry), encoding="utf-8")
        os.replace(draft, path)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
