"""The Malloy that reads a stored model's table, with the docs and tags of its query."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Model
from dagster_malloy_warehouses.build.strategies.snapshot import period_of
from malloy_core.compile.linker import quote_name
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import MalloyError
from malloy_core.project.graph import Node


class TableQuery(Struct, frozen=True):
    """What takes the place of the expression that a table stores."""

    text: str
    primary_key: str | None
    """The key that Malloy infers for the original query, and not for a `select:`."""


def table_query(context: Context, model: Model, query: CompiledQuery, relation: str) -> TableQuery:
    """Return a query on the table that has the fields of the model's own."""
    connection, adapter = model.node.connection or "", context.resolver.adapter_of(model)
    columns = context.runner.connections.describe_table(connection, relation)

    def stored(name: str) -> Column:
        if column := adapter.column_in(columns, name):
            return column
        raise MalloyError(
            f'{model.node.place}: The table of "{model.node.title}" has no column "{name}". '
            "Build it again, and then export."
        )

    lines = [f"timezone: {malloy_string(query.timezone)}"] if query.timezone else []
    if period := period_of(context.resolver.mark(model)):
        lines.append(f"where: {quote_name(stored(period[1]).name)} is null")
    lines.append("select:")
    for field in query.fields:
        name, column = quote_name(field.name), quote_name(stored(field.name).name)
        item = name if name == column else f"{name} is {column}"
        lines += (f"  {line}" for line in (*_notes(field.doc, field.tags), item))
    is_query = model.node.definition.kind != "source"
    if is_query and query.order_by:
        lines.append(f"order_by: {', '.join(f'{quote_name(n)} {to}' for n, to in query.order_by)}")
    body = "".join(f"  {line}\n" for line in lines)
    notes = "".join(f"\n{line}\n" for line in _notes("", query.tags if is_query else {}))
    table = f"{quote_name(connection)}.table({malloy_string(relation)})"
    key = query.keys[0] if len(query.keys) == 1 else None
    return TableQuery(f"{notes}{table} -> {{\n{body}}}", key)


def as_definition(node: Node, table: TableQuery) -> str:
    """Return the Malloy file that stands for a SQL model."""
    notes = "".join(f"{line}\n" for line in _notes(node.definition.doc, {}))
    return f"{notes}query: {quote_name(node.name)} is {table.text}\n"


def malloy_string(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _notes(doc: str, tags: Mapping[str, Any]) -> Iterator[str]:
    yield from (f'#" {line}'.rstrip() for line in doc.splitlines())
    if tags:
        yield f"# {_properties(tags)}"


def _properties(tags: Mapping[str, Any]) -> str:
    def written(name: str, value: Any) -> str:
        name = name if name.isascii() and name.isidentifier() else quote_name(name)
        if isinstance(value, bool):
            return name if value else f"-{name}"
        has_value = not isinstance(value, Mapping) or "=" in value
        return f"{name}{'=' if has_value else ' '}{_value(value)}"

    return " ".join(written(name, value) for name, value in tags.items() if name != "=")


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        own = f"{_value(value['='])} " if "=" in value else ""
        return f"{own}{{ {_properties(value)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return f"@{value}".lower() if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
