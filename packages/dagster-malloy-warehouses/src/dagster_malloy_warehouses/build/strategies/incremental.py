"""A table in which each build replaces the latest rows, or those with the same key."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timezone

import msgspec

from dagster_malloy_warehouses.adapter import Adapter, MergeKey
from dagster_malloy_warehouses.build import eras
from dagster_malloy_warehouses.build.lags import Lag, Upstream
from dagster_malloy_warehouses.build.mark import Mark
from dagster_malloy_warehouses.build.repairs import Repair, as_text
from dagster_malloy_warehouses.build.strategies import columns, keys, reach, watermark
from dagster_malloy_warehouses.build.strategies.base import (
    Basis,
    Change,
    Decision,
    Identity,
    NewRows,
    Strategy,
    Written,
    needs_rebuild,
)
from dagster_malloy_warehouses.build.strategies.inputs import Inputs
from dagster_malloy_warehouses.build.strategies.merging import Merge, merge
from dagster_malloy_warehouses.build.strategies.purges import require_sources
from dagster_malloy_warehouses.build.strategies.rewinds import Rewind, needed_start, rewind_of
from dagster_malloy_warehouses.build.strategies.table import Table
from dagster_malloy_warehouses.build.strategies.watermark import Lookback, Watermark
from dagster_malloy_warehouses.build.strategies.window import Window
from dagster_malloy_warehouses.relations import TableSpec
from dagster_malloy_warehouses.syntax import select_from
from malloy_core.compile.types import CompiledQuery
from malloy_core.errors import DatabaseError, Remedy

KEEP = "To keep the stored rows and carry on, tag it #(dagster) on_change=keep."
_NO_UPSTREAM = Upstream()


@dataclass(frozen=True)
class Incremental(Strategy):
    """Replace the stored rows from a start on or, with a key, those that the new rows match."""

    watermark: str | None = None
    merge_key: tuple[str, ...] = ()
    lookback: Lookback = None
    keep_on_change: bool = False
    may_rebuild: bool = True
    """False under the tag `full_refresh=false`."""
    inputs: Inputs | None = None
    implied_key: tuple[str, ...] = ()
    """The columns that identify a row whose watermark can move, if no tag names them."""
    upstream: Upstream = _NO_UPSTREAM

    # What `planned` finds out
    whole: bool = True
    rebuilds: bool = False
    """It replaces an incremental table whole, because of an edit."""
    start: Watermark | None = None
    """None if the build takes all the rows of the result."""
    top: Watermark | None = None
    """From here on, stored rows may go: the highest watermark, or where a repair upstream began."""
    zone: str | None = None
    """The time zone in which the watermark's days begin."""
    rewind: Rewind | None = None
    """Set if a repair decides the start."""
    has_earlier_rows: bool = True
    """False if a repair starts before every stored row."""

    name = "incremental"
    keeps_rows = True

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.watermark or "", *self.merge_key)

    @property
    def row_key(self) -> tuple[str, ...]:
        return self.merge_key or self.implied_key

    @property
    def moves(self) -> bool:
        """Whether its key follows a row from one watermark to another."""
        return bool(self.watermark and self.row_key and self.watermark not in self.row_key)

    @property
    def lag(self) -> Lag:
        """How far back a run looks. Where a row upstream has left a period, that has changed."""
        return Lag.of(self.lookback) | self.upstream.lags.late | self.upstream.lags.moved

    def _recomputes_all(self, basis: Basis) -> bool:
        """Whether nothing says how far back rows change. Rows of other code must stay, though."""
        return self.upstream.lags.unbounded and not self.eras(basis)

    def _mirrors(self, basis: Basis) -> bool:
        """Whether its inputs have kept all that it was built from, so no lacking row was purged."""
        rebuilt, kept = basis.mark and basis.mark.rebuilt, self.upstream.kept_since
        is_kept = rebuilt and kept and rebuilt >= kept
        if self.rewind and self.upstream.is_history:
            return True
        return bool(is_kept and self.may_rebuild and not self.eras(basis))

    @property
    def lookups(self) -> tuple[tuple[str, ...], ...]:
        return tuple(each for each in ((self.watermark or "",), self.row_key) if any(each))

    @property
    def identity(self) -> Identity:
        return Identity(self.row_key, self.keys[:1])

    def decide(self, basis: Basis) -> Decision:
        edit = self._edit(basis)
        if not basis.is_table or (basis.full_refresh and self.may_rebuild):
            return super().decide(basis)
        if basis.adopted or self.keep_on_change or not edit:
            by = f"merge by {', '.join(self.merge_key)}" if self.merge_key else "merge all the rows"
            what = by if self.start is None else f"merge from {self.start}"
            if self._recomputes_all(basis) and not self.may_rebuild:
                return Decision.refuse(
                    DatabaseError(
                        f'Any row of "{basis.target}" may change, since an incremental table '
                        "upstream goes by another watermark, and the tag full_refresh=false "
                        "forbids recomputing them all. Give it a lookback tag, to say how far back "
                        "its rows may change."
                    )
                )
            if self._recomputes_all(basis):
                reason = f"{what}: an incremental table upstream goes by another watermark"
                return Decision("merge", reason, None, not (self.moves or self._mirrors(basis)))
            if rewind := self.rewind:
                protects = not (rewind.start or self.row_key or self._mirrors(basis))
                return Decision("merge", f"{what}: {rewind.cause}", None, protects)
            kept = "it is adopted with its rows" if basis.adopted else f"{edit}, and old rows stay"
            what += f": {kept}" * bool(edit or basis.adopted)
            unfit = "; it is not repaired, because `since` is not of its watermark's type"
            return Decision("merge", what + unfit * bool(basis.since))
        if self.may_rebuild or not (basis.mark and basis.mark.strategy != Table.name):
            return Decision.rebuild(edit, protects_rows=True)
        return Decision.refuse(
            DatabaseError(
                f'The query of "{basis.target}" has changed, or one that it reads, or its tags '
                f"({edit}), and the tag full_refresh=false forbids rebuilding it. {KEEP}"
            )
        )

    def _edit(self, basis: Basis) -> str:
        """Return why the stored rows are not as this build would have made them, if so."""
        if basis.is_edit:
            return basis.cause
        is_same = basis.mark and (basis.mark.strategy, basis.mark.keys) == (self.name, self.keys)
        return "" if is_same else "its tag refresh, watermark or merge_key changed"

    def eras(self, basis: Basis) -> eras.Eras:
        """Return the eras after a merge that leaves some rows of each. One alone is left out."""
        start = as_text(self.start)
        if self._edit(basis) and not (basis.mark and basis.mark.keys == self.keys):
            return eras.Era(), eras.Era(basis.code, start)
        return eras.reaching(basis.eras(start), start)

    def marks(self, basis: Basis, whole: Mark, merged: Mark) -> tuple[Mark, Mark]:
        found = self.eras(basis)
        if found and self.rewind:
            found = eras.recomputed(found, as_text(self.start) * self.has_earlier_rows)
        merged = msgspec.structs.replace(merged, eras=found, mixed=bool(found))
        return msgspec.structs.replace(whole, rebuilt=basis.began), merged

    def mixing(self, adapter: Adapter, basis: Basis, mark: Mark) -> str:
        if not (mark.mixed and (column := adapter.column_in(basis.columns, self.watermark or ""))):
            return super().mixing(adapter, basis, mark)
        is_known = eras.reverted_from(mark.eras)
        first = None if is_known else watermark.lowest(adapter, basis.target, column)
        return eras.describe(mark.eras, as_text(first))

    def obstacle_to_repair(self) -> str:
        return "" if self.watermark else super().obstacle_to_repair()

    def repairs(self, basis: Basis, definition: str) -> tuple[Repair, ...]:
        if self.rewind:
            # A table that takes all the rows in every run has changed no more than its inputs.
            start = as_text(self.start) or (self.rewind.start * (not basis.repaired))
            return (Repair(basis.began, definition, start),)
        if not (basis.repaired and basis.mark):
            return ()
        return (Repair(basis.began, definition, needed_start(basis, self.upstream)),)

    def planned(self, adapter: Adapter, query: CompiledQuery, basis: Basis) -> Incremental:
        mark, decision = basis.mark, self.decide(basis)
        column = adapter.column_in(basis.columns, self.watermark or "")
        field = adapter.column_in(query.fields, self.watermark or "")
        grain, needed = field.grain if field else None, needed_start(basis, self.upstream)
        if decision.action != "merge":
            was_incremental = mark is not None and mark.strategy == self.name
            planned = replace(self, rebuilds=decision.protects_rows and was_incremental)
            # The rows that a repair upstream has removed are no loss.
            if planned.rebuilds and needed and column and mark and mark.keys == self.keys:
                top = watermark.highest(adapter, basis.target, column, basis.began)
                return replace(planned, top=top and watermark.rewound(top, needed, grain))
            return planned
        if column is None:
            return replace(self, whole=False)
        watermark.require_watermark(adapter, column, self.lookback)
        until = ((mark and mark.began) or basis.began).astimezone(timezone.utc)
        top = watermark.highest(adapter, basis.target, column, until)
        lookback = watermark.lookback_for(adapter, column, self.lag)
        takes_all = self._recomputes_all(basis)
        start = None if top is None or takes_all else watermark.start_from(top, lookback, grain)
        tags = {"on_change=keep": self.keep_on_change, "full_refresh=false": not self.may_rebuild}
        obstacle = next((tag for tag, is_set in tags.items() if is_set and not takes_all), "")
        rewind = rewind_of(basis, self.upstream, adapter.family(column) == "number", obstacle)
        if rewind and start is not None:
            to, is_instant = rewind.start, bool(needed)
            start = watermark.rewound(start, to, grain, is_instant) if to else None
        if needed and top is not None:
            top = watermark.rewound(top, needed, grain)
        has_sql = any(step.kind == "sql" for step in query.groupings)
        follows = basis.repaired or self.lag != Lag.of(self.lookback)
        if start is not None and (lookback or rewind) and (has_sql or follows):
            # It may have been cut to periods out of sight, and each stored value begins one.
            start = watermark.highest(adapter, basis.target, column, start)
        start = start and watermark.as_stored(adapter, column, start)
        zone = grain.zone if grain else None
        # Under on_change=keep, the old rows may be grouped otherwise.
        has_key = all(adapter.column_in(basis.columns, name) for name in self.implied_key)
        key = self.implied_key if has_key else ()
        found = replace(self, whole=False, start=start, top=top, implied_key=key, zone=zone)
        if not rewind:
            return found
        earlier = found._earlier_rows(adapter, basis.columns)
        probe = f"SELECT 1 FROM {adapter.rows_where(basis.target, earlier)} LIMIT 1"
        return replace(found, rewind=rewind, has_earlier_rows=bool(adapter.execute(probe)))

    def settled_rows(self, adapter: Adapter, basis: Basis, of: columns.Columns) -> str:
        if self.whole and self.top is None:
            return "TRUE"
        return replace(self, start=self.top)._earlier_rows(adapter, of)

    def loss_error(self, basis: Basis, lost: str, advice: str) -> DatabaseError:
        if self.decide(basis).action != "merge":
            return super().loss_error(basis, lost, KEEP)
        if self.rewind and not self._recomputes_all(basis):
            return DatabaseError(
                f'Any row of "{basis.target}" may be wrong, since {self.rewind.cause}. Recomputing '
                f"them all would lose {lost}, so it was left alone.",
                remedy=Remedy.SINCE,
            )
        return needs_rebuild(
            f'Each run recomputes all of "{basis.target}", since an incremental table upstream '
            f"goes by another watermark. That would lose {lost}, so it was left alone. To "
            "recompute only the latest rows, give it a lookback tag.",
            self.may_rebuild,
        )

    def latest_rows(self, adapter: Adapter, of: columns.Columns) -> str:
        """Return the condition that holds for the rows at or after the start."""
        if self.start is None:
            return "TRUE"
        column = columns.tagged(adapter, of, "watermark", self.watermark or "")
        return f"{adapter.quote(column.name)} >= {watermark.literal(adapter, column, self.start)}"

    def _earlier_rows(self, adapter: Adapter, of: columns.Columns) -> str:
        return f"NOT ({self.latest_rows(adapter, of)})"

    def prepare(self, adapter: Adapter, query: CompiledQuery, spec: TableSpec) -> TableSpec:
        for name in self.merge_key:
            columns.tagged(adapter, spec.columns, "merge_key", name)
        if not self.watermark:
            return spec
        column = columns.tagged(adapter, spec.columns, "watermark", self.watermark)
        watermark.require_watermark(adapter, column, self.lookback)
        spec = replace(spec, partition_columns=(column.name,))
        reach.require_safe_filter(adapter, query, column.name)
        is_stored = self.rebuilds or not self.whole
        upstream = self.inputs.upstream if self.inputs else query
        reach.require_within_reach(adapter, query, upstream, column.name, self.row_key, is_stored)
        if self.start is not None and not watermark.uses_given(query):
            wanted = self.latest_rows(adapter, spec.columns)
            where = f"{wanted} OR {adapter.quote(column.name)} IS NULL"
            return replace(spec, select=f"{select_from(spec.select)}\nWHERE {where}")
        return spec

    @contextmanager
    def examine(self, adapter: Adapter, basis: Basis, staged: NewRows) -> Iterator[NewRows]:
        of, what = staged.spec.columns, f'The result for "{basis.target}"'
        if not self.whole:
            self.require_fit(adapter, basis, of)
        count, key = self._verify(adapter, staged.relation, of, what, self.latest_rows(adapter, of))
        new = replace(staged, count=count, key=key if self.row_key else None)
        if self.whole:
            yield new
            return
        self.require_kept(adapter, basis, new)
        window = self._window(adapter, basis, new)
        mirrors = self._mirrors(basis) and not (new.key and self.keep_on_change)
        # The oldest rows upstream may have moved, or someone may have deleted them.
        mirrors = mirrors and (window.input_reaches_back() or self._is_intact(adapter))
        window = msgspec.structs.replace(window, mirrors=mirrors)
        if not new.key:
            window.require_history(self.start, self.may_rebuild)
            yield new
            return
        with window.missed_keys(self.keep_on_change) as missed:
            if missed and window.add_older_rows(missed):
                count, key = self._verify(adapter, new.relation, of, what)
                new = replace(new, count=count, key=key)
            yield window.removing(new, missed) if missed else new

    def _window(self, adapter: Adapter, basis: Basis, new: NewRows) -> Window:
        of = new.spec.columns
        latest = self.latest_rows(adapter, of), self.latest_rows(adapter, basis.columns)
        column = adapter.column_in(of, self.watermark or "")
        mends = bool(self.rewind and self.eras(basis))
        return Window(adapter, basis.target, new, self.inputs, column, *latest, mends=mends)

    def _is_intact(self, adapter: Adapter) -> bool:
        """Tell whether the tables upstream have all the rows that their runs have left them."""
        database, rows = self.inputs.database if self.inputs else adapter, self.upstream.rows
        counts = (database.count(database.relation(table)) == count for table, count in rows)
        return self.upstream.is_history or (bool(rows) and all(counts))

    def require_kept(self, adapter: Adapter, basis: Basis, new: NewRows) -> None:
        # Without a start, `Decision.protects_rows` guards them all.
        if self.rewind and self.rewind.start and not (self.moves or self.upstream.is_history):
            settled = self.settled_rows(adapter, basis, basis.columns)
            require_sources(self._window(adapter, basis, new), settled, bool(self.row_key))

    def _verify(
        self, adapter: Adapter, rows: str, of: columns.Columns, what: str, inside: str = "TRUE"
    ) -> tuple[int, MergeKey]:
        """Refuse rows with bad watermarks or keys. Return their number, and their key."""
        if self.watermark:
            column = columns.tagged(adapter, of, "watermark", self.watermark)
            keys.require_watermarks(adapter, rows, column, what, inside, self.start)
        key = [columns.tagged(adapter, of, "merge_key", name) for name in self.row_key]
        return keys.require_unique(adapter, rows, key, what)

    def require_fit(self, adapter: Adapter, basis: Basis, new: columns.Columns) -> None:
        stored, mark = basis.columns, basis.mark
        lacking = [name for name in self.keys if name and not adapter.column_in(stored, name)]
        faults = [f'its rows lack "{name}"' for name in lacking]
        faults += columns.misfits(adapter, stored, new, self.keys)
        advice = ""
        if not (faults or self.keep_on_change):
            advice = f" {KEEP}"
            faults = [f'its rows lack "{name}"' for name in columns.gained(adapter, stored, new)]
            if basis.adopted:
                extra = columns.missing(adapter, stored, new)
                faults += [f'the result lacks "{column.name}"' for column in extra]
        if faults:
            raise needs_rebuild(
                f'The table "{basis.target}" does not fit its query: {"; ".join(faults)}.{advice}',
                self.may_rebuild,
            )
        if basis.adopted or not mark or (mark.strategy, mark.keys) != (self.name, self.keys):
            relation = adapter.relation(basis.target)
            self._verify(adapter, relation, stored, f'The stored table "{basis.target}"')

    def table_after(self, adapter: Adapter, change: Change) -> str:
        change.require_basis()
        basis, new = change.basis, change.new
        if self.whole:
            return new.relation
        kept = new.untouched(adapter) if new.key else self._earlier_rows(adapter, basis.columns)
        return columns.combined(adapter, basis, new, kept)

    def write(self, adapter: Adapter, change: Change) -> Written | None:
        refreshes = change.basis.full_refresh and self.may_rebuild
        if change.is_superseded and not (refreshes or change.basis.since):
            return None
        if change.is_superseded or not refreshes:
            change.require_basis()
        if not self.whole:
            basis, moving = change.basis, (self.watermark or "") * self.moves
            inside = self.latest_rows(adapter, basis.columns)
            protects = self.decide(basis).protects_rows
            plan = Merge(inside, moving, self.top, bool(self.rewind), protects, self.eras(basis))
            return merge(adapter, plan, change)
        counts = {"written": change.new.count or 0, "replaced": 0}
        if change.existing and change.existing.kind == "table":
            target = change.basis.target
            known = adapter.known_row_count(target)
            counts["replaced"] = adapter.count(adapter.relation(target)) if known is None else known
        elif self.row_key:
            counts = {"added": counts["written"], "changed": 0, "removed": 0}
        mark = msgspec.structs.replace(change.mark, rows=change.new.count)
        ran = adapter.replace(change.spec_with(adapter, mark), change.existing)
        adapter.analyze(adapter.relation(change.basis.target))
        return Written(ran, mark, counts=counts)
