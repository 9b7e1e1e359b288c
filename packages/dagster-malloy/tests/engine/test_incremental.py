"""Incremental tables and snapshots, from their tags to Dagster's events."""

from datetime import date

import dagster as dg
import pytest

from dagster_malloy import MalloyResource

WAREHOUSE = {"execution_mode": "warehouse", "include_sources": False}
LATEST = """
    #(dagster) refresh=incremental watermark=placed merge_key=id lookback="1 day"
    query: latest is orders -> { select: id, amount, placed }
"""
HISTORY = """
    #(dagster) materialize=snapshot merge_key=id
    query: history is users -> { select: * }
"""


def ran(shop, assets, **arguments):
    run = shop.run(assets, **arguments)
    assert run.result.success, run.error
    return run


def test_a_run_reports_its_start_and_the_rows_added_changed_and_removed(shop):
    assets = shop.load(LATEST, materialization_mode="view", **WAREHOUSE)
    first = ran(shop, assets).metadata("m/latest")
    assert (first["dagster/row_count"], "malloy/start" in first) == (3, False)
    shop.sql("UPDATE orders SET amount = 77; INSERT INTO orders VALUES (4, 1, 1, '2024-02-08')")
    then = ran(shop, assets).metadata("m/latest")
    names = ["malloy/start", "malloy/rows_added", "malloy/rows_changed", "malloy/rows_removed"]
    assert [then[name] for name in names] == ["2024-02-06", 1, 2, 0]
    assert "77" in then["preview"]
    assert then.get("dagster/row_count") in (None, 4)
    assert shop.sql("SELECT amount FROM latest ORDER BY id") == [(10,), (77,), (77,), (1,)]
    ran(shop, assets, config={"full_refresh": True})
    assert shop.sql("SELECT amount FROM latest WHERE id = 1") == [(77,)]


def test_a_change_to_an_upstream_query_rebuilds_the_table_and_a_new_lookback_does_not(shop):
    model = """
        query: clean is orders -> {{ select: id, placed, amount is amount * {} }}
        #(dagster) refresh=incremental watermark=placed lookback="{} days"
        query: latest is clean -> {{ select: * }}
    """
    ran(shop, shop.load(model.format(1, 1), **WAREHOUSE))
    run = ran(shop, shop.load(model.format(1, 2), **WAREHOUSE))
    assert run.metadata("m/latest")["malloy/start"] == "2024-02-05"
    ran(shop, shop.load(model.format(100, 2), **WAREHOUSE))
    assert shop.sql("SELECT amount FROM latest WHERE id = 1") == [(1000,)]


def test_a_change_beneath_views_that_are_not_built_again_rebuilds_the_table(shop):
    model = """
        query: clean is orders -> {{ select: id, placed, amount is amount * {} }}
        #(dagster) materialize=view
        query: first_view is clean -> {{ select: * }}
        #(dagster) materialize=view
        query: next_view is first_view -> {{ select: * }}
        #(dagster) refresh=incremental watermark=placed
        query: latest is next_view -> {{ select: * }}
    """
    tables = {"selection": ["m/clean", "m/latest"]}
    ran(shop, shop.load(model.format(1), **WAREHOUSE))
    run = ran(shop, shop.load(model.format(1), **WAREHOUSE), **tables)
    assert "malloy/start" in run.metadata("m/latest")
    ran(shop, shop.load(model.format(100), **WAREHOUSE), **tables)
    assert shop.sql("SELECT amount FROM latest ORDER BY id") == [(1000,), (2000,), (500,)]


FILTERED = """
    ##! experimental.givens
    given: WATERMARK :: date is @2000-01-01
    #(dagster) refresh=incremental watermark=period lookback="1 day"
    query: totals is orders -> {{ where: placed >= $WATERMARK; {} }}
"""


def test_the_given_watermark_filters_the_input_from_the_start_of_a_period(shop):
    shop.sql("INSERT INTO orders VALUES (4, 1, 1, '2024-03-01')")
    body = "group_by: period is placed.month; aggregate: revenue"
    assets = shop.load(FILTERED.format(body), **WAREHOUSE)
    ran(shop, assets)
    shop.sql("UPDATE orders SET amount = amount * 10")
    assert "2024-02-01" in ran(shop, assets).metadata("m/totals")["compiled_sql"]
    expected = [(date(2024, 1, 1), 10), (date(2024, 2, 1), 250), (date(2024, 3, 1), 10)]
    assert shop.sql("FROM totals ORDER BY 1") == expected
    assert "cannot be set" in shop.run(assets, config={"givens": {"WATERMARK": "2024-02-07"}}).error


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("group_by: user_id; aggregate: revenue, period is max(placed)", "is an aggregate"),
        (
            "group_by: user_id; aggregate: revenue, last is max(placed) } -> "
            "{ select: user_id, revenue, period is last",
            "is an aggregate",
        ),
        ("group_by: period is placed; calculate: n is row_number()", "calculate:"),
    ],
    ids=["aggregate", "beneath", "calculate"],
)
def test_the_given_watermark_may_not_turn_lifetime_totals_into_recent_ones(shop, body, cause):
    assert cause in shop.run(shop.load(FILTERED.format(body), **WAREHOUSE)).error
    assert "totals" not in shop.tables()


