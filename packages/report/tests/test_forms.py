"""A report as text, as JSON and as a page. `test_browser.py` shows the page in Chromium."""

import json
import re
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from chains import HOSTILE, KIB, chain, mixed, reported

from tightfit_report import Footprint, Report, format_size

SNAPSHOT = """\
Kernels             those of cpu; another device has others, and other figures
Budget              9.0 KiB
Predicted peak      8.0 KiB: fits, with 1016 B to spare
Parameters          8.0 KiB
Optimizer state     4.0 KiB for AdamW, which is assumed
Whole device        20.0 KiB at most
  of which          parameters 8.0 KiB, optimizer state 4.0 KiB, step 8.0 KiB
  by phase          between iterations 12.0 KiB, forward and backward 20.0 KiB, update 14.0 KiB

Chosen plan         8.0 KiB, at 1.239x the fastest plan's cost
Gap to the bound    its cost is 14.7% above a lower bound on any plan's
Kept                5.0 KiB, from forward to backward
Recomputed          2.0 MFLOP, 25.0% on top of 8.0 MFLOP

Frontier (6 found)
    Peak     Cost
--------- -------- --------
11.0 KiB   1.000x   fastest
 9.0 KiB   1.119x
 8.0 KiB   1.239x   chosen
 8.0 KiB   1.358x
 7.0 KiB   1.597x   floor

Live at the peak
   Size    Share   Count   What                Module     Line
-------- -------- ------- ------------------- ---------- ---------
8.0 KiB    99.9%       5   mm                  layers.*   net.py:7
    4 B     0.0%       1   incoming gradient
    4 B     0.0%       1   sum
8.0 KiB   100.0%       7   total
"""


def test_the_text_of_a_small_step():
    report = reported(chain(4), 9 * KIB)
    footprint = Footprint(parameters=8 * KIB, assumed_state=4 * KIB, gradients=2 * KIB)
    report = replace(report, footprint=footprint)
    assert str(report) + "\n" == SNAPSHOT


@pytest.mark.parametrize(
    ("update", "verdict"),
    [(0, "27.0 KiB at most .* fits, with 2.0 KiB"), (9 * KIB, "31.0 KiB at most .* FIT, by 2.0")],
)
def test_the_whole_device_is_the_highest_phase_against_the_total(update, verdict):
    held = {"parameters": 6 * KIB, "state": 10 * KIB, "gradients": 6 * KIB, "accumulated": 3 * KIB}
    footprint = Footprint(total=30 * KIB, margin=KIB, optimizer="Adam", update=update, **held)
    report = replace(reported(chain(4), 9 * KIB), predicted_peak=8 * KIB, footprint=footprint)
    assert re.search(verdict, str(report))
    assert "10.0 KiB for Adam\n" in str(report)
    assert report.to_html().count("<svg") == 4


def test_rows_beyond_the_first_twelve_are_summed_as_others():
    problem = chain(20)
    ops = tuple(replace(op, source=f"net.py:{line}") for line, op in enumerate(problem.ops))
    table = str(reported(replace(problem, ops=ops))).partition("Live at the peak")[2]
    *sizes, total = map(float, re.findall(r"([\d.]+) KiB", table))
    assert (len(sizes), sum(sizes)) == (13, total)
    assert "others" in table


def test_what_is_held_outside_the_graphs_is_stated():
    report = reported(chain(), 40 * KIB)
    outside = {"uncompiled_bytes": 2 * KIB, "engine_bytes": 3 * KIB}
    text = str(replace(report, graphs=report.graphs * 2, predicted_peak=41 * KIB, **outside))
    assert "DOES NOT FIT, by 1.0 KiB" in text
    assert re.search(r"Uncompiled code +2.0 KiB.*\nDistributed engine +about 3.0 KiB", text)
    assert "Graph 2 of 2" in text


@pytest.mark.parametrize(("returned", "is_noted"), [((), False), ((1,), False), ((8,), True)])
def test_a_large_output_beside_the_loss_gets_a_note_with_the_remedy(returned, is_noted):
    problem = chain()
    report = reported(replace(problem, outputs=(*problem.outputs, *returned)))
    assert ('outputs=["loss"]' in str(report)) == is_noted


def test_a_report_from_before_the_first_step_says_so():
    report = Report(budget=KIB, predicted_peak=0, graphs=())
    assert str(report) == "No training step has run yet."
    assert str(report) in report.to_html()


def test_the_json_is_versioned_and_its_rows_sum():
    found = json.loads(reported(chain(), "min").to_json())
    (graph,) = found["graphs"]
    assert found["version"] == 1
    assert sum(row["bytes"] for row in graph["live"]) == found["predicted_peak"]
    assert graph["frontier"][-1]["peak"] == graph["floor"] == found["budget"]


def test_the_manual_describes_every_field():
    manual = (Path(__file__).parents[3] / "docs" / "internals" / "formats.md").read_text()
    found = json.loads(replace(reported(chain()), footprint=Footprint()).to_json())
    (graph,) = found["graphs"]
    fields = [*found, *graph, *graph["live"][0], *graph["decisions"][0], *graph["frontier"][0]]
    fields += [*found["footprint"], *json.loads(mixed().to_json())["chain"][0]]
    assert [field for field in fields if f"`{field}`" not in manual] == []


def test_names_are_text_in_every_form_and_the_page_links_to_nothing():
    report = reported(chain(2, module=HOSTILE, source=HOSTILE, target=HOSTILE), 8 * KIB)
    tags, links, texts = [], [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name.endswith(("src", "href")))

        def handle_data(self, data):
            texts.append(data)

    Reader().feed(report.to_html(HOSTILE, HOSTILE).replace("<wbr>", ""))
    assert (tags.count("img"), tags.count("script"), tags.count("svg")) == (0, 1, 2)
    assert texts.count(HOSTILE) == 3 + 2 * 3  # the headings, and three cells of each table
    assert [link for link in links if not link.startswith("#")] == []
    assert "[/b]" in str(reported(chain(2, module="[/b]")))


def test_without_matplotlib_the_page_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match='pip install "matplotlib'):
        reported(chain(2)).to_html()


def test_sizes_take_the_unit_that_suits_them():
    sizes = [format_size(size) for size in (0, 1023, -2048, 3 * 2**19, 2**30)]
    assert sizes == ["0 B", "1023 B", "-2.0 KiB", "1.5 MiB", "1.00 GiB"]
