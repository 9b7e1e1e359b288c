"""How far back an incremental table goes for a repair: its own, or one upstream."""

from datetime import datetime

from msgspec import Struct

from dagster_malloy_warehouses.build import eras, repairs
from dagster_malloy_warehouses.build.lags import Upstream
from dagster_malloy_warehouses.build.strategies.base import Basis
from malloy_core.errors import DatabaseError, Remedy


class Rewind(Struct, frozen=True):
    start: str
    """From `repairs.as_text`. Empty for all the rows."""
    cause: str


def rewind_of(basis: Basis, upstream: Upstream, is_number: bool, obstacle: str) -> Rewind | None:
    """Return where a merge must start for the repairs, if there are any.

    `obstacle` is the tag, if any, under which nobody but the user may recompute all the rows.
    """
    since, starts = basis.since, []
    if since and isinstance(since.start, datetime) == is_number:
        if since.is_named:
            raise DatabaseError(
                f'The watermark of "{basis.target}" is a {"number" if is_number else "time"}, so '
                f"`since` must be one too, and not {repairs.as_text(since.start)}."
            )
        since = None
    if since:
        starts.append(repairs.as_text(since.start))
    if not basis.repaired:
        return Rewind(starts[0], "a repair was asked for") if since else None

    cause, needed = repairs.cause(basis.repaired), needed_start(basis, upstream)
    # The rows before this were never written while the edit was deployed.
    if reverted := eras.reverted_from(basis.eras()):
        starts.append(reverted)
    if needed or reverted:
        return Rewind(repairs.earliest([*starts, needed or reverted]), cause)
    if since and since.is_named and (obstacle or basis.repaired[-1].began < since.asked):
        return Rewind(starts[0], f"a repair was asked for; {cause}, and earlier rows stay")
    if obstacle:
        raise DatabaseError(
            f'Any row of "{basis.target}" may be wrong, since {cause} and its watermark does not '
            f"show which. The tag {obstacle} protects its old rows, so it was left alone.",
            remedy=Remedy.SINCE,
        )
    return Rewind("", cause)


def needed_start(basis: Basis, upstream: Upstream) -> str:
    """Return the first watermark that the repairs upstream have changed, if that is known."""
    return repairs.earliest(
        each.start if each.definition in upstream.holders else "" for each in basis.repaired
    )
