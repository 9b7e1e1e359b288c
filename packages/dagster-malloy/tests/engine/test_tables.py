from datetime import date
from decimal import Decimal

import dagster as dg
import pytest
from dagster_duckdb import DuckDBResource

from dagster_malloy import MalloyError, MalloyResource, MalloyRunConfig, malloy_assets

BY_USER = "query: by_user is orders -> { group_by: users.name; aggregate: revenue }\n"


def test_queries_become_tables_and_views_in_the_target_schema(shop):
    assets = shop.load(
        BY_USER
        + "#(dagster) materialize=view table=Total\nquery: t is orders -> { aggregate: revenue }",
        target_schema="marts",
    )
    run = shop.run(assets)
    assert run.built[:2] == ["m/users", "m/orders"], run.error
    assert shop.sql("FROM marts.by_user") == [("Ann", 30), ("Bo", 5)]
    assert shop.sql("FROM marts.Total") == [(35,)]
    assert (shop.tables()["by_user"], shop.tables()["Total"]) == ("BASE TABLE", "VIEW")


def test_an_ingestion_asset_with_the_tables_key_runs_first(shop):
    assets = shop.load({"m.malloy": "query: q is duckdb.table('raw.late') -> { select: n }"})

    @dg.asset(key=["raw", "late"])
    def late():
        shop.sql("CREATE SCHEMA raw; CREATE TABLE raw.late AS SELECT 7 AS n")

    assert shop.run(assets, late).built == ["raw/late", "m/q"]
    assert shop.sql("FROM q") == [(7,)]


def test_only_the_selected_assets_are_built(shop):
    assets = shop.load(BY_USER + "query: other is users -> { select: * }")
    assert shop.run(assets, selection="m/other").built == ["m/other"]
    assert "by_user" not in shop.tables()


def test_a_materialization_records_the_result(shop):
    found = shop.run(shop.load(BY_USER)).metadata("m/by_user")
    assert found["dagster/row_count"] == 2
    assert found["execution_duration_seconds"] > 0
    assert "SUM(" in found["compiled_sql"]
    assert "CREATE" in found["ddl"]
    assert "Ann" in found["preview"]
    columns = [(c.name, c.type, c.description) for c in found["dagster/column_schema"].columns]
    assert columns == [("name", "VARCHAR", None), ("revenue", "HUGEINT", "Money taken.")]
    assert found["dagster/column_lineage"].deps_by_column == {
        "name": [dg.TableColumnDep(dg.AssetKey("users"), "name")],
        "revenue": [dg.TableColumnDep(dg.AssetKey("orders"), "amount")],
    }


def test_a_source_records_its_fields(shop):
    columns = shop.run(shop.load("")).metadata("m/orders")["dagster/column_schema"].columns
    assert [(c.name, c.type, c.description) for c in columns[-2:]] == [
        ("placed", "DATE", None),
        ("revenue", "number", "Money taken."),
    ]


@pytest.mark.parametrize("preview_rows", [0, 10])
def test_the_numbers_of_a_single_row_are_metrics(shop, preview_rows):
    assets = shop.load(
        "query: q is orders -> { aggregate: revenue, mean is amount.avg(), d is max(placed) }"
    )
    found = shop.run(assets, malloy=MalloyResource(preview_rows=preview_rows)).metadata("m/q")
    metrics = {name: value for name, value in found.items() if name.startswith("metric/")}
    assert metrics == {"metric/revenue": 35, "metric/mean": pytest.approx(35 / 3)}
    assert type(metrics["metric/revenue"]) is int
    assert ("preview" in found) == bool(preview_rows)


@pytest.mark.parametrize(("preview_rows", "runs"), [(0, 1), (10, 2)])
def test_a_view_is_read_before_it_is_published_and_once_for_its_preview(shop, preview_rows, runs):
    shop.sql("CREATE SEQUENCE runs")
    assets = shop.load(
        """query: q is duckdb.sql("SELECT nextval('runs') AS n") -> { select: n }""",
        materialization_mode="view",
    )
    assert shop.run(assets, malloy=MalloyResource(preview_rows=preview_rows)).error == ""
    assert shop.sql("SELECT nextval('runs') - 1") == [(runs,)]


