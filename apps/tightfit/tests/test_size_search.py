"""The search for the largest size that fits, on needs that are plain functions."""

import pytest

from tightfit._cli.search import largest_fitting, next_size


def searched(share, first, least=1, most=None):
    shares, size = {}, first
    while size:
        assert size not in shares
        assert least <= size <= (most or size)
        shares[size] = share(size)
        size = next_size(shares, least, most)
    return largest_fitting(shares), len(shares)


@pytest.mark.parametrize("limit", [40, 700, 4100, 36_000, 900_000])
@pytest.mark.parametrize(
    ("share", "tries"),
    [
        (lambda x: x, 4),
        (lambda x: 0.3 + 0.7 * x, 4),
        (lambda x: max(0.98, x), 12),
        (lambda x: x * x, 9),
        (lambda x: x**0.5, 9),
    ],
    ids=["in proportion", "beside weights", "flat at first", "square", "root"],
)
def test_it_ends_near_the_limit_in_few_tries(share, tries, limit):
    found, count = searched(lambda size: share(size / limit), 4096, least=16)
    assert 0.96 * limit <= found <= limit
    assert count <= tries


@pytest.mark.parametrize("limit", range(1, 30))
def test_a_small_batch_is_exact(limit):
    assert searched(lambda size: 0.2 + 0.8 * size / (limit + 0.5), 4)[0] == limit


def test_the_models_own_limit_is_tried_as_it_is():
    assert searched(lambda size: size / 10**6, 4096, most=32_767) == (32_767, 2)


def test_nothing_fits_only_once_the_least_size_has_failed():
    tried = []
    assert searched(lambda size: tried.append(size) or 1.01 + size / 10**6, 4096, 16)[0] is None
    assert tried[-1] == 16
