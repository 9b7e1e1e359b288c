"""Compiles a query with the planner and without, and runs both."""

import dataclasses
import logging
import textwrap
from contextlib import ExitStack, closing
from decimal import Decimal
from fractions import Fraction
from functools import partial

import pytest
from msgspec.structs import replace

from dagster_malloy import MalloyProject
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.querying.connections import Connections
from dagster_malloy.engine.querying.declared_keys import Evidence
from dagster_malloy.engine.querying.runner import QueryRunner
from malloy_core.config import load_config
from malloy_core.planner.queries import planning_of


def comparable(value):
    """Return rows as nested lists, with numbers that are equal if their first digits are."""
    if isinstance(value, dict):
        return [comparable(value[name]) for name in sorted(value)]
    if isinstance(value, list):
        return list(map(comparable, value))
    is_number = isinstance(value, float | Decimal | Fraction)
    return pytest.approx(float(value), rel=1e-12, abs=1e-12) if is_number else value


class Pair:
    """One query, as it is planned and as Malloy writes it."""

    def __init__(self, compile_, log):
        self._compile, self._log = compile_, log

    def compile(self):
        self.planned, self.own = self._compile(plans=True), self._compile(plans=False)
        # The compiler falls back on Malloy's SQL if a plan is broken, which would hide the fault.
        assert not [each for each in self._log.messages if "keeps Malloy's SQL" in each]
        self.sql = self.planned.query.sql
        self.is_planned = self.sql != self.own.query.sql
        return self

    def rows(self):
        """Return the rows, having checked that their order and types are those of Malloy's SQL."""
        planned = self.planned.adapter.fetch(self.planned.query)
        own = self.own.adapter.fetch(self.own.query) if self.is_planned else planned
        assert planned.schema == own.schema
        assert comparable(planned.to_pylist()) == comparable(own.to_pylist()), self.sql
        return planned.to_pylist()


@pytest.fixture
def pairs(database, tmp_path_factory, caplog):
    """Return a function that takes sources and the texts of queries, and gives a `Pair` for each.

    With no `role` they are compiled as `show` does it, and otherwise as a build does.
    """
    caplog.set_level(logging.INFO, "malloy_core.compile.confirmation")

    def pairs(sources, *queries, tag="", role="table", is_narrowed=False):
        unplanned = set()

        def planning(node, linked):
            planning = replace(planning_of(node, linked, role), is_narrowed=is_narrowed)
            return None if node in unplanned else planning

        def compile_(node, plans):
            """Both sides are one definition, which Malloy then translates only once."""
            (unplanned.discard if plans else unplanned.add)(node)
            found = runner.query(node, ad_hoc=not role)
            return dataclasses.replace(found, query=Evidence().fastest(found.adapter, found.query))

        folder = tmp_path_factory.mktemp("models")
        lines = [
            "##! experimental { composite_sources givens join_types parameters sql_functions }",
            textwrap.dedent(sources),
        ]
        for at, query in enumerate(queries):
            lines += [f"#(dagster) {tag}", f"query: q{at} is {query}"]
        text = "\n".join(lines).replace("SCHEMA.", f"{database.schema}.")
        (folder / "m.malloy").write_text(text, encoding="utf-8")
        project = MalloyProject(folder).load()
        connections = Connections({"db": database.resource}, load_config(folder))
        stack.enter_context(closing(connections))
        runner = QueryRunner(project, connections, RunOptions(), planning)
        stack.enter_context(closing(runner))
        names = project.modules["m.malloy"].names
        return [Pair(partial(compile_, names[f"q{at}"]), caplog) for at in range(len(queries))]

    with ExitStack() as stack:
        yield pairs


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    for key, what in {"plans": "were planned", "rollups": "read a rollup"}.items():
        if counts := [x for each in reports for name, x in each.user_properties if name == key]:
            some, drawn = map(sum, zip(*counts, strict=True))
            terminalreporter.write_line(f"{some} of {drawn} random queries {what}")
