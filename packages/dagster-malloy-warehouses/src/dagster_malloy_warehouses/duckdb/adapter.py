"""DuckDB, from `DuckDBSettings` or dagster-duckdb's resource."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakValueDictionary

import duckdb

from dagster_malloy_warehouses.adapter.writer import INDEX_PREFIX
from dagster_malloy_warehouses.duckdb.catalog import Entry
from dagster_malloy_warehouses.duckdb.connection import POLL_SECONDS
from dagster_malloy_warehouses.duckdb.postgres_numbers import DuckDBPostgresNumbers
from dagster_malloy_warehouses.relations import Existing, TableSpec, Target
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError

_RETRY_SECONDS = 0.2
_CONFLICT = re.compile(r"(?is)Transaction(Context)? Error: .*conflict")
# The catalog's SQL names the table without its catalog, which can be ambiguous.
_BEFORE_COLUMNS = re.compile(r'(?:"[^"]*"|[^"(])*?(?= USING |\()')
# One process at a time has a file open, so locks between threads are all that writers need.
_locks: WeakValueDictionary[tuple[str, ...], threading.Lock] = WeakValueDictionary()
_locks_guard = threading.Lock()


class DuckDBAdapter(DuckDBPostgresNumbers):
    """Replaces tables with transactional DDL, writing their rows once.

    The indexes, constraints and defaults of users carry over to the table that a rebuild makes.
    """

    indexes = counts_changes = counts_cheaply = True
    clustering = "sorted"

    def _create_schema(self, target: Target) -> None:
        if self._catalog_type(target) == "postgres":
            raise DatabaseError(
                f'"{target}" is in an attached Postgres, where DuckDB cannot set the comment '
                "that marks a table as ours. Build it on a Postgres connection."
            )
        with self._locked(self.schema_of(target)):
            super()._create_schema(replace(target, database=self._catalog_of(target)))

    @contextmanager
    def exclusively(self, target: Target) -> Iterator[None]:
        try:
            with self._locked(self.schema_of(target), target.name), self.transaction():
                self._rows_written = None
                yield
        except DatabaseError as error:
            if "Failed to commit DuckLake" in str(error):
                with self.calling():
                    self.keep_open()
            # With a user's transaction in this process, or with another process on a DuckLake.
            if not _CONFLICT.match(str(error)):
                raise
            self._give_way(f'other transactions to release "{target}"', _RETRY_SECONDS)

    @contextmanager
    def _locked(self, *names: str) -> Iterator[None]:
        with _locks_guard:
            key = tuple(name.lower() for name in (self._catalog, *names))
            lock = _locks.setdefault(key, threading.Lock())
        if not lock.acquire(timeout=POLL_SECONDS):
            self.on_wait(f'Waiting for another build to publish "{".".join(names)}".')
            while not lock.acquire(timeout=POLL_SECONDS):
                self.pause(0)
        try:
            yield
        finally:
            lock.release()

    def replace(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        if spec.kind == "view" and self._has_own_schema(self._catalog):
            from dagster_malloy_warehouses.duckdb.names import for_view

            spec = replace(spec, select=for_view(self, spec.select))
        if spec.kind == "view" or not isinstance(existing, Entry):
            return super().replace(spec, existing)
        indexes = self._saved_indexes(spec.target) if existing.has_indexes else {}
        if existing.may_have_constraints:
            ran = self._replace_constrained(spec)
        else:
            ran = super().replace(spec, existing)
        for name, statement in indexes.items():
            with _blaming(f'The index "{name}"', spec.target):
                ran += self.execute_all([statement])
        return ran

    def _create_rows(self, statements: Sequence[str]) -> None:
        *_, counted = map(self.execute, statements)
        self._rows_written = counted[0][0] if counted else None

    def _saved_indexes(self, target: Target) -> dict[str, str]:
        """Return the statement that makes each of the user's indexes, by its name."""
        saved = {}
        for name, is_unique, sql in self.execute(
            "SELECT index_name, is_unique, sql FROM duckdb_indexes()"
            f" WHERE {self.table_condition(target)}"
            f" AND NOT starts_with(index_name, '{INDEX_PREFIX}')"
        ):
            head = f"CREATE {'UNIQUE ' * is_unique}INDEX {self.quote(name)}"
            columns = _BEFORE_COLUMNS.sub("", sql, 1).rstrip(";")
            saved[name] = f"{head} ON {self.relation(target)}{columns}"
        return saved

    def _replace_constrained(self, spec: TableSpec) -> list[str]:
        """Replace a table with one that has the same constraints and defaults, or refuse the build.

        DuckDB takes most constraints only in a CREATE TABLE that has no query.
        """
        relation, place = self.relation(spec.target), self.table_condition(spec.target)
        constraints = self.execute(
            f"SELECT constraint_text FROM duckdb_constraints() WHERE {place}"
            " AND constraint_type <> 'NOT NULL' ORDER BY constraint_index"
        )
        kept = {self.column_key(column.name) for column in spec.columns}
        alterations = [
            f"ALTER TABLE {relation} ALTER {self.quote(name)} SET {change}"
            for name, *changes in self.execute(
                "SELECT column_name, 'DEFAULT ' || column_default,"
                f" IF(is_nullable, NULL, 'NOT NULL') FROM duckdb_columns() WHERE {place}"
            )
            for change in changes
            if change and self.column_key(name) in kept
        ]
        rows = self.stage_name(spec.target)
        ran = self.execute_all([self.stage_statement(rows, spec.select)])
        # Only this text has the columns' collations.
        [(staged,)] = self.execute(f"SELECT sql FROM duckdb_tables() WHERE table_name = '{rows}'")
        columns = staged[staged.index("(") + 1 : staged.rindex(")")]
        listed = ", ".join([columns, *(text for (text,) in constraints)])
        create = [f"DROP TABLE {relation}", f"CREATE TABLE {relation} ({listed})", *alterations]
        with _blaming("A constraint or default", spec.target):
            ran += self.execute_all([*create, f"INSERT INTO {relation} SELECT * FROM {rows}"])
        return ran + self.execute_all([f"DROP TABLE {rows}"]) + self.annotate(spec)

    def widen(self, target: Target, existing: Existing, columns: Sequence[Column]) -> list[str]:
        return self._refill(target, existing, columns)  # ALTER TABLE would fail on any index.

    def comment_statements(self, spec: TableSpec) -> list[str]:
        statements = super().comment_statements(spec)
        # DuckLake refuses comments on a view's columns.
        is_ducklake = self._catalog_type(spec.target) == "ducklake"
        return statements[:1] if is_ducklake and spec.kind == "view" else statements

    def can_index(self, target: Target) -> bool:
        return self._catalog_type(target) != "ducklake"

    def apply_layout(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        had_indexes = isinstance(existing, Entry) and existing.has_indexes
        return super().apply_layout(spec, existing if had_indexes else None)

    def change_rows(self, target: Target, statements: Sequence[str]) -> None:
        if duckdb.__version__.startswith("1.") and self.index_names(target):
            # Until an INSERT loads a stored unique index, a deleted key still counts as taken.
            relation = self.relation(target)
            self.execute(f"INSERT INTO {relation} SELECT * FROM {relation} LIMIT 0")
        self._rows_written = None
        for statement in statements:
            [(self.changed_rows,)] = self.execute(statement)

    def view_hazards(self, query: CompiledQuery) -> list[str]:
        from dagster_malloy_warehouses.build.view_safety import zone_hazards

        return super().view_hazards(query) or zone_hazards(self, query.sql)


@contextmanager
def _blaming(what: str, target: Target) -> Iterator[None]:
    try:
        yield
    except DatabaseError as error:
        if str(error).startswith("Transaction"):  # A conflict, after which the build tries again.
            raise
        raise DatabaseError(
            f'{what} of "{target}" does not fit the new rows, so nothing was changed. Change the '
            f"query, or drop that or the table. The database said: {error}",
            sql=error.sql,
        ) from None
