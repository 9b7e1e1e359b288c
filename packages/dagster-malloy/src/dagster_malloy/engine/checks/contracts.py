"""Refuses a build whose columns are not those that its tags name."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.rules import tagged_rules
from dagster_malloy.engine.targets import StoredTables
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.build.pipeline import result_columns
from malloy_core.compile.types import Column, Field
from malloy_core.dialects import sqlglot_dialect
from malloy_core.errors import ModelError, suggestion
from malloy_core.project.graph import Node

_MALLOY_TYPES = {
    "string",
    "number",
    "boolean",
    "date",
    "timestamp",
    "timestamptz",
    "json",
    "record",
}


def require_declared_columns(context: Context, model: Model, query: BoundQuery | None) -> None:
    """Refuse a result that breaks its contract, or lacks a column that a declared check names.

    A source that stores nothing has no `query`.
    """
    node = model.node
    if query and model.tags.columns and (faults := list(_breaches(context, model, query))):
        listed = "".join(f"\n  {fault}" for fault in faults)
        message = f'"{node.title}" breaks its contract, so nothing was published:{listed}\n'
        raise ModelError([node.problem(message + "Change the query, or its `columns` tag.")])
    known = {field.name.casefold(): field.name for field in query.query.fields} if query else {}
    if name := next((n for n in model.tags.descriptions if n.casefold() not in known), None):
        hint = suggestion(name, known.values())
        message = f'"descriptions" names the column "{name}", which "{node.title}" lacks.{hint}'
        raise ModelError([node.problem(message)])
    if not (rules := list(tagged_rules(node.definition))):
        return
    if query and node.definition.kind != "source":
        fields = query.query.fields
    else:
        fields = context.runner.fields(node, StoredTables(context.resolver))
    for rule in rules:
        for name in rule.columns:
            require_column(node, rule.name, name, fields)


def require_column(node: Node, check: str, name: str, fields: Sequence[Field]) -> None:
    """Refuse a name that is not among a definition's fields. With none known, Malloy will."""
    names = [field.name for field in fields]
    if names and name not in names:
        hint = suggestion(name, names) or f" It has: {', '.join(names[:30])}."
        message = f'The check {check} needs the column "{name}", which "{node.title}" lacks.{hint}'
        raise ModelError([node.problem(message)])


def _breaches(context: Context, model: Model, query: BoundQuery) -> Iterator[str]:
    contract, fields, adapter = model.tags.columns, query.query.fields, query.adapter
    if not fields or any(field.type == "unknown" for field in fields):
        yield "malloy-cli does not tell the columns' types. Give this connection a database."
        return
    if model.target:
        adapter = context.runner.connections.adapter(model.node.connection or "")
    found = {field.name: (column, field) for column, field in _stored_in(adapter, query) if field}
    extra = [name for name in found if name not in contract]
    for name, wanted in contract.items():
        if name not in found:
            yield f'"{name}" is missing.{suggestion(name, extra)}'
        elif not _has_type(*found[name], wanted, adapter.dialect):
            column, field = found[name]
            yield f'"{name}" is {column.type} (in Malloy, {_malloy_type(field)}), not {wanted}.'
    yield from (f'"{name}" is not in the contract.' for name in extra)


def _stored_in(adapter: Adapter, query: BoundQuery) -> Sequence[tuple[Column, Field | None]]:
    """Return a result's columns. Those of a seed have the types of the database that stores it."""
    if adapter is query.adapter:
        return adapter.with_fields(query.typed().query)
    columns = {c.name: c for c in result_columns(adapter, query.adapter, query.query)}
    stored = ((columns[field.name], field) for field in query.query.fields)
    return [(c, replace(f, type="string") if adapter.family(c) == "text" else f) for c, f in stored]


def _malloy_type(field: Field) -> str:
    return field.type + "[]" * field.dimensions


def _has_type(column: Column, field: Field, wanted: str, dialect: str) -> bool:
    wanted = wanted.strip()
    if wanted.lower() == "json" and field.type == "sql native":  # To Malloy, on most databases.
        return column.type.lower() in ("json", "jsonb")
    if wanted.lower().rstrip("[]") in _MALLOY_TYPES:
        return wanted.lower() == _malloy_type(field)
    if wanted.lower() == column.type.lower():
        return True
    from sqlglot import exp
    from sqlglot.errors import SqlglotError

    dialect = sqlglot_dialect(dialect)
    try:
        asked, actual = (exp.DataType.build(text, dialect) for text in (wanted, column.type))
    except SqlglotError:
        return False  # A name that sqlglot does not know has no other spelling.
    # `varchar` or `decimal` alone stands for any length or precision.
    exact = "(" in wanted or asked.args.get("nested")
    return bool(asked == actual if exact else asked.this == actual.this)
