"""The SQL of a model that queries the database only under `dbt run`.

Under `dbt compile` such a model writes a placeholder, such as a month of days in place of all.
The SQL that dbt last ran is then the better one.
"""

from collections.abc import Iterator

from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.incremental import has_later_text
from dagster_malloy.dbt_import.project import Table
from dagster_malloy.dbt_import.secrets import has_password
from dagster_malloy.dbt_import.sql_text import (
    created_from,
    cte_places,
    ephemeral_names,
    fixed_texts,
    squeezed,
    tokens_of,
    without_ctes,
)


def built_with(context: Context, table: Table, draft: Draft) -> str:
    """Return the SQL to import a model from."""
    node, compiled = table.node, table.node.compiled_code or ""
    reach = context.reaches[node.unique_id]
    if not (
        (reach.asks_for_command and reach.frozen_values) or "flags.WHICH" in (node.raw_code or "")
    ):
        return compiled
    if ran := next((sql for sql in _ran(context, table) if _is_current(context, table, sql)), None):
        return ran
    draft.reviews.append(
        "has the SQL that it writes under `dbt compile`, and `dbt run` gets other SQL. Run it in "
        "dbt with `--full-refresh`, compile, and import again"
    )
    return compiled


def _ran(context: Context, table: Table) -> Iterator[str]:
    """Yield what dbt ran for a model. An ephemeral one is a CTE in the SQL of its readers."""
    dialect = context.dialect
    if not table.is_ephemeral:
        yield created_from(context.folder.last_run(table.node), dialect)
    for reader in context.tables.values() if table.is_ephemeral else ():
        if names := [
            n for n, id in ephemeral_names(reader.node).items() if id == table.node.unique_id
        ]:
            tokens = tokens_of(sql := context.folder.last_run(reader.node), dialect)
            for first, last in cte_places(sql, names, dialect):
                yield sql[tokens[first + 2].end + 1 : tokens[last].start]


def _is_current(context: Context, table: Table, sql: str) -> bool:
    """Tell whether SQL is of a whole build, from today's template and in the compiled target."""
    node = table.node
    text = squeezed(without_ctes(sql, ephemeral_names(node), context.dialect))
    names = [each.node.relation_name or "" for each in context.inputs_of(node)]
    read = (squeezed(name) for name in names if name in (node.compiled_code or ""))
    is_same = all(part in text for part in (*fixed_texts(node.raw_code or ""), *read))
    is_later = has_later_text(node, sql) or (node.relation_name and node.relation_name in sql)
    return bool(text and is_same and not is_later and not has_password(sql))
