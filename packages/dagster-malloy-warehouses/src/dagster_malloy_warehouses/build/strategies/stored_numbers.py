"""Keeps the type of a stored number column, when its query's type changes and the values fit."""

import re
from dataclasses import replace

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build.strategies import columns
from dagster_malloy_warehouses.build.strategies.base import NewRows
from dagster_malloy_warehouses.syntax import RESULT
from malloy_core.compile.types import Column, CompiledQuery

_DOUBLE_DIGITS = 15
_SNOWFLAKE_DECIMAL = re.compile(r"NUMBER\(38,(\d+)\)")
_SNOWFLAKE_QUOTIENT_SCALE = 12
FLOAT_NOISE = 1e-12
"""The part of a float that may be an error from adding, as in 0.1 + 0.2."""


def in_stored_types(
    adapter: Adapter,
    query: CompiledQuery,
    stored: columns.Columns,
    keys: tuple[str, ...],
    new: NewRows,
) -> NewRows:
    """Return the rows with the stored type for each column that can be written into that."""
    quotients = {adapter.column_key(field.name) for field in query.fields if field.divided}
    key_names = set(map(adapter.column_key, keys))

    def kept(column: Column) -> Column:
        name, old = adapter.column_key(column.name), adapter.column_in(stored, column.name)
        if not old or name in key_names or adapter.takes_values(old, column):
            return column
        if not (fits := _fit_condition(adapter, old, column, name in quotients)):
            return column
        misfits = adapter.count(f"{new.relation} AS {RESULT} WHERE NOT ({fits})")
        return column if misfits else old

    wanted = tuple(map(kept, new.spec.columns))
    recast = tuple(column for column in wanted if column not in new.spec.columns)
    return replace(new, spec=replace(new.spec, columns=wanted), recast=recast)


def _fit_condition(adapter: Adapter, old: Column, new: Column, is_quotient: bool) -> str | None:
    """Return the condition for a value that the old column keeps. A quotient is rounded already.

    These are the changes of type that a database makes by itself, as it inserts a value.
    """
    value = f"{RESULT}.{adapter.quote(new.name)}"
    exactly = adapter.unchanged_as_floats(value, old, new)
    if adapter.family(new) != "number":
        return exactly
    if old.type.lower() in adapter.double_types:
        by_places = (
            f"(ABS({value}) < 1e{_DOUBLE_DIGITS - places} AND {value} = ROUND({value}, {places}))"
            for places in range(0, _DOUBLE_DIGITS, 2)
        )
        return "TRUE" if is_quotient else exactly or " OR ".join(by_places)
    if not (decimal := _SNOWFLAKE_DECIMAL.fullmatch(old.type)):
        return None
    if is_quotient and int(decimal[1]) >= _SNOWFLAKE_QUOTIENT_SCALE:
        return "TRUE"
    noise = f"ABS({value}) * {FLOAT_NOISE}" if adapter.is_float(new) else "0"
    return f"ABS({value} - ROUND({value}, {decimal[1]})) <= {noise}"
