"""All that tightfit knows of training libraries. None is imported until a script has done so."""

from tightfit_adapters._adapters import Adapters
from tightfit_adapters._checkpointing import from_checkpoints, in_checkpoints
from tightfit_adapters._layers import shortened, stack_of
from tightfit_adapters._outputs.choose import with_fewer_outputs
from tightfit_adapters._outputs.features import guarding_features
from tightfit_adapters._outputs.marks import without_unread
from tightfit_adapters._outputs.named import Fields
from tightfit_adapters._peft import follow_wrappers, is_wrapper
from tightfit_adapters._scope import BUDGETED, has_budget
from tightfit_adapters._trainers import step_in_backward

__all__ = [
    "BUDGETED",
    "Adapters",
    "Fields",
    "follow_wrappers",
    "from_checkpoints",
    "guarding_features",
    "has_budget",
    "in_checkpoints",
    "is_wrapper",
    "shortened",
    "stack_of",
    "step_in_backward",
    "with_fewer_outputs",
    "without_unread",
]
