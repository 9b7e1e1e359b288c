"""Gives a seed's columns the types that its tag `column_types` names."""

from collections.abc import Mapping, Sequence

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.syntax import RESULT
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError, suggestion


def cast_rows(adapter: Adapter, types: Mapping[str, str], rows: str, of: Sequence[Column]) -> str:
    """Return a SELECT of a relation's rows, with some of its columns in other types."""
    if not (typed := {_named(adapter, of, name): type_ for name, type_ in types.items()}):
        return f"SELECT * FROM {rows}"
    names = {column: adapter.quote(column.name) for column in of}
    listed = (f"CAST({n} AS {typed[c]}) AS {n}" if c in typed else n for c, n in names.items())
    return f"SELECT {', '.join(listed)} FROM {rows} AS {RESULT}"


def require_whole_texts(
    adapter: Adapter, types: Mapping[str, str], rows: str, of: Sequence[Column]
) -> None:
    """Refuse a text that is too long for its type. A cast would cut it without a word."""
    for name, type_ in types.items():
        column = _named(adapter, of, name)
        if "(" in type_ and adapter.family(column) == adapter.family(Column(name, type_)) == "text":
            value = adapter.quote(column.name)
            cut = f"LENGTH(CAST({value} AS {type_})) < LENGTH(RTRIM({value}))"
            if count := adapter.count(f"{rows} AS {RESULT} WHERE {cut}"):
                raise DatabaseError(
                    f'"{name}" is too long for {type_} in {count} of the rows. Give it a wider '
                    "type in the tag column_types."
                )


def _named(adapter: Adapter, of: Sequence[Column], name: str) -> Column:
    if column := adapter.column_in(of, name):
        return column
    hint = suggestion(name, [column.name for column in of])
    raise DatabaseError(f'The tag column_types names "{name}", which is not in the result.{hint}')
