"""The workloads that need only torch: a small transformer, and a U-Net with long skips."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional


class TransformerLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(functional.gelu(self.up(self.mlp_norm(x)))))


class Transformer(nn.Module):
    """A pre-norm causal language model."""

    def __init__(self, vocabulary: int, length: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.layers = nn.Sequential(*(TransformerLayer(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        x = self.tokens(input_ids) + self.positions[: input_ids.shape[1]]
        logits = self.head(self.norm(self.layers(x)))
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class ConvPair(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.GroupNorm(8, outputs),
            nn.SiLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1),
            nn.GroupNorm(8, outputs),
            nn.SiLU(),
        )


class UNet(nn.Module):
    """Labels each pixel. Every level's output stays live until the way back up reaches it."""

    def __init__(self, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        rising = list(itertools.pairwise(reversed(widths)))
        self.down = nn.ModuleList(ConvPair(*pair) for pair in itertools.pairwise((3, *widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in rising)
        self.up = nn.ModuleList(ConvPair(2 * width, width) for _, width in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> Tensor:
        x = self.down[0](pixel_values)
        skips = []
        for block in self.down[1:]:
            skips.append(x)
            x = block(functional.avg_pool2d(x, 2))
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([enlarge(x), skips.pop()], dim=1))
        return functional.cross_entropy(self.head(x), labels)


def transformer() -> tuple[nn.Module, dict[str, Tensor]]:
    model = Transformer(vocabulary=256, length=256, width=128, heads=4, depth=6)
    text = torch.randint(256, (16, 257))
    return model, {"input_ids": text[:, :-1].clone(), "labels": text[:, 1:].clone()}


def unet() -> tuple[nn.Module, dict[str, Tensor]]:
    batch = {"pixel_values": torch.randn(8, 3, 128, 128), "labels": torch.randint(4, (8, 128, 128))}
    return UNet(widths=(16, 32, 64, 128, 256), classes=4), batch
