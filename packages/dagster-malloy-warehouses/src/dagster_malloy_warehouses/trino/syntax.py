"""Trino's SQL for names and values."""

from collections.abc import Mapping
from typing import Any, ClassVar

from dagster_malloy_warehouses.inline_rows import InlineRows
from dagster_malloy_warehouses.samples import SAMPLE_CHARACTERS, SAMPLE_ITEMS
from dagster_malloy_warehouses.syntax import RESULT, Syntax
from dagster_malloy_warehouses.trino import types
from malloy_core.compile.types import Column, Field


class TrinoSyntax(Syntax):
    """Every name is in lower case, and a nest is an array of rows."""

    dialect = "trino"
    kind = "trino"
    folds_names = "lower"
    case_sensitive = False
    sum_types: ClassVar = {"bigint": "decimal(38,0)"}
    timestamp_type = "timestamp(6)"
    adds_if_missing = True
    load_types: ClassVar = {
        **Syntax.load_types,
        "int16": "integer",
        "binary": "varbinary",
        "time64[us]": "time(6)",
        "timestamp[us]": "timestamp(6)",
        "timestamp[us, tz=UTC]": "timestamp(6) with time zone",
    }

    def stored_name(self, name: str) -> str:
        return name.lower()  # Even between quotes.

    def column_key(self, name: str) -> str:
        return name.lower()

    def name_parts(self, path: str) -> list[str]:
        return [part.lower() for part in super().name_parts(path)]

    def can_widen(self, stored: Column, new: Column) -> bool:
        return self.extends(new, stored) and types.evolves(stored, new)

    def unchanged_as_floats(self, value: str, stored: Column, new: Column) -> str | None:
        old, members = self.members(stored), self.members(new)
        # Trino matches a row's members by place.
        if not stored.fields or [*map(self.column_key, old)] != [*map(self.column_key, members)]:
            return None
        for was, now in zip(old.values(), members.values(), strict=True):
            if was.type != now.type and (was.type, self.family(now)) != ("double", "number"):
                return None
        back = f"TRY_CAST(CAST({value} AS {stored.type}) AS {new.type})"
        return f"{back} IS NOT DISTINCT FROM {value}"

    def as_wider(self, value: str, stored: Column, new: Column) -> str:
        if stored.dimensions or not stored.fields:
            return super().as_wider(value, stored, new)
        pairs = enumerate(zip(stored.fields, new.fields, strict=False), 1)
        members = [self.as_wider(f"{value}[{place}]", *pair) for place, pair in pairs]
        members += ["NULL"] * (len(new.fields) - len(members))
        return f"IF({value} IS NOT NULL, CAST(ROW({', '.join(members)}) AS {new.type}))"

    def shorten(self, column: Column, field: Field | None) -> str:
        name = self.quote(column.name)
        if column.dimensions:
            return f"slice({name}, 1, {SAMPLE_ITEMS + 1})"
        if self.family(column) == "text":
            return f"substr({name}, 1, {SAMPLE_CHARACTERS + 1})"
        if self.family(column) == "timestamptz":
            return f"at_timezone({name}, 'UTC')"
        return f"CAST({name} AS varchar)" if column.type.startswith("interval year") else name

    def as_text(self, column: Column, value: str) -> str:
        # Trino casts no array or row to text, and only some of their values to JSON.
        sql, type_ = types.converted(value, types.of_column(column), types.as_text)
        return f"json_format(CAST({sql} AS json))" if type_.parts else sql

    def row_checksum(self, columns: tuple[Column, ...]) -> str:
        # The checksum of a row is linear, so two rows could swap a value unseen. Hash it first.
        texts = (self.as_text(each, f"{RESULT}.{self.quote(each.name)}") for each in columns)
        row = f"json_format(CAST(ROW({', '.join(texts)}) AS json))"
        return f"COUNT(*), to_hex(checksum(md5(to_utf8({row}))))"

    def decode(self, value: Any, column: Column, field: Field | None) -> Any:
        if not column.fields or value is None:
            return value
        if isinstance(value, list):
            return [self.decode(item, column, None) for item in value]
        members = zip(column.fields, value, strict=True)
        return {member.name: self.decode(item, member, None) for member, item in members}


class TrinoRows(InlineRows):
    """A cast of a text to JSON would give a JSON string, so the text is parsed."""

    types: ClassVar[Mapping[str, str]] = {
        **InlineRows.types,
        "string": "varchar",
        "float": "double",
        "decimal": "decimal({},{})",
        "timestamp": "timestamp(6)",
        "timestamptz": "timestamp(6) with time zone",
        "json": "json",
    }
    list_type = "array({})"
    record_type = "row({})"
    json_value = "json_parse({text})"
