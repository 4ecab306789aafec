"""`tightfit.apply` under DDP and FSDP2, beside the plain script. Each runs on both ranks."""

import pytest
import torch
from sharded_models import ATEN, batch, collectives, llama, sharded
from sharding import mesh, on_each_rank
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import T5Config, T5ForConditionalGeneration

import tightfit

UNEVEN = {"hidden_size": 20, "intermediate_size": 33, "vocab_size": 513}


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _plain_step(model, given):
    (loss := model(**given).loss).backward()
    return loss.detach()


def _train(model, rank, step, lengths):
    """Returns what each step gave, and the weights in the end."""
    optimizer, found = torch.optim.SGD(model.parameters(), 0.5), []
    for seed, length in enumerate(lengths):
        found.append(step(model, batch(length + 7 * rank, 2 * seed + rank)))
        optimizer.step()
        optimizer.zero_grad()
    return found, [_local(each) for each in model.state_dict().values()]


def _compare(rank, make, step=_plain_step, spec=ATEN, lengths=(40, 40, 24), **limit):
    plain, model = make(), make()
    tightfit.apply(model, spec, **limit or {"total": "1GiB"})
    expected = _train(plain, rank, step, lengths)
    torch.testing.assert_close(_train(model, rank, step, lengths), expected, rtol=1e-3, atol=1e-5)
    assert tightfit.report(model).chain
    return model, plain


def ranks_with_unlike_budgets_gather_alike(rank):
    make = lambda: sharded(llama(num_hidden_layers=8, **UNEVEN))  # noqa: E731
    model, plain = _compare(rank, make, lengths=(400, 400), budget=("min", "1GiB")[rank])
    inputs = {link.input for link in tightfit.report(model).chain}
    assert ("rebuilt" in inputs) == (rank == 0)
    ours, theirs = (collectives(lambda x=x: _plain_step(x, batch(400))) for x in (model, plain))
    assert ours == theirs


def one_rank_may_rebuild_inputs_in_a_second_backward(rank):
    def step(model, given):
        losses = [model(**given).loss for _ in range(2)]
        losses[0].backward(retain_graph=True)
        for loss in losses:
            loss.backward()
        return losses[0].detach()

    make = lambda: sharded(llama(num_hidden_layers=8))  # noqa: E731
    model, _ = _compare(rank, make, step, lengths=(400,), budget=("min", "1GiB")[rank])
    assert ("rebuilt" in {link.input for link in tightfit.report(model).chain}) == (rank == 0)


def a_refusal_on_one_rank_reaches_both_and_the_job_goes_on(rank):
    def step(model, given):
        if any(hasattr(each, "_tightfit_applied") for each in model.modules()):
            with pytest.raises(
                tightfit.BudgetError, match=("On rank 1, this job", "^This job")[rank]
            ):
                model(**batch((16, 4096)[rank]))
        return _plain_step(model, given)

    for wrap in sharded, DistributedDataParallel:
        _compare(rank, lambda wrap=wrap: wrap(llama()), step, lengths=(16, 16), total="2MiB")


def every_grouping_of_the_head_is_right(rank):
    _compare(rank, lambda: sharded(llama(tie_word_embeddings=True)))
    _compare(rank, lambda: sharded(llama(lora=True), "alone"))
    _compare(rank, lambda: sharded(llama(), "root", shape=(2, 1)))


def it_is_right_with_inductor(rank):
    _compare(rank, lambda: sharded(llama(**UNEVEN)), spec=None)


def a_block_that_stays_gathered_shows_its_shards_and_is_never_stale(rank):
    def step(model, given):
        for is_skipped in (False, False, True):
            loss = model(**given).loss
            assert all(isinstance(x, DTensor) for x in model.model.layers.parameters())
            if not is_skipped:
                model.model.layers.zero_grad()
                loss.backward()
        model.reshard()
        return loss.detach()

    _compare(rank, lambda: sharded(llama(), "alone"), step)


def ranks_keep_as_many_blocks_gathered_as_the_fullest_can(rank):
    model, _ = _compare(rank, lambda: sharded(llama()), total=("1GiB", "1200KiB")[rank])
    counts = on_each_rank(len(collectives(lambda: _plain_step(model, batch(24)))))
    assert counts[0] == counts[1]


