"""Finds what in a SELECT depends on the session's time zone.

Malloy knows this of its own expressions, but not of SQL blocks. An instant (a `timestamptz`) is
the same for every reader while it is only passed along, compared with another, or converted with
AT TIME ZONE. Anything else done to it uses the session's zone.
"""

from __future__ import annotations

import re
from contextlib import suppress

from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.scope import Scope, traverse_scope, walk_in_scope

from dagster_malloy_warehouses.adapter import Adapter
from malloy_core.errors import MissingTableError
from malloy_core.project.sql_blocks import parse

_Columns = list[tuple[str, bool]]
"""Names in lower case, each with whether it is an instant."""

_LOCAL_CLOCKS = {
    *("current_date", "current_time", "localtime", "localtimestamp", "today", "timeofday"),
    *("current_localtime", "current_localtimestamp", "getdate", "sysdate", "make_timestamptz"),
}
_CLOCKS = {
    *("now", "current_timestamp", "get_current_timestamp", "transaction_timestamp"),
    *("statement_timestamp", "clock_timestamp", "to_timestamp"),
}
_WITH_OFFSET = re.compile(r".*\d:\d\d(\.\d+)? ?(Z|UTC|[+-][\d:]+|\w+/[\w/]+)")
# These give back one of their operands.
_CHOICES = (
    *(exp.Paren, exp.Min, exp.Max, exp.AnyValue, exp.First, exp.Last),
    *(exp.Coalesce, exp.Nullif, exp.Greatest, exp.Least),
)
_COMPARISONS = (exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between, exp.NullSafeEQ)
_INDIFFERENT = (
    *(exp.Select, exp.Group, exp.Ordered, exp.Distinct, exp.Count, exp.Is, exp.Window),
    *(exp.AtTimeZone, exp.PropertyEQ, exp.Alias, exp.Filter),
)


def zone_hazards(adapter: Adapter, sql: str, finder_type: type[Finder] | None = None) -> list[str]:
    """Name each part of a SELECT whose value a reader's time zone could change."""
    finder, scopes = (finder_type or Finder)(adapter), None
    with suppress(SqlglotError):
        found = traverse_scope(tree) if (tree := parse(sql, adapter.dialect)) else None
        for scope in found or ():
            finder.visit(scope)
        scopes = found
    if scopes is None:
        adapter.result_columns(sql)  # If the SQL is at fault, the database says it better.
        return ["SQL that could not be checked for that"]
    # Postgres turns a date into an instant unasked, as in DATE_TRUNC.
    unexplained = [
        f'the conversion of "{column.name}" to a timestamptz'
        for column in adapter.result_columns(sql)
        if adapter.family(column) == "timestamptz"
        and (column.name.lower(), True) not in finder.outputs(scopes[-1] if scopes else None)
    ]
    return finder.hazards or unexplained


