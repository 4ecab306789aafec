"""Where a compiled graph is apt to differ from eager in silence, it does not, or it raises."""

from contextlib import nullcontext
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from stack import EAGER, Stack, gradients, rows
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import tightfit

pytestmark = [
    pytest.mark.usefixtures("fresh"),
    pytest.mark.filterwarnings("ignore:Code that Dynamo did not compile"),
]


@pytest.fixture(params=["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def spec(request):
    return {"compile": {"compiler": request.param}}


def agree(program, spec, budget="min"):
    results = []
    for wrap in (lambda f: tightfit.compile(f, spec, budget=budget), lambda f: f):
        torch.manual_seed(0)
        results.append(program(wrap))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def refused():
    return pytest.raises(RuntimeError, match=r"changed through `\.data`.*clone")


def test_a_write_through_data_to_a_weight_that_is_read_again_is_refused(spec):
    model, batch = Stack(4), rows()
    loss, weight = tightfit.compile(model, spec, budget="min"), model.stages[0][1].up.weight
    held = weight.data
    writes = [
        lambda: weight.data[3].zero_(),
        lambda: held.mul_(2),
        lambda: setattr(weight, "data", weight.data * 2),
    ]
    for write in writes:
        value = loss(batch)
        write()
        with refused():
            value.backward()
    value = loss(batch)
    weight.data.norm()
    weight.data = weight.data.clone()
    value.backward()
    weight.data.mul_(2)
    torch.testing.assert_close(*(gradients(model, f, batch) for f in (loss, model)))


def test_a_write_through_data_is_eagers_where_nothing_is_recomputed():
    def program(wrap):
        model = Stack(2)
        value = wrap(model)(rows(8))
        for weight in model.parameters():
            weight.data.mul_(-0.5)
        return torch.autograd.grad(value, list(model.parameters()))

    agree(program, EAGER, budget="1GiB")


def test_a_write_through_data_to_a_frozen_weight_under_autocast_is_refused(spec):
    frozen = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).requires_grad_(False)
    with torch.autocast("cpu", torch.bfloat16):
        y = tightfit.compile(frozen, spec, budget="min")(torch.randn(4, 256, requires_grad=True))
    frozen[0].weight.data.mul_(2)
    with refused():
        y.sum().backward()


def test_a_write_through_data_to_an_output_that_backward_starts_from_is_refused():
    model = Stack(4)

    def forward(x):
        h = model.stages[0][0](x).tanh()
        return h, model.stages[0][1:](h).mean()

    h, value = tightfit.compile(forward, EAGER, budget="min")(rows().requires_grad_())
    h.data.clamp_(min=0)
    with refused():
        value.backward()


@pytest.mark.parametrize("is_settled", [True, False])
def test_a_second_forward_may_write_through_data_if_that_changes_nothing(is_settled):
    def program(wrap):
        layer, x = nn.Linear(16, 16), rows(4).requires_grad_()

        def loss(x):
            layer.weight.data.clamp_(-0.1, 0.1).mul_(1 if is_settled else 0.5)
            return layer(x).tanh().sum()

        step = wrap(loss)
        return torch.autograd.grad(step(x) + step(x), x)

    with nullcontext() if is_settled else refused():
        agree(program, EAGER)


class Tagged(torch.Tensor):
    seen: ClassVar = []

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen.append(func)
        return super().__torch_function__(func, types, args, kwargs)


def test_other_uses_of_data_work_as_ever_before_a_backward():
    model, tagged = Stack(1), torch.ones(2).as_subclass(Tagged)
    value = tightfit.compile(model, EAGER, budget="min")(rows())
    assert type(tagged.data) is Tagged
    assert Tagged.seen == [torch._C.TensorBase.data.__get__]
    assert nn.LazyLinear(3)(rows(2)).shape == (2, 3)
    assert torch.eye(2).to_sparse().data.is_sparse
    model.double().float()
    value.backward()


class Overwriting(torch.autograd.Function):
    """Its backward reuses the slope's memory, as fused losses do with the logits."""

    @staticmethod
    def forward(ctx, h, slope):
        slope = h.cos() if slope is None else slope
        ctx.save_for_backward(slope)
        ctx.mark_non_differentiable(slope)
        return h.sin(), slope

    @staticmethod
    def backward(ctx, g, _):
        return ctx.saved_tensors[0].mul_(g).clone(), None


@pytest.mark.parametrize("is_its_own", [False, True])
@pytest.mark.slow_after(1)
def test_a_backward_that_writes_to_a_returned_tensor_changes_the_callers(spec, is_its_own):
    def program(wrap):
        model = nn.Linear(16, 16)

        def forward(x):
            h = model(x)
            given = None if is_its_own else h.detach().cos()
            y, slope = Overwriting.apply(h, given)
            return y.square().sum(), slope if is_its_own else given

        step, slopes = wrap(forward), []
        for count in (4, 6):
            value, slope = step(rows(count))
            value.backward()
            slopes.append(slope)
        return slopes, model.weight.grad

    agree(program, spec)


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, count, up, down):
        ctx.count, ctx.down = count.add_(up) if up else count, down
        return h * 2

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.count.sub_(ctx.down) if ctx.down else ctx.count), None, None, None


