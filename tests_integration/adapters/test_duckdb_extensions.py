"""An attached DuckLake and Postgres. No test downloads an extension, so install them yourself."""

import subprocess
import sys
from contextlib import closing

import dagster as dg
import duckdb
import pytest

from dagster_malloy import MalloyResource, load_malloy_assets
from dagster_malloy_warehouses import DuckDBAttachment, DuckDBResource

OFFLINE = {"autoinstall_known_extensions": False}
pytestmark = pytest.mark.databases("postgres")


class Shop:
    def __init__(self, database, folder):
        self.folder, self.schema = folder, database.schema
        self.resource = DuckDBResource(
            database=str(folder / "w.duckdb"),
            connection_config=OFFLINE,
            extensions=["postgres", "ducklake"],
            attach=[
                DuckDBAttachment(path=database.url, alias="shop", type="postgres"),
                DuckDBAttachment(path=f"ducklake:{folder / 'lake.ducklake'}", alias="lake"),
            ],
        )

    def sql(self, statement):
        with self.resource.get_connection() as connection:
            return connection.execute(statement).fetchall()

    def build(self, model):
        """Return the run's errors."""
        source = f"source: raw is duckdb.table('shop.{self.schema}.orders')\n"
        (self.folder / "m.malloy").write_text(source + model)
        assets = load_malloy_assets(self.folder, db_resource_key="db", include_sources=False)
        resources = {"malloy": MalloyResource(), "db": self.resource}
        result = dg.materialize([assets], resources=resources, raise_on_error=False)
        return "".join(str(e.event_specific_data.error) for e in result.get_step_failure_events())


@pytest.fixture
def shop(database, tmp_path):
    with closing(duckdb.connect(config=OFFLINE)) as connection:
        listed = connection.execute(
            "SELECT extension_name FROM duckdb_extensions() WHERE installed"
        )
        if not {("ducklake",), ("postgres_scanner",)} <= set(listed.fetchall()):
            pytest.skip("In DuckDB, run: INSTALL ducklake; INSTALL postgres")
    database.sql(f"CREATE TABLE {database.table('orders')} AS SELECT 1 AS id, 10 AS amount")
    return Shop(database, tmp_path)


def test_postgres_rows_are_merged_into_a_lake_and_read_from_there(shop, database):
    model = """
        #(dagster) database=lake refresh=incremental watermark=id merge_key=id
        query: merged is raw -> { select: id, amount }
        query: total is merged -> { aggregate: n is amount.sum() }
    """
    assert shop.build(model) == ""
    database.sql(f"INSERT INTO {database.table('orders')} VALUES (2, 5)")
    assert shop.build(model) == ""
    assert shop.sql("SELECT id, amount, n FROM lake.merged, total ORDER BY 1") == [
        (1, 10, 15),
        (2, 5, 15),
    ]


def test_a_numeric_that_a_float_would_round_is_refused_where_it_is_read(shop, database):
    long = "1234567890123456789.01"
    database.sql(
        f'CREATE TABLE {database.table("sums")} AS SELECT 19.99 AS short, {long} AS "it\'s",'
        f" {long}::numeric(38, 2) AS sized, {long}::numeric(50, 2) AS wide, ARRAY[{long}] AS list"
    )
    table = f"shop.{shop.schema}.sums"
    shop.sql(f"CREATE VIEW hidden AS FROM {table}")
    cases = {"it's": table, "wide": "hidden", "list": table}
    errors = shop.build(
        f"query: fine is duckdb.table('{table}') -> {{ select: short, sized }}\n"
        + "".join(
            f"query: q{place} is duckdb.table('{name}') -> {{ select: `{column}` }}\n"
            for place, (column, name) in enumerate(cases.items())
        )
    )
    assert shop.sql("SELECT short, sized::text FROM fine") == [(19.99, long)]
    assert all(f'"{column}" of "{table}" has numbers that' in errors for column in cases), errors


def test_a_table_in_an_attached_postgres_is_refused_with_the_remedy(shop):
    error = shop.build("#(dagster) database=shop\nquery: q is raw -> { select: id }")
    assert "Build it on a Postgres connection" in error


@pytest.mark.parametrize("place", ["w", "lake"])
def test_a_function_on_a_table_of_the_same_name_elsewhere_is_not_a_cycle(shop, place):
    shop.sql("CREATE MACRO twice(n) AS 2 * n; CREATE SCHEMA lake.landed")
    shop.sql("CREATE TABLE lake.landed.orders AS SELECT 4 AS amount")
    for source, expected in (("raw", 20), ("duckdb.table('lake.landed.orders')", 8)):
        query = f"query: orders is {source} -> {{ select: n is twice!(amount) }}"
        assert shop.build(f"#(dagster) database={place}\n{query}") == ""
        assert shop.sql(f"FROM {place}.main.orders") == [(expected,)]


@pytest.mark.parametrize("source", ["duckdb.sql('SELECT 1 AS id')", "raw"])
def test_a_macro_that_reads_our_table_in_a_lake_needs_a_dependency(shop, source):
    made = "#(dagster) database=lake\nquery: made is raw -> { select: id }\n"
    assert shop.build(made) == ""
    shop.sql("CREATE MACRO peek() AS (SELECT max(id) FROM lake.made)")
    error = shop.build(made + f"query: q is {source} -> {{ select: n is peek!number() }}")
    assert "through a function, and nothing makes it wait" in error


CONFLICT = """
import sys
from contextlib import closing
from dagster_malloy_warehouses import DuckDBSettings, adapter_for
from dagster_malloy_warehouses.relations import Target

attach = [{"path": f"ducklake:{sys.argv[1]}", "alias": "lake"}]
settings = DuckDBSettings(":memory:", {"autoinstall_known_extensions": False}, attach=attach)
with closing(adapter_for(settings)) as ours, closing(adapter_for(settings)) as theirs:
    ours.execute("CREATE TABLE lake.t (n integer)")
    ours.execute("CREATE TEMPORARY TABLE staged AS SELECT 1 AS n")
    rivals = ["COMMENT ON TABLE lake.t IS 'theirs'"]

    def write():
        ours.execute("INSERT INTO lake.t FROM staged")
        while rivals:
            theirs.execute(rivals.pop())

    ours.run_exclusively(Target("t", database="lake"), write)
with closing(adapter_for(settings)) as later:
    print(later.count("lake.t"), len(rivals))
"""


def test_a_lake_opens_again_after_a_conflict_and_has_the_rows_once(shop):
    command = [sys.executable, "-c", CONFLICT, shop.folder / "lake.ducklake"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout == "1 0\n", done.stderr
