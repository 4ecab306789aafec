"""The pipeline spec: which stages build the step, and their settings. Imports no torch."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from tightfit._budget import parse_budget, parse_total
from tightfit._spec import values
from tightfit._spec.errors import KeyRefusedError, Origin, SpecError, explain, fold
from tightfit._spec.file import read_spec_file
from tightfit._spec.section import Section
from tightfit_step import Budget

__all__ = ["PipelineSpec", "SpecError", "SpecSource", "load_spec"]

# Which built-in stages read which keys. Any other stage may read them all.
POLICY_KEYS = {
    "peak": (
        "budget",
        "total",
        "reserve",
        "max_sizes",
        "blocks",
        "max_recompute",
        "effort",
        "split_loss",
        "tile",
        "offload",
        "host_budget",
        "cost",
    ),
    "min_cut": (
        "cost",
        "saved_ratio",
        "solver",
        "save_heavy_ops",
        "save_materialized",
        "save_far_apart",
        "save_long_chains",
        "save_reductions",
    ),
    "save_all": (),
}
COMPILER_KEYS = {
    "inductor": ("inductor_configs",),
    "regional": ("inductor_configs", "regions"),
    "eager": (),
    "checked": (),
    "print": (),
    "torchscript": (),
    "draw": (),
}


class _Stage(Section):
    @classmethod
    def homes(cls) -> dict[str, str]:
        return {
            key: home for key, home in PipelineSpec.homes().items() if key not in cls.model_fields
        }


class GraphSpec(_Stage):
    """Copies of the traced graphs, for debugging."""

    dump: values.OptionalFolder = None
    """A folder for the joint, forward and backward graphs, relative to the working directory."""
    dump_inputs: bool = False
    """Also write each graph's input tensors to that folder."""


class RematSpec(_Stage):
    """Which activations forward saves, and which backward recomputes."""

    policy: values.Policy = "peak"
    """`peak` finds the fastest step that fits a budget, `min_cut` chooses one set of activations
    to save, and `save_all` recomputes nothing."""
    budget: values.OptionalBudget = None
    """The most memory that one step may use: a size (`6GiB`), a share of the peak with no budget
    (`50%`), `min` or `auto`. Without a budget or a total, the fastest plan is used."""
    total: values.OptionalTotal = None
    """In place of a budget: the most device memory that the whole job may use, such as `24GiB`."""
    reserve: values.Size = 0
    """With `budget: auto`, how much device memory the job must leave free."""
    max_sizes: dict[str, tuple[Annotated[int, Field(ge=1)] | None, ...]] = Field(default={})
    """The largest shape of a tensor argument, such as `input_ids: [8, 512]`; `null` keeps a
    dimension as it is. The first step then fails if a batch of that shape would not fit."""
    blocks: values.Blocks = "auto"
    """Which modules are traced once each and planned as a chain: `auto` finds a model's repeated
    blocks, `never` plans the step as one graph, and patterns such as `*.layers.*` name them."""
    max_recompute: Annotated[values.Number, Field(ge=1), values.NOT_A_FLAG] = 2.0
    """The most FLOPs allowed, as a multiple of those of a step that recomputes nothing."""
    effort: Annotated[values.Number, Field(gt=0), values.NOT_A_FLAG] = 1.0
    """Scales how long the planner searches, counted in moves tried."""
    split_loss: bool = True
    """Let the planner run a wide loss head in chunks of rows, where the budget needs it."""
    tile: bool = True
    """Let the planner run row-wise computations in tiles: loss heads, MLPs, experts, norms and
    attention. `false` turns off all tiling, including `split_loss`."""
    offload: values.Offload = "never"
    """With `auto`, saved activations may be offloaded, and under a total also weights, gradients
    and optimizer state: from a GPU to pinned host memory, or from a CPU to a temporary file."""
    host_budget: values.OptionalSize = None
    """The most that the process may offload. The default is at most half of the free space."""
    run_once: values.Names = ()
    """Ops that are never recomputed, even in a checkpoint: `mylib.log`, `triton.my_kernel`."""
    cost: values.CostModel = "roofline"
    """How an op's cost is estimated: by FLOPs and memory traffic, by FLOPs alone, or by timing."""
    regather: values.Regather = "auto"
    """Whether backward gathers a sharded parameter again instead of keeping it: only where the
    policy finds the memory worth the communication, before each use, or never."""
    saved_ratio: Annotated[values.Number, Field(ge=0, le=1), values.NOT_A_FLAG] = 1.0
    """How much to save, from 0 (only the inputs) to 1 (the cut that is fastest to run)."""
    solver: values.Solver = "dp"
    """The knapsack solver that chooses what to save when `saved_ratio` is between 0 and 1."""
    save_heavy_ops: bool = True
    """Never recompute matrix products, convolutions, attention, random ops and unknown ops."""
    save_materialized: bool = True
    """Do not recompute a value that an unfusible backward op reads."""
    save_far_apart: bool = True
    """Do not recompute an op that reads a value on the far side of an unfusible op."""
    save_long_chains: bool = True
    """Save a value part-way along any chain of more than 100 fusible ops."""
    save_reductions: bool = True
    """Do not recompute an op whose output is under a quarter of its inputs."""

    @property
    def limit(self) -> Budget | None:
        """The budget or the total."""
        return self.budget or self.total

    def unused(self) -> dict[str, str]:
        unused = _unread_by(self.policy, "policy", POLICY_KEYS)
        if self.budget != Budget("auto"):
            unused.setdefault("reserve", "applies only to 'budget: auto'. Remove it, or use auto.")
        if self.limit is None or self.limit.kind not in ("bytes", "auto", "total"):
            cause = "applies only to a budget in bytes or auto, or to a total. Remove it."
            unused.setdefault("max_sizes", cause)
        if self.limit is None and not isinstance(self.blocks, str):
            unused.setdefault(
                "blocks", "applies only to a budget or a total. Add one, or use auto."
            )
        if self.offload == "never":
            unused.setdefault(
                "host_budget", "applies only to 'offload: auto'. Add that, or remove it."
            )
        if self.budget is not None:
            unused.setdefault(
                "total",
                "cannot be given with a budget. A total is all that the job may hold on the "
                "device: weights, optimizer state, gradients and the step. A budget is the step's "
                "part alone. Keep one of the two.",
            )
        return unused


