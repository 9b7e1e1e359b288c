"""Evaluates column checks: all of an asset's in one statement, then alone those that fail."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from dagster_malloy.engine.checks.assertions import with_columns
from dagster_malloy.engine.checks.conditions import CheckedRows
from dagster_malloy.engine.checks.contracts import require_column
from dagster_malloy.engine.checks.scope import Scope
from dagster_malloy.engine.models import Check
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.results import CheckResult
from dagster_malloy.engine.rules import (
    ColumnRule,
    Condition,
    Freshness,
    PrimaryKey,
    References,
    Unique,
    duration_text,
)
from dagster_malloy_warehouses.syntax import select_from, subquery
from malloy_core.compile.derived import select
from malloy_core.compile.types import CompiledQuery, Field


class _Aggregate(Struct, frozen=True):
    sql: str
    where: str = ""
    """The only rows that can change it."""


_COUNT = _Aggregate("COUNT(*)")
_MAY_DROP_ROWS = re.compile(r"\b(inner|right|compose)\b", re.IGNORECASE)
"""With such a join, or a composite source, to read one more field can leave fewer rows."""


def screen(scopes: Sequence[Scope]) -> dict[Check, CheckResult]:
    """Run one statement for some column checks, and return the results that it settles.

    A check that is left out may still pass: another's dimension can join and so repeat rows.
    """
    rows_of = _shared_rows(scopes)
    # By what they select from, the aggregates to compute, each with the checks that it is for.
    selects: dict[str, dict[_Aggregate, list[Check]]] = {}
    for scope in scopes:
        for source, aggregate in _aggregates(scope, rows_of[scope.check]):
            selects.setdefault(source, {}).setdefault(aggregate, []).append(scope.check)
    parts: list[str] = []
    readers: list[list[Check]] = []
    for index, (source, aggregates) in enumerate(selects.items()):
        named = (f"{each.sql} AS found_{index}_{n}" for n, each in enumerate(aggregates))
        part = select_from(source, ", ".join(named))
        if all(each.where for each in aggregates):
            # With a filter, a column store skips the blocks that its statistics show to be good.
            part += "\nWHERE " + " OR ".join(f"({each.where})" for each in aggregates)
        parts.append(f"{subquery(part)} AS part_{index}")
        readers += aggregates.values()
    sql = "SELECT * FROM " + "\nCROSS JOIN ".join(parts)
    [values] = rows_of[scopes[0].check].adapter.execute(sql)

    results = {scope.check: CheckResult(scope.check, sql=sql) for scope in scopes}
    for checks, value in zip(readers, values, strict=True):
        for check in checks:
            if isinstance(rule := check.rule, Freshness):
                rows = rows_of[check]
                newest = rows.moment(rule.column, value)
                results[check] = _freshness(check, rule, newest, rows.adapter.now(), sql)
            elif value:
                results.pop(check, None)
    return results


def evaluate_alone(scope: Scope) -> CheckResult:
    """Evaluate a column check with a statement of its own, for its count and failing rows."""
    check, rule = scope.check, _rule(scope)
    fields = _require_columns(scope)
    if isinstance(rule, Freshness):
        return screen([scope])[check]
    if isinstance(rule, Unique | PrimaryKey):
        rows = _rows(scope, rule.columns)
        failing = rows.repeated(rule)
    else:
        # Not the other dimensions, which may join and so repeat rows.
        shown = (f.name for f in fields if f.is_column and not (f.dimensions or f.fields))
        rows = _rows(scope, [*rule.columns, *shown])
        if isinstance(rule, References):
            failing = _orphans(scope, rule, rows)
        else:
            failing = rows.where(rows.breaks(rule))
    sample = BoundQuery(rows.adapter, failing, "").sample(scope.context.options.preview_rows)
    return CheckResult(check, sample.total, failing.sql, failing.fields, sample)


def compile_alone(scope: Scope) -> None:
    """Raise what is wrong with a column check's names and values, and run nothing."""
    _require_columns(scope)
    rows = _rows(scope, (rule := _rule(scope)).columns)
    _aggregates(scope, rows)
    if isinstance(rule, Condition):
        rows.adapter.result_columns(rows.where(rows.breaks(rule)).sql)


def _require_columns(scope: Scope) -> tuple[Field, ...]:
    """Refuse a column that does not exist. Returns the fields of what the check is on."""
    check, rule = scope.check, _rule(scope)
    fields = scope.fields(check.node)
    for name in rule.columns:
        require_column(check.node, rule.name, name, fields)
    if isinstance(rule, References) and (other := check.referenced):
        require_column(other, rule.name, rule.owner_column, scope.fields(other))
    return fields


def _rule(scope: Scope) -> ColumnRule:
    rule = scope.check.rule
    assert isinstance(rule, ColumnRule)
    return (
        with_columns(rule, scope.fields(scope.check.node)) if isinstance(rule, Condition) else rule
    )


def _rows(scope: Scope, names: Sequence[str]) -> CheckedRows:
    names = list(dict.fromkeys(names))
    return CheckedRows(scope.all_partitions(select(scope.check.node, names)), names)


def _shared_rows(scopes: Sequence[Scope]) -> dict[Check, CheckedRows]:
    """Compile one query for all of a definition's checks that see the same rows."""
    groups: dict[object, list[Scope]] = {}
    subject = scopes[0].check.node
    in_malloy = () if subject.definition.sql else subject.closure()
    apart = any(_MAY_DROP_ROWS.search(node.definition.code) for node in in_malloy)
    for scope in scopes:
        groups.setdefault((bool(scope.partitions), apart and _rule(scope).columns), []).append(
            scope
        )
    found: dict[Check, CheckedRows] = {}
    for group in groups.values():
        rows = _rows(group[0], [name for scope in group for name in _rule(scope).columns])
        found |= dict.fromkeys((scope.check for scope in group), rows)
    return found


def _aggregates(scope: Scope, rows: CheckedRows) -> list[tuple[str, _Aggregate]]:
    """Return each SELECT and aggregate of it that is 0 if the check passes, or the newest time."""
    rule = _rule(scope)
    if isinstance(rule, Freshness):
        return [(rows.query.sql, _Aggregate(rows.newest(rule.column)))]
    if isinstance(rule, References):
        return [(_orphans(scope, rule, rows).sql, _COUNT)]
    if isinstance(rule, Unique):
        return [(rows.any_repeated(rule), _COUNT)]
    breaks = rows.breaks(rule)
    broken = [(rows.query.sql, _Aggregate(f"COUNT(CASE WHEN {breaks} THEN 1 END)", breaks))]
    return [*broken, (rows.any_repeated(rule), _COUNT)] if isinstance(rule, PrimaryKey) else broken


def _orphans(scope: Scope, rule: References, rows: CheckedRows) -> CompiledQuery:
    assert scope.check.referenced is not None
    names = [rule.owner_column]
    other = CheckedRows(scope.whole(select(scope.check.referenced, names)), names)
    return rows.orphans(rule, other)


def _freshness(
    check: Check, rule: Freshness, newest: datetime | None, now: datetime, sql: str
) -> CheckResult:
    if newest is None:
        return CheckResult(check, 1, sql, finding=f"no row with a {rule.column}")
    age = max(now - newest, timedelta())
    fails, warns = (bool(limit and age > limit) for limit in (rule.error, rule.warn))
    return CheckResult(
        check,
        int(fails or warns),
        sql,
        finding=f"the newest {rule.column} {duration_text(age)} old",
        only_warns=warns and not fails,
        newest=newest,
        age=age,
    )
