"""Refuses `nn.DataParallel`, whose replicas would all call the first card's compiled module."""

import torch

from tightfit import _torch


def refuse_data_parallel(model: torch.nn.Module) -> None:
    """Raises now if the model holds one over several cards, and later if it is put into one."""
    if any(isinstance(m, torch.nn.DataParallel) and len(m.device_ids) > 1 for m in model.modules()):
        _refuse()
    _torch.on_replication(model, _refuse)


def _refuse() -> None:
    """Models that were saved before the format had a version name this function."""
    raise RuntimeError(
        "tightfit cannot hold a budget under nn.DataParallel, which some trainers use when one "
        "process sees several cards. Start one process for each card, as torchrun does, or show "
        "it one card with CUDA_VISIBLE_DEVICES=0."
    )
