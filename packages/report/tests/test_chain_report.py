"""The report of a step that ran as a chain of blocks."""

import json
import re
from dataclasses import replace
from html import unescape
from itertools import product

import pytest
from chains import HOSTILE, KIB, chain, chained, link, mixed, reported

from tightfit_report import LinkReport

SNAPSHOT = """\
Kernels             those of cpu; another device has others, and other figures
Budget              128.0 KiB
Predicted peak      124.0 KiB: fits, with 4.0 KiB to spare
Peak is in          the backward of head
Extra compute       29.7% of a plain step's FLOPs; those of uncompiled code are estimated
Parked              36.0 KiB of the links' inputs and activations, on the host

The chain
Links       Held     Parked        Peak   Plan         Activations   Input    Blocks
------ ---------- ---------- ----------- ------------ ------------- -------- -------------------
    4    4.0 KiB        0 B    34.0 KiB   uncompiled   recomputed    kept     visual.blocks.0-3
   18        0 B   36.0 KiB    34.0 KiB   plan 1       recomputed    parked   model.layers.0-17
   10   40.0 KiB        0 B    74.0 KiB   plan 1       kept          kept     model.layers.18-27
    4   40.0 KiB        0 B   114.0 KiB   plan 2       kept          kept     model.layers.28-31
    1   10.0 KiB        0 B   124.0 KiB   plan 3       kept          kept     head
   37   94.0 KiB   36.0 KiB   124.0 KiB                                       total

Uncompiled in visual.blocks.0-3: Dynamo cannot enter its kernel.

Plan 1 of 3, for model.layers.0-27

Calls               28 in each step; the figures below are for one call alone
Chosen plan         11.0 KiB, at 1.000x the fastest plan's cost
Saved               10.0 KiB for backward; the chain's table says what becomes of it
Recomputed          0 FLOP, 0.0% on top of 8.0 MFLOP
"""


def table(report):
    """Returns the cells of each row of the text's table, without the total."""
    lines = str(report).partition("The chain\n")[2].partition("\n\n")[0].splitlines()
    return [re.split(r" {2,}", line.strip()) for line in lines[2:-1]]


def plots(report):
    """Returns the labels of each of the page's plots."""
    drawn = re.findall(r"<svg.*?</svg>", report.to_html(), re.DOTALL)
    return [set(re.findall(r"<text[^>]*>([^<]*)", svg)) for svg in drawn]


def test_the_text_of_two_stacks_and_a_head():
    assert str(mixed()).startswith(SNAPSHOT)


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["0", "1", "2"], ["0-2"]),
        (["a.0", "a.1", "b.2", "b.3", "head"], ["a.0-1", "b.2-3", "head"]),
        (["a.0", "a.1", "a.3", "a.9", "a.10"], ["a.{0-1, 3, 9-10}"]),
        (["up.0.res.0", "up.0.res.1", "up.1.res.0"], ["up.0.res.0-1", "up.1.res.0"]),
        (["a.0.mlp", "a.1.mlp", "a.2"], ["a.0-1.mlp", "a.2"]),
        (["fc1", "fc2", "a.01"], ["fc1", "fc2", "a.01"]),
        (["shared.0"] * 12, ["shared.0"]),
    ],
)
def test_a_row_names_exactly_its_blocks(names, rows):
    assert [row[-1] for row in table(chained([link(name) for name in names]))] == rows


def test_kinds_of_block_that_alternate_take_a_row_each():
    rows = table(chained([link(f"layers.{i}", i % 2) for i in range(80)]))
    assert [(row[0], row[3], row[-1]) for row in rows] == [
        ("40", "plan 1", "layers.{0, 2, ..., 78}"),
        ("40", "plan 2", "layers.{1, 3, ..., 79}"),
    ]


def test_a_block_with_graph_breaks_takes_a_row_for_each_part():
    report = chained([link(f"layers.{i}", graph) for i in range(32) for graph in (0, None, 1)])
    assert [(row[3], row[-1]) for row in table(report)] == [
        (plan, "layers.0-31") for plan in ("plan 1", "uncompiled", "plan 2")
    ]


