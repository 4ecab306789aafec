"""Tensor and sequence parallelism. Each function runs on both ranks at once."""

import contextlib
import tempfile

import pytest
import torch
import transformers as tf
from sharding import MIB, NOISE, mesh, on_each_rank, spec
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.distributed import DistributedConfig

import tightfit
from tightfit_measure import heap_peak
from tightfit_remat import ScheduleError

LENGTH = 512
_LAUNCHES = "_c10d_functional::all_", "_c10d_functional::reduce_"
TILE = 128 * 1024
"""Gloo's thread may still hold the last tile's gather when the next begins."""


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _assert_alike(model, eager, losses, tolerance=1e-5):
    """Compares the losses and this rank's gradients, and clears those."""
    torch.testing.assert_close(*map(_local, losses), rtol=tolerance, atol=0)
    for (name, ours), theirs in zip(model.named_parameters(), eager.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert getattr(ours.grad, "placements", ()) == getattr(theirs.grad, "placements", ())
            got, wanted = _local(ours.grad), _local(theirs.grad)
            assert (got - wanted).abs().max() <= tolerance * wanted.abs().max(), name
        ours.grad = theirs.grad = None


def _collectives(run):
    """The name of each collective, in order, with its operand's number of elements."""
    with profile(record_shapes=True) as recording:
        run()
    found = (each for each in recording.events() if each.name.startswith(_LAUNCHES))
    return [(each.name.split("::")[1], torch.Size(each.input_shapes[0]).numel()) for each in found]


class Head(nn.Module):
    """A layer, and a head that is split by columns."""

    def __init__(self, vocabulary, bias=False, is_frozen=False, dtype=None, is_gathered=True):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.head = nn.Linear(64, 64), nn.Linear(64, vocabulary, bias)
        self.to(dtype)
        style = {"output_layouts": Replicate()} if is_gathered else {"use_local_output": False}
        parallelize_module(self.head, mesh(), ColwiseParallel(**style))
        self.head.requires_grad_(not is_frozen)

    def logits(self, x):
        return self.head(self.layer(x).tanh()).float()

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.logits(x).flatten(0, 1), labels.flatten())


class PerToken(Head):
    """Its backward is not linear in one scalar, so it has to gather the logits again."""

    def forward(self, x, labels):
        picked = self.logits(x)[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].abs())
        return picked.mean((1, 2)).sigmoid().sum()


class Distilled(Head):
    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        self.teacher = Head(vocabulary, bias=True, is_frozen=True).head

    def forward(self, x, _):
        return -(self.teacher(x).softmax(-1) * self.logits(x).log_softmax(-1)).sum(-1).mean()


class Returning(Head):
    def __init__(self, vocabulary, cap):
        super().__init__(vocabulary, bias=True)
        self.cap = cap

    def forward(self, x, labels):
        logits = self.logits(x)
        logits = (logits / self.cap).tanh() * self.cap if self.cap else logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def _rows(length, dtype=None):
    labels = torch.randint(2000, (2, length))
    labels[0, ::3] = -100
    return torch.randn(2, length, 64, dtype=dtype), labels


def _train(model, eager, batch, tolerance=1e-5):
    losses = [each(*batch) for each in (model, eager)]
    for loss in losses:
        (3 * loss).backward()
    _assert_alike(model, eager, losses, tolerance)


def _step_peak(model, batch):
    """The lower of two readings, since now and then Python grows a table of its own."""

    def step():
        model(*batch).backward()
        model.zero_grad()

    return min(heap_peak(step).peak for _ in range(2))


def _is_tiled(rank, make, compiler="eager", dtype=None, tolerance=1e-5):
    """One rank has no budget and the other the least, and still they run the same gathers."""
    torch.compiler.reset()
    model, eager, batch = make(), make(), _rows(251, dtype)
    tightfit.apply(model, spec(compiler, budget=[None, "min"][rank]))
    _train(model, eager, batch, tolerance)
    logits, predicted = 2 * 251 * model.head.out_features * 4, tightfit.report(model).predicted_peak
    peak = _step_peak(model, batch)
    ours, theirs = on_each_rank(_collectives(lambda: model(*batch).backward()))
    assert ours == theirs
    assert peak <= predicted + NOISE + TILE < logits, (peak, predicted)


def a_split_head_is_tiled_alike_at_any_budget(rank):
    _is_tiled(rank, lambda: Head(4099, bias=True))


def so_is_a_frozen_one(rank):
    _is_tiled(rank, lambda: Head(4096, is_frozen=True))


def so_is_one_in_16_bits(rank):
    dtype = torch.bfloat16
    _is_tiled(rank, lambda: Head(8191, dtype=dtype), dtype=dtype, tolerance=2e-2)


def so_is_a_loss_for_each_token(rank):
    _is_tiled(rank, lambda: PerToken(4099))


