"""Where columns come from, in SQL whose uses `sql_uses` cannot tell, such as with `COLUMNS(…)`.

It needs no schemas, and follows only the names that are written. sqlglot is slow to load, so
import this on demand.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.lineage import lineage
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.scope import build_scope

from malloy_core.dialects import sqlglot_dialect
from malloy_core.project.sql_blocks import parse, reads_in


def trace_columns(
    sql: str, columns: Sequence[str], dialect: str
) -> dict[str, set[tuple[str, str]]]:
    """Return the tables and columns behind each column, as far as the SQL alone shows them."""
    dialect = sqlglot_dialect(dialect)
    found: dict[str, set[tuple[str, str]]] = {}
    if (tree := parse(sql, dialect)) is None:
        return found
    wanted = [exp.column(name, quoted=True) for name in columns]
    try:
        tree = _without_stars(tree, wanted)
        # A star may have been given names that its table lacks.
        qualify(
            tree,
            dialect=dialect,
            validate_qualify_columns=False,
            allow_partial_qualification=True,
            identify=False,
        )
        follow = partial(lineage, sql=tree, schema={}, dialect=dialect, scope=build_scope(tree))
    except (SqlglotError, ValueError):
        return found
    for name, column in zip(columns, wanted, strict=True):
        # sqlglot raises ValueError for a column that it cannot find in a UNION.
        with suppress(SqlglotError, ValueError):
            found[name] = {
                (read.path, exp.to_column(node.name, dialect=dialect).name)
                for node in follow(column, copy=False, trim_selects=False).walk()
                if isinstance(node.expression, exp.Table) and not node.name.endswith("*")
                for read in filter(None, reads_in(node.expression, sql, dialect))
            }
    return found


def _without_stars(tree: exp.Query, wanted: Sequence[exp.Column]) -> exp.Query:
    """Where a lone `*` stands for a table's unknown columns, list the names that may be those."""
    tree = tree.copy()
    columns = (each for each in tree.find_all(exp.Column) if not each.is_star)
    names = {each.name.casefold(): each.this for each in (*wanted, *columns)}
    for select in list(tree.find_all(exp.Select, bfs=False)):
        stars = [item for item in select.selects if item.is_star]
        star = stars[0].find(exp.Star) if len(stars) == 1 else None
        if star and not (star.args.get("replace") or star.args.get("rename")):
            excluded = (each.name for each in star.args.get("except_") or ())
            taken = {name.casefold() for name in (*select.named_selects, *excluded)}
            table = stars[0].args.get("table")
            stars[0].pop()
            # A UNION matches columns by position, so take the order of its other side.
            union, other = select.parent, []
            if isinstance(union, exp.SetOperation):
                other = (union.right if select is union.left else union.left).named_selects
            for name in dict.fromkeys([*map(str.casefold, other), *names]):
                if name in names and name not in taken:
                    select.append("expressions", exp.column(names[name], table))
    return tree
