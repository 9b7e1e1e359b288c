"""Compiles a SQL model to what a Malloy query compiles to, with neither V8 nor sqlglot.

The manifest has what its text tells, and the database gives its columns. Only column lineage,
watermarks and partitions need a parser, and what that finds is cached.
"""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Literal

from msgspec.structs import replace

from malloy_core import cache
from malloy_core.compile.analysis import reads_of
from malloy_core.compile.column_fields import field_of
from malloy_core.compile.sql_statements import SqlProgram
from malloy_core.compile.types import Column, CompiledQuery, Field
from malloy_core.compile.use_tracing import is_unknown, origins_by_name, origins_of, statement_uses
from malloy_core.errors import DatabaseError, ModelError, Problem, suggestion
from malloy_core.project.graph import Node
from malloy_core.project.manifest import SqlFacts
from malloy_core.project.table_names import quote

_EXCERPT = re.compile(r"\s*^LINE \d+: (.*)(\n *\^+)?", re.MULTILINE)
_POSITION = re.compile(r"\bline \d+:\d+: | at \[\d+:\d+\]| error line \d+ at position \d+")
_NAMED = re.compile(r"""["'`]([^"'`\n]+)["'`]|\b(?:name|function|column):? ([\w.]+)""")


def compile_sql(
    program: SqlProgram, node: Node, traces: bool = False, tagged: Sequence[str] | None = None
) -> CompiledQuery:
    """Return a SQL model's query. Given a watermark and a key, return `Compiler.changes` of it."""
    query = described(program, node)
    dialect = program.workspace.dialect(query.connection)
    in_malloy = (read for each in program.inlined.values() if each for read in each.reads)
    reads = tuple(dict.fromkeys((*reads_of(program, query.sql), *in_malloy)))
    tags = node.definition.options
    in_parts = bool(tags.watermark or tags.partition_by)
    if traces or in_parts or tagged is not None:
        uses = statement_uses(program, query).fields
        origins = {name: origins_of(each) for name, each in uses.items()}
        is_incremental = bool(tags.watermark) or tagged is not None
        if is_incremental and (unknown := [name for name in uses if is_unknown(uses[name])]):
            origins |= origins_by_name(program, query.connection, query.sql, unknown)
        fields = (replace(f, origins=origins.get(f.name, ())) for f in query.fields)
        query = replace(query, fields=tuple(fields))
    if in_parts or tagged is not None:
        names = [(field.name, field.type) for field in query.fields]
        key = f"sql model {cache.digest(query.sql, names, dialect, tagged)}"
        if (found := cache.recall(key, CompiledQuery)) is None:
            from malloy_core.compile.sql_analysis import analyzed

            found = analyzed(program, query, tagged)
            cache.remember(key, found)
        pairs = zip(query.fields, found.fields, strict=True)
        query = replace(
            query,
            sql=found.sql,
            fields=tuple(replace(own, grain=other.grain) for own, other in pairs),
            groupings=found.groupings,
            totals=found.totals,
            watermark=found.watermark,
        )
    return replace(query, sql=program.bind(program.with_givens(query.sql, dialect)), reads=reads)


