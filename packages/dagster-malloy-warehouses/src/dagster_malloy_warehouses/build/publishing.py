"""The last step of a build: staged rows become visible, all or nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build.column_order import require_same_order
from dagster_malloy_warehouses.build.decisions import Build, decide, marks_after, require_claim
from dagster_malloy_warehouses.build.grants import apply_grants, revoke_others
from dagster_malloy_warehouses.build.layout import skipped
from dagster_malloy_warehouses.build.mark import Mark, MarkConflict
from dagster_malloy_warehouses.build.planning import keeps_table, look
from dagster_malloy_warehouses.build.strategies.base import (
    Basis,
    Change,
    NewRows,
    Written,
    outdated,
)
from dagster_malloy_warehouses.build.strategies.losses import require_no_loss
from dagster_malloy_warehouses.relations import Kind, TableSpec
from malloy_core.compile.types import Column

if TYPE_CHECKING:
    from dagster_malloy_warehouses.build.transfer import Transfer


class OutdatedAudit(Exception):
    """Another run has changed the table that the checks saw. The staged rows are still there."""


@dataclass(frozen=True)
class Built:
    """A build that was published, or that a later one superseded."""

    ddl: str
    columns: tuple[Column, ...]
    row_count: int | None
    """The rows of the whole table. A view is not counted, nor a table that keeps other rows."""
    partition_row_count: int | None = None
    """The rows that the query gave, where the table keeps others."""
    mark: Mark | None = None
    superseded: bool = False
    """A build that began later published first, so nothing was written and its rows stand."""
    columns_changed: bool = False
    """The target existed, with other columns or types."""
    notes: tuple[str, ...] = ()
    """Lines for the log."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """See `Written.counts`."""
    skipped: bool = False
    """The table was proved to be up to date, and was left as it is."""
    reason: str = ""
    """See `Decision.reason`."""


def require_safe_rebuild(adapter: Adapter, build: Build, basis: Basis, new: NewRows) -> None:
    """Refuse to replace what is stored, if that would lose rows or mislead its readers."""
    decision = build.strategy.decide(basis)
    if basis.existing and decision.protects_rows:
        require_no_loss(adapter, build.strategy, basis, new)
    if basis.existing and basis.adopted and decision.action == "rebuild":
        require_same_order(adapter, build.target, basis.existing.columns, new.spec.columns)


@dataclass(frozen=True)
class Staged:
    """New rows that readers cannot see yet."""

    adapter: Adapter
    build: Build
    new: NewRows
    transfer: Transfer | None = None
    """Rows that go straight into the target. `new` then has their columns, and is empty."""
    guarded: bool = False
    """The rows may be published only into the very table that `table` showed."""
    seen: Change | None = None
    """The target as `caught_up` found it, if it was not as the build had."""

    @property
    def spec(self) -> TableSpec:
        return self.new.spec

    @property
    def rows(self) -> str:
        """What the build stands for, as SQL fit for a FROM clause on the same adapter.

        For partitions, that is their rows. For every other strategy, it is `table`.
        """
        return self.new.relation if self.build.strategy.is_partitioned else self.table

    @property
    def table(self) -> str:
        """The whole table as it would be once published, with a snapshot's closed versions."""
        build, basis = self.build, self.build.basis
        planned = Change(self.new, build.description, *marks_after(build, basis), basis, basis)
        return build.strategy.table_after(self.adapter, self.seen or planned)

    def caught_up(self) -> Staged:
        """Return the same rows, beside what other runs have published since the last look.

        Raises `OutdatedBuild` if the rows were worked out from a table that has changed since.
        """
        strategy = self.build.strategy
        if not (strategy.keeps_rows and self._is_news(change := self._change())):
            return self
        strategy.table_after(self.adapter, change)
        return replace(self, seen=change)

    def publish(self, data_version: str = "") -> Built:
        """Make the rows visible, all or nothing. Nothing raises once they are.

        Without a `data_version`, the build gets a new one.
        If the table has changed, this may raise `OutdatedBuild`, or `OutdatedAudit` if `guarded`.
        """
        adapter = self.adapter
        adapter.ensure_schema(self.build.target)
        is_written = False

        def attempt() -> Built:
            nonlocal is_written
            adapter.notes[:] = self.new.notes
            change = self._change(data_version or os.urandom(8).hex())
            # Our rows may have replaced newer ones.
            if is_written and self.build.strategy.is_overtaken(change):
                raise outdated(self.build.target)
            if self.guarded and not is_written and self._is_news(change):
                raise OutdatedAudit
            try:
                return self._report(change, self._write(change))
            except MarkConflict:
                is_written = True
                raise

        return adapter.run_exclusively(self.build.target, attempt)

    def _is_news(self, change: Change) -> bool:
        return not change.is_as_found(self.seen.now if self.seen else change.basis)

    def _change(self, data_version: str = "") -> Change:
        """Look at the target again, and return what publishing would change."""
        build, read = self.build, self.build.basis
        began = self.adapter.now() if read.is_assumed else read.began
        now = look(self.adapter, build, began, in_full=True)
        require_claim(build, now)
        known = (owner for owner in (read.mark and read.mark.owner, build.owner) if owner)
        if now.mark and (owner := now.mark.owner) and not any(map(owner.is_same_definition, known)):
            raise outdated(build.target)  # Whether it may be taken over has to be decided again.
        published = self.adapter.now() if now.since or now.repaired else began
        marks = marks_after(build, now, data_version, published)
        return Change(self.new, build.description, *marks, now if read.is_assumed else read, now)

    def _write(self, change: Change) -> Written | None:
        adapter, build = self.adapter, self.build
        # Rows that were worked out from the stored ones are written only into that very table.
        is_outdated = build.strategy.keeps_rows and self._is_news(change)
        if not (change.is_superseded or is_outdated):
            require_safe_rebuild(adapter, build, change.now, self.new)
        # Where grants and rows cannot change together, nobody sees new rows who is to lose them.
        revoked = []
        if change.existing and not (adapter.transactional_ddl or change.is_superseded):
            kind: Kind = "view" if change.existing.kind == "view" else "table"
            revoked = revoke_others(adapter, replace(self.spec, kind=kind))
        written = build.strategy.write(adapter, change)
        if written:
            written.statements[:0] = revoked
            self._finish(change, written.statements)
        return written

    def _finish(self, change: Change, ran: list[str]) -> None:
        """Do what follows the rows, whatever the strategy."""
        adapter, build, spec = self.adapter, self.build, self.spec
        if self.transfer:
            self.transfer.load(adapter.relation(build.target))
            ran.append(f"-- Loaded {self.transfer.count} rows into the table.")
        with adapter.finishing("apply the layout"):
            ran += adapter.apply_layout(spec, change.existing) if spec.kind == "table" else []
        if build.strategy.lookups:
            ran += adapter.index(build.target, build.strategy.lookups)
        with adapter.finishing("apply the grants"):
            ran += apply_grants(adapter, spec)
        adapter.notes += skipped(adapter, spec, build.layout, build.grants)

    def _report(self, change: Change, written: Written | None) -> Built:
        adapter, spec, count = self.adapter, self.spec, self.new.count
        before = change.existing.columns if change.existing else spec.columns
        columns, total = spec.columns, None
        with adapter.finishing("read the new columns and row count"):
            if written is None:
                adapter.notes.append(
                    f'A run that began later has published "{spec.target}", and its rows stand.'
                )
                columns = before
            elif before != columns and keeps_table(adapter, self.build):
                # A table that is kept has its columns in an order of its own.
                columns = adapter.stored_columns(adapter.relation(spec.target))
            else:
                columns = adapter.written_columns(spec.target, columns)
            if spec.kind == "table" and written and written.whole:
                total = self.transfer.count if self.transfer else count
                total = adapter.count_table(spec.target) if total is None else total
            elif spec.kind == "table":
                total = adapter.known_row_count(spec.target)
        return Built(
            ";\n\n".join([*self.new.statements, *(written.statements if written else ())]),
            columns,
            total,
            count if written else None,
            written.mark if written else change.now.mark,
            superseded=written is None,
            columns_changed=change.existing is not None and before != columns,
            notes=tuple(adapter.notes),
            counts=written.counts if written else {},
            reason=decide(replace(self.build, basis=change.basis)).reason,
        )
