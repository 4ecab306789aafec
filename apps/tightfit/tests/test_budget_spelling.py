import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit._budget import Budget, parse_budget, parse_size

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (6 * 2**30, ["6GiB", "6 GiB", " 6gib\n", "6G", "6Gi", "6\u00a0GiB", "6144MiB", 6 * 2**30]),
        (6 * 10**9, ["6GB", "6 gb", "6e9", "6_000_000_000", "6,000,000,000", "6000 MB", 6e9]),
        (1_500_000_000, ["1.5e9", "1.5E+9", "1.5GB", "1500000000 bytes", np.int64(1_500_000_000)]),
        (2**29, ["512mib", "0.5GiB", ".5G", "524288K"]),
        (4_100_000_000, ["4.1GB"]),  # 4.1 * 1e9 is a byte short in floating point
        (2048, [2048, 2048.9, "2048", "2KiB"]),
        (6, ["6B"]),
    ],
)
def test_every_spelling_of_a_size_gives_the_same_bytes(size, spellings):
    for spelling in spellings:
        budget = parse_budget(spelling)
        assert (budget.kind, budget.value, type(budget.value)) == ("bytes", size, int), spelling


@pytest.mark.parametrize(
    ("spelling", "budget"),
    [
        ("50%", Budget("fraction", 0.5)),
        ("50 %", Budget("fraction", 0.5)),
        ("12.3%", Budget("fraction", 0.123)),
        ("100%", Budget("fraction", 1.0)),
        ("MIN", Budget("min")),
        (" Auto", Budget("auto")),
        (Budget("bytes", 3), Budget("bytes", 3)),
    ],
)
def test_shares_and_words(spelling, budget):
    assert parse_budget(spelling) == budget


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        (0.5, "ambiguous.*50% or 0.5GiB"),
        ("6", "ambiguous.*6GiB or 6MiB or 6%"),
        (512, "ambiguous.*512MiB"),
        ("1,5 GB", r"ambiguous.*1\.5 GB or 15 GB"),
        (0, "write min"),
        ("0.1B", "write min"),
        ("0%", "above 0%"),
        ("101%", "at most 100%"),
        ("-1GiB", "negative"),
        ("6 gigs", "unit 'gigs'.*6GiB"),
        ("1e99", r"over 2\*\*63"),
        ("2**30", "cannot be read"),
        ("", "cannot be read"),
        (float("nan"), "cannot be read"),
        (float("inf"), "cannot be read"),
        (True, "not a number or text"),
        (None, "not a number or text"),
    ],
)
def test_what_is_ambiguous_or_impossible_is_refused_with_a_remedy(spelling, message):
    with pytest.raises(ValueError, match=message):
        parse_budget(spelling)


def test_a_plain_size_may_be_zero_but_not_a_share():
    assert parse_size(0) == parse_size("0GiB") == 0
    with pytest.raises(ValueError, match="unit '%'"):
        parse_size("10%")
    with pytest.raises(ValueError, match=r"Write 2GiB or 2MiB\.$"):
        parse_size(2)


@seeded
@given(
    st.builds(Budget, st.just("bytes"), st.integers(1, 2**50))
    | st.builds(Budget, st.just("fraction"), st.floats(1e-9, 1))
)
def test_a_budget_prints_as_text_that_reads_back_exactly(budget):
    assert parse_budget(str(budget)) == budget