def test_a_failure_skips_what_depends_on_it_and_leaves_the_old_table(shop):
    chain = "query: after is first -> { select: * }\nquery: apart is users -> { select: name }"
    shop.run(shop.load("query: first is orders -> { aggregate: revenue }\n" + chain))
    for body, cause in {
        "aggregate: nope": "m.malloy:7:40: 'nope' is not defined",
        "select: revenue_ is users.name::number": "Could not convert",  # Fails while it writes.
    }.items():
        run = shop.run(shop.load(f"query: first is orders -> {{ {body} }}\n" + chain))
        assert sorted(run.built) == ["m/apart", "m/orders", "m/users"]
        assert cause in run.error
        assert "Not built, because they depend on that: m/after." in run.error
        assert shop.sql("FROM first") == [(35,)]


def test_a_table_that_we_did_not_create_is_replaced_only_if_adopted(shop):
    shop.sql("CREATE TABLE by_user AS SELECT 'mine' AS whose")
    assets = shop.load(BY_USER)
    assert "adopt" in shop.run(assets).error
    assert 'Did you mean "by_user"' in shop.run(assets, config={"adopt": ["by_usr"]}).error
    assert shop.sql("FROM by_user") == [("mine",)]
    assert shop.run(assets, config={"adopt": ["by_user"]}).error == ""
    assert shop.sql("FROM by_user") == [("Ann", 30), ("Bo", 5)]


def test_a_query_on_a_stored_query_reads_its_table(shop):
    assets = shop.load(BY_USER + "query: top is by_user -> { aggregate: most is revenue.max() }")
    assert 'Materialize "m/by_user" first' in shop.run(assets, selection="m/top").error
    shop.run(assets)
    shop.sql("UPDATE by_user SET revenue = 99")
    found = shop.run(assets, selection="m/top").metadata("m/top")
    assert found["metric/most"] == 99
    assert found["dagster/column_lineage"].deps_by_column == {
        "most": [dg.TableColumnDep(dg.AssetKey(["m", "by_user"]), "revenue")]
    }


def test_a_source_that_extends_a_persisted_one_builds_no_second_table(shop):
    assets = shop.load("""
        #@ persist name=big_orders
        source: big is orders -> { where: amount > 5; select: amount }
        source: more is big extend { measure: n is count() }
        query: q is more -> { aggregate: n }
    """)
    run = shop.run(assets)
    assert set(shop.tables()) == {"users", "orders", "big_orders", "q"}
    assert "big_orders" in run.metadata("m/q")["compiled_sql"]
    assert shop.sql("FROM q") == [(2,)]


def test_a_reader_sees_the_columns_of_a_table_rebuilt_in_the_same_run(shop):
    reader = "query: copy is duckdb.table('made') -> { select: * }"
    shop.run(shop.load("query: made is users -> { select: id }\n" + reader))
    shop.run(shop.load("query: made is users -> { select: id, name }\n" + reader))
    assert shop.sql("FROM copy ORDER BY id") == [(1, "Ann"), (2, "Bo")]


def test_a_tagged_view_is_built_as_a_query(shop):
    assets = shop.load("""
        source: s is orders extend {
          #(dagster) materialize=table
          view: total is { aggregate: revenue }
        }
    """)
    assert shop.run(assets).metadata("m/s/total")["metric/revenue"] == 35
    assert shop.sql("FROM total") == [(35,)]


@pytest.mark.parametrize("name", ["my query", "order", "größe", "cube:", 'a"b', "a.b"])
def test_odd_names_load_and_build(shop, name):
    assets = shop.load(
        f"query: `{name}` is orders -> {{ select: id }}\nquery: z is `{name}` -> {{ select: * }}"
    )
    run = shop.run(assets)
    assert run.metadata("m/z")["dagster/row_count"] == 3
    assert name in shop.tables()


def test_a_view_on_a_data_file_works_from_any_folder(shop, monkeypatch):
    (shop.folder / "data").mkdir()
    (shop.folder / "data" / "n.csv").write_text("n\n4\n")
    assets = shop.load(
        "query: q is duckdb.table('data/n.csv') -> { select: n }", materialization_mode="view"
    )
    assert shop.run(assets).error == ""
    monkeypatch.chdir(shop.models)
    assert shop.sql("FROM q") == [(4,)]


def test_a_decorated_body_runs_with_its_own_resources_and_config(shop):
    class Settings(MalloyRunConfig):
        note: str = ""

    seen = []

    @malloy_assets(shop.write(BY_USER), db_resource_key="duckdb")
    def models(context, malloy: MalloyResource, log: dg.ResourceParam[list], config: Settings):
        yield from malloy.materialize(context)
        seen.append((log, config.note))

    run = shop.run(models, resources={"log": ["kept"]}, config={"note": "hello"})
    assert ("m/by_user" in run.built, models.op.name) == (True, "models")
    assert seen == [(["kept"], "hello")]


