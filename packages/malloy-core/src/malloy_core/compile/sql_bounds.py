"""Which columns of a SQL model `$WATERMARK` bounds. This imports sqlglot, which is slow.

A column is bounded if the filters keep all the input of the rows in which it is at or after the
given's value. Only then are a run's rows those that a whole build would have from its start on.
"""

from collections.abc import Iterator

from sqlglot import exp

from malloy_core.project.sql_blocks import cte_of, meant, parse

TRUNCATIONS = exp.DateTrunc, exp.TimestampTrunc, exp.DatetimeTrunc
_GIVEN = "$WATERMARK"


def bounded_columns(sql: str, dialect: str) -> set[str]:
    """Return their names in lower case, given SQL that has the given as the text '$WATERMARK'."""
    tree = parse(sql, dialect)
    found = _Bounds().of(tree) if tree else set()
    return {"*"} if found is None else found


class _Bounds:
    def __init__(self) -> None:
        self._known: dict[int, set[str] | None] = {}

    def of(self, query: exp.Expr) -> set[str] | None:
        """Return a query's bounded columns, or None if the given has no effect on it."""
        query = meant(query)
        if id(query) not in self._known:
            self._known[id(query)] = None  # A recursive CTE reaches itself.
            self._known[id(query)] = self._find(query)
        return self._known[id(query)]

    def _find(self, query: exp.Expr) -> set[str] | None:
        if isinstance(query, exp.SetOperation):
            sides = [meant(side) for side in (query.left, query.right)]
            found = [self._by_position(query, side) for side in sides]
            filtered = [each for each in found if each is not None]
            return set.intersection(*filtered) if filtered else None
        if cte := cte_of(query):  # Under RECURSIVE, rows may come from any of its earlier rows.
            return set() if self._uses(cte.this) else None
        if not isinstance(query, exp.Select):
            return set() if self._uses(query) else None
        clauses = [query.args.get("from_"), *(query.args.get("joins") or ())]
        sources = [clause.this for clause in clauses if clause]
        where = query.args.get("where")
        terms = _conjuncts(where.this) if where else ()
        own = [term for term in terms if isinstance(term, exp.GTE) and _is_given(term.right)]
        if self._uses(query, *sources, *own) or any(s.args.get("pivots") for s in sources):
            return set() if self._uses(query) else None
        alone = len(sources) == 1
        # For each filter, the expressions that it keeps at or after the given's value.
        limits = [{_text(term.left, alone)} for term in own]
        for source in sources:
            if (inner := self.of(source)) is not None:
                inner, tables = _renamed(source, inner), ("", source.alias_or_name)
                limits.append({_text(exp.column(c, t), alone) for c in inner for t in tables})
        return self._selected(query, limits, alone) if limits else None

    def _selected(self, select: exp.Select, limits: list[set[str]], alone: bool) -> set[str]:
        found = set()
        for item in select.selects:
            if not item.is_star:
                forms = _untruncated(item.unalias(), alone)
                found |= {item.output_name.lower()} if all(forms & s for s in limits) else set()
            elif not any((item.find(exp.Star) or item).args.get(a) for a in ("replace", "rename")):
                table = "" if alone else item.text("table").lower()
                parts = (text.rpartition(".") for text in set.intersection(*limits))
                found |= {name for own, _, name in parts if name.isidentifier() and own == table}
        return found

    def _by_position(self, union: exp.SetOperation, side: exp.Expr) -> set[str] | None:
        found = self.of(side)
        if found is None or not isinstance(side, exp.Query) or union.args.get("by_name"):
            return found
        if side.is_star and union.is_star:
            return found
        names = zip(side.named_selects, union.named_selects, strict=False)
        return {first.lower() for own, first in names if own.lower() in found}

    def _uses(self, query: exp.Expr, *apart_from: exp.Expr) -> bool:
        """Tell whether the given reaches a query, other than through some of its parts."""
        skipped = {id(each) for each in (*apart_from, query.args.get("with_"))}
        for node in query.walk(prune=lambda node: id(node) in skipped):
            if id(node) in skipped:
                continue
            if _is_given(node) or (cte_of(node) and self.of(node) is not None):
                return True
        return False


def _renamed(source: exp.Expr, bounded: set[str]) -> set[str]:
    """Return what a source's bounded columns are called after a list such as `AS t(a, b)`."""
    cte, query = cte_of(source), meant(source)
    if not (new := source.alias_column_names or (cte.alias_column_names if cte else [])):
        return bounded
    if not isinstance(query, exp.Query) or query.is_star:
        return set()
    old = [each.output_name.lower() for each in query.selects]
    names = zip(old, [*new, *old[len(new) :]], strict=False)
    return {name.lower() for before, name in names if before in bounded}


def _conjuncts(condition: exp.Expr) -> Iterator[exp.Expr]:
    if isinstance(condition := condition.unnest(), exp.And):
        for term in condition.flatten():
            yield from _conjuncts(term)
    else:
        yield condition


def _is_given(node: exp.Expr) -> bool:
    return node.is_string and node.name == _GIVEN


def _untruncated(value: exp.Expr, alone: bool) -> set[str]:
    """Return an expression, and each that is never earlier because this one truncates it."""
    forms = {_text(value := value.unnest(), alone)}
    is_day = (
        isinstance(value, exp.Date | exp.TsOrDsToDate) and len([*value.iter_expressions()]) == 1
    )
    is_day |= isinstance(value, exp.Cast) and value.to.is_type("date")
    is_cut = isinstance(value, TRUNCATIONS) and not value.args.get("zone")
    return forms | _untruncated(value.this, alone) if is_day or is_cut else forms


def _text(value: exp.Expr, alone: bool) -> str:
    """Return an expression as text, without its columns' table if there is only one."""

    def plain(node: exp.Expr) -> exp.Expr:
        if not isinstance(node, exp.Column):
            return node
        return exp.column(node.name.lower(), None if alone else node.table.lower(), quoted=False)

    return value.unnest().transform(plain).sql(comments=False)
