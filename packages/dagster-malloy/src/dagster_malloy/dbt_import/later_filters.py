"""Puts the filter of a later run back into compiled SQL, to see which rows it holds back.

A watermark filters the whole result. In one branch of a union, after an `OR`, in a join's `ON` or
in a subquery, the same words let older rows through, which a watermark would miss.
"""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate

from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.scope import Scope, build_scope

from malloy_core.project.graph import edited
from malloy_core.project.sql_blocks import parse

_MARK = "later_run_only"
_WORD = re.compile(r"(?s)\{\{.*?\}\}|\{%.*?%\}|\w+|\S")
_MOST_PLACES = 30
"""How many places are tried for a filter that has Jinja on both sides."""


def filters_result(
    sql: str, around: Sequence[str], filters: Sequence[tuple[str, str]], column: str, dialect: str
) -> bool:
    """Tell whether each row of the result has passed a filter on the value that it has in a column.

    `around` has the template's text before, between and after the filters. Each filter is its
    keyword, `where` or `and`, and the value that it compares.
    """
    edits = []
    for (keyword, value), places in zip(filters, _places(sql, around), strict=True):
        tried = ((at, at, f"\n{keyword} {_MARK}({value})\n") for at in places[:_MOST_PLACES])
        fitting = (edit for edit in tried if _is_a_condition(edited(sql, [edit]), dialect))
        if not (edit := next(fitting, None)):
            return False
        edits.append(edit)
    query = parse(edited(sql, edits), dialect)
    try:
        scope = query and build_scope(query)
        return bool(scope and _is_filtered(scope, column.casefold(), {}))
    except SqlglotError:  # Such as two tables with one alias.
        return False


def _places(sql: str, around: Sequence[str]) -> Iterator[list[int]]:
    """Yield where in compiled SQL each gap of its template may be."""
    pieces, words = [_WORD.findall(text) for text in around], list(_WORD.finditer(sql))
    written = [word for piece in pieces for word in piece]
    runs = SequenceMatcher(None, written, [w[0] for w in words], False).get_matching_blocks()
    found = {run.a + n: run.b + n for run in runs for n in range(run.size)}
    found |= {-1: -1, len(written): len(words)}
    starts = [*(word.start() for word in words), len(sql)]
    for gap in accumulate(map(len, pieces[:-1])):
        before, after = max(n for n in found if n < gap), min(n for n in found if n >= gap)
        between = starts[found[before] + 1 : found[after] + 1]
        yield between[-1:] if after == gap else between[:1] if before == gap - 1 else between


def _is_a_condition(sql: str, dialect: str) -> bool:
    query = parse(sql, dialect)
    return bool(query and any(map(_compared, query.find_all(exp.Select))))


def _compared(select: exp.Select) -> list[exp.Column]:
    """Return the columns in those of a SELECT's filters that every row must pass."""
    where, joining = select.args.get("where"), (exp.And, exp.Paren)
    terms = where.this.walk(prune=lambda term: not isinstance(term, joining)) if where else ()
    marks = (t for t in terms if isinstance(t, exp.Anonymous) and t.name.lower() == _MARK)
    return [column for mark in marks for column in mark.find_all(exp.Column)]


def _is_filtered(scope: Scope, name: str, known: dict[tuple[Scope, str], bool]) -> bool:
    if (scope, name) not in known:
        known[scope, name] = False  # A recursive CTE reads itself.
        known[scope, name] = _follow(scope, name, known)
    return known[scope, name]


def _follow(scope: Scope, name: str, known: dict[tuple[Scope, str], bool]) -> bool:
    select = scope.expression
    if isinstance(select, exp.Union):
        sides = {id(select.left.unnest()), id(select.right.unnest())}
        branches = [each for each in scope.traverse() if id(each.expression) in sides]
        return len(branches) == 2 and all(_is_filtered(each, name, known) for each in branches)
    if not isinstance(select, exp.Select):
        return False
    own = next((each for each in select.selects if each.alias_or_name.casefold() == name), None)
    stars = [_names(each)[0] for each in select.selects if each.is_star]
    # Each input is a name, and the tables that it may be from. An empty one stands for any.
    columns = map(_names, own.find_all(exp.Column)) if own else ()
    inputs = [(column, [table]) for table, column in columns] if own else [(name, stars)]

    def may_be(table: str, tables: list[str]) -> bool:
        return not table or bool({"", table} & {*tables})

    compared = [_names(column)[0] for column in _compared(select)]
    if compared and all(any(may_be(t, tables) for _, tables in inputs) for t in compared):
        return True
    sources = {alias.casefold(): source for alias, (_, source) in scope.selected_sources.items()}
    return bool(inputs) and all(
        any(
            isinstance(source, Scope) and _is_filtered(source, column, known)
            for alias, source in sources.items()
            if may_be(alias, tables)
        )
        for column, tables in inputs
    )


def _names(column: exp.Expr) -> tuple[str, str]:
    return column.text("table").casefold(), column.name.casefold()