def described(program: SqlProgram, node: Node) -> CompiledQuery:
    """Return the query with its placeholders, and with all that needs no parser."""
    sql = program.statement(node)
    connection, parts = program.connection_of(node), program.inlined
    dialect = program.workspace.dialect(connection)
    try:
        columns = program.describe(
            connection, program.bind(program.with_givens(sql, dialect, of_any_run=True))
        )
    except DatabaseError as error:
        for inner in [each for each, query in parts.items() if not query][:-1]:
            described(program, inner)  # The fault may be in a model that it inlines.
        raise ModelError([_located(program, node, error)]) from None
    own = node.definition.sql
    assert own is not None
    fields = _fields(node, columns)
    if own.columns:
        fields = tuple(_named(node, name, fields) for name in own.columns)
        listed = ", ".join(quote(name, dialect) for name in own.columns)
        sql = f"SELECT {listed} FROM ({sql}) AS _model"
    facts = [query or each.definition.sql for each, query in parts.items()]
    known = [each for each in facts if each]
    order = _order(own, fields)
    stored = [link.name for each in parts for link in each.links.values() if link in program.stored]
    unique = node.definition.options.unique
    return CompiledQuery(
        sql,
        connection,
        fields,
        # These two keep a subquery's order, and put nulls where the user's SQL says.
        order_by=() if dialect in ("duckdb", "postgres") else order,
        ordered_by=tuple(name for name, _ in order),
        givens=tuple(
            sorted({name for each, query in parts.items() for name in _givens(each, query)})
        ),
        keys=unique[0] if unique else (),
        # A star stands for the columns of the day, which Malloy's SQL would list.
        fingerprint=cache.digest([e.fingerprint for e in known], stored, [f.name for f in fields]),
        unknown_reads=any(
            q.unknown_reads if q else e.definition.unread_sql for e, q in parts.items()
        ),
        functions=tuple(sorted({name for each in known for name in each.functions})),
        calls=tuple(sorted({name for each in known for name in each.calls})),
        volatile=any(each.volatile for each in known),
    )


def _givens(node: Node, query: CompiledQuery | None) -> Sequence[str]:
    if query:
        return query.givens
    return [name for name, each in node.links.items() if each.definition.kind == "given"]


def _fields(node: Node, columns: Sequence[Column]) -> tuple[Field, ...]:
    item = node.definition
    names = Counter(column.name for column in columns)
    if twice := next((name for name, count in names.items() if count > 1), None):
        raise ModelError([node.problem(f'Two columns are named "{twice}". Rename or drop one.')])
    docs = {name.casefold(): text for name, text in item.options.descriptions.items()}
    fields = list(map(field_of, columns))
    for index, field in enumerate(fields if docs or item.options.check else ()):
        computed = bool(item.sql and field.name.casefold() in item.sql.aliases)
        doc = item.options.descriptions.get(field.name) or docs.get(field.name.casefold(), "")
        fields[index] = replace(field, doc=doc, computed=computed)
    return tuple(fields)


def _named(node: Node, name: str, fields: Sequence[Field]) -> Field:
    for field in fields:
        if field.name == name:
            return field
    hint = suggestion(name, (field.name for field in fields))
    raise ModelError([node.problem(f'There is no column "{name}".{hint}')])


def _order(
    facts: SqlFacts, fields: Sequence[Field]
) -> tuple[tuple[str, Literal["asc", "desc"]], ...]:
    names: dict[str | int, str] = {place: field.name for place, field in enumerate(fields, 1)}
    names |= {field.name.casefold(): field.name for field in fields}
    order: list[tuple[str, Literal["asc", "desc"]]] = []
    for term, descends in facts.order_by:
        if not (name := names.get(term.casefold() if isinstance(term, str) else term)):
            break
        order.append((name, "desc" if descends else "asc"))
    return tuple(order)


def _located(program: SqlProgram, node: Node, error: DatabaseError) -> Problem:
    """Return a database's complaint at the line of the file that it quotes, or has a name from.

    Its own line numbers count in the statement that it was sent, so they are left out.
    """
    item, said = node.definition, program.as_typed(error.args[0])
    message = _POSITION.sub("", _EXCERPT.sub("", said)).strip()
    if node.edits:
        return Problem(message, node.file, item.line, remedy=error.remedy)
    lines = program.workspace.text(node.file).split("\n")
    code = {n: line.casefold() for n, line in enumerate(lines, 1) if n >= item.line}
    code = {n: line for n, line in code.items() if not line.lstrip().startswith("--")}
    for quoted, bare in _NAMED.findall(message):
        word = re.compile(
            rf"(?<!\w){re.escape((quoted or bare).rpartition('.')[2].casefold())}(?!\w)"
        )
        if having := {n: line for n, line in code.items() if word.search(line)}:
            code = having
            break
    excerpt = _EXCERPT.search(said)
    closest = get_close_matches(excerpt[1].casefold(), code.values(), 1, 0) if excerpt else []
    number = next((n for n, line in code.items() if line in closest), min(code, default=item.line))
    return Problem(message, node.file, number, 0, lines[number - 1], error.remedy)