def test_a_python_asset_between_two_of_ours_splits_the_op_and_keeps_its_config(shop):
    assets = shop.load("""
        ##! experimental.givens
        given: FLOOR :: number is 0
        query: before is orders -> { where: amount > $FLOOR; select: amount }
        query: after is duckdb.table('middle') -> { select: amount, floor is $FLOOR }
    """)

    @dg.asset(deps=[["m", "before"]])
    def middle():
        shop.sql("CREATE TABLE middle AS FROM before")

    run = shop.run(assets, middle, config={"givens": {"FLOOR": 10}})
    assert run.built[-3:] == ["m/before", "middle", "m/after"], run.error
    assert shop.sql("FROM after") == [(20, 10)]

    shop.sql("DROP TABLE middle")
    job = dg.define_asset_job(
        "j", config={"ops": {assets.op.name: {"config": {"givens": {"FLOOR": 15}}}}}
    )
    resources = {"malloy": MalloyResource(), "duckdb": shop.duckdb}
    dg.Definitions([assets, middle], jobs=[job], resources=resources).resolve_job_def(
        "j"
    ).execute_in_process()
    assert shop.sql("FROM after") == [(20, 15)]


def test_two_loads_of_one_project_form_one_graph(shop, edges):
    files = {
        "staging/s.malloy": shop.SOURCES + BY_USER,
        "marts/m.malloy": 'import "../staging/s.malloy"\nquery: top is by_user -> { select: name }',
    }
    marts, staging = shop.load(files, select="marts/*"), shop.load(files, exclude=["marts"])
    assert edges(marts) == {"marts/m/top": {"staging/s/by_user"}}
    assert shop.run(marts, staging).built[-2:] == ["staging/s/by_user", "marts/m/top"]


def test_a_missing_resource_is_named(shop):
    with pytest.raises(dg.DagsterInvalidDefinitionError, match="resource with key 'duckdb'"):
        dg.materialize([shop.load(BY_USER)], resources={"malloy": MalloyResource()})


def test_a_resource_whose_mode_contradicts_the_load_fails_the_run(shop):
    run = shop.run(shop.load(BY_USER), malloy=MalloyResource(execution_mode="dataframe"))
    assert 'Add execution_mode="dataframe" to load_malloy_assets' in run.error
    with pytest.raises(MalloyError, match='Did you mean "warehouse"'):
        MalloyResource(execution_mode="warehose")


def test_givens_come_from_the_run_config_then_the_resource_then_defaults(shop):
    assets = shop.load("""
        ##! experimental.givens
        given: A :: string is 'default', B :: string is 'default', C :: string is 'default'
        query: q is users -> { group_by: a is $A, b is $B, c is $C }
    """)
    malloy = MalloyResource(givens={"A": "resource", "B": "resource"})
    assert shop.run(assets, malloy=malloy, config={"givens": {"A": "it's run"}}).error == ""
    assert shop.sql("FROM q") == [("it's run", "resource", "default")]
    assert (
        'given "AA", which no model declares'
        in shop.run(assets, config={"givens": {"AA": 1}}).error
    )
    assert '"Nowhere"' in shop.run(assets, malloy=MalloyResource(givens={"Nowhere": 1})).error
    assert "givens.A: expected string" in shop.run(assets, config={"givens": {"A": 1}}).error


@pytest.mark.parametrize(
    "reader",
    [
        "zoned -> { select: h is hour(t) }",
        "zoned extend { dimension: h is hour(t) } -> { select: h }",
    ],
)
@pytest.mark.parametrize(
    "zoned",
    [
        "s -> { timezone: 'Asia/Tokyo'; select: t }",
        "s extend { timezone: 'Asia/Tokyo' } -> { select: t }",
    ],
)
def test_a_stored_query_passes_on_its_time_zone_as_a_computed_one_does(shop, zoned, reader):
    text = f"""source: s is duckdb.sql("SELECT TIMESTAMP '2024-01-01 02:00' AS t")
        query: zoned is {zoned}
        query: q is {reader}"""
    assert shop.run(shop.load(text)).error == ""
    computed = MalloyResource().execute_query(shop.models / "m.malloy", "q", database=shop.duckdb)
    assert shop.sql("FROM q") == computed.rows()


def test_a_persisted_source_keeps_its_parameters(shop):
    assets = shop.load("""
        ##! experimental.parameters
        #@ persist
        source: over(floor::number is 0) is orders -> { select: amount } extend { where: amount > floor }
        query: q is over(floor is 10) -> { select: amount }
    """)
    assert 'FROM "main"."over"' in shop.run(assets).metadata("m/q")["compiled_sql"]
    assert shop.sql("FROM q") == [(20,)]


