"""Builds on Amazon Redshift."""

import dataclasses
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dagster_malloy_warehouses.adapter import WriteConflict
from dagster_malloy_warehouses.adapter.writer import masked_history, require_nothing_lost
from dagster_malloy_warehouses.redshift.catalog import RedshiftCatalog
from dagster_malloy_warehouses.redshift.syntax import VARCHAR
from dagster_malloy_warehouses.relations import Existing, TableSpec, Target
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError

_log = logging.getLogger(__name__)


class RedshiftAdapter(RedshiftCatalog):
    """A table's widths and keys cannot change in a transaction, so they do before or after it."""

    counts_cheaply = True
    clustering = "declared"

    def __init__(self, resource: Any) -> None:
        super().__init__(resource)
        self._before: dict[str, bool] = {}
        """Each statement to run before the transaction, and whether it has been tried."""
        self._after_commit: dict[str, str] = {}
        self._after_failure: dict[str, str] = {}
        """The statement that sets each kind of key."""

    @contextmanager
    def exclusively(self, target: Target) -> Iterator[None]:
        try:
            for sql in [sql for sql, tried in self._before.items() if not tried]:
                self._before[sql] = True
                if fault := self._try(sql):  # Under a view, in a key, or with some encodings.
                    self.pause(0)
                    self.notes.append(fault)
            with self._locked(target):
                yield
        except DatabaseError:
            self._finish(self._after_failure)
            raise
        self._finish(self._after_commit)

    @contextmanager
    def _locked(self, target: Target) -> Iterator[None]:
        # Only a table that exists can be locked, and LOCK must come before the first read, which
        # fixes the snapshot. So look first, and start again if another run got in between.
        seen = self.kind_of(target)
        try:
            with self.transaction("BEGIN ISOLATION LEVEL REPEATABLE READ"):
                if seen == "table":
                    self.execute(f"LOCK {self.relation(target)}")
                if self.kind_of(target) != seen:
                    raise WriteConflict
                if seen == "table" and self.hides_rows(target):
                    raise _hidden_rows(target)
                yield
        except DatabaseError:
            if self.is_open and not self.cancelled.is_set() and self.kind_of(target) != seen:
                raise WriteConflict from None
            raise

    def create_statement(self, spec: TableSpec, verb: str = "CREATE OR REPLACE {}") -> str:
        if spec.kind == "view":
            return super().create_statement(spec, verb)
        # CREATE TABLE AS would make sort and distribution keys of the query's order and groups,
        # and such a column can never be dropped or retyped.
        relation = self.relation(spec.target)
        columns = ", ".join(f"{self.quote(c.name)} {c.type}" for c in spec.columns)
        create = f"CREATE TABLE {relation} ({columns})"
        if spec.layout.cluster_by:
            create += f" {self._key('sort', spec.layout.cluster_by)}"
        return f"{create};\nINSERT INTO {relation}\n{spec.select}"

    def replace(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        if not existing or "view" in (existing.kind, spec.kind):
            return super().replace(spec, existing)
        relation, stored = self.relation(spec.target), {c.name: c for c in existing.columns}
        columns = tuple(
            old if (old := stored.get(new.name)) and self.holds(old, new) else new
            for new in spec.columns
        )
        self._widen(relation, stored, columns)
        # These are dropped, and perhaps added again, so that what is attached to them is lost.
        lost = {name for name, column in stored.items() if column not in columns}
        grants = [g for g in self.grants(spec.target) if g.column in lost] if lost else []
        if lost and lost & self.masked_columns(spec.target):
            require_nothing_lost(
                spec.target, ["masking policy"], "a masked column is dropped or retyped"
            )
        if retyped := [f'"{column.name}"' for column in columns if column.name in lost]:
            what = f'The column {", ".join(retyped)} of "{spec.target}" changes its type, so it'
            self.require_unshared(spec.target, what, "drop the column first")
        if lost:
            self._free_from_keys(spec, lost)
        statements = super().replace(dataclasses.replace(spec, columns=columns), existing)
        self._require_equal_counts(spec.target, relation, f"({spec.select}) AS staged")
        kept = {column.name for column in columns}
        regrants = (grant.statement(relation) for grant in sorted(grants) if grant.column in kept)
        return statements + self.execute_all(regrants)

    def widen(self, target: Target, existing: Existing, columns: Sequence[Column]) -> list[str]:
        self._widen(self.relation(target), {c.name: c for c in existing.columns}, tuple(columns))
        if self.masked_columns(target):
            raise DatabaseError(
                f'The column "{columns[0].name}" of "{target}" has to become {columns[0].type}. '
                "A copy of its rows could hold masked values, so nothing was changed. Change the "
                "type in the database, or cast the column in the query."
            )
        return self._refill(target, existing, columns)

    def _widen(self, relation: str, stored: dict[str, Column], columns: tuple[Column, ...]) -> None:
        """Widen text columns in place. One that cannot be widened is dropped and added again."""
        self._alter_first(
            [
                f"ALTER TABLE {relation} ALTER COLUMN {self.quote(new.name)} TYPE {new.type}"
                for new in columns
                if (old := stored.get(new.name, new)) != new
                and VARCHAR.fullmatch(old.type)
                and VARCHAR.fullmatch(new.type)
            ]
        )

    def replace_rows(self, spec: TableSpec, rows: str, inside: str) -> list[str]:
        statements = super().replace_rows(spec, rows, inside)
        stored = self.rows_where(spec.target, inside)
        self._require_equal_counts(spec.target, stored, f"{rows} WHERE {inside}")
        if spec.rewrites and self.count(self._masked_rows(spec, rows, inside)):
            raise masked_history(spec.target)
        return statements

    def _require_equal_counts(self, target: Target, stored: str, staged: str) -> None:
        if self.count(stored) != self.count(staged):
            raise _hidden_rows(target)

    def retype(self, relation: str, column: Column) -> list[str]:
        # ALTER COLUMN cannot run in a transaction, and a table's last column cannot be dropped.
        name, old = self.quote(column.name), "dagster_malloy_retyped"
        return [
            f"ALTER TABLE {relation} RENAME COLUMN {name} TO {old}",
            self.add_column(relation, column),
            f"ALTER TABLE {relation} DROP COLUMN {old}",
        ]

    def _finish(self, statements: dict[str, str]) -> None:
        self._before, self._after_commit, self._after_failure = {}, {}, {}
        for fault in filter(None, map(self._try, statements.values())):
            _log.warning("%s", fault)

    def _try(self, sql: str) -> str:
        try:
            self.execute(sql)
        except DatabaseError as error:
            cause = str(error).partition("\n")[0]
            return f"Went on without {sql}, which failed: {cause}"
        return ""

    def _alter_first(self, statements: Sequence[str]) -> None:
        """Start the transaction again after these statements, unless they have been tried."""
        tried = [self._before.setdefault(sql, False) for sql in statements]
        if not all(tried):
            raise WriteConflict

    def _free_from_keys(self, spec: TableSpec, lost: Collection[str]) -> None:
        """Remove the keys that keep these columns from being dropped, until the build has ended.

        Redshift also chooses keys by itself, for a table that was given none.
        """
        alter, left = self._alter(spec.target), {column.name for column in spec.columns}
        removals = []
        for kind, names in self._keys(spec.target).items():
            if any(name in lost for name in names):
                removals.append(alter + ("SORTKEY NONE" if kind == "sort" else "DISTSTYLE EVEN"))
                self._after_failure[kind] = alter + self._key(kind, names)
                self._after_commit[kind] = alter + self._key(kind, [n for n in names if n in left])
        self._alter_first(removals)

    def apply_layout(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        # Without the tag nothing changes: we cannot tell our sort key from the user's.
        wanted = list(spec.layout.cluster_by)
        if not (existing and wanted) or self._keys(spec.target)["sort"] == wanted:
            return []
        self._after_commit["sort"] = self._alter(spec.target) + self._key("sort", wanted)
        return [self._after_commit["sort"]]

    def _alter(self, target: Target) -> str:
        return f"ALTER TABLE {self.relation(target)} ALTER "

    def _key(self, kind: str, columns: Sequence[str]) -> str:
        names = ", ".join(map(self.quote, columns))
        if kind == "sort":
            return f"SORTKEY ({names})" if names else "SORTKEY AUTO"
        return f"DISTKEY {names}" if names else "DISTSTYLE AUTO"


def _hidden_rows(target: Target) -> DatabaseError:
    return DatabaseError(
        f'A policy hides rows of "{target}" from this user, so it would keep old rows beside the '
        "new ones. Nothing was changed. Give the user a role with IGNORE RLS, and unmask the keys."
    )
