"""What a step of a Dagster run logs and reports, and how it fits with other loads."""

import re

import dagster as dg
import pytest

from dagster_malloy import MalloyResource, load_malloy_assets, malloy_assets

TOTAL = "query: total is orders -> { aggregate: revenue }\n"


def logged(shop, assets, **arguments):
    with dg.DagsterInstance.ephemeral() as instance:
        run = shop.run(assets, instance=instance, **arguments)
        entries = instance.all_logs(run.result.run_id)
    return run, "\n".join(entry.user_message for entry in entries if not entry.dagster_event)


def test_the_log_says_what_starts_and_what_ended(shop):
    _, log = logged(shop, shop.load(TOTAL))
    assert "Building m/total" in log
    assert re.search(r"Built m/total \(3 of 3\): 1 row in \d+\.\d s", log)


def test_a_marts_metadata_says_which_raw_columns_feed_it(shop):
    assets = shop.load("""
        query: each is orders -> { where: placed > @2020; select: doubled is amount * 2, who is users.name }
        query: middle is duckdb.table('each') -> { select: doubled, who }
        query: mart is middle -> { group_by: who; aggregate: most is doubled.max(), n is count() }
    """)
    for selection in (None, "m/mart"):
        lines = shop.run(assets, selection=selection).metadata("m/mart")["column_sources"]
        assert lines.replace("\\", "").splitlines()[2:] == [
            "| who | users | name |",
            "| most | orders | amount |",
            "| n | m/middle | *counts rows* |",
            "| *Filtered by* | orders | placed |",
            "| *Joined on* | orders | user_id |",
            "|  | users | id |",
        ]


def test_a_failed_statement_is_in_the_failures_metadata(shop):
    run = shop.run(shop.load("query: q is users -> { select: n is name::number }"))
    [failure] = run.result.get_step_failure_events()
    metadata = failure.event_specific_data.user_failure_data.metadata
    assert '"name"' in metadata["failed_sql/m/q"].value


