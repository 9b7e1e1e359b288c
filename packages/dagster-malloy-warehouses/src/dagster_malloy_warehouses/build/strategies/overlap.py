"""Compares the new rows of a merge with the stored ones that have the same keys."""

from msgspec import Struct

from dagster_malloy_warehouses.adapter import Adapter, MergeKey
from dagster_malloy_warehouses.build.strategies import columns
from dagster_malloy_warehouses.build.strategies.base import Basis, NewRows
from dagster_malloy_warehouses.build.strategies.watermark import Watermark, is_watermark
from dagster_malloy_warehouses.syntax import RESULT
from malloy_core.compile.types import Column

_FEW_ROWS = 10_000
"""Without statistics, Postgres takes a few rows for thousands, and scans the whole stored table."""


class Overlap(Struct, frozen=True):
    """What a merge by key is about to do."""

    added: int = 0
    changed: int = 0
    removed: int = 0
    lowest: tuple[Watermark, ...] = ()
    """If asked for, the lowest watermarks of the new rows, and of those that go."""


def overlap(
    adapter: Adapter, basis: Basis, new: NewRows, key: MergeKey, watermark: Column | None
) -> Overlap:
    """Count with one lookup of the new keys, and one of those that are gone."""
    if (new.count or 0) < _FEW_ROWS:
        adapter.analyze(new.relation)
    target, wanted = basis.target, columns.after(adapter, basis.columns, new.spec.columns, ())
    at = adapter.quote(watermark.name) if watermark else ""
    # Only this condition keeps such a database from billing every partition.
    near = adapter.has_key_in(key, new.relation) if adapter.bills_bytes else "TRUE"
    old, fresh = (
        [f"{side}.{adapter.quote(column.name)}" for column in key.columns]
        for side in ("_old", "_new")
    )
    differs = " OR ".join(_differs(adapter, column) for column in wanted)
    [(matched, changed, *lowest)] = adapter.execute(
        f"SELECT COUNT(*), COUNT(CASE WHEN {differs} THEN 1 END){f', MIN(_old.{at})' * bool(at)}\n"
        f"FROM (SELECT {columns.as_changed(adapter, wanted, basis.columns)}"
        f" FROM {adapter.rows_where(target, near)}) AS _old\n"
        f"JOIN (SELECT {columns.aligned(adapter, wanted, new.spec.columns)}"
        f" FROM {adapter.may_be_stored(target, new.relation, key)} AS {RESULT}) AS _new"
        f" ON {adapter.same_key(key, old, fresh)}"
    )
    removed = 0
    if new.gone:
        gone = adapter.rows_where(target, adapter.has_key_in(key, new.gone))
        [(removed, *more)] = adapter.execute(
            f"SELECT COUNT(*){f', MIN({at})' * bool(at)} FROM {gone}"
        )
        lowest += more
    if at:
        lowest += adapter.execute(f"SELECT MIN({at}) FROM {new.relation}")[0]
    found = tuple(filter(is_watermark, lowest))
    return Overlap((new.count or 0) - int(matched), int(changed), int(removed), found)


def _differs(adapter: Adapter, column: Column) -> str:
    values = [f"{side}.{adapter.quote(column.name)}" for side in ("_old", "_new")]
    if not adapter.is_float(column):
        return adapter.differs(column, *values)
    values = [f"CAST({value} AS {column.type})" for value in values]  # The new may be a decimal.
    # The last digits of a sum depend on the order in which it was added.
    rounded = adapter.differs(column, *map(adapter.significant, values))
    return f"({adapter.differs(column, *values)} AND {rounded})"
