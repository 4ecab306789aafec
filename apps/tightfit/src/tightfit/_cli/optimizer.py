"""Builds the optimizer that `--optimizer` names."""

import torch

from tightfit._cli.options import OPTIMIZERS

LEARNING_RATE = 0.01
"""Enough to see the loss move in three steps of SGD."""
_ADAPTIVE_RATE = 1e-4
"""The others move every weight by about their rate, however small its gradient."""


def build_optimizer(name: str, model: torch.nn.Module, on_card: bool) -> torch.optim.Optimizer:
    """In the form that torch chooses for real tensors, even if the model's have only shapes."""
    kind, given = OPTIMIZERS[name]
    form = {} if "fused" in given else {"foreach": on_card}
    rate = LEARNING_RATE if kind == "SGD" else _ADAPTIVE_RATE
    trained = [each for each in model.parameters() if each.requires_grad]
    made: torch.optim.Optimizer = getattr(torch.optim, kind)(trained, lr=rate, **form | given)
    return made
