"""The pool of tensors off the device: exact in size, bounded, and reused only when free."""

import io
import mmap

import pytest
import torch

from tightfit_graph import Copier, Pool, disown, is_away
from tightfit_graph._offload import pool as pools

KINDS = [False, pytest.param(True, marks=pytest.mark.cuda)]
LIMIT = 2**22


@pytest.mark.parametrize("is_card", KINDS)
def test_pages_are_exact_and_serve_again_only_once_every_view_is_gone(is_card):
    pool, like = Pool(is_card), torch.empty(3, 100_001, dtype=torch.bfloat16).t()
    first = pool.empty_like(like, LIMIT).fill_(1)
    assert (first.shape, first.stride(), first.dtype) == (like.shape, like.stride(), like.dtype)
    assert is_away(first)
    assert not is_away(first.clone())
    assert like.nbytes <= pool.size < like.nbytes + mmap.PAGESIZE
    row, address, size = first[5], first.data_ptr(), pool.size
    del first
    second = pool.empty_like(like, LIMIT).fill_(2)
    assert row.tolist() == [1, 1, 1]
    assert pool.used == 2 * size
    del row
    assert pool.empty_like(like, LIMIT).data_ptr() == address
    pool.trim()
    assert pool.size == size
    assert bool((second == 2).all())
    torch.save(second, file := io.BytesIO())
    assert len(file.getvalue()) < 1.01 * like.nbytes
    disown([second])
    assert not is_away(second)


@pytest.mark.parametrize("is_card", KINDS)
def test_idle_pages_make_room_and_the_limit_holds(is_card):
    pool = Pool(is_card)
    pool.empty_like(torch.empty(LIMIT // 4), LIMIT)
    kept = pool.empty_like(torch.empty(LIMIT // 8), LIMIT)
    assert pool.size == kept.nbytes
    with pytest.raises(RuntimeError, match="host_budget"):
        pool.empty_like(torch.empty(LIMIT // 4), LIMIT)


@pytest.mark.card
def test_memory_that_cannot_be_pinned_is_pageable_and_sums_are_still_right(monkeypatch):
    monkeypatch.setattr(pools, "_register", lambda *_: False)
    values, pool = torch.randn(2**21 + 5), Pool(is_card=True)
    with pytest.warns(UserWarning, match="goes on in pageable memory") as said:
        far, _ = (pool.empty_like(values, 2**26) for _ in range(2))
    assert len(said) == 1
    copier, near = Copier(torch.device("cuda", 0)), values.cuda()
    for wait in copier.send(near, far), copier.add(near, far):
        wait()
    copier.finish()
    assert torch.equal(far, 2 * values)
