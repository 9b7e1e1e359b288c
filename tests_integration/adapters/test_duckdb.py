import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from dagster_duckdb import DuckDBResource

from dagster_malloy_warehouses import DuckDBSettings, adapter_for
from dagster_malloy_warehouses.build.pipeline import Build
from dagster_malloy_warehouses.build.strategies import View
from dagster_malloy_warehouses.relations import Target
from malloy_core.errors import DatabaseError, MissingTableError
from tests_integration.adapters.queries import STRATEGIES, build_of, keys, publish, query, stored

pytestmark = pytest.mark.databases("duckdb")

HOLD = "import duckdb, sys; file = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
LIGHT = """
import sys
from dagster_malloy_warehouses import DuckDBSettings, adapter_for
from dagster_malloy_warehouses.build.pipeline import Build, stage
from dagster_malloy_warehouses.relations import Target
from malloy_core.compile.types import CompiledQuery

adapter = adapter_for(DuckDBSettings(":memory:"))
query = CompiledQuery("SELECT [{'a': 1}] AS nest, now() AS moment", "duckdb", ())
with stage(adapter, Build(Target("t"), query)) as staged:
    staged.publish()
adapter.sample(query, 1)
print(*{"dagster", "pyarrow", "pandas", "numpy", "sqlglot", "psycopg"} & set(sys.modules))
"""


@contextmanager
def held_by_another_process(database):
    command = [sys.executable, "-c", HOLD, database.resource.database]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield


def test_a_build_waits_for_the_process_that_has_the_file(database):
    adapter, told = database.adapter(), []
    adapter.on_wait = told.append
    with ThreadPoolExecutor(1) as pool:
        with held_by_another_process(database):
            waiting = pool.submit(publish, adapter, build_of(database, "n", (1,)))
            time.sleep(0.3)
            assert not waiting.done()
        assert waiting.result(timeout=60).row_count == 1
    assert told == [f"Waiting for another process to close {database.resource.database}."]


def test_the_wait_for_the_file_can_be_cancelled(database):
    adapter = database.adapter()
    with ThreadPoolExecutor(1) as pool, held_by_another_process(database):
        waiting = pool.submit(adapter.execute, "SELECT 1")
        time.sleep(0.2)
        adapter.cancel()
        with pytest.raises(DatabaseError, match="cancelled"):
            waiting.result(timeout=60)


def test_a_file_that_cannot_be_opened_is_an_error_not_a_wait(database):
    resource = DuckDBResource(database=str(database.folder / "missing" / "a.duckdb"))
    with pytest.raises(DatabaseError, match=r"a\.duckdb") as raised:
        adapter_for(resource).execute("SELECT 1")
    assert not isinstance(raised.value, MissingTableError)


def test_threads_rebuild_the_same_and_other_tables_without_conflict(database):
    def rebuild(adapter):
        for number in range(12):
            publish(adapter, build_of(database, "n", (number,), name="tTuU"[number % 4]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rebuild, [database.adapter() for _ in range(4)]))
    assert (stored(database, "t"), stored(database, "u")) == ([(9,)], [(11,)])


def test_a_subclass_opens_its_own_connection(database):
    class WithMacro(DuckDBResource):
        @contextmanager
        def get_connection(self):
            with super().get_connection() as connection:
                connection.execute("CREATE TEMP MACRO answer() AS 42")
                yield connection

    database.resource = WithMacro(**database.resource.model_dump())
    assert database.adapter().execute("SELECT answer()") == [(42,)]


@pytest.mark.parametrize("schema", [None, "warehouse", "Temp"])
def test_the_schema_may_be_the_default_or_named_like_a_catalog(database, schema):
    adapter, target = database.adapter(), Target("t", schema)
    for _ in range(2):
        publish(adapter, Build(target, query("SELECT 1 AS n")))
    assert database.sql(f"FROM warehouse.{schema or 'main'}.t") == [(1,)]


def test_a_view_on_our_table_works_after_the_file_is_renamed(database):
    adapter = database.adapter()
    publish(adapter, build_of(database, "n", (1,)))
    select = query(f"SELECT * FROM {adapter.relation(database.target('t'))}")
    publish(adapter, Build(database.target("v"), select, View()))
    adapter.close()
    copy = (database.folder / "warehouse.duckdb").rename(database.folder / "copy.duckdb")
    database.resource = DuckDBResource(**{**database.resource.model_dump(), "database": str(copy)})
    assert stored(database, "v") == [(1,)]


def test_tables_and_files_are_described(database):
    file = database.folder / "x.parquet"
    select = "SELECT [{'a': 1}] AS nest, 1.5 AS d"
    database.sql(
        f"CREATE TABLE {database.schema}.\"Or ders\" AS {select}; COPY ({select}) TO '{file}'"
    )
    adapter = database.adapter()
    for path in (f'{database.schema}."Or ders"', f"'{file}'"):
        types = [column.type for column in adapter.describe_table(path)]
        assert types == ["STRUCT(a INTEGER)[]", "DECIMAL(2,1)"]
    with pytest.raises(MissingTableError):
        adapter.describe_table(f"'{database.folder / 'nope.parquet'}'")


def test_a_table_that_a_newer_release_marked_is_left_alone(database):
    table = database.table("t")
    database.sql(f"CREATE TABLE {table} (n INT); COMMENT ON TABLE {table} IS '[dagster-malloy:4]'")
    with pytest.raises(DatabaseError, match=r"newer dagster-malloy\. Upgrade"):
        publish(database.adapter(), build_of(database, "n", (1,)))


