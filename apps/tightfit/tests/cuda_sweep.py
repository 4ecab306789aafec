"""Seeded programs for the paths that only CUDA takes, each against eager on the same card.

    python cuda_sweep.py SECONDS [FIRST_SEED] [--kind KIND] [--compiler eager|inductor]

It needs a physical card, or the null GPU with values. A seed always gives the same program, and
0 seconds runs just that one. Each failure is printed, and the sweep goes on.
"""

import argparse
import gc
import itertools
import random
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from cards import start_cublas
from torch import nn

import tightfit

TOLERANCE = {torch.float32: 5e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Of a gradient's distance from eager's, relative to its norm."""
MASKS = "causal", "right", "left", "packed", "window", "packed right", "window right", "window left"
OTHER_MASKS = "none", "flag", "keys only", "both ways", "prefix", "holes", "bias", "cross"


class Case:
    """The choices of one seed, which it keeps for the report. `fixed` ones replace the drawn."""

    def __init__(self, seed, **fixed):
        self.random, self.chosen, self._fixed = random.Random(seed), {"seed": seed}, fixed
        torch.manual_seed(seed)
        self.kind = self.pick("kind", [k for k, (_, n) in KINDS.items() for _ in range(n)])
        self.compiler = self.pick("compiler", ["eager", "eager", "eager", "inductor"])
        self.dtype = self.pick("dtype", [torch.bfloat16, torch.float16] * 2 + [torch.float32])
        if self.dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
            self.compiler = self.chosen["compiler"] = "eager"  # Inductor has no bfloat16 there.

    def pick(self, name, options):
        drawn = self.random.choice(options)
        self.chosen[name] = self._fixed.get(name, drawn)
        return self.chosen[name]

    def spec(self, **remat):
        return {"remat": remat, "compile": {"compiler": self.compiler}}

    def real_tokens(self, mask, rows, length):
        counts = [self.random.choice([length, 1, *range(2, length, 37)]) for _ in range(rows)]
        counts[-1] = self.random.randrange(length // 3, length - 1)
        is_real = torch.arange(length) < torch.tensor(counts)[:, None]
        return is_real.flip(1) if "left" in mask else is_real | ("right" not in mask)

    def documents(self, mask, rows, length):
        rate = self.random.choice([0.003, 0.01, 0.03]) if "packed" in mask else 0
        return (torch.rand(rows, length) < rate).cumsum(1)


def assert_close(got, want, dtype):
    """A gradient that should be nearly 0, as a key's bias has, is measured against the others."""
    assert got.keys() == want.keys()
    least = 0.01 * max(each.norm() for name, each in want.items() if name != "loss")
    for name, wanted in want.items():
        error = (got[name] - wanted).norm() / wanted.norm().clamp(min=least)
        assert error <= TOLERANCE[dtype], f"{name} is off by {error:.2%}"


def gradients(model, loss):
    """With the loss, and the most bytes that the step took."""
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (value := loss()).backward()
    peak = torch.cuda.max_memory_allocated() - before
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {k: v.detach().cpu().float() for k, v in (found | {"loss": value}).items()}, peak


def compare(case, model, loss, batches, budget, **remat):
    step = tightfit.compile(loss, case.spec(**remat), budget=budget)
    for number, batch in enumerate(batches):
        given, found = [each.cuda() for each in batch], []
        for call in loss, step:
            torch.manual_seed(number)
            found.append(gradients(model, lambda call=call, given=given: call(*given)))
        (want, _), (got, peak) = found
        assert_close(got, want, case.dtype)
        limit = tightfit.report(step).budget
        assert not limit or peak <= limit, f"step {number} took {peak} bytes of {limit}"
    return tightfit.report(step)


class Attending(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.heads, self.shared = case.pick(
            "heads", [(4, 4), (4, 2), (4, 1), (8, 4), (6, 2), (1, 1)]
        )
        widths = [(n, n) for n in (8, 16, 20, 32, 40, 64, 64, 128, 160, 224, 256)] + [(48, 32)]
        self.widths = case.pick("widths", widths)
        self.layout = case.pick("layout", ["positions", "positions", "heads", "fused", "offset"])
        self.is_native = case.pick("enable_gqa", [False, False, True])
        self.fill = case.pick("fill", ["bool", "bool", "lowest", "-65504", "float32"])
        self.scale = case.pick("scale", [None, 0.2])
        self.counts = self.heads, self.shared, self.shared
        self.sides = [
            n * w for n, w in zip(self.counts, self.widths[:1] + self.widths, strict=True)
        ]
        self.parts = nn.ModuleList(nn.Linear(16, side, bias=False) for side in self.sides)
        self.out = nn.Linear(self.heads * self.widths[1], 16)

    def operands(self, x):
        if self.layout in ("fused", "offset"):
            skipped = 8 * (self.layout == "offset")
            weight = F.pad(torch.cat([each.weight for each in self.parts]), (0, 0, skipped, 0))
            parts = F.linear(x, weight)[..., skipped:].split(self.sides, -1)
        else:
            parts = [layer(x) for layer in self.parts]
        parts = [
            p.unflatten(2, (n, -1)).transpose(1, 2) for p, n in zip(parts, self.counts, strict=True)
        ]
        query, *shared = [p.contiguous() for p in parts] if self.layout == "heads" else parts
        if not self.is_native:
            sides = -1, -1, self.heads // self.shared, -1, -1
            shared = [each[:, :, None].expand(sides).flatten(1, 2) for each in shared]
        return query, *shared

    def forward(self, kind, x, target, documents, is_real, window, holes):
        query, key, value = self.operands(3 * x)
        at = torch.arange(x.size(1), device=x.device)
        behind = at[:, None] - at
        mask = is_real[:, None, None, :] & (documents[:, None, :, None] == documents[:, None, None])
        if kind == "prefix":
            mask = mask & ((behind >= 0) | (at < window))
        elif kind == "holes":
            mask = mask & (behind >= 0) & (holes | (behind == 0))
        elif kind == "keys only":
            mask = is_real[:, None, None, :]
        elif kind == "cross":
            key, value, mask = key[:, :, 40:], value[:, :, 40:], mask[..., 40:]
        elif kind != "both ways":
            mask = mask & (behind >= 0) & (behind < window)
        if kind == "bias":
            slopes = torch.arange(self.heads, device=x.device)[:, None, None] / 64
            mask = torch.where(mask, -slopes * behind, -torch.inf).to(x.dtype)
        elif self.fill != "bool":
            # A query that sees no key has no one value under a finite fill: each kernel differs.
            mask = mask | ~mask.any(-1, keepdim=True) if self.fill != "-65504" else mask
            takes_wider = self.fill == "float32" and self.has_cudnn
            dtype = torch.float32 if takes_wider else x.dtype
            lowest = -65504 if self.fill == "-65504" else torch.finfo(dtype).min
            mask = torch.where(mask, 0, lowest).to(dtype)
        mixed = F.scaled_dot_product_attention(
            *(query, key, value, None if kind in ("none", "flag") else mask),
            is_causal=kind == "flag",
            scale=self.scale,
            enable_gqa=self.is_native,
        )
        return (self.out(mixed.transpose(1, 2).flatten(2)) - target).float().square().sum() / 64


def attention(case):
    """Padded queries count too, since a script may read them."""
    model = Attending(case).to("cuda", case.dtype)
    model.has_cudnn = torch.cuda.get_device_capability() >= (9, 0) and model.widths == (64, 64)
    kind, rows = case.pick("mask", [*OTHER_MASKS, *["usual"] * 12]), case.pick("rows", [1, 2, 3])
    length, is_dynamic = case.pick("length", [512, 520, 577, 701]), case.pick("dynamic", [0, 0, 1])
    usual = ["right", "packed", "left"] if kind in OTHER_MASKS else MASKS

    def batch(mask, length):
        window = case.random.choice([64, 100, 300]) if "window" in mask or kind == "prefix" else 999
        return (
            *torch.randn(2, rows, length, 16).to(case.dtype),
            case.documents(mask, rows, length),
            case.real_tokens(mask, rows, length),
            torch.tensor(window),
            torch.rand(length) < 0.7,
        )

    masks = case.pick("batches", [case.random.sample(usual, 3)])
    batches = [batch(mask, length + 19 * i * is_dynamic) for i, mask in enumerate(masks)]
    budget = case.pick("budget", [None, "min", "min"])
    compare(case, model, lambda *given: model(kind, *given), batches, budget)


def tiles(case):
    """MLPs and a loss head, whose weights' gradients grow a tile at a time."""
    width, words = case.pick("width", [32, 72]), case.pick("words", [1000, 2048])
    parts = {"table": nn.Embedding(words, width), "norm": nn.LayerNorm(width)}
    parts |= {"up": nn.Linear(width, 12 * width), "down": nn.Linear(6 * width, width)}
    model = nn.ModuleDict(parts | {"head": nn.Linear(width, words, case.pick("bias", [0, 1]))})
    if case.pick("tied", [False, True]):
        model.head.weight = model.table.weight = nn.Parameter(model.table.weight.detach() / 8)
    is_mixed = case.pick("autocast", [False, True]) and case.dtype != torch.float32
    model.to("cuda", torch.float32 if is_mixed else case.dtype)
    cap, smoothing = case.pick("cap", [None, 5.0]), case.pick("smoothing", [0.0, 0.1])

    def loss(ids, labels):
        with torch.autocast("cuda", case.dtype) if is_mixed else nullcontext():
            x = model.table(ids)
            gate, up = model.up(model.norm(x)).chunk(2, -1)
            logits = model.head(x + model.down(F.silu(gate) * up)).float()
        logits = (logits / cap).tanh() * cap if cap else logits
        return 256 * F.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), label_smoothing=smoothing
        )

    ids, labels = torch.randint(words, (2, 2, case.pick("length", [512, 777, 1031])))
    batch = ids, labels.masked_fill(torch.rand(ids.shape) < 0.2, -100)
    compare(case, model, loss, [batch], "min")


