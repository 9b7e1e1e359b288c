"""What DuckDB's databases hold, and which table a name means."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from dagster_malloy_warehouses.adapter.catalog import Listing
from dagster_malloy_warehouses.duckdb.connection import DuckDBConnection
from dagster_malloy_warehouses.relations import Existing, Target
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError, suggestion

_CONSTRAINT = re.compile("NOT NULL|DEFAULT|CHECK|UNIQUE|PRIMARY KEY|REFERENCES")


@dataclass(frozen=True)
class Entry(Existing):
    """A table or view in DuckDB's catalog."""

    has_indexes: bool = False
    may_have_constraints: bool = False


class DuckDBCatalog(DuckDBConnection):
    """Looks up names, tables and views."""

    catalogs = True

    def schema_of(self, target: Target) -> str:
        elsewhere = not (target.schema or self._is_in_default_database(target))
        return "main" if elsewhere else super().schema_of(target)

    def _catalog_type(self, target: Target) -> str:
        """Return the type of the target's database, which must be attached."""
        name = self.column_key(self._catalog_of(target))
        if name not in self._catalogs:  # It may have been attached since we connected.
            attached = self.execute("SELECT database_name, type FROM duckdb_databases()")
            self._catalogs = {self.column_key(each): kind for each, kind in attached}
        if name not in self._catalogs:
            raise DatabaseError(
                f'The database of "{target}" is not attached. List it under `attach` of the '
                "DuckDB resource or connection, or name another database."
                + suggestion(name, self._catalogs)
            )
        return self._catalogs[name]

    def search_path(self) -> list[str]:
        [(schemas,)] = self.execute("SELECT current_schemas(false)")
        return [*schemas, "main"]

    def name_parts(self, path: str) -> list[str]:
        # DuckDB looks for a table of that name before it takes a string for a file.
        return [path[1:-1]] if path.startswith("'") else super().name_parts(path)

    def names_target(self, path: str, target: Target) -> bool:
        if super().names_target(path, target):
            return True
        # The first of two parts may be the catalog, unless a schema of that name has the table.
        *place, name = self.name_parts(path) or [""]
        catalog = self.column_key(self._catalog_of(target))
        if list(map(self.column_key, place)) != [catalog]:
            return False
        full = "" if self._is_in_default_database(target) else f"{self.quote(catalog)}.main."
        return super().names_target(full + self.quote(name), target) and not self.inspect(
            Target(name, place[0])
        )

    def table_condition(self, target: Target) -> str:
        """Return the condition that finds a table's rows in the catalog's functions."""
        names = {
            "database_name": self._catalog_of(target),
            "schema_name": self.schema_of(target),
            "table_name": target.name,
        }
        return " AND ".join(f"lower({k}) = lower({self.literal(v)})" for k, v in names.items())

    def index_names(self, target: Target) -> list[str]:
        listed = f"SELECT index_name FROM duckdb_indexes() WHERE {self.table_condition(target)}"
        return [name for (name,) in self.execute(listed)]

    def unique_indexes(self, path: str) -> dict[tuple[str, ...], bool]:
        if path.startswith("'") or not (parts := self.name_parts(path)):  # A file has no index.
            return {}
        place = "database_name, schema_name, table_name"
        named = f"lower(table_name) = lower({self.literal(parts[-1])})"
        rows = self.execute(
            f"SELECT {place}, constraint_column_names, constraint_type FROM duckdb_constraints()"
            f" WHERE {named} UNION ALL SELECT {place}, TRY_CAST(expressions AS VARCHAR[]), 'UNIQUE'"
            f" FROM duckdb_indexes() WHERE is_unique AND {named}"
        )
        found = [
            (tuple(name.strip('"') for name in names), kind)
            for database, schema, table, names, kind in rows
            if names and self.names_target(path, Target(table, schema, database, from_catalog=True))
        ]
        not_null = {names[0] for names, kind in found if kind == "NOT NULL"}
        unique = (names for names, kind in found if kind in ("PRIMARY KEY", "UNIQUE"))
        return {names: not_null.issuperset(names) for names in unique}

    def view_columns(self, target: Target) -> tuple[Column, ...]:
        # From the catalog, since describing a broken view would end the transaction.
        rows = self.execute(
            "SELECT column_name, data_type FROM duckdb_columns()"
            f" WHERE {self.table_condition(target)} ORDER BY column_index"
        )
        return tuple(Column(*row) for row in rows)

    def possible_views(self, paths: Collection[str]) -> Collection[str]:
        # The first look at the views takes 25 ms, since DuckDB then creates those of its own.
        by_name: dict[str, list[str]] = {}
        for path in paths:
            *_, name = self.name_parts(path) or [""]
            by_name.setdefault(self.column_key(name), []).append(path)
        tables = self.execute(
            "SELECT schema_name, table_name FROM duckdb_tables() WHERE database_name ="
            f" current_database() AND {self._among('table_name', by_name)}"
        )
        return set(paths) - {
            path
            for schema, name in tables
            for path in by_name.get(self.column_key(name), ())
            if self.names_target(path, Target(name, schema))
        }

    def _views(self, paths: Collection[str]) -> Iterable[tuple[str, Target, str]]:
        """Yield each of these names that is a view's, with the view and its SQL."""
        for path in filter(self.possible_views(paths).__contains__, paths) if paths else ():
            *_, table = self.name_parts(path) or [""]
            for *parts, sql in self.execute(
                "SELECT view_name, schema_name, database_name, sql FROM duckdb_views()"
                f" WHERE NOT internal AND lower(view_name) = lower({self.literal(table)})"
            ):
                if self.names_target(path, view := Target(*parts)):
                    yield path, view, sql

    def _view_definitions(self, paths: Collection[str]) -> dict[str, str]:
        if not (views := list(self._views(paths))):
            return {}
        from dagster_malloy_warehouses.views import select_of

        return {path: select_of(sql, "duckdb") for path, _, sql in views}

    def _view_sources(self, paths: Collection[str]) -> Iterable[str]:
        for _, view, sql in self._views(paths):
            from dagster_malloy_warehouses.views import tables_read
            from malloy_core.project.sql_blocks import unknown_functions

            yield from (self._as_read_by(view, name) for name in tables_read(sql, "duckdb"))
            # It may read tables through a macro, or by names that it computes.
            if "query_table" in sql or unknown_functions(sql, "duckdb"):
                yield from self._scanned(f"FROM {self.relation(view)}")

    def _tables_meant(self, path: str, name: str) -> list[str]:
        return [self._as_read_by(view, name) for _, view, _ in self._views([path])]

    def _as_read_by(self, view: Target, path: str) -> str:
        """Return what a name means to a view, which looks in its own schema and database first."""
        table = self._target_in(path, view)
        is_whole = len(self.name_parts(path)) > (1 if self._is_in_default_database(view) else 2)
        return self.relation(table) if table and not is_whole and self.inspect(table) else path

    def function_reads(self, query: CompiledQuery) -> list[str]:
        return self._scanned(query.sql)

    def user_functions(self) -> Collection[str]:
        names = "SELECT lower(function_name) FROM duckdb_functions() WHERE NOT internal"
        return {name for (name,) in self.execute(names)}

    def _scanned(self, select: str) -> list[str]:
        """Return the tables in a query's plan, before the optimizer drops any scan."""
        self.execute("SET SESSION explain_output = 'all'")
        steps = self._plan(select, "logical_plan")
        tables = [(s["name"], name) for s in steps if (name := s["extra_info"].get("Table"))]
        # An extension's scan gives no schema. No table of ours is in an attached Postgres.
        in_lakes = [name for scan, name in tables if scan == "DUCKLAKE_SCAN"]
        others = [name for scan, name in tables if scan not in ("DUCKLAKE_SCAN", "POSTGRES_SCAN")]
        return others + (self._lake_tables(select, in_lakes) if in_lakes else [])

    def _plan(self, select: str, stage: str) -> list[dict[str, Any]]:
        """Return the steps of a query's `logical_plan` or `physical_plan`, or none if it fails."""
        try:
            plans = dict(self.execute(f"EXPLAIN (FORMAT JSON)\n{select}"))
        except DatabaseError:  # Whatever runs the query meets the same fault, and reports it.
            self.pause(0)
            return []
        steps: list[dict[str, Any]] = json.loads(plans[stage])
        for step in steps:
            steps += step["children"]
        return steps

    def _lake_tables(self, select: str, names: Collection[str]) -> list[str]:
        """Return the DuckLake tables that a query scans or, in doubt, all with those names."""
        [(text,)] = self.execute(f"SELECT json_serialize_plan({self.literal(select)})")
        if steps := json.loads(text).get("plans"):  # A scan of a CSV, for example, has no plan.
            for step in steps:
                steps += step["children"]
            scans = (step["function_data"] for step in steps if step.get("name") == "ducklake_scan")
            found = [(s["catalog_name"], s["schema_name"], s["table_name"]) for s in scans]
        else:
            found = self.execute(
                "SELECT database_name, schema_name, table_name FROM duckdb_tables() JOIN"
                " duckdb_databases() USING (database_name) WHERE type = 'ducklake'"
                f" AND {self._among('table_name', names)}"
            )
        return [".".join(map(self.quote, parts)) for parts in found]

    def relation(self, target: Target) -> str:
        # A view that names its catalog breaks when the file is renamed, so name it only where the
        # schema alone could be taken for a catalog.
        if not self._is_in_default_database(target):
            return super().relation(target)
        _ = self.connection
        target = dataclasses.replace(target, database=None) if target.database else target
        ambiguous = self.column_key(self.schema_of(target)) in self._catalogs
        return f"{self.quote(self._catalog)}." * ambiguous + super().relation(target)

    def inspect(self, target: Target) -> Existing | None:
        self._catalog_type(target)
        catalog, (schema, name) = self.literal(self._catalog_of(target)), self.table_key(target)
        # Every build asks this, so what Python can test is left out of the statement.
        for kind, details in (("table", "index_count, sql"), ("view", "0, ''")):
            for *names, comment, indexes, sql in self.execute(
                f"SELECT schema_name, {kind}_name, comment, {details} FROM duckdb_{kind}s()"
                f" WHERE lower({kind}_name) = lower({self.literal(name)})"
                f" AND lower(database_name) = lower({catalog})"
            ):
                if list(map(self.column_key, names)) == [schema, name]:
                    constrained = bool(_CONSTRAINT.search(sql or ""))
                    return Entry(kind, comment or "", (), bool(indexes), constrained)
        return None

    def relations(self, database: str | None, schemas: Collection[str] | None) -> Listing:
        catalog = self.literal(self._catalog_of(Target("", database=database)))
        where = f"lower(database_name) = lower({catalog}) AND {self._among('schema_name', schemas)}"
        return [
            (Target(name, schema, database, from_catalog=True), Existing(kind, comment or ""))
            for kind in ("table", "view")
            for schema, name, comment in self.execute(
                f"SELECT schema_name, {kind}_name, comment FROM duckdb_{kind}s() WHERE {where}"
            )
        ]
