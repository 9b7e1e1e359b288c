"""Incremental tables and snapshots with the types and names that real models have."""

import pytest

pytestmark = pytest.mark.databases("duckdb", "postgres")


def test_nests_lists_and_awkward_names_are_merged_and_compared(warehouse):
    body = """orders -> {
      group_by: `User Id` is user_id
      aggregate: `select` is max(placed_at)
      nest: each_order is { group_by: id, amount; order_by: id }
      order_by: `select` desc
    }"""
    model = f"""
        #(dagster) refresh=incremental watermark=select merge_key="User Id"
        query: latest is {body}
        #(dagster) materialize=snapshot merge_key="User Id" valid_to="Valid To"
        query: history is {body}
        #(dagster) materialize=view
        query: totals is history -> {{ group_by: `User Id`; aggregate: n is each_order.amount.sum() }}
        query: check_latest is latest -> {{ where: each_order.amount < 0; select: `User Id` }}
        query: check_history is history -> {{ where: each_order.amount < 0; select: `User Id` }}
    """
    warehouse.build(model, blocking_checks=True)
    warehouse.database.sql(
        f"UPDATE {warehouse.database.table('orders')} SET amount = 6 WHERE id = 3"
    )
    result = warehouse.build(model, blocking_checks=True)
    for event in result.get_asset_materialization_events():
        metadata = event.materialization.metadata
        assert "preview" in metadata
        if event.asset_key.path[-1] != "totals":
            verb = "changed" if event.asset_key.path[-1] == "latest" else "added"
            assert metadata[f"malloy/rows_{verb}"].value == 1
    assert warehouse.rows("totals") == [(1, 30), (2, 6)]


@pytest.mark.parametrize("type_", ["TIMESTAMPTZ", "TIMESTAMP"])
def test_days_in_a_time_zone_are_completed_across_a_change_of_clocks(warehouse, type_):
    sql, table = warehouse.database.sql, warehouse.database.table("hours")
    hours = "SELECT CAST(TIMESTAMP '2024-03-07' + i * INTERVAL '1 hour' AS {}) AS happened FROM generate_series({}, {}) AS t(i)"
    query = """db.table('SCHEMA.hours') -> {
      timezone: 'America/New_York'
      where: happened >= $WATERMARK
      group_by: period is happened.day
      aggregate: n is count()
    }"""
    model = f"""
        ##! experimental.givens
        given: WATERMARK :: {type_.lower()} is @2000-01-01 00:00:00::{type_.lower()}
        #(dagster) refresh=incremental watermark=period lookback="2 days"
        query: daily is {query}
        query: whole is {query}
    """
    sql(f"CREATE TABLE {table} AS {hours.format(type_, 0, 110)}")
    warehouse.build(model)
    sql(f"INSERT INTO {table} {hours.format(type_, 111, 150)}")
    result = warehouse.build(model)
    [daily] = (e for e in result.get_asset_materialization_events() if "daily" in e.asset_key.path)
    assert daily.materialization.metadata["malloy/start"].value.startswith("2024-03-08 05:00")
    assert warehouse.rows("daily") == warehouse.rows("whole")


def test_a_uuid_key_a_float_watermark_and_a_users_unique_index(warehouse):
    sql, table = warehouse.database.sql, warehouse.database.table
    one = "CAST('00000000-0000-0000-0000-000000000001' AS UUID)"
    sql(f"CREATE TABLE {table('raw')} (id UUID, score REAL, n INTEGER)")
    sql(f"INSERT INTO {table('raw')} VALUES ({one}, 0.7, 1), (NULL, 0.7, 1)")
    model = """
        #(dagster) refresh=incremental watermark=score merge_key=id
        query: latest is db.table('SCHEMA.raw') -> { select: * }
        #(dagster) materialize=snapshot merge_key=id
        query: history is db.table('SCHEMA.raw') -> { select: * }
    """
    warehouse.build(model)
    sql(f"CREATE UNIQUE INDEX mine ON {table('latest')} (id); UPDATE {table('raw')} SET n = 2")
    warehouse.build(model)
    assert warehouse.rows("latest", "n") == [(2,), (2,)]
    assert warehouse.rows("history", "n") == [(1,), (1,), (2,), (2,)]


