"""The steps of a build that differ between strategies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import ClassVar, Literal

import msgspec
from msgspec import Struct

from dagster_malloy_warehouses.adapter import Adapter, MergeKey
from dagster_malloy_warehouses.build.eras import MIXED, Era, Eras, code_hashes, followed_by
from dagster_malloy_warehouses.build.mark import Mark, marked
from dagster_malloy_warehouses.build.recipe import Difference
from dagster_malloy_warehouses.build.repairs import Repair, Since
from dagster_malloy_warehouses.relations import Existing, Kind, TableSpec, Target
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError, MalloyError, Remedy


class OutdatedBuild(DatabaseError):
    """Another run changed the rows that this build was worked out from. It may start again."""


def outdated(target: Target) -> OutdatedBuild:
    """Return the error that makes a build start again. It is shown only after the last attempt."""
    return OutdatedBuild(
        f'Other runs kept changing "{target}" while this one was computing its rows, so it '
        "published nothing. Pause them, and materialize it again."
    )


def needs_rebuild(message: str, may_rebuild: bool) -> DatabaseError:
    """Return the error for a fault that a full refresh would mend, if the tags allow one."""
    if may_rebuild:
        return DatabaseError(message, remedy=Remedy.FULL_REFRESH)
    return DatabaseError(f"{message} The tag full_refresh=false forbids a whole rebuild.")


@dataclass(frozen=True)
class Basis:
    """What is stored: the target as a build found it, before it read any row."""

    target: Target
    began: datetime
    existing: Existing | None = None
    mark: Mark | None = None
    difference: Difference | None = None
    """Why the table is outdated, if it is."""
    full_refresh: bool = False
    adopted: bool = False
    """The target is somebody else's, and the build takes it over."""
    is_unchanged: bool = False
    """The table's rows, and the data of its inputs, are proved to be those of its last build."""
    is_assumed: bool = False
    """The target was not read. The build decides again on what it finds as it publishes."""
    since: Since | None = None
    repaired: tuple[Repair, ...] = ()
    """The repairs upstream that the stored rows lack, the latest last."""
    code: tuple[str, ...] = ()
    """The build's, for `Era.code`."""

    @property
    def is_table(self) -> bool:
        return self.existing is not None and self.existing.kind == "table"

    @property
    def columns(self) -> tuple[Column, ...]:
        """The columns of the stored table, unless a build would replace it unseen."""
        return self.existing.columns if self.existing and self.is_table else ()

    @property
    def cause(self) -> str:
        """Why the table is built."""
        return self.difference.reason if self.difference else "its inputs may have new rows"

    @property
    def is_edit(self) -> bool:
        """Whether the stored rows come from other logic than the build's."""
        return bool(self.difference and self.difference.is_edit)

    def eras(self, start: str = "") -> Eras:
        """Return the table's eras, if it has several once the build has written from a start on."""
        mark = self.mark or Mark()
        *earlier, last = mark.eras or (Era(),) * (1 + mark.mixed)
        stored = (*earlier, Era(code_hashes(mark.fingerprint, mark.recipe), last.start))
        eras = followed_by(stored, Era(self.code, start)) if self.is_edit else stored
        return eras if len(eras) > 1 else ()


class Decision(Struct, frozen=True):
    """What a build does to its table."""

    action: Literal["create", "rebuild", "merge", "skip", "refuse", "unknown"]
    """Only `plan` says `unknown`."""
    reason: str
    """The action and its cause, in the user's words."""
    error: MalloyError | None = None
    protects_rows: bool = False
    """It replaces all the stored rows, and must first be shown to lose none of them."""
    rollup: str = ""
    """For `plan`, which rollup the query would read, or why none."""

    @staticmethod
    def rebuild(cause: str, protects_rows: bool = False) -> Decision:
        return Decision("rebuild", f"rebuild whole: {cause}", protects_rows=protects_rows)

    @staticmethod
    def refuse(error: MalloyError) -> Decision:
        return Decision("refuse", f"refuse: {error.args[0]}", error)


