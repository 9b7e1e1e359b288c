"""What compiled SQL reads and depends on, worked out from its placeholders and SQL blocks."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from malloy_core.cache import digest
from malloy_core.compile.bindings import Bindings, local_file
from malloy_core.compile.placeholders import Placeholder, substitute, tokens_in
from malloy_core.compile.types import (
    CompiledQuery,
    FileInput,
    Grouping,
    Input,
    StoredInput,
    TableInput,
    WatermarkOrigin,
)
from malloy_core.compile.use_tracing import with_origins
from malloy_core.project.table_names import parse_table_name

_EMBEDDED_QUERY = re.compile(r"\(SELECT 'embedded \d+'\)")
"""How the bridge writes `%{ … }` in a SQL block."""


def analyze(bindings: Bindings, reply: dict[str, Any], traces_sql: bool = False) -> CompiledQuery:
    """Return the bridge's query with its lineage and fingerprint. The placeholders stay."""
    query = msgspec.convert(reply["query"], CompiledQuery)
    dialect = bindings.workspace.dialect(query.connection)
    code: object = substitute(query.sql, bindings.placeholders, lambda p, _: _neutral(bindings, p))
    volatile, unknown_reads = query.volatile, False
    functions, calls = set[str](), set[str]()
    if reply.get("blocks") or reply.get("fragments"):
        from malloy_core.project import sql_blocks

        blocks = [bindings.as_typed(block) for block, *_ in reply["blocks"]]
        fragments = [f"SELECT {fragment}" for fragment in reply["fragments"]]
        volatile |= any(sql_blocks.is_volatile(sql, dialect) for sql in blocks + fragments)
        # A table that only `sql_number(…)` or the like names has no placeholder.
        for sql in blocks + fragments:
            reads, is_complete = sql_blocks.tables_in(sql, query.connection)
            is_marked = sql in blocks or any(tokens_in(sql, bindings.placeholders))
            unknown_reads |= not is_complete or bool(reads and not is_marked)
            functions |= sql_blocks.unknown_functions(sql, dialect)
            calls |= sql_blocks.called_names(sql, dialect)
        query = with_sql_steps(bindings, query, reply, dialect)
        code = sql_blocks.without_comments(str(code), dialect)
    return replace(
        query,
        fields=with_origins(bindings, query.fields, traces_sql),
        fingerprint=digest(code),
        volatile=volatile,
        unknown_reads=unknown_reads,
        functions=tuple(sorted(functions)),
        calls=tuple(sorted(calls)),
    )


def with_sql_steps(
    bindings: Bindings, query: CompiledQuery, reply: dict[str, Any], dialect: str
) -> CompiledQuery:
    """Add the groupings and totals in the SQL that the user wrote."""
    from malloy_core.compile import sql_filters, sql_steps
    from malloy_core.project.sql_blocks import computed_columns, is_volatile

    behind = {
        field.name: {o.column.lower() if o.definition == "sql" else "" for o in field.origins}
        for field in query.fields
    }

    def only_from(columns: frozenset[str]) -> tuple[str, ...]:
        return tuple(name for name, origins in behind.items() if origins <= columns)

    groupings, totals = list(query.groupings), list(query.totals)
    watermark, key = _tagged_columns(reply)
    expires, is_computed = query.watermark.expires, query.watermark.computed
    for origin in (o for f in query.fields if [f.name] == reply["tagged"][:1] for o in f.origins):
        if origin.definition == "sql":  # Here the block's embedded queries are written out.
            calls = sql_steps.calls_behind(origin.table, dialect, watermark)
            is_computed |= bool(calls)
            totals += reply["tagged"][:1] * any(call.key == "min" for call in calls)
    for block, givens, driving in reply["blocks"]:
        sql, givens = bindings.as_typed(block), tuple(givens)
        tree = sql_steps.tree_of(sql, dialect, watermark)
        expires |= sql_steps.is_joined(tree) or is_volatile(sql, dialect)
        if driving and key and not sql_filters.without_filters(sql, dialect, watermark, key)[1]:
            groupings.append(Grouping("hidden", (), driving=True))
        steps = sql_steps.steps_in(sql, tree, joined=bool(givens)) if driving or givens else []
        for columns, ordered in steps:
            groupings.append(
                Grouping("sql", givens, only_from(columns), only_from(ordered), driving)
            )
        # The bridge cannot tell which of a block's embedded queries are only joined.
        joined = set(_EMBEDDED_QUERY.findall(sql)) - (
            sql_steps.first_tables(tree) if tree else set()
        )
        groupings = [replace(g, driving=False) if g.embedded in joined else g for g in groupings]
        if givens and (computed := computed_columns(sql, dialect)):
            # The bridge takes a block's column for its input's column of the same name.
            plain = tuple(name for name, origins in behind.items() if not origins & computed)
            groupings.append(Grouping("filter", givens, plain))
        summed = sql_steps.totals_in(sql, dialect)
        totals += (name for name, origins in behind.items() if origins & summed)
    if any(sql_steps.has_window(f"SELECT {each}", dialect) for each in reply["fragments"]):
        groupings.append(Grouping("sql", query.givens, driving=True))
    found = WatermarkOrigin(expires, is_computed)
    return replace(query, groupings=tuple(groupings), totals=tuple(totals), watermark=found)


