"""Turns what the bridge and sqlglot find of a definition's uses into the project's own names."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from malloy_core.cache import digest, recall, remember
from malloy_core.compile.bindings import Bindings
from malloy_core.compile.linker import Program
from malloy_core.compile.placeholders import Placeholder, substitute, tokens_in
from malloy_core.compile.types import CompiledQuery, Field, FileInput, Origin
from malloy_core.compile.uses import How, Use, Uses
from malloy_core.errors import DatabaseError
from malloy_core.project.graph import Node

if TYPE_CHECKING:
    from malloy_core.compile.sql_statements import SqlProgram
    from malloy_core.compile.sql_uses import Relation


def malloy_uses(program: Program, node: Node, reply: Mapping[str, Any]) -> Uses:
    """Return the bridge's uses, followed through the SQL blocks."""
    definitions = {unit.url: step[0].id for step, unit in program.units.items()}
    blocks = cache(partial(_traced, program))
    named: set[Use] = set()

    def resolved(how: How, kind: str, connection: str, text: str, column: str) -> Iterable[Use]:
        if kind == "field":
            return [Use(how, "", "", definitions[text], column)] if text in definitions else []
        if kind == "table":
            return [each._replace(how=how, column=column) for each in _tables(program, text)]
        block, written = blocks(connection, text)
        if connection in node.definition.connections:
            named.update(written)
        if column:
            return (each.serving(how) for each in block.values(column.lower()) | block.values("*"))
        return block.counted if how == "count" else block.rows

    def uses(found: Iterable[Sequence[Any]]) -> set[Use]:
        return {use for each in found for use in resolved(*each)}

    fields = {name: uses(found) for name, found in reply["fields"].items()}
    rows, own = uses(reply["rows"]), uses(reply["named"])
    return _uses(fields, rows, named | own, reply["columns"])


def statement_uses(program: "SqlProgram", query: CompiledQuery) -> Uses:
    """Return the uses of a SQL model, given its query with placeholders."""
    names = [field.name for field in query.fields]
    key = f"uses {digest(query.sql, names, program.workspace.dialect(query.connection))}"
    if (uses := recall(key, Uses)) is None:
        remember(key, uses := _of_result(names, *_traced(program, query.connection, query.sql)))
    # The SQL of a Malloy model that it inlines no longer shows which file is which.
    inlined = (read for each in program.inlined.values() if each for read in each.reads)
    files = (Use("unknown", r.path, r.connection) for r in inlined if isinstance(r, FileInput))
    return replace(uses, rows=(*uses.rows, *files))


def with_origins(
    bindings: Bindings, fields: tuple[Field, ...], traces_sql: bool
) -> tuple[Field, ...]:
    """Follow columns through SQL blocks and placeholders, to tables as the project names them."""
    blocks = cache(partial(_traced, bindings))

    @cache
    def by_name(connection: str, sql: str) -> Mapping[str, Sequence[Origin]]:
        names = {each.column for field in fields for each in field.origins if each.table == sql}
        return origins_by_name(bindings, connection, sql, sorted(names))

    @cache
    def behind(own: Origin) -> Sequence[Origin]:
        if own.definition != "sql":
            tables = _tables(bindings, own.table)[:1]
            return origins_of(each._replace(column=own.column) for each in tables) or [own]
        if not traces_sql:
            return ()
        block, _ = blocks(own.connection, own.table)
        uses = block.values(own.column.lower()) | block.values("*")
        if is_unknown(uses):
            return by_name(own.connection, own.table).get(own.column, ())
        return origins_of(sorted(use for use in uses if use.how == "value"))

    origins = ([each for own in field.origins for each in behind(own)] for field in fields)
    return tuple(
        replace(field, origins=tuple(dict.fromkeys(each)))
        for field, each in zip(fields, origins, strict=True)
    )


def is_unknown(uses: Iterable[Use]) -> bool:
    """Tell whether a column may come from a table whose uses cannot be told."""
    return any(use.how == "unknown" and (use.table or use.definition) for use in uses)


def origins_by_name(
    bindings: Bindings, connection: str, sql: str, columns: Sequence[str]
) -> dict[str, tuple[Origin, ...]]:
    """Return the origins that the written names show, for the columns whose uses are unknown.

    Without those of its watermark, the reader of an incremental table recomputes all its rows.
    """
    from malloy_core.compile.sql_origins import trace_columns

    def use_of(table: str, column: str) -> Use:
        [found] = _tables(bindings, table)[:1] or [Use("rows", table, connection)]
        return found._replace(column=column)

    rows = dict(_with_labels(bindings, sql)[1].values())

    def columns_of(table: str) -> Sequence[str]:
        return _columns(bindings, connection, rows.get(use_of(table, ""), table)) or ()

    # Stored tables keep their tokens as names, and all else reads as it was typed.
    text, dialect = bindings.as_typed(sql, keep_stored=True), bindings.workspace.dialect(connection)
    traced = trace_columns(text, columns, dialect, columns_of).items()
    return {name: origins_of(use_of(*each) for each in sorted(found)) for name, found in traced}


