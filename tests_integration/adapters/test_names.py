"""Which table a name in a model means."""

import pytest

from dagster_malloy_warehouses.relations import Target
from tests_integration.adapters.queries import LIBPQ, build_of, publish
from tests_integration.databases.postgres import PASSWORD


@pytest.mark.databases("duckdb", *LIBPQ)
def test_a_qualified_name_means_the_target_before_it_exists(database):
    adapter, schema = database.adapter(), database.schema
    catalog = adapter.default_database()
    same = [f"{schema}.orders", f'"{schema}".ORDERS', f"{catalog}.{schema} . orders"]
    other = [
        "orders",
        "raw.orders",
        f"x.{schema}.orders",
        f"{schema}.orders2",
        "'orders.csv'",
        "f(1)",
    ]
    found = [path for path in same + other if adapter.names_target(path, database.target("Orders"))]
    assert found == same
    assert adapter.names_target(f'{schema}."Orders"', database.target("orders")) == (
        database.name != "postgres"
    )


@pytest.mark.databases("duckdb")
def test_duckdb_finds_a_table_in_the_default_schema_in_every_spelling(database):
    adapter = database.adapter()
    for path in ("a", "'a'", "main.A", "warehouse.a", "warehouse.main.a"):
        assert adapter.names_target(path, Target("a")), path
    database.sql(f"CREATE TABLE {database.table('a')} (n INT)")
    adapter.execute(f"USE {database.schema}")
    assert adapter.names_target("a", database.target("a"))
    assert not adapter.names_target("a", Target("a", "main"))
    assert adapter.names_target("b", Target("b", "main"))


@pytest.mark.databases("postgres")
def test_a_bare_name_follows_the_search_path_through_schemas_yet_to_be_made(database):
    role = database.role()
    database.sql(f'ALTER ROLE {role} SET search_path TO "$user", {database.schema}, "La,ter"')
    database.sql(f"CREATE TABLE {database.table('orders')} (n INT)")
    database.resource = database.resource_with(user=role, password=PASSWORD)
    adapter = database.adapter()
    assert adapter.names_target("orders", Target("orders", role))
    assert not adapter.names_target("orders", Target("orders", "La,ter"))
    assert adapter.names_target("other", Target("other", "La,ter"))


@pytest.mark.databases("duckdb", "postgres", "redshift")
def test_the_tables_beneath_a_users_views_are_found(database):
    adapter, table = database.adapter(), database.table
    publish(adapter, build_of(database, "n", (1,)))
    inner = "t" if database.name == "duckdb" else table("t")
    database.sql(f"CREATE VIEW {table('v')} AS WITH u AS (SELECT * FROM {inner}) SELECT * FROM u")
    database.sql(f"CREATE VIEW {table('w')} AS SELECT (SELECT MAX(n) FROM {table('v')}) AS n")
    reads = adapter.view_reads(table("w"))
    assert sorted(
        n for r in reads for n in "tuvw" if adapter.names_target(r, database.target(n))
    ) == ["t", "v"]
    for path in (table("t"), table("missing"), "nope.missing", "'a b.csv'", "other.db.t", "f(1)"):
        assert adapter.view_reads(path) == []


@pytest.mark.databases("redshift")
def test_a_users_view_is_followed_along_the_search_path(database):
    table, other = database.table, f"{database.schema}_other"
    database.sql(f"CREATE VIEW {table('dice')} AS SELECT random() AS n")
    database.sql(f"CREATE VIEW {table('near')} AS SELECT n FROM {table('dice')}")
    database.sql(f"CREATE SCHEMA {other}; CREATE VIEW {other}.far AS SELECT n FROM {table('dice')}")
    database.sql(f"CREATE TABLE {other}.dice AS SELECT 1 AS n")
    adapter = database.adapter()
    adapter.execute(f"SET search_path TO public, {database.schema}, {other}")
    try:
        for path in ("near", f"{other}.far"):
            assert adapter.view_reads(path) == [adapter.relation(database.target("dice"))]
            assert adapter.may_vary([path], [])
    finally:
        database.sql(f"DROP SCHEMA {other} CASCADE")


def test_only_a_users_view_that_reads_the_clock_is_volatile(database):
    adapter, table = database.adapter(), database.table
    publish(adapter, build_of(database, "n", (1,)))
    database.sql(f"CREATE VIEW {table('steady')} AS SELECT n + 1 AS m FROM {table('t')}")
    database.sql(f"CREATE VIEW {table('dated')} AS SELECT n, CURRENT_DATE AS d FROM {table('t')}")
    assert not adapter.has_volatile_view([table("t"), table("steady")])
    assert adapter.has_volatile_view([table("t"), table("dated")])


def test_a_views_column_is_followed_to_its_table(database):
    adapter, table, n = database.adapter(), database.table, database.quote("n")
    publish(adapter, build_of(database, "n", (1,)))
    database.sql(f"CREATE VIEW {table('v')} AS SELECT * FROM {table('t')}")
    database.sql(f"CREATE VIEW {table('w')} AS SELECT {n} AS m FROM {table('v')}")
    [renamed] = adapter.describe_table(table("w"))
    [(path, column)] = adapter.column_origins(table("w"), renamed.name)
    assert (adapter.names_target(path, database.target("t")), column.lower()) == (True, "n")


@pytest.mark.databases("duckdb", "postgres")
def test_a_view_may_name_its_columns_in_a_list(database):
    table = database.table
    database.sql(f"CREATE TABLE {table('t')} (a int, b int)")
    database.sql(f"CREATE VIEW {table('v')} (b, a) AS SELECT a, b FROM {table('t')}")
    assert {column for _, column in database.adapter().column_origins(table("v"), "b")} == {"a"}


@pytest.mark.databases("duckdb")
def test_a_bare_name_in_a_view_means_one_table(database):
    adapter, table, name = database.adapter(), database.table, database.schema
    database.sql(f"CREATE TABLE {table(name)} (a int)")
    database.sql(f"CREATE VIEW {name} AS SELECT a AS b FROM {table(name)}")
    database.sql(f"CREATE VIEW {name}_v AS SELECT b FROM {name}")
    assert {column for _, column in adapter.column_origins(f"{name}_v", "b")} == {"a"}


@pytest.mark.databases("duckdb")
def test_a_view_that_is_reached_in_many_ways_is_followed_once(database):
    table = database.table
    database.sql(f"CREATE TABLE {table('v0')} (a int, b int)")
    for n in range(30):
        select = f"SELECT greatest(a, b) AS a, least(a, b) AS b FROM {table(f'v{n}')}"
        database.sql(f"CREATE VIEW {table(f'v{n + 1}')} AS {select}")
    origins = database.adapter().column_origins(table("v30"), "a")
    assert {column for _, column in origins} == {"a", "b"}


@pytest.mark.databases("postgres")
def test_a_role_that_may_read_only_a_view_follows_it_no_further(database):
    view, table, role = f"{database.schema}_open.v", database.table("t"), database.role()
    database.sql(
        f"CREATE TABLE {table} (a int); CREATE SCHEMA {database.schema}_open;"
        f"CREATE VIEW {view} AS SELECT a FROM {table}; GRANT SELECT ON {view} TO {role};"
        f"GRANT USAGE ON SCHEMA {database.schema}_open TO {role};"
        f"REVOKE USAGE ON SCHEMA {database.schema} FROM {role}, PUBLIC"
    )
    database.resource = database.resource_with(user=role, password=PASSWORD)
    adapter = database.adapter()
    assert adapter.column_origins(view, "a") == set()
    database.sql(f"DROP SCHEMA {database.schema}_open CASCADE")