def _tagged_columns(reply: dict[str, Any]) -> tuple[set[str], set[str]]:
    """Return the columns of SQL blocks that the watermark, and the key, of `changes` come from."""
    origins = {field["name"]: field["origins"] for field in reply["query"]["fields"]}
    watermark, key = (
        {o["column"].lower() for name in names for o in origins.get(name, ()) if o["definition"]}
        for names in (reply["tagged"][:1], reply["tagged"][1:])
    )
    return watermark, key


def unfiltered_sql(bindings: Bindings, reply: dict[str, Any]) -> str:
    """Return the SQL of `Compiler.changes`, with its placeholders."""
    sql: str = reply.get("unfiltered", reply["query"]["sql"])
    dialect = bindings.workspace.dialect(reply["query"]["connection"])
    for block in (block for block, _, driving in reply["blocks"] if driving):
        from malloy_core.compile.sql_filters import without_filters

        unfiltered, _ = without_filters(block, dialect, *_tagged_columns(reply))
        parts = map(_EMBEDDED_QUERY.split, (block, unfiltered))
        for old, new in zip(*parts, strict=True):
            sql = sql.replace(old, new)
    return "" if sql == reply["query"]["sql"] else sql


def reads_of(bindings: Bindings, sql: str) -> tuple[Input, ...]:
    """Return what SQL with placeholders reads, in order of appearance."""
    reads: list[Input] = []
    for token in tokens_in(sql, bindings.placeholders):
        placeholder = bindings.placeholders[token]
        if placeholder.kind == "stored":
            reads.append(StoredInput(placeholder.definition))
        elif placeholder.kind == "read":
            read = bindings.read_of(placeholder)
            dialect = bindings.workspace.dialect(read.connection)
            if not parse_table_name(read.path, dialect).file:
                reads.append(TableInput(read.connection, read.path))
            elif local_file(read, dialect) and not bindings.stored.get(read):
                reads.append(FileInput(read.connection, read.path, bindings.find_file(placeholder)))
            else:
                reads.append(FileInput(read.connection, read.path))
    return tuple(dict.fromkeys(reads))


def _neutral(bindings: Bindings, placeholder: Placeholder) -> str | None:
    """Return a text for a placeholder that is the same in every run, checkout and environment."""
    node = bindings.nodes[placeholder.definition]
    if placeholder.kind == "stored":
        return f"stored_{digest(node.name)}"
    if placeholder.kind == "given":
        return f"given_{node.version}"
    if placeholder.kind == "file":
        return f"file_{digest(bindings.read_of(placeholder).path)}"
    return None