def test_builds_and_samples_import_no_heavy_library(database):
    result = subprocess.run([sys.executable, "-c", LIGHT], capture_output=True, text=True)
    assert (result.stdout.strip(), result.stderr) == ("", "")


def indexes(database):
    return database.sql(
        "SELECT index_name FROM duckdb_indexes() UNION ALL SELECT constraint_type"
        " FROM duckdb_constraints() WHERE constraint_type = 'PRIMARY KEY' ORDER BY 1"
    )


@pytest.mark.parametrize("schema", ["other", "warehouse"])
def test_a_users_indexes_outlive_a_rebuild_or_it_is_refused(database, schema):
    def build(columns, **options):
        publish(
            database.adapter(), Build(Target("t", schema), query(f"SELECT {columns}"), **options)
        )

    table = f"warehouse.{schema}.t"
    build("1 AS id, 'a' AS k")
    database.sql(
        f'ALTER TABLE {table} ADD PRIMARY KEY (id); CREATE INDEX "By k" ON {table} (lower(k))'
    )
    build("1 AS id, 'b' AS k, 2 AS added")
    build("1 AS id, 'b' AS k, 3 AS added, 4 AS more", strategy=keys("k", "b"))
    with pytest.raises(DatabaseError, match=r'index "By k".*nothing was changed'):
        build("1 AS id", full_refresh=True)
    with pytest.raises(DatabaseError, match=r"(?i)primary key"):
        build("unnest([1, 1]) AS id, 'c' AS k", full_refresh=True)
    assert indexes(database) == [("By k",), ("PRIMARY KEY",)]
    assert database.sql(f"FROM {table}") == [(1, "b", 3, 4)]


def test_an_adopted_tables_unique_constraint_stays_in_force(database):
    database.sql(f"CREATE TABLE {database.table('t')} (n INT UNIQUE)")
    publish(database.adapter(), build_of(database, "n", (1,), adopt=True))
    with pytest.raises(DatabaseError, match=r"(?i)duplicate"):
        publish(database.adapter(), build_of(database, "n", (2,), (2,)))
    assert stored(database) == [(1,)]


def test_models_read_a_schema_that_is_named_like_the_file(database):
    adapter = database.adapter()
    database.sql("CREATE TABLE raw AS SELECT 1 AS n")
    assert adapter.names_target("warehouse.a", Target("a", "warehouse"))
    publish(database.adapter(), Build(Target("a", "warehouse"), query("SELECT 2 AS m")))
    assert not adapter.names_target("warehouse.a", Target("a"))
    assert [column.name for column in adapter.describe_table("warehouse.a")] == ["m"]
    select = query(
        """SELECT warehouse.n, m, 'warehouse.a' AS s FROM warehouse.raw AS warehouse, "Warehouse".a"""
    )
    assert adapter.fetch(select).to_pylist() == [{"n": 1, "m": 2, "s": "warehouse.a"}]
    for strategy in STRATEGIES.values():
        publish(adapter, Build(Target("b", "warehouse"), select, strategy))
        assert database.sql("FROM warehouse.warehouse.b") == [(1, 2, "warehouse.a")]
    publish(adapter, Build(Target("c"), query("SELECT b.m FROM warehouse.warehouse.b"), View()))
    assert database.sql("FROM c") == [(2,)]
    assert any(adapter.names_target(n, Target("a", "warehouse")) for n in adapter.view_reads("c"))


def test_a_build_waits_for_a_transaction_that_it_conflicts_with(database):
    adapter, told = database.adapter(), []
    publish(adapter, build_of(database, "k n", ("a", 1), strategy=keys("k", "a")))
    other = database.adapter()
    other.execute(f"BEGIN; DELETE FROM {database.table('t')}")
    adapter.on_wait = lambda text: (told.append(text), other.execute("COMMIT"))
    publish(adapter, build_of(database, "k n", ("a", 2), strategy=keys("k", "a")))
    assert (stored(database), len(told)) == ([("a", 2)], 1)


def test_every_spelling_of_a_file_has_the_same_place_in_the_order_of_opening(database):
    (database.folder / "link").symlink_to(database.folder)
    linked = adapter_for(DuckDBSettings(str(database.folder / "link" / "warehouse.duckdb")))
    assert linked.lock_order == database.adapter().lock_order is not None
    assert adapter_for(DuckDBSettings(":memory:")).lock_order is None


@pytest.mark.parametrize("value", ["n * n", "[s::INT]"])
def test_a_views_values_are_computed_even_where_none_can_be_null(database, value):
    database.sql("CREATE TABLE big AS SELECT 2000000000::INT AS n, 'x' AS s")
    with pytest.raises(DatabaseError, match=r"Overflow|Conversion"):
        publish(
            database.adapter(), Build(Target("v"), query(f"SELECT {value} AS v FROM big"), View())
        )


def test_describing_sql_runs_no_second_statement(database):
    adapter, table = database.adapter(), database.table("kept")
    adapter.execute(f"CREATE TABLE {table} AS SELECT 1 AS a")
    with pytest.raises(DatabaseError, match="several statements"):
        adapter.describe_query(f"SELECT 'é' AS a; DROP TABLE {table}")
    assert len(adapter.describe_query(f"SELECT 'é;' AS b, a /* ; */ FROM {table}; -- ;")) == 2
    adapter.close()
