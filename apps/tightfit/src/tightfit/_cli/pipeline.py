"""What `run`, `compare` and `plan` all do with a spec once torch is loaded."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tightfit._spec.model import PipelineSpec, SpecError, with_remat
from tightfit_step import Budget


def at_floor(spec: PipelineSpec) -> PipelineSpec:
    return with_remat(spec, budget=Budget("min"), total=None, max_sizes={})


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
        module = frames[-1].f_globals.get("__name__", "") if frames else ""
        from_compiler = module.partition(".")[0] == "tightfit_regional"
        if from_compiler and (isinstance(cause, ValueError) or "C++ compiler" in str(cause)):
            raise SpecError(f"compile: {cause}") from None
        raise
