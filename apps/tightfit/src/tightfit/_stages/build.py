"""Builds the stages that a spec names."""

import functools
import hashlib
import importlib
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import tightfit_regional
from tightfit._spec.model import COMPILER_KEYS, POLICY_KEYS, PipelineSpec
from tightfit_partition import Settings
from tightfit_regional import Compiler

_READ_BY_THE_APP = (
    "budget",
    "total",
    "reserve",
    "max_sizes",
    "blocks",
    "split_loss",
    "tile",
    "offload",
    "host_budget",
)
_PLANNING_CODE = ("", "_chain", "_graph", "_knapsack", "_partition", "_regional", "_remat", "_step")


def planning_settings(spec: PipelineSpec, compiler: Compiler) -> Settings:
    remat = spec.remat
    return Settings(
        compiler=compiler,
        policy=build_policy(spec),
        tile=remat.tile,
        split_loss=remat.split_loss,
        run_once=remat.run_once,
        regather=remat.regather,
        host_budget=remat.host_budget,
        offload=remat.offload == "auto",
        is_timed=remat.cost == "profile",
        is_budgeted=remat.limit is not None,
        is_total=remat.total is not None,
        cache_key=spec_key(spec),
    )


def spec_key(spec: PipelineSpec) -> str | None:
    """Returns a digest of the spec and of tightfit's code, or None if the spec runs other code."""
    stages = spec.remat.policy, spec.compile.compiler, spec.remat.solver
    built_in = [*POLICY_KEYS, *COMPILER_KEYS, "dp", "greedy", "hirschberg", "ilp"]
    if not all(isinstance(stage, str) and stage in built_in for stage in stages):
        return None
    text = repr((spec.remat, spec.compile, spec.runtime, code_version()))
    return hashlib.sha256(text.encode()).hexdigest()


@functools.cache
def code_version() -> str:
    """Returns a digest of the source, which unlike a version number tells two checkouts apart."""
    digest = hashlib.sha256()
    for suffix in _PLANNING_CODE:
        folder = Path(importlib.import_module(f"tightfit{suffix}").__path__[0])
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def build_policy(spec: PipelineSpec) -> Any:
    """Returns the policy. A registered one is built from the keys of `remat` that the user set."""
    remat = spec.remat
    if not isinstance(remat.policy, str):
        return remat.policy
    known = {key for keys in POLICY_KEYS.values() for key in keys}
    keys = (remat.model_fields_set & known).difference(_READ_BY_THE_APP)
    keys.intersection_update(POLICY_KEYS.get(remat.policy, known))
    factory = entry_points(group="tightfit.policies")[remat.policy].load()
    return factory(**{key: getattr(remat, key) for key in keys})


def build_compiler(spec: PipelineSpec) -> Compiler:
    given: Any = spec.compile.compiler
    if not isinstance(given, str):
        return given  # type: ignore[no-any-return]
    return tightfit_regional.compiler(given, **compiler_options(spec))


def compiler_options(spec: PipelineSpec) -> dict[str, Any]:
    given = spec.compile.compiler
    options = spec.compile.model_dump(
        include=set(COMPILER_KEYS.get(given, COMPILER_KEYS["regional"]))
    )
    options["keep_peak"] = given in ("inductor", "regional") and spec.remat.limit is not None
    options["whole"] = given == "inductor" and spec.runtime.kind == "graph_tree"
    return {key: value for key, value in options.items() if value}
