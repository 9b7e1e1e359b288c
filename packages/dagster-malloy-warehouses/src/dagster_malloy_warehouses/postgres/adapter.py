"""Builds on Postgres, which live with what others have attached to a table."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile

from dagster_malloy_warehouses.adapter import MergeKey
from dagster_malloy_warehouses.adapter.writer import STAGE_PREFIX
from dagster_malloy_warehouses.postgres.catalog import Entry, PostgresCatalog
from dagster_malloy_warehouses.postgres.connection import HUGE_CHARACTERS
from dagster_malloy_warehouses.postgres.syntax import is_one_integer
from dagster_malloy_warehouses.relations import Existing, TableSpec, Target
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError

_SMALL_BYTES = 32 * 2**20
"""A table of this size is counted in about 10 ms."""
_SMALL_COST = 10_000  # In the planner's units: about a tenth of a second.
_LOCK_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.5)  # Autovacuum gives way only after a second.
_LOCK_TIMEOUT, _DEADLOCK = "55P03", "40P01"
_CHUNK_BYTES = 1 << 16


def _lock(name: str) -> str:
    """Return the statement that locks a name until the commit. Its table need not exist."""
    digest = hashlib.sha256(name.encode()).digest()
    return f"SELECT pg_advisory_xact_lock({int.from_bytes(digest[:7], 'big')})"


class PostgresAdapter(PostgresCatalog):
    """Writers of one target queue on an advisory lock, which readers never wait for."""

    indexes = counts_changes = revokes_cascade = True
    clustering = "sorted"  # CLUSTER would write the rows again, and keep readers out meanwhile.
    privileges = (
        *("select", "insert", "update", "delete", "truncate", "references", "trigger", "maintain"),
    )

    def needs_staging(self, spec: TableSpec) -> bool:
        # CREATE TABLE AS can run in parallel and INSERT cannot, but for a small query the
        # temporary table costs more than the query.
        if spec.kind == "view" or len(spec.select) > HUGE_CHARACTERS:
            return spec.kind == "table"
        [([plan],)] = self.execute(f"EXPLAIN (FORMAT JSON)\n{spec.select}")
        return bool(plan["Plan"]["Total Cost"] > _SMALL_COST)

    @contextmanager
    def exclusively(self, target: Target) -> Iterator[None]:
        # While DDL waits for a reader, every new reader waits for the DDL. So give up soon, let
        # them by, and try again.
        patience = _LOCK_SECONDS[: self.tries][-1]
        begin = f"BEGIN; SET LOCAL lock_timeout TO '{patience}s'; {_lock(self.relation(target))}"
        self.sqlstate = None
        try:
            with self.transaction(begin):
                self._entries, self._is_locked, self._rows_written = {}, True, None
                yield
        except DatabaseError:
            if self.sqlstate not in (_LOCK_TIMEOUT, _DEADLOCK):
                raise
            if self._is_locked:
                self._give_way(f'other transactions to release "{target}"', patience)
            self._give_way(f'another run to publish "{target}"', 0)
        finally:
            self._is_locked = self._is_remade = False

    def lock_views(self) -> None:
        self.execute(_lock("views"))

    def _before_writing(self, target: Target) -> list[str]:
        entry = self._entry(target)
        if entry is None or entry.kind != "table":
            return []
        # The comment needs this lock, which no reader does. Wait for it before the work, not after.
        self.execute(f"LOCK {self._own_rows(target)} IN SHARE UPDATE EXCLUSIVE MODE")
        return self._allow_delete(target, entry)

    def _allow_delete(self, target: Target, entry: Entry) -> list[str]:
        """Make sure that a DELETE works, reaches all the table's rows, and reaches no others."""
        if entry.has_row_security and self.execute(
            f"SELECT 1 WHERE row_security_active({entry.oid}::oid)"
        ):
            raise DatabaseError(
                f'Row-level security may hide old rows of "{target}" from this role, so it cannot '
                "replace them. Build as the table's owner without FORCE, or with BYPASSRLS."
            )
        if entry.has_triggers:
            for key, table in self.execute(
                "SELECT conname, conrelid::regclass::text FROM pg_catalog.pg_constraint"
                f" WHERE confrelid = {entry.oid} AND confdeltype IN ('c', 'n', 'd')"
                " AND conrelid <> confrelid"
            ):
                raise DatabaseError(
                    f'Replacing the rows of "{target}" would change those of "{table}", through '
                    f'the ON DELETE action of its foreign key "{key}". Drop the key, or rename the '
                    "target."
                )
        # A published DELETE must identify its rows to subscribers. Without a key, all columns do.
        if entry.may_be_published and self.execute(
            f"SELECT 1 {self.catalog_entry(target)} AND c.relreplident = 'd' AND NOT EXISTS"
            " (SELECT FROM pg_catalog.pg_index WHERE indrelid = c.oid AND indisprimary)"
            " AND EXISTS (SELECT FROM pg_catalog.pg_publication_tables"
            " WHERE schemaname = n.nspname AND tablename = c.relname)"
        ):
            return self.execute_all([f"ALTER TABLE {self.relation(target)} REPLICA IDENTITY FULL"])
        return []

    def _protect(self, spec: TableSpec, entry: Entry) -> None:
        """Refuse a change of kind or columns that would expose rows, or damage another table's."""
        if entry.has_row_security and spec.kind == "view":
            raise DatabaseError(
                f'The table "{spec.target}" has row-level security, which a view in its '
                "place would not. Keep it a table, or drop it first."
            )
        lost = [column.name for column in entry.columns if column not in spec.columns]
        if lost and entry.has_children and not entry.is_partitioned:
            for (child,) in self.execute(
                "SELECT inhrelid::regclass::text FROM pg_catalog.pg_inherits"
                f" WHERE inhparent = {entry.oid}"
            ):
                raise DatabaseError(
                    f'The table "{child}" inherits from "{spec.target}", and would lose its values '
                    f'of "{lost[0]}". Keep that column as it is, or detach the table with NO '
                    "INHERIT."
                )

    def change_rows(self, target: Target, statements: Sequence[str]) -> None:
        self._before_writing(target)
        super().change_rows(target, statements)

    def replace(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        if isinstance(existing, Entry):
            self._protect(spec, existing)
            same = (existing.kind, existing.columns) == (spec.kind, spec.columns)
            if same and spec.kind == "view" and self._has_select(existing, spec.select):
                unchanged = (
                    f"-- Not run, since the view is unchanged.\n{self.create_statement(spec)}"
                )
                return [unchanged, *self.annotate(spec)]
        ran = self._before_writing(spec.target) if existing and spec.kind == "table" else []
        return ran + super().replace(spec, existing)

    def _has_select(self, view: Entry, select: str) -> bool:
        """Tell whether a view has this SELECT, by having Postgres spell both."""
        new = f"pg_temp.{STAGE_PREFIX}view"
        self.execute(f"CREATE VIEW {new} AS\n{select}")
        [(same,)] = self.execute(
            f"SELECT pg_get_viewdef('{new}'::regclass) = pg_get_viewdef({view.oid}::oid)"
        )
        self.execute(f"DROP VIEW {new}")
        return bool(same)

    def create(self, spec: TableSpec, *, remade: bool) -> list[str]:
        if remade:
            empty = f"{self.create_statement(spec, 'CREATE {}')}\nWITH NO DATA"
            return self.execute_all([empty]) + self.insert(spec, remade=True)
        ran = super().create(spec, remade=False)
        self._is_remade = True
        self._rows_written = self.changed_rows
        return ran

    def insert(self, spec: TableSpec, *, remade: bool) -> list[str]:
        entry = self._entry(spec.target)
        if remade and not (entry and entry.is_partitioned):  # There, Postgres cannot freeze rows.
            ran, self._is_remade = [self._copy_frozen(spec)], True
        else:
            ran = super().insert(spec, remade=remade)
        self._rows_written = self.changed_rows
        return ran

    def _copy_frozen(self, spec: TableSpec) -> str:
        """Fill a table that this transaction made or rewrote. Return the SQL.

        Such a table has no old rows for an earlier snapshot, which would find it empty. Frozen
        rows are visible to every snapshot, but only COPY writes them, so they pass through a file.
        """
        read = f"COPY (\n{spec.select}\n) TO STDOUT"
        write = (
            f"COPY {self.relation(spec.target)} ({self.listed(spec.columns)}) FROM STDIN (FREEZE)"
        )
        with TemporaryFile() as file:
            with self.copying(read) as rows:
                file.writelines(rows)
            file.seek(0)
            with self.copying(write) as rows:
                while chunk := file.read(_CHUNK_BYTES):
                    rows.write(chunk)
        return f"{read};\n{write}"

    def cheap_row_count(self, target: Target) -> int | None:
        # The table's parts or children would each have a size of their own.
        [(count,)] = self.execute(
            f"SELECT CASE WHEN pg_relation_size(c.oid) < {_SMALL_BYTES} AND NOT c.relhassubclass"
            f" THEN (SELECT COUNT(*) FROM {self._own_rows(target)}) END"
            f" {self.catalog_entry(target)}"
        )
        return None if count is None else int(count)

    def index(self, target: Target, lookups: Sequence[Sequence[str]]) -> list[str]:
        # An index of anyone's that starts with the columns will do.
        indexed = [
            names
            for (names,) in self.execute(
                "SELECT ARRAY(SELECT a.attname::text"
                " FROM unnest(i.indkey) WITH ORDINALITY AS k (n, place)"
                " LEFT JOIN pg_catalog.pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.n"
                " WHERE place <= i.indnkeyatts ORDER BY place) FROM pg_catalog.pg_index i"
                " WHERE i.indisvalid AND i.indpred IS NULL"
                " AND pg_index_column_has_property(i.indexrelid, 1, 'orderable')"
                f" AND i.indrelid = (SELECT c.oid {self.catalog_entry(target)})"
            )
        ]
        statements = []
        for names in lookups:
            if not any(set(index[: len(names)]) == set(names) for index in indexed):
                indexed.append(names)
                listed = ", ".join(map(self.quote, names))
                statements.append(f"CREATE INDEX ON {self.relation(target)} ({listed})")
        return self.execute_all(statements)

    def may_be_stored(self, target: Target, rows: str, key: MergeKey) -> str:
        # The key's index gives its highest value at once. New serial numbers then need no lookup.
        if key.nullable or not is_one_integer(key.columns):
            return rows
        name = self.quote(key.columns[0].name)
        highest = f"SELECT MAX({name}) FROM {self._own_rows(target)}"
        return f"(SELECT * FROM {rows} AS _new WHERE {name} <= ({highest}))"

    def analyze(self, relation: str) -> None:
        self.execute(f"ANALYZE {relation}")

    def retype(self, relation: str, column: Column) -> list[str]:
        name = self.quote(column.name)
        return [f"ALTER TABLE {relation} ALTER COLUMN {name} TYPE {column.type} USING NULL"]

    def widen(self, target: Target, existing: Existing, columns: Sequence[Column]) -> list[str]:
        # ALTER TABLE would fail on any view, and show an empty table to an earlier snapshot.
        self.execute(f"LOCK {self._own_rows(target)} IN SHARE MODE")
        return self._refill(target, existing, columns)
