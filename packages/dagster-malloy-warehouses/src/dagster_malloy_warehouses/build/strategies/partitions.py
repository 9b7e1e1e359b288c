"""A table in which each build replaces some partitions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import msgspec

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build import partition_filter, recent_writes, repairs
from dagster_malloy_warehouses.build.mark import Mark, Write
from dagster_malloy_warehouses.build.partition_filter import Partition, PartitionFilter
from dagster_malloy_warehouses.build.strategies import columns, losses
from dagster_malloy_warehouses.build.strategies.base import (
    Basis,
    Change,
    Decision,
    Identity,
    NewRows,
    Strategy,
    Written,
    needs_rebuild,
    outdated,
)
from dagster_malloy_warehouses.relations import TableSpec
from dagster_malloy_warehouses.syntax import subquery
from malloy_core.compile.types import CompiledQuery
from malloy_core.errors import DatabaseError, Remedy


@dataclass(frozen=True)
class Partitions(Strategy):
    """Replace the rows that the filter selects, and leave the others."""

    filter: PartitionFilter
    may_rebuild: bool = True
    """False under the tag `full_refresh=false`."""
    discards_history: bool = False
    """The run names the table in a full refresh, so its partitions may lose rows."""

    name = "partitions"
    keeps_rows = is_partitioned = True

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(partition_filter.partition_columns(self.filter))

    @property
    def lookups(self) -> tuple[tuple[str, ...], ...]:
        return (self.keys,)

    def decide(self, basis: Basis) -> Decision:
        if not basis.is_table or basis.full_refresh:
            return super().decide(basis)
        count = _count(self.filter.partitions)
        what = f"merge {count:,} partition{'s' * (count != 1)}"
        why = f": {basis.cause}, and the others stay" if _is_edit(basis) else ""
        if basis.repaired:
            why = f": {repairs.cause(basis.repaired)}, and the others stay until they are run again"
        return Decision("merge", what + why)

    def marks(self, basis: Basis, whole: Mark, merged: Mark) -> tuple[Mark, Mark]:
        is_mixed = not basis.mark or basis.mark.mixed or _is_edit(basis)
        return whole, msgspec.structs.replace(merged, mixed=is_mixed)

    def obstacle_to_repair(self) -> str:
        return "it has partitions, which a backfill recomputes, and no watermark"

    def prepare(self, adapter: Adapter, query: CompiledQuery, spec: TableSpec) -> TableSpec:
        select = partition_filter.candidates(adapter, spec.select, self.filter, spec.columns)
        return replace(spec, select=select, partition_columns=self.keys)

    @contextmanager
    def examine(self, adapter: Adapter, basis: Basis, staged: NewRows) -> Iterator[NewRows]:
        count = partition_filter.verify(adapter, staged.relation, self.filter, staged.spec.columns)
        yield replace(staged, count=count)

    def table_after(self, adapter: Adapter, change: Change) -> str:
        now, new = change.now, change.new
        if not (partitions := self._not_overtaken(change)):
            return adapter.relation(now.target)
        if _replaces_table(change):
            return new.relation
        self.require_fit(adapter, now, new.spec.columns)
        inside = partition_filter.predicate(adapter, partitions, new.spec.columns)
        return columns.combined(adapter, now, new, f"NOT COALESCE({inside}, FALSE)", inside)

    def is_overtaken(self, change: Change) -> bool:
        """Tell whether a later run has written any of these partitions."""
        return self._not_overtaken(change) != self.filter.partitions

    def _not_overtaken(self, change: Change) -> tuple[Partition, ...]:
        """Return the partitions to write, which are those that no later run has written."""
        stored, partitions = change.now.mark, self.filter.partitions
        if change.is_superseded and stored and stored.strategy != self.name:
            return ()
        if _replaces_table(change) or not (later := _later_writes(change)):
            return partitions
        remaining = recent_writes.untouched(partitions, later, change.basis.began)
        if remaining is None:
            raise outdated(change.basis.target)
        return remaining

    def write(self, adapter: Adapter, change: Change) -> Written | None:
        existing, stored = change.existing, change.now.mark
        if not (partitions := self._not_overtaken(change)):
            return None
        if not existing or _replaces_table(change):
            mark = _next_mark(change.mark, change.mark, partitions)
            return Written(adapter.replace(change.spec_with(adapter, mark), existing), mark)
        if left := _count(self.filter.partitions) - _count(partitions):
            adapter.notes.append(f"Kept the rows of a later run in {left} of the partitions.")
        mark = _next_mark(change.partial_mark, stored, partitions)
        self.require_fit(adapter, change.now, change.new.spec.columns)
        written = replace(self, filter=replace(self.filter, partitions=partitions))
        written.require_kept(adapter, change.now, change.new)
        ran: list[str] = []
        with columns.changing(adapter, change, mark, ran) as spec:
            inside = partition_filter.predicate(adapter, partitions, spec.columns)
            ran += adapter.replace_rows(spec, change.new.relation, inside)
        return Written(ran, mark, whole=False)

    def require_kept(self, adapter: Adapter, basis: Basis, new: NewRows) -> None:
        if self.discards_history:
            return
        if basis.mark and basis.mark.keeps_rows and basis.mark.strategy != self.name:
            # Later runs will replace its other rows, and the mark will no longer protect them.
            whole = subquery(new.unfiltered) if new.unfiltered else new.relation
            losses.require_no_loss(adapter, self, basis, replace(new, relation=whole))
        if self.may_rebuild:
            return
        inside = partition_filter.predicate(adapter, self.filter.partitions, new.spec.columns)
        if lost := losses.lost_rows(adapter, basis, new, [Identity(counted=self.keys)], inside):
            raise DatabaseError(
                f'The table "{basis.target}" would lose {lost}. The tag full_refresh=false '
                "protects them, so nothing was changed. Leave the partitions that the source has "
                "lost out of the run.",
                remedy=Remedy.DISCARD_ROWS,
            )

    def require_fit(self, adapter: Adapter, basis: Basis, new: columns.Columns) -> None:
        """Columns can be added. Any other difference would damage the table's old rows."""
        stored = basis.columns
        dropped = columns.missing(adapter, stored, new)
        faults = [f'"{column.name}" was dropped' for column in dropped]
        faults += columns.misfits(adapter, stored, new, self.keys)
        faults += [
            f'its old rows lack the partition column "{name}"'
            for name in self.keys
            if not adapter.column_in(stored, name)
        ]
        if faults:
            what = f'The partitioned table "{basis.target}" no longer fits its query'
            raise needs_rebuild(f"{what}: {'; '.join(faults)}.", self.may_rebuild)


