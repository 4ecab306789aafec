"""All that tightfit knows of training libraries. None is imported until a script has done so."""

from tightfit_adapters._adapters import Adapters as Adapters
from tightfit_adapters._caches import keeps_cache as keeps_cache
from tightfit_adapters._caches import without_caches as without_caches
from tightfit_adapters._checkpointing import from_checkpoints as from_checkpoints
from tightfit_adapters._checkpointing import in_checkpoints as in_checkpoints
from tightfit_adapters._checkpointing import is_layer as is_layer
from tightfit_adapters._checkpointing import offers_checkpoint as offers_checkpoint
from tightfit_adapters._checkpointing import planning_layers as planning_layers
from tightfit_adapters._evaluation import Evaluation as Evaluation
from tightfit_adapters._library import pretrained_parts as pretrained_parts
from tightfit_adapters._outputs.choose import with_fewer_outputs as with_fewer_outputs
from tightfit_adapters._outputs.features import guard as guard
from tightfit_adapters._outputs.features import guarding_features as guarding_features
from tightfit_adapters._outputs.kept import spare_weights as spare_weights
from tightfit_adapters._outputs.late import Late as Late
from tightfit_adapters._outputs.marks import MarkedError as MarkedError
from tightfit_adapters._outputs.marks import without_unread as without_unread
from tightfit_adapters._outputs.named import Fields as Fields
from tightfit_adapters._peft import follow_wrappers as follow_wrappers
from tightfit_adapters._peft import is_wrapper as is_wrapper
from tightfit_adapters._rows import Longest as Longest
from tightfit_adapters._scope import BUDGETED as BUDGETED
from tightfit_adapters._scope import has_budget as has_budget
from tightfit_adapters._trainers import step_in_backward as step_in_backward
from tightfit_adapters._transformers import CACHES as CACHES
