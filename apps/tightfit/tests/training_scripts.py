"""Random small training scripts, held to eager's values and to their budgets or totals.

python training_scripts.py MINUTES [FIRST_SEED]

Each seed that fails is printed with what its script did. With 0 minutes only the first seed runs.
From seed 200 on, every other script has a deep model that runs as a chain of blocks.
"""

import copy
import gc
import itertools
import math
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager
from unittest import mock

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput

import tightfit
from tightfit_measure import peak

WIDTH, WORDS = 16, 96
ROWS = (256, 384, 301)
EVALUATED = (*ROWS, 1024, 2000)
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
FIRST_CHAIN = 200
"""The seeds below this keep their scripts, since tests name some for the faults that they found."""
BETWEEN_BLOCKS = ["nothing", "nothing", "skip", "skip", "break", "scale", "long_skip", "twice"]
BEFORE_A_STEP = [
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
    "optimizer",
    "float_attribute",
]
ADAPTERS = ["first", "second", "no_adapter"]
READS = [
    "never",
    "never",
    "into the loss",
    "before backward",
    "after backward",
    "after the update",
    "before the next step",
    "at the end",
]
BEFORE_AN_UPDATE = ["clip_norm", "clip_value", "clamp", "rate", "decay", "step_hook"]
NO_UPDATE = ["skip", "discard", "skip_nan"]
OVERRUNS = ("over the budget", "So it may hold", "went over its", "over its total")
PLANNERS = ("tightfit_partition", "tightfit_graph", "tightfit_knapsack", "tightfit_remat")


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear, self.scale = kind, nn.Linear(WIDTH, WIDTH), 0.9
        self.other = {
            "norm": nn.LayerNorm(WIDTH),
            "batch_norm": nn.BatchNorm1d(WIDTH),
            "dropout": nn.Dropout(0.25),
        }.get(kind, nn.Identity())
        self.register_buffer("shift", torch.randn(WIDTH))
        self.linear.requires_grad_(kind not in ("frozen", "teacher"))

    def body(self, h):
        return self.other(self.linear(h + self.shift).tanh() * self.scale)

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