@pytest.mark.parametrize(("up", "down"), [(3, 1), (3, 0), (0, 1)])
def test_a_backward_sees_what_a_later_forward_did_to_its_buffer(spec, up, down):
    steps = []

    def program(wrap):
        model, count = nn.Linear(16, 16), torch.ones(())
        steps.append(wrap(lambda x: Counting.apply(model(x), count, up, down).sin().sum()))
        for value in [steps[-1](rows(4)) for _ in range(2)]:
            value.backward()
        return count, model.weight.grad

    agree(program, spec)
    assert len(tightfit.report(steps[0]).graphs) == (2 if up else 1)


@pytest.mark.slow
def test_other_functions_and_checkpoints_work_beside_one_that_is_left_uncompiled(spec):
    def program(wrap):
        model, count, other = nn.Linear(16, 16), torch.ones(()), torch.ones(())

        def loss(x):
            h = checkpoint(model, Counting.apply(model(x), other, 0, 0), use_reentrant=False)
            return Counting.apply(h, count, 3, 1).sin().sum()

        step = wrap(loss)
        for value in [step(rows(4)) for _ in range(2)]:
            value.backward()
        return count, model.weight.grad

    agree(program, spec)


@pytest.mark.parametrize("used", [0, 1, 2])
@pytest.mark.slow_after(2)
def test_with_tensor_subclasses_an_unused_output_gives_no_gradient(spec, used):
    def program(wrap):
        pairs = (TwoTensor(torch.rand(4), torch.rand(4)).requires_grad_() for _ in range(2))
        weights = [*pairs, torch.rand(4, requires_grad=True)]
        result = wrap(lambda *given: [each.sqrt() for each in given])(*weights)[used]
        result.backward(result.detach())
        return [getattr(each.grad, "b", each.grad) for each in weights]

    agree(program, spec)


def test_under_a_bare_backend_a_later_hook_runs():
    model, batch = Stack(2), rows(8)
    loss = torch.compile(model, backend=tightfit.backend(EAGER))
    loss(batch).backward()
    model.stages[0][0].up.register_forward_hook(lambda *given: given[-1] * 0.5)
    torch.testing.assert_close(*(gradients(model, f, batch) for f in (loss, model)))


def test_a_backward_inside_autocast_keeps_the_forwards_precision(spec):
    def loss(x, w):
        for _ in range(4):
            x = (F.conv1d(x, w, padding=1).tanh() @ w.view(-1, 1).expand(-1, 48)).tanh()
        return x.square().sum()

    x, w = torch.randn(64, 4, 48), torch.randn(4, 4, 3).div(8).requires_grad_()
    value = tightfit.compile(loss, spec, budget="min")(x, w)
    with torch.autocast("cpu", torch.bfloat16):
        got = torch.autograd.grad(value, w)
    torch.testing.assert_close(got, torch.autograd.grad(loss(x, w), w), rtol=1e-3, atol=1e-3)
