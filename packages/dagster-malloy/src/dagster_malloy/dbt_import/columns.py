"""The columns that dbt's settings name."""

from sqlglot import exp

from dagster_malloy.dbt_import.context import Context
from dagster_malloy.dbt_import.manifest import listed
from dagster_malloy.dbt_import.project import Table
from malloy_core.project.sql_blocks import parse

_JOINS_VALUES = (
    *(exp.Column, exp.Identifier, exp.Literal, exp.Paren, exp.Tuple, exp.DPipe, exp.Concat),
    *(exp.ConcatWs, exp.MD5, exp.Coalesce, exp.Cast, exp.DataType, exp.DataTypeParam),
)


def key_columns(context: Context, table: Table) -> list[str]:
    """Return the columns of `unique_key`, which may join several into one text. Or none."""
    names: list[str] = []
    for part in listed(table.node.config.unique_key):
        if table.column_named(part):
            names.append(part)
            continue
        query = parse(f"SELECT {part}", context.dialect)
        terms = [term for each in query.selects for term in each.walk(bfs=False)] if query else []
        casts = (term.to for term in terms if isinstance(term, exp.Cast))
        # A cast to a date, for one, makes the same key of different values.
        keeps_apart = all(to.is_type(*exp.DataType.TEXT_TYPES) for to in casts)
        if not (terms and keeps_apart and all(isinstance(t, _JOINS_VALUES) for t in terms)):
            return []
        names += (term.this.sql() for term in terms if isinstance(term, exp.Column))
    return list(dict.fromkeys(table.columns_named(names)))


def one_or_several(names: list[str]) -> str | list[str]:
    """Return columns as a tag's value."""
    return names[0] if len(names) == 1 else names