class RegionSpec(Section):
    """A part of the graph that Inductor compiles. It needs `modules`, `ops` or both."""

    modules: values.Names = ()
    """Glob patterns over module paths, such as `*layers.*.mlp`."""
    ops: values.Names = ()
    """Op names, such as `softmax` or `aten.mm`; with `modules`, only those inside them."""
    name: str | None = None
    """A label for the region."""
    inductor_configs: values.Options = Field(default={})
    """Inductor settings for this region alone."""

    @model_validator(mode="after")
    def _select_something(self) -> Self:
        if not self.modules and not self.ops:
            raise ValueError("this region selects nothing. Give it modules, ops or both.")
        return self


class CompileSpec(_Stage):
    """How the forward and backward graphs are compiled into kernels."""

    compiler: values.Compiler = "inductor"
    """`inductor` compiles every op and `regional` only chosen regions; `eager` runs ATen
    kernels and needs no C++ compiler; `checked`, `print` and `torchscript` are for debugging."""
    inductor_configs: values.Options = Field(default={})
    """Inductor settings, as in the `options` of `torch.compile`."""
    regions: Annotated[tuple[RegionSpec, ...], BeforeValidator(lambda given: given or ())] = ()
    """The regions to compile."""

    def unused(self) -> dict[str, str]:
        return _unread_by(self.compiler, "compiler", COMPILER_KEYS)


class RuntimeSpec(_Stage):
    """How the compiled graphs are run."""

    kind: values.RuntimeKind = "direct"
    """`direct` calls the graphs; `graph_tree` records them once and replays the recording."""


class PipelineSpec(Section):
    """The stages that build a training step. Every key is optional."""

    version: Annotated[Literal[1], BeforeValidator(lambda _: 1)] = 1
    """The version of the spec format."""
    graph: GraphSpec = GraphSpec.model_construct()
    remat: RematSpec = RematSpec.model_construct()
    compile: CompileSpec = CompileSpec.model_construct()
    runtime: RuntimeSpec = RuntimeSpec.model_construct()

    @classmethod
    def homes(cls) -> dict[str, str]:
        return {
            key: name
            for name, field in cls.model_fields.items()
            if isinstance(field.default, Section)
            for key in type(field.default).model_fields
        }

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: object) -> object:
        """Checks the version first, because a newer format's keys would all look unknown."""
        for key, version in data.items() if isinstance(data, Mapping) else ():
            if fold(str(key)) == "version" and str(version).strip() not in ("1", "1.0"):
                cause = (
                    f"{reprlib.repr(version)} is not a version that this tightfit reads. "
                    "Write 'version: 1' or, if the spec is from a newer release, upgrade tightfit."
                )
                raise KeyRefusedError({"version": cause})
        return data

    @model_validator(mode="after")
    def _refuse_recorded_transfers(self) -> Self:
        if self.remat.offload == "auto" and self.runtime.kind == "graph_tree":
            cause = (
                "'kind: graph_tree' cannot be given with 'offload: auto'. A recording never frees "
                "its buffers, and cannot choose where on the host a value goes. Keep one."
            )
            raise KeyRefusedError({"runtime": cause})
        return self


