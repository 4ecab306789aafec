"""Builds the optimizer that `--optimizer` names."""

import torch

from tightfit._cli.options import OPTIMIZERS

LEARNING_RATE = 0.01
"""Enough to see the loss move in three steps of SGD."""
_ADAPTIVE_RATE = 1e-4
"""Adaptive optimizers move every weight by about the rate, however small its gradient."""


def build_optimizer(name: str, model: torch.nn.Module, on_card: bool) -> torch.optim.Optimizer:
    """Returns the optimizer, with the `foreach` setting that torch picks for real tensors."""
    kind, given = OPTIMIZERS[name]
    form = {} if "fused" in given else {"foreach": on_card}
    rate = LEARNING_RATE if kind == "SGD" else _ADAPTIVE_RATE
    trained = [each for each in model.parameters() if each.requires_grad]
    made: torch.optim.Optimizer = getattr(torch.optim, kind)(trained, lr=rate, **form | given)
    return made
