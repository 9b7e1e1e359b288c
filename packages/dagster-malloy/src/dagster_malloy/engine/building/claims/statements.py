"""The SQL that looks for the rows which make a claim false."""

from collections.abc import Callable, Sequence

from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.syntax import RESULT, select_from, subquery
from malloy_core.compile.claims import Claim, Rows
from malloy_core.compile.types import Column, CompiledQuery, Field

RunRows = Callable[[Rows], tuple[str, tuple[Column, ...]]]
"""Returns the SELECT of those rows that a run needs, and its columns."""


def faults(adapter: Adapter, claim: Claim, run_rows: RunRows) -> CompiledQuery:
    """Return the query for each of the claim's values that goes with several rows of the source.

    Only the rows that the run keeps count. A primary key that is null is listed too.
    """
    kept, columns = run_rows(claim.kept)
    own, _ = run_rows(claim.own)
    by_name = {adapter.column_key(column.name): column for column in columns}
    values = [f"_value{index}" for index in range(len(claim.labels))]
    compared = [name for name in map(str.lower, by_name) if name.startswith("_own")]

    def comparable(name: str) -> str:
        value = f"{RESULT}.{adapter.quote(name)}"
        if name in compared[: claim.key_count]:  # A cast would keep an index from being used.
            return value
        return adapter.comparable(by_name[adapter.column_key(name)], value)

    def listed(names: Sequence[str]) -> str:
        return ", ".join(f"{comparable(name)} AS {adapter.quote(name)}" for name in names)

    def agrees(index: int, name: str) -> str:
        equal = f"_kept.{name} = _all.{name}"
        is_key = index < claim.key_count
        return equal if is_key else f"({equal} OR (_kept.{name} IS NULL AND _all.{name} IS NULL))"

    groups = [f"_kept.{adapter.quote(name)}" for name in values]
    on = " AND ".join(agrees(*each) for each in enumerate(map(adapter.quote, compared)))
    sql = (
        f"SELECT {', '.join([*groups, 'COUNT(*)'])} AS {adapter.quote('_rows')}\n"
        f"FROM {subquery(select_from(kept, f'DISTINCT {listed([*values, *compared])}'))} AS _kept\n"
        f"{'LEFT ' * bool(claim.nullable and claim.key_count)}JOIN "
        f"{subquery(select_from(own, listed(compared)))} AS _all ON {on}\n"
        + (f"GROUP BY {', '.join(groups)} " if groups else "")
        + "HAVING COUNT(*) > 1"
        + (f" OR COUNT({groups[0]}) = 0" if claim.nullable else "")
    )
    fields = tuple(Field(name, "unknown") for name in [*values, "_rows"])
    return CompiledQuery(sql, claim.connection, fields, order_by=(("_rows", "desc"),))
