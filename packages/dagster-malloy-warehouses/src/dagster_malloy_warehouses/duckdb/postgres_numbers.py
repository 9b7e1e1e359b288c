"""Refuses to read a number of an attached Postgres that the extension would round.

It reads a `numeric` with no precision, or with more than 38 digits, as a DOUBLE.
"""

from collections.abc import Iterator
from typing import Any

from dagster_malloy_warehouses.duckdb.catalog import DuckDBCatalog
from dagster_malloy_warehouses.relations import Target
from malloy_core.compile.types import Column, CompiledQuery, TableInput
from malloy_core.errors import DatabaseError

_AS_DOUBLE = (
    "SELECT nspname::text AS schema_name, attname::text AS column_name, atttypid <> 1700 AS is_list"
    " FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_class c ON c.oid = attrelid"
    " JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace"
    " WHERE atttypid IN (1700, 1231) AND (atttypmod < 0 OR (atttypmod - 4) >> 16 > 38)"
    " AND relkind IN ('r', 'p', 'v', 'm', 'f') AND has_column_privilege(c.oid, attnum, 'SELECT')"
    " AND relname = "
)
"""1700 is the type `numeric`, and 1231 an array of it."""


class DuckDBPostgresNumbers(DuckDBCatalog):
    """Has Postgres search each such column that a query reads, once for each connection."""

    def __init__(self, resource: Any) -> None:
        super().__init__(resource)
        self._unrounded: set[tuple[Target, str]] = set()

    def _select(self, query: CompiledQuery) -> tuple[CompiledQuery, tuple[Column, ...]]:
        _ = self.connection
        if attached := [name for name, kind in self._catalogs.items() if kind == "postgres"]:
            paths = [read.path for read in query.reads if isinstance(read, TableInput)]
            for name, read in self._postgres_scans(query.sql):
                for table, column, is_list in self._doubles(attached, name, paths):
                    if column in read and (table, column) not in self._unrounded:
                        self._refuse_rounding(table, column, is_list)
                        self._unrounded.add((table, column))
        return super()._select(query)

    def _postgres_scans(self, select: str) -> Iterator[tuple[str, list[str]]]:
        """Yield the name of each Postgres table in a query's plan, and the columns it reads."""
        for step in self._plan(select, "physical_plan"):
            if step["name"].strip() == "POSTGRES_SCAN":
                read = step["extra_info"].get("Projections", [])
                yield step["extra_info"]["Table"], [read] if isinstance(read, str) else read

    def _doubles(
        self, attached: list[str], name: str, paths: list[str]
    ) -> Iterator[tuple[Target, str, bool]]:
        """Yield the columns that are read as doubles. A plan gives no table's schema, so it is the
        one that the query names or, if a view or a macro hides the name, any."""
        key = self.column_key
        named = [path for path in paths if [*map(key, self.name_parts(path)[-1:])] == [key(name)]]
        for database in attached:
            for schema, column, is_list in self._ask(database, _AS_DOUBLE + self.literal(name)):
                table = Target(name, schema, database, from_catalog=True)
                if not named or any(self._may_name(path, table) for path in named):
                    yield table, column, is_list

    def _may_name(self, path: str, table: Target) -> bool:
        *place, _ = map(self.column_key, self.name_parts(path))
        return set(place) <= {table.database, self.column_key(table.schema or "")}

    def _refuse_rounding(self, table: Target, column: str, is_list: bool) -> None:
        value = f"unnest({self.quote(column)})" if is_list else self.quote(column)
        rows = f"SELECT {value} AS n FROM {self.quote(table.schema or '')}.{self.quote(table.name)}"
        search = f"SELECT 1 AS one FROM ({rows}) AS t WHERE n::float8::text::numeric <> n LIMIT 1"
        if self._ask(table.database or "", search):
            raise DatabaseError(
                f'The column "{column}" of "{table}" has numbers that DuckDB would round, since it '
                "reads a numeric without a precision of at most 38 as a float. In Postgres, give "
                "the column such a precision, as in numeric(38, 9), or cast it in a view. Or read "
                "the table on a Postgres connection."
            )

    def _ask(self, database: str, sql: str) -> list[tuple[Any, ...]]:
        return self.execute(f"FROM postgres_query({self.literal(database)}, {self.literal(sql)})")
