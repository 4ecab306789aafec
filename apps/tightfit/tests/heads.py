"""Cross entropy over a wide projection, in the ways that models write it."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH = 1024, 8


class Model(nn.Module):
    def __init__(self, loss, *, bias=False, tied=False, frozen=False, dtype=torch.float32):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=5)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.project = nn.Linear(WIDTH, WORDS, bias=bias).requires_grad_(not frozen)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WORDS, bias=False)
        self.register_buffer("class_weights", torch.rand(WORDS) + 0.5)
        if tied:
            self.project.weight = self.embed.weight
        self.loss = loss
        self.to(dtype)

    def forward(self, ids, labels):
        return self.loss(self, self.mix(self.embed(ids)).tanh(), labels)


def batch(rows=4, length=32):
    ids = torch.randint(WORDS, (rows, length))
    ids[0, :3] = 5
    labels = torch.randint(WORDS, (rows, length))
    labels[1, length // 2 :] = -100
    return ids, labels


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def plain(model, h, labels):
    return flat(model.project(h), labels)


def padded_labels(model, h, labels):
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return flat(model.project(h).float(), shifted, reduction="sum") / labels.ne(-100).sum()


def shifted_logits(model, h, labels):
    return flat(model.project(h)[..., :-1, :].contiguous(), labels[..., 1:])


def shifted_hidden(model, h, labels):
    return flat(model.project(h[:, :-1]), labels[:, 1:])


def capped_and_smoothed(model, h, labels):
    logits = torch.tanh(model.project(h) / 3) * 3
    return flat(logits[:, 2:-1], labels[:, 3:], label_smoothing=0.1)


def channels_first(model, h, labels):
    return F.cross_entropy(model.project(h).transpose(1, 2), labels, weight=model.class_weights)


def weighted_tokens(model, h, labels):
    losses = flat(model.project(h), labels, reduction="none").view_as(labels)
    return (losses * torch.linspace(0, 1, labels.shape[1])).mean(1).sum()


def by_hand(model, h, labels):
    logits = torch.einsum("btd,vd->btv", h, model.project.weight)
    total = logits.logsumexp(-1)
    picked = logits.gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)
    return (total - picked).mean() + 1e-2 * total.square().mean()


def trimmed_vocabulary(model, h, labels):
    return flat(model.project(h)[..., : WORDS - 7], labels.clamp(max=WORDS - 8))


def adapter(model, h, labels):
    return flat(model.project(h) + 2 * model.up(model.down(h)), labels)


def with_accuracy(model, h, labels):
    logits = model.project(h)
    return flat(logits, labels) + (logits.argmax(-1) == labels).float().mean() + h.square().mean()


def each_token(model, h, labels):
    """Its incoming gradient is no scalar."""
    return flat(model.project(h), labels, reduction="none")


def preference(model, h, labels):
    """The gradient of each row depends on the loss of all the others."""
    losses = flat(model.project(h), labels, reduction="none").view_as(labels).sum(1)
    return -F.logsigmoid(0.1 * (losses[::2] - losses[1::2])).mean()


class _Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def clipped_gradient(model, h, labels):
    """Its backward is not linear in the incoming gradient."""
    return flat(_Clip.apply(model.project(h)), labels)


def two_heads(model, h, labels):
    return plain(model, h, labels) + flat(model.up(model.down(h)), labels.flip(1))


def autocast(model, h, labels):
    with torch.autocast("cpu", torch.bfloat16):
        return flat(model.project(h).float(), labels)


HEADS = {
    "plain": (plain, {}),
    "tied": (padded_labels, {"tied": True}),
    "frozen": (padded_labels, {"frozen": True}),
    "shifted_logits": (shifted_logits, {"bias": True, "tied": True}),
    "shifted_hidden": (shifted_hidden, {"frozen": True}),
    "capped_and_smoothed": (capped_and_smoothed, {"bias": True}),
    "channels_first": (channels_first, {}),
    "weighted_tokens": (weighted_tokens, {}),
    "by_hand": (by_hand, {"tied": True}),
    "trimmed_vocabulary": (trimmed_vocabulary, {}),
    "adapter": (adapter, {"frozen": True}),
    "with_accuracy": (with_accuracy, {}),
    "each_token": (each_token, {}),
    "preference": (preference, {}),
    "clipped_gradient": (clipped_gradient, {}),
    "two_heads": (two_heads, {}),
    "bfloat16": (padded_labels, {"dtype": torch.bfloat16, "bias": True}),
    "autocast": (autocast, {"tied": True}),
}


def build(name):
    torch.manual_seed(0)
    loss, options = HEADS[name]
    return Model(loss, **options)
