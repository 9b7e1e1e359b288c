"""Edits to compiled SQL by the places of its tokens, which leave the rest as it was written."""

import re
import textwrap
from collections.abc import Container, Iterator, Sequence
from itertools import accumulate, pairwise

from sqlglot import Token, TokenType

from dagster_malloy.dbt_import.manifest import Node
from malloy_core.project import sql_blocks
from malloy_core.project.graph import edited

_WORD = re.compile(r"[^\W\d][\w$]*")
_JINJA = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", re.DOTALL)
_OPENS = re.compile(r"\{%-?\s*(?:(end)\w+|if|for|call|macro|raw|filter|set\s+\w+\s*-?%\})")
_DEPTHS = {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}
_DIRECTIVE = re.compile(r"\s*--\s*depends_on:")


def tokens_of(sql: str, dialect: str) -> list[Token]:
    """Return the tokens of SQL, or none if sqlglot cannot find them."""
    return sql_blocks.tokens_of(sql, dialect) or []


def text_of(sql: str, first: Token, last: Token | None = None) -> str:
    """Return a token, or a run of tokens, as it is written."""
    return sql[first.start : (last or first).end + 1]


def is_name(sql: str, token: Token) -> bool:
    return token.token_type is TokenType.IDENTIFIER or bool(_WORD.fullmatch(text_of(sql, token)))


def dotted_names(sql: str, dialect: str) -> Iterator[Sequence[Token]]:
    """Yield the parts of each name, such as the three of `shop.raw.orders`."""
    parts: list[Token] = []
    after_dot = False
    for token in tokens_of(sql, dialect):
        if token.token_type is TokenType.DOT:
            after_dot = True
            continue
        if parts and not (after_dot and is_name(sql, token)):
            yield parts
            parts = []
        if is_name(sql, token):
            parts.append(token)
        after_dot = False
    if parts:
        yield parts


def ephemeral_names(node: Node) -> dict[str, str]:
    """Return the ids of the ephemeral models in a node's SQL, by the names of their CTEs."""
    return {words[0].strip('"`'): c.id for c in node.extra_ctes if (words := (c.sql or "").split())}


def cte_places(sql: str, names: Container[str], dialect: str) -> Iterator[tuple[int, int]]:
    """Yield the numbers of the first and the last token of each CTE with one of some names."""
    tokens = tokens_of(sql, dialect)
    for at, token in enumerate(tokens):
        if token.text in names and [t.text.lower() for t in tokens[at + 1 : at + 3]] == ["as", "("]:
            depths = accumulate(_DEPTHS.get(t.token_type, 0) for t in tokens[at + 2 :])
            yield at, next((n for n, depth in enumerate(depths, at + 2) if not depth), at + 2)


def without_ctes(sql: str, names: Container[str], dialect: str) -> str:
    """Take out the CTEs that dbt has put first, for ephemeral models."""
    tokens = tokens_of(sql, dialect)
    if not (places := list(cte_places(sql, names, dialect))):
        return sql
    (keyword, first), last = tokens[places[0][0] - 1 : places[0][0] + 1], tokens[places[-1][1]]
    if sql.startswith(",", last.end + 1):
        return sql[: first.start].rstrip(" ") + " " + sql[last.end + 2 :].lstrip(" ")
    return sql[: keyword.start] + sql[last.end + 1 :].removeprefix(" ")


def tidy(sql: str, template: str, dialect: str) -> str:
    """Remove the blank lines and spaces that Jinja left, and keep those that the author wrote."""
    if not (tokens := tokens_of(sql, dialect)):
        return sql.strip()
    if tokens[-1].token_type is TokenType.SEMICOLON:
        sql = edited(sql, [(tokens[-1].start, tokens[-1].end + 1, "")])
    # A line break within a string is data, so those lines count as one.
    inside = {t.start + m.start() for t in tokens for m in re.finditer("\n", text_of(sql, t))}
    breaks = [m.start() for m in re.finditer("\n", sql) if m.start() not in inside]
    lines = [sql[start + 1 : end].rstrip() for start, end in pairwise([-1, *breaks, len(sql)])]
    written = [line.strip() for line in template.splitlines()]
    above = {line for line, following in pairwise(written) if not following}
    below = {line for previous, line in pairwise(written) if not previous}
    known, kept, after_blank = set(written), list[str](), False
    for line in lines:
        if line and kept and _continues(kept[-1], line.strip(), known):
            kept[-1] += " " * (line.strip() != ",") + line.strip()
        elif line and not _DIRECTIVE.match(line):
            sides = [(kept[-1].strip(), above), (line.strip(), below)] if kept else []
            votes = [text in spaced for text, spaced in sides if text in known]
            kept += [""] * (after_blank and any(votes) and all(votes)) + [line]
        after_blank = not line
    text = "\n".join(kept)
    return (text if inside else textwrap.dedent(text)).lstrip()


def _continues(previous: str, line: str, written: set[str]) -> bool:
    """Tell whether a macro has broken a line, as between a value and its `as name`."""
    is_comma = line == "," and not any(each.startswith(",") for each in written)
    is_cut = (is_comma or re.match(r"(?i)as\b", line)) and line not in written
    is_open = re.search(r"(?i)\sas$|^\s*,$", previous) and previous.strip() not in written
    return bool(is_open or is_cut) and not re.search("--|#|//", previous)


def as_subquery(sql: str, dialect: str) -> str:
    """Return SQL in parentheses, indented unless that would change a string."""
    is_plain = not any("\n" in text_of(sql, token) for token in tokens_of(sql, dialect))
    return f"(\n{textwrap.indent(sql, '    ') if is_plain else sql}\n)"


def created_from(statement: str, dialect: str) -> str:
    """Return the query of `CREATE … AS query`, or nothing if the statement is of another form."""
    tokens, depth, start = tokens_of(statement, dialect), 0, None
    if not tokens or tokens[0].token_type is not TokenType.CREATE:
        return ""
    for index, token in enumerate(tokens):
        kind = token.token_type
        depth += _DEPTHS.get(kind, 0)
        if depth == 0 and kind is TokenType.SEMICOLON:
            tokens = tokens[:index]
            break
        if depth == 0 and kind is TokenType.ALIAS and start is None:
            start = index
    if start is None or len(tokens) < start + 3:
        return ""
    opening, closing = tokens[start + 1], tokens[-1]
    if opening.token_type is TokenType.L_PAREN and dialect != "bigquery":  # Its views have none.
        return statement[opening.end + 1 : closing.start]
    return statement[tokens[start].end + 1 : closing.end + 1]


def fixed_texts(template: str) -> list[str]:
    """Return the SQL that a template writes whatever its Jinja decides, with no white space."""
    found, depth, done = [], 0, 0
    for tag in _JINJA.finditer(template):
        found += [template[done : tag.start()]] * (depth == 0)
        if block := _OPENS.match(tag[0]):
            depth += -1 if block[1] else 1
        done = tag.end()
    return [text for each in (*found, template[done:]) if (text := squeezed(each))]


def squeezed(sql: str) -> str:
    return "".join(sql.split())