class Deep(nn.ModuleList):
    """At least four blocks of each kind, and a loop over them that does something of its own."""

    def __init__(self, rng):
        kinds = rng.choices([*BLOCKS, "break"], k=rng.choice([1, 1, 1, 2]))
        super().__init__(map(Block, kinds * rng.randint(4, 12 // len(kinds))))
        self.between = rng.choice(BETWEEN_BLOCKS)

    def forward(self, h):
        first = h
        for index, block in enumerate(self):
            if self.between == "skip" and index and torch.rand(()) < 0.3:  # as in LayerDrop
                continue
            h = block(h)
            if self.between == "break":
                torch._dynamo.graph_break()
            elif self.between == "scale":
                h = h.sin()
            elif self.between == "twice" and index == 1:
                h = block(h)
        return h + first if self.between == "long_skip" else h


class Model(nn.Module):
    def __init__(self, rng, depth, deep, *config):
        super().__init__(*config)
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        kinds = rng.choices(BLOCKS, k=rng.randint(1, 4))
        if depth:  # One or two kinds of block, repeated
            kinds = (kinds[:2] * depth)[:depth]
        self.blocks = Deep(deep) if deep else nn.Sequential(*map(Block, kinds))
        if rng.random() < 0.3:
            self.head.weight = self.embed.weight
        self.reduction = rng.choice(["mean", "sum"])

    def forward(self, ids, labels, weight):
        return self.fields(ids, labels, weight)["loss"]

    def fields(self, ids, labels, weight):
        hidden = self.blocks(self.embed(ids))[None]
        logits = self.head(hidden)
        loss = F.cross_entropy(logits.flatten(0, 1), labels, reduction=self.reduction)
        return {"loss": loss * weight, "logits": logits, "hidden_states": (hidden,)}


class Pretrained(Model, transformers.PreTrainedModel):
    """Its result has fields that tightfit leaves out until they are read."""

    def forward(self, ids, labels, weight):
        return CausalLMOutput(**self.fields(ids, labels, weight))


def halve(module, args, output):
    return output * 0.5


def with_gradient(block, args):
    if any(each.requires_grad for each in block.parameters()) and not args[0].requires_grad:
        return args[0].detach().requires_grad_()
    return None


def unsaved(model, batch, may_chain):
    """The names of the tensors that eager's backward would not read, which are free to change.

    A chain's first trained block also reads the weights that its input's gradient would need.
    """
    twin, saved = copy.deepcopy(model), set()
    for block in twin.blocks if may_chain and len(twin.blocks) >= 4 else ():
        block.register_forward_pre_hook(with_gradient)
    if getattr(twin.blocks, "between", None) == "skip":  # The step itself may run every block.
        twin.blocks.between = "nothing"
    note = lambda tensor: saved.add(tensor.untyped_storage()) or tensor  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        twin(*batch)
    for block in twin.blocks:
        if block.kind == "checkpoint":
            saved.update(each.untyped_storage() for each in block.state_dict().values())
    state = twin.state_dict()
    return [
        k for k, v in state.items() if v.untyped_storage() not in saved and v.is_floating_point()
    ]


def clamp(optimizer, *_):
    for each in optimizer.param_groups[0]["params"]:
        if each.grad is not None:
            each.grad.clamp_(-0.01, 0.01)


class Script:
    """One run of a seed's script: in eager, or with tightfit if the `eager` run is given."""

    def __init__(self, seed, eager=None, *, interrupts=False, **options):
        self.seed, self.eager, self.options, self.interrupts = seed, eager, options, interrupts
        self.rng = rng = random.Random(seed)
        self.extras = random.Random(f"further {seed}")
        """Draws the depth and the evaluations."""
        depth = self.extras.choice([0, 0, 0, 4, 5, 8])
        self.was_warned_of_total = self.was_warned_of_evaluation = False  # Each comes once.
        self.pairs = random.Random(f"pairs {seed}").random() < 0.15
        """True if most steps have two forwards. A budget is for one, and a total for both."""
        self.most = 0
        """The most that the job has held: its lasting tensors and the peak of any of its parts."""
        self.values, self.story, self.peaks, self.budgets = {}, [], [], []
        self.writable = eager.writable if eager else []
        self.held, self.handles = [], []
        self.optimizer = self.in_backward = None
        self.has_stepped = self.was_interrupted = False
        self.before_conflict = None
        """The values so far, once the script has done what `step_in_backward` may refuse."""
        torch.manual_seed(seed)
        is_pretrained, self.has_adapters = rng.random() < 0.5, rng.random() < 0.25
        deep = random.Random(f"deep {seed}") if seed >= FIRST_CHAIN and seed % 2 == 0 else None
        self.model = (
            Pretrained(rng, depth, deep, transformers.PreTrainedConfig())
            if is_pretrained
            else Model(rng, depth, deep)
        )
        for name in ADAPTERS[:2] if self.has_adapters else ():
            lora = peft.LoraConfig(r=2, target_modules=["linear"], init_lora_weights=False)
            with warnings.catch_warnings(action="ignore"):
                peft.inject_adapter_in_model(lora, self.model, name)
            self.model.head.bias.requires_grad_()
        self.rows, self.weight = rng.choice(ROWS), 0.7
        self.anneals = rng.random() < 0.3
        self.story += [type(self.model).__name__, [block.kind for block in self.model.blocks]]
        self.story += [f"between blocks: {self.model.blocks.between}"] if deep else []
        self.chained = 0
        """How many of its steps have run as a chain."""

    def run(self):
        rng = self.rng
        if self.eager:
            torch.compiler.reset()
            tightfit.apply(self.model, {"compile": {"compiler": "eager"}}, **self.options)
        try:
            for index in range(rng.randint(2, 4)):
                self.iterate(index)
            self.read("before the next step", "at the end")
            self.drop_optimizer()
        except Exception as error:
            if self.before_conflict is None or "step_in_backward" not in str(error):
                error.add_note(f"The script: {self.options} {self.story}")
                raise
            self.values = self.before_conflict
        return self

    def iterate(self, index):
        rng = self.rng
        actions = BEFORE_A_STEP + ADAPTERS * 3 * self.has_adapters
        action = rng.choice(actions if index else ["nothing", "nothing", "optimizer"])
        works = BEFORE_AN_UPDATE + NO_UPDATE * self.has_stepped  # Or it is a loop with no step().
        work = rng.choice(works) if rng.random() < 0.3 else "nothing"
        when, field = rng.choice(READS), rng.choice(["logits"] * 3 + ["hidden_states"])
        self.story.append(f"step {index}: {action}")
        self.change(action)
        self.read("before the next step")
        model = self.model
        if action != "accumulate" or self.optimizer:
            model.zero_grad()
        self.weight *= 0.9 if self.anneals else 1
        torch.manual_seed(self.seed + index)
        ids, labels = torch.randint(WORDS, (2, self.rows)).unbind()
        labels[: self.rows if action == "ignore" else rng.randrange(self.rows)] = -100
        batch = ids, labels, self.weight
        if not self.eager:
            self.writable.append(unsaved(model, batch, self.seed >= FIRST_CHAIN))
        count = min(rng.randint(0, 3), len(self.writable[index]))
        names, state = rng.sample(self.writable[index], count), model.state_dict(keep_vars=True)
        written = [state[k].data if rng.random() < 0.5 else state[k].detach() for k in names]
        scale = 1 / (labels != -100).sum() if model.reduction == "sum" else torch.tensor(3.0)
        scale *= torch.nan if self.optimizer and work == "skip_nan" else 1
        self.story.append(f"weight {self.weight:.2f}, writes {names}, reads {when}")
        if self.in_backward and (work != "nothing" or not scale.isfinite()):
            self.before_conflict = self.before_conflict or dict(self.values)

        is_pair = self.seed >= FIRST_CHAIN and self.pairs and self.extras.random() < 0.7
        self.story += ["two forwards"] * is_pair

        def step():
            other = getattr(other := model(*batch), "loss", other) if is_pair else 0
            result = loss = model(*batch)
            if isinstance(model, Pretrained):
                self.held.append({"index": index, "result": result, "when": when, "field": field})
                loss = result.loss
                loss = sum((x.square().mean() for x in self.read("into the loss")), loss)
            for tensor in written:
                self.unsettle()
                tensor.mul_(HALF)
            self.read("before backward")
            (loss + other if is_pair else loss).backward(scale)
            self.values[index, "loss"] = loss.detach()

        calls, error = int(10 ** rng.uniform(0, 4.5)), rng.choice([KeyboardInterrupt, MemoryError])
        if rng.random() < 0.15 and self.interrupts:
            self.interrupt(batch, calls, error)
        torch.manual_seed(self.seed + index)
        reads_inside = isinstance(model, Pretrained) and when in READS[2:4]
        self.measure(step, batch, not reads_inside and (not is_pair or "total" in self.options))
        self.read("after backward")
        if self.optimizer:
            self.within_total(lambda: self.update(work), batch)
        else:
            for name, each in model.named_parameters():
                self.values[index, name, "grad"] = copy.deepcopy(each.grad)
        self.read("after the update")
        if self.extras.random() < 0.4:
            self.evaluate(index)
        self.values |= {(index, name): each.clone() for name, each in model.state_dict().items()}
        self.held = [
            each for each in self.held if each["when"] != "never" or each["index"] == index
        ]

    def evaluate(self, index):
        extras, model = self.extras, self.model
        mode, rows = extras.choice([torch.no_grad, torch.inference_mode]), extras.choice(EVALUATED)
        reads = extras.random() < 0.3 and isinstance(model, Pretrained)
        self.story.append(f"evaluates {rows} rows under {mode.__name__}, reads logits: {reads}")
        torch.manual_seed(self.seed + index)
        batch = *torch.randint(WORDS, (2, rows)).unbind(), self.weight

        def call():
            result = model(*batch)
            self.values[index, "evaluation"] = getattr(result, "loss", result)
            if reads:
                self.values[index, "evaluated logits"] = result.logits[0, :8].clone()

        model.eval()
        with mode():
            held, _ = self.within_total(call, batch)
        model.train()
        if isinstance(budget := self.options.get("budget"), int) and held > budget and not reads:
            assert self.was_warned_of_evaluation, (held, budget)

    def change(self, action):
        rng, model = self.rng, self.model
        block = rng.choice(model.blocks)
        if action == "update" and not self.optimizer:  # An optimizer has used the gradients up.
            with torch.no_grad():
                for each in model.parameters():
                    each -= 0 if each.grad is None else 1e-3 * each.grad.nan_to_num().clamp(-1, 1)
        elif action == "hook":
            self.handles.append(block.linear.register_forward_hook(halve))
        elif action == "unhook" and self.handles:
            self.handles.pop().remove()
        elif action == "gradient_hook" and block.linear.weight.requires_grad:
            self.handles.append(block.linear.weight.register_hook(lambda g: g.clamp(-0.1, 0.1) * 2))
        elif action == "optimizer" and not self.optimizer:  # with no state, which no budget counts
            self.optimizer = torch.optim.SGD(model.parameters(), 1e-2)
            if rng.random() < 0.7 and self.eager:
                self.story.append("in backward")
                self.in_backward = tightfit.step_in_backward(self.optimizer)
        elif action == "optimizer":
            self.drop_optimizer()
        elif action == "copy":
            self.drop_optimizer()
            self.model, self.handles = copy.deepcopy(model), []
        elif action == "freeze":
            rng.choice([block, model.embed]).requires_grad_(rng.random() < 0.3)
            model.head.bias.requires_grad_()
        elif action == "resize":
            self.rows = rng.choice(ROWS)
        elif action == "float_attribute":
            block.scale *= 0.8
        elif action in ADAPTERS:
            self.unsettle()
            for each in model.blocks:
                if action != "no_adapter":
                    each.linear.set_adapter(action)
                each.linear.enable_adapters(action != "no_adapter")

    def drop_optimizer(self):
        if self.in_backward:
            self.in_backward.remove()
        if self.optimizer:
            self.optimizer.zero_grad()
        self.optimizer, self.in_backward, self.has_stepped = None, None, False

    def update(self, work):
        """Does `work` between backward and `step()`."""
        self.story.append(f"{work} before step()")
        model, optimizer = self.model, self.optimizer
        if work == "clip_norm":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        elif work == "clip_value":
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
        elif work == "clamp":
            clamp(optimizer)
        elif work == "rate":
            optimizer.param_groups[0]["lr"] *= 2
        elif work == "decay":
            self.unsettle()
            model.head.bias.data.mul_(0.5)
        elif work == "step_hook":
            optimizer.register_step_pre_hook(clamp)
        elif work == "discard":
            model.zero_grad()
        if work not in ("skip", "skip_nan"):
            optimizer.step()
            self.has_stepped = True

    def unsettle(self):
        """The model changes other than by an update, so a late read may now be refused."""
        for each in self.held:
            each["may_refuse"] = True

    def read(self, *whens):
        """Reads, and lets go of, the held results whose time has come."""
        found = []
        for each in [each for each in self.held if each["when"] in whens]:
            self.held = [other for other in self.held if other is not each]
            index, when, field = each["index"], each["when"], each["field"]
            field = "logits" if when == "into the loss" else field
            self.story.append(f"reads {field} of step {index} {when}")
            try:
                value = getattr(each["result"], field)[0]
            except RuntimeError as error:
                may_refuse = field != "logits" or each.get("may_refuse")
                if not (may_refuse and "outputs=" in str(error)):
                    raise
            else:
                self.values[index, field] = value.detach().clone()
                found.append(value)
        return found

    def interrupt(self, batch, calls, error):
        """Makes a call that `error` cuts short, after that many function calls in planning."""
        buffers = [(each, each.clone()) for each in self.model.buffers()]
        left = itertools.count(calls, -1)

        def trace(frame, *_):
            if frame.f_globals.get("__name__", "").startswith(PLANNERS) and not next(left):
                self.was_interrupted = True
                self.story.append(f"{error.__name__} in {frame.f_code.co_qualname}")
                raise error

        sys.settrace(trace)
        try:
            self.model(*batch)
        except BaseException:
            if next(left) >= 0:
                raise
        finally:
            sys.settrace(None)
        for each, before in buffers:
            each.data.copy_(before)

    def measure(self, step, batch, is_bounded):
        held, said = self.within_total(step, batch, is_bounded)
        self.peaks.append(held)
        self.chained += bool(self.eager and tightfit.report(self.model).chain)
        if self.eager and "total" not in self.options:
            self.budgets.append(limit := tightfit.report(self.model).budget)
            assert (limit is None) == (self.options["budget"] is None)
            if is_bounded and limit is not None and held > limit:
                assert "over the budget" in said, (held, limit)

    def within_total(self, work, batch, is_bounded=True):
        """Runs a part of the script. Returns its peak, and the text of its warnings."""
        model = self.model
        lasting = [*model.parameters(), *model.buffers(), *batch[:2]]
        if not self.in_backward:  # That leaves no gradient, and refuses to be asked.
            lasting += [each.grad for each in model.parameters() if each.grad is not None]
        before = sum(each.nbytes for each in lasting)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            held = peak(work)
        said = " ".join(str(each.message) for each in caught)
        self.most = max(self.most, before + held)
        self.was_warned_of_total |= "over its total" in said and "Two forwards" not in said
        self.was_warned_of_evaluation |= "without gradients may hold" in said
        if (
            is_bounded
            and not self.was_warned_of_total
            and before + held > (total := self.options.get("total", math.inf))
        ):
            assert any(words in said for words in OVERRUNS), (before, held, total)
        return held, said


@contextmanager
def no_stored_plans():
    """So that a seed does not depend on those that ran before it."""
    with (
        tempfile.TemporaryDirectory() as new,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=new),
    ):
        yield


def check(seed):
    """Raises if the seed's script goes wrong. Returns how many of its steps ran as a chain."""
    eager, rng = Script(seed).run(), random.Random(f"options {seed}")
    budget = rng.choice(["min", None, *(int(rng.uniform(0.3, 1.2) * eager.peaks[0]),) * 3])
    if isinstance(eager.model.blocks, Deep) and rng.random() < 0.8:  # A chain needs a limit.
        budget = int(rng.uniform(0.5, 1.2) * eager.peaks[0])
    options = {"dynamic": True} if rng.random() < 0.1 else {}
    kind = "total" if isinstance(budget, int) and rng.random() < 0.5 else "budget"
    if kind == "total":
        budget = int(rng.uniform(0.3, 1.1) * eager.most)
    with no_stored_plans():
        while True:
            try:
                ours = Script(seed, eager, interrupts=True, **{kind: budget}, **options).run()
                break
            except tightfit.BudgetError as error:
                if not isinstance(budget, int):
                    raise
                budget = max(error.floor, int(1.2 * budget))
    story = f"The script: {ours.options} {ours.story}"
    for key, value in ours.values.items():
        theirs = eager.values[key]
        scale = 0 if theirs is None else float(theirs.abs().nan_to_num().max())
        tolerance = {"rtol": 0, "atol": 1e-4 * scale + 1e-6, "equal_nan": True}
        said = lambda text, key=key: f"{key}: {text}\n{story}"  # noqa: E731
        torch.testing.assert_close(value, theirs, **tolerance, msg=said)
    if ours.was_interrupted and budget == "min":  # A spoiled cache shows in the floor.
        with no_stored_plans():
            calm = Script(seed, eager, budget=budget, **options).run()
        assert ours.budgets[-1] <= 1.05 * calm.budgets[-1], (ours.budgets, calm.budgets, story)
    return ours.chained


if __name__ == "__main__":
    minutes, first = map(int, [*sys.argv[1:], 0][:2])
    end, failed, chains = time.monotonic() + 60 * minutes, [], 0
    gc.set_threshold(50_000)
    for seed in itertools.count(first):
        gc.collect()
        gc.freeze()  # Each meter asks for a full collection, which would walk all of torch.
        try:
            chains += bool(check(seed))
        except Exception:
            failed.append(seed)
            last = -3 if minutes else None
            print(f"Seed {seed} fails.", traceback.format_exc(last, chain=not last), flush=True)
        if time.monotonic() >= end:
            break
    print(f"{seed + 1 - first} scripts ran, {chains} of them as chains. These failed: {failed}")
    sys.exit(bool(failed))
