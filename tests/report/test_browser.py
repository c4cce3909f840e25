"""The page in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from lifemem_local.report.page import write_report
from tests.report.conftest import MARKUP_LABELS

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
MEASURE_CHARTS_SCRIPT = """figures => figures.map(figure => {
    const chart = figure.querySelector("svg"), frame = chart.getBoundingClientRect();
    const boxes = selector => [...chart.querySelectorAll(selector)].map(
        part => part.getBoundingClientRect());
    return {
        title: figure.ariaLabel,
        height: frame.height,
        marks: boxes("path, use").filter(box => box.width > 0).length,
        labels: boxes("text").length,
        clipped: boxes("text").filter(box => box.left < frame.left - 1
            || box.right > frame.right + 1
            || box.top < frame.top - 1 || box.bottom > frame.bottom + 1).length,
    };
})"""


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_charts_render_without_errors_or_network_requests(full_scores, tmp_path):
    path = tmp_path / "report.html"
    write_report(full_scores, path)
    requests, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda error: errors.append(str(error)))
        page.goto(path.as_uri())
        page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
        charts = page.locator("figure").evaluate_all(MEASURE_CHARTS_SCRIPT)
        text, scripts = page.inner_text("body"), page.locator("script").count()
        broken_links = page.locator("a").evaluate_all(
            "links => links.map(a => a.hash).filter(hash => !document.querySelector(hash))"
        )
        page.set_viewport_size({"width": 390, "height": 800})
        mobile_width = page.evaluate("document.documentElement.scrollWidth")

    assert (requests, errors, scripts, broken_links) == ([path.as_uri()], [], 0, [])
    assert len(charts) == 10
    for chart in charts:
        assert chart["height"] > 60 and chart["marks"] > 3 and chart["labels"] > 3, chart
        assert not chart["clipped"], chart
    assert [answer for answer in MARKUP_LABELS if answer not in text] == []
    assert mobile_width == 390