def replay(case):
    """The loss is linear in each weight, so weight times gradient is the loss, for any one draw."""
    count, noise = 6, case.pick("noise", ["dropout", "uniform", "attention"])
    model = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(count))
    for layer in model:
        nn.init.normal_(layer.weight, std=0.18)
    model.to("cuda", case.dtype)

    def noisy(x, fixed):
        if noise == "attention":
            operands = (each.view(2, -1, 2, 32).transpose(1, 2) for each in (fixed, fixed, x))
            made = F.scaled_dot_product_attention(*operands, dropout_p=0.3, is_causal=True)
            return made.transpose(1, 2).reshape(x.shape)
        return F.dropout(x, 0.3) if noise == "dropout" else x * (0.5 + torch.rand_like(x))

    def loss(fixed):
        x = fixed
        for layer in model:
            x = noisy(layer(x), fixed).relu()
        return x.float().sum() / 64

    given = torch.randn(case.pick("length", [512, 1030]), 64).to("cuda", case.dtype)
    step = tightfit.compile(loss, case.spec(), budget="min")
    losses = set()
    for _ in range(2):
        found, _ = gradients(model, lambda: step(given))
        losses.add(want := found.pop("loss").item())
        for name, weight in model.named_parameters():
            got = (found[name] * weight.detach().cpu()).sum().item()
            assert abs(got - want) <= TOLERANCE[case.dtype] / 4 * want, f"{name}: {got} for {want}"
    assert len(losses) == 2
    if case.compiler == "eager":  # Inductor, and dropout in tiles, draw other numbers.
        compare(case, model, loss, [[given]] * 2, "min", tile=False)


