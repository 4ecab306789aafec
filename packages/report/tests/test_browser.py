"""The page in headless Chromium: the one on PATH, or the one that CHROMIUM names."""

import os
import shutil

import pytest
from chains import HOSTILE, KIB, chain, mixed, reported

pytestmark = pytest.mark.browser

NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if not found:
        pytest.fail("No Chromium is on PATH. Install it, or set CHROMIUM to its path.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=["--disable-quic"])


@pytest.fixture
def report():
    return reported(chain(12, module=HOSTILE, source=HOSTILE), 50 * KIB)


@pytest.fixture
def page(browser, report, tmp_path):
    """Fails the test if the page logs an error or asks for anything but itself."""
    file = tmp_path / "plan.html"
    file.write_text(report.to_html(HOSTILE), encoding="utf-8")
    with browser.new_context(offline=True) as context:
        page, requests, errors = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(file.as_uri())
        yield page
    assert (requests, errors) == ([file.as_uri()], [])


def figures(page, cells):
    return page.locator(cells).evaluate_all("cells => cells.map(cell => +cell.dataset.value)")


@pytest.mark.parametrize(
    ("plot", "labels"),
    [(".timeline", {"forward", "backward", "budget"}), (".frontier", {"chosen", "budget"})],
)
def test_each_plot_is_drawn_with_the_budget(page, plot, labels):
    assert page.locator(f"{plot} > svg").bounding_box()["height"] > 150
    assert labels <= set(page.locator(f"{plot} text").all_text_contents())


def test_a_heading_sorts_by_value_and_a_second_click_reverses(page):
    sizes, table = ".decisions tbody td:nth-child(2)", page.locator(".decisions")
    before = figures(page, sizes)
    assert before != sorted(before, reverse=True)
    table.get_by_role("button", name="Size").click()
    assert figures(page, sizes) == sorted(before, reverse=True)
    table.get_by_role("button", name="Size").click()
    assert figures(page, sizes) == sorted(before)


def test_layers_sort_by_number(page):
    page.locator(".decisions").get_by_role("button", name="Module").click()
    names = page.locator(".decisions tbody td:nth-child(6)").all_text_contents()
    layers = [int(name.removeprefix("layers.")) for name in names if name.startswith("layers.")]
    assert layers == sorted(layers)
    assert {9, 10} <= set(layers)


def test_the_rows_sum_to_the_totals_below_them(page):
    for table, column in (".live", 1), (".decisions", 2), (".decisions", 3):
        rows = figures(page, f"{table} tbody td:nth-child({column})")
        assert sum(rows) == sum(figures(page, f"{table} tfoot td:nth-child({column})")) > 0


def test_names_are_shown_as_text_and_never_run(page):
    assert page.title() == page.locator("h1").text_content() == HOSTILE
    assert HOSTILE in page.locator(".decisions td").all_text_contents()
    assert page.evaluate("window.ran") is None


def test_nothing_sticks_out_of_a_narrow_window(page):
    page.set_viewport_size({"width": 600, "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth") <= 600


class TestAChain:
    @pytest.fixture
    def report(self):
        return mixed(why=HOSTILE, tower=HOSTILE)

    def test_it_is_drawn_with_the_budget_and_its_rows_sum(self, page):
        assert page.locator(".chain > svg").bounding_box()["height"] > 150
        assert "budget" in page.locator(".chain text").all_text_contents()
        for column in 2, 3, 4:
            rows = figures(page, f".links tbody td:nth-child({column})")
            assert [sum(rows)] == figures(page, f".links tfoot td:nth-child({column})")

    def test_its_reasons_are_text_and_fit_a_narrow_window(self, page):
        assert page.locator(".note").text_content() == f"Uncompiled in {HOSTILE}.0-3: {HOSTILE}"
        assert page.evaluate("window.ran") is None
        page.set_viewport_size({"width": 600, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= 600
