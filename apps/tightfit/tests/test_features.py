"""The gradient of a returned feature is whole, or is refused."""

import pytest
import torch
from stack import compiled, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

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


def assigned(feature, row):
    row = row.clone()
    row[:4] = feature
    return row, feature


def added_through_a_view(feature, row):
    row = row * 2
    flat = row.flatten()
    row[4:].add_(feature)
    return flat.view(8, 16), feature


def changed_in_place(feature, _):
    return feature, feature.mul_(2)


def cast_to_its_own_type(feature, _):
    return feature, feature.float()


@pytest.mark.parametrize(
    "splice", [assigned, added_through_a_view, changed_in_place, cast_to_its_own_type]
)
@pytest.mark.slow_after(2)
def test_a_feature_is_followed_through_writes_in_place(splice):
    body, head = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(image, row):
        row, feature = splice(body(image), row)
        return head(row).square().mean(), feature

    loss, feature = compiled(forward, "1MiB")(rows(4), rows(8))
    with pytest.raises(RuntimeError, match="only a part"):
        retained(loss + feature.sum(), feature)


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.slow_after(1)
def test_a_feature_that_is_written_into_an_argument_is_followed_too(is_view):
    def forward(image, row):
        row[:4] = feature = body(image)
        return feature

    body = nn.Linear(16, 16)
    row = body(rows(8)) * 2
    feature = compiled(forward, "1MiB")(rows(4), row[2:] if is_view else row)
    with pytest.raises(RuntimeError, match="only a part"):
        retained(row.square().sum() + feature.sum(), feature)


def test_an_argument_that_is_changed_in_place_is_a_feature():
    body = nn.Linear(16, 16)
    loss = compiled(lambda row: body(row.mul_(2)).sum(), "1MiB")(row := body(rows(8)))
    with pytest.raises(RuntimeError, match="only a part"):
        retained(loss + row.sum(), row)


def test_a_hook_from_before_a_write_gets_its_whole_gradient():
    def program(wrap):
        torch.manual_seed(0)
        body, seen = nn.Linear(16, 16), []
        (row := body(rows(8))).register_hook(seen.append)
        wrap(lambda row: body(row.relu_()).sum())(row).backward()
        return seen

    torch.testing.assert_close(program(lambda f: compiled(f, "1MiB")), program(lambda f: f))


def test_an_argument_that_is_only_read_is_no_feature():
    body = nn.Linear(16, 16)
    row = body(rows(8)).mul_(2)
    loss = compiled(lambda x: checkpoint(body, x, use_reentrant=False).sum(), "1MiB")(row)
    torch.testing.assert_close(retained(loss, row), body.weight.sum(0).expand(8, 16))
