"""Where columns come from, in SQL whose uses `sql_uses` cannot tell, such as with `COLUMNS(…)`.

It follows the names that are written, and the columns of the tables that can be described. sqlglot
is slow to load, so import this on demand.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.lineage import lineage
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.scope import build_scope

from malloy_core.dialects import sqlglot_dialect
from malloy_core.project.sql_blocks import cte_of, parse, reads_in

_AFTER_A_TABLE = ("alias", "pivots", "joins")


def trace_columns(
    sql: str, columns: Sequence[str], dialect: str, columns_of: Callable[[str], Sequence[str]]
) -> dict[str, set[tuple[str, str]]]:
    """Return the tables and columns behind each column, as far as the SQL shows them."""
    dialect = sqlglot_dialect(dialect)
    found: dict[str, set[tuple[str, str]]] = {}
    if (tree := parse(sql, dialect)) is None:
        return found
    wanted = [exp.column(name, quoted=True) for name in columns]
    # A star may have been given names that its table lacks.
    resolved = partial(
        qualify,
        dialect=dialect,
        validate_qualify_columns=False,
        allow_partial_qualification=True,
        identify=False,
    )
    by_position = any(alias.columns for alias in tree.find_all(exp.TableAlias))
    by_position |= tree.find(exp.SetOperation) is not None
    try:
        tree = resolved(_with_columns(tree, sql, dialect, columns_of))
        tree = resolved(_without_stars(tree, wanted))
        _align_by_name(tree)
        follow = partial(lineage, sql=tree, schema={}, dialect=dialect, scope=build_scope(tree))
    except (SqlglotError, ValueError):
        return found
    for name, column in zip(columns, wanted, strict=True):
        # sqlglot raises ValueError for a column that it cannot find in a UNION.
        with suppress(SqlglotError, ValueError):
            nodes = list(follow(column, copy=False, trim_selects=False).walk())
            if by_position and any(_has_no_position(node.expression) for node in nodes):
                continue
            found[name] = {
                (read.path, exp.to_column(node.name, dialect=dialect).name)
                for node in nodes
                if isinstance(node.expression, exp.Table) and not node.name.endswith("*")
                for read in filter(None, reads_in(node.expression, sql, dialect))
            }
    return found


def _has_no_position(item: exp.Expr) -> bool:
    """`COLUMNS(…)` stands for any number of columns, so those after it cannot be counted."""
    items = item.parent.selects if isinstance(item.parent, exp.Select) else []
    return any(each.find(exp.Columns) for each in items[: (item.index or 0) + 1])


def _align_by_name(tree: exp.Query) -> None:
    """sqlglot follows a `UNION BY NAME` by position, so give its sides the same order."""
    for union in tree.find_all(exp.Union):
        if union.args.get("by_name") and isinstance(right := union.right.unnest(), exp.Select):
            items = {item.output_name: item for item in right.selects}
            other = next((item for item in right.selects if item.find(exp.Columns)), exp.null())
            right.set("expressions", [items.get(n) or other.copy() for n in union.named_selects])


def _with_columns(
    tree: exp.Query, sql: str, dialect: str, columns_of: Callable[[str], Sequence[str]]
) -> exp.Query:
    """Put a SELECT of its columns in place of each table whose columns are known."""
    tree = tree.copy()
    for table in [each for each in tree.find_all(exp.Table) if each.name and not cte_of(each)]:
        read = next(reads_in(table, sql, dialect), None)
        if names := read and columns_of(read.path):
            rows = exp.Subquery(**{key: table.args.pop(key, None) for key in _AFTER_A_TABLE})
            if not rows.alias:
                rows.set("alias", exp.TableAlias(this=table.this.copy()))
            table.replace(rows)
            listed = (exp.column(name, quoted=True) for name in names)
            rows.set("this", exp.select(*listed).from_(table, copy=False))
    return tree


def _without_stars(tree: exp.Query, wanted: Sequence[exp.Column]) -> exp.Query:
    """Where `*` stands for a table's unknown columns, list the names that may be those."""
    tree = tree.copy()
    columns = (each for each in tree.find_all(exp.Column) if not each.is_star)
    names = {each.name.casefold(): each.this for each in (*wanted, *columns)}
    for select in list(tree.find_all(exp.Select, bfs=False)):
        stars = [item for item in select.selects if item.is_star]
        options = [star.args for item in stars for star in item.find_all(exp.Star)]
        if stars and not any(each.get("replace") or each.get("rename") for each in options):
            excluded = (name.name for each in options for name in each.get("except_") or ())
            taken = {name.casefold() for name in (*select.named_selects, *excluded)}
            table = stars[0].args.get("table") if len(stars) == 1 else None
            for star in stars:
                star.pop()
            # A UNION matches columns by position, so take the order of its other side.
            union, other = select.parent, []
            if isinstance(union, exp.SetOperation):
                other = (union.right if select is union.left else union.left).named_selects
            for name in dict.fromkeys([*map(str.casefold, other), *names]):
                if name in names and name not in taken:
                    select.append("expressions", exp.column(names[name], table))
    return tree
