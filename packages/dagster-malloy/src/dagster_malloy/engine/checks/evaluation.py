"""Evaluates checks in the database."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from dagster_malloy.engine.checks.assertions import failing_rows
from dagster_malloy.engine.checks.columns import compile_alone, evaluate_alone, screen
from dagster_malloy.engine.checks.scope import Scope
from dagster_malloy.engine.models import Check
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.results import CheckResult
from dagster_malloy.engine.reviews import require_reviewed
from dagster_malloy.engine.rules import ColumnRule, JoinOne, NoRows
from dagster_malloy_warehouses.samples import Sample
from dagster_malloy_warehouses.syntax import select_from
from malloy_core.compile.derived import repeated_matches
from malloy_core.errors import MalloyError
from malloy_core.project.graph import Node

_COUNTERS = ("invalid_count", "fail_count")
_PARTITIONS_PER_STATEMENT = 50
"""Few round trips, within the size of statement that any database takes."""


def evaluate(scopes: Sequence[Scope]) -> list[CheckResult]:
    """Return the result of each check. One that cannot run has its error, and stops no other."""
    together: dict[Node, list[Scope]] = {}
    for scope in scopes:
        if isinstance(scope.check.rule, ColumnRule):
            together.setdefault(scope.check.node, []).append(scope)
    results: dict[Check, CheckResult] = {}
    for group in together.values():
        # Each check then runs alone, so the error is raised again by the one that it belongs to.
        with suppress(MalloyError):
            results |= screen(group)
    return [results.get(scope.check) or _alone(scope) for scope in scopes]


def compile_check(scope: Scope) -> None:
    """Raise what would keep a check from running, without running it."""
    if isinstance(scope.check.rule, ColumnRule):
        compile_alone(scope)
    else:
        next(_queries(scope))


def _alone(scope: Scope) -> CheckResult:
    try:
        if isinstance(scope.check.rule, ColumnRule):
            return evaluate_alone(scope)
        require_reviewed(scope.context.resolver, scope.check.node)
        return _evaluate_query(scope)
    except Exception as error:  # It fails the run, once the other checks have had a turn.
        return CheckResult(scope.check, error=error)


def _evaluate_query(scope: Scope) -> CheckResult:
    """A query passes with no rows, or if the `invalid_count` or `fail_count` it computes is 0.

    Over many partitions it takes several statements, and the first to fail is shown.
    """
    check, total, shown = scope.check, 0, None
    for query in _queries(scope):
        count, sample = _bad_rows(check, query, scope.context.options.preview_rows)
        shown = shown if total else (query, sample)
        total += count
    assert shown is not None
    query, sample = shown
    fields, rollup = query.query.fields, str(query.query.routing)
    return CheckResult(check, total, query.compiled_sql, fields, sample, rollup=rollup)


def _queries(scope: Scope) -> Iterator[BoundQuery]:
    node, rule = scope.check.node, scope.check.rule
    if isinstance(rule, JoinOne):
        [join] = (each for each in node.definition.joins_one if each.name == rule.join)
        node = repeated_matches(node, join)
    elif isinstance(rule, NoRows):
        node = failing_rows(scope)
    each = scope.each_partition(node)
    together = 1 if scope.context.runner.uses_cli(node) else _PARTITIONS_PER_STATEMENT
    while queries := list(islice(each, together)):
        yield BoundQuery.union(queries)


def _bad_rows(check: Check, query: BoundQuery, limit: int) -> tuple[int, Sample]:
    adapter, counters = query.adapter, []
    for field in () if check.rule else query.query.fields:
        if field.name.lower() not in _COUNTERS:
            continue
        if field.computed:
            counters.append(adapter.quote(field.name))
        elif field.type == "unknown" and field.name in check.node.definition.code:
            # malloy-cli tells nothing of a column, and prints 64-bit integers as text.
            counters.append(f"CAST({adapter.quote(field.name)} AS DOUBLE)")
    if counters:
        # A count that is null has not been shown to be 0.
        bad = " OR ".join(f"{counter} <> 0 OR {counter} IS NULL" for counter in counters)
        query = query.reading(query.relation, bad)
    sample = query.sample(limit)
    if not (counters and sample.total):
        return sample.total, sample
    each = " + ".join(f"COALESCE(ABS({counter}), 1)" for counter in counters)
    [(summed,)] = adapter.execute(select_from(query.query.sql, f"SUM({each})"))
    return max(round(summed or 0), sample.total), sample
