"""Reads the `CREATE MACRO` statements of a file.

sqlglot knows the statement only for DuckDB, so its header is read from the words.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import groupby

from msgspec import Struct
from sqlglot import Dialect, exp

from malloy_core.errors import ModelError, Problem, line_at
from malloy_core.project.macros.words import (
    Word,
    closing,
    known_functions,
    one_line,
    tree_of,
    words_of,
)
from malloy_core.project.sql_blocks import dialects_for
from malloy_core.project.sql_headers import header_of

SELECT = "SELECT "
"""Makes a query of an expression, for sqlglot."""
_PLAIN_NAME = re.compile(r"[^\W\d]\w*")
_STANDARD = re.compile(
    "abs|array_agg|avg|cast|ceil(ing)?|coalesce|concat|count|cume_dist|date_trunc|(dense_|percent_)?"
    "rank|exp|extract|(first|last|nth)_value|floor|greatest|lag|lead|least|length|ln|log|lower|"
    "[lr]pad|[lr]?trim|max|min|mod|ntile|nullif|position|power|round|row_number|sign|sqrt|stddev|"
    "string_agg|substr(ing)?|sum|try_cast|upper|variance"
)
"""The functions that a reader expects of any database. An expression may replace any other."""
_USAGE = (
    "Write CREATE MACRO name(a, b) AS expression; or CREATE MACRO name(a, b) AS TABLE SELECT …;"
)


class Macro(Struct, frozen=True):
    name: str
    parameters: tuple[str, ...]
    is_table: bool
    query: str
    """Its body on one line. An expression has `SELECT` before it."""
    dialect: str
    """The first of sqlglot's that can parse its file."""
    file: str
    line: int

    @property
    def signature(self) -> str:
        return f"{self.name}({', '.join(self.parameters)})"

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def error(self, message: str) -> ModelError:
        return ModelError([Problem(f'The macro "{self.name}" {message}', self.file, self.line)])


def read_macros(file: str, text: str, names: Collection[str]) -> list[Macro]:
    """Return a file's macros. The manifest knows no dialect, so the first that reads all serves."""
    end = header.end if (header := header_of(text)) else 0
    text, faults = "\n" * text.count("\n", 0, end) + text[end:], []
    for dialect in dialects_for(""):
        if (words := words_of(text, dialect)) is not None:
            try:
                return [_macro(file, text, each, dialect, names) for each in _statements(words)]
            except ModelError as error:
                faults.append(error)
    unclosed = ModelError([Problem("A quote or a comment in this file is not closed.", file)])
    # The dialect that got furthest is most likely the file's.
    raise max(faults, key=lambda error: error.problems[0].line, default=unclosed)


def _statements(words: Sequence[Word]) -> Iterator[list[Word]]:
    return (list(each) for ends, each in groupby(words, lambda word: word.text == ";") if not ends)


def _macro(file: str, text: str, words: list[Word], dialect: str, names: Collection[str]) -> Macro:
    def error(message: str, word: Word = words[0]) -> ModelError:
        return ModelError([Problem(message, file, line_at(text, word.start))])

    said = [word.text.casefold() for word in words]
    at = 4 if said[1:3] == ["or", "replace"] else 2
    is_macro = said[0] == "create" and said[at - 1 : at] == ["macro"]
    found = is_macro and said[at + 1 : at + 2] == ["("] and closing(words, at + 1)
    if not found or said[found[0] + 1 : found[0] + 2] != ["as"]:
        raise error(f"This file is tagged macros, and this is not one. {_USAGE}")
    name, first = words[at].text, found[0] + 2
    parameters = tuple(one_line(words[each] for each in item) for item in found[1])
    for each in (name, *parameters):
        if not _PLAIN_NAME.fullmatch(each):
            raise error(f'"{each}" is not a plain name, with no quotes, type or default. {_USAGE}')
    if len({each.casefold() for each in parameters}) < len(parameters):
        raise error(f'The macro "{name}" has two parameters of one name. Rename one.')
    is_table = said[first : first + 1] == ["table"]
    is_function = name.upper() in known_functions() if is_table else _STANDARD.fullmatch(said[at])
    if is_function or name.upper() in _keywords():
        raise error(f'"{name}" is a keyword or a built-in function of SQL. Rename the macro.')
    for index in range(first, len(words) - 1):
        if said[index] == "create" and said[index + 1] in ("macro", "or"):
            raise error("End the macro above this one with a semicolon.", words[index])

    body, line = one_line(words[first + is_table :]), line_at(text, words[0].start)
    macro = Macro(
        name, parameters, is_table, body if is_table else SELECT + body, dialect, file, line
    )
    if is_table and not tree_of(body, dialect, names):
        raise macro.error("has a body that cannot be parsed as a query. Check its SQL.")
    if not (is_table or expression_of(tree_of(macro.query, dialect, names))):
        raise macro.error(
            "has a body that cannot be parsed as one expression. Check its SQL. A macro that "
            "returns rows is written AS TABLE SELECT …, and a subquery needs parentheses."
        )
    return macro


def expression_of(query: exp.Query | None) -> exp.Expr | None:
    """Return the expression of `SELECT expression`, if the query has nothing else."""
    parts = list(query.iter_expressions()) if isinstance(query, exp.Select) else []
    is_alone = len(parts) == 1 and parts[0].arg_key == "expressions"
    return parts[0] if is_alone and not isinstance(parts[0], exp.Alias | exp.Star) else None


@cache
def _keywords() -> frozenset[str]:
    """Those of every database, so that a macro means the same on all of them."""
    names: set[str] = set()
    for dialect in map(Dialect.get_or_raise, dialects_for("")):
        names.update(dialect.parser_class.NO_PAREN_FUNCTION_PARSERS)
        names.update(dialect.tokenizer_class.KEYWORDS)
    return frozenset(names)
