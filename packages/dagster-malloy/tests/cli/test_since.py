import json
from datetime import date
from uuid import uuid4

import dagster as dg
import pytest

from dagster_malloy import MalloyResource, MalloyRunConfig
from dagster_malloy_warehouses.build.repairs import as_text, parse_since

MODELS = """
    #(dagster) refresh=incremental watermark=placed
    query: daily is orders -> { group_by: placed; aggregate: revenue }
    #(dagster) refresh=incremental watermark=id
    query: by_id is orders -> { select: id, amount }
    #(dagster) materialize=snapshot merge_key=id
    query: history is orders -> { select: id, amount }
    #(dagster) materialize=snapshot merge_key=id updated_at=placed
    query: dated is orders -> { select: id, amount, placed }
    #(dagster) refresh=incremental merge_key=id
    query: archive is orders -> { select: id, amount }
    query: plain is daily -> { select: * }
"""


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("2024-01-17", "2024-01-17"),
        (" 2024-01-17 09:30 ", "2024-01-17T09:30:00"),
        ("2024-01-17T09:30Z", "2024-01-17T09:30:00"),
        ("2024-01-17T00:30+01:00", "2024-01-16T23:30:00"),
        ("20240117", "20240117"),
        ("-1.50", "-1.50"),
    ],
)
def test_a_time_with_no_zone_is_in_utc(text, utc):
    assert as_text(parse_since(text).start) == utc


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--since", "2999-01-01"], "in the future"),
        (["--since", "yesterday"], "no time or number"),
        (["--since", ""], "no time or number"),
        (["--since", "1", "--full-refresh"], "leave out --full-refresh"),
        (["--since", "1", "--changed"], "leave out --changed"),
        (["--since", "1", "--watch"], "does not go with --watch"),
    ],
)
def test_flags_that_make_no_repair_are_refused(shop, on_shop, flags, message):
    shop.write(MODELS)
    code, _, error = on_shop("build", *flags)
    assert (code, message in error) == (2, True)


def test_since_takes_versions_only_from_a_snapshot_that_is_named(shop, on_shop):
    def plan(*flags):
        rows = json.loads(on_shop("plan", "--format", "json", *flags)[1])
        return {row["asset"][2:]: row["reason"] for row in rows}

    shop.write(MODELS)
    on_shop("build")
    shop.sql("UPDATE orders SET amount = amount * 2")
    named = plan("--assets", "daily,by_id,history,dated,archive,plain", "--since", "2024-02-01")
    assert named["daily"] == "merge from 2024-02-01: a repair was asked for"
    assert "is a number, so `since` must be one too" in named["by_id"]
    assert named["history"].endswith("first removes 3 versions and reopens 0")
    assert "it is a snapshot with updated_at" in named["dated"]
    assert all("it has no watermark" in named[name] for name in ("archive", "plain"))
    assert "must be a time" in plan("--assets", "history", "--since", "2")["history"]

    code, _, log = on_shop("build", "--assets", "*", "--since", "2024-02-01")
    assert (code, "`--assets m/history --since TIME`" in log) == (0, True)
    assert shop.sql("SELECT count(*) FROM history") == [(6,)]
    assert shop.sql("SELECT revenue FROM plain ORDER BY placed") == [(10,), (40,), (10,)]
    assert shop.sql("SELECT amount FROM by_id ORDER BY id") == [(10,), (20,), (10,)]


def test_in_dagster_since_is_a_time_or_a_number_and_discard_history_names_a_snapshot(shop):
    assets = shop.load(MODELS, execution_mode="warehouse")
    shop.run(assets)
    shop.sql("UPDATE orders SET amount = amount * 2")
    found = shop.run(assets, config={"since": 2}).metadata("m/by_id")
    assert [found[f"malloy/{n}"] for n in ("start", "rows_written", "rows_replaced")] == [2, 2, 2]
    config = MalloyRunConfig(since=date(2024, 1, 1), discard_history=["history"])
    run = shop.run(assets, config={"since": config.since, "discard_history": ["history"]})
    assert run.metadata("m/history")["malloy/rows_removed"] == 6
    assert shop.sql("SELECT amount FROM history ORDER BY id") == [(20,), (40,), (10,)]
    assert "in the future" in shop.run(assets, config={"since": "2999-01-01"}).error
    assert "no full refresh" in shop.run(assets, config={"since": 2, "full_refresh": True}).error


def test_a_retry_of_a_repair_keeps_the_versions_that_were_recorded_after_it(shop):
    model = """
        #(dagster) materialize=snapshot merge_key=id
        query: history is orders -> { select: id, amount }
    """
    assets = shop.load(model, execution_mode="warehouse")
    resources = {"malloy": MalloyResource(), "duckdb": shop.duckdb}
    job = dg.Definitions([assets], resources=resources).resolve_implicit_global_asset_job_def()
    config = {"since": "2024-01-01", "discard_history": ["history"]}

    def versions_after_repair(run):
        job.execute_in_process({"ops": {assets.op.name: {"config": config}}}, run_id=str(run))
        return shop.sql("SELECT count(*) FROM history")[0][0]

    shop.run(assets)
    assert versions_after_repair(first := uuid4()) == 3
    shop.sql("UPDATE orders SET amount = amount * 2")
    shop.run(assets)
    assert [versions_after_repair(run) for run in (first, uuid4())] == [6, 3]
