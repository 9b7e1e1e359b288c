"""Takes a snapshot back to a time: later versions go, and those that they closed are reopened."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone

from msgspec import Struct, structs

from dagster_malloy_warehouses.adapter import Adapter, MergeKey
from dagster_malloy_warehouses.build import repairs
from dagster_malloy_warehouses.build.strategies import columns, keys, watermark
from dagster_malloy_warehouses.build.strategies.base import Basis, NewRows
from dagster_malloy_warehouses.relations import TableLayout, TableSpec
from dagster_malloy_warehouses.syntax import RESULT, subquery
from malloy_core.compile.types import Column

_NAME_BYTES = 30
"""Of a table's name in that of its copy, which then fits in Postgres's 63."""


class Rollback(Struct, frozen=True):
    """What a repair takes out of a stored history."""

    adapter: Adapter
    basis: Basis
    since: datetime
    valid_from: Column
    valid_to: Column
    removed: int = 0
    reopened: int = 0
    start: str = ""
    """The first `valid_from` among the versions that change."""

    def counted(self) -> "Rollback":
        start = self.adapter.quote(self.valid_from.name)
        changing = f"{self._from_then(self.valid_from)} OR {self._from_then(self.valid_to)}"
        [(total, removed, first)] = self.adapter.execute(
            f"SELECT COUNT(*), COUNT(CASE WHEN {self._from_then(self.valid_from)} THEN 1 END),"
            f" MIN({start}) FROM {self.adapter.rows_where(self.basis.target, changing)}"
        )
        first = repairs.earliest(map(repairs.as_text, (self.since, first or self.since)))
        reopened = int(total - removed)
        return structs.replace(self, removed=int(removed), reopened=reopened, start=first)

    def _from_then(self, column: Column) -> str:
        time = watermark.literal(self.adapter, column, self.since)
        return f"{self.adapter.quote(column.name)} >= {time}"

    def earlier_rows(self, condition: str = "TRUE") -> str:
        """Return the history as it was just before the time, as a relation."""
        adapter, end = self.adapter, self.adapter.quote(self.valid_to.name)
        ended = f"CASE WHEN NOT {self._from_then(self.valid_to)} THEN {end} END AS {end}"
        values = (
            ended if column == self.valid_to else adapter.quote(column.name)
            for column in self.basis.columns
        )
        kept = f"NOT COALESCE({self._from_then(self.valid_from)}, FALSE) AND {condition}"
        rows = adapter.rows_where(self.basis.target, kept)
        return subquery(f"SELECT {', '.join(values)} FROM {rows}")

    @contextmanager
    def added_to(self, new: NewRows) -> Iterator[NewRows]:
        """Yield the versions that a run on `earlier_rows` changes, with what the rollback does."""
        assert new.key is not None
        adapter, target, of = self.adapter, self.basis.target, new.spec.columns
        any_key = MergeKey(new.key.columns, frozenset(new.key.columns) - {self.valid_from})
        is_other = f"NOT {adapter.has_key_in(any_key, new.relation)}"
        reopened = self.earlier_rows(f"{self._from_then(self.valid_to)} AND {is_other}")
        select = (
            f"SELECT {adapter.listed(of)} FROM {new.relation} UNION ALL SELECT"
            f" {columns.as_changed(adapter, of, self.basis.columns)} FROM {reopened} AS {RESULT}"
        )
        later = adapter.rows_where(target, f"{self._from_then(self.valid_from)} AND {is_other}")
        with (
            adapter.staged(target, select) as rows,
            adapter.staged(
                target, f"SELECT DISTINCT {adapter.listed(any_key.columns)} FROM {later}"
            ) as gone,
        ):
            _, key = keys.count_with_key(
                adapter, adapter.keys_of(any_key, rows, gone), any_key.columns
            )
            yield replace(
                new,
                spec=replace(new.spec, select=f"SELECT * FROM {rows}"),
                relation=rows,
                key=key,
                gone=gone,
                statements=(*new.statements, adapter.stage_statement(rows, select)),
            )

    def copy_removed(self) -> list[str]:
        """Copy the versions that go to a new table. It has no mark, so we never touch it again."""
        adapter, source = self.adapter, self.basis.target
        if not self.removed:
            return []
        name = source.name.encode()[:_NAME_BYTES].decode(errors="ignore")
        time = f"{self.basis.began.astimezone(timezone.utc):%Y%m%d_%H%M%S}"
        copy = replace(source, name=f"{name}__removed_{time}_{uuid.uuid4().hex[:6]}")
        later = self._from_then(self.valid_from)
        comment = f"The versions that a repair since {repairs.as_text(self.since)} removed."
        select = f"SELECT * FROM {adapter.rows_where(source, later)}"
        spec = TableSpec(copy, "table", select, self.basis.columns, comment, {}, (), comment)
        ran = adapter.copy_table(replace(spec, layout=TableLayout(transient=False)), source)
        # A clone keeps the policies of its table, but has all its rows too.
        if adapter.count(earlier := adapter.rows_where(copy, f"NOT ({later})")):
            ran += adapter.execute_all([f"DELETE FROM {earlier}"])
        adapter.notes.append(f'The removed versions were copied to "{copy}".')
        return ran