def test_a_blocking_check_sees_the_stored_rows_with_the_new_ones(shop):
    check = """
    #(dagster) blocking
    query: check_few is latest -> { aggregate: n is count() } -> { where: n > 3; select: * }
    """
    assets = shop.load(LATEST + check, **WAREHOUSE)
    ran(shop, assets)
    shop.sql("INSERT INTO orders VALUES (4, 1, 1, '2024-02-08')")
    assert "n=4" in shop.run(assets).error
    assert shop.sql("SELECT count(*) FROM latest") == [(3,)]


def test_a_check_on_a_source_audits_the_whole_of_a_partitioned_table_beneath(shop):
    model = """
        #(dagster) partition_by=user_id
        query: parts is orders -> { select: id, user_id }
        source: every is parts extend { measure: n is count() }
        #(dagster) blocking
        query: check_few is every -> { aggregate: n } -> { where: n > 2; select: * }
    """
    partitions = dg.StaticPartitionsDefinition(["1", "2"])
    assets = shop.load(model, execution_mode="warehouse", partitions_def=partitions)
    ran(shop, assets, partition_key="1")
    assert "n=3" in shop.run(assets, partition_key="2").error
    assert shop.sql("SELECT DISTINCT user_id FROM parts") == [(1,)]


def test_full_refresh_false_keeps_the_other_partitions(shop):
    model = """
        #(dagster) partition_by=user_id full_refresh=false
        query: parts is orders -> { select: id, user_id }
    """
    partitions = dg.StaticPartitionsDefinition(["1", "2"])
    assets = shop.load(model, partitions_def=partitions, **WAREHOUSE)
    ran(shop, assets, partition_key="1")
    shop.sql("DELETE FROM orders WHERE user_id = 1")
    ran(shop, assets, partition_key="2", config={"full_refresh": True})
    assert shop.sql("SELECT id FROM parts ORDER BY 1") == [(1,), (2,), (3,)]
    error = shop.run(assets, partition_key="1", config={"full_refresh": True}).error
    assert 'would lose 2 of its rows, where "user_id" is 1' in error
    assert '`discard_history: ["m/parts"]`' in error
    named = {"full_refresh": True, "discard_history": ["m/parts"]}
    ran(shop, assets, partition_key="1", config=named)
    assert shop.sql("SELECT id FROM parts") == [(3,)]


def test_publishers_tag_means_the_same_and_its_other_keys_are_named_once(shop):
    source = """
        #@ persist refresh="incremental" watermark="placed" merge_key="id,user_id" storage=lake
        source: {} is orders -> {{ select: id, user_id, placed }}
    """
    assets = shop.load(
        "##! experimental.persistence" + "".join(map(source.format, "ab")), **WAREHOUSE
    )
    ran(shop, assets)
    with dg.DagsterInstance.ephemeral() as instance:
        run = ran(shop, assets, instance=instance)
        log = "\n".join(entry.user_message for entry in instance.all_logs(run.result.run_id))
    assert run.metadata("m/a")["malloy/start"] == "2024-02-07"
    assert log.count("#@ storage") == 1


def test_a_query_on_a_snapshot_sees_the_current_rows_and_its_table_has_the_history(shop):
    readers = """
    query: now_named is history -> { select: * }
    query: in_sql is duckdb.sql(\"\"\"SELECT * FROM %{ history }\"\"\") -> { select: * }
    query: versions is duckdb.table('history') -> { aggregate: n is count() }
    #(dagster) blocking
    query: check_once is history -> { group_by: id; having: count() > 1 }
    """
    assets = shop.load(HISTORY + readers, **WAREHOUSE)
    ran(shop, assets)
    shop.sql("UPDATE users SET name = 'Anna' WHERE id = 1")
    found = ran(shop, assets, config={"full_refresh": True}).metadata("m/history")
    assert (found["malloy/rows_added"], found["malloy/rows_closed"]) == (1, 1)
    assert found["preview"].index("Anna") < found["preview"].index("Ann ")
    for table in ("now_named", "in_sql"):
        assert shop.sql(f"FROM {table} ORDER BY id") == [(1, "Anna"), (2, "Bo")]
    assert shop.sql("FROM versions") == [(3,)]

    untagged = shop.load(HISTORY.replace("#(dagster)", "//") + readers, **WAREHOUSE)
    assert "history is never dropped" in shop.run(untagged, config={"adopt": ["*"]}).error
    ran(shop, untagged, selection=["m/now_named"])
    assert shop.sql("SELECT count(*) FROM now_named") == [(2,)]


def test_a_snapshot_refuses_a_given_that_one_run_sets(shop):
    model = """
        ##! experimental.givens
        given: LOWEST :: number is 0
        given: LARGE :: number is 0
        query: large is orders -> { where: amount > $LARGE; select: id }
        #(dagster) materialize=snapshot merge_key=id
        query: history is large -> { where: id > $LOWEST; select: * }
    """
    assets = shop.load(model, **WAREHOUSE)
    ran(shop, assets, malloy=MalloyResource(givens={"LOWEST": 1}))
    assert "a value of LARGE" in shop.run(assets, config={"givens": {"LARGE": 10}}).error
    assert "sets the given LOWEST" in shop.run(assets, config={"givens": {"LOWEST": 2}}).error
    assert shop.sql("SELECT id, valid_to FROM history ORDER BY 1") == [(2, None), (3, None)]


def test_as_dataframes_they_are_simply_their_result(shop):
    run = ran(shop, shop.load(LATEST + HISTORY, execution_mode="dataframe"))
    assert [run.metadata(f"m/{name}")["dagster/row_count"] for name in ("latest", "history")] == [
        3,
        2,
    ]
    assert "valid_from" not in run.metadata("m/history")["preview"]
    assert set(shop.tables()) == {"users", "orders"}