class Finder:
    """Follows instants from the tables outwards, one SELECT at a time."""

    def __init__(self, adapter: Adapter) -> None:
        self.hazards: list[str] = []
        self._adapter = adapter
        self._selects: dict[int, _Columns] = {}
        self._tables: dict[str, _Columns] = {}

    def visit(self, scope: Scope) -> None:
        for node in walk_in_scope(scope.expression):
            if self._is_local(node, scope):
                self._report(node)
            elif self._is_instant(node, scope) and not self._is_kept(node, scope):
                self._report(node.parent or node)
        columns: _Columns = []
        if isinstance(scope.expression, exp.SetOperation):
            columns = self._selects.get(id(scope.expression.this.unnest()), [])
        elif isinstance(scope.expression, exp.Select):
            for value in scope.expression.selects:
                if value.is_star:
                    columns += self._visible(value.text("table"), scope)
                else:
                    columns.append((value.alias_or_name.lower(), self._is_instant(value, scope)))
        self._selects[id(scope.expression)] = _renamed(columns, scope.outer_columns)

    def outputs(self, source: Scope | exp.Expr | None) -> _Columns:
        """Return the columns of a SELECT or a table."""
        if isinstance(source, Scope):
            return self._selects.get(id(source.expression), [])
        if not isinstance(source, exp.Table) or source.this.find(exp.Column):
            return []
        path = ".".join(part.sql(self._adapter.dialect) for part in source.parts)
        if path not in self._tables:
            try:
                columns = self._adapter.describe_table(path)
            except MissingTableError:  # A lateral name. The view's creation finds a real fault.
                columns = ()
            family = self._adapter.family
            self._tables[path] = [(c.name.lower(), family(c) == "timestamptz") for c in columns]
        return _renamed(self._tables[path], source.alias_column_names)

    def _visible(self, table: str, scope: Scope) -> _Columns:
        sources = {name.lower(): source for name, (_, source) in scope.selected_sources.items()}
        if not table:
            # A subquery without FROM reads the row of the SELECT that it stands in.
            if not sources and (outer := _enclosing(scope)):
                return self._visible(table, outer)
            return [column for source in sources.values() for column in self.outputs(source)]
        if table.lower() in sources or not scope.parent:
            return self.outputs(sources.get(table.lower()))
        return self._visible(table, scope.parent)

    def _is_local(self, node: exp.Expr, scope: Scope) -> bool:
        if _is_cast_to_instant(node):
            fixed = node.this.is_string and _WITH_OFFSET.fullmatch(node.this.name)
            return not fixed and not self._is_instant(node.this, scope)
        function = self._function(node)
        if function == "to_jsonb" and (row := node.find(exp.Column)):
            # A nest on Postgres, where an instant becomes text with the reader's offset.
            return any(instant for _, instant in self.outputs(scope.sources.get(row.name)))
        return function in _LOCAL_CLOCKS

    def _is_instant(self, node: exp.Expr, scope: Scope) -> bool:
        if isinstance(node, exp.Column):
            return (node.name.lower(), True) in self._visible(node.table, scope)
        if isinstance(node, exp.AtTimeZone):
            return not self._is_instant(node.this, scope)
        if isinstance(node, exp.Subquery):
            columns = self._selects.get(id(node.unnest()), [])
            return any(instant for _, instant in columns) and not _is_source(node)
        if operands := _operands(node):
            return any(self._is_instant(operand, scope) for operand in operands)
        return _is_cast_to_instant(node) or self._function(node) in _CLOCKS

    def _is_kept(self, node: exp.Expr, scope: Scope) -> bool:
        parent = node.parent
        if parent is None or isinstance(parent, _INDIFFERENT) or _is_cast_to_instant(parent):
            return True
        peers = [*parent.iter_expressions()] if isinstance(parent, _COMPARISONS) else None
        peers = peers or _operands(parent)
        return bool(peers) and all(
            isinstance(peer, exp.Null) or self._is_instant(peer, scope) for peer in peers
        )

    def _function(self, node: exp.Expr) -> str:
        """Return a function's name as the database spells it, or nothing for another node."""
        if not isinstance(node, exp.Func) or isinstance(node, exp.Connector | exp.Case | exp.Cast):
            return ""
        if isinstance(node, exp.UnixToTime):
            return "to_timestamp"
        return node.sql(self._adapter.dialect).partition("(")[0].lower()

    def _report(self, node: exp.Expr) -> None:
        self.hazards.append(f"`{node.sql(self._adapter.dialect)[:80]}`")


def _operands(node: exp.Expr) -> list[exp.Expr]:
    """Return the expressions that a node picks its value from, if that is all it does."""
    if isinstance(node, exp.Case | exp.If):
        picks = (node.args.get(key) for key in ("true", "false", "default"))
        return [*node.args.get("ifs", ()), *filter(None, picks)]
    if isinstance(node, exp.Alias | exp.Window | exp.Filter | exp.Lag | exp.Lead):
        return [node.this]
    if isinstance(node, exp.ArrayAgg | exp.Bracket | exp.Order):  # Malloy's ANY_VALUE on Postgres.
        return [node.this] if node.this else []
    return [*node.iter_expressions()] if isinstance(node, _CHOICES) else []


def _enclosing(scope: Scope) -> Scope | None:
    while scope.is_derived_table and scope.parent:
        scope = scope.parent
    return scope.parent if scope.is_subquery else None


def _renamed(columns: _Columns, names: list[str]) -> _Columns:
    renamed = [(name.lower(), instant) for name, (_, instant) in zip(names, columns, strict=False)]
    return renamed + columns[len(renamed) :]


def _is_source(node: exp.Expr) -> bool:
    return isinstance(node.parent, exp.From | exp.Join | exp.Subquery | exp.SetOperation | None)


def _is_cast_to_instant(node: exp.Expr) -> bool:
    return isinstance(node, exp.Cast) and node.to.is_type("timestamptz", "timestampltz")