def one_rank_may_read_the_logits_alone(rank):
    def step(model, given):
        result, other = model(**given), model(**given)
        early = result.logits.detach() if rank == 0 and len(given["labels"][0]) == 24 else None
        (result.loss + other.loss).backward()
        late = other.logits.detach() if rank == 1 else None
        with torch.no_grad():
            result = model(**given)
            evaluated = result.logits if rank == 0 else result.loss
        getattr(model, "reshard", list)()
        return early, late, evaluated

    _compare(rank, lambda: sharded(llama(lora=True), "alone"), step)
    _compare(rank, lambda: sharded(llama(), "alone"), step)
    _compare(rank, lambda: DistributedDataParallel(llama(), find_unused_parameters=True), step)


def a_loss_from_late_logits_alone_has_its_gradients(rank):
    def step(model, given):
        (loss := model(**given).logits.square().mean()).backward()
        return loss.detach()

    _compare(rank, lambda: sharded(llama(), "alone"), step)
    _compare(rank, lambda: sharded(llama()), step)
    _compare(rank, lambda: DistributedDataParallel(llama(), find_unused_parameters=True), step)


def a_function_may_call_a_sharded_reference_model_and_backward(rank):
    def train(compile_step):
        model, reference = sharded(llama(), "alone"), sharded(llama().requires_grad_(False))

        def step(given):
            with torch.no_grad():
                wanted = reference(**given).logits.roll(1, -1)
            (loss := (model(**given).logits - wanted).square().mean()).backward()
            return loss.detach()

        compiled = compile_step(step)
        return _train(model, rank, lambda _, given: compiled(given), (40, 40, 24))

    ours = train(lambda step: tightfit.compile(step, ATEN, total="1GiB"))
    torch.testing.assert_close(ours, train(lambda step: step), rtol=1e-3, atol=1e-5)


def one_rank_may_log_a_loss_between_two_forwards(rank):
    def train(compile_step):
        model = sharded(llama())

        def both(given):
            first = model(**given).loss
            assert rank or first.item() > 0
            return first - 0.5 * model(**batch(12)).loss

        compiled = compile_step(both)
        return _train(model, rank, lambda _, given: compiled(given).backward(), (40, 40))

    ours = train(lambda step: tightfit.compile(step, ATEN, total="1GiB"))
    torch.testing.assert_close(ours[1], train(lambda step: step)[1], rtol=1e-3, atol=1e-5)


def late_logits_outlast_a_reference_pass(rank):
    def step(model, given):
        result = model(**given)
        with torch.no_grad():
            wanted = model(given["input_ids"], use_cache=False).logits.roll(1, -1)
        (result.loss + (result.logits - wanted).square().mean()).backward()
        return result.loss.detach()

    _compare(rank, lambda: sharded(llama(), "alone"), step)


def blocks_may_pass_on_a_trained_position_bias(rank):
    def t5():
        torch.manual_seed(0)
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 2}
        config = T5Config(vocab_size=512, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
        model = T5ForConditionalGeneration(config).train()
        for block in (*model.encoder.block, *model.decoder.block):
            fully_shard(block, mesh=mesh())
        return fully_shard(model, mesh=mesh())

    _compare(rank, t5, lengths=(24, 24))


def a_collective_may_write_to_what_a_deferred_op_reads_or_makes(rank):
    def train(compile_step):
        model = DistributedDataParallel(llama())

        def step(given):
            count = torch.tensor(rank + 2.0)
            loss = model(**given).loss / count
            torch.distributed.broadcast(count, 0)
            torch.distributed.broadcast(logged := loss.detach() * 2, 1)
            return loss * count, logged

        compiled = compile_step(step)

        def both(_, given):
            loss, logged = compiled(given)
            loss.backward()
            return logged

        return _train(model, rank, both, (40, 40))

    ours = train(lambda step: tightfit.compile(step, ATEN, total="1GiB"))
    torch.testing.assert_close(ours, train(lambda step: step), rtol=1e-3, atol=1e-5)


def ddp_may_lie_inside_the_step(rank):
    plain, model = (DistributedDataParallel(llama()) for _ in range(2))
    compiled = tightfit.compile(model, ATEN, budget="2MiB")
    ours = _train(model, rank, lambda _, given: _plain_step(compiled, given), (40, 40, 24))
    torch.testing.assert_close(ours, _train(plain, rank, _plain_step, (40, 40, 24)))
    assert tightfit.report(compiled).chain
