"""A mask's blocks and spans describe that mask exactly, whatever it is."""

import math
import random
from itertools import pairwise

import pytest
import torch

from tightfit_graph._runs.attention_kernels import FREE_SEQUENCES, SEQUENCE_ROWS, VariableLength
from tightfit_graph._runs.masks import CAUSAL, read_blocks, run_spans

ROWS, LENGTH, TILE = 3, 200, 64
AT = torch.arange(LENGTH)
BEHIND = AT[:, None] - AT


def read(is_seen, fill=-math.inf):
    bias = torch.where(is_seen, 0, fill).expand(ROWS, 1, LENGTH, LENGTH).bfloat16()
    sizes = [ROWS, LENGTH, LENGTH]
    spans, table = run_spans(lambda x: [x], [bias], sizes, tile=TILE, tables=0, has_blocks=True)
    return spans.tolist(), *read_blocks(table)


def drawn(seed):
    rng = random.Random(seed)
    ends = torch.tensor(
        [[rng.choice([0, 0, 1, 70]), rng.choice([200, 200, 131, 71])] for _ in "abc"]
    )
    is_real = (ends[:, :1] <= AT) & (ends[:, 1:] > AT)
    documents = (torch.tensor([[rng.choice([0, 1, 50, 100])] for _ in "abc"]) <= AT).long()
    is_seen = is_real[:, None] & (documents[:, :, None] == documents[:, None])
    shapes = [BEHIND >= 0, (BEHIND >= 0) & (BEHIND < 40), BEHIND > -999, (BEHIND >= 0) | (AT < 9)]
    return (is_seen & rng.choice(shapes))[:, None]


def as_the_kernel_sees(blocks, window):
    """The mask of all the batch's tokens, from the arguments of each call of flash attention."""
    tokens = ROWS * LENGTH
    counts, kernel = torch.zeros(tokens, tokens), VariableLength(blocks, window, None)
    for rows, keys, (of_rows, of_keys, *_, is_causal), how in kernel._calls(torch.zeros(tokens)):
        assert of_rows[-1] + SEQUENCE_ROWS * (len(of_rows) - 1 - FREE_SEQUENCES) <= tokens
        for (a, b), (c, d) in zip(pairwise(of_rows), pairwise(of_keys), strict=True):
            seen = torch.ones(b - a, d - c)
            seen = seen.tril(d - c - b + a) if is_causal or "window_size_left" in how else seen
            counts[rows, keys][a:b, c:d] += seen.triu(-how.get("window_size_left", tokens))
    return counts


def test_blocks_give_each_query_its_own_keys_and_spans_skip_no_others():
    found = 0
    for seed in range(150):
        spans, blocks, window = read(is_seen := drawn(seed))
        if blocks:
            found += 1
            whole = torch.block_diag(*is_seen[:, 0].float())
            assert torch.equal(as_the_kernel_sees(blocks, window), whole), seed
        for tile, (before, after) in zip(is_seen.split(TILE, 2), spans, strict=True):
            assert before == CAUSAL or tile.sum() == tile[..., before : LENGTH - after].sum(), seed
    assert 60 < found < 150


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.bfloat16).min, -65504.0])
def test_each_usual_fill_hides_a_key(fill):
    assert read(BEHIND >= 0, fill)[0][0] == [CAUSAL, CAUSAL]
    spans, blocks, window = read((BEHIND >= 0) & (BEHIND < 40), fill)
    assert (spans[1], len(blocks), window) == ([TILE - 39, LENGTH - 2 * TILE], ROWS, 40)


def test_a_query_that_a_finite_fill_leaves_no_key_attends_to_all():
    spans, blocks, _ = read((BEHIND >= 0) & (AT >= 10), -65504.0)
    assert (spans[:2], blocks) == ([[0, 0], [10, LENGTH - 2 * TILE]], [])