def test_each_reason_for_running_uncompiled_is_one_line_that_names_its_blocks():
    reasons = {"a.0": "It [b]breaks.", "a.1": "It [b]breaks.", "a.2": "Its guards\n  keep failing."}
    reasons |= {"a.3": "", "head": "It [b]breaks."}
    text = str(chained([link(name, None, why_uncompiled=why) for name, why in reasons.items()]))
    assert re.findall("Uncompiled in (.*)", text) == [
        "a.0-1, head: It [b]breaks.",
        "a.2: Its guards keep failing.",
        "a.3: no reason was recorded",
    ]


def test_a_chain_with_no_graph_has_every_form():
    checkpointed = {"activations": "recomputed", "flops": 400, "recomputed_flops": 100}
    report = chained([link("layers.0", None, **checkpointed)])
    assert report.graphs == ()
    for form in str(report), unescape(report.to_html()):
        assert "33.3% of a plain step's FLOPs" in form
        assert "Uncompiled in layers.0" in form
        assert not re.search("No training step|Kernels|Parked", form)
    assert json.loads(report.to_json())["chain"][0]["graph"] is None


def test_the_peak_is_placed_and_what_no_link_counts_is_stated():
    report = chained([link("layers.0"), link("head", 1)], 100 * KIB)
    first = replace(report.chain[0], forward_peak=100 * KIB)
    text = str(replace(report, chain=(first, report.chain[1]), predicted_peak=101 * KIB))
    assert "DOES NOT FIT, by 1.0 KiB" in text
    assert "the forward of layers.0, with 1.0 KiB that" in text


def test_no_figure_of_one_call_is_shown_as_the_steps():
    report = mixed()
    for form in str(report), report.to_html():
        assert form.count("Live at the peak of one call") == 3
        assert not re.search("Outside the graph|bound|floor|over the step|other budgets", form)
    assert ["budget" in labels for labels in plots(report)] == [True] + [False] * 6


@pytest.mark.parametrize(
    ("last", "is_noted"),
    [(link("head", 0), True), (link("head", None), False), (link("layers.1", 0), False)],
)
def test_only_what_the_head_returns_gets_the_note_about_outputs(last, is_noted):
    problem = chain()
    returning = replace(problem, outputs=(*problem.outputs, 8))
    report = chained([link("layers.0", 1), last], problems=[returning, returning])
    assert ('outputs=["loss"]' in str(report)) == is_noted


def test_a_note_that_two_plans_of_a_block_share_is_printed_once():
    report = mixed()
    graphs = tuple(replace(graph, unsplit=("The MLP stays whole.",)) for graph in report.graphs)
    assert str(replace(report, graphs=graphs)).count("The MLP stays whole.") == 1


def test_the_plot_labels_every_choice_even_when_the_colours_run_out():
    fates = ("kept", "parked", "recomputed"), ("kept", "parked", "rebuilt")
    links = [link("a", None, activations=a, input=i, parked_bytes=KIB) for a, i in product(*fates)]
    (labels,) = plots(chained(links))
    assert {f"uncompiled: {a}, input {i}" for a, i in product(*fates)} <= labels
    assert "on the host" in labels
    assert "budget" not in labels


def test_names_and_reasons_stay_text_in_the_page():
    links = [link(HOSTILE, None, why_uncompiled=HOSTILE), link(f"{HOSTILE}.0")]
    page = chained(links).to_html()
    assert (page.count("<img"), page.count("<script")) == (0, 1)
    assert f"Uncompiled in {HOSTILE}: {HOSTILE}" in unescape(page)
    assert f"Plan 1 of 1, for {HOSTILE}.0" in unescape(page)


def test_the_json_stays_version_1_and_holds_every_link():
    report = mixed()
    found = json.loads(report.to_json())
    assert found["version"] == 1
    assert tuple(LinkReport(**each) for each in found["chain"]) == report.chain
    assert json.loads(reported(chain(2)).to_json())["chain"] == []
