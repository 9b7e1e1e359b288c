"""Postgres's SQL for values and types."""

from collections.abc import Sequence
from typing import ClassVar

from dagster_malloy_warehouses.samples import SAMPLE_ITEMS
from dagster_malloy_warehouses.syntax import RESULT, Syntax
from malloy_core.compile.types import Column, Field


class PostgresSyntax(Syntax):
    """Compares and samples values exactly, whatever their type or collation."""

    dialect = "postgres"
    kind = "postgres"
    max_name_bytes = 63
    text_type = "TEXT"
    load_types: ClassVar = {**Syntax.load_types, "binary": "BYTEA", "duration[us]": "INTERVAL"}

    def as_wider(self, value: str, stored: Column, new: Column) -> str:
        # By way of text, a real's 0.1 stays 0.1 and does not become 0.10000000149.
        value = f"CAST({value} AS TEXT)" if self.is_float(stored) else value
        return super().as_wider(value, stored, new)

    def unchanged_as_floats(self, value: str, stored: Column, new: Column) -> str | None:
        if stored.type not in self.double_types or self.family(new) != "number":
            return None
        return f"CAST(CAST(CAST({value} AS {stored.type}) AS TEXT) AS NUMERIC) = {value}"

    def _never_null(self, column: Column, value: str) -> str:
        if column.type == "citext":  # As text, it would mind case.
            return f"COALESCE({value}, '')"
        return super()._never_null(column, value)

    def repeats(self, relation: str, columns: Sequence[Column]) -> str:
        if not is_one_integer(columns):
            return super().repeats(relation, columns)
        # Postgres sorts the bare numbers for this, in a third of the time that it takes to group.
        key = f"{RESULT}.{self.quote(columns[0].name)}"
        return (
            f"SELECT COUNT(*) AS row_count FROM {relation} AS {RESULT}\n"
            f"HAVING COUNT(DISTINCT {key}) < COUNT({key})"
        )

    def differs(self, column: Column, left: str, right: str) -> str:
        # json and point have no `=`, and that of citext or a collation may ignore case.
        if self.family(column) in (None, "text") and column.type != "jsonb":
            left, right = (f'CAST({value} AS TEXT) COLLATE "C"' for value in (left, right))
        return super().differs(column, left, right)

    def comparable(self, column: Column, value: str) -> str:
        # As text, 1.0 and 1.00 in a nest would differ.
        return value if column.type == "jsonb" else super().comparable(column, value)

    def planned_whole(self, select: str) -> str:
        # Postgres expects most rows to differ, so for the first few it would choose a nested loop.
        # If only a few differ, that pairs every row with every other.
        return f"{select}\nOFFSET 0"

    def row_checksum(self, columns: tuple[Column, ...]) -> str:
        row = f"ROW({', '.join(self.quote(column.name) for column in columns)})"
        return f'SUM(hashtextextended(CAST({row} AS TEXT) COLLATE "C", 0))'

    def shorten(self, column: Column, field: Field | None) -> str:
        name = self.quote(column.name)
        if column.dimensions:
            return f"{name}[:{SAMPLE_ITEMS + 1}]"
        if column.type == "jsonb":
            first = f"jsonb_path_query_array({name}, '$[0 to {SAMPLE_ITEMS}]')"
            return f"CASE jsonb_typeof({name}) WHEN 'array' THEN {first} ELSE {name} END"
        return super().shorten(column, field)


def is_one_integer(columns: Sequence[Column]) -> bool:
    return len(columns) == 1 and columns[0].type in ("smallint", "integer", "bigint")