def test_nothing_after_publishing_fails_a_build(shop, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no preview today")

    monkeypatch.setattr("dagster_malloy_warehouses.Adapter.sample", fail)
    run, log = logged(shop, shop.load(TOTAL))
    assert (run.error, run.metadata("m/total")["dagster/row_count"]) == ("", 1)
    assert re.search("m/total.* no preview.*no preview today", log)


def test_a_missing_column_says_that_the_upstream_table_is_from_other_code(shop):
    shop.run(shop.load("query: a is orders -> { select: id }"))
    assets = shop.load("query: a is orders -> { select: id, amount }\nquery: b is a -> { select: amount }")  # fmt: skip
    error = shop.run(assets, selection="m/b").error
    assert re.search(r'"a" was built .*from other code.*"m/a" first', error), error


def test_adopt_takes_globs(shop):
    shop.sql("CREATE TABLE t_a AS SELECT 1; CREATE TABLE t_b AS SELECT 1; CREATE TABLE c AS SELECT 1")  # fmt: skip
    assets = shop.load("".join(TOTAL.replace("total", name) for name in ("t_a", "t_b", "c")))
    run = shop.run(assets, config={"adopt": ["t_*"]})
    assert sorted(run.built) == ["m/orders", "m/t_a", "m/t_b", "m/users"]
    assert "no asset builds" in shop.run(assets, config={"adopt": ["x*"]}).error


def test_an_experiment_cannot_replace_the_table_of_another_target_schema(shop):
    text = "##(dagster) schema=marts\n" + TOTAL
    shop.run(shop.load(text, target_schema="prod"))
    edited = shop.load(text.replace("revenue", "n is count()"), target_schema="dev")
    assert "prod" in shop.run(edited).error
    assert shop.sql("FROM marts.total") == [(35,)]


def test_two_projects_cannot_share_a_table(shop):
    (shop.folder / "pyproject.toml").write_text('[project]\nname = "shop"')
    shop.run(shop.load(TOTAL))
    other = shop.folder / "other"
    (other / "models").mkdir(parents=True)
    (other / "pyproject.toml").write_text('[project]\nname = "other"')
    (other / "models" / "m.malloy").write_text("query: total is duckdb.table('users') -> { select: id }")  # fmt: skip
    assert "adopt" in shop.run(load_malloy_assets(other / "models", db_resource_key="duckdb")).error
    assert shop.sql("FROM total") == [(35,)]


def test_a_dataframe_reads_the_table_that_another_load_stores(shop):
    files = {
        "m.malloy": shop.SOURCES + TOTAL,
        "f.malloy": 'import "m.malloy"\nquery: frame is total -> { select: revenue }',
    }
    tables = shop.load(files, select="m.malloy", target_schema="marts")
    frames = shop.load(files, select="f.malloy", execution_mode="dataframe")
    shop.run(tables)
    shop.sql("UPDATE orders SET amount = 0")
    run = shop.run(tables, frames, selection="f/frame")
    assert run.metadata("f/frame")["metric/revenue"] == 35


def test_a_table_of_another_load_is_not_read_while_it_is_being_built(shop):
    files = {
        "m.malloy": shop.SOURCES + "#(dagster) table=sums\n" + TOTAL,
        "r.malloy": "query: reader is duckdb.table('sums') -> { select: revenue }",
    }
    builder = shop.load(files, select="m.malloy")
    shop.run(builder)
    assert 'deps=["m/total"]' in shop.run(builder, shop.load(files, select="r.malloy")).error
    files["r.malloy"] = '#(dagster) deps=["m/total"]\n' + files["r.malloy"]
    assert shop.run(builder, shop.load(files, select="r.malloy")).error == ""


def test_a_users_view_shows_a_column_that_its_table_gains_in_the_run(shop):
    text = """
        query: early is duckdb.table('mine') -> {{ select: * }}
        #(dagster) deps=["m/early"]
        query: made is duckdb.table('other') -> {{ select: {} }}
        #(dagster) deps=["m/made"]
        query: late is duckdb.table('mine') -> {{ select: * }}
    """
    shop.sql("CREATE TABLE other AS FROM users")
    shop.run(shop.load({"m.malloy": text.format("id")}), selection="m/made")
    shop.sql("CREATE VIEW mine AS SELECT * FROM made")
    assert shop.run(shop.load({"m.malloy": text.format("id, name")})).error == ""
    assert shop.sql("FROM late ORDER BY 1") == [(1, "Ann"), (2, "Bo")]


def test_a_decorated_function_can_be_called_directly(shop):
    @malloy_assets(shop.write(TOTAL), db_resource_key="duckdb")
    def models(context, malloy: MalloyResource):
        yield from malloy.materialize(context)

    results = list(models(dg.build_asset_context(), malloy=MalloyResource(), duckdb=shop.duckdb))
    assert results[-1].asset_key == dg.AssetKey(["m", "total"])
    assert shop.sql("FROM total") == [(35,)]


def test_the_ops_name_stays_when_a_file_is_added(shop):
    name = shop.load(TOTAL).op.name
    assert shop.load({"a.malloy": "source: a is duckdb.table('users')"}).op.name == name


@pytest.mark.parametrize("mode", ["warehouse", "dataframe"])
def test_each_partition_of_a_range_previews_its_own_rows(shop, mode):
    class Discard(dg.IOManager):
        def handle_output(self, context, obj): ...
        def load_input(self, context): ...

    names = dg.StaticPartitionsDefinition(["Ann", "Bo"])
    text = "#(dagster) partition_by=name\nquery: q is orders -> { select: users.name, id }"
    tags = {"dagster/asset_partition_range_start": "Ann", "dagster/asset_partition_range_end": "Bo"}
    assets = shop.load(text, partitions_def=names, execution_mode=mode)
    run = shop.run(assets, tags=tags, resources={"io_manager": Discard()})
    previews = [run.metadata("m/q", key)["preview"] for key in ("Ann", "Bo")]
    assert [(text.count("| Ann"), text.count("| Bo")) for text in previews] == [(2, 0), (0, 1)]


def test_two_definitions_of_a_project_cannot_take_turns_on_a_table(shop):
    (shop.folder / "pyproject.toml").write_text('[project]\nname = "shop"')
    other = "query: total is duckdb.table('users') -> { aggregate: n is count() }"
    shop.write({"a/m.malloy": shop.SOURCES + TOTAL, "b/m.malloy": other})
    first = load_malloy_assets(shop.models / "a", db_resource_key="duckdb")
    second = load_malloy_assets(shop.models / "b", db_resource_key="two")
    two = {"two": shop.duckdb}
    shop.run(first)
    assert re.search("a/m.malloy.*adopt", shop.run(second, resources=two).error)
    assert shop.sql("FROM total") == [(35,)]
    assert shop.run(second, resources=two, config={"adopt": ["total"]}).error == ""
    assert "b/m.malloy" in shop.run(first).error

    shop.write({"b/m.malloy": "#(dagster) table=heads\n" + other})
    assert (shop.run(first).error, shop.sql("FROM total")) == ("", [(35,)])
    (shop.models / "a" / "m.malloy").rename(shop.models / "a" / "moved.malloy")
    assert shop.run(load_malloy_assets(shop.models / "a", db_resource_key="duckdb")).error == ""


def test_a_table_is_not_read_through_another_resource_while_it_is_being_built(shop):
    files = {
        "m.malloy": shop.SOURCES + "#(dagster) table=sums\n" + TOTAL,
        "r.malloy": "query: reader is duckdb.table('sums') -> { select: revenue }",
    }
    builder = shop.load(files, select="m.malloy")
    reader = shop.load(files, select="r.malloy", db_resource_key="two")
    shop.run(builder)
    assert 'deps=["m/total"]' in shop.run(builder, reader, resources={"two": shop.duckdb}).error
    elsewhere = type(shop)(shop.models)
    elsewhere.sql("CREATE TABLE sums AS SELECT 1 AS revenue")
    assert shop.run(builder, reader, resources={"two": elsewhere.duckdb}).error == ""


def test_a_database_io_manager_never_loads_another_table_in_place_of_ours(shop):
    text = "#(dagster) table=first_user\nquery: users is duckdb.table('users') -> { where: id = 1; select: * }"  # fmt: skip
    assets = shop.load({"m.malloy": text}, io_manager_key="io")

    @dg.asset(ins={"users": dg.AssetIn(["m", "users"])})
    def loads(users):
        assert users["name"].to_list() == ["Ann"]

    @dg.asset(deps=[["m", "users"]])
    def waits(): ...

    resources = {"io": shop.io_manager()}
    assert re.search('"users".*"first_user"', shop.run(assets, loads, resources=resources).error)
    assert shop.run(assets, waits, resources=resources).error == ""
