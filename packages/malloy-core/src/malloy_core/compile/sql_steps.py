"""The steps of a SQL block that combine rows. This imports sqlglot, which is slow."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from sqlglot import exp

from malloy_core.project.sql_blocks import each_once, meant, parse

_FORWARD = exp.Lead, exp.LastValue, exp.NthValue, exp.Ntile, exp.PercentRank, exp.CumeDist
_PLAIN = exp.Cast, exp.DateTrunc, exp.TimestampTrunc, exp.Date, exp.Max, exp.Coalesce, exp.Greatest
_COMBINING = re.compile(r"\b(group|over|limit|fetch|top|distinct|pivot)\b", re.IGNORECASE)
"""For SQL that cannot be parsed."""
CLAUSES = "where", "having", "qualify"


class Step(NamedTuple):
    """Like a `Grouping`, with the columns of a SELECT in lower case."""

    columns: frozenset[str] = frozenset()
    ordered: frozenset[str] = frozenset()


_Known = dict[int, list[Step]]
"""The steps of the queries that have been looked at, by their ids."""


def tree_of(sql: str, dialect: str, watermark: Collection[str]) -> exp.Query | None:
    """Parse SQL, and mark each join that the given columns may come from. See `leading_side`."""
    tree = parse(sql, dialect)
    if tree and watermark:
        _mark_joins(tree := tree.copy(), watermark, set())
    return tree


def leading_side(join: exp.Join) -> str:
    """Return the kind of outer join that keeps every row with a watermark. FULL is for doubt."""
    return str(join.meta.get("side", "LEFT"))


def _mark_joins(query: exp.Expr, names: Collection[str], seen: set[object]) -> None:
    if (visit := (id(query := meant(query)), frozenset(names))) in seen:
        return
    seen.add(visit)
    if not (isinstance(query, exp.Select) and query.args.get("from_")):
        for side in _beneath(query):
            _mark_joins(side, names, seen)
        return
    wanted = set()
    for item in query.expressions:
        if item.is_star:
            wanted |= {(item.text("table").lower(), name) for name in names}
        elif item.output_name.lower() in names:
            wanted |= {(each.table.lower(), _name(each)) for each in item.find_all(exp.Column)}
    for clause in (query.args["from_"], *(query.args.get("joins") or ())):
        source = meant(clause.this)
        listed = {*map(str.lower, source.named_selects)} if isinstance(source, exp.Query) else {"*"}
        own = {name for table, name in wanted if table == clause.this.alias_or_name.lower()}
        own |= {name for table, name in wanted if not table and name in listed}
        possible = {name for table, name in wanted if not table and "*" in listed}
        if own:
            clause.meta["side"] = "FULL" if "side" in query.args["from_"].meta else "RIGHT"
            clause.meta["leads"] = True
        elif possible and query.args["from_"].meta.get("leads") is None:
            clause.meta["side"] = "FULL"
        if own or possible:
            _mark_joins(source, own | possible, seen)


def is_joined(tree: exp.Query | None) -> bool:
    """Whether the watermark of `tree_of` comes from a joined table."""
    return any(join.meta.get("leads") for join in (tree.find_all(exp.Join) if tree else ()))


def steps_in(sql: str, tree: exp.Query | None, *, joined: bool) -> list[Step]:
    """Return the steps on the tables that SQL takes its rows from or, with `joined`, on any."""
    if tree is None:
        return [Step()] if _COMBINING.search(sql) else []
    return _steps(tree, None if joined else first_tables(tree), {})


def behind(tree: exp.Query, names: Collection[str]) -> list[exp.Expr]:
    """Return the expressions that SQL gives these names to, and those behind their columns."""
    found, wanted = list[exp.Expr](), set(names)
    aliases = list(tree.find_all(exp.Alias))
    while new := [each for each in aliases if each.alias.lower() in wanted]:
        aliases = [each for each in aliases if each.alias.lower() not in wanted]
        found += (each.this for each in new)
        wanted |= {_name(column) for each in new for column in each.find_all(exp.Column)}
    return found


def calls_behind(sql: str, dialect: str, names: Collection[str]) -> list[exp.Expr]:
    """Return the calls and operators behind columns that make a `WatermarkOrigin.computed`."""
    tree = parse(sql, dialect)
    found = behind(tree, names) if tree else ()
    calls = (call for each in found for call in each.find_all(exp.Func, exp.Binary))
    return [call for call in calls if not isinstance(call, _PLAIN)]


def has_window(sql: str, dialect: str) -> bool:
    """Whether SQL calls a window function."""
    tree = parse(sql, dialect)
    return bool(tree and tree.find(exp.Window))


def totals_in(sql: str, dialect: str) -> set[str]:
    """Return, in lower case, the names that SQL gives to aggregates other than MAX."""
    tree = parse(sql, dialect)
    return {
        alias.alias.lower()
        for alias in (tree.find_all(exp.Alias) if tree else ())
        if any(not isinstance(each, exp.Max) for each in alias.find_all(exp.AggFunc))
    }


def _name(node: exp.Expr) -> str:
    return node.name.lower() if isinstance(node, exp.Column) else ""


def _beneath(query: exp.Expr) -> list[exp.Expr]:
    """Return what a query takes its rows from: its first source, and the join of its watermark."""
    if isinstance(query, exp.SetOperation):
        return [meant(query.left), meant(query.right)]
    source = query.args.get("from_") if isinstance(query, exp.Select) else None
    joins = (join for join in query.args.get("joins") or () if join.meta.get("leads"))
    return [meant(each.this) for each in (source, *joins)] if source else []


def queries_in(query: exp.Expr) -> Iterator[exp.Expr]:
    """Yield a query, and all that it takes its rows from."""
    return each_once(query, _beneath)


def first_tables(query: exp.Expr) -> set[str]:
    """Return the tables that a query's own rows come from."""
    return {_table(each) for each in queries_in(query) if not _beneath(each)} - {""}


