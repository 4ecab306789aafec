"""Other programs of the kinds in `fault_cases`, under the same conventions."""

import torch
import torch.nn.functional as F
from fault_cases import ROWS, WIDTH, _dropout_residuals, batch, case, copies, grads, score, weights
from torch import nn
from torch.utils.checkpoint import checkpoint


@case
def input_reused_after_it_was_cloned(compile):
    """A pass removes the clone, and backward then reads a buffer that the caller has refilled."""
    torch.manual_seed(30)
    ws, x = weights(2), batch()
    y = compile(lambda x: torch.tanh(x.clone() @ ws[0]) @ ws[1], fullgraph=True)(x)
    x.data.normal_()
    score(y).backward()
    return copies(y) + grads(ws)


@case
def output_changed_before_backward(compile):
    """Backward recomputes from an output that the caller has since changed in place."""
    torch.manual_seed(31)
    ws = weights(2)

    def forward(x):
        h = x @ ws[0]
        return h, (h * 2).sin() @ ws[1]

    h, y = compile(forward, fullgraph=True)(batch())
    score(h.mul_(3) + y).backward()
    return copies(h, y) + grads(ws)


@case
def differentiable_input_written_in_place(compile):
    """AOTAutograd writes such an input after the forward graph, so backward must not reread it."""
    torch.manual_seed(32)
    ws = weights(2)

    def forward(h):
        y = (h + 1).sin() @ ws[1]
        h.mul_(3)
        return y

    h = batch() @ ws[0]
    score(compile(forward, fullgraph=True)(h) + h).backward()
    return copies(h) + grads(ws)


@case
def batch_norm_statistics(compile):
    """A recomputed normalisation updates its running statistics twice, or reads the new ones."""
    torch.manual_seed(33)
    layers = [(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh()) for _ in "ab"]
    net = nn.Sequential(*layers[0], *layers[1])
    run = compile(net, fullgraph=True)
    (score(run(batch())) + score(run(batch()))).backward()
    return copies(*net.buffers()) + grads(net.parameters())


@case
def checkpointed_dropout(compile):
    """A draw that the user asked to recompute is drawn afresh."""
    torch.manual_seed(34)
    return _dropout_residuals(compile, lambda *call: checkpoint(*call, use_reentrant=False))


@torch.library.custom_op("fault_cases::noise_like", mutates_args=())
def _noise_like(h: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(h)


_noise_like.register_fake(torch.empty_like)


@case
def custom_op_that_draws(compile):
    """An op that is random without saying so is recomputed, with or without a checkpoint."""
    torch.manual_seed(35)
    ws = weights(2)

    def layer(h, w):
        noise = _noise_like(h.detach())
        return (h @ w) * (noise + 1).log(), noise + 1

    def forward(h):
        h, first = layer(h, ws[0])
        return *checkpoint(layer, h, ws[1], use_reentrant=False), first

    x = batch()
    y, second, first = compile(forward, fullgraph=True)(x)
    implied = ((x @ ws[0]) * first.log() @ ws[1]) * second.log()
    got, want = (torch.autograd.grad(score(each), ws) for each in (y, implied))
    return copies(*(a - b for a, b in zip(got, want, strict=True)))


_LOG = []


@torch.library.custom_op("fault_cases::log_sum", mutates_args=())
def _log_sum(h: torch.Tensor) -> torch.Tensor:
    _LOG.append(h.sum())
    return h.cos()


_log_sum.register_fake(torch.empty_like)
_log_sum.register_effect(torch._library.effects.EffectType.ORDERED)


@case
def ordered_effects(compile):
    """An effect is repeated, dropped or reordered."""
    torch.manual_seed(36)
    _LOG.clear()
    ws = weights(2)

    def forward(h):
        for w in ws:
            _log_sum(h.detach() * 2)
            h = (h @ w) * _log_sum(h.detach())
        return h

    score(compile(forward, fullgraph=True)(batch())).backward()
    return copies(*_LOG) + grads(ws)


@case
def unused_output_of_a_transpose(compile):
    """The zeros that stand in for a missing gradient have other strides than a view expects."""
    torch.manual_seed(39)
    ws = weights(1)

    def forward(x):
        h = (x @ ws[0]).transpose(1, 2)
        return h.cos(), h.sin()

    score(compile(forward, fullgraph=True)(batch().view(4, -1, WIDTH))[0]).backward()
    return grads(ws)


@case
def input_addressed_by_offset(compile):
    """`as_strided` on a snapshot reads other elements than on the slice that it copies."""
    torch.manual_seed(40)
    ws = weights(1)

    def forward(x):
        return ((x.as_strided((4, WIDTH), (2, 1), 24).repeat(16, 1) + 1) @ ws[0]).sin()

    score(compile(forward, fullgraph=True)(torch.randn(100)[20:])).backward()
    return grads(ws)


@case
def nested_region(compile):
    """The body of an `invoke_subgraph` is partitioned with the whole step's budget or inputs."""
    torch.manual_seed(37)
    ws = weights(3)

    @torch.compiler.nested_compile_region
    def block(h, w):
        return h + F.gelu(h @ w)

    def forward(h):
        for w in ws:
            h = block(h, w)
        return h

    x = batch().requires_grad_()
    y = compile(forward, fullgraph=True)(x)
    score(y).backward()
    return copies(y) + grads([x, *ws])


@case
def outputs_used_in_turn(compile):
    """Each step uses other outputs, of a size that changes, and some meet in a `cat`."""
    torch.manual_seed(38)
    ws = weights(3)

    def forward(x):
        top, bottom = torch.cat([x, x + 1]).matmul(ws[0]).chunk(2)
        return top.sin() @ ws[1], bottom.cos() @ ws[2]

    run, seen = compile(forward, fullgraph=True, dynamic=True), []
    for rows, used in [(ROWS, [0]), (ROWS - 1, [1]), (ROWS - 2, [0, 1])]:
        outputs = run(batch(rows))
        loss = sum(score(outputs[i]) for i in used)
        seen += copies(*torch.autograd.grad(loss, ws, allow_unused=True))
    return seen
