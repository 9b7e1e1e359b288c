"""dbt's SQL expressions, as Malloy. What Malloy cannot say of a row stays in SQL."""

from collections.abc import Callable, Collection
from typing import Any

import sqlglot
from sqlglot import exp
from sqlglot.optimizer.annotate_types import annotate_types

from dagster_malloy.dbt_import.semantics.operators import Operators, UnmatchedError
from dagster_malloy.dbt_import.semantics.values import SCALARS, UntranslatableError, Value, string
from malloy_core.dialects import sqlglot_dialect

Resolve = Callable[[exp.Column], Value]
_STRICT = ("boolean", "number")
"""The types that a use cannot do without. Any other is only a guess for SQL of unknown type."""
_SQL_TYPES = {"string": "text", "number": "double"}
_MALLOY_TYPES: dict[str, Collection[Any]] = {
    "string": exp.DataType.TEXT_TYPES,
    "number": exp.DataType.NUMERIC_TYPES,
    "boolean": ["boolean"],
    "date": ["date"],
    "timestamp": ["timestamp", "timestampntz", "timestamptz", "timestampltz", "datetime"],
}


def parsed(sql: str, dialect: str) -> exp.Expr:
    try:
        tree = sqlglot.parse_one(sql, dialect=sqlglot_dialect(dialect), into=exp.Condition)
    except (sqlglot.errors.SqlglotError, RecursionError):
        raise UntranslatableError("Its SQL is not an expression that can be parsed.") from None
    if tree.find(exp.Query, exp.Window, exp.AggFunc, exp.Star, exp.Block):
        raise UntranslatableError("Its SQL reads other rows, by a subquery or a window function.")
    return tree


def of_metrics(sql: str, dialect: str, resolve: Resolve) -> Value:
    """Translate an expression of aggregated values."""
    tree = parsed(sql, dialect)
    if not tree.find(exp.Column):
        raise UntranslatableError("It is a constant, and a measure cannot be.")
    try:
        return Operators(dialect, resolve, of_rows=False).value(tree)
    except UnmatchedError as error:
        piece = " ".join(error.node.sql(sqlglot_dialect(dialect)).replace("`", "").split())
        raise UntranslatableError(f"Malloy has nothing that is sure to equal `{piece}`.") from None
    except RecursionError:
        raise UntranslatableError("Its SQL nests too deeply.") from None


def of_row(sql: str, dialect: str, resolve: Resolve, expected: str = "") -> Value:
    """Translate an expression of one row. `expected` is the type that its use calls for, if any.

    Where that is `boolean`, the value is tested, so null may become false.
    """
    tree = parsed(sql, dialect)
    try:
        value = Operators(dialect, resolve, of_rows=True).value(tree, tested=expected == "boolean")
    except (UnmatchedError, RecursionError):
        return _in_sql(tree, dialect, resolve, expected)
    if value.type == "null" or (expected in _STRICT and value.type != expected):
        return _in_sql(tree, dialect, resolve, expected)
    return value


def _in_sql(tree: exp.Expr, dialect: str, resolve: Resolve, expected: str) -> Value:
    """Return a call of `sql_string` or its like, which hands the expression to the database."""
    read = sqlglot_dialect(dialect)

    def typed(node: exp.Expr) -> exp.Expr:
        if not isinstance(node, exp.Column):
            return node
        value = resolve(node)
        name = value.number or _SQL_TYPES.get(value.type, value.type)
        return exp.cast(exp.null(), name if value.type in SCALARS else "unknown")

    def interpolated(node: exp.Expr) -> exp.Expr:
        if not isinstance(node, exp.Column):
            return node
        path = resolve(node).path
        if any(character in name for name in path for character in ".}"):
            raise UntranslatableError("Its SQL names a column that Malloy cannot pass to SQL.")
        return exp.Var(this=f"${{{'.'.join(path)}}}")

    if "${" in tree.sql(read):
        raise UntranslatableError("Its SQL holds `${`, which Malloy takes for a field.")
    found = annotate_types(tree.transform(typed), dialect=read).type
    types = (type for type, names in _MALLOY_TYPES.items() if found and found.is_type(*names))
    if not (type := expected if expected in _STRICT else next(types, expected)):
        raise UntranslatableError("The type of its SQL is not known. Cast it in dbt.")
    sql = tree.transform(interpolated).sql(read, comments=False)
    # sqlglot cannot be trusted to know an integer, but a cast says that this is none.
    is_fraction = isinstance(tree, exp.Cast) and tree.to.is_type(*exp.DataType.REAL_TYPES)
    return Value(f"sql_{type}({_quoted(sql)})", type, "decimal" if is_fraction else "")


def _quoted(sql: str) -> str:
    """SQL is full of single quotes, so it reads better between double ones."""
    return '"' + string(sql)[1:-1].replace("\\'", "'").replace('"', '\\"') + '"'
