"""Fits the SQL of `assert` and `assert_empty` to the fields of what they are on."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from dagster_malloy.engine.checks.scope import Scope
from dagster_malloy.engine.rules import Condition
from malloy_core.compile.derived import select
from malloy_core.compile.types import Field
from malloy_core.project.graph import Node, edited

_WORD = re.compile(r"""'[^']*'|"([^"]+)"|`([^`]+)`|(\w+)""")


def with_columns(rule: Condition, fields: Sequence[Field]) -> Condition:
    """Return a condition with the fields that it needs. Any other name is left to the database."""
    if not fields:  # malloy-cli does not report the fields.
        return replace(rule, columns=tuple(rule.names.values()))
    first = (field.name for field in fields if field.is_column)
    return replace(rule, columns=_named_in(rule.sql, fields) or (next(first, fields[0].name),))


def condition_sql(rule: Condition, quote: Callable[[str], str]) -> str:
    """Quote a condition's columns, which Postgres and Snowflake would read in another case."""
    names = {name.casefold(): name for name in rule.columns} | {n: n for n in rule.columns}
    found = {span: names.get(n) or names.get(n.casefold()) for span, n in rule.names.items()}
    return edited(rule.sql, ((*span, quote(name)) for span, name in found.items() if name))


def failing_rows(scope: Scope) -> Node:
    """Return the query of an assertion, which reads each source's columns and named dimensions."""
    query = scope.check.referenced
    assert query is not None

    def rows_of(node: Node) -> Node:
        if node.definition.kind != "source":
            return node
        fields = scope.fields(node)
        columns = (field.name for field in fields if field.is_column)
        # Not the other dimensions, which may join and so repeat rows.
        return select(node, [*columns, *_named_in(query.edits[0][2], fields)])

    links = {name: rows_of(node) for name, node in query.links.items()}
    return Node(query.file, query.definition, links, query.edits)


def _named_in(sql: str, fields: Sequence[Field]) -> tuple[str, ...]:
    words = {"".join(groups).casefold() for groups in _WORD.findall(sql)}
    return tuple(f.name for f in fields if not f.measure and f.name.casefold() in words)
