"""Reads the SELECT of a view, and edits it in place so that all else stays as it was written."""

import logging
from collections.abc import Iterable

import sqlglot
from sqlglot import exp
from sqlglot.optimizer.scope import traverse_scope

_log = logging.getLogger(__name__)


def qualified(sql: str, dialect: str, prefix: str, parts: int) -> str:
    """Return a SELECT with `prefix` and a dot before each table whose name has so many parts."""
    tables = _tables(sqlglot.parse_one(sql, dialect), dialect)
    starts = {table.parts[0].meta["start"] for table in tables if len(table.parts) == parts}
    return spliced(sql, f"{prefix}.", starts)


def select_of(statement: str, dialect: str) -> str:
    """Return the SELECT of a CREATE VIEW, or the whole statement if it cannot be parsed."""
    try:
        tree = sqlglot.parse_one(statement, dialect)
    except sqlglot.errors.SqlglotError:
        return statement
    select = tree.find(exp.Query)
    if select and isinstance(listed := tree.this, exp.Schema):  # CREATE VIEW v (a, b)
        names = [each.find(exp.Identifier) for each in listed.expressions]
        alias = exp.TableAlias(this=exp.to_identifier("listed"), columns=names)
        select = exp.select("*").from_(exp.Subquery(this=select, alias=alias))
    return select.sql(dialect) if select else statement


def tables_read(sql: str, dialect: str) -> list[str]:
    """Return the names of the tables that a SELECT or CREATE VIEW reads, if it can be parsed."""
    try:
        select = sqlglot.parse_one(sql, dialect).find(exp.Query)
    except sqlglot.errors.SqlglotError:
        _log.warning("Could not tell which tables this view reads: %.200s", sql)
        return []
    if select is None:
        return []
    names = [".".join(part.sql(dialect) for part in t.parts) for t in _tables(select, dialect)]
    calls = (call for call in select.find_all(exp.Anonymous) if call.name.lower() == "query_table")
    return names + [text.name for call in calls for text in call.find_all(exp.Literal)]


def _tables(select: exp.Expr, dialect: str) -> list[exp.Table]:
    scopes = traverse_scope(select)
    named = [
        (name, source) for scope in scopes for name, (_, source) in scope.selected_sources.items()
    ]

    def is_array(table: exp.Table) -> bool:
        # BigQuery reads `FROM alias.items` as an array in the row of an enclosing SELECT.
        return dialect == "bigquery" and any(n == table.db and s is not table for n, s in named)

    return [
        source
        for scope in scopes
        for source in scope.sources.values()
        if isinstance(source, exp.Table)
        and isinstance(source.this, exp.Identifier)
        and not (source.db and is_array(source))
        and (source.db or source.name.upper() not in map(str.upper, scope.cte_sources))
    ]


def spliced(sql: str, text: str, offsets: Iterable[int]) -> str:
    """Return the SQL with a text put in at each offset."""
    cuts = sorted(offsets)
    return text.join(sql[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
