"""A workload that compiles in about a second."""

import torch
from torch import nn


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)) for _ in range(6))
        )

    def forward(self, x):
        return self.blocks(x).square().mean()


def build():
    return Tiny(), torch.randn(2048, 8)
