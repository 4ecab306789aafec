"""Builds the stages that a spec names."""

from importlib.metadata import entry_points
from typing import Any

import tightfit_regional
from tightfit._spec.model import COMPILER_KEYS, POLICY_KEYS, PipelineSpec
from tightfit_regional import Compiler

_READ_BY_THE_APP = (
    "budget",
    "total",
    "reserve",
    "max_sizes",
    "split_loss",
    "tile",
    "offload",
    "host_budget",
)


def build_policy(spec: PipelineSpec) -> Any:
    """A registered policy is a factory, called with the keys of `remat` that the user set."""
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
