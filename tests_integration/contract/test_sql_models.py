"""SQL models on each database: every way to store one, beside Malloy, and under a unit test."""

import re
import textwrap
from datetime import date

import dagster as dg

from dagster_malloy import load_malloy_assets
from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.options import GraphOptions, RunOptions
from dagster_malloy.engine.run import Run
from dagster_malloy.engine.unit_tests.cases import find_tests
from dagster_malloy.engine.unit_tests.runner import run_tests

SHOP = {
    "_defaults.sql": "-- #(dagster) defaults blocking connection=db",
    "stg.sql": """
        -- #" The orders.
        -- #(dagster) materialize=view unique=[id] descriptions { euros="In euros." }
        SELECT ~id, ~user_id, ~amount AS ~euros, ~placed FROM SCHEMA.orders;
    """,
    "named.sql": """
        -- #(dagster) materialize=none
        SELECT stg.*, ~name FROM stg JOIN SCHEMA.users AS u ON u.~id = stg.~user_id
    """,
    "latest.sql": """
        -- #(dagster) refresh=incremental watermark=placed merge_key=id not_null=[name]
        -- #(dagster) references { id="stg.id" }
        WITH stg AS (SELECT * FROM named WHERE ~placed >= $WATERMARK)
        SELECT ~id, ~name, ~euros, ~placed FROM stg WHERE ~euros <> 0
    """,
    "none_negative.sql": "-- #(dagster) check=latest\nSELECT ~id FROM latest WHERE ~euros < 0",
    "history.sql": """
        -- #(dagster) materialize=snapshot merge_key=id
        SELECT ~id, ~credit FROM SCHEMA.users
    """,
    "totals.malloy": """
        query: totals is db.table('SCHEMA.latest') -> { group_by: name; aggregate: n is count() }
    """,
    "best.sql": """
        -- #(dagster)
        SELECT ~name, ~n, (SELECT SUM(~credit) FROM history) AS ~credit
        FROM totals ORDER BY ~n DESC, ~name LIMIT 1
    """,
}


def write(warehouse, files):
    """`SCHEMA.` stands for the test's schema, and `~name` for a column in the database's quotes."""
    for name, text in files.items():
        text = re.sub(r"~(\w+)", lambda name: warehouse.database.quote(name[1]), text)
        text = textwrap.dedent(text).replace("SCHEMA.", f"{warehouse.database.schema}.")
        (warehouse.folder / name).write_text(text, encoding="utf-8")


def load(warehouse, **options):
    schema = warehouse.database.schema
    return load_malloy_assets(
        warehouse.folder, db_resource_key="db", target_schema=schema, **options
    )


def change(warehouse, table, column, value, id_):
    database = warehouse.database
    database.sql(
        f"UPDATE {database.table(table)} SET {database.quote(column)} = {value}"
        f" WHERE {database.quote('id')} = {id_}"
    )


def test_sql_models_are_views_tables_incremental_tables_and_snapshots(warehouse):
    write(warehouse, SHOP)
    assets, database = load(warehouse), warehouse.database
    result = warehouse.run(assets)
    assert result.error == ""
    assert [each.passed for each in result.get_asset_check_evaluations()] == [True] * 4
    assert warehouse.rows("best") == [("Ann", 2, 157)]
    assert (database.relations()["stg"], "named" in database.relations()) == ("view", False)
    text, columns = database.comments("stg")
    assert (text.startswith("The orders."), columns) == (True, {"euros": "In euros."})

    events = {
        e.asset_key.path[-1]: e.materialization for e in result.get_asset_materialization_events()
    }

    def lineage(name, column):
        found = events[name].metadata["dagster/column_lineage"].value.deps_by_column[column]
        return [(each.asset_key.path[-1], each.column_name) for each in found]

    assert lineage("stg", "euros") == [("orders", "amount")]
    assert lineage("latest", "name") == [("users", "name")]
    assert lineage("latest", "euros") == [("stg", "euros")]
    assert lineage("totals", "name") == [("latest", "name")]
    assert lineage("best", "n") == [("totals", "n")]

    # The old order's change is not seen, and the latest order no longer passes the filter.
    for table, column, value, id_ in (
        ("orders", "amount", 11, 1),
        ("orders", "amount", 0, 3),
        ("users", "credit", 8, 3),
    ):
        change(warehouse, table, column, value, id_)
    assert warehouse.run(assets).error == ""
    assert warehouse.rows("latest", "id euros") == [(1, 10), (2, 20)]
    assert warehouse.rows("history", "id credit") == [(1, 100), (2, 50), (3, 7), (3, 8)]
    assert warehouse.rows("best") == [("Ann", 2, 158)]

    change(warehouse, "orders", "amount", -1, 3)
    held = warehouse.run(assets, selection=[dg.AssetKey("latest")])
    assert "none_negative found 1 bad row" in held.error
    assert warehouse.rows("latest", "id") == [(1,), (2,)]


