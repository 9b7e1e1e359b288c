"""Takes out of a SQL block what a changed row could leave it by. This imports sqlglot.

The user's text is edited, and not written anew, so its placeholders and its dialect stay.
"""

import re
from collections.abc import Collection, Iterator

from sqlglot import TokenType, exp
from sqlglot.tokenizer_core import Token

from malloy_core.compile.sql_steps import CLAUSES, behind, leading_side, queries_in, tree_of
from malloy_core.dialects import sqlglot_dialect
from malloy_core.project.graph import Edit
from malloy_core.project.sql_blocks import is_volatile, parse, tokens_of

_NUMBER = "^ *[-+]?[0-9.]+([eE][-+]?[0-9]+)? *$"
_CLOCK = re.compile("now|current|today|date|time|age$|rand", re.IGNORECASE)
_FILTERING = re.compile(r"\b(where|having|qualify|join|except|intersect)\b", re.IGNORECASE)
"""For SQL that cannot be parsed."""


def without_filters(
    sql: str, dialect: str, watermark: Collection[str], key: Collection[str]
) -> tuple[str, bool]:
    """Return SQL with a row for each key of its input, and whether that was fully possible."""
    tree = tree_of(sql, dialect, watermark)
    if tree is None:
        return sql, not _FILTERING.search(sql)
    block = _Block(sql, dialect, tree, watermark, key)
    edits = [edit for query in queries_in(tree) for edit in block.edits(query)]
    found = {*filter(None, edits), *(block.guards() if any(edits) else ())}
    for start, end, text in sorted(found, reverse=True):
        sql = sql[:start] + text + sql[end:]
    return sql, None not in edits


def with_nulls_for_errors(sql: str, dialect: str, names: Collection[str]) -> str:
    """Return a whole statement with TRY around what computes these columns, if the dialect has it.

    So too for the values that joins compare. The result is empty if none of these is computed.
    """
    tree = parse(sql, dialect) if sql else None
    if tree is None:
        return ""
    found = behind(tree, [name.lower() for name in names])
    ons = filter(None, (join.args.get("on") for join in tree.find_all(exp.Join)))
    found += (side for on in ons for eq in on.find_all(exp.EQ) for side in (eq.left, eq.right))
    calls = {
        call
        for each in found
        for call in each.find_all(exp.Func, exp.Binary)
        if call.find(exp.Column) and not call.find(exp.AggFunc, exp.Window, exp.Query)
    }
    if not calls:
        return ""
    if dialect not in ("duckdb", "trino"):
        return sql
    # A GROUP BY may repeat the expression, and has to match.
    tried = tree.transform(
        lambda node: exp.Anonymous(this="TRY", expressions=[node.copy()]) if node in calls else node
    )
    return tried.sql(sqlglot_dialect(dialect))


def _span(node: exp.Expr) -> tuple[int, int]:
    """Return where a node's names and literals are, which alone have a known place."""
    placed = [each.meta for each in node.walk() if "start" in each.meta]
    starts, ends = ([each[edge] for each in placed] for edge in ("start", "end"))
    return min(starts, default=0), max(ends, default=0) + 1


def _columns(node: exp.Expr) -> set[str]:
    return {column.name.lower() for column in node.find_all(exp.Column)}


def _is_link(term: exp.Expr) -> bool:
    """Whether a condition may be what joins two tables."""
    if not isinstance(term, exp.EQ) or term.find(exp.Query):
        return False
    left, right = (side.find(exp.Column) for side in (term.left, term.right))
    return bool(left and right and not (left.table and left.table == right.table))


def _is_product(join: exp.Join) -> bool:
    return not (join.args.get("on") or join.args.get("using") or join.method)


def _links_by_join(select: exp.Select, links: list[exp.Expr]) -> dict[int, list[exp.Expr]]:
    """Give each condition to the comma before the last table that it names, or to the last join."""
    joins = select.args["joins"]
    places = {join.this.alias_or_name.lower(): place for place, join in enumerate(joins)}
    places[select.args["from_"].this.alias_or_name.lower()] = -1
    found: dict[int, list[exp.Expr]] = {}
    for link in links:
        tables = (column.table.lower() for column in link.find_all(exp.Column))
        place = max(places.get(table, len(joins) - 1) for table in tables)
        is_open = place >= 0 and _is_product(joins[place])
        found.setdefault(place if is_open else len(joins) - 1, []).append(link)
    return found


