"""Whatever the code after the blocks does, it gets eager's values and gradients."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tightfit_chain import Deferred


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2))
        self.layers, self.norm = nn.Sequential(*blocks), nn.LayerNorm(16)
        self.words, self.head = nn.Embedding(64, 16), nn.Linear(16, 64)
        self.statistics = nn.BatchNorm1d(16)

    def forward(self, x):
        return self.head(self.norm(self.layers(x)))


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 2 * x * x

    @staticmethod
    def backward(ctx, gradient):
        return 4 * gradient * ctx.saved_tensors[0]


twice = Twice.apply
TAILS = []
tail = TAILS.append
LABELS = torch.arange(12)


@tail
def plain_loss(net, x):
    return F.cross_entropy(net(x).float().view(-1, 64), LABELS)


@tail
def loss_with_its_logits(net, x):
    logits = net(x)
    return F.cross_entropy(logits, LABELS), logits, logits[:, :3]


@tail
def value_read_on_the_way(net, x):
    logits = net(x)
    loss = F.cross_entropy(logits, LABELS)
    return loss * (2 if loss.item() > 0 else 3) + logits.mean()


@tail
def written_in_place(net, x):
    logits = net(x)
    logits /= 3
    loss = F.cross_entropy(logits.tanh_(), LABELS)
    loss += 1
    return loss


@tail
def written_under_a_view(net, x):
    logits = net(x)
    part = logits[:, :5]
    logits.mul_(2)
    part[0] = 0
    return part.square().sum() + logits.sum()


@tail
def operand_changed_afterwards(net, x):
    shift = torch.ones(64)
    logits = net(x) + shift
    shift.mul_(5)
    return (logits * shift).square().mean()


@tail
def autograd_function(net, x):
    return Twice.apply(net(x)).mean()


@tail
def autograd_function_bound_beforehand(net, x):
    logits = net(x)
    return twice(logits).mean() + logits.square().mean()


@tail
def random_ops_in_their_order(net, x):
    dropped = F.dropout(net(x), 0.5)
    return (dropped * torch.rand(64)).sum() + F.dropout(dropped, 0.1).sum()


@tail
def running_statistics(net, x):
    hidden = net.statistics(net.norm(net.layers(x)))
    return hidden.square().mean() + net.statistics.running_mean.sum()


@tail
def modes_that_end_before_the_step(net, x):
    hidden = net.layers(x)
    with torch.autocast("cpu", torch.bfloat16):
        logits = net.head(hidden)
    with torch.no_grad():
        scale = logits.abs().max()
    return (logits.float() / scale).square().mean(), logits


@tail
def head_in_a_checkpoint(net, x):
    hidden = net.norm(net.layers(x))
    return checkpoint(lambda h: net.head(h).square().mean(), hidden, use_reentrant=False)


@tail
def several_results_of_one_op(net, x):
    first, second = net(x).chunk(2, -1)
    return (first * second).sum() + first.max(-1).values.sum() + first.T.sum()


@tail
def mask_between_the_blocks(net, x):
    places = torch.arange(len(x))
    mask = (places[:, None] >= places[None, :]) & (places != 3)
    return net(mask.float() @ x).sum(), mask


@tail
def under_vmap(net, x):
    logits = net(x)
    return torch.vmap(lambda row: (row * logits[0]).sum())(logits).mean()


@tail
def metric_under_inference_mode(net, x):
    logits = net(x)
    with torch.inference_mode():
        right = (logits.argmax(-1) == LABELS).sum().item()
    return F.cross_entropy(logits, LABELS) + right


@tail
def head_frozen_only_for_its_call(net, x):
    net.head.requires_grad_(False)
    loss = F.cross_entropy(net(x), LABELS)
    net.head.requires_grad_(True)
    return loss


@tail
def head_thawed_only_for_its_call(net, x):
    loss = F.cross_entropy(net(x), LABELS)
    for flag in False, True:
        net.head.weight.requires_grad = flag
    return loss


@tail
def operand_changed_through_numpy(net, x):
    logits = net(x) + (shift := torch.ones(64))
    shift.numpy()[:] = 5
    return logits.square().mean()


@tail
def numpy_number(net, x):
    return (net(x) / np.sqrt(5)).square().mean()


@tail
def numpy_array_that_is_used_again(net, x):
    logits, array, loss = net(x), np.zeros(64, np.float32), 0
    for fill in 1, 2:
        array[:] = fill
        loss = loss + (logits - torch.from_numpy(array)).square().mean()
    return loss


@tail
def attribute_of_a_result(net, x):
    (loss := net(x).square().mean()).scale = 3
    loss += 1
    return loss * loss.item() * loss.scale


@tail
def statistics_read_before_their_update(net, x):
    hidden = net.layers(x)
    centred = hidden - net.statistics.running_mean
    return net.statistics(x).sum() + centred.square().mean()


@tail
def two_losses_with_a_backward_each(net, x):
    hidden = net.layers(x)
    losses = net.head(hidden.detach()).square().mean(), net.norm(hidden).sin().sum()
    torch.stack(losses).tolist()
    losses[0].backward()
    return losses[1]


@tail
def weight_updated_by_a_hook(net, x):
    net.head.weight.register_post_accumulate_grad_hook(
        lambda each: each.data.add_(1) is None or None
    )
    F.cross_entropy(logits := net(x), LABELS).backward()
    return net.words.weight.sum(), logits.detach()


@pytest.mark.parametrize("call", TAILS, ids=lambda each: each.__name__)
def test_it_is_as_in_eager(chained, call):
    net, x = Net(), torch.randn(12, 16)
    plain, found = copy.deepcopy(net), []
    for model, step in (
        (net, chained(net, lambda x: call(net, x))),
        (plain, lambda x: call(plain, x)),
    ):
        torch.manual_seed(1)
        results = step(x)
        loss, *others = results if isinstance(results, tuple) else [results]
        assert {type(each) for each in (loss, *others)} == {torch.Tensor}
        loss.backward()
        found.append([results, [each.grad for each in model.parameters()], model.state_dict()])
    torch.testing.assert_close(*found)


def test_the_head_and_its_loss_are_one_program_that_does_not_return_the_logits(chained):
    net, kinds = Net(), []

    def call(x):
        kinds.append(type(logits := net(x)))
        assert logits.shape == (48, 64)
        return F.cross_entropy(logits, LABELS.repeat(4))

    (step := chained(net, call, budget=80_000))(torch.randn(48, 16))
    assert kinds == [Deferred]
    assert [[each.shape for each in made] for made in step.job.tools.programs] == [[()]]


def test_a_returned_feature_gets_its_whole_gradient(chained):
    net, x, found = Net(), torch.randn(12, 16), []

    def call(x):
        hidden = net.norm(net.layers(x))
        return net.head(hidden).square().mean(), hidden

    for step in call, chained(net, call, budget=20_000):
        loss, hidden = step(x)
        hidden.retain_grad()
        loss.backward()
        found.append(hidden.grad)
    torch.testing.assert_close(*found)


def test_a_tensor_that_a_hook_keeps_is_real_after_the_step_and_after_an_error(chained):
    net, x, kept = Net(), torch.randn(12, 16), []
    expected = net(x)
    net.head.register_forward_hook(lambda *given: kept.append(given[-1]))
    chained(net, lambda x: net(x).sum())(x)
    with pytest.raises(ZeroDivisionError):
        chained(net, lambda x: net(x).sum() + 1 / 0)(x)
    assert type(kept[0]) is torch.Tensor
    torch.testing.assert_close([each + 0 for each in kept], [expected] * 2)
    assert "forward" not in vars(net.layers[0])
    assert vars(torch.autograd.Function).get("apply") is ORIGINAL


ORIGINAL = vars(torch.autograd.Function).get("apply")