FULL_REFRESH = Decision.rebuild("a full refresh was asked for")


@dataclass(frozen=True)
class NewRows:
    """The rows that a build will write."""

    spec: TableSpec
    relation: str
    """SQL fit for a FROM clause."""
    count: int | None = None
    """How many rows the query gave, if that is known."""
    key: MergeKey | None = None
    statements: tuple[str, ...] = ()
    """What staged them."""
    unfiltered: str = ""
    """A SELECT of the query's result, before its strategy narrows that."""
    gone: str = ""
    """A relation of the keys whose stored rows are to go, and get no new ones."""
    notes: tuple[str, ...] = ()
    """Lines for the log, from the strategy's look at them."""
    recast: tuple[Column, ...] = ()
    """The columns of `spec` that have the stored type, while `relation` has the query's."""

    def untouched(self, adapter: Adapter) -> str:
        """Return the condition for the stored rows that a merge by `key` leaves as they are."""
        assert self.key is not None
        keys = adapter.keys_of(self.key, self.relation, self.gone)
        return f"NOT ({adapter.has_key_in(self.key, keys)})"


class Change(Struct, frozen=True):
    """New rows and what they replace, as found while other writers are kept out."""

    new: NewRows
    description: str
    mark: Mark
    """The mark of a table that holds these rows and no others."""
    partial_mark: Mark
    """The mark to start from if stored rows stay."""
    basis: Basis
    now: Basis
    """The target as it is by now."""

    @property
    def existing(self) -> Existing | None:
        return self.now.existing

    @property
    def is_superseded(self) -> bool:
        """Whether a build that began later has published since this one began."""
        # A mark that was there from the start never counts, so a wrong clock stops no build.
        stored, ours = self.now.mark, self.mark.began
        if stored is None or stored == self.basis.mark:
            return False
        return bool(stored.began and ours and stored.began > ours)

    def is_as_found(self, then: Basis) -> bool:
        """Tell whether no run has published since the target was found like this."""
        # A run records the checks that passed after it has published, and changes no row by that.
        a, b = (m and msgspec.structs.replace(m, checks=()) for m in (self.now.mark, then.mark))
        return a == b and len({e and e.rows_version for e in (self.existing, then.existing)}) == 1

    def require_basis(self) -> None:
        """Raise `OutdatedBuild` unless the target is as the build found it."""
        if not self.is_as_found(self.basis):
            raise outdated(self.basis.target)

    def spec_with(self, adapter: Adapter, mark: Mark) -> TableSpec:
        """Return the spec, with this mark in its comment."""
        comment, pending = (
            marked(self.description, each, adapter.max_comment_characters)
            for each in (mark, mark.merged_with(self.now.mark).pending())
        )
        version = self.existing.rows_version if self.existing else ""
        return replace(
            self.new.spec, comment=comment, pending_comment=pending, rows_version=version
        )


class Written(Struct, frozen=True):
    """What a strategy did."""

    statements: list[str]
    mark: Mark
    whole: bool = True
    """The table now holds the new rows and no others."""
    counts: Mapping[str, int] = {}
    """How many rows or versions were `added`, `changed`, `removed` and so on."""


class Identity(Struct, frozen=True):
    """The columns that show which stored rows a result lacks."""

    key: Sequence[str] = ()
    counted: Sequence[str] = ()
    """A watermark or the partitions' columns. With no key, rows are counted by their values."""