def origins_of(uses: Iterable[Use]) -> tuple[Origin, ...]:
    found = (Origin(u.table, u.column, u.connection, u.definition) for u in uses if u.column)
    return tuple(dict.fromkeys(found))


def _of_result(names: Sequence[str], result: "Relation", written: set[Use]) -> Uses:
    if len(names) == len(result.columns):  # The database names `count(*)` its way.
        fields = {name: uses for name, (_, uses) in zip(names, result.columns, strict=True)}
    else:
        fields = {name: result.values(name.lower()) | result.values("*") for name in names}
    return _uses(fields, result.rows, written, {})


def _uses(
    fields: Mapping[str, set[Use]], rows: set[Use], named: set[Use], columns: dict[str, str]
) -> Uses:
    used = {use[1:] for use in rows.union(*fields.values())}
    unused = {use._replace(how="value") for use in named if use.column and use[1:] not in used}
    ordered = {name: tuple(sorted(uses)) for name, uses in fields.items()}
    return Uses(ordered, tuple(sorted(rows)), tuple(sorted(unused)), columns)


def _table(bindings: Bindings, placeholder: Placeholder) -> Use | None:
    """Return the use of the rows that a placeholder stands for, if it stands for rows."""
    if placeholder.kind == "stored":
        return Use("rows", "", "", placeholder.definition)
    if placeholder.kind == "read":
        read = bindings.read_of(placeholder)
        return Use("rows", read.path, read.connection)
    return None


def _tables(bindings: Bindings, text: str) -> list[Use]:
    tokens = tokens_in(text, bindings.placeholders)
    return [table for each in tokens if (table := _table(bindings, bindings.placeholders[each]))]


def _with_labels(bindings: Bindings, sql: str) -> tuple[str, dict[str, tuple[Use, str]]]:
    """Return SQL with a label in place of each table; and by label, the table and its rows."""
    tables: dict[str, tuple[Use, str]] = {}

    def name(placeholder: Placeholder, enclosed: str) -> str | None:
        if placeholder.kind == "qualifier":
            return ""
        if (table := _table(bindings, placeholder)) is None:
            return None
        label, alias = f"table_{digest(table)}", ""
        if placeholder.kind == "read":
            read = bindings.read_of(placeholder)
            if read.listed:
                return None
            alias = f" AS {read.alias}" if read.alias else ""
        tables[label] = table, bindings.value_of(placeholder, enclosed) or bindings.bind(enclosed)
        return f" {label}{alias} "

    return substitute(sql, bindings.placeholders, name), tables


def _columns(bindings: Bindings, connection: str, rows: str) -> list[str] | None:
    rows += " AS kept" * rows.endswith(")")  # Postgres 15 wants a name for a subquery.
    try:
        return [each.name for each in bindings.describe(connection, f"SELECT * FROM {rows}")]
    except DatabaseError:  # Such as a name that only the database can tell from a table's.
        return None


def _traced(program: Bindings, connection: str, sql: str) -> tuple["Relation", set[Use]]:
    """Return what `sql_uses` does of SQL with placeholders. What it cannot tell is unknown."""
    from malloy_core.compile.sql_uses import Relation, sql_uses
    from malloy_core.project.sql_blocks import tables_in

    text, labelled = _with_labels(program, sql)

    def lookup(name: str) -> tuple[Use, Sequence[str]] | None:
        # A Malloy model that a SQL model inlines has no placeholders left.
        table, rows = labelled.get(name, (Use("rows", name, connection), name))
        columns = _columns(program, connection, rows)
        return None if columns is None else (table, columns)

    found = sql_uses(text, program.workspace.dialect(connection), lookup)
    seen = {table for table, _ in labelled.values()} if found else set()
    unknown = {
        table._replace(how="unknown") for table in _tables(program, sql) if table not in seen
    }
    if not tables_in(text, connection)[1]:
        unknown.add(Use("unknown", "", connection))
    result, written = found or (Relation([("*", set())]), set())
    columns = [(name, uses | unknown) for name, uses in result.columns]
    return Relation(columns, result.rows | unknown, result.counted), written
