"""Turns the names of tables in dbt's compiled SQL into those that a SQL model uses."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sqlglot import TokenType

from dagster_malloy.dbt_import.asset_keys import key_of
from dagster_malloy.dbt_import.context import Context
from dagster_malloy.dbt_import.manifest import Node
from dagster_malloy.dbt_import.names import spelled
from dagster_malloy.dbt_import.project import Table
from dagster_malloy.dbt_import.sql_text import (
    dotted_names,
    ephemeral_names,
    text_of,
    tidy,
    tokens_of,
    without_ctes,
)
from dagster_malloy.dbt_import.tables import short_path
from dagster_malloy.dbt_import.tags import Tags
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError
from malloy_core.project.graph import Edit, edited
from malloy_core.project.sql_blocks import dialects_for, parse, tables_in
from malloy_core.project.table_names import parse_table_name, quote_file


@dataclass(frozen=True, eq=False)
class _Mention:
    start: int
    end: int
    table: Table | None
    """Set if it can be read by its model's name."""
    path: str
    """Its table's name. An ephemeral model has none."""
    is_qualifier: bool


def translated(
    context: Context, node: Node, compiled: str, *, parses: bool = True
) -> tuple[str, Tags]:
    """Return a node's SQL, tidied, with each `ref` as a bare name where that is safe.

    If the SQL cannot be parsed, it comes with the tag `deps`, which lists all that it reads.
    Without `parses`, the caller knows that SQL of this form can be parsed.
    """
    tables, dialect = context.tables, context.dialect
    sql, ephemerals = compiled, dict[str, str]()
    if node.extra_ctes and all(c.id in tables and tables[c.id].is_ours for c in node.extra_ctes):
        ephemerals = ephemeral_names(node)
        sql = without_ctes(compiled, ephemerals, dialect)
    sql = tidy(sql, node.raw_code or "", dialect)
    mentions = list(_mentions(context, node, sql, ephemerals))
    hidden = _hidden(context, sql, mentions)
    if any(not each.path for each in hidden):
        sql = tidy(compiled, node.raw_code or "", dialect)  # It keeps dbt's CTEs.
        mentions = list(_mentions(context, node, sql, {}))
        hidden = _hidden(context, sql, mentions)
    result = edited(sql, [*_edits(context, mentions, hidden), *_files(context, sql)])
    if not parses or any(parse(result, each) for each in dialects_for(context.connection)):
        return result, {}
    named = (each.table for each in mentions if each.table)
    read = [*named, *(table for table in _all_inputs(context, node) if not table.is_ephemeral)]
    deps = (t.name if t.is_ours else "/".join(key_of(context, t)) for t in read)
    return result, {"deps": list(dict.fromkeys(deps))}


def result_columns(context: Context, node: Node) -> tuple[Column, ...]:
    """Return the columns of a node's compiled SQL, or none if dbt has not built its inputs."""
    sql = tidy(node.compiled_code or "", node.raw_code or "", context.dialect)
    # It then reads only tables, and does not name the target's database.
    paths = ((each.start, each.end, each.path) for each in _mentions(context, node, sql, {}))
    try:
        return context.adapter.describe_query(edited(sql, paths))
    except DatabaseError:
        return ()


def repeats_a_column(context: Context, node: Node) -> bool:
    """Tell whether two columns of a node's SQL have one name, as after `SELECT *` on a join."""
    names = [context.adapter.column_key(column.name) for column in result_columns(context, node)]
    return len(set(names)) < len(names)


def bare_name(context: Context, table: Table) -> str:
    """Return a model's name as SQL. Its case makes no difference."""
    bare = spelled(context.adapter, context.adapter.stored_name(table.name))
    return table.name if bare.casefold() == table.name.casefold() else bare


def _all_inputs(context: Context, node: Node) -> list[Table]:
    inner = (context.tables.get(cte.id) for cte in node.extra_ctes)
    nodes = [node, *(table.node for table in inner if table)]
    return [table for each in nodes for table in context.inputs_of(each)]


def _mentions(
    context: Context, node: Node, sql: str, ephemerals: dict[str, str]
) -> Iterator[_Mention]:
    inputs = {table.node.unique_id for table in _all_inputs(context, node)}
    for parts in dotted_names(sql, context.dialect):
        first = parts[0]
        if id := ephemerals.get(first.text):
            yield _Mention(first.start, first.end + 1, context.tables[id], "", bool(parts[1:]))
            continue
        for count, last in enumerate(parts[:3], 1):
            if "." not in (text := text_of(sql, first, last)):
                continue
            if len(key := context.relation_key(text)) != 3:
                continue
            known = context.by_relation.get(key, [])
            models = (table for table in known if table.is_read_by_name)
            table = next((t for t in models if t.node.unique_id in inputs), None)
            if known or key[:2] in context.schemas:
                path = short_path(
                    context.adapter, context.adapter.name_parts(text), context.database
                )
                own = next((each.path for each in known if each.is_ours), path)
                yield _Mention(first.start, last.end + 1, table, own, count < len(parts))
            break


def _edits(context: Context, mentions: list[_Mention], hidden: set[_Mention]) -> Iterator[Edit]:
    for each in mentions:
        table = None if each in hidden else each.table
        yield each.start, each.end, bare_name(context, table) if table else each.path


def _hidden(context: Context, sql: str, mentions: list[_Mention]) -> set[_Mention]:
    """Return the mentions at which a model's bare name would change the meaning of this SQL."""
    names = {each: each.table.name.casefold() for each in mentions if each.table}
    starts = {each.start for each in mentions}
    others = [p for p in dotted_names(sql, context.dialect) if p[0].start not in starts]
    qualifiers = {parts[0].text.casefold() for parts in others if parts[1:]}
    # `FROM shop.orders_v2` lets a column be `orders_v2.id`, whatever the model is called.
    aliases = {each: (each.table.node.alias or "").casefold() for each in names if each.table}
    hidden = {m for m in names if m.path and aliases[m] != names[m] and aliases[m] in qualifiers}
    if {*names.values()} & {parts[0].text.casefold() for parts in others}:  # A CTE may have it.
        edits, places, shift = list(_edits(context, mentions, hidden)), dict[int, _Mention](), 0
        for each, (start, end, text) in zip(mentions, edits, strict=True):
            places |= {start + shift: each} if each.table and not each.is_qualifier else {}
            shift += len(text) - (end - start)
        reads, _ = tables_in(edited(sql, edits), context.connection)
        hidden |= {places[start] for start in places.keys() - {read.span[0] for read in reads}}
    # A name before a column must stay that of its table.
    whole = {names[m] for m in hidden} & {names[m] for m in names if m.is_qualifier}
    return hidden | {each for each, name in names.items() if name in whole}


def _files(context: Context, sql: str) -> Iterator[Edit]:
    """DuckDB finds a file from dbt's folder, and the new project from its own."""
    root = context.folder.root
    for token in tokens_of(sql, context.dialect) if context.adapter.kind == "duckdb" else ():
        is_text = token.token_type is TokenType.STRING and len(token.text) < 256
        if is_text and (name := parse_table_name(token.text)).is_local_file and "." in token.text:
            path = Path(name.file or "")
            if not path.is_absolute() and "**" not in path.name and any(root.glob(str(path))):
                moved = Path(os.path.relpath(root / path, context.output)).as_posix()
                yield token.start, token.end + 1, quote_file(moved)
