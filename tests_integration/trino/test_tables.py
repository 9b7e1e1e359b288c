from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest

from dagster_malloy_warehouses.build.partition_filter import PartitionFilter, Window
from dagster_malloy_warehouses.build.pipeline import Build, rehearse_change
from dagster_malloy_warehouses.build.planning import plan
from dagster_malloy_warehouses.build.strategies import Incremental, Partitions, Table
from dagster_malloy_warehouses.relations import TableLayout
from dagster_malloy_warehouses.syntax import select_from
from malloy_core.errors import DatabaseError
from tests_integration.adapters.queries import build_of, keys, publish, query, stored

pytestmark = pytest.mark.databases("trino")


def years(first, end):
    ends = (datetime(year, 1, 1, tzinfo=timezone.utc) for year in (first, end))
    return Partitions(PartitionFilter(((Window("Placed on", *ends),),)))


def months(database, strategy):
    sql = """SELECT date_add('month', n, DATE '1900-01-01') AS "Placed on", n
        FROM UNNEST(sequence(0, 599)) AS t (n)"""
    return Build(database.target("t"), query(sql), strategy)


def definition(database, kind="TABLE"):
    return database.sql(f"SHOW CREATE {kind} {database.table('t')}")[0][0]


def test_each_build_is_one_snapshot(database):
    adapter, snapshots = database.adapter(), database.table('"t$snapshots"')
    for count, strategy in enumerate([None, None, keys("k", "a"), keys("k", "a")], 1):
        publish(adapter, build_of(database, "k n", ("a", count), strategy=strategy))
        assert database.sql(f"SELECT count(*) FROM {snapshots}") == [(count,)]
    assert stored(database) == [("a", 4)]


def test_time_partitions_are_iceberg_partitions_that_widen_for_a_long_range(database):
    adapter = database.adapter()
    publish(adapter, months(database, years(1900, 1901)))
    assert 'month("placed on")' in definition(database)
    publish(adapter, months(database, years(1900, 1950)))
    assert 'year("placed on")' in definition(database)
    assert stored(database, names="n") == sorted(((n,) for n in range(600)), key=repr)


def test_a_first_build_may_have_more_months_than_a_writer_takes(database):
    assert publish(database.adapter(), months(database, years(1900, 1950))).row_count == 600


def test_a_table_can_lose_the_column_that_it_was_once_partitioned_by(database):
    adapter = database.adapter()
    publish(adapter, months(database, years(1900, 1901)))
    database.sql(f"ALTER TABLE {database.table('t')} SET PROPERTIES partitioning = ARRAY[]")
    for number in (1, 2):
        publish(adapter, build_of(database, "n", (number,), full_refresh=True))
    assert (stored(database), database.relations()) == ([(2,)], {"t": "table"})


def test_a_rebuild_keeps_the_tables_properties_and_location(database):
    database.sql(
        f"CREATE TABLE {database.table('t')} (k varchar, n integer, gone integer)"
        " WITH (format = 'ORC', partitioning = ARRAY['bucket(k, 4)'], sorted_by = ARRAY['gone', 'n'])"
    )
    before = definition(database).partition("WITH")[2]
    publish(database.adapter(), build_of(database, "k n", ("a", 1), adopt=True))
    after = definition(database).partition("WITH")[2]
    assert after == before.replace("'gone ASC NULLS FIRST',", "") != before


def test_a_view_keeps_running_with_its_readers_rights(database):
    database.sql(f"CREATE VIEW {database.table('t')} SECURITY INVOKER AS SELECT 1 AS n")
    publish(database.adapter(), build_of(database, "n", (None,), kind="view", adopt=True))
    assert "SECURITY INVOKER" in definition(database, "VIEW")


def test_types_that_iceberg_lacks_are_stored_as_the_nearest(database):
    sql = """
        SELECT 'a' AS k, TINYINT '1' AS tiny, NULL AS nothing, JSON '{"a":[1]}' AS doc,
          ARRAY[CAST(ROW(CHAR 'x', TIMESTAMP '2024-01-01 00:00:00') AS ROW("A b" char(1), at timestamp(0))), NULL] AS nest,
          MAP(ARRAY[SMALLINT '2'], ARRAY[JSON '3']) AS pairs
    """
    row = ("a", 1, None, '{"a":[1]}', [("x", datetime(2024, 1, 1)), None], {2: "3"})
    for strategy in (keys("k", "a"), keys("k", "a"), Table()):
        publish(database.adapter(), Build(database.target("t"), query(sql), strategy))
        assert stored(database) == [row]
    assert publish(database.adapter(), Build(database.target("t"), query(sql)), lambda rows: True)
    assert stored(database) == [row]


