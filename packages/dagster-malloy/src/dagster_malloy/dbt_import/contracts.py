"""dbt's contracts and constraints, as tags."""

from dagster_malloy.dbt_import.columns import one_or_several
from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.manifest import Constraint, Node
from dagster_malloy.dbt_import.names import spelled
from dagster_malloy.dbt_import.project import Table, Topic
from dagster_malloy.dbt_import.references import result_columns
from dagster_malloy.dbt_import.sql_text import as_subquery


def add_contract(context: Context, table: Table, draft: Draft) -> None:
    """Carry over an enforced contract. On a table, its constraints become checks."""
    node = table.node
    if not (node.config.contract and node.config.contract.enforced) or table.is_ephemeral:
        return
    stated = {
        table.column_named(column.in_sql) or column.name: column.data_type or ""
        for column in node.columns.values()
    }
    stored = {column.name: column.type for column in table.columns or ()}
    draft.tags["columns"] = stored if stored.keys() == stated.keys() else stated
    if node.config.materialized == "view":
        return
    _add_casts(context, table, draft)
    for column in node.columns.values():
        for constraint in column.constraints:
            _add_constraint(context, table, draft, constraint, [column.in_sql])
    for constraint in node.constraints:
        _add_constraint(context, table, draft, constraint, constraint.columns or [])


def _add_casts(context: Context, table: Table, draft: Draft) -> None:
    """dbt inserts the rows into a table of the stated types and order. Ours only compares."""
    adapter, wanted = context.adapter, draft.tags["columns"]
    given = {column.name: column.type for column in result_columns(context, table.node)}
    if list(given.items()) != list(wanted.items()):
        names = {name: spelled(adapter, name) for name in wanted}
        listed = ",\n    ".join(
            names[name]
            if given.get(name) == to
            else f"cast({names[name]} as {to}) as {names[name]}"
            for name, to in wanted.items()
        )
        rows = as_subquery(draft.sql, context.dialect)
        draft.sql = f"select\n    {listed}\nfrom {rows} as model_rows"


def _add_constraint(
    context: Context, table: Table, draft: Draft, constraint: Constraint, names: list[str]
) -> None:
    columns, kind = table.columns_named(names), constraint.type
    if kind == "check" and constraint.expression:
        stated = draft.tags.setdefault("assert", {})
        stated[f"constraint_{len(stated) + 1}"] = constraint.expression.strip()
    elif kind in ("not_null", "unique", "primary_key") and columns:
        for column in columns if kind != "unique" else ():
            draft.add("not_null", column)
        if kind != "not_null":
            draft.add("unique", one_or_several(columns))
    elif (
        kind == "foreign_key"
        and len(columns) == 1
        and (to := _referenced(context, constraint, table.node))
    ):
        draft.tags.setdefault("references", {})[columns[0]] = to
    else:
        draft.note(Topic.LEFT_OUT, f"Its `{kind}` constraint has no counterpart.")


def _referenced(context: Context, constraint: Constraint, node: Node) -> str | None:
    """`to` is a `ref`, until dbt compiles it into a table's name."""
    named = context.by_relation.get(context.relation_key(constraint.to or ""), [])
    found = named or filter(None, [context.input_named(node, constraint.to or "")])
    other = next((table for table in found if table.is_read_by_name), None)
    columns = other and other.columns_named(constraint.to_columns)
    return f"{other.name}.{columns[0]}" if other and columns else None
