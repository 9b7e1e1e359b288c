import re
from datetime import date, datetime, timedelta
from itertools import pairwise

import pytest

from malloy_core.compile.types import Field

BRAND, STORE = Field("brand", "string"), Field("store", "string")


def measure(name, **tags):
    return Field(name, "number", measure=True, tags=tags)


ORDERS, RATE = measure("orders"), measure("rate", percent=True)
ROWS = [{"brand": "A", "orders": 1500, "rate": 0.2}, {"brand": "B", "orders": 500, "rate": 0.1}]


@pytest.mark.parametrize("kind", ["bar_chart", "line_chart"])
def test_each_measure_keeps_its_own_format(show, kind):
    words = show([BRAND, RATE, ORDERS], ROWS, {kind: {"y": ["rate", "orders"]}}).words()
    assert {"20%", "1,500"} <= set(words)
    assert max(float(word[:-1]) for word in words if word.endswith("%")) == 20


def test_the_legend_lists_measures_in_the_order_of_their_panels(show):
    words = show([BRAND, RATE, ORDERS], ROWS, {"bar_chart": {"y": ["rate", "orders"]}}).words()
    assert [word for word in words if word in ("rate", "orders")] == ["rate", "orders"] * 2


@pytest.mark.parametrize(
    ("tags", "value", "tick"),
    [
        ({"currency": True}, -40_000, "-$40k"),
        ({"currency": "euro"}, -2000, "-€2,000"),
        ({"number": "$#,##0"}, -2, "-$2"),
        ({"number": "0.0%"}, 0.4, "40%"),
        ({"duration": "minutes"}, 40, "40 minutes"),
        ({"number": "id"}, 40_000, "40000"),
        ({}, 4e9, "4B"),
        ({}, 4e40, "4e+40"),
    ],
)
def test_an_axis_is_written_in_the_format_of_its_field(show, tags, value, tick):
    page = show([BRAND, measure("n", **tags)], [{"brand": "A", "n": value}], {"bar_chart": True})
    assert tick in page.words()


def test_stacked_bars_fit_their_axis(show):
    rows = [{"brand": "A", "store": f"s{n}", "orders": n} for n in (30, 50, -40)]
    words = show([BRAND, STORE, ORDERS], rows, {"bar_chart": {"stack": True}}).words()
    assert {"-40", "80"} <= set(words)


@pytest.mark.parametrize("kind", ["bar_chart", "line_chart", "scatter_chart"])
def test_a_measure_that_is_not_drawn_is_named(show, kind):
    page = show([BRAND, ORDERS, RATE], ROWS, {kind: True})
    assert page.paragraphs[1] == "Not in the chart: rate."


def test_a_measure_without_values_is_named(show):
    rows = [{**row, "rate": None} for row in ROWS]
    page = show([BRAND, ORDERS, RATE], rows, {"bar_chart": {"y": ["orders", "rate"]}})
    assert page.paragraphs[1].endswith("Not in the chart: rate.")


def test_the_limit_on_series_never_drops_the_smaller_measure(show):
    rows = [{**ROWS[0], "store": f"s{n}", "orders": -1000 * n} for n in range(12)]
    page = show([BRAND, STORE, ORDERS, RATE], rows, {"bar_chart": {"y": ["orders", "rate"]}})
    assert {"s11 · orders", "s11 · rate"} <= set(page.words())


def test_the_note_counts_the_rows_that_are_drawn(show):
    rows = [{"brand": f"b{n}", "orders": n or None} for n in range(500)]
    page = show([BRAND, ORDERS], rows, {"bar_chart": True}, total=900)
    assert page.paragraphs[1:] == [
        "The chart shows 40 of 900 rows. Only the first 40 categories are drawn."
        " Null, NaN and infinite values are not drawn.",
        "Showing 10 of 900 rows.",
    ]


@pytest.mark.parametrize("kind", ["bar_chart", "line_chart"])
@pytest.mark.parametrize("size", ["xs", "md"])
@pytest.mark.parametrize(
    ("field", "times"),
    [
        (Field("t", "date"), [date(2024, 3, 1) + timedelta(n) for n in range(35)]),
        (Field("t", "date", timeframe="month"), [date(2024, n, 1) for n in range(2, 13)]),
        (Field("t", "timestamp"), [datetime(2024, 3, 1, 1, n) for n in (0, 1, 2, 58, 59)]),
    ],
)
def test_dates_show_the_year_and_never_overlap(show, kind, size, field, times):
    page = show([field, ORDERS], [{"t": t, "orders": 1} for t in times], {kind: {"size": size}})
    labels = page.pictures[0].findall(".//{*}text")[: page.words().index("t")]
    assert labels
    assert all(node.text.startswith("2024-") for node in labels)
    centres = [float(re.match(r"translate\(([^,]*)", node.get("transform"))[1]) for node in labels]
    # A digit of 11 px Arial is 6.1 px wide.
    assert all(right - left > 6.1 * len(labels[0].text) for left, right in pairwise(centres))


@pytest.mark.parametrize(
    "names",
    [
        [f"Outdoor and camping equipment: {end}" for end in ("tents", "tarps", "stoves")],
        [f"Northern region of {c} and its isles, {n}" for c in ("Spain", "Italy") for n in (1, 2)],
        [f"{'x' * 40}{a}{'y' * 40}{b}" for a in "ab" for b in "cd"],
    ],
)
def test_long_labels_and_legends_are_told_apart(show, names):
    rows = [{"brand": name, "store": name, "orders": 1} for name in names]
    words = show([BRAND, STORE, ORDERS], rows, {"bar_chart": True}).words()
    axis, legend = words[: len(names)], words[-len(names) - 1 : -1]
    assert len(set(axis)) == len(names)
    assert sorted(axis) == sorted(legend)
    for label, name in zip(axis, names, strict=True):
        assert (label[:8], len(label) <= 52) == (name[:8], True)
        assert name.startswith("x") or label[-1] == name[-1]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"y": "order"}, 'y=order names no field that it can draw. Did you mean "orders"?'),
        ({"y": ["orders", "zz"]}, "y=zz names no field that it can draw."),
        ({"series": "zz"}, "series=zz names no field that it can draw."),
        ({"y": "brand"}, "the y axis needs numbers, and brand is none."),
    ],
)
def test_a_mistake_in_a_charts_tag_is_named(show, options, why):
    page = show([BRAND, ORDERS, RATE], ROWS, {"bar_chart": options})
    assert (page.pictures, page.paragraphs) == ([], [f"No chart: {why}"])
