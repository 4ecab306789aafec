"""The arithmetic that CUDA's attention kernels share, in float32, for one sequence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Attention:
    operands: Sequence[Tensor]
    """The queries, keys and values, each as (head, position, width)."""
    bias: Tensor | None
    band: tuple[float, float]
    """Query i sees the keys from i + band[0] to i + band[1]."""
    scale: float | None
    dropout: float
    seed: int

    def forward(self, empty_sum: float) -> tuple[Tensor, Tensor]:
        """Returns the output and each row's logsumexp, or `empty_sum` for a row with no key."""
        query, key, value = self._widened()
        scores = self._scores(query, key)
        sums = scores.logsumexp(-1)
        is_empty = sums == -math.inf
        weights = scores.softmax(-1).masked_fill_(is_empty[..., None], 0.0)
        return self._dropped(weights) @ value, sums.masked_fill_(is_empty, empty_sum)

    def backward(self, incoming: Tensor, output: Tensor, sums: Tensor) -> list[Tensor]:
        """The gradients of the queries, keys, values and bias.

        Like the kernels, it trusts the output and the sums that it is given.
        """
        (query, key, value), incoming = self._widened(), incoming.float()
        weights = self._scores(query, key).sub_(sums[..., None]).exp_()
        mean = (incoming * output.float()).sum(-1, keepdim=True)
        of_scores = self._dropped(incoming @ value.mT).sub_(mean).mul_(weights)
        of_shared = of_scores.mT @ query * self._scale, self._dropped(weights).mT @ incoming
        groups = len(self.operands[1]), len(query) // len(self.operands[1])
        summed = [each.unflatten(0, groups).sum(1) for each in of_shared]
        return [of_scores @ key * self._scale, *summed, of_scores]

    @property
    def _scale(self) -> float:
        return 1 / math.sqrt(self.operands[0].size(-1)) if self.scale is None else self.scale

    def _widened(self) -> list[Tensor]:
        heads = len(self.operands[0])
        return [each.float().repeat_interleave(heads // len(each), 0) for each in self.operands]

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = query * self._scale @ key.mT
        if self.bias is not None:
            scores += self.bias
        ahead = torch.arange(key.size(1)) - torch.arange(query.size(1))[:, None]
        return scores.masked_fill_((ahead < self.band[0]) | (ahead > self.band[1]), -math.inf)

    def _dropped(self, weights: Tensor) -> Tensor:
        if not self.dropout:
            return weights
        drawn = torch.rand(
            weights.shape, generator=torch.Generator().manual_seed(self.seed % 2**32)
        )
        return weights * (drawn >= self.dropout) / (1 - self.dropout)
