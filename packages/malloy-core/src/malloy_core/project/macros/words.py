"""SQL as words that can be replaced, and written again on one line with no comments."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from sqlglot import Dialect, exp

from malloy_core.project.sql_blocks import dialects_for, parse, tokens_of

_NAME = re.compile(r'[^\W\d][\w$]*|".+"|`.+`', re.DOTALL)
_GIVEN = re.compile(r"\$(?=(WATERMARK|PARTITION_[A-Z]+)(?![\w$]))")
"""To some dialects, `$A … $B` would be a quoted text."""
_OPERATOR = re.compile(r"[-+*/%=<>]|[<>!]=|<>|\|\|")
_OPERAND_EDGE = re.compile(r"[\w'\"`()\[\]]")
_CALL = re.compile(r"\b\w+(?=\s*\()")
_TAKES_A_LAMBDA = re.compile(
    r"(^|_)(transform|filter|apply|reduce|aggregate|match|sort|zip_with|columns)(_|$)|^regexp"
)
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


def read_sql(text: str, dialects: Sequence[str], macros: Collection[str] = ()) -> Sql | None:
    """Read a query in the first dialect that can parse it, or else that can split it into words."""
    parsed = ((tree, each) for each in dialects if (tree := tree_of(text, each, macros)))
    tree, parsing = next(parsed, (None, ""))
    for dialect in [parsing] if parsing else dialects:
        if (words := words_of(text, dialect)) is not None:
            return Sql(text, words, tree, dialect)
    return None


def tree_of(text: str, dialect: str, macros: Collection[str]) -> exp.Query | None:
    """Parse a query so that each call of a macro is `Anonymous`, and each `Lambda` is one."""

    def masked(call: re.Match[str]) -> str:
        is_mistaken = call[0].casefold() in macros and call[0].upper() in known_functions()
        return "_" * len(call[0]) if is_mistaken else call[0]

    plain = _GIVEN.sub("_", text)
    tree = parse(code := _CALL.sub(masked, plain), dialect)
    if tree is None or (code == plain and "->" not in code):
        return tree
    tree = tree.copy()
    for call in tree.find_all(exp.Anonymous):
        if not call.name.strip("_") and (start := start_of(call)) is not None:
            call.set("this", text[start : start + len(call.name)])
    for arrow in list(tree.find_all(exp.Lambda)):
        if _reads_json(arrow, macros):
            name = arrow.expressions[0].name
            read = exp.JSONExtract(this=arrow.expressions[0], expression=arrow.this)
            for each in list(arrow.replace(read).find_all(exp.Identifier)):
                if each.name == name and not isinstance(each.parent, exp.Column):
                    each.replace(exp.Column(this=each.copy()))
    return tree


def _reads_json(arrow: exp.Lambda, macros: Collection[str]) -> bool:
    """To sqlglot, any argument `a -> b` is a lambda, even that of `jsonb_typeof(data -> 'id')`."""
    call = arrow.parent
    if arrow.args.get("colon") or len(arrow.expressions) > 1 or not isinstance(call, exp.Func):
        return False
    name = (call.name if isinstance(call, exp.Anonymous) else call.sql_name()).casefold()
    if name in macros:  # It may pass a lambda on, and a lambda uses its parameter.
        used = {each.name for each in arrow.this.find_all(exp.Identifier)}
        return arrow.expressions[0].name not in used
    has_list = name == "columns" or isinstance(call.parent, exp.Dot)  # As in `a.list_filter(…)`.
    first: exp.Expr = next(call.iter_expressions())
    return (first is arrow and not has_list) or not _TAKES_A_LAMBDA.search(name)


@cache
def known_functions() -> frozenset[str]:
    """Return, in upper case, those that sqlglot knows of any database."""
    parsers = (Dialect.get_or_raise(each).parser_class for each in dialects_for(""))
    return frozenset(name for each in parsers for name in (*each.FUNCTIONS, *each.FUNCTION_PARSERS))


def words_of(text: str, dialect: str) -> list[Word] | None:
    """Return None if a quote or a comment is not closed."""
    if (tokens := tokens_of(_GIVEN.sub("_", text), dialect)) is None:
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
