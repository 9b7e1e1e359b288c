from dagster_malloy.rendering.lineage import render_column_lineage


def test_each_column_lists_its_raw_columns_by_asset(read):
    margin = [("raw/items", "price"), ("raw/catalog", "cost"), ("raw/items", "count")]
    margin = [("value", *each) for each in margin]
    rows = [("join", "raw/items", "id"), ("filter", "raw/items", "day"), ("grouping", "a", "b")]
    columns = {"margin": margin * 2, "constant": [], "n": [("count", "raw/items", "")], "": rows}
    page = read(render_column_lineage(columns))
    assert page.tables == [
        [
            ["Column", "Raw asset", "Raw columns"],
            ["margin", "raw/catalog", "cost"],
            ["", "raw/items", "count, price"],
            ["constant", "none found", ""],
            ["n", "raw/items", "counts rows"],
            ["Filtered by", "raw/items", "day"],
            ["Joined on", "raw/items", "id"],
        ]
    ]
    assert page.paragraphs == []


def test_no_columns_make_no_table():
    assert render_column_lineage({}) == ""


def test_names_stay_text(read):
    name = "a|b `c` [d](e) <f> *g* www.a.example\\"
    page = read(render_column_lineage({name: [("value", name, name), ("value", name, "z\nz")]}))
    assert page.tables[0][1:] == [[name, name, f"{name}, z↵z"]]
    assert not page.kinds & {"link_open", "html_inline", "em_open"}


def test_large_lineage_is_cut_and_says_so(read):
    sources = [("value", "raw/t", f"{index:02}" + "é" * 300) for index in range(25)]
    markdown = render_column_lineage({f"c{index}": sources for index in range(2000)})
    page = read(markdown)
    assert len(markdown.encode()) <= 50_000
    assert page.tables[0][2] == ["", "", "… 5 more"]
    assert page.paragraphs == [f"Showing {len(page.tables[0]) // 2} of 2,000 columns."]