class _Block:
    """A SQL block's edits. None stands for a condition that cannot be taken out."""

    def __init__(
        self,
        sql: str,
        dialect: str,
        tree: exp.Query,
        watermark: Collection[str],
        key: Collection[str],
    ) -> None:
        self.dialect, self.has_watermark = dialect, bool(watermark)
        self.tokens = tokens_of(sql, dialect) or []
        self.key_casts, time_casts = (
            [cast for each in behind(tree, names) for cast in each.find_all(exp.Cast)]
            for names in (key, watermark)
        )
        self.cast = set[str]().union(*map(_columns, (*self.key_casts, *time_casts)))

    def edits(self, query: exp.Expr) -> Iterator[Edit | None]:
        if isinstance(query, exp.Except | exp.Intersect):
            token = self._before(query.right, TokenType.EXCEPT, TokenType.INTERSECT)
            yield (token.start, token.end + 1, "UNION") if token else None
        recursion = query.find_ancestor(exp.With)
        is_step = isinstance(query.parent, exp.Union) and recursion and recursion.recursive
        if not isinstance(query, exp.Select) or is_step:  # Its conditions end the recursion.
            return
        joins = [
            join
            for join in query.args.get("joins") or ()
            if not isinstance(join.this, exp.Lateral | exp.Unnest) and join.method != "ASOF"
        ]
        products = list(filter(_is_product, joins))
        for join in (join for join in joins if join not in products):
            yield from self._outer(join, join.args.get("on"))
        for clause in filter(None, map(query.args.get, CLAUSES)):
            whole = clause.this.unnest()
            terms = list(whole.flatten()) if isinstance(whole, exp.And) else [whole]
            kept = list(filter(self._stays, terms))
            if not (token := self._before(clause, TokenType[clause.key.upper()])):
                continue
            if products and clause.key == "where" and (links := list(filter(_is_link, terms))):
                every, own = query.args["joins"], _links_by_join(query, links)
                places = range(len(every) - len(products), len(every))
                if products == every[places[0] :] and all(place in own for place in places):
                    ends = [(self._keyword(join) or (0, 0))[0] for join in products[1:]]
                    for place, end in zip(places, [*ends, token.start], strict=True):
                        yield from self._outer(every[place], on := exp.and_(*own[place]))
                        yield end, end, f" ON {self._text(on)} "
                else:  # Without them, every row would meet every other.
                    kept += links
                    yield None
            if len(kept) < len(terms):
                rest = exp.and_(exp.true(), *kept)
                place = token.end + 1
                yield None if rest.find(exp.Query) else (place, place, f" {self._text(rest)} OR ")

    def _outer(self, join: exp.Join, on: exp.Expr | None) -> Iterator[Edit | None]:
        """Make a join keep all the rows that have a watermark."""
        side = leading_side(join)
        if side == "FULL" and on and not _is_link(on.unnest()):  # Not every database can do that.
            side = "LEFT"
        keyword = self._keyword(join)
        if join.kind in ("SEMI", "ANTI"):  # An anti join that matches nothing keeps every row.
            yield (*keyword, " ANTI JOIN ") if keyword else None
            yield self._never(join)
        elif on and on.find(exp.Query) and not join.side:
            yield None
        elif not join.side or (join.side, side) == ("LEFT", "RIGHT"):
            yield (*keyword, f" {side} JOIN ") if keyword else None

    def _keyword(self, join: exp.Join) -> tuple[int, int] | None:
        """Return where a join's comma, or its words such as INNER JOIN, are."""
        if not (last := self._before(join.this, TokenType.JOIN, TokenType.COMMA)):
            return None
        words = len([word for word in (join.side, join.kind) if word])
        words *= last.token_type is TokenType.JOIN
        return self.tokens[self.tokens.index(last) - words].start, last.end + 1

    def _never(self, join: exp.Join) -> Edit | None:
        """Make a join's condition false."""
        on, using = join.args.get("on"), join.args.get("using")
        if on and not isinstance(on, exp.Or) and (token := self._before(on, TokenType.ON)):
            return token.start, token.end + 1, "ON FALSE AND "
        if using and (token := self._before(using[0], TokenType.USING)):
            later = self.tokens[self.tokens.index(token) :]
            last = next(each for each in later if each.token_type is TokenType.R_PAREN)
            return token.start, last.end + 1, "ON FALSE "
        return None

    def _stays(self, term: exp.Expr) -> bool:
        """Whether a condition follows the clock, or is what lets the key or watermark be cast."""
        is_range = term.find(exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Between)
        is_plain = not (is_range or term.find(exp.Query, exp.AggFunc, exp.Window))
        if is_plain and set() < _columns(term) <= self.cast:
            return True
        term = exp.paren(term)
        # An archive has no window to confine a mistake to, so there any function may be a clock.
        for call in list(term.find_all(exp.Anonymous)) if self.has_watermark else ():
            if not _CLOCK.search(call.name):
                call.replace(exp.Tuple(expressions=call.expressions))
        return is_volatile(f"SELECT {self._text(term)}", self.dialect)

    def guards(self) -> Iterator[Edit]:
        """Give null to the cast of a key that is no number, which only a filter kept from it."""
        for cast in self.key_casts:
            if isinstance(cast.this, exp.Column) and cast.to.is_type(*exp.DataType.NUMERIC_TYPES):
                text = exp.cast(cast.this, "VARCHAR")
                fits = exp.RegexpLike(this=text, expression=exp.Literal.string(_NUMBER))
                yield *_span(cast.this), f"({self._text(exp.case().when(fits, cast.this))})"

    def _text(self, node: exp.Expr) -> str:
        return node.sql(sqlglot_dialect(self.dialect), comments=False)

    def _before(self, node: exp.Expr, *types: TokenType) -> Token | None:
        """Return the keyword that a node follows."""
        start = _span(node)[0]
        return next((t for t in self.tokens[::-1] if t.token_type in types and t.end < start), None)
