"""What must hold for the keys and watermarks of new rows."""

from dagster_malloy_warehouses.adapter import Adapter, MergeKey
from dagster_malloy_warehouses.build.strategies.columns import Columns
from dagster_malloy_warehouses.samples import row_line
from dagster_malloy_warehouses.syntax import RESULT, subquery
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError

_ONE_ROW = "Add columns to merge_key, or keep one row for each key."
_SHOWN_ROWS = 6
_SHOWN_CHARACTERS = 300


def count_with_key(adapter: Adapter, rows: str, columns: Columns) -> tuple[int, MergeKey]:
    """Return how many rows a relation has, and the key that matches them by these columns."""
    counts = "".join(f", COUNT({adapter.quote(column.name)})" for column in columns)
    [(total, *filled)] = adapter.execute(f"SELECT COUNT(*){counts} FROM {rows} AS {RESULT}")
    nullable = (column for column, count in zip(columns, filled, strict=True) if count < total)
    return int(total), MergeKey(tuple(columns), frozenset(nullable))


def require_unique(
    adapter: Adapter, rows: str, columns: Columns, what: str, remedy: str = _ONE_ROW
) -> tuple[int, MergeKey]:
    """Do as `count_with_key`, but raise if two rows have the same key. `what` names the rows."""
    total, key = count_with_key(adapter, rows, columns)
    # `repeats` is the quicker test, but it passes over nulls.
    if key.nullable or (columns and adapter.execute(f"{adapter.repeats(rows, columns)}\nLIMIT 1")):
        names = adapter.listed(columns)
        repeated = subquery(
            f"SELECT {names} FROM {rows} AS {RESULT} GROUP BY {names} HAVING COUNT(*) > 1"
        )
        if count := adapter.count(f"{repeated} AS {RESULT}"):
            among = adapter.has_key_in(MergeKey(tuple(columns), frozenset(columns)), repeated)
            listed = ", ".join(f'"{column.name}"' for column in columns)
            raise DatabaseError(
                f"{what} has duplicate keys: {count} of the values of {listed} are in more "
                f"than one row. {remedy}{shown(adapter, rows, among, columns)}"
            )
    return total, key


def require_watermarks(
    adapter: Adapter, rows: str, column: Column, what: str, inside: str, start: object
) -> None:
    """Refuse rows whose watermark is null, or is not `inside` the run that has this start."""
    null, early = f"{adapter.quote(column.name)} IS NULL", f"NOT ({inside})"
    counts = (f"COUNT(CASE WHEN {test} THEN 1 END)" for test in (null, early))
    [(nulls, before)] = adapter.execute(f"SELECT {', '.join(counts)} FROM {rows} AS {RESULT}")
    if nulls:
        raise DatabaseError(
            f'{what} has a null watermark "{column.name}" in {nulls} of its rows, which no run '
            "would find again. Give them a value with `??`, or leave them out."
            + shown(adapter, rows, null)
        )
    if before:
        raise DatabaseError(
            f"The query filters on $WATERMARK, yet {before} of its rows lie before the start, "
            f"{start}, so it may produce partial aggregates. Filter on the column that the "
            "watermark comes from, in the same time zone, or remove the filter."
            + shown(adapter, rows, early)
        )


def shown(adapter: Adapter, rows: str, condition: str, order: Columns = ()) -> str:
    """Return the first rows of a relation that meet a condition, as lines to end a message with."""
    query = CompiledQuery(
        f"SELECT * FROM {rows} AS {RESULT} WHERE {condition}",
        connection="",
        fields=(),
        order_by=tuple((column.name, "asc") for column in order),
    )
    sample = adapter.sample(query, _SHOWN_ROWS)
    lines = [row_line(row.items(), _SHOWN_CHARACTERS) for row in sample.rows]
    if more := sample.total - len(lines):
        lines.append(f"and {more} more")
    return "".join(f"\n  {line}" for line in lines)