def test_every_type_keeps_its_value_in_a_dataframe(database):
    # The second 01:30 of that night, which Trino would send as it sends the first.
    repeated = "at_timezone(TIMESTAMP '2024-11-03 06:30:00 UTC', 'America/New_York')"
    instant = datetime(2024, 11, 3, 6, 30, tzinfo=timezone.utc)
    values = {
        repeated: instant,
        f"ARRAY[CAST(ROW({repeated}) AS ROW(at timestamp with time zone)), NULL]": [
            {"at": instant},
            None,
        ],
        "-infinity()": float("-inf"),
        "REAL '0.5'": 0.5,
        "DECIMAL '-0.010'": Decimal("-0.010"),
        "DATE '0001-01-01'": date(1, 1, 1),
        "TIME '01:02:03.000004'": time(1, 2, 3, 4),
        "-INTERVAL '1 00:00:00.5' DAY TO SECOND": -timedelta(days=1, seconds=0.5),
        "INTERVAL '1' YEAR": "1-0",
        "X'00ff'": b"\x00\xff",
        "ARRAY[ARRAY[1], ARRAY[], NULL]": [[1], [], None],
        "ROW(1, '')": {"field0": 1, "field1": ""},
        "NULL": None,
    }
    listed = ", ".join(f"{sql} AS c{index}" for index, sql in enumerate(values))
    adapter = database.adapter()
    assert pl.DataFrame(adapter.fetch(query(f"SELECT {listed}"))).rows() == [(*values.values(),)]
    pairs = adapter.fetch(query("SELECT MAP(ARRAY[1], ARRAY[DATE '2024-01-31']) AS m"))
    assert pairs.to_pylist() == [{"m": [(1, date(2024, 1, 31))]}]
    assert adapter.sample(query(f"SELECT {repeated} AS at"), 1).rows == ({"at": instant},)


def test_a_view_is_refused_only_if_the_readers_zone_would_change_it(database):
    adapter, events = database.adapter(), database.table("events")
    database.sql(f"CREATE TABLE {events} (plain timestamp(6), instant timestamp(6) with time zone)")

    def is_refused(value):
        return adapter.view_hazards(query(f"SELECT {value} AS v FROM {events}"))

    safe = [
        "date_trunc('month', plain)",
        "instant",
        "CAST(instant AT TIME ZONE 'Asia/Tokyo' AS date)",
        "with_timezone(plain, 'UTC') < instant",
        "to_unixtime(instant)",
    ]
    unsafe = [
        "plain AT TIME ZONE 'UTC'",
        "CAST(at_timezone(plain, 'UTC') AS date)",
        "plain < instant",
        "to_unixtime(plain)",
        "CAST(from_unixtime(1) AS date)",
        "current_date",
        "CAST(now() AS date)",
        "localtimestamp",
    ]
    assert list(filter(is_refused, safe + unsafe)) == unsafe


def test_cluster_by_is_the_sort_order_and_its_column_can_go(database):
    adapter = database.adapter()
    for column, strategy in [("n", None), ("K", keys("k", "a"))]:
        layout = TableLayout(cluster_by=(column,))
        publish(adapter, build_of(database, "K n", ("a", 1), strategy=strategy, layout=layout))
        assert f"sorted_by = ARRAY['{column.lower()} ASC" in definition(database)
    for number in (1, 2):
        publish(adapter, build_of(database, "other", (number,), full_refresh=True))
    assert stored(database) == [(2,)]


def test_only_an_iceberg_table_has_a_version_and_each_write_changes_it(database):
    adapter, table = database.adapter(), database.table
    database.sql(f"CREATE TABLE {table('t')} AS SELECT 1 AS n")
    database.sql(f"CREATE VIEW {table('v')} AS TABLE {table('t')}")
    database.sql(f"CREATE MATERIALIZED VIEW {table('m')} AS TABLE {table('t')}")
    database.sql(f"REFRESH MATERIALIZED VIEW {table('m')}")
    first = adapter.table_version(table("t"))
    assert first
    assert first == adapter.table_version(f"Lake.{table('T')}")
    database.sql(f"INSERT INTO {table('t')} VALUES 2")
    assert adapter.table_version(table("t")) not in (first, None)
    others = [table("v"), table("m"), table("missing"), "tpch.tiny.region", "bare", "f(1)"]
    versions = list(map(adapter.table_version, others))
    database.sql(f"DROP MATERIALIZED VIEW {table('m')}")
    assert versions == [None] * len(others)


def test_a_column_that_is_dropped_and_added_again_changes_the_version(database):
    adapter, table = database.adapter(), database.table("t")
    database.sql(f"CREATE TABLE {table} AS SELECT 1 AS id, 2 AS n")
    first = adapter.table_version(table)
    database.sql(f"ALTER TABLE {table} DROP COLUMN n")
    database.sql(f"ALTER TABLE {table} ADD COLUMN n integer")
    assert adapter.table_version(table) not in (first, None)