def test_a_sql_model_is_partitioned_and_built_in_an_environment(warehouse):
    monthly = """
        -- #(dagster) partition_by=placed between { amount=[0, 25] } blocking
        SELECT ~placed, ~amount FROM big
        WHERE ~placed >= CAST($PARTITION_START AS DATE) AND ~placed < CAST($PARTITION_END AS DATE)
    """
    big = "-- #(dagster)\nSELECT ~placed, ~amount * {} AS ~amount FROM SCHEMA.orders"
    months = dg.MonthlyPartitionsDefinition("2024-01-01", end_date="2024-04-01")
    write(warehouse, {"monthly.sql": monthly, "big.sql": big.format(1)})
    assets = load(warehouse, partitions_def=months)
    assert warehouse.run(assets, partition_key="2024-01-01").error == ""
    assert warehouse.rows("monthly") == [(date(2024, 1, 6), 10), (date(2024, 1, 7), 20)]

    write(warehouse, {"big.sql": big.format(3)})
    assets, database = load(warehouse, partitions_def=months, environment="dev"), warehouse.database
    assert "between_amount found 2" in warehouse.run(assets, partition_key="2024-01-01").error
    assert warehouse.run(assets, partition_key="2024-02-01").error == ""
    rows = database.sql(f"SELECT * FROM {database.schema}__dev.monthly")
    assert list(map(tuple, rows)) == [(date(2024, 2, 29), 15)]
    assert warehouse.rows("big", "amount") == [(5,), (10,), (20,)]


def test_a_stated_model_is_read_where_the_database_takes_no_cte_for_it(warehouse):
    sql = """-- #(dagster) deps=[big]
        WITH ~Big AS (SELECT * FROM SCHEMA.orders) SELECT COUNT(*) AS ~n FROM big"""
    write(
        warehouse, {"n.sql": sql, "big.sql": "-- #(dagster) table=t\nSELECT * FROM SCHEMA.orders"}
    )
    assert warehouse.run(load(warehouse)).error == ""
    assert warehouse.rows("n") == [(3,)]


def test_a_sql_model_runs_under_a_unit_test(warehouse):
    tests = """
        - name: passes
          query: latest
          inputs:
            stg: [{id: 1, user_id: 7, euros: 3, placed: 2024-01-01}, {id: 2, user_id: 7, euros: 0}]
            users: [{id: 7, name: Di}]
          expect: [{id: 1, name: Di, euros: 3}]
        - {name: fails, query: latest, inputs: {orders: [], users: []}, expect: [{id: 1}]}
        - {name: lacks a table, query: latest, inputs: {stg: []}, expect: []}
        - {name: lacks a column, query: latest, inputs: {stg: [], users: [{id: 1}]}, expect: []}
    """
    write(warehouse, SHOP | {"latest.test.yaml": tests})
    database = warehouse.database
    options = GraphOptions(
        warehouse.folder, execution_mode="warehouse", target_schema=database.schema
    )
    graph = build_graph(Naming(options))
    with Run(graph, {"db": database.resource}, RunOptions()) as run:
        passes, fails, lacks, unnamed = run_tests(run.context, find_tests(graph.project))
    assert (passes.error, passes.differences) == ("", ())
    assert (fails.error, bool(fails.differences)) == ("", True)
    assert 'users", which the test does not supply' in lacks.error
    assert 'the column "name", which no row of "users" names' in unnamed.error
    assert set(database.relations()) == {"users", "orders"}