def so_are_a_teacher_and_a_student(rank):
    _is_tiled(rank, lambda: Distilled(4099))


def returned_logits_have_their_gradient_too(rank):
    for cap in None, 30.0:
        torch.compiler.reset()
        (model, eager), batch = (Returning(4096, cap) for _ in range(2)), _rows(251)
        tightfit.apply(model, spec(budget=[None, "min"][rank]))
        for weight in 0.0, 0.5:
            results = [each(*batch) for each in (model, eager)]
            torch.testing.assert_close(*results)
            for loss, logits in results:
                (loss + weight * logits.square().mean() if weight else loss).backward()
            _assert_alike(model, eager, [loss for loss, _ in results])
        assert tightfit.report(model).predicted_peak < 3 * logits.nbytes


def inductor_compiles_the_gather_in_a_tile(rank):
    _is_tiled(rank, lambda: Head(4099, bias=True), "inductor")


def the_graph_tree_runtime_does_not_record_it(rank):
    model, eager = Head(4096), Head(4096)
    tightfit.apply(model, spec(budget=[None, "min"][rank]) | {"runtime": {"kind": "graph_tree"}})
    with pytest.warns(match="runs uncaptured"):
        _train(model, eager, _rows(100))
    for _ in range(2):
        _train(model, eager, _rows(100))


def ranks_may_trace_at_different_lengths(rank):
    model, eager = Head(4099), Head(4099)
    tightfit.apply(model, spec(budget=["1GiB", "min"][rank]))
    for step, length in enumerate([100, 150, 5, 333, 100]):
        if rank and step >= 3:  # It then has a static graph, and the other a symbolic one.
            torch.compiler.reset()
        _train(model, eager, _rows(length))


def an_evaluation_is_tiled_alike_too(rank):
    model, eager, batch = Head(4099), Head(4099), _rows(251)
    tightfit.apply(model, spec(budget=[None, "4MiB"][rank]))
    with torch.no_grad():
        torch.testing.assert_close(model(*batch), eager(*batch))
        assert min(heap_peak(lambda: model(*batch)).peak for _ in range(2)) <= 4 * MIB


def a_head_that_only_one_rank_tiles_is_an_error_on_both(rank):
    model = Head(4096)

    def step(x, labels):
        logits = model.logits(x)
        return (logits.cumsum(1) if rank else logits).logsumexp(-1).mean()

    with pytest.raises(ScheduleError, match="Ranks 0 and 1 disagree"):
        tightfit.compile(step, spec())(*_rows(100))


def a_rank_that_cannot_fit_its_head_stops_the_other(rank):
    step = tightfit.compile(Head(4096), spec(budget=["1GiB", "100KiB"][rank]))
    with pytest.raises(tightfit.BudgetError, match=["Rank 1 cannot fit", "the budget is"][rank]):
        step(*_rows(100))


def loss_parallel_keeps_eagers_gradients(rank):
    model, eager, batch = Head(4096, is_gathered=False), Head(4096, is_gathered=False), _rows(251)
    tightfit.apply(model, spec(budget=[None, "min"][rank]))
    with loss_parallel():
        _train(model, eager, batch)
        peak = _step_peak(model, batch)
    assert peak <= tightfit.report(model).predicted_peak + NOISE


def _llama(**settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "vocab_size": 2048}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = tf.LlamaConfig(use_cache=False, **sizes | settings)
    return tf.LlamaForCausalLM(config).train()


def _with_tp_plan(**settings):
    with tempfile.TemporaryDirectory() as folder:
        (whole := _llama(**settings)).config.save_pretrained(folder)
        torch.save(whole.state_dict(), f"{folder}/pytorch_model.bin")
        config = DistributedConfig(tp_size=2)
        model = tf.LlamaForCausalLM.from_pretrained(folder, distributed_config=config)
    for parameter in model.parameters():  # On a CPU each shard is a view of the whole file.
        local = getattr(parameter, "_local_tensor", parameter)
        local.data = local.data.clone()
    return model.train()


def _with_sequence_parallelism(**settings):
    """The norms and the residuals have half of the positions on each rank."""
    halves, whole = Shard(1), Replicate()
    gathers = {"input_kwarg_layouts": {"hidden_states": halves}, "use_local_output": True}
    gathers["desired_input_kwarg_layouts"] = {"hidden_states": whole}
    plan = {
        "model.layers.0": PrepareModuleInput(
            input_layouts=whole, desired_input_layouts=halves, use_local_output=True
        ),
        "model.layers.*.*_layernorm": SequenceParallel(use_local_output=True),
        "model.layers.*.self_attn": PrepareModuleInput(**gathers),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=halves),
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=halves, desired_input_layouts=whole),
        "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(output_layouts=halves),
        "model.norm": SequenceParallel(use_local_output=True),
        "lm_head": ColwiseParallel(input_layouts=halves, output_layouts=whole),
    }
    return parallelize_module(_llama(**settings), mesh(), plan)


