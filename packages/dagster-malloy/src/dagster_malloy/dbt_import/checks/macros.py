"""Finds the SQL that the uses of one generic test share, and makes it a table macro.

A use's arguments are looked for in its compiled SQL. What is left is a body, which serves each
use whose SQL it gives back, token for token, once the arguments are put in again.
"""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlglot import TokenType

from dagster_malloy.dbt_import.context import Context
from dagster_malloy.dbt_import.manifest import Node
from dagster_malloy.dbt_import.names import Names
from dagster_malloy.dbt_import.project import Table
from dagster_malloy.dbt_import.references import bare_name
from dagster_malloy.dbt_import.sql_text import text_of, tokens_of
from dagster_malloy.engine.graph.keys import plain_name
from malloy_core.errors import ModelError
from malloy_core.project.graph import edited
from malloy_core.project.macros.calls import CallError, expand
from malloy_core.project.macros.library import templates_in
from malloy_core.project.macros.templates import Template

Words = tuple[str, ...]

_BEFORE_A_TERM = {"where", "and", "or", "on", "having", "when", "select", "by", "(", ","}
_AFTER_A_TERM = {"and", "or", "then", "end", "as", "from", "group", "order", "union", ")", ",", ""}
_MOST_BODIES = 8
"""How many forms of one test are tried. Each is compared with every use."""


@dataclass(frozen=True)
class Use:
    test: Node
    sql: str
    words: Words
    arguments: dict[str, str]
    """As SQL, by name. The first is `model`."""


@dataclass(frozen=True)
class _Body:
    parts: tuple[str | int, ...]
    """Words, and the numbers of parameters."""
    parameters: tuple[str, ...]
    sql: str


def use_of(context: Context, test: Node, table: Table, sql: str) -> Use:
    """Return a generic test with the arguments that a macro could take."""
    given = {"column_name": None, **test.arguments, "where": test.config.where}
    arguments = {"model": bare_name(context, table)}
    for name, value in given.items():
        if name == "model" or isinstance(value, bool) or not isinstance(value, str | int | float):
            continue
        if re.match(r"\W*(ref|source)\(", text := str(value).strip()):
            if other := context.input_named(test, text):
                arguments[name] = bare_name(context, other) if other.is_read_by_name else other.path
        elif text and "--" not in text and "{" not in text:
            arguments[name] = text
    return Use(test, sql, _words(sql, context.dialect), arguments)


def shared_macros(
    context: Context, test_name: str, uses: Sequence[Use], names: Names
) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield the name and text of each macro that several uses share, and their calls by id."""
    dialect, left = context.dialect, list(uses)
    # Where two arguments are equal, or one is `0`, the body cannot tell what stands for which.
    clearest = sorted(uses, key=lambda use: sum(map(use.words.count, use.arguments.values())))
    bodies: dict[_Body, None] = {}
    for use in clearest:
        if len(bodies) < _MOST_BODIES and not any(_gives(b, use, dialect) for b in bodies):
            bodies[_body(use, dialect)] = None
    served = {body: [use for use in uses if _gives(body, use, dialect)] for body in bodies}
    for body in sorted(served, key=lambda body: -len(served[body])):
        own = [use for use in served[body] if use in left]
        if len(own) < 2 or 0 not in body.parts:
            continue
        name = names.take(f"test_{plain_name(test_name)}")
        parameters = ", ".join(_parameter(own[0], each) for each in body.parameters)
        text = f"CREATE MACRO {name}({parameters}) AS TABLE\n{body.sql}"
        text += "\n;\n" if "--" in body.sql.splitlines()[-1] else ";\n"
        if calls := dict(_calls(context, name, text, body, own)):
            left = [use for use in left if use.test.unique_id not in calls]
            yield name, text, calls


def _calls(
    context: Context, name: str, text: str, body: _Body, uses: list[Use]
) -> Iterator[tuple[str, str]]:
    """Yield the calls that can be expanded. The other uses are written out, as SQL files."""
    try:
        templates: dict[str, Template] = templates_in({name: text})
    except ModelError:
        return
    for use in uses:
        arguments = [use.arguments[parameter] for parameter in body.parameters]
        call = f"SELECT * FROM {name}({', '.join(arguments)})"
        try:
            expand(call, templates, context.connection)
        except CallError:
            continue
        yield use.test.unique_id, f"{name}({', '.join(arguments[1:])})"


def _words(sql: str, dialect: str) -> Words:
    return tuple(text_of(sql, token) for token in tokens_of(sql, dialect))


def _parameter(use: Use, name: str) -> str:
    """Return a name for a parameter that is no keyword, and that the SQL does not use."""
    name = {"to": "parent", "where": "row_filter", "values": "listed"}.get(name, plain_name(name))
    while name.casefold() in map(str.casefold, use.words):
        name += "_"
    return name


def _body(use: Use, dialect: str) -> _Body:
    tokens, words = tokens_of(use.sql, dialect), use.words
    sought = {name: _words(text, dialect) for name, text in use.arguments.items()}
    parts: list[str] = []
    found: dict[int, str] = {}
    edits, at = [], 0
    while at < len(words):
        before = words[at - 1].lower() if at else ""
        fitting = (
            name
            for name in sorted(sought, key=lambda name: -len(sought[name]))
            if sought[name] and words[at : at + len(sought[name])] == sought[name]
            if before != "as" and words[at + len(sought[name]) :][:1] not in ((".",), ("(",))
        )
        size = len(sought[name]) if (name := next(fitting, "")) else 1
        if name:
            found[len(parts)] = name
            edits.append((tokens[at].start, tokens[at + size - 1].end + 1, _parameter(use, name)))
        parts.append(words[at])
        at += size
    parameters = tuple(name for name in sought if name == "model" or name in found.values())
    numbered = (parameters.index(found[n]) if n in found else p for n, p in enumerate(parts))
    is_plain = not any("\n" in t.text for t in tokens if t.token_type is TokenType.STRING)
    sql = edited(use.sql, edits)
    return _Body(tuple(numbered), parameters, textwrap.indent(sql, "    " * is_plain))


def _gives(body: _Body, use: Use, dialect: str) -> bool:
    """Tell whether a call would mean what a use's SQL does. A call puts brackets around a term."""
    if not set(body.parameters) <= use.arguments.keys():
        return False
    given = [_words(use.arguments[name], dialect) for name in body.parameters]
    filled: list[str] = []
    for at, part in enumerate(body.parts):
        if isinstance(part, str):
            filled.append(part)
            continue
        before, after = (str([*body.parts, ""][near]).lower() for near in (at - 1, at + 1))
        if not _is_one_term(given[part], before, after):
            return False
        filled += given[part]
    return tuple(filled) == use.words


def _is_one_term(words: Words, before: str, after: str) -> bool:
    outer, depth = set(), 0
    for word in words:
        depth += (word == "(") - (word == ")")
        outer |= {word.lower()} if depth == 0 else set()
    if len(words) == 1 or set(words[1::2]) == {"."}:
        return True
    binds_looser = "or" in outer and "and" in (before, after)
    is_delimited = before in _BEFORE_A_TERM and after in _AFTER_A_TERM
    return is_delimited and not binds_looser and not outer & {",", "as", "select", "*"}