@dataclass(frozen=True)
class Strategy:
    """A way to store a query. Its steps are `decide`, `planned`, `prepare`, `examine`, `write`."""

    name: ClassVar[str]
    """As the mark has it."""
    kind: ClassVar[Kind] = "table"
    keeps_rows: ClassVar[bool] = False
    """Whether stored rows outlive a build. The new rows are then always staged."""
    keeps_history: ClassVar[bool] = False
    """Whether the stored rows are versions, which nothing may drop or falsify."""
    is_partitioned: ClassVar[bool] = False
    """Whether a build stands for some partitions, and not for the whole table."""

    @property
    def keys(self) -> tuple[str, ...]:
        """The columns that decide which rows are replaced."""
        return ()

    @property
    def lookups(self) -> tuple[tuple[str, ...], ...]:
        """The lists of columns by which later builds look for stored rows."""
        return ()

    @property
    def added_columns(self) -> tuple[str, ...]:
        """The timestamps that it stores beside the query's columns."""
        return ()

    @property
    def identity(self) -> Identity:
        return Identity()

    def decide(self, basis: Basis) -> Decision:
        """Return what to do with a table or view that exists. It asks no database."""
        if basis.full_refresh:
            return FULL_REFRESH
        return Decision.rebuild(basis.cause, bool(basis.mark and basis.mark.keeps_rows))

    def marks(self, basis: Basis, whole: Mark, merged: Mark) -> tuple[Mark, Mark]:
        """Complete the marks after a rebuild and after a merge, as with which code wrote what."""
        return whole, merged

    def mixing(self, adapter: Adapter, basis: Basis, mark: Mark) -> str:
        """Say so, if the table with this mark holds rows of earlier code, and what mends that."""
        return f"{MIXED}, until a full refresh" if mark.mixed else ""

    def obstacle_to_repair(self) -> str:
        """Say why `since` cannot apply to such a table, if it cannot."""
        return "it has no watermark"

    def repairs(self, basis: Basis, definition: str) -> tuple[Repair, ...]:
        """Return the repairs that a build adds to its mark. By default it passes its inputs' on."""
        if basis.mark is None:  # Its readers may have seen them through an earlier table.
            return basis.repaired
        return tuple(msgspec.structs.replace(each, began=basis.began) for each in basis.repaired)

    def settled_rows(self, adapter: Adapter, basis: Basis, of: Sequence[Column]) -> str:
        """Return the condition for the stored rows that `Decision.protects_rows` is about."""
        return "TRUE"

    def loss_error(self, basis: Basis, lost: str, advice: str) -> DatabaseError:
        """Return the error for a build that would lose these protected rows."""
        return DatabaseError(
            f'The query of "{basis.target}" has changed, or one that it reads, or its tags. '
            f"Rebuilding it would lose {lost}, so it was left alone. {advice}".strip(),
            remedy=Remedy.FULL_REFRESH,
        )

    def require_fit(self, adapter: Adapter, basis: Basis, new: Sequence[Column]) -> None:
        """Refuse to merge rows with these columns, if the stored table cannot take them."""

    def require_kept(self, adapter: Adapter, basis: Basis, new: NewRows) -> None:
        """Refuse to merge these rows, if stored ones that are protected would go."""

    def latest_rows(self, adapter: Adapter, of: Sequence[Column]) -> str | None:
        """Return the condition for the rows that a run works on, if those are not all."""
        return None

    def is_overtaken(self, change: Change) -> bool:
        """Tell whether a run that began later has written any of this build's rows."""
        return change.is_superseded

    def planned(self, adapter: Adapter, query: CompiledQuery, basis: Basis) -> Strategy:
        """Return the strategy with what it has to know of the stored rows."""
        return self

    def prepare(self, adapter: Adapter, query: CompiledQuery, spec: TableSpec) -> TableSpec:
        """Return the spec with the SELECT to run, or refuse the query."""
        return spec

    @contextmanager
    def examine(self, adapter: Adapter, basis: Basis, staged: NewRows) -> Iterator[NewRows]:
        """Yield the rows to write, given the staged result, or refuse that."""
        yield staged

    def table_after(self, adapter: Adapter, change: Change) -> str:
        """Return the whole table as `write` would leave it, as SQL fit for a FROM clause.

        Raises `OutdatedBuild` if the new rows were worked out from stored ones that have changed.
        """
        return change.new.relation

    def write(self, adapter: Adapter, change: Change) -> Written | None:
        """Publish the rows. Return None if newer ones stand in their place."""
        if change.is_superseded:
            return None
        spec = change.spec_with(adapter, change.mark)
        return Written(adapter.replace(spec, change.existing), change.mark)