def test_givens_can_be_dates_decimals_and_environment_variables(shop, monkeypatch):
    monkeypatch.setenv("SHOP_REGION", "north")
    assets = shop.load("""
        ##! experimental.givens
        given: D :: date, N :: number, E :: string
        query: q is users -> { group_by: d is $D, n is $N, e is $E }
    """)
    givens = {"D": date(2024, 2, 29), "N": Decimal("1.25"), "E": dg.EnvVar("SHOP_REGION")}
    config = dg.RunConfig(ops={assets.op.name: MalloyRunConfig(givens=givens)})
    for arguments in ({"malloy": MalloyResource(givens=givens)}, {"run_config": config}):
        assert shop.run(assets, **arguments).error == ""
        assert shop.sql("FROM q") == [(date(2024, 2, 29), Decimal("1.25"), "north")]
    wrong = MalloyResource(givens={**givens, "D": "2024-02-30"})
    assert 'The given "D" must be a date' in shop.run(assets, malloy=wrong).error
    wrong = MalloyResource(givens={**givens, "E": "\ud800"})
    assert 'The given "E" is not valid Unicode' in shop.run(assets, malloy=wrong).error


def test_two_loads_cannot_build_one_table(shop):
    files = dict.fromkeys(
        ["a.malloy", "b.malloy"], "query: q is duckdb.table('users') -> { select: id }"
    )
    loads = (
        shop.load(files, select="a.malloy"),
        shop.load(files, select="b.malloy", target_schema="main"),
    )
    assert "a.malloy:1 and b.malloy:1, in another load" in shop.run(*loads, selection="a/q").error
    assert "q" not in shop.tables()


def test_a_resources_givens_may_be_another_loads_and_its_settings_variables(shop, monkeypatch):
    files = {
        "a.malloy": "query: a is duckdb.table('users') -> { select: id }",
        "b.malloy": "##! experimental.givens\ngiven: G :: number\nsource: b is duckdb.table('users')",
    }
    loads = [shop.load(files, select=f"{name}.malloy") for name in "ab"]
    monkeypatch.setenv("MODE", "warehouse")
    monkeypatch.setenv("THREADS", "2")
    malloy = MalloyResource(
        givens={"G": 1}, execution_mode=dg.EnvVar("MODE"), threads=dg.EnvVar.int("THREADS")
    )
    assert shop.run(*loads, selection="a/a", malloy=malloy).built == ["a/a"]


def test_columns_that_the_database_takes_for_one_are_refused(shop):
    run = shop.run(shop.load("query: q is orders -> { select: id, ID is amount }"))
    assert '"id" and "ID" differ only in case' in run.error


def test_a_database_in_memory_holds_a_runs_tables(shop):
    readers = (f"query: q{n} is a -> {{ select: n }}" for n in range(4))
    text = "\n".join(['query: a is duckdb.sql("SELECT 1 AS n") -> { select: n }', *readers])
    memory = DuckDBResource(database=":memory:", connection_config=shop.duckdb.connection_config)
    assert len(shop.run(shop.load({"m.malloy": text}), resources={"duckdb": memory}).built) == 5


def test_each_connection_is_served_by_its_own_resource(shop):
    lake = DuckDBResource(
        database=str(shop.folder / "lake.duckdb"), connection_config=shop.duckdb.connection_config
    )
    text = 'query: here is users -> { select: id }\nquery: there is orca.sql("SELECT 7 AS n") -> { select: n }'
    assets = shop.load(text, db_resource_key={"orca": "lake"})
    assert shop.run(assets, resources={"lake": lake}).error == ""
    assert {"here", "there"} & set(shop.tables()) == {"here"}
    with lake.get_connection() as connection:
        assert connection.execute("FROM there").fetchall() == [(7,)]


def test_column_lineage_follows_a_sql_blocks_unqualified_columns(shop):
    sql = "SELECT name, amount FROM orders JOIN users ON users.id = user_id"
    run = shop.run(shop.load(f'query: q is duckdb.sql("{sql}") -> {{ select: * }}'))
    assert run.metadata("m/q")["dagster/column_lineage"].deps_by_column == {
        "name": [dg.TableColumnDep(dg.AssetKey("users"), "name")],
        "amount": [dg.TableColumnDep(dg.AssetKey("orders"), "amount")],
    }
