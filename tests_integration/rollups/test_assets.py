"""A rollup as an asset in Dagster."""

import dagster as dg
import pytest

from dagster_malloy import MalloyResource, load_malloy_assets
from tests_integration.rollups.conftest import BY_REGION, ROLLUP, SOURCES

KEY = dg.AssetKey(["m", ROLLUP])


def materialize(shop, assets, **arguments):
    resources = {"malloy": MalloyResource(), "db": shop.database.resource}
    result = dg.materialize([assets], resources=resources, raise_on_error=False, **arguments)
    events = (each.materialization for each in result.get_asset_materialization_events())
    return result, {each.asset_key.path[-1]: each.metadata for each in events}


@pytest.mark.databases("duckdb")
def test_readers_depend_on_the_rollup_and_say_that_they_read_it(shop):
    shop.write(f"""
        query: q is {BY_REGION}
        #(dagster) materialize=view
        query: v is {BY_REGION}
        query: later is q -> {{ select: * }}
        query: check_few is orders -> {{ aggregate: n; having: n > 3 }}
        #(dagster) partition_by=d
        query: daily is orders -> {{ group_by: d is order_day; aggregate: revenue }}
    """)
    notebook = f'>>>malloy\nimport "m.malloy"\nrun: {BY_REGION}\n'
    (shop.models / "report.malloynb").write_text(notebook)
    days = dg.DailyPartitionsDefinition("2024-01-31", "2024-02-02")
    assets = load_malloy_assets(
        shop.models, db_resource_key="db", target_schema=shop.schema, partitions_def=days
    )
    readers = {key.path[-1] for key, deps in assets.asset_deps.items() if KEY in deps}
    assert readers == {"q", "notebook"}

    result, metadata = materialize(shop, assets, partition_key="2024-02-01")
    assert result.success
    said = {
        name: each["malloy/rollup"].value
        for name, each in metadata.items()
        if "malloy/rollup" in each
    }
    assert said == dict.fromkeys(["q", "daily", "notebook"], f"read m/{ROLLUP}")
    assert [row[1] for row in shop.rows("daily")] == [26]
    result, _ = materialize(shop, assets, selection=dg.AssetSelection.all_asset_checks())
    [check] = result.get_asset_check_evaluations()
    assert (check.passed, check.metadata["malloy/rollup"].value) == (True, f"read m/{ROLLUP}")


@pytest.mark.databases("duckdb")
def test_readers_are_materialized_though_the_rollup_fails(shop):
    shop.write(
        f"query: q is {BY_REGION}", sources=SOURCES.replace("amount.avg()", "amount.stddev()")
    )
    assets = load_malloy_assets(shop.models, db_resource_key="db", target_schema=shop.schema)
    result, metadata = materialize(shop, assets)
    assert (result.success, sorted(metadata)) == (False, ["clean", "orders", "q"])
    assert "has not been built" in metadata["q"]["malloy/rollup"].value