def offload(case):
    layers = (nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.Tanh()) for _ in range(8))
    model, is_turned = nn.ModuleList(layers).to("cuda", case.dtype), case.pick("turned", [0, 1])

    def loss(x):
        for layer in model:
            x = x + (layer(x.transpose(0, 1)).transpose(0, 1) if is_turned else layer(x))
        return x.float().square().sum() / 4096

    given = torch.randn(2, 4, case.pick("length", [1024, 1111]), 128).to(case.dtype)
    remat = {"offload": "auto", "tile": False, "max_recompute": 1}
    report = compare(case, model, loss, given[:, None], "min", **remat)
    assert report.graphs[0].offload.parked_bytes


def _language_model(case, family):
    from pretrained import language_model

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "initializer_range": 0.08, "use_cache": False}
    sizes |= {"head_dim": case.pick("head_dim", [16, 64, 256])} if family != "gpt2" else {}
    sizes |= {"sliding_window": 200} if family in ("mistral", "gemma3_text") else {}
    sizes |= (
        dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0) if family == "gpt2" else {}
    )
    return language_model(family, **sizes).to(case.dtype)


def _train_on_rows(case, model, dtype=None):
    from pretrained import tokens

    mask = case.pick("mask", ["causal", "right", "left", "packed"])
    rows, length = case.pick("rows", [1, 2]), case.pick("length", [520, 640])
    ids, is_real = tokens(rows, length), case.real_tokens(mask, rows, length)
    starts = case.documents(mask, rows, length).diff(prepend=torch.zeros(rows, 1)) > 0
    positions = torch.arange(length) - (starts * torch.arange(length)).cummax(1).values
    name, given = (
        ("position_ids", positions) if mask == "packed" else ("attention_mask", is_real.long())
    )

    def loss(ids, labels, given):
        with torch.autocast("cuda", dtype) if dtype else nullcontext():
            return 64 * model(input_ids=ids, labels=labels, **{name: given}).loss

    batch = ids, ids.masked_fill(~is_real, -100), given
    compare(case, model, loss, [batch], case.pick("budget", [None, "min", "min"]))


