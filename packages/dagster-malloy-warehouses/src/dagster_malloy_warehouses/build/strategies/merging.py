"""Writes the latest rows of an incremental table, and records in its mark what that has changed."""

from msgspec import Struct
from msgspec.structs import replace

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build import repairs
from dagster_malloy_warehouses.build.eras import Eras, reaching
from dagster_malloy_warehouses.build.lags import Lag, Lags
from dagster_malloy_warehouses.build.mark import Mark
from dagster_malloy_warehouses.build.strategies import columns, watermark
from dagster_malloy_warehouses.build.strategies.base import Change, Written
from dagster_malloy_warehouses.build.strategies.overlap import Overlap, overlap


class Merge(Struct, frozen=True):
    """What the strategy has worked out."""

    latest: str
    """The condition for the stored rows from the start on."""
    moving: str
    """The watermark, if a key can follow a row from one of its values to another."""
    top: watermark.Watermark | None
    is_repair: bool
    is_complete: bool
    """The table has been shown to hold nothing that its source has dropped."""
    eras: Eras
    """Those that it has if a repair cannot replace every row."""


def merge(adapter: Adapter, plan: Merge, change: Change) -> Written:
    """Replace the stored rows from the start on or, with a key, those that the new rows match."""
    new, basis, mark = change.new, change.basis, change.partial_mark
    inside, count = plan.latest, new.count or 0
    found, key = Overlap(), new.key
    if key and (count or new.gone):
        key = adapter.pruned_key(new.spec, key, new.relation, new.gone, inside)
        found = overlap(adapter, basis, new, key, adapter.column_in(basis.columns, plan.moving))
    if key:
        counts = {"added": found.added, "changed": found.changed, "removed": found.removed}
        growth = found.added - found.removed
    else:
        replaced = adapter.count(adapter.rows_where(basis.target, inside))
        counts, growth = {"written": count, "replaced": replaced}, count - replaced

    mark = _with_moves(plan, change, mark, found)
    if plan.is_repair and key:
        mark = _with_leftovers(adapter, plan, change, mark)
    if plan.is_complete:
        mark = replace(mark, rebuilt=basis.began)
    before = basis.mark.rows if basis.mark else None
    ran: list[str] = []
    counted = replace(mark, rows=None if before is None else before + growth)
    with columns.changing(adapter, change, counted, ran) as spec:
        if key and (count or new.gone):
            ran += adapter.merge_rows(spec, new.relation, key, new.gone)
        elif count or growth:
            ran += adapter.replace_rows(spec, new.relation, inside)
    return Written(ran, counted, whole=False, counts=counts)


def _with_moves(plan: Merge, change: Change, mark: Mark, found: Overlap) -> Mark:
    """Record the oldest row that the run changes, for readers that go by periods."""
    stored, top, lowest = change.now.mark, plan.top, found.lowest
    moved = stored.lags.moved if stored and stored.lags else Lag()
    if plan.is_repair:  # Its readers go back once, and not in every run from now on.
        last = mark.repairs[-1]
        start = repairs.earliest([last.start, *map(repairs.as_text, lowest)])
        mark = replace(mark, repairs=(*mark.repairs[:-1], replace(last, start=start)))
    elif top is not None:
        for value in lowest:
            moved |= watermark.distance(top, value)
    if mark.eras and lowest and change.new.count:  # A key's new row may lie before the start.
        mark = replace(mark, eras=reaching(mark.eras, repairs.as_text(lowest[-1])))
    lags = (mark.lags or Lags()) | Lags(moved=moved)
    return replace(mark, lags=None if lags == Lags() else lags)


def _with_leftovers(adapter: Adapter, plan: Merge, change: Change, mark: Mark) -> Mark:
    """A repair cannot mend a row that the source has dropped, so the table may stay mixed."""
    left = f"{plan.latest} AND {change.new.untouched(adapter)}"
    if not (count := adapter.count(adapter.rows_where(change.basis.target, left))):
        return mark
    adapter.notes.append(
        f"The repair left {count:,} of the stored rows as they were, since the query no longer "
        "gives their keys. If they are wrong, delete them and repair again."
    )
    return replace(mark, eras=plan.eras, mixed=bool(plan.eras))
