"""Memory under DDP and FSDP2, as rank 0 of a fake group. `one_line_checks` has the values."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
from sharded_models import ATEN, batch, collectives, llama, sharded
from torch._dynamo.utils import counters
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import tightfit
import tightfit_measure as measure

WIDE = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 4096, "use_cache": False}
MIXED = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
HALF = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}


@pytest.fixture(autouse=True)
def one_of_eight(fresh):
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield
    dist.destroy_process_group()


def replicated(model, **settings):
    wrapped = DistributedDataParallel(model, **settings)
    wrapped.register_comm_hook(None, noop_hook)  # The fake group gives DDP no result.
    return wrapped


class Mean(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x).mean()


def prefetching(model):
    layers = list(sharded(model).model.layers)
    for i, layer in enumerate(layers):
        layer.set_modules_to_forward_prefetch(layers[i + 1 : i + 3])
        layer.set_modules_to_backward_prefetch(layers[max(i - 2, 0) : i][::-1])
    return model


JOBS = {
    "fsdp": ({}, sharded, 1),
    "ddp": ({}, replicated, 2),
    "fsdp without sync": ({}, lambda x: sharded(x, **MIXED), 3),
    "fsdp in half precision": ({}, lambda x: sharded(x, "root", **HALF), 1),
    "fsdp with tied weights": ({"tie_word_embeddings": True}, sharded, 1),
    "fsdp with lora": ({"lora": True}, lambda x: sharded(x, "alone"), 1),
    "fsdp that stays gathered": ({}, lambda x: sharded(x, reshard_after_forward=False), 1),
    "fsdp with prefetching": ({}, prefetching, 1),
    "hsdp": ({}, lambda x: sharded(x, shape=(2, 4), **MIXED), 1),
    "ddp with bucket views": ({}, lambda x: replicated(x, gradient_as_bucket_view=True), 1),
    "ddp that finds unused": ({}, lambda x: replicated(x, find_unused_parameters=True), 1),
}


def syncing(model, is_wanted):
    if isinstance(model, DistributedDataParallel):
        return contextlib.nullcontext() if is_wanted else model.no_sync()
    model.set_requires_gradient_sync(is_wanted)
    return contextlib.nullcontext()


def job_peak(name, total):
    """Returns all that two updates hold, with the weights."""
    sizes, wrap, micro_batches = JOBS[name]
    model = wrap(llama(**WIDE | sizes))
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, given = torch.optim.AdamW(trained, foreach=False), batch(256)
    tightfit.apply(model, ATEN, total=total, optimizer=optimizer)

    def train():
        for _ in range(2):
            for left in reversed(range(micro_batches)):
                with syncing(model, not left):
                    model(**given).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    if not isinstance(model, DistributedDataParallel):
        return sum(each.to_local().nbytes for each in model.parameters()) + measure.peak(train)
    # DDP makes its buckets anew in the second step, unless it looks for unused parameters.
    copies = 1 + model.find_unused_parameters
    return copies * sum(each.nbytes for each in model.parameters()) + measure.peak(train)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", JOBS)
def test_the_total_that_a_refusal_names_holds_and_is_nearly_used(name):
    total = 2**20
    for _ in range(8):
        try:
            peak = job_peak(name, total)
            break
        except tightfit.BudgetError as error:
            total = error.floor
        gc.collect()
    assert 0.9 * total <= peak <= total


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("wrap", [sharded, replicated, lambda x: sharded(x, "alone")])
def test_blocks_are_traced_once_and_unread_logits_never_exist(wrap):
    model, given = llama(vocab_size=8192), batch(1024)
    tightfit.apply(model, ATEN, budget="12MiB")
    model = wrap(model)
    counters.clear()
    for _ in range(2):
        assert measure.peak(lambda: model(**given).loss.backward()) < 1024 * 8192 * 4 / 2
        model.zero_grad()
    assert counters["stats"]["unique_graphs"] == 2
    assert len(tightfit.report(model).chain) == 5


@pytest.mark.slow
def test_under_ddp_the_whole_graph_takes_over_from_a_chain_that_does_not_fit():
    layers = (torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh()) for _ in range(8))
    model, x = Mean(*layers), torch.randn(512, 32)
    tightfit.apply(model, ATEN, budget=6 * x.nbytes)
    wrapped = replicated(model)
    wrapped(x).backward()
    assert not tightfit.report(wrapped).chain
    assert tightfit.report(wrapped).predicted_peak <= 6 * x.nbytes


def test_blocks_stay_gathered_only_with_room_to_spare():
    def gathers(**limit):
        model = sharded(llama())
        if limit:
            tightfit.apply(model, ATEN, **limit)
        for _ in range(3):
            issued = collectives(lambda: model(**batch(16)).loss.backward())
            model.zero_grad()
        return sum("gather" in name for name in issued)

    assert gathers(budget="1GiB") == gathers() == gathers(total="1GiB") + 4


def test_a_refusal_names_the_gradients_that_no_sync_keeps_whole():
    model = sharded(llama(**WIDE))
    tightfit.apply(model, ATEN, total="26MiB", optimizer=torch.optim.SGD(model.parameters()))
    model.set_requires_gradient_sync(False)
    with pytest.raises(tightfit.BudgetError, match="Without gradient sync"):
        model(**batch(16))
    model.set_requires_gradient_sync(True)
    model(**batch(16)).loss.backward()
    loss = model(**batch(16)).loss
    model.set_requires_gradient_sync(False)
    with pytest.raises(tightfit.BudgetError, match="changed after the forward"):
        loss.backward()


def test_a_tensor_of_a_failed_step_does_not_read_weights_that_are_gone():
    def fail(_, __, logits):
        held.append(logits)
        raise KeyboardInterrupt

    model, held = sharded(llama()), []
    model.lm_head.register_forward_hook(fail)
    tightfit.apply(model, ATEN, budget="1GiB")
    with pytest.raises(KeyboardInterrupt):
        model(**batch(16))
    with pytest.raises(RuntimeError, match="never computed"):
        repr(held[0])
