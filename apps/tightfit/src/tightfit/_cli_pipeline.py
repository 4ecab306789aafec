"""The spec that a command runs under, and the faults of it that show late."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tightfit._budget import Budget
from tightfit._spec import PipelineSpec, SpecError, load_spec


def pipeline(file: Path | None, budget: str | None) -> PipelineSpec:
    spec = load_spec(file, budget=budget)
    if spec.remat.policy == "peak" and "budget" not in spec.remat.model_fields_set:
        return load_spec(spec, budget="50%")
    return spec


def at_floor(spec: PipelineSpec) -> PipelineSpec:
    remat = spec.remat.model_copy(update={"budget": Budget("min"), "reserve": 0, "max_sizes": {}})
    return spec.model_copy(update={"remat": remat})


@contextmanager
def compiler_refusals() -> Iterator[None]:
    """Some faults of a spec show only once torch is loaded, and they too are bad input.

    They are an unknown Inductor setting, a pattern that matches nothing, and no C++ compiler.
    """
    try:
        yield
    except (ValueError, RuntimeError) as error:
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's errors
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        from_compiler = frames and frames[-1].f_globals.get("__package__") == "tightfit_regional"
        if from_compiler and (isinstance(cause, ValueError) or "C++ compiler" in str(cause)):
            raise SpecError(f"compile: {cause}") from None
        raise
