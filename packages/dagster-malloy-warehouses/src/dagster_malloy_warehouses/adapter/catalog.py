"""What a database holds, and which table a name means."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from itertools import takewhile
from typing import ClassVar

from dagster_malloy_warehouses.adapter.connection import Connection
from dagster_malloy_warehouses.relations import Existing, TableSpec, Target
from dagster_malloy_warehouses.syntax import Syntax
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError, Remedy
from malloy_core.planner.hazards import MAY_VARY

Listing = list[tuple[Target, Existing]]


class Catalog(Connection, Syntax):
    """The part of an adapter that looks up tables, views and columns, and changes nothing."""

    catalogs: ClassVar[bool] = False
    """Whether a connection can reach several catalogs. If not, `Target.database` is skipped."""
    no_schema: ClassVar[str] = "The connection has no default schema."
    """The error for a target that names no schema, if the session has none either."""

    @abstractmethod
    def inspect(self, target: Target) -> Existing | None:
        """Return what has the target's name. None means that the catalog was read and has none."""

    @abstractmethod
    def describe_query(self, sql: str) -> tuple[Column, ...]:
        """Return the columns of a SELECT, without running it."""

    def result_columns(self, sql: str) -> tuple[Column, ...]:
        """Return a SELECT's columns for our own use, without what only the compiler needs."""
        return self.describe_query(sql)

    def describe_table(self, path: str) -> tuple[Column, ...]:
        """Return the columns of a table, named in SQL. Raises `MissingTableError`."""
        return self.describe_query(f"SELECT * FROM {path}")

    def describe_together(self, paths: Collection[str]) -> dict[str, tuple[Column, ...]]:
        """Return what `describe_table` would for each table, if one request can tell it."""
        return {}

    def stored_columns(self, relation: str) -> tuple[Column, ...]:
        """Return the columns of a table that we built or staged."""
        return self.result_columns(f"SELECT * FROM {relation}")

    def view_columns(self, target: Target) -> tuple[Column, ...]:
        """Return the columns of a view that is about to be replaced, or none if it is broken."""
        try:
            return self.stored_columns(self.relation(target))
        except DatabaseError:
            self.pause(0)
            return ()

    def default_schema(self) -> str:
        """Return the schema of targets that name none, as the catalog has it."""
        _ = self.connection
        if not self.session_schema:
            raise DatabaseError(self.no_schema, remedy=Remedy.TARGET_SCHEMA)
        return self.session_schema

    def default_database(self) -> str | None:
        """Return the catalog that holds the targets, if a table's name can start with one."""
        _ = self.connection
        return self.session_database

    def search_path(self) -> list[str]:
        """Return the schemas in which a bare name is looked for, in order, even missing ones."""
        return [self.default_schema()]

    def schema_of(self, target: Target) -> str:
        """Return the target's schema as the catalog has it."""
        if not target.schema:
            return self.default_schema()
        return target.schema if target.from_catalog else self.stored_name(target.schema)

    def database_of(self, target: Target) -> str | None:
        """Return the target's catalog as the database has it, or None for the connection's own."""
        if not (self.catalogs and target.database):
            return None
        return target.database if target.from_catalog else self.stored_name(target.database)

    def _catalog_of(self, target: Target) -> str:
        """Return the target's catalog, which may be the connection's own. Empty if it has none."""
        return self.database_of(target) or self.default_database() or ""

    def name_of(self, target: Target) -> str:
        """Return the target's name as the catalog has it."""
        return target.name if target.from_catalog else self.stored_name(target.name)

    def _schema_path(self, target: Target) -> str:
        """Return the target's schema as SQL."""
        parts = self.database_of(target), self.schema_of(target)
        return ".".join(map(self.quote, filter(None, parts)))

    def relation(self, target: Target) -> str:
        """Return the target's name as SQL, fit for a FROM clause, a view's included."""
        return f"{self._schema_path(target)}.{self.quote(self.name_of(target))}".removeprefix(".")

    def _own_rows(self, target: Target) -> str:
        """Return the target as SQL that reaches no other table's rows, fit for DELETE too."""
        return self.relation(target)

    def rows_where(self, target: Target, condition: str) -> str:
        """Return some of the target's rows, as SQL fit to follow SELECT's or DELETE's FROM."""
        return f"{self._own_rows(target)} WHERE {condition}"

    def _is_target(self, target: Target, schema: str, name: str) -> str:
        """Return the condition that these two columns of a system view name the target."""
        return (
            f"{schema} = {self.literal(self.schema_of(target))}"
            f" AND {name} = {self.literal(self.name_of(target))}"
        )

    def table_key(self, target: Target) -> tuple[str, str]:
        """Return what is equal for two spellings of one table, within its database."""
        return self.column_key(self.schema_of(target)), self.column_key(self.name_of(target))

    def _is_in_default_database(self, target: Target) -> bool:
        """Tell whether a name with no catalog can reach the target."""
        named = self.database_of(target)
        return not named or self.column_key(named) == self.column_key(self.default_database() or "")

    def skips_database(self, target: Target) -> bool:
        """Tell whether the target names a catalog that this connection has no way to reach."""
        if self.catalogs or not target.database:
            return False
        return target.database.casefold() != (self.default_database() or "").casefold()

    def names_target(self, path: str, target: Target) -> bool:
        """Tell whether a table's name in SQL means the target, or will once the target exists."""
        key = self.column_key
        *place, name = self.name_parts(path) or [""]
        if key(name) != key(self.name_of(target)):
            return False
        schema = key(self.schema_of(target))
        if len(place) < 2 and not self._is_in_default_database(target):
            return False
        if place:
            return list(map(key, place)) in ([schema], [key(self._catalog_of(target)), schema])
        searched = self.search_path()
        if schema not in map(key, searched):
            return False
        earlier = takewhile(lambda each: key(each) != schema, searched)
        return not any(self.inspect(Target(name, each, from_catalog=True)) for each in earlier)

    def _target_in(self, path: str, home: Target | None = None) -> Target | None:
        """Return the table that a name in SQL can mean: in the session, or beside `home`."""
        parts = self.name_parts(path)
        place = (
            [home.database, home.schema] if home else [self.default_database(), *self.search_path()]
        )
        names = [*place[: max(0, 3 - len(parts))], *parts]
        if not (parts and len(names) == 3 and all(names)):
            return None
        return Target(parts[-1], names[1], names[0], from_catalog=True)

    def relations(self, database: str | None, schemas: Collection[str] | None) -> Listing:
        """Return the tables and views, with their comments, in some schemas or in all.

        The schemas are named as the catalog has them, and may be missing. This default asks about
        each table in turn: override it with one query.
        """
        prefix = f"{self.quote(self.stored_name(database))}." if database else ""
        rows = self.execute(
            f"SELECT table_schema, table_name FROM {prefix}information_schema.tables"
            " WHERE lower(table_schema) <> 'information_schema'"
            f" AND {self._among('table_schema', schemas)}"
        )
        targets = (Target(name, schema, database, from_catalog=True) for schema, name in rows)
        return [(target, found) for target in targets if (found := self.inspect(target))]

    def _has_schema(self, target: Target) -> bool:
        """Tell whether the target's schema is known to exist."""
        return False

    def unique_indexes(self, path: str) -> dict[tuple[str, ...], bool]:
        """Return the columns that the database keeps unique in a table, named in SQL.

        Each list of columns comes with whether it refuses nulls too. A key that is declared and
        not enforced must be left out.
        """
        return {}

    def index_names(self, target: Target) -> list[str]:
        """Return the names of a table's indexes."""
        raise NotImplementedError(f"{type(self).__name__} has indexes, so it needs index_names.")

    def count(self, relation: str) -> int:
        """Return how many rows a table has."""
        return int(self.execute(f"SELECT COUNT(*) FROM {relation}")[0][0])

    def known_row_count(self, target: Target) -> int | None:
        """Return how many rows the target has, if the database can tell without reading them."""
        return None

    def rows_version(self, target: Target) -> str:
        """Return a version of a table's rows, where no lock or mark shows that they changed."""
        return ""

    def table_version(self, path: str) -> str | None:
        """Return what changes with every write to a table, if the database keeps such a thing."""
        return None

    def view_reads(self, path: str) -> list[str]:
        """If a name in SQL is a view's, return those of the tables and views anywhere beneath."""
        found: list[str] = []
        waiting = [path]
        while waiting := [
            each for each in dict.fromkeys(self._view_sources(waiting)) if each not in found
        ]:
            found += waiting
        return found

    def column_origins(self, path: str, column: str) -> set[tuple[str, str]]:
        """Follow a column through views, to the tables and columns that their SQL shows."""
        seen, waiting, found = set[tuple[str, str]](), {(path, column)}, set()
        while waiting := waiting - seen:  # Many ways through views may lead to one column.
            seen.add(origin := waiting.pop())
            if sql := self._view_definitions([origin[0]]).get(origin[0]):
                waiting |= self._column_sources(*origin, sql)
            else:
                found.add(origin)
        return found

    def _column_sources(self, path: str, column: str, sql: str) -> set[tuple[str, str]]:
        """Return the tables and columns that a view's SQL reads directly for one column."""
        from dagster_malloy_warehouses.views import select_of
        from malloy_core.compile.sql_origins import trace_columns

        def columns_of(name: str) -> list[str]:
            tables = self._tables_meant(path, name)[:1]
            try:
                return [each.name for table in tables for each in self.describe_table(table)]
            except DatabaseError:  # A role may read a view, and not what is beneath it.
                self.pause(0)
                return []

        traced = trace_columns(select_of(sql, self.kind), [column], self.dialect, columns_of)
        found = traced.get(column, ())
        return {(table, own) for name, own in found for table in self._tables_meant(path, name)}

    def may_vary(self, paths: Collection[str], functions: Collection[str]) -> bool:
        """Tell whether one of these views or functions could give other rows on a second read."""
        views = self._view_definitions(paths)
        beneath = [each for path in views for each in self.view_reads(path)]
        return any(map(MAY_VARY.search, (views | self._view_definitions(beneath)).values()))

    def has_volatile_view(self, paths: Collection[str]) -> bool:
        """Tell whether a view among these may depend on the clock, on chance or on its reader."""
        if not (views := self._view_definitions(paths)):
            return False
        from dagster_malloy_warehouses.views import select_of
        from malloy_core.project.sql_blocks import is_volatile

        return any(is_volatile(select_of(sql, self.kind), self.dialect) for sql in views.values())

    def has_policy(self, path: str) -> bool:
        """Tell whether a policy may hide rows of a table or view, named in SQL, or mask values."""
        return False

    def _view_sources(self, paths: Collection[str]) -> Iterable[str]:
        """Yield the names that the views among these read directly."""
        for path, sql in self._view_definitions(paths).items():
            from dagster_malloy_warehouses.views import tables_read

            for name in tables_read(sql, self.kind):
                yield from self._tables_meant(path, name)

    def _tables_meant(self, path: str, name: str) -> list[str]:
        """Return the tables that a name may mean in the SQL of the view at `path`."""
        tables = (self._target_in(name, home) for home in self._view_homes(path))
        return [self.relation(table) for table in tables if table]

    def _view_definitions(self, paths: Collection[str]) -> dict[str, str]:
        """Return the SELECT or CREATE VIEW of each view among these, if we may see it."""
        return {}

    def _view_homes(self, path: str) -> list[Target]:
        """Return a target in each schema where a view looks for an unqualified name."""
        return [view] if (view := self._target_in(path)) else []

    def possible_views(self, paths: Collection[str]) -> Collection[str]:
        """Return the names for which to ask `view_reads`, if one request can rule others out."""
        return paths

    def function_reads(self, query: CompiledQuery) -> list[str]:
        """Return the names of the tables that a query's macros and functions read, at least."""
        return []

    def trial_reads(self, select: str) -> list[str]:
        """Run a query with no lasting effect, and return the names of the tables that it read.

        It is called where `view_reads` or `function_reads` has listed `UNKNOWN_TABLES`.
        """
        return []

    def user_functions(self) -> Collection[str] | None:
        """Return, in lower case, the names of the functions and macros that users have defined.

        None means that they are not known, so that any but standard SQL's may be a user's.
        """
        return None

    def grantee(self, role: str) -> str | None:
        """Return a role that a user named as SQL, or None if it is known not to exist."""
        return self.quote(self.stored_name(role))

    def grantees(self, spec: TableSpec, privilege: str) -> set[str]:
        """Return who has been granted a privilege on the target, spelled as `grantee` does.

        Leave out the owner.
        """
        raise NotImplementedError(f"{type(self).__name__} has privileges, so it needs grantees.")
