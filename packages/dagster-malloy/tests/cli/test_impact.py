import json
import re

import pytest

MODEL = """
    #(dagster) refresh=incremental watermark=placed merge_key=id not_null=[cents]
    query: staged is orders -> { where: placed > @2020; select: id, placed, cents is amount * 100 }
    #(dagster) references { id="orders.id" }
    query: big is staged -> { where: cents > 1; select: id }
    query: named is orders -> { group_by: users.name; aggregate: n is count() }
    query: counted is orders -> { aggregate: n is count() { where: amount > 5 } }
    query: dropped is orders -> { select: id, amount } -> { select: id }
    source: hidden is duckdb.table('main.orders') extend { except: amount }
    query: block is duckdb.sql(\"""
      SELECT name, max(amount) AS most FROM orders JOIN users ON users.id = user_id GROUP BY 1
    \""") -> { select: name }
    query: check_cents is staged -> { where: cents < 0; select: id }
"""
SQL = {
    "totals.sql": """
        -- #(dagster)
        WITH every AS (SELECT * FROM staged), kept AS (SELECT * FROM every WHERE cents > 0)
        SELECT placed, count(*) AS n FROM kept JOIN users USING (id) GROUP BY ALL
    """,
    "turned.sql": "-- #(dagster)\nSELECT COLUMNS('n.*') FROM users",
}


@pytest.fixture
def impact(shop, on_shop):
    shop.write(MODEL)
    shop.write(SQL)

    def impact(column):
        code, output, error = on_shop("impact", column, "--format", "json")
        assert code == 0, error
        return {(each["asset"], each["column"], each["use"]) for each in json.loads(output)}

    return impact


def test_it_follows_a_column_through_models_sql_checks_and_tags(shop, impact):
    assert impact("orders.amount") == {
        ("m/orders", "amount", "value"),
        ("m/orders", "revenue", "value"),
        ("m/staged", "cents", "value"),
        ("m/big", None, "filter"),
        ("m/counted", "n", "filter"),
        ("m/dropped", None, "value"),
        ("m/hidden", None, "value"),
        ("m/block", None, "value"),
        ("totals", None, "filter"),
        ("m/staged:not_null_cents", "cents", "value"),
        ("m/staged:check_cents", None, "filter"),
    }
    assert impact("users.name") == {
        ("m/users", "name", "value"),
        *((asset, "name", "value") for asset in ("m/named", "m/block")),
        *((asset, None, "grouping") for asset in ("m/named", "m/block")),
        ("turned", None, "unknown"),
    }
    joins = {each for each in impact("main.ORDERS.User_Id") if each[2] != "value"}
    assert joins == {
        ("m/orders", "users", "join"),
        ("m/named", None, "join"),
        ("m/block", None, "join"),
    }
    assert {
        ("m/staged", "id", "join"),
        ("m/big:references_id", "id", "join"),
        ("totals", None, "join"),
    } < impact("orders.id")
    assert {("m/staged", "placed", "filter"), ("m/big", None, "filter")} < impact("orders.placed")
    assert shop.tables().keys() == {"orders", "users"}


def test_it_takes_a_measure_or_a_models_column(shop, impact):
    shop.write(
        {"n.malloy": 'import "m.malloy"\nquery: q is orders -> { aggregate: r is revenue * 2 }'}
    )
    assert impact("orders.revenue") == {("n/q", "r", "value")}
    assert impact("staged.placed") == {
        ("m/staged", "placed", "filter"),
        ("totals", "placed", "value"),
        ("totals", None, "grouping"),
    }


def test_it_lists_all_that_validate_finds_broken_without_a_column(shop, on_shop, impact):
    shop.write({"n.malloy": """
        query: nested is duckdb.table('orders') -> { group_by: id; nest: d is { group_by: placed } }
        query: unnested is nested -> { group_by: d.placed }
        query: renamed is duckdb.table('orders') extend { rename: x is user_id } -> { select: id }
    """})  # fmt: skip
    assert ("n/unnested", "placed", "value") in impact("orders.placed")
    for column in "user_id", "amount", "placed":
        listed = {asset for asset, *_ in impact(f"orders.{column}")}
        shop.sql(f"ALTER TABLE orders RENAME {column} TO gone")
        faults = re.findall(r"(?m)^(\w+)\.malloy:(\d+)", on_shop("validate")[2])
        shop.sql(f"ALTER TABLE orders RENAME gone TO {column}")
        assert faults
        for file, line in faults:
            lines = (shop.models / f"{file}.malloy").read_text().splitlines()[: int(line)]
            name = re.findall(r"(?:source|query): (\w+)", "\n".join(lines))[-1]
            assert f"{file}/{name}" in listed


def test_it_sees_assertions_macros_and_rollups(shop, impact):
    shop.write({
        "macros.sql": "-- #(dagster) macros\nCREATE MACRO low(t) AS TABLE SELECT 1 AS n FROM t WHERE placed < '2000-01-01';",
        "n.malloy": """
            import "m.malloy"
            #(dagster) assert { late="placed > '2000-01-01'" fine="id > 0" } assert_empty { none_low="low()" }
            query: q is orders -> { select: id, placed }
            source: s is orders extend {
              #@ preaggregate grain="placed"
              measure: n is count()
            }
        """,
    })  # fmt: skip
    assert {each for each in impact("orders.placed") if each[0].startswith("n/")} == {
        ("n/q", "placed", "value"),
        ("n/q:late", "placed", "filter"),
        ("n/q:none_low", None, "filter"),
        ("n/s", "placed", "value"),
        ("n/s__rollup__placed", "placed", "value"),
        ("n/s__rollup__placed", None, "grouping"),
    }


def test_what_it_cannot_see_into_is_unknown(shop, impact):
    shop.sql("CREATE VIEW seen AS SELECT id FROM users")
    shop.write({"n.malloy": """
        query: viewed is duckdb.table('seen') -> { select: id }
        query: broken is duckdb.table('users') -> { select: nope }
        query: apart is duckdb.table('orders') -> { select: nope }
    """})  # fmt: skip
    unknown = {asset for asset, _, use in impact("users.name") if use == "unknown"}
    assert unknown == {"n/viewed", "n/broken", "turned"}


def test_a_name_that_is_no_one_column_is_refused(shop, on_shop):
    shop.sql("CREATE SCHEMA a; CREATE SCHEMA b; CREATE TABLE a.t (x INT); CREATE TABLE b.t (x INT)")
    shop.write("source: one is duckdb.table('a.t')\nsource: two is duckdb.table('b.t')")
    for name, message in {
        "orders": "Write TABLE.COLUMN",
        "order.id": 'Did you mean "orders"?',
        "orders.amont": 'Did you mean "amount"?',
        "t.x": 'may mean "a.t" and "b.t"',
    }.items():
        code, _, error = on_shop("impact", name)
        assert (code, message in error) == (1, True), error
    assert on_shop("impact", "a.t.x")[1] == "asset  column  use\nm/one  x       value\n"
