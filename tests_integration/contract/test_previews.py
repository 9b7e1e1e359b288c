"""What Dagster shows of a table that keeps rows, and of a long line chart."""

import re
from base64 import b64decode

import dagster as dg
import pytest


def metadata(result):
    events = (event.materialization for event in result.get_asset_materialization_events())
    return {e.asset_key.path[-1]: {k: v.value for k, v in e.metadata.items()} for e in events}


def test_a_table_that_keeps_rows_has_its_count_and_says_which_rows_it_shows(warehouse):
    model = """
        #(dagster) refresh=incremental watermark=placed
        query: latest is orders -> { select: id, placed }
        #(dagster) materialize=snapshot merge_key=id
        query: history is orders -> { select: id, amount }
    """
    warehouse.build(model)
    amount, id_ = map(warehouse.database.quote, ("amount", "id"))
    table = warehouse.database.table("orders")
    warehouse.database.sql(f"UPDATE {table} SET {amount} = 77 WHERE {id_} = 2")
    found = metadata(warehouse.build(model))
    assert [found[name]["dagster/row_count"] for name in ("latest", "history")] == [3, 4]
    assert found["latest"]["preview"].startswith(
        "*Only the rows from 2024-02-29 on, which this run recomputed. The table has 3 rows.*"
    )
    caption, _, head, _, *rows = found["history"]["preview"].splitlines()
    assert head == "| id | amount | valid_from | valid_to |"
    if not warehouse.database.adapter().bills_bytes:  # It lists its rows for free, in any order.
        assert re.fullmatch(r"\| 2 \| 77 \| 20\d\d-.* \| ∅ \|", rows[0])
        assert caption == "*All the versions, newest first. The table has 4 rows.*"
    assert (len(rows), sum("∅" in row for row in rows)) == (4, 3)


@pytest.mark.databases("duckdb", "postgres", "bigquery")
def test_a_long_line_chart_has_every_series_from_end_to_end_with_its_peaks(warehouse):
    warehouse.create("digits", "n", [str(n) for n in range(12)])
    model = """
        source: digits is db.table('SCHEMA.digits')
        source: grid is digits extend {
          join_cross: a is digits, b is digits, c is digits
          dimension: x is a.n * 144 + b.n * 12 + c.n, who is concat('series ', n::string)
        }
        # line_chart { x=x series=who y=y }
        query: five is grid -> {
          where: n < 5
          select: who, x, y is pick 9000 when x = 777 and n = 4 else n + 1
          order_by: who, x
        }
        # line_chart { x=x series=who y=y }
        query: twelve is grid -> { select: who, x, y is n + 1; order_by: who, x }
    """
    found = metadata(warehouse.build(model))
    for name, series in [("five", range(5)), ("twelve", range(2, 12))]:
        preview = found[name]["preview"]
        svg = b64decode(re.search(r"base64,([^)]*)", preview)[1]).decode()
        assert set(re.findall(r"series (\d+)", svg)) == set(map(str, series))
        assert len(re.findall(r'd="M0,[^"]*L480,[\d.]+"', svg)) == len(series)
        assert ("Only the largest 10 series" in preview) == (name == "twelve")
        assert (">8000<" in svg) == (name == "five")


@pytest.mark.databases("duckdb")
def test_each_partition_of_a_range_has_its_whole_chart(warehouse):
    model = """
        #(dagster) partition_by=part
        # line_chart { x=x series=[who, part] y=y }
        query: lines is db.sql(\"""
          SELECT part, part || n AS who, x::INT AS x, 1 AS y
          FROM (VALUES ('a', 20), ('b', 600)) AS p(part, size), range(3) AS s(n), range(600) AS t(x)
          WHERE x < size
        \""") -> { select: part, who, x, y; order_by: who, x }
    """
    assets = warehouse.load(model, partitions_def=dg.StaticPartitionsDefinition(["a", "b"]))
    span = {"dagster/asset_partition_range_start": "a", "dagster/asset_partition_range_end": "b"}
    events = warehouse.run(assets, tags=span).get_asset_materialization_events()
    assert len(events) == 2
    for each in (event.materialization for event in events):
        svg = b64decode(re.search(r"base64,([^)]*)", each.metadata["preview"].value)[1]).decode()
        assert set(re.findall(r"\b([ab]\d)\b(?= ·|<)", svg)) == {
            f"{each.partition}{n}" for n in range(3)
        }
