"""What `run`, `compare` and `plan` all do with a spec once torch is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

from tightfit._spec.model import PipelineSpec, SpecError, with_remat
from tightfit_regional import SettingsError
from tightfit_step import Budget


def at_floor(spec: PipelineSpec) -> PipelineSpec:
    return with_remat(spec, budget=Budget("min"), total=None, max_sizes={})


@contextmanager
def compiler_refusals() -> Iterator[None]:
    """Reports as a `SpecError` what the compiler finds wrong with its settings or this machine."""
    try:
        yield
    except (SettingsError, RuntimeError) as error:
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's errors.
        if isinstance(cause, SettingsError):
            raise SpecError(f"compile: {cause}") from None
        raise
