"""The split loss head and other tiles, apart from any planner."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, nop
from splitting import as_traced

from tightfit_graph import compile_loops, emit, extract, tiled

ROWS, WIDTH, WORDS = 13, 4, 64


def rewritten(function, index, seen, compiler=nop):
    """`function` run as its variant of that index, or as traced if it has none."""

    def partition(joint, _, *, num_fwd_outputs, **__):
        outputs = {"num_fwd_outputs": num_fwd_outputs}
        extract(joint, **outputs)
        variants = [*tiled(joint, on_refusal=seen.append, **outputs)]
        joint = variants[index] if variants else joint
        seen.append(problem := extract(joint, **outputs))
        return emit(joint, problem, as_traced(problem), **outputs)

    return aot_function(function, compiler, partition_fn=partition)


def inputs():
    torch.manual_seed(0)
    leaves = (torch.randn(rows, WIDTH, requires_grad=True) for rows in (ROWS, WORDS))
    return *leaves, torch.randint(WORDS, (ROWS,)).index_fill(0, torch.tensor(3), -100)


@pytest.mark.parametrize("index", [0, 1], ids=["fast", "small"])
def test_a_variant_has_eagers_gradients_and_never_the_whole_logits(index):
    def loss(h, weight, labels):
        return F.cross_entropy(h @ weight.T, labels)

    given, seen = inputs(), []
    got, want = (run(*given) * 3 for run in (rewritten(loss, index, seen), loss))
    torch.testing.assert_close(*((x, torch.autograd.grad(x, given[:2])) for x in (got, want)))
    (problem,) = seen
    assert max(storage.bytes for storage in problem.storages) < ROWS * WORDS * 4 / 2


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (lambda logits: logits.cumsum(0).logsumexp(1).sum(), "aten.cumsum needs all the rows"),
        (lambda logits: (logits.logsumexp(1).sum(), logits), "its logits are returned"),
        (lambda logits: logits.view(-1, 8).logsumexp(1).sum(), "a reshape cuts up its wide side"),
        (lambda logits: logits[::2].logsumexp(1).sum(), "takes a slice with a step"),
    ],
)
def test_a_head_that_stays_whole_says_why(head, reason):
    seen = []
    rewritten(lambda h, weight: head(h @ weight.T), 0, seen)(*inputs()[:2])
    assert seen[0].startswith("The loss head at aten.mm stays whole: ")
    assert reason in seen[0]


def test_each_large_value_that_stays_whole_gets_one_note_and_no_other_value_any():
    def loss(h, square, up, down):
        h = (h @ square).tanh()
        h = h + (h[:, None] * h[:, :16, None]).flip(1).sin().sum(1) @ square @ square
        return ((h @ up).cumsum(0).tanh() @ down).square().mean()

    shapes, seen = [(1024, 32), (32, 32), (32, 512), (512, 32)], []
    rewritten(loss, -1, seen)(*(torch.randn(each, requires_grad=True) for each in shapes))
    refused, unknown = dict.fromkeys(seen[:-1])
    assert "aten.cumsum needs all the rows" in refused
    assert unknown.startswith("The result of aten.mul, of shape (1024, 16, 32), stays whole")


@pytest.mark.parametrize("index", [0, 1], ids=["fast", "small"])
@pytest.mark.parametrize("rows", [20, 80], ids=["one product", "a running sum"])
def test_a_tied_16_bit_table_has_one_gradient_in_which_repeated_words_keep_their_digits(
    index, rows
):
    def loss(table, words, labels):
        return F.cross_entropy((F.embedding(words, table, 1).tanh() @ table.T).float(), labels)

    torch.manual_seed(0)
    table = torch.randn(512, 16).bfloat16().requires_grad_()
    words, labels, seen = torch.randint(3, (rows,)), torch.randint(512, (rows,)), []
    (got,) = torch.autograd.grad(rewritten(loss, index, seen)(table, words, labels), table)
    (exact,) = torch.autograd.grad(loss(wide := table.double(), words, labels), wide)
    (eager,) = torch.autograd.grad(loss(table, words, labels), table)
    assert (got - exact).norm() <= 1.2 * (eager - exact).norm()
    assert "aten.embedding_dense_backward" not in {op.target for op in seen[0].ops}


def test_a_region_may_open_with_a_mean_of_rows_that_are_made_outside_it():
    def loss(h, weight):
        centred = h - h.mean(-1, keepdim=True)
        normed = centred * centred.square().mean(-1, keepdim=True).rsqrt()
        return (normed @ weight).roll(1, 0).square().mean()

    given, seen = [torch.randn(rows, 64, requires_grad=True) for rows in (2026, 64)], []
    got, want = (run(*given) for run in (rewritten(loss, -1, seen), loss))
    torch.testing.assert_close(*((x, torch.autograd.grad(x, given)) for x in (got, want)))
    assert "tightfit.loop" in {op.target for op in seen[-1].ops}


@pytest.mark.parametrize("is_adapter_first", [False, True])
def test_an_adapter_does_not_make_the_tiles_of_its_layer_tiny(is_adapter_first):
    def loss(h, up, down, narrow, wide):
        terms = [lambda: h @ up, lambda: h @ narrow @ wide][:: -1 if is_adapter_first else 1]
        return ((terms[0]() + terms[1]()).tanh() @ down).roll(1, 0).square().mean()

    shapes = (2048, 128), (128, 512), (512, 128), (128, 2), (2, 512)
    given, seen = [torch.randn(shape, requires_grad=True) for shape in shapes], []
    rewritten(loss, 0, seen)(*given)
    assert {op.chunk + 1 for op in seen[-1].ops if op.chunk} == {512 // 128}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.card)])
def test_a_tiles_share_of_a_16_bit_weights_gradient_is_not_rounded(device, dtype):
    """Each row has its opposite in another tile, so the shares cancel unless they are rounded."""

    def loss(h, weight, labels):
        return F.cross_entropy((h @ weight.T).float(), labels, reduction="sum")

    torch.manual_seed(0)
    h, labels, order = torch.randn(512, 8), torch.randint(4, (512,)), torch.randperm(512)
    h, labels = torch.cat([h, -h[order]]).to(device, dtype), torch.cat([labels, labels[order]])
    weight, seen = torch.zeros(256, 8, dtype=dtype, device=device, requires_grad=True), []
    rewritten(loss, 0, seen)(h, weight, labels.to(device)).backward()
    assert any(op.target == "tightfit.loop" for op in seen[0].ops)
    assert weight.grad.abs().max() < 1e-4  # A share is about 10, and rounds by 1e-3 or more.


BY_COLUMNS = {
    "plain": lambda logits, labels: F.cross_entropy(logits.float(), labels),
    "in 16 bits": lambda logits, labels: F.cross_entropy(logits, labels, label_smoothing=0.1),
    "capped and shifted": lambda logits, labels: F.cross_entropy(
        (logits.view(2, 128, -1)[:, :-1].float() / 3).tanh().flatten(0, 1) * 3,
        labels.view(2, 128)[:, 1:].flatten(),
    ),
}


@pytest.mark.parametrize("name", BY_COLUMNS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.card)])
def test_by_columns_nothing_is_larger_than_a_16_bit_weights_gradient(device, name):
    def loss(h, weight, bias, labels):
        return BY_COLUMNS[name](F.linear(h, weight, bias), labels)

    torch.manual_seed(0)
    sides, seen = [(256, 32), (2000, 32), (2000,)], []
    leaves = [
        torch.randn(each).div(2).to(device, torch.bfloat16).requires_grad_() for each in sides
    ]
    labels = torch.randint(2000, (256,)).index_fill(0, torch.tensor(3), -100).to(device)
    wide = [each.double() for each in leaves]
    got, eager, exact = (
        torch.autograd.grad(run(*given, labels) * 3, given)
        for run, given in ((rewritten(loss, -1, seen), leaves), (loss, leaves), (loss, wide))
    )
    for ours, theirs, want in zip(got, eager, exact, strict=True):
        assert (ours - want).norm() <= 1.2 * (theirs - want).norm()
    problem = seen[-1]
    results = (problem.storages[each].bytes for op in problem.ops for each in op.makes)
    assert max(results) == leaves[1].nbytes


def test_loops_run_their_compiled_bodies_and_equal_ones_are_compiled_once():
    bodies, runs = [], []

    def compile_body(body, examples):
        bodies.append(body)
        assert len(examples) == len(body.graph.find_nodes(op="placeholder"))
        return lambda inputs: runs.append(body) or body(*inputs)

    def compiler(graph, examples):
        compile_loops(graph, compile_body, "counting")
        return nop(graph, examples)

    def loss(h, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            h = ((h @ up).tanh() @ down).roll(1, 0)
        return h.square().mean()

    shapes, seen = [(512, 64), *[(64, 256), (256, 64)] * 2], []
    given = [(torch.randn(shape) / 8).requires_grad_() for shape in shapes]
    got, want = (run(*given) for run in (rewritten(loss, 0, seen, compiler), loss))
    torch.testing.assert_close(*((x, torch.autograd.grad(x, given)) for x in (got, want)))
    loops = [op for op in seen[-1].ops if op.target == "tightfit.loop"]
    assert (len(loops), len(bodies)) == (4, 2)
    assert len(runs) == sum(op.chunk + 1 for op in loops)
