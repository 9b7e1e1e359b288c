"""How far behind its highest watermark a table changes, and so how far back its readers look."""

from __future__ import annotations

from datetime import datetime, timedelta

from msgspec import Struct

from dagster_malloy_warehouses.relations import Target


class Lag(Struct, frozen=True, omit_defaults=True):
    """A distance between watermarks. A table may be read by a time, or by a number."""

    seconds: float = 0
    amount: float = 0

    @staticmethod
    def of(lookback: timedelta | float | None) -> Lag:
        if isinstance(lookback, timedelta):
            return Lag(seconds=lookback.total_seconds())
        return Lag(amount=lookback or 0)

    def __or__(self, other: Lag) -> Lag:
        return Lag(max(self.seconds, other.seconds), max(self.amount, other.amount))


class Lags(Struct, frozen=True, omit_defaults=True):
    """The greatest lags of a table, and of the tables that it is computed from."""

    late: Lag = Lag()
    """That of a row which arrives: the lookback."""
    moved: Lag = Lag()
    """That of the oldest row which a run has changed by its key."""
    unbounded: bool = False
    """Any row may change: a table upstream goes by another watermark, or by none."""

    def __or__(self, other: Lags) -> Lags:
        either = self.unbounded or other.unbounded
        return Lags(self.late | other.late, self.moved | other.moved, either)


class Upstream(Struct, frozen=True):
    """What a table knows of the incremental tables that its watermark comes from."""

    lags: Lags = Lags()
    kept_since: datetime | None = None
    """If it has no other source, when they were last built whole. They have kept all rows since."""
    rows: tuple[tuple[Target, int | None], ...] = ()
    """How many rows their runs have left them. A table with fewer has had some deleted by hand."""
    holders: frozenset[str] = frozenset()
    """The definitions of the tables, snapshots too, that go by the very same watermark."""
    is_history: bool = False
    """It comes from snapshots alone, which drop no version but in a repair."""
