"""Random small training scripts, held to eager's values and to their budgets.

python training_scripts.py MINUTES [FIRST_SEED]
"""

import copy
import itertools
import random
import sys
import time
import traceback
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit_measure import peak

WIDTH, WORDS = 16, 96
ROWS = (256, 384, 301)
HALF = torch.tensor(0.5)
BLOCKS = [
    "plain",
    "plain",
    "frozen",
    "norm",
    "batch_norm",
    "dropout",
    "teacher",
    "checkpoint",
    "break",
    "uncompiled",
]
BETWEEN = [
    "nothing",
    "update",
    "hook",
    "unhook",
    "gradient_hook",
    "copy",
    "freeze",
    "resize",
    "ignore",
    "accumulate",
    "accumulate",
    "in_backward",
]


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear = kind, nn.Linear(WIDTH, WIDTH)
        self.other = {
            "norm": nn.LayerNorm(WIDTH),
            "batch_norm": nn.BatchNorm1d(WIDTH),
            "dropout": nn.Dropout(0.25),
        }.get(kind, nn.Identity())
        self.register_buffer("shift", torch.randn(WIDTH))
        self.linear.requires_grad_(kind not in ("frozen", "teacher"))

    def body(self, h):
        return self.other(self.linear(h + self.shift).tanh())

    def forward(self, h):
        if self.kind == "teacher":
            with torch.no_grad():
                target = self.body(h)
            return h * target
        if self.kind == "checkpoint":
            return h + checkpoint(self.body, h, use_reentrant=False)
        if self.kind == "uncompiled":
            return h + uncompiled(self, h)
        if self.kind == "break":
            torch._dynamo.graph_break()
        return h + self.body(h)


uncompiled = torch.compiler.disable(Block.body)


class Model(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(*map(Block, rng.choices(BLOCKS, k=rng.randint(1, 4))))
        if rng.random() < 0.3:
            self.head.weight = self.embed.weight
        self.reduction = rng.choice(["mean", "sum"])

    def forward(self, ids, labels):
        logits = self.head(self.blocks(self.embed(ids)))
        return F.cross_entropy(logits, labels, reduction=self.reduction)


def halve(module, args, output):
    return output * 0.5


def unsaved(model, ids, labels):
    """The names of the tensors that eager's backward would not read, which are free to change."""
    twin, saved = copy.deepcopy(model), set()
    note = lambda tensor: saved.add(tensor.untyped_storage()) or tensor  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        twin(ids, labels)
    for block in twin.blocks:
        if block.kind == "checkpoint":
            saved.update(each.untyped_storage() for each in block.state_dict().values())
    state = twin.state_dict()
    return [
        k for k, v in state.items() if v.untyped_storage() not in saved and v.is_floating_point()
    ]


def train(seed, prepare, writable):
    """The values of each step. `prepare` returns what runs a step and checks it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = Model(rng)
    run, handles, values, rows = prepare(model), [], [], rng.choice(ROWS)
    stepped = None
    for index in range(rng.randint(2, 4)):
        action = rng.choice(BETWEEN) if index else "nothing"
        block = rng.choice(model.blocks)
        if action == "update":
            with torch.no_grad():
                for each in model.parameters():
                    each -= 0 if each.grad is None else 1e-3 * each.grad.nan_to_num().clamp(-1, 1)
        elif action == "hook":
            handles.append(block.linear.register_forward_hook(halve))
        elif action == "unhook" and handles:
            handles.pop().remove()
        elif action == "gradient_hook" and block.linear.weight.requires_grad:
            handles.append(block.linear.weight.register_hook(lambda g: g.clamp(-0.1, 0.1) * 2))
        elif action == "in_backward" and not stepped:  # with no state, which no budget counts
            stepped = tightfit.step_in_backward(torch.optim.SGD(model.parameters(), 1e-2))
        elif action == "in_backward":
            stepped = stepped.remove()
        elif action == "copy":
            model, handles, stepped = copy.deepcopy(model), [], None
        elif action == "freeze":
            rng.choice([block, model.embed]).requires_grad_(rng.random() < 0.3)
            model.head.bias.requires_grad_()
        rows = rng.choice(ROWS) if action == "resize" else rows
        if action != "accumulate":
            model.zero_grad()
        torch.manual_seed(seed + index)
        ids, labels = torch.randint(WORDS, (2, rows)).unbind()
        labels[: rows if action == "ignore" else rng.randrange(rows)] = -100
        if index == len(writable):
            writable.append(unsaved(model, ids, labels))
        names = rng.sample(writable[index], min(rng.randint(0, 3), len(writable[index])))
        state = model.state_dict(keep_vars=True)
        written = [state[k].data if rng.random() < 0.5 else state[k].detach() for k in names]
        scale = 1 / (labels != -100).sum() if model.reduction == "sum" else torch.tensor(3.0)

        def step(model=model, batch=(ids, labels), written=written, scale=scale, values=values):
            loss = model(*batch)
            for tensor in written:
                tensor.mul_(HALF)
            loss.backward(scale)
            values.append(loss.detach())

        torch.manual_seed(seed + index)
        run(model, step)
        values += [None if p.grad is None else p.grad.clone() for p in model.parameters()]
        values += [each.clone() for each in model.state_dict().values()]
    return values


def check(seed):
    writable, eager_peaks = [], []
    want = train(seed, lambda _: lambda _, step: eager_peaks.append(peak(step)), writable)
    rng = random.Random(-seed)
    budget = rng.choice(["min", None, *(int(rng.uniform(0.3, 1.2) * eager_peaks[0]),) * 3])

    def prepare(model):
        tightfit.apply(model, {"compile": {"compiler": "eager"}}, budget=budget)
        return within_budget

    def within_budget(model, step):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            held = peak(step)
        limit = tightfit.report(model).budget
        assert (limit is None) == (budget is None)
        if limit is not None and held > limit:
            assert any("over the budget" in str(each.message) for each in said), (held, limit)

    while True:
        torch.compiler.reset()
        try:
            got = train(seed, prepare, writable)
            break
        except tightfit.BudgetError as error:
            assert isinstance(budget, int)
            budget = max(error.floor, int(1.2 * budget))
    for ours, theirs in zip(got, want, strict=True):
        scale = 0 if theirs is None else float(theirs.abs().nan_to_num().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * scale + 1e-6, equal_nan=True)


if __name__ == "__main__":
    minutes, first = map(int, [*sys.argv[1:], 0][:2])
    end, failed = time.monotonic() + 60 * minutes, []
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
        try:
            check(seed)
        except Exception:
            failed.append(seed)
            print(f"Seed {seed} fails.", traceback.format_exc(limit=-3), flush=True)
    print(f"{seed + 1 - first} scripts ran, and these failed: {failed}")
    sys.exit(bool(failed))