def _table(node: exp.Expr) -> str:
    if isinstance(node, exp.Table):
        return ".".join((part.name or part.sql(comments=False)).lower() for part in node.parts)
    is_embedded = isinstance(node, exp.Select) and not node.args.get("from_")
    return f"({node.sql(comments=False)})" if is_embedded else ""


def _reads(query: exp.Expr, tables: set[str]) -> bool:
    """Whether a query reads one of the tables anywhere, under a longer or shorter name too."""
    nodes = each_once(query, lambda each: each.find_all(exp.Table, exp.Select))
    return any(
        f".{name}".endswith(f".{each}") or each.endswith(f".{name}")
        for name in filter(None, map(_table, nodes))
        for each in tables
    )


def _steps(query: exp.Expr, tables: set[str] | None, known: _Known) -> list[Step]:
    if id(query := meant(query)) not in known:
        known[id(query)] = list(dict.fromkeys(_find_steps(query, tables, known)))
    return known[id(query)]


def _find_steps(query: exp.Expr, tables: set[str] | None, known: _Known) -> Iterator[Step]:
    if query.args.get("limit") or query.args.get("offset") or query.args.get("pivots"):
        yield Step()
    if isinstance(query, exp.SetOperation):
        for side in _beneath(query):
            names = zip(getattr(side, "named_selects", ()), query.named_selects, strict=False)
            renamed = {own.lower(): first.lower() for own, first in names}
            for step in _steps(side, tables, known):
                yield Step(*(frozenset(renamed.get(n, n) for n in each) for each in step))
    if not isinstance(query, exp.Select):
        if isinstance(query, exp.Pivot):
            yield Step()
        return
    for source in _beneath(query):
        for step in _steps(source, tables, known):
            keys, order = ([exp.column(name) for name in names] for names in step)
            yield Step(_following(query, keys), _growing(query, order))
    yield from _own_steps(query)
    yield from _other_reads(query, tables, known)


def _parts(select: exp.Select) -> list[exp.Expr]:
    """Return a SELECT's expressions, with its subqueries but without what is in those."""
    clauses = (select.args.get(name) for name in CLAUSES)
    roots = [*select.expressions, *filter(None, clauses)]
    return [n for root in roots for n in root.walk(prune=lambda n: isinstance(n, exp.Query))]


