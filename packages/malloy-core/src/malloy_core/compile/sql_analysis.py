"""Which of a SQL model's steps combine rows, and which columns are periods. Imports sqlglot.

The whole statement is analysed as one SQL block is, so the models that it inlines count too.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace
from sqlglot import exp

from malloy_core.compile import sql_bounds
from malloy_core.compile.analysis import unfiltered_sql, with_sql_steps
from malloy_core.compile.givens import WATERMARK
from malloy_core.compile.placeholders import Placeholder, substitute
from malloy_core.compile.sql_statements import GIVEN, SqlProgram
from malloy_core.compile.types import CompiledQuery, Field, Grain, Grouping, Origin
from malloy_core.project.sql_blocks import parse
from malloy_core.project.table_names import quote

_DAYS = ("day", "month", "quarter", "year")
"""Which day a week starts on differs between databases, and from Malloy."""
_UNITS = {"date": _DAYS} | dict.fromkeys(("timestamp", "timestamptz"), ("minute", "hour", *_DAYS))


def analyzed(
    program: SqlProgram, query: CompiledQuery, tagged: Sequence[str] | None
) -> CompiledQuery:
    """Add the steps and grains. With `tagged`, the SQL is that of `Compiler.changes`."""
    dialect, fields = program.workspace.dialect(query.connection), query.fields
    sql = _readable(program, query.sql, dialect)
    own = tuple(replace(f, origins=(Origin(sql, f.name, definition="sql"),)) for f in fields)
    givens = [WATERMARK] * (WATERMARK in query.givens)
    # What the bridge would say of a query that is one SQL block.
    reply = {
        "query": msgspec.to_builtins(replace(query, fields=own)),
        "blocks": [(sql, givens, True)],
        "fragments": [],
        "tagged": list(tagged or ()),
    }
    query = with_sql_steps(program, replace(query, fields=own), reply, dialect)
    steps = [step for step in query.groupings if step.kind != "filter"]
    if givens:
        in_malloy = any(q and WATERMARK in q.givens for q in program.inlined.values())
        bounded = () if in_malloy else sql_bounds.bounded_columns(sql, dialect)
        columns = tuple(f.name for f in fields if {f.name.lower(), "*"} & {*bounded})
        steps.append(Grouping("filter", (WATERMARK,), columns))
    query = replace(query, groupings=tuple(steps))
    if tagged is not None:
        as_sent = reply | {"blocks": [(query.sql, givens, True)]}
        query = replace(query, sql=unfiltered_sql(program, as_sent))
    units = dict(_truncated(sql, dialect))
    fields = tuple(replace(f, grain=_grain(f, units.get(f.name.lower(), ""))) for f in fields)
    return replace(query, fields=fields)


def _readable(program: SqlProgram, sql: str, dialect: str) -> str:
    """Return the statement with the names of models and files, and with each given as a text."""

    def name(placeholder: Placeholder, _: str) -> str | None:
        is_stored = placeholder.kind == "stored"
        return quote(program.nodes[placeholder.definition].name, dialect) if is_stored else None

    named = substitute(program.as_typed(sql, keep_stored=True), program.placeholders, name)
    return GIVEN.sub(lambda use: f"{use[1] or ''}'${use[2]}'", named)


def _truncated(sql: str, dialect: str) -> Iterator[tuple[str, str]]:
    """Yield the result's columns that its last SELECT truncates, each with the unit."""
    tree = parse(sql, dialect)
    for item in tree.selects if isinstance(tree, exp.Select) else ():
        value = item.unalias()
        while isinstance(value, exp.Cast | exp.Paren):
            value = value.this
        if isinstance(value, sql_bounds.TRUNCATIONS) and not value.args.get("zone"):
            yield item.output_name.lower(), value.text("unit").lower()


def _grain(field: Field, unit: str) -> Grain | None:
    return msgspec.convert({"unit": unit}, Grain) if unit in _UNITS.get(field.type, ()) else None
