"""The adapter for transformers' models."""

from collections.abc import Mapping
from typing import Any

import torch

from tightfit_adapters._library import Adapter, Library, is_from, made_by, pretrained_parts

CACHES = "cache", "past_key_values", "cache_params"
"""The names under which a model takes and returns its cache for generating."""
TESTED = "5.17", "5.27"


class Transformers(Adapter):
    """Installs the hooks that collect hidden states and router logits before Dynamo meets them.

    transformers would install them in the middle of the call, under a lock that breaks the graph.
    """

    library = Library(
        "transformers",
        "transformers",
        TESTED,
        (
            "transformers.utils.output_capturing:capture_outputs",
            "transformers.utils.output_capturing:maybe_install_capturing_hooks",
            "transformers.modeling_utils:PreTrainedModel.can_record_outputs",
            # The checkpointing adapter reads these two.
            "transformers.modeling_utils:PreTrainedModel _gradient_checkpointing_func",
            "transformers.modeling_utils:PreTrainedModel make_inputs_require_grads",
        ),
    )

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._capturing = [
            (part, wrapper.__globals__["maybe_install_capturing_hooks"])
            for part in pretrained_parts(model)
            for wrapper in made_by("capture_outputs", type(part).forward)
        ]

    def before_call(self, arguments: Mapping[str, Any], is_planned: bool) -> None:
        for part, install_hooks in self._capturing:
            flags = (f"output_{name}" for name in part.can_record_outputs)
            if any(arguments.get(flag, getattr(part.config, flag, False)) for flag in flags):
                install_hooks(part)


def is_pretrained(model: object) -> bool:
    """True if the model is from transformers or peft, and so returns a `ModelOutput`."""
    return is_from("transformers", model) or is_from("peft", model)


def is_generating(arguments: Mapping[str, Any]) -> bool:
    """True for a call with a cache and no gradients, as `generate` makes."""
    caches = (arguments[name] for name in CACHES if name in arguments)
    return not torch.is_grad_enabled() and any(is_from("transformers", each) for each in caches)
