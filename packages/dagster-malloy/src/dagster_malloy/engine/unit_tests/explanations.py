"""Says what a test must change when its query does not compile on its rows."""

import re

from msgspec.structs import replace

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.unit_tests.cases import UnitTest
from dagster_malloy.engine.unit_tests.stand_ins import StandIn, StandIns
from dagster_malloy.engine.unit_tests.values import kind_of
from malloy_core.compile.givens import PARTITION_GIVENS
from malloy_core.compile.partial import MissingInputError
from malloy_core.compile.types import Column
from malloy_core.errors import ModelError, suggestion
from malloy_core.project.graph import Node, in_order
from malloy_core.project.sql_headers import is_sql


def explain(error: ModelError, test: UnitTest, stand_ins: StandIns, context: Context) -> ModelError:
    """Return the compiler's error, led by the place and the remedy in the test file."""
    [problem, *_] = error.problems
    shown = replace(problem, message="It is read here.")
    if isinstance(error, MissingInputError) and error.column:
        if test.query.definition.kind == "view" and error.column == test.query.name:
            return test.place.error(_no_view(test))
        if message := _missing_column(error.column, test, stand_ins):
            return ModelError([*test.place.error(message).problems, shown])
    elif unsupplied := next((u for u in stand_ins.unsupplied if u in problem.message), None):
        reader, by_node = stand_ins.unsupplied[unsupplied], context.graph.by_node
        stored = [
            node.name
            for node in test.query.closure()
            if node is not test.query and node not in stand_ins and reader in node.closure()
            if node.id in by_node and by_node[node.id].role != "source"
        ]
        instead = f', or "{stored[-1]}", which is computed from it' if stored else ""
        message = f"{unsupplied} Add it to `inputs`{instead}. For no rows, write []."
        return ModelError([*test.place.error(message).problems, shown])
    elif is_sql(problem.file) and (message := _left_out(problem.message, test, stand_ins)):
        return ModelError([*test.place.error(message).problems, problem])
    elif "on connection" in problem.message and (seed := _unsupplied_seed(test, stand_ins)):
        return test.place.error(
            f'"{seed.name}" is a seed, which is computed on another connection than the query '
            f'that joins it. Add "{seed.name}" to `inputs`, in place of what it reads.'
        )
    if unset := sorted(test.query.givens().intersection(PARTITION_GIVENS) - test.givens.keys()):
        error.hints += (f"A test has no partition. Set {' and '.join(unset)} under `givens:`.",)
    for each in (each for each in stand_ins if not each.live):
        types = ", ".join(_guess(column, each, test) for column in each.columns)
        error.hints += (f'The types of "{each.name}" come from its values or `columns:`: {types}.',)
    return error


def _unsupplied_seed(test: UnitTest, stand_ins: StandIns) -> Node | None:
    beneath = in_order([test.query], lambda node: () if node in stand_ins else node.links.values())
    seeds = (node for node in beneath if node.connection != node.runs_on)
    return next((node for node in seeds if node is not test.query and node not in stand_ins), None)


def _guess(column: Column, stand_in: StandIn, test: UnitTest) -> str:
    """Return a column's type and, for a text, the first value that is no number, date or time."""
    rows = (row.entries("a row") for row in test.inputs[stand_in.name].rows)
    cells = (row[name] for row in rows for name in row if name.casefold() == column.name.casefold())
    texts = (cell for cell in cells if isinstance(cell.value, str) and kind_of(cell) == "string")
    cell = next(texts, None) if stand_in.writer.syntax.family(column) == "text" else None
    reason = f' (for "{str(cell.value)[:40]}" at {cell.file}:{cell.line})' if cell else ""
    return f"{column.name} {column.type}{reason}"


def _missing_column(column: str, test: UnitTest, stand_ins: StandIns) -> str | None:
    """Return None if the name is not an input's column, and so is a fault of the model."""
    lacking = [each for each in stand_ins if all(c.name != column for c in each.columns)]
    owners = [each for each in lacking if any(c.name == column for c in each.live or ())]
    owners = owners or [each for each in lacking if not each.live]
    if not owners:
        return None
    names = " or ".join(f'"{each.name}"' for each in owners)
    named = (c.name for each in owners if not each.live for c in each.columns)
    remedy = "Name it in a row, with null if its value does not matter."
    if not all(test.inputs[each.name].rows for each in owners):
        remedy += " For an input with no rows, give its type under `columns:`."
    hint = suggestion(column, named).replace("Did you mean", "Is it misspelled as")
    return f'The query reads the column "{column}", which no row of {names} names.{hint} {remedy}'


def _left_out(said: str, test: UnitTest, stand_ins: StandIns) -> str | None:
    """Explain a database's complaint that names a column which an input's rows leave out."""
    words = set(re.findall(r"\w+", said.partition("\n")[0].casefold()))
    left_out = (c.name for each in stand_ins for c in each.live or () if c not in each.columns)
    column = next((name for name in left_out if name.casefold() in words), None)
    return column and _missing_column(column, test, stand_ins)


def _no_view(test: UnitTest) -> str:
    source = test.query.start
    assert source is not None
    words = (word for node in source.closure() for word in node.definition.code.split())
    return f'"{source.name}" has no view "{test.query.name}".{suggestion(test.query.name, words)}'
