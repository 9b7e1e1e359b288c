"""Runs unit tests: compiles the query on the test's rows, and compares its result."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.unit_tests.cases import MAX_ROWS, UnitTest
from dagster_malloy.engine.unit_tests.clock import at_time
from dagster_malloy.engine.unit_tests.column_types import column_for
from dagster_malloy.engine.unit_tests.comparison import differences
from dagster_malloy.engine.unit_tests.databases import Databases
from dagster_malloy.engine.unit_tests.documents import nearest
from dagster_malloy.engine.unit_tests.explanations import explain
from dagster_malloy.engine.unit_tests.results import fetch, respelled
from dagster_malloy.engine.unit_tests.stand_ins import StandIns
from dagster_malloy.engine.unit_tests.values import read_rows, read_untyped, read_value
from dagster_malloy_warehouses.syntax import Syntax
from malloy_core.compile.files.data_files import DataFiles
from malloy_core.compile.givens import Givens
from malloy_core.compile.partial import PartialCompiler
from malloy_core.compile.types import Column
from malloy_core.errors import MalloyError, ModelError, Remedy

_STANDARD = Syntax()
_WORDING = {Remedy.GIVENS: "Set it under `givens:` in the test, or declare a default."}


class UnitTestResult(Struct, frozen=True):
    test: UnitTest
    seconds: float
    differences: tuple[str, ...] = ()
    error: str = ""
    """Why the test could not run."""

    @property
    def passed(self) -> bool:
        return not (self.differences or self.error)


def run_tests(context: Context, tests: Iterable[UnitTest]) -> Iterator[UnitTestResult]:
    """Run tests of the context's project, in order. Nothing is written to any database."""
    graph, databases = context.graph, Databases(context)
    files = DataFiles(graph.project.scope.root, graph.config)
    # A plan would ask the database about tables that only stand-ins replace.
    compiler = PartialCompiler(graph.project, databases, files, planning=lambda *_: None)
    with closing(compiler):
        for test in tests:
            started, found, message = time.perf_counter(), tuple[str, ...](), ""
            try:
                found = _differences(test, context, databases, compiler)
            except MalloyError as error:
                message = error.explain({**context.options.wording, **_WORDING})
            yield UnitTestResult(test, time.perf_counter() - started, found, message)


def _differences(
    test: UnitTest, context: Context, databases: Databases, compiler: PartialCompiler
) -> tuple[str, ...]:
    """Run a test, and return how its result differs from the expected rows."""
    stand_ins, givens = (
        StandIns(test, databases),
        Givens({**context.options.givens, **_givens(test)}),
    )
    now = test.now and read_value(test.now, Column("now", "timestamp"), _STANDARD)
    try:
        query = compiler.compile(test.query, stand_ins, givens)
    except ModelError as error:
        raise explain(error, test, stand_ins, context) from None
    if query.unknown_reads:
        raise test.place.error(
            "The query has SQL whose tables cannot be found out, so it might read real rows. "
            "Name each table in the FROM of a SQL block, or supply the source on that block."
        )
    adapter = databases.adapter(query.connection)
    sql = databases.with_rows(at_time(query.sql, now, adapter) if now else query.sql)
    inputs = [column for each in stand_ins for column in each.columns]
    result, actual = fetch(adapter, replace(query, sql=sql), inputs)
    expected = read_rows(test.expect.rows, column_for(result).fields, _STANDARD, "The result")
    if len(actual) > MAX_ROWS:
        return (f"expected {len(expected)} rows, got more than {MAX_ROWS:,}",)
    labels = [f"{row.file}:{row.line}" for row in test.expect.rows]
    return tuple(differences(respelled(expected, actual, result, adapter), actual, result, labels))


def _givens(test: UnitTest) -> dict[str, Any]:
    types, values = {node.name: node.definition.given_type for node in test.query.given_nodes}, {}
    for name, item in test.givens.items():
        if name not in types:
            hint = nearest(name, sorted(types))
            raise item.key_error(f'"{test.query.title}" uses no given "{name}".{hint}')
        kind, depth = types[name].rstrip("[]"), types[name].count("[]")
        column = Column(name, "string" if kind.startswith("filter") else kind, None, depth)
        is_record = _STANDARD.family(Column(name, column.type)) is None
        value = read_untyped(item) if is_record else read_value(item, column, _STANDARD)
        values[name] = _given(value, zoned=kind == "timestamptz")
    return values


def _given(value: Any, *, zoned: bool) -> Any:
    if isinstance(value, list):
        return [_given(item, zoned=zoned) for item in value]
    if isinstance(value, Decimal) and value.is_finite():
        return Decimal(f"{value:f}")
    return f"{value.isoformat()}Z" if zoned and value else value
