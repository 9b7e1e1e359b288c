import sys
from datetime import date
from decimal import Decimal

import pytest

from dagster_malloy.rendering.results import render_result, rows_needed
from dagster_malloy_warehouses.samples import SAMPLE_ITEMS, Sample
from malloy_core.compile.types import Field

BRAND, STORE = Field("brand", "string"), Field("store", "string")
DAY, PRICE = Field("day", "date"), Field("price", "number")
SALES = Field("sales", "number", measure=True, tags={"currency": True, "label": "Sales"})
COST = Field("cost", "number", measure=True)
BAR = {"bar_chart": True}
ROWS = [
    {"brand": "Zed", "store": "N", "day": date(2024, 1, 1), "sales": Decimal(40_000), "cost": 1},
    {"brand": "Ace", "store": "S", "day": date(2024, 2, 1), "sales": 10_000, "cost": 2},
]


def marks(page, colour="#6b63f0"):
    paths = page.pictures[0].findall(".//{*}path")
    return [path.get("d") for path in paths if colour in (path.get("fill"), path.get("stroke"))]


def test_bars_keep_their_order_and_are_as_tall_as_their_values(show):
    page = show([BRAND, SALES], ROWS, BAR)
    assert page.words()[:3] == ["Zed", "Ace", "brand"]
    assert {"$0", "$40k", "Sales"} <= set(page.words())
    assert [bar.split("v")[1].split("h")[0] for bar in marks(page)] == ["200", "50"]


def test_a_preview_shows_its_rows_beneath_its_chart(show):
    page = show([BRAND, SALES, COST], ROWS, BAR, max_rows=1)
    assert len(page.pictures) == 1
    assert page.tables == [[["brand", "Sales", "cost"], ["Zed", "$40,000.00", "1"]]]


def test_a_time_goes_on_the_x_axis_and_another_dimension_makes_series(show):
    words = show([STORE, DAY, SALES], ROWS, {"line_chart": True}).words()
    assert words.index("day") < words.index("Sales")
    assert words[-3:] == ["N", "S", "store"]


def test_tags_choose_the_channels_title_and_size(show):
    options = {"x": "store", "series": "brand", "y": "cost", "title": "T", "size": "xl"}
    page = show([BRAND, STORE, SALES, COST], ROWS, {"bar_chart": options})
    assert page.words()[:3] == ["N", "S", "store"]
    assert {"cost", "T"} <= set(page.words())
    assert int(page.pictures[0].get("height")) > 400


def test_several_measures_make_series(show):
    page = show([BRAND, SALES, COST], ROWS, {"viz": {"=": "bar", "y": ["sales", "cost"]}})
    assert page.words()[-2:] == ["Sales", "cost"]


def test_a_scatter_has_a_point_for_each_row_with_both_values(show):
    rows = [{"price": 1, "cost": cost} for cost in (1, 2.5, None, float("inf"), 4)]
    (dots,) = marks(show([PRICE, COST], rows, {"scatter_chart": True}))
    assert dots == "M240,200h0M240,100h0M240,0h0"


def test_bars_over_time_keep_the_first_rows_and_run_from_old_to_new(show):
    rows = [{"day": date(2024, 1, day), "cost": 1} for day in (3, 2, 1)]
    page = show([DAY, COST], rows, {"bar_chart": {"x": {"limit": 2}}})
    assert page.words()[:3] == ["2024-01-02", "2024-01-03", "day"]


def test_years_get_whole_ticks(show):
    rows = [{"price": year, "cost": 1} for year in (2023, 2024)]
    assert show([PRICE, COST], rows, {"line_chart": True}).words()[:3] == ["2023", "2024", "price"]


def test_odd_names_and_values_stay_text_in_a_picture(show):
    name, value = "a.b['c\"]\\", '<a> & "1.23456"'
    page = show([Field(name, "string"), COST], [{name: value + "\x00", "cost": 1}], BAR)
    assert page.words()[:2] == [value + "\ufffd", name]


def test_a_category_named_like_a_javascript_property_is_drawn(show):
    page = show([BRAND, COST], [{"brand": "constructor", "cost": 1}], BAR)
    assert (page.words()[0], len(marks(page))) == ("constructor", 1)


def test_fields_of_unknown_type_are_charted_by_their_values(show):
    fields = [Field("brand", "unknown"), Field("cost", "unknown")]
    assert len(marks(show(fields, ROWS, BAR))) == 2


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ([BRAND, STORE], "the y axis needs a measure that is a number"),
        ([SALES, COST], "the x axis needs exactly one dimension"),
        ([BRAND, STORE, DAY, SALES], "the dimension store is neither the x axis nor a series"),
    ],
)
def test_fields_that_fit_no_chart_make_a_table_that_says_why(show, fields, why):
    page = show(fields, ROWS, BAR)
    assert (len(page.tables[0]), page.pictures) == (3, [])
    assert page.paragraphs == [f"No chart: {why}."]


def test_a_chart_that_is_nested_too_deep_says_so(show):
    inner = Field("inner", "record", 1, (BRAND, COST), tags=BAR)
    page = show([Field("outer", "record", 1, (inner,))], [{"outer": [{"inner": ROWS}]}])
    assert page.tables[0][1] == ["Zed", "1"]
    assert page.paragraphs[0].startswith("No chart of inner: a table draws charts only")


