"""SQL as words that can be replaced, and written again on one line with no comments."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from malloy_core.project.sql_blocks import parse

_NAME = re.compile(r'[^\W\d][\w$]*|".+"|`.+`', re.DOTALL)
_GIVEN = re.compile(r"\$(?=(WATERMARK|PARTITION_[A-Z]+)(?![\w$]))")
"""To some dialects, `$A … $B` would be a quoted text."""
_OPERATOR = re.compile(r"[-+*/%=<>]|[<>!]=|<>|\|\|")
_OPERAND_EDGE = re.compile(r"[\w'\"`()\[\]]")
_BEFORE_BRACKETS = re.compile(
    "and|as|by|distinct|else|exists|filter|from|having|in|join|not|on|or|over|select|then|"
    "using|values|when|where"
)


class Word(NamedTuple):
    """One token, as it is written."""

    text: str
    start: int
    end: int
    gap: str
    """What to write before it. Wherever that is safe, it does not depend on the layout."""

    @property
    def name(self) -> str:
        """What it compares as, if it can be a name."""
        return self.text.strip('"`').casefold() if _NAME.fullmatch(self.text) else ""


class Sql(NamedTuple):
    text: str
    words: list[Word]
    tree: exp.Query | None
    dialect: str


def read_sql(text: str, dialects: Sequence[str]) -> Sql | None:
    """Read a query in the first dialect that can parse it, or else that can split it into words."""
    plain = _GIVEN.sub("_", text)
    parsing = next((each for each in dialects if parse(plain, each)), None)
    for dialect in [parsing] if parsing else dialects:
        if (words := words_of(text, dialect)) is not None:
            return Sql(text, words, parse(plain, dialect), dialect)
    return None


def words_of(text: str, dialect: str) -> list[Word] | None:
    """Return None if a quote or a comment is not closed."""
    try:
        tokens = sqlglot.tokenize(_GIVEN.sub("_", text), dialect=dialect)
    except SqlglotError:
        return None
    words: list[Word] = []
    for token in tokens:
        written = text[token.start : token.end + 1]
        if re.fullmatch(r"[A-Za-z\s]+", written):  # Such as GROUP BY.
            written = " ".join(written.split())
        gap = _gap(words[-1], written, token.start, dialect) if words else ""
        words.append(Word(written, token.start, token.end + 1, gap))
    return words


def _gap(before: Word, text: str, start: int, dialect: str) -> str:
    if before.text in "([" or text in ")],":
        return ""
    if text == "(" and before.name:
        return " " if _BEFORE_BRACKETS.fullmatch(before.name) else ""
    # In BigQuery, a dash may be part of a project's name.
    is_dash = dialect == "bigquery" and "-" in (before.text, text)
    follows = _OPERATOR.fullmatch(before.text) and (text == "-" or _OPERAND_EDGE.match(text))
    precedes = _OPERATOR.fullmatch(text) and _OPERAND_EDGE.match(before.text[-1])
    is_spaced = before.text == "," or ((follows or precedes) and not is_dash)
    return " " if is_spaced or before.end < start else ""


def one_line(words: Iterable[Word]) -> str:
    return "".join(word.gap + word.text for word in words).strip()


def closing(words: Sequence[Word], opening: int) -> tuple[int, list[range]] | None:
    """Return where a bracket closes, if it does, and the items between the commas in it."""
    depth, first, items = 0, opening + 1, []
    for at in range(opening, len(words)):
        text = words[at].text
        depth += (text in ("(", "[", "{")) - (text in (")", "]", "}"))
        if depth == 0 or (depth == 1 and text == ","):
            items.append(range(first, at))
            first = at + 1
        if depth == 0:
            return at, items if at > opening + 1 else []
    return None


def is_name(words: Sequence[Word]) -> bool:
    """Whether the words are one name, with any qualifiers."""
    dots = all(word.text == "." for word in words[1::2])
    return len(words) % 2 == 1 and dots and all(word.name for word in words[::2])


def is_enclosed(words: Sequence[Word]) -> bool:
    """Whether no operator could split the words: `(a + b)` and `f(a)`, not `NOT (a)`."""
    is_call = len(words) > 1 and words[0].name not in ("", "not", "interval", "distinct")
    opening = int(is_call)
    found = words[opening].text == "(" and closing(words, opening)
    return bool(found and found[0] == len(words) - 1)


def start_of(node: exp.Expr | None) -> int | None:
    """Return where a name or a call starts, if sqlglot has recorded that."""
    start: int | None = node.meta.get("start") if node else None
    return start