def _is_edit(basis: Basis) -> bool:
    """Format 1 says nothing of a table's code, and counts as current."""
    return basis.is_edit and not (basis.mark and basis.mark.version == 1)


def _replaces_table(change: Change) -> bool:
    existing, stored = change.existing, change.now.mark
    # A full refresh must not drop what a later run of the same query has stored meanwhile.
    keeps_later = stored and stored.fingerprint == change.mark.fingerprint and _later_writes(change)
    refreshes = change.basis.full_refresh and not keeps_later
    return not existing or existing.kind == "view" or refreshes


def _count(partitions: tuple[Partition, ...]) -> int:
    return len([*recent_writes.one_by_one(partitions)])


def _later_writes(change: Change) -> list[Write]:
    """Return the builds of partitions that began after this one, and have been published."""
    stored, began = change.now.mark, change.mark.began
    if not (stored and began and stored.keys == change.mark.keys):
        return []
    known = change.basis.mark.writes if change.basis.mark else ()
    return [write for write in stored.writes if write.began > began and write not in known]


def _next_mark(new: Mark, stored: Mark | None, partitions: tuple[Partition, ...]) -> Mark:
    assert new.began is not None
    earlier = stored.writes if stored and stored.keys == new.keys else ()
    writes = recent_writes.recorded(earlier, new.began, partitions)
    return msgspec.structs.replace(new, writes=writes)