def language(case):
    families = ["llama", "phi3", "mistral", "qwen3", "gemma", "gemma3_text", "gpt2"]
    model = _language_model(case, case.pick("family", families)).cuda()
    is_mixed = case.pick("autocast", [False, False, True]) and case.dtype != torch.float32
    _train_on_rows(case, model.float() if is_mixed else model, case.dtype if is_mixed else None)


def _lora(**settings):
    import peft

    return peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)


def four_bit(case):
    import peft
    import transformers

    model = _language_model(case, "llama")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=case.pick("type", ["nf4", "fp4"]),
        bnb_4bit_use_double_quant=case.pick("double", [False, True]),
        bnb_4bit_compute_dtype=case.dtype,
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = type(model).from_pretrained(
            folder, quantization_config=config, device_map=0, dtype=case.dtype, use_kernels=False
        )
    _train_on_rows(case, peft.get_peft_model(model, _lora()).train())


def trl_head(case):
    """SFTTrainer with its defaults, which take the loss in a Triton kernel of its own."""
    import datasets
    import transformers
    import trl
    from pretrained import tokenizer, tokens

    class Keeping(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            trained = (pair for pair in model.named_parameters() if pair[1].requires_grad)
            found.append({name: p.grad.cpu().float() for name, p in trained})

    found, has_lora = [], case.pick("lora", [False, True])
    lengths = case.pick("lengths", [[520, 300], [100, 600]])
    rows = [{"input_ids": tokens(length, seed=length)} for length in lengths]
    is_mixed = case.dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (8, 0)
    choices = case.random.getstate()
    for is_ours in False, True:
        case.random.setstate(choices)
        model = _language_model(case, "llama")
        model = (model if is_mixed else model.float()).cuda()
        if is_ours:
            tightfit.apply(model, case.spec(), budget="min")
        with tempfile.TemporaryDirectory() as folder:
            config = trl.SFTConfig(
                folder, max_steps=1, save_strategy="no", bf16=is_mixed, disable_tqdm=True
            )
            config._n_gpu = 1  # Or Trainer would use DataParallel on a machine with two.
            trainer = trl.SFTTrainer(
                model,
                config,
                train_dataset=datasets.Dataset.from_list(rows),
                processing_class=tokenizer(),
                peft_config=_lora(task_type="CAUSAL_LM") if has_lora else None,
                callbacks=[Keeping()],
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
    assert tightfit.report(model).graphs
    assert_close(found[1], found[0], torch.bfloat16 if is_mixed else torch.float32)


KINDS = {
    "attention": (attention, 10),
    "language": (language, 3),
    "tiles": (tiles, 2),
    "replay": (replay, 2),
    "offload": (offload, 1),
    "four_bit": (four_bit, 1),
    "trl_head": (trl_head, 1),
}
"""Each kind of program, and how often it is drawn."""


def check(case):
    torch.compiler.reset()
    gc.collect()  # Or an earlier program's tensors could be freed in a step, and hide its peak.
    KINDS[case.kind][0](case)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--kind", choices=KINDS)
    parser.add_argument("--compiler", choices=["eager", "inductor"])
    options = parser.parse_args()
    fixed = {name: vars(options)[name] for name in ("kind", "compiler") if vars(options)[name]}
    start_cublas()
    end, failed = time.monotonic() + options.seconds, []
    for seed in itertools.count(options.first_seed):
        case, start = Case(seed, **fixed), time.monotonic()
        try:
            check(case)
        except Exception:
            failed.append(seed)
            traceback.print_exc(limit=-6, file=sys.stdout)
        word = "FAILED" if seed in failed else "ok"
        print(f"{word} {time.monotonic() - start:.0f} s {case.chosen}", flush=True)
        if time.monotonic() > end:
            break
    print(f"{len(failed)} of {seed - options.first_seed + 1} programs failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