def test_a_chart_over_the_size_limit_makes_a_table_that_says_so(read):
    markdown = render_result([BRAND, COST], BAR, Sample(tuple(ROWS), 2), max_rows=9, budget=900)
    assert read(markdown).paragraphs[0].endswith("would exceed the size limit.")
    assert len(read(markdown).tables[0]) == 3


def test_a_chart_says_what_it_left_out(show):
    rows = [{"brand": f"b{n}", "store": f"s{n % 12}", "cost": n % 12} for n in range(60)]
    page = show([BRAND, STORE, COST], rows, BAR, total=5000)
    assert page.paragraphs[1:2] == [
        "The chart shows 40 of 5,000 rows. Only the largest 10 series are drawn."
        " Only the first 40 categories are drawn."
    ]
    assert not {"s0", "s1"} & set(page.words())


def test_only_a_chart_needs_more_rows():
    assert rows_needed({}, [DAY, SALES], 10) == 10
    assert rows_needed({"line_chart": True}, [DAY, SALES], 10) == 1000
    assert rows_needed({"line_chart": True}, [DAY, SALES], 0) == 0


def test_without_the_extra_a_chart_is_a_table(show, monkeypatch):
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    assert rows_needed(BAR, [BRAND, SALES], 10) == 10
    page = show([BRAND, SALES], ROWS, BAR)
    assert page.tables[0][1] == ["Zed", "$40,000.00"]
    assert page.paragraphs == ["No chart: install dagster-malloy[charts] to draw charts."]


def test_a_picture_is_small():
    sample = Sample(tuple({"brand": f"b{n}", "sales": n / 7} for n in range(10)), 10)
    assert len(render_result([BRAND, SALES], BAR, sample, max_rows=10)) < 8000


def test_a_nested_chart_is_drawn_in_its_cell(show):
    fields = [STORE, Field("top", "record", 1, (BRAND, SALES), tags=BAR)]
    page = show(fields, [{"store": "N", "top": ROWS}, {"store": "S", "top": []}])
    assert page.tables == [[["store", "top"], ["N", "bar chart"], ["S", "∅"]]]
    assert page.words()[:2] == ["Zed", "Ace"]


def test_a_dashboard_shows_figures_tables_and_charts_group_by_group(show):
    fields = [
        STORE,
        SALES,
        Field("table", "record", 1, (BRAND,), tags={"label": "Brands"}),
        Field("chart", "record", 1, (BRAND, COST), tags=BAR),
    ]
    rows = [{**row, "table": ROWS[:1] * (SAMPLE_ITEMS + 1), "chart": [row]} for row in ROWS]
    page = show(fields, rows, {"dashboard": True}, total=9, max_rows=2)
    assert page.headings == ["store: N", "Brands", "chart", "store: S", "Brands", "chart"]
    assert page.tables[:2] == [[["Sales"], ["$40,000.00"]], [["brand"], ["Zed"], ["Zed"]]]
    assert [page.words(0)[0], page.words(1)[0]] == ["Zed", "Ace"]
    assert page.paragraphs[0] == "Showing the first 2 rows; there are more."
    assert page.paragraphs[-1] == "Showing 2 of 9 groups."


def test_a_huge_dashboard_is_cut_in_bytes(read):
    fields = [STORE, Field("all", "record", 1, (BRAND,))]
    sample = Sample(({"store": "N", "all": [{"brand": "é" * 500}] * 50},) * 50, 50)
    markdown = render_result(fields, {"dashboard": True}, sample, max_rows=50)
    assert len(markdown.encode()) <= 200_000
    assert read(markdown).paragraphs[-1] == "Showing 3 of 50 groups."


def test_a_query_overrides_and_takes_back_the_tags_that_it_inherits(shop, read):
    assets = shop.load("""
        source: sales is orders extend {
          # hidden
          dimension: who is users.name
          # currency
          measure: takings is amount.sum()
          # bar_chart
          view: by_user is { group_by: users.name; aggregate: takings }
        }
        # line_chart
        query: lined is sales -> by_user
        # -bar_chart
        query: plain is sales -> by_user
        query: bare is sales -> {
          # -hidden
          group_by: who
          # -currency
          aggregate: takings
        }
    """)
    run = shop.run(assets)
    assert run.metadata("m/lined")["preview"].startswith("![line chart]")
    assert read(run.metadata("m/plain")["preview"]).pictures == []
    [table] = read(run.metadata("m/bare")["preview"]).tables
    assert table == [["who", "takings"], ["Ann", "30"], ["Bo", "5"]]


def test_a_chart_of_a_nest_that_was_cut_says_that_series_may_be_missing(show):
    fields = [Field("chart", "record", 1, (BRAND, STORE, COST), tags={"line_chart": True})]
    for size in (SAMPLE_ITEMS, SAMPLE_ITEMS + 1):
        nest = [{**ROWS[0], "brand": str(n)} for n in range(size)]
        page = show(fields, [{"chart": nest}], {"dashboard": True})
        assert ("series may be missing" in " ".join(page.paragraphs)) == (size > SAMPLE_ITEMS)