SpecSource = str | os.PathLike[str] | Mapping[str, Any] | PipelineSpec | None


def load_spec(
    source: SpecSource = None,
    *,
    budget: object = None,
    total: object = None,
    offload: object = None,
) -> PipelineSpec:
    """Reads a spec from a YAML or JSON file, a mapping or another spec. Raises ``SpecError``.

    ``budget``, ``total`` and ``offload`` override the spec's keys of those names. A budget other
    than ``auto`` also drops the spec's ``reserve``.
    """
    data: object
    origin = Origin()
    if isinstance(source, PipelineSpec):
        if budget is None and total is None and offload is None:
            return source
        data = _given(source) | {"remat": _given(source.remat)}
    elif isinstance(source, str | os.PathLike):
        data, origin = read_spec_file(Path(source))
    elif source is None or isinstance(source, Mapping):
        data = source
    else:
        raise SpecError(
            f"{reprlib.repr(source)} is not a spec. Pass a path, a dict or a PipelineSpec; "
            "a budget goes in budget=."
        )
    for key, value, parse in ("budget", budget, parse_budget), ("total", total, parse_total):
        try:
            data = data if value is None else _with_limit(data, key, parse(value))
        except ValueError as error:
            raise SpecError(f"{key}: {error}") from None
    if offload is not None:
        replaced = ("offload", "host_budget") if offload == "never" else ("offload",)
        data = _with_key(data, "offload", offload, replaced)
    try:
        return PipelineSpec.model_validate(data)
    except ValidationError as error:
        raise explain(error, origin) from None


def _unread_by(stage: object, what: str, reads: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    """Returns an error message for each key that only other built-in stages read."""
    if not isinstance(stage, str) or stage not in reads:
        return {}
    return {
        key: f"the {what} {stage!r} does not use it. Remove it, or choose the {what} "
        f"{' or '.join(repr(other) for other in reads if key in reads[other])}."
        for keys in reads.values()
        for key in keys
        if key not in reads[stage]
    }


def _given(section: Section) -> dict[str, object]:
    return {key: getattr(section, key) for key in section.model_fields_set}


def _with_limit(data: object, which: str, limit: Budget) -> object:
    replaced = (which,) if limit.kind in ("auto", "total") else (which, "reserve")
    return _with_key(data, which, limit, replaced)


def _with_key(data: object, which: str, value: object, replaced: tuple[str, ...]) -> object:
    """Returns the data with this key of `remat`. What is malformed is left for validation."""
    if not isinstance(data, Mapping | None):
        return data
    data = data or {}
    name = next((key for key in data if fold(str(key)) == "remat"), "remat")
    remat = data.get(name)
    if isinstance(remat, RematSpec):
        remat = _given(remat)
    if not isinstance(remat, Mapping | None):
        return data
    kept = {key: own for key, own in (remat or {}).items() if fold(str(key)) not in replaced}
    return {**data, name: kept | {which: value}}


def spec_as_data(section: Section) -> dict[str, Any]:
    """Returns the keys that were set, as `load_spec` reads them. Custom stages stay objects."""

    def plain(value: object) -> object:
        if isinstance(value, Section):
            return spec_as_data(value)
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return str(value) if isinstance(value, Budget | Path) else value

    given = _given(section)
    sizes = {key: f"{given[key]}B" for key in ("reserve", "host_budget") if given.get(key)}
    return {key: plain(value) for key, value in given.items()} | sizes


def with_remat(spec: PipelineSpec, **keys: object) -> PipelineSpec:
    """Returns a copy with other `remat` values, which are not validated."""
    return spec.model_copy(update={"remat": spec.remat.model_copy(update=keys)})


def at_floor(spec: PipelineSpec) -> PipelineSpec:
    return with_remat(spec, budget=Budget("min"), total=None, max_sizes={})


def without_max_sizes(spec: PipelineSpec) -> PipelineSpec:
    """Returns the spec, or raises if it has `max_sizes`, which needs the call's arguments."""
    if spec.remat.max_sizes:
        raise SpecError(
            "remat.max_sizes names arguments, which a bare backend or partitioner never sees. Use "
            "tightfit.compile or tightfit.apply, or declare a range with mark_dynamic."
        )
    return spec
