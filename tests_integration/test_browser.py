"""The demo as a user meets it: started by its command, and used in Chromium."""

import os
import re
import shutil
import subprocess
import sys
from base64 import b64decode
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import duckdb
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from dagster_malloy_demo.folder import write_project
from tests_integration.dev_server import free_port

pytestmark = pytest.mark.slow

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 120_000
# What the demo's own charts lack: too many bars, dates on the axis, and negative money.
MARGIN = """
import "shop.malloy"
# bar_chart
query: margin is sales -> {
  group_by: ordered_on
  aggregate:
    # currency
    margin is revenue - 2000
    order_count
  order_by: ordered_on
}
"""
# An image's SVG cannot be inspected, so a copy is laid out in the page.
LABELS = """image => {
    const copy = document.body.appendChild(document.createElement("div"));
    const bytes = Uint8Array.from(atob(image.src.split(",")[1]), each => each.charCodeAt(0));
    copy.innerHTML = new TextDecoder().decode(bytes);
    const labels = [...copy.querySelectorAll("text")].map(text => {
        const {left, right} = text.getBoundingClientRect();
        return {text: text.textContent.trim(), left, right, colour: getComputedStyle(text).fill};
    });
    copy.remove();
    return labels;
}"""
BACKGROUND = """element => {
    const colour = each => getComputedStyle(each).backgroundColor;
    while (colour(element).endsWith(", 0)")) element = element.parentElement;
    return colour(element);
}"""


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    if not chromium:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("There is no `chromium` on PATH. On Debian: apt-get install chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1600, "height": 1600})
        page.set_default_timeout(PATIENCE_MS)
        yield page
        browser.close()


@pytest.fixture
def demo(page, tmp_path):
    """Yield the demo's process and the address that it prints."""
    write_project(tmp_path / "malloy_demo")
    (tmp_path / "malloy_demo" / "models" / "charts.malloy").write_text(MARGIN)
    port = free_port()
    command = shutil.which("dagster-malloy-demo", path=Path(sys.executable).parent)
    arguments = [command, "--port", str(port), "--no-browser"]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(line.strip() for line in process.stdout if f":{port}/" in line)
        finally:
            process.terminate()
            process.communicate()


def entry(page, name):
    """Return the row of an asset's metadata. Short Markdown is shown in it."""
    return page.get_by_role("row").filter(has=page.get_by_role("cell", name=name, exact=True))


def open_markdown(page, name):
    page.get_by_role("row").filter(has_text=name).get_by_text("Show Markdown").click()
    return page.get_by_role("dialog")


def rows_of(place):
    expect(place.locator("tbody td").first).to_be_visible()
    return [row.locator("td").all_inner_texts() for row in place.locator("tbody tr").all()]


def luminance(colour):
    """As WCAG defines it, for a CSS colour such as `rgb(1, 2, 3)`."""
    shares = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in shares]
    return sum(c * weight for c, weight in zip(linear, (0.2126, 0.7152, 0.0722), strict=True))


def chart_labels(dialog, name):
    """Return a chart's labels, having seen that it loads and is legible in both themes."""
    picture = dialog.get_by_role("img", name=name).first
    expect(picture).to_have_js_property("complete", True)
    assert picture.evaluate("image => image.naturalWidth") > 200
    labels = picture.evaluate(LABELS)
    for theme in ("dark", "light"):
        dialog.page.emulate_media(color_scheme=theme)
        background = luminance(picture.evaluate(BACKGROUND))
        assert (background < 0.5) == (theme == "dark")
        for colour in {label["colour"] for label in labels}:
            darker, lighter = sorted([background, luminance(colour)])
            assert (lighter + 0.05) / (darker + 0.05) > 3
    return labels


def expect_dates_apart(labels, pattern):
    dates = [label for label in labels if re.fullmatch(pattern, label["text"])]
    assert len(dates) >= 4
    assert all(left["right"] < right["left"] for left, right in pairwise(dates))


def sql(folder, statement):
    with duckdb.connect(folder / "data" / "shop.duckdb") as database:
        return database.execute(statement).fetchall()


def working_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()) == folder.resolve():
                found.append(process.cmdline())
    return found


def read_a_mart(page, url):
    page.goto(f"{url}/assets/marts/category_revenue")
    expect(entry(page, "revenue").get_by_text("Money taken, less returns.")).to_be_visible()
    assert rows_of(entry(page, "column_sources").get_by_role("table")) == [
        ["category", "staging/products", "category"],
        ["revenue", "raw/orders", "discount, quantity, status"],
        ["", "staging/products", "price"],
        ["units_sold", "raw/orders", "quantity"],
        ["return_rate", "raw/orders", "status"],
        ["", "staging/current_orders", "counts rows"],
        ["Joined on", "raw/orders", "product_id"],
        ["", "staging/products", "id"],
    ]
    preview = open_markdown(page, "preview")
    words = [label["text"] for label in chart_labels(preview, "bar chart")]
    assert {"$0", "$1M", "0%", "15%"} < set(words)
    assert words.count("Camping") == 2  # One panel for each format.
    expect(preview.get_by_text("Not in the chart: Units.")).to_be_visible()