class OpByOp(TorchDispatchMode):
    """Brings the ops of an eager backward into Python, where the meter sees them."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return NotImplemented if DTensor in types else func(*args, **kwargs or {})


class Job:
    """A model with its optimizer and one batch."""

    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), foreach=False)
        seeded = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(model.config.vocab_size, (2, LENGTH), generator=seeded)

    def backward(self):
        result = self.model(input_ids=self.tokens, labels=self.tokens)
        result.loss.backward()
        return result.loss.detach()

    def iterate(self):
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def local_bytes(self):
        """Of the parameters, and of the optimizer's state."""
        states = [value for each in self.optimizer.state.values() for value in each.values()]
        return [sum(_local(x).nbytes for x in each) for each in (self.model.parameters(), states)]

    def peak(self, is_eager=False):
        self.iterate()
        self.iterate()
        with OpByOp() if is_eager else contextlib.nullcontext():
            return heap_peak(self.iterate).peak + sum(self.local_bytes())


def _keeps_its_total(rank, make, share, **options):
    """Rank 0 has ample memory, and rank 1 a `share` of what plain checkpointing takes."""
    (checkpointed := make()).activation_checkpointing_enable()
    total = int([2, share][rank] * Job(checkpointed).peak(is_eager=True))
    ours, eager = Job(make()), Job(make())
    tightfit.apply(ours.model, spec(), total=total, optimizer=ours.optimizer, **options)
    _assert_alike(ours.model, eager.model, [ours.backward(), eager.backward()], 1e-4)
    peaks, report = on_each_rank(ours.peak()), tightfit.report(ours.model)
    assert peaks[rank] <= total + NOISE + TILE, (peaks, total)
    assert peaks[1] < peaks[0]
    counted = report.footprint.parameters, report.footprint.state
    assert counted == pytest.approx(ours.local_bytes(), rel=0.01)


def transformers_tp_plan_keeps_its_total(rank):
    _keeps_its_total(rank, _with_tp_plan, 1)


def without_its_logits_it_needs_less_than_checkpointing(rank):
    _keeps_its_total(rank, lambda: _with_tp_plan(tie_word_embeddings=True), 0.55, outputs=["loss"])


def sequence_parallelism_keeps_its_total(rank):
    _keeps_its_total(rank, _with_sequence_parallelism, 0.55, outputs=["loss"])


def the_models_own_checkpoints_repeat_their_collectives(rank):
    """With small logits, keeping what the collectives give would take more than checkpointing."""
    ours, eager = (Job(_with_sequence_parallelism(vocab_size=256)) for _ in range(2))
    for each in ours, eager:
        each.model.activation_checkpointing_enable()
    tightfit.apply(ours.model, spec(budget=["1GiB", "min"][rank]))
    _assert_alike(ours.model, eager.model, [ours.backward(), eager.backward()], 1e-4)
    peak, checkpointed = ours.peak(), eager.peak(is_eager=True)
    one, other = on_each_rank(_collectives(ours.backward))
    assert one == other
    assert rank == 0 or peak < checkpointed


class Mixing(nn.Module):
    """A layer whose result depends on the other rank's, through code that Dynamo may not enter."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    @torch.compiler.disable
    def forward(self, x):
        total = all_reduce(x.detach().square().mean(), "sum", mesh()).clone()
        return self.layer(x * total.sin()) + all_reduce(total, "sum", mesh())


def uncompiled_blocks_repeat_their_collectives_on_every_rank(rank):
    ours, eager = (Job(_llama(vocab_size=256)) for _ in range(2))
    for layer in *ours.model.model.layers, *eager.model.model.layers:
        layer.mlp = Mixing(layer.mlp)
    tightfit.apply(ours.model, spec(budget=["1GiB", "min"][rank]))
    for length in 64, 64, [64, 96][rank]:  # At the last, only one rank measures its blocks anew.
        ours.tokens = eager.tokens = torch.randint(256, (2, length))
        _assert_alike(ours.model, eager.model, [ours.backward(), eager.backward()], 1e-4)
    one, other = on_each_rank(_collectives(ours.backward))
    assert one == other
    assert len(tightfit.report(ours.model).chain) >= 4


def inductor_compiles_the_tp_plan(rank):
    ours, eager = (Job(_with_tp_plan(num_hidden_layers=1)) for _ in range(2))
    total = [64, 48][rank] * MIB
    tightfit.apply(ours.model, total=total, optimizer=ours.optimizer)
    _assert_alike(ours.model, eager.model, [ours.backward(), eager.backward()], 1e-4)
    assert ours.peak() <= tightfit.report(ours.model).device_peak + NOISE + TILE <= total