def test_a_checksum_sees_any_change_but_that_of_the_order(database):
    adapter = database.adapter()

    def checksum(*rows):
        sql = (
            "SELECT a, ARRAY[CAST(ROW(b, X'00', TIME '01:00:00') AS ROW(b int, c varbinary, d time))] AS nest"
            f" FROM (VALUES {', '.join(map(str, rows))}) AS t (a, b)"
        )
        return adapter.execute(select_from(sql, adapter.row_checksum(adapter.result_columns(sql))))

    same = checksum((1, 1), (2, 2))
    assert same == checksum((2, 2), (1, 1))
    assert same != checksum((1, 2), (2, 1))
    assert checksum((1, 1), (1, 1)) != checksum((2, 2), (2, 2))


def test_a_load_is_split_into_statements_that_trino_takes(database):
    texts = [f"{n:04d}" + "'é" * 250 for n in range(1500)]
    adapter, batch = database.adapter(), pa.record_batch({"s": texts})
    columns = adapter.load_columns(batch.schema)
    with adapter.load_table(database.target("t"), columns) as rows:
        adapter.load_rows(rows, columns, [batch])
        assert adapter.execute(f"SELECT s FROM {rows} ORDER BY 1") == [(text,) for text in texts]


def test_a_time_watermark_is_an_iceberg_partition(database):
    strategy = Incremental("at", ("k",))
    publish(
        database.adapter(), build_of(database, "k at", (1, datetime(2024, 1, 1)), strategy=strategy)
    )
    assert "partitioning = ARRAY['month(at)']" in definition(database)


def test_a_table_is_skipped_until_its_iceberg_input_has_a_new_snapshot(warehouse):
    def is_skipped():
        result = warehouse.build(
            "query: q is orders -> { aggregate: revenue }", skip_unchanged=True
        )
        [event] = result.get_asset_materialization_events()
        return "malloy/skipped" in event.materialization.metadata

    assert [is_skipped(), is_skipped()] == [False, True]
    warehouse.database.sql(f"DELETE FROM {warehouse.database.table('orders')} WHERE id = 1")
    assert (is_skipped(), warehouse.rows("q")) == (False, [(25,)])


def test_a_char_is_stored_without_its_padding(database):
    sql = "SELECT CAST(' a' AS char(4)) AS code, ARRAY[CAST('b' AS char(2))] AS codes"
    publish(database.adapter(), Build(database.target("t"), query(sql)))
    assert stored(database) == [(" a", ["b"])]


@pytest.mark.parametrize("names", ["k n", "other_key n"], ids=["back", "dropped"])
def test_a_table_is_rebuilt_after_its_partition_column_was_renamed_by_hand(database, names):
    table = database.table("t")
    publish(database.adapter(), build_of(database, "k n", ("a", 1)))
    database.sql(f"ALTER TABLE {table} SET PROPERTIES partitioning = ARRAY['k']")
    database.sql(f"ALTER TABLE {table} RENAME COLUMN k TO renamed")
    for number in (2, 3):
        publish(database.adapter(), build_of(database, names, ("b", number)))
    assert (stored(database), database.relations()) == ([("b", 3)], {"t": "table"})


def test_nanoseconds_are_cut_so_that_the_latest_row_is_not_before_its_stored_watermark(database):
    last = "2024-01-01 23:59:59.999999900"
    rows = [
        f"SELECT 1 AS n, TIMESTAMP '{last}' AS w, TIMESTAMP '{last} +09:00' AS zoned,"
        f" TIME '{last[11:]}' AS clock",
        "SELECT 2, TIMESTAMP '2024-01-03', NULL, NULL",
    ]
    for count in (1, 2):
        select = query(" UNION ALL ".join(rows[:count]))
        publish(database.adapter(), Build(database.target("t"), select, Incremental("w")))
    cut = datetime(2024, 1, 1, 23, 59, 59, 999_999)
    assert database.sql(f"SELECT * FROM {database.table('t')} ORDER BY n") == [
        (1, cut, cut.replace(hour=14, tzinfo=timezone.utc), cut.time()),
        (2, datetime(2024, 1, 3), None, None),
    ]


def test_a_plan_compares_a_stored_table_with_the_types_that_iceberg_would_give(database):
    rows = "SELECT 1 AS n, TIMESTAMP '2024-01-01 00:00:00.123456789' AS t, JSON '{}' AS j"
    adapter, build = database.adapter(), Build(database.target("t"), query(rows), Incremental("n"))
    publish(adapter, build)
    build = plan(adapter, build)
    rehearse_change(adapter, build, f"({rows})", f"({rows} LIMIT 0)")
    with pytest.raises(DatabaseError, match='"j" changed from varchar to integer'):
        rehearse_change(adapter, build, None, "(SELECT 1 AS n, 1 AS j)")