def read_the_charts(page, url):
    page.goto(f"{url}/assets/shop/sales/sales_dashboard")
    report = open_markdown(page, "report")
    expect(report.get_by_role("cell", name="20,000")).to_be_visible()
    expect_dates_apart(chart_labels(report, "line chart"), r"202\d-\d\d")
    assert "Norway" in [label["text"] for label in chart_labels(report, "bar chart")]

    page.goto(f"{url}/assets/charts/margin")
    preview = open_markdown(page, "preview")
    labels = chart_labels(preview, "bar chart")
    expect_dates_apart(labels, r"2024-\d\d-\d\d")
    expect(preview.get_by_text("The chart shows 40 of 731 rows.")).to_be_visible()
    expect(preview.get_by_text("Not in the chart: Orders.")).to_be_visible()
    bars = preview.get_by_role("img", name="bar chart").get_attribute("src").split(",")[1]
    assert b64decode(bars).count(b'fill="#6b63f0"') == 40
    for texts in ([label["text"] for label in labels], [row[1] for row in rows_of(preview)]):
        assert {re.sub(r"[\d,.]+", "1", text) for text in texts if "$" in text} == {"$1", "-$1"}


def read_a_partition(page, url, folder, month):
    [(revenue, orders)] = sql(
        folder,
        f"SELECT revenue, order_count FROM analytics.monthly_sales WHERE order_month = '{month}-01'",
    )
    page.goto(f"{url}/assets/marts/monthly_sales?view=partitions&partition={month}-01")
    [row] = rows_of(entry(page, "preview").get_by_role("table"))
    assert (row[0][:7], row[1], row[2]) == (month, f"${revenue:,.0f}", f"{orders:,}")
    assert entry(page, "preview").bounding_box()["y"] < entry(page, "ddl").bounding_box()["y"]
    assert ["order_count", "staging/current_orders", "counts rows"] in rows_of(
        entry(page, "column_sources").get_by_role("table")
    )


def materialize_a_mart(page, url, folder):
    # The edit shows only in a run that the UI launched.
    sql(folder, "UPDATE analytics.products SET category = 'Glamping' WHERE category = 'Camping'")
    page.goto(f"{url}/assets/marts/category_revenue")
    page.get_by_role("button", name="Materialize").click()
    run = page.get_by_role("link", name="View", exact=True).get_attribute("href")
    page.goto(url + run)
    expect(page.get_by_text(re.compile("^(Success|Failure)$")).first).to_have_text("Success")

    page.goto(f"{url}/assets/marts/category_revenue")
    expect(open_markdown(page, "preview").get_by_role("cell", name="Glamping")).to_be_visible()

    page.goto(f"{url}/assets/marts/category_revenue?view=checks")
    expect(page.get_by_text("Succeeded").first).to_be_visible()
    expect(page.locator(f'a[href^="{run}"]').first).to_be_visible()


def reload_a_typo(page, graph, folder):
    model = folder / "models" / "shop.malloy"
    model.write_text(model.read_text().replace("aggregate:", "agregate:", 1))
    page.goto(graph)
    page.get_by_role("button", name="Reload definitions").click()
    error = page.get_by_role("dialog")
    expect(error).to_contain_text('"agregate:" is not a keyword. Did you mean "aggregate:"?')
    assert len(re.findall(r"\.malloy(?:nb)?:\d+", error.inner_text())) == 1


# One test, because each worker of a parallel run would otherwise start a demo of its own.
@pytest.mark.timeout(600)
def test_a_user_explores_the_demo_materializes_an_asset_and_stops_it(demo, page, tmp_path):
    (process, graph), folder = demo, tmp_path / "malloy_demo"
    url = graph.partition("/asset-groups")[0]
    page.goto(graph)
    # One asset of each group, which shows only if the group is expanded.
    for name in ("orders", "products", "sales", "daily_sales", "notebook", "revenue_forecast"):
        expect(page.locator("foreignObject").get_by_text(name, exact=True).first).to_be_attached()

    for theme, month in [("light", "2024-02"), ("dark", "2025-11")]:
        page.emulate_media(color_scheme=theme)
        read_a_partition(page, url, folder, month)
        read_a_mart(page, url)
    read_the_charts(page, url)

    page.goto(f"{url}/assets/shop/sales?view=checks&checkDetail=check_discounts_are_allowed")
    failing = open_markdown(page, "failing_rows")
    expect(failing.get_by_role("cell", name=re.compile(r"^(75|90)\.00%$"))).to_have_count(3)

    page.goto(f"{url}/automation")
    expect(page.get_by_role("link", name="every_night")).to_be_visible()

    materialize_a_mart(page, url, folder)
    reload_a_typo(page, graph, folder)

    assert working_in(folder)
    process.terminate()
    assert process.wait() == 0
    assert working_in(folder) == []
