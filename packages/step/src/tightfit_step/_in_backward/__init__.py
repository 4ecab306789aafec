"""The optimizer in backward: it gives the plain loop's weights, or raises."""

from tightfit_step._in_backward.handle import owner_of, step_in_backward, unwrapped
from tightfit_step._in_backward.updates import parameters_of

__all__ = ["owner_of", "parameters_of", "step_in_backward", "unwrapped"]
