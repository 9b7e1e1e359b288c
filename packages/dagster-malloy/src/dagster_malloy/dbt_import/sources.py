"""dbt's sources that have tests or freshness, as Malloy sources with those checks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.manifest import Period
from dagster_malloy.dbt_import.project import Note, Output, Table, Topic
from dagster_malloy.dbt_import.tags import Tags, header
from dagster_malloy.engine.export.table_queries import malloy_string
from dagster_malloy.engine.graph.keys import plain_name
from malloy_core.vocabulary import identifier

_MINUTES = {"minute": 1, "hour": 60, "day": 1440}
_TIMES = ("date", "timestamp", "timestamptz")


def moving_sources(context: Context, notes: list[Note]) -> list[Table]:
    """Return the sources that are checked here. dbt checks those that only its models read."""
    tables = context.tables.values()
    readers: dict[str, set[bool]] = defaultdict(set)
    for table in tables:
        for id in table.node.depends_on.nodes:
            readers[id].add(table.is_ours)
    any_moves = any(table.is_ours for table in tables)
    sources = (table for table in tables if table.node.resource_type == "source" and any_moves)
    moving = []
    for table in (table for table in sources if readers[table.node.unique_id] != {False}):
        if cause := context.tainted.get(table.node.unique_id):
            notes.append(
                Note(Topic.LEFT_OUT, table.name, f"This source {cause}. It has no checks.")
            )
        elif (
            table.columns is None
            and context.relation_key(table.path)
            and not readers[table.node.unique_id]
        ):
            notes.append(
                Note(Topic.LEFT_OUT, table.name, "This source has no table and no reader.")
            )
        else:
            moving.append(table)
    return moving


def translate_sources(context: Context, drafts: Mapping[str, Draft]) -> Output:
    """Write a file for each of dbt's sources, with those of its tables that have a check."""
    output, texts = Output(), defaultdict[str, list[str]](list)
    for id, draft in drafts.items():
        table = context.tables[id]
        file = f"{table.folder}/{plain_name(table.node.source_name or '')}.malloy"
        texts[file] += _definitions(context, table, draft)
        output.notes.extend(draft.notes)
    output.files.update({file: "\n".join(own) for file, own in texts.items() if own})
    return output


def _definitions(context: Context, table: Table, draft: Draft) -> Iterator[str]:
    def source(name: str, tags: Tags, rows: str) -> str:
        above = header(table.node.description, tags, prefix="")
        connection = identifier(context.connection)
        return f"{above}source: {identifier(name)} is {connection}.{rows}\n"

    whole = f"table({malloy_string(table.path)})"
    if draft.tags:
        yield source(table.name, draft.tags, whole)
    if found := _freshness(context, table, draft):
        tags, select = found
        name = f"{table.name}_freshness" if draft.tags or select else table.name
        yield source(name, tags, f'sql("""\n  {select}\n""")' if select else whole)


def _freshness(context: Context, table: Table, draft: Draft) -> tuple[Tags, str] | None:
    """Return the tags, and the SQL of the times if they are not a column of the table."""
    node, adapter = table.node, context.adapter
    if not node.freshness:
        return None
    periods = {"warn": node.freshness.warn_after, "error": node.freshness.error_after}
    given = {level: period for level, period in periods.items() if period and _minutes(period)}
    if len(given) == 2 and _minutes(given["warn"]) > _minutes(given["error"]):
        del given["warn"]
    if not given:
        return None
    if table.columns is None:
        draft.note(Topic.LEFT_OUT, "Its freshness is left out, since it has no table to read.")
        return None
    limits = {level: f"{p.count} {p.period}{'s' * (p.count != 1)}" for level, p in given.items()}
    name = table.column_named(node.loaded_at_field or "")
    column = adapter.column_in(table.columns or (), name or "")
    select = ""
    if not (column and adapter.family(column) in _TIMES and not node.freshness.filter):
        query = re.sub(r"\{\{\s*this\s*\}\}", lambda _: table.path, node.loaded_at_query or "")
        value = f"({query.strip()})" if query else node.loaded_at_field
        is_text = column and adapter.family(column) not in _TIMES
        name = adapter.stored_name("loaded_at")
        select = f"select {f'cast({value} as timestamp)' if is_text else value} as loaded_at"
        select += "" if query else f" from {table.path}"
        select += f" where {node.freshness.filter}" if node.freshness.filter and not query else ""
        if not value or re.search(r'"""|\{', select):
            draft.note(Topic.LEFT_OUT, "Its freshness has no `loaded_at_field` in plain SQL.")
            return None
    text = (
        "Its freshness is checked in each build, and only warns, since `dbt build` does not fail "
        "on it. Remove `severity=warn` to fail at its `error` limit."
    )
    draft.note(Topic.DIFFERENT, text)
    return {"loaded_at": name, "freshness": limits, "severity": "warn", "blocking": False}, select


def _minutes(period: Period) -> int:
    return (period.count or 0) * _MINUTES.get(period.period or "", 0)