@pytest.mark.parametrize("lookback", [0, 0.1])
def test_the_given_equals_a_start_that_is_a_short_float(warehouse, lookback):
    sql, table = warehouse.database.sql, warehouse.database.table("raw")
    model = f"""
        ##! experimental.givens
        given: WATERMARK :: number is 0
        #(dagster) refresh=incremental watermark=score lookback={lookback}
        query: latest is db.table('SCHEMA.raw') -> {{ where: score >= $WATERMARK; select: * }}
    """
    sql(f"CREATE TABLE {table} (id INTEGER, score REAL); INSERT INTO {table} VALUES (1, 0.7)")
    sql(f"INSERT INTO {table} VALUES (2, {0.7 + lookback})")
    warehouse.build(model)
    sql(f"INSERT INTO {table} VALUES (3, 0.9)")
    warehouse.build(model)
    assert warehouse.rows("latest", "id") == [(1,), (2,), (3,)]


def test_a_key_that_ignores_case_is_stored_once_as_it_is_now_spelled(warehouse):
    sql, table = warehouse.database.sql, warehouse.database.table
    type_ = "TEXT COLLATE NOCASE"
    if warehouse.database.name == "postgres":
        sql("CREATE EXTENSION IF NOT EXISTS citext")
        type_ = "citext"
    model = """
        #(dagster) refresh=incremental merge_key=email
        query: latest is db.table('SCHEMA.raw') -> { select: * }
        #(dagster) materialize=snapshot merge_key=email
        query: history is db.table('SCHEMA.raw') -> { select: * }
    """
    sql(f"CREATE TABLE {table('raw')} (email {type_})")
    for rows in ("('ann')", "('Ann')", "('ANN'), (NULL)"):
        sql(f"DELETE FROM {table('raw')}; INSERT INTO {table('raw')} VALUES {rows}")
        warehouse.build(model)
    assert sql(f"SELECT email FROM {table('latest')} ORDER BY 1") == [("ANN",), (None,)]
    versions = f"SELECT email, valid_to IS NULL FROM {table('history')} ORDER BY valid_from, 1"
    assert sql(versions) == [("ann", False), ("Ann", False), ("ANN", True), (None, True)]
    if type_ == "citext":
        tables = ", ".join(map(table, ("raw", "latest", "history")))
        sql(f"DROP TABLE {tables}; DROP EXTENSION citext")


@pytest.mark.parametrize("where", ["", "where: w >= $WATERMARK;"], ids=["plain", "given"])
def test_a_source_that_holds_only_its_latest_batch_does_not_erode_the_table(warehouse, where):
    sql, table = warehouse.database.sql, warehouse.database.table("landing")
    model = f"""
        ##! experimental.givens
        given: WATERMARK :: number is 0
        #(dagster) refresh=incremental watermark=w TAGS
        query: events is db.table('SCHEMA.landing') -> {{ {where} select: * }}
    """

    def run(rows, tags=""):
        sql(f"DELETE FROM {table}; INSERT INTO {table} VALUES {rows}")
        return warehouse.run(warehouse.load(model.replace("TAGS", tags))).error

    sql(f"CREATE TABLE {table} (w INTEGER)")
    assert not run("(1), (2)")
    assert not run("(1), (3)")  # The source still reaches back, so 2 was deleted.
    assert not run("(3), (4)")
    assert "merge_key" in run("(5), (6)")
    assert not run("(5), (6)", "merge_key=w on_change=keep")
    assert warehouse.rows("events") == [(1,), (3,), (4,), (5,), (6,)]
