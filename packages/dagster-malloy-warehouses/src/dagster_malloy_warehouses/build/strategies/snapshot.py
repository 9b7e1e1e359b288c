"""A table that keeps every version of each row."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime

import msgspec

from dagster_malloy_warehouses.adapter import Adapter, MergeKey
from dagster_malloy_warehouses.build import eras, repairs
from dagster_malloy_warehouses.build.mark import Mark
from dagster_malloy_warehouses.build.repairs import Repair
from dagster_malloy_warehouses.build.strategies import columns, keys, watermark
from dagster_malloy_warehouses.build.strategies.base import (
    Basis,
    Change,
    Decision,
    Identity,
    NewRows,
    Strategy,
    Written,
)
from dagster_malloy_warehouses.build.strategies.rollback import Rollback
from dagster_malloy_warehouses.build.strategies.versions import History
from dagster_malloy_warehouses.relations import TableSpec
from dagster_malloy_warehouses.syntax import RESULT, subquery
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError

_TIMESTAMPS = ("timestamp", "timestamptz")


@dataclass(frozen=True)
class Snapshot(Strategy):
    """Close the versions that have changed or gone, and add the new ones."""

    merge_key: tuple[str, ...]
    ignore: tuple[str, ...] = ()
    updated_at: str | None = None
    valid_from: str = "valid_from"
    valid_to: str = "valid_to"
    track: tuple[str, ...] = ()
    """If any are named, the other columns keep the values with which a version began."""
    rollback: Rollback | None = None
    """What `planned` finds, in a repair."""

    name = "snapshot"
    keeps_rows = keeps_history = True

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.valid_from, self.valid_to, *self.merge_key)

    @property
    def lookups(self) -> tuple[tuple[str, ...], ...]:
        return self.merge_key, (self.valid_to,)

    @property
    def added_columns(self) -> tuple[str, ...]:
        return self.valid_from, self.valid_to

    @property
    def identity(self) -> Identity:
        return Identity(self.merge_key)

    def decide(self, basis: Basis) -> Decision:
        mark = basis.mark
        # Somebody else's rows must be versions too, or `require_fit` refuses them.
        if basis.is_table and (period_of(mark) or basis.adopted):
            return Decision("merge", f"merge new versions into its history{self._why(basis)}")
        # Format 1 does not say whether a table is partitioned.
        kept_rows = mark is not None and (mark.keeps_rows or mark.version == 1)
        protects = basis.is_table and kept_rows and not basis.full_refresh
        return Decision.rebuild("it becomes a snapshot", protects)

    def _why(self, basis: Basis) -> str:
        if back := self.rollback:
            return (
                f": a repair since {repairs.as_text(back.since)} first removes {back.removed:,} "
                f"version{'s' * (back.removed != 1)} and reopens {back.reopened:,}"
            )
        if _is_retry(basis):
            return ": an earlier attempt of this run repaired it, so it is not repaired again"
        if basis.repaired:
            return f": {repairs.cause(basis.repaired)}, and the versions recorded before that stay"
        return ""

    def obstacle_to_repair(self) -> str:
        if self.updated_at:
            return (
                "it is a snapshot with updated_at, whose times are the source's and do not say "
                "when a version was recorded"
            )
        return ""

    def planned(self, adapter: Adapter, query: CompiledQuery, basis: Basis) -> "Snapshot":
        if not (basis.since and self.decide(basis).action == "merge") or _is_retry(basis):
            return self
        if not isinstance(since := basis.since.start, datetime):
            raise DatabaseError(
                f'"{basis.target}" is a snapshot, so `since` must be a time, and not {since}.'
            )
        rollback = Rollback(adapter, basis, since, *self._period(adapter, basis))
        return replace(self, rollback=rollback.counted())

    def marks(self, basis: Basis, whole: Mark, merged: Mark) -> tuple[Mark, Mark]:
        found = basis.eras(repairs.as_text(basis.began))
        if found and self.rollback:
            found = eras.recomputed(found, repairs.as_text(self.rollback.since))
        return whole, msgspec.structs.replace(merged, eras=found)

    def mixing(self, adapter: Adapter, basis: Basis, mark: Mark) -> str:
        """A history is meant to hold the versions of earlier code, unless that was reverted."""
        if self.updated_at or not (start := eras.reverted_from(mark.eras)):
            return ""
        period, counts = self._period(adapter, basis), []
        for time in map(repairs.as_point, (start, mark.eras[-1].start or start)):
            assert isinstance(time, datetime)
            back = Rollback(adapter, basis, time, *period).counted()
            counts.append((back.removed, back.reopened))
        if counts[0] == counts[1]:  # No version began or ended while the edit was deployed.
            return ""
        return f"it holds history from a reverted edit, and `--since {start}` would remove that"

    def repairs(self, basis: Basis, definition: str) -> tuple[Repair, ...]:
        if self.rollback:
            return (Repair(basis.began, definition, self.rollback.start),)
        if basis.repaired and basis.mark and not self.updated_at:  # Its old versions stay.
            return (Repair(basis.began, definition, repairs.as_text(basis.began)),)
        return super().repairs(basis, definition)

    def latest_rows(self, adapter: Adapter, of: columns.Columns) -> str:
        """Return the condition that holds for the current versions."""
        return f"{adapter.quote(self.valid_to)} IS NULL"

    def prepare(self, adapter: Adapter, query: CompiledQuery, spec: TableSpec) -> TableSpec:
        named = {"merge_key": self.merge_key, "ignore": self.ignore, "track": self.track}
        for tag, names in named.items():
            for name in names:
                columns.tagged(adapter, spec.columns, tag, name)
        for tag, name in (("valid_from", self.valid_from), ("valid_to", self.valid_to)):
            adapter.check_name(name)
            if adapter.column_in(spec.columns, name):
                raise DatabaseError(
                    f'The result has a column "{name}", and the snapshot adds its own. Rename the '
                    f"result's, or the snapshot's with #(dagster) {tag}=NAME."
                )
        if self.updated_at:
            column = columns.tagged(adapter, spec.columns, "updated_at", self.updated_at)
            if adapter.family(column) not in ("date", *_TIMESTAMPS):
                raise DatabaseError(
                    f'The tag updated_at names "{column.name}", which is {column.type}. Name a '
                    "date or timestamp column, or cast it."
                )
        return spec

    @contextmanager
    def examine(self, adapter: Adapter, basis: Basis, staged: NewRows) -> Iterator[NewRows]:
        rows, of = staged.relation, staged.spec.columns
        key_columns = [columns.tagged(adapter, of, "merge_key", name) for name in self.merge_key]
        what = f'The result for "{basis.target}"'
        count, key = keys.require_unique(adapter, rows, key_columns, what)
        if self.decide(basis).action != "merge":
            history = self._history(adapter, basis, of, (), key)
            select = history.first_versions(rows, basis.began)
            spec = replace(staged.spec, select=select, columns=adapter.result_columns(select))
            yield replace(staged, spec=spec, relation=subquery(select), count=count)
            return

        self.require_fit(adapter, basis, of)
        history = self._history(adapter, basis, of, basis.columns, key)
        if basis.adopted or not basis.mark or basis.mark.keys != self.keys:
            self._verify_stored(adapter, history)
            if basis.adopted:
                self._require_null_ends(adapter, history, basis)
        elif not self.rollback:
            _mend_overlaps(adapter, history, staged.spec)
        adapter.analyze(rows)
        select = history.changed_versions(basis, staged)
        with adapter.staged(basis.target, select) as changed:
            _, version = keys.count_with_key(adapter, changed, [*key.columns, history.valid_from])
            rows = f"SELECT * FROM {changed}"
            spec = replace(staged.spec, select=rows, columns=history.columns, rewrites=True)
            statements = (*staged.statements, adapter.stage_statement(changed, select))
            new = NewRows(spec, changed, count, version, statements)
            with self.rollback.added_to(new) if self.rollback else nullcontext(new) as whole:
                yield whole

    def _history(
        self,
        adapter: Adapter,
        basis: Basis,
        new: columns.Columns,
        stored: columns.Columns,
        key: MergeKey,
    ) -> History:
        start, end = (
            adapter.column_in(stored, name) or Column(name, adapter.timestamp_type)
            for name in (self.valid_from, self.valid_to)
        )
        period = start, end
        values = columns.missing(adapter, columns.after(adapter, stored, new, self.keys), period)
        ignored = [columns.tagged(adapter, new, "ignore", name) for name in self.ignore]
        updated_at = adapter.column_in(new, self.updated_at or "")
        tracked = [columns.tagged(adapter, new, "track", name) for name in self.track]
        frozen = columns.missing(adapter, values, [*tracked, *key.columns]) if tracked else []
        earlier = self.rollback.earlier_rows() if self.rollback else ""
        return History(
            adapter, basis.target, values, key, ignored, frozen, updated_at, *period, earlier
        )

    def _period(self, adapter: Adapter, basis: Basis) -> tuple[Column, Column]:
        """Return the stored `valid_from` and `valid_to`, or refuse the table."""

        def stored(tag: str, name: str) -> Column:
            column = adapter.column_in(basis.columns, name)
            if column and adapter.family(column) in _TIMESTAMPS:
                return column
            raise DatabaseError(
                f'The history in "{basis.target}" has no timestamp column "{name}", so it was left '
                f"alone. Name the column with #(dagster) {tag}=NAME, or start a new history with "
                "table=NAME."
            )

        return stored("valid_from", self.valid_from), stored("valid_to", self.valid_to)

    def require_fit(self, adapter: Adapter, basis: Basis, new: columns.Columns) -> None:
        what, stored = f'The history in "{basis.target}"', basis.columns
        self._period(adapter, basis)
        faults = [
            f'its rows lack the key "{name}"'
            for name in self.merge_key
            if not adapter.column_in(stored, name)
        ]
        if faults := faults + columns.misfits(adapter, stored, new, self.keys):
            raise DatabaseError(
                f"{what} does not fit its query, so it was left alone: {'; '.join(faults)}. Cast "
                "or rename the column in the query, alter it in the database, or start a new "
                "history with #(dagster) table=NAME."
            )

    def _verify_stored(self, adapter: Adapter, history: History) -> None:
        """Refuse rows that were not written under this key, unless they are versions by it."""
        table, key = history.stored, history.key.columns
        what = f'The history in "{history.target}"'
        remedy = "Correct merge_key or the rows, or start a new history with #(dagster) table=NAME."
        undated = f"{adapter.quote(self.valid_from)} IS NULL"
        if adapter.count(adapter.rows_where(history.target, undated)):
            raise DatabaseError(
                f'{what} has rows with no "{self.valid_from}". {remedy}'
                + keys.shown(adapter, table, undated)
            )
        current = history.rows_where(self.latest_rows(adapter, history.columns))
        keys.require_unique(adapter, subquery(f"SELECT * FROM {current}"), key, what, remedy)
        keys.require_unique(adapter, table, [*key, history.valid_from], what, remedy)

    def _require_null_ends(self, adapter: Adapter, history: History, basis: Basis) -> None:
        """Refuse a history that marks its current versions with a date such as 9999-12-31."""
        current = adapter.rows_where(history.target, self.latest_rows(adapter, history.columns))
        key = replace(history.key, nullable=frozenset(history.key.columns))
        has_current = adapter.has_key_in(key, subquery(f"SELECT * FROM {current}"))
        now = watermark.literal(adapter, history.valid_to, basis.began)
        unended = f"{adapter.quote(self.valid_to)} > {now} AND NOT {has_current}"
        if count := adapter.count(adapter.rows_where(history.target, unended)):
            raise DatabaseError(
                f'The history in "{history.target}" has {count} versions that end in the future, '
                f'and no current one after them. Set "{self.valid_to}" to null in the current '
                "versions." + keys.shown(adapter, adapter.relation(history.target), unended)
            )

    def table_after(self, adapter: Adapter, change: Change) -> str:
        change.require_basis()
        if (new := change.new).key is None:
            return new.relation
        return columns.combined(adapter, change.basis, new, new.untouched(adapter))

    def write(self, adapter: Adapter, change: Change) -> Written | None:
        if change.is_superseded and not self.rollback:
            return None
        change.require_basis()
        new, basis, mark = change.new, change.basis, change.mark
        if new.key is None:
            ran = adapter.replace(change.spec_with(adapter, mark), change.existing)
            adapter.analyze(adapter.relation(basis.target))
            return Written(ran, mark, counts={"added": new.count or 0, "closed": 0})

        mark, back = msgspec.structs.replace(mark, eras=change.partial_mark.eras), self.rollback
        counts = f"COUNT(*), COUNT({adapter.quote(self.valid_to)})"
        [(changed, closed)] = adapter.execute(f"SELECT {counts} FROM {new.relation} AS {RESULT}")
        if closed and not new.count:
            raise DatabaseError(
                f'The result is empty, while "{basis.target}" has {closed} current rows. They stay '
                "current, since an emptied source would close them all. Check the source. "
                f'If the rows are really gone, set their "{self.valid_to}" in the database.'
            )
        ran, stored = back.copy_removed() if back else [], 0
        if back:
            earlier = f"{back.earlier_rows()} AS {RESULT}"
            stored = adapter.count(f"{earlier} WHERE {adapter.has_key_in(new.key, new.relation)}")
        with columns.changing(adapter, change, mark, ran) as spec:
            if back:
                ran += adapter.merge_rows(spec, new.relation, new.key, new.gone)
            elif changed:
                merged, stored = adapter.merge_and_count(spec, new.relation, new.key)
                ran += merged
        if changed:
            key = MergeKey(new.key.columns[:-1])
            history = self._history(adapter, basis, spec.columns, spec.columns, key)
            with adapter.finishing("look for versions that overlap"):
                _mend_overlaps(adapter, history, spec)
        done = {"added": int(changed) - stored, "closed": int(closed)}
        done |= {"removed": back.removed, "reopened": back.reopened} if back else {}
        return Written(ran, mark, whole=False, counts=done)


def _is_retry(basis: Basis) -> bool:
    """Tell whether the repair is done. To do it again would remove the right versions since."""
    since, mark = basis.since, basis.mark
    return bool(since and mark and since.request and since.request == mark.rolled_back)


def period_of(mark: Mark | None) -> tuple[str, ...]:
    """Return a stored snapshot's columns `valid_from` and `valid_to`. Any other table has none."""
    return mark.keys[:2] if mark and mark.strategy == Snapshot.name else ()


def current_rows(
    adapter: Adapter, relation: str, of: columns.Columns, valid_from: str, valid_to: str
) -> str:
    """Return a snapshot's current rows, without the two columns that it adds, as a relation."""
    values = columns.missing(adapter, of, [Column(valid_from, ""), Column(valid_to, "")])
    listed = adapter.listed(values)
    return f"(SELECT {listed} FROM {relation} AS {RESULT} WHERE {adapter.quote(valid_to)} IS NULL)"


def _mend_overlaps(adapter: Adapter, history: History, spec: TableSpec) -> None:
    """Without a lock, two runs can each add a version of a key. End the earlier at the later."""
    if adapter.transactional_ddl:
        return
    table = adapter.relation(history.target)
    period = [history.valid_from, history.valid_to]
    values = columns.missing(adapter, adapter.stored_columns(table), period)
    history = msgspec.structs.replace(history, values=values)
    if adapter.count(f"{subquery(history.overlaps())} AS {RESULT}"):
        with adapter.staged(history.target, history.overlaps()) as ended:
            _, key = keys.count_with_key(adapter, ended, [*history.key.columns, history.valid_from])
            adapter.merge_rows(replace(spec, columns=history.columns, rows_version=""), ended, key)