def _own_steps(select: exp.Select) -> Iterator[Step]:
    parts, group, distinct = _parts(select), select.args.get("group"), select.args.get("distinct")
    windows = [part for part in parts if isinstance(part, exp.Window)]
    calls = {id(call) for window in windows for call in window.this.walk()}
    if group and group.args.get("all"):
        plain = [each for each in select.expressions if not each.find(exp.AggFunc)]
        yield Step(_following(select, [each.unalias() for each in plain]))
    elif group or any(isinstance(part, exp.AggFunc) and id(part) not in calls for part in parts):
        yield Step(_following(select, _spelled_out(select, group.expressions if group else [])))
    if distinct and (on := distinct.args.get("on")):
        yield Step(_following(select, _spelled_out(select, on.expressions or [on.this])))
    named = {window.name: window for window in select.args.get("windows") or ()}
    for window in windows:
        args = {
            k: v for w in (named.get(window.alias, window), window) for k, v in w.args.items() if v
        }
        order = args["order"].expressions[:1] if "order" in args else []
        looks_ahead = "spec" in args and "FOLLOWING" in args["spec"].sql().upper()
        if looks_ahead or window.this.find(*_FORWARD) or any(o.args.get("desc") for o in order):
            order = []
        keys = _following(select, args.get("partition_by", []))
        yield Step(keys, _growing(select, [each.this for each in order]))


def _other_reads(select: exp.Select, tables: set[str] | None, known: _Known) -> Iterator[Step]:
    """Yield a step for each join or subquery that reads the same tables again."""
    first = first_tables(_beneath(select)[0]) if _beneath(select) else set()
    others = [(part, None) for part in _parts(select) if isinstance(part, exp.Query)]
    for other, join in [*others, *((j.this, j) for j in select.args.get("joins") or ())]:
        if tables is None:
            yield from (Step() for _ in _steps(other, tables, known))
        elif _reads(other, first if join and join.meta.get("leads") else tables):
            keys = [exp.column(key.name) for key in join.args.get("using") or ()] if join else []
            on = join.args.get("on") if join else None
            for term in on.flatten() if isinstance(on, exp.And) else [on]:
                if isinstance(term, exp.EQ) and _text(term.left) == _text(term.right):
                    keys.append(exp.column(_name(term.left)))
            inner = _steps(other, tables, known)
            kept = [key for key in keys if all(_name(key) in step.columns for step in inner)]
            yield Step(_following(select, kept))


def _spelled_out(select: exp.Select, keys: Sequence[exp.Expr]) -> list[exp.Expr]:
    """Return the keys of a GROUP BY, with the expressions that positions and aliases stand for."""
    items = {str(place): item for place, item in enumerate(select.expressions, 1)}
    items |= {item.alias.lower(): item for item in select.expressions if item.alias}
    short = (key for key in keys if isinstance(key, exp.Literal | exp.Column))
    return [*keys, *(items[k.name.lower()].unalias() for k in short if k.name.lower() in items)]


def _text(node: exp.Expr) -> str:
    if name := _name(node.unnest()):
        return f'"{name}"'
    bare = node.unnest().transform(lambda n: exp.column(_name(n)) if _name(n) else n)
    return bare.sql(comments=False, copy=False)


def _among(keys: Sequence[exp.Expr]) -> Callable[[exp.Expr], bool]:
    """Return a test for these expressions. It compares types first, since writing SQL is slow."""
    types, texts = {type(key.unnest()) for key in keys}, set(map(_text, keys))
    return lambda node: type(node.unnest()) in types and _text(node) in texts


def _starred(select: exp.Select, keys: Sequence[exp.Expr]) -> set[str]:
    """Return the keys that `*` passes on."""
    return set(map(_name, keys)) - {""} if select.is_star else set()


def _following(select: exp.Select, keys: Sequence[exp.Expr]) -> frozenset[str]:
    """Return the columns on which the rows that agree on the keys agree."""
    is_key = _among(keys)

    def follows(node: exp.Expr) -> bool:
        is_open = isinstance(node, exp.Column | exp.Star | exp.AggFunc | exp.Window | exp.Query)
        return is_key(node) or (not is_open and all(map(follows, node.iter_expressions())))

    names = (item.output_name.lower() for item in select.expressions if follows(item.unalias()))
    return frozenset({*names, *_starred(select, keys)})


def _growing(select: exp.Select, order: Sequence[exp.Expr]) -> frozenset[str]:
    """Return the columns that never fall as one of these rises."""
    is_key = _among(_spelled_out(select, order))

    def grows(node: exp.Expr) -> bool:
        cuts = isinstance(node, exp.Cast | exp.DateTrunc | exp.TimestampTrunc)
        return is_key(node) or (cuts and grows(node.this))

    names = (item.output_name.lower() for item in select.expressions if grows(item.unalias()))
    return frozenset({*names, *_starred(select, order)})
