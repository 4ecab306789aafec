"""The `larger` command, which needs a card or the null GPU."""

import json

import pytest
from test_commands import EAGER, run


@pytest.mark.cuda
@pytest.mark.slow
def test_larger_counts_the_peak_and_the_copies_of_both(tmp_path):
    sizes = "--layers", 8, "--width", 1024, "--length", 600
    run("larger", *sizes, *EAGER, "--updates", 1, "--out", out := tmp_path / "larger.json")
    peer, ours = json.loads(out.read_text())
    assert ours["reserved"] <= peer["reserved"]
    assert 0 < peer["sent"] < peer["fetched"] < ours["fetched"]
    assert peer["seconds"] > 0 < ours["seconds"]
