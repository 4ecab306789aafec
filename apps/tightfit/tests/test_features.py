"""The gradient of a returned feature is whole, or is refused."""

import pytest
import torch
from stack import compiled, rows
from torch import nn

pytestmark = pytest.mark.usefixtures("fresh")


def retained(total, feature):
    feature.retain_grad()
    total.backward()
    return feature.grad


def hooked(total, feature):
    seen = []
    feature.register_hook(seen.append)
    total.backward()
    return seen[0]


def asked(total, feature):
    return torch.autograd.grad(total, feature, allow_unused=True)[0]


def chosen(total, feature):
    total.backward(inputs=[feature])
    return feature.grad


def program(way, wrap, breaks=False, uses=(1, 1)):
    torch.manual_seed(0)
    body, head = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(x):
        feature = body(x).tanh()
        if breaks:
            torch._dynamo.graph_break()
        return head(feature).square().mean(), feature

    loss, feature = wrap(forward)(rows(8))
    terms = [term for term, used in zip((loss, feature.sum()), uses, strict=True) if used]
    return way(sum(terms), feature)


@pytest.mark.parametrize("way", [retained, hooked, asked, chosen])
@pytest.mark.slow_after(2)
def test_a_partial_gradient_is_refused_and_the_remedy_gives_the_whole(way):
    def wrap(function):
        return compiled(function, "1MiB")

    for uses in (1, 1), (1, 0):
        with pytest.raises(RuntimeError, match=r"only a part.*graph_break"):
            program(way, wrap, uses=uses)
    for options in {"breaks": True}, {"uses": (0, 1)}:
        torch.testing.assert_close(*(program(way, w, **options) for w in (wrap, lambda f: f)))
