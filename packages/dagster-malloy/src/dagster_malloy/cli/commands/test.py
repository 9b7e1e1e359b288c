"""Run the unit tests, which are in NAME.test.yaml beside NAME.malloy or NAME.sql.

Each runs a query on a few rows and compares the result. With a database they run there and write
nothing. Without one they run on the embedded DuckDB.

examples:
  dagster-malloy test
  dagster-malloy test models --assets revenue+ --junit report.xml
  dagster-malloy test models --database shop.duckdb --name "refunds*"
"""

import argparse
from fnmatch import fnmatchcase

from dagster_malloy.cli import flags
from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.projects.loads import OpenLoad, OpenProject
from dagster_malloy.cli.projects.opening import open_project
from dagster_malloy.engine.unit_tests.cases import UnitTest, find_tests
from dagster_malloy.engine.unit_tests.runner import UnitTestResult, run_tests
from malloy_core.errors import ConfigError, suggestion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--name", action="append", metavar="GLOB", help="only tests of this name; may be repeated"
    )
    parser.add_argument(
        "--junit", metavar="FILE", type=flags.absolute_path, help="also write JUnit XML here"
    )
    flags.add_project(parser, "--assets")


def run(arguments: argparse.Namespace) -> int:
    results: list[UnitTestResult] = []
    with open_project(arguments) as project:
        selected = _selected(project, arguments.name, arguments.assets)
        for load in dict.fromkeys(selected.values()):
            with project.run(load) as opened:
                tests = (test for test in selected if selected[test] is load)
                for result in run_tests(opened.context, tests):
                    results.append(result)
                    _print(result)
    failed = sum(not result.passed for result in results)
    summary = f"{len(results) - failed} passed" + f", {failed} failed" * bool(failed)
    terminal.result((f"{summary}.", "bold red" if failed else "bold green"))
    if arguments.junit:
        from dagster_malloy.cli.output.junit import write_junit

        write_junit(arguments.junit, results)
    return 1 if failed else 0


def _selected(
    project: OpenProject, names: list[str] | None, assets: list[str] | None
) -> dict[UnitTest, OpenLoad]:
    tests = {test: load for load in project.loads for test in find_tests(load.graph.project)}
    if not tests:
        raise ConfigError("There are no unit tests. Write them in NAME.test.yaml, by each model.")
    if names:
        known = [test.name for test in tests]
        matches = {n: [k for k in known if k == n or fnmatchcase(k, n)] for n in names}
        for name in (name for name in names if not matches[name]):
            hint = suggestion(name, known) or " Give a whole name, or a glob such as '*refund*'."
            raise ConfigError(f'No test is named "{name}".{hint}')
        chosen = {name for each in matches.values() for name in each}
        tests = {test: load for test, load in tests.items() if test.name in chosen}
    if assets:
        keys = project.assets.select(assets)

        def is_selected(test: UnitTest, load: OpenLoad) -> bool:
            # A view that is no asset belongs to its source, and a check to what it checks.
            by_node, start = load.graph.by_node, test.query.start
            model = by_node.get(test.query.id) or (start and by_node.get(start.id))
            return bool(model and model.key in keys)

        tests = {test: load for test, load in tests.items() if is_selected(test, load)}
        if not tests:
            raise ConfigError("The selected assets have no unit tests.")
    return tests


def _print(result: UnitTestResult) -> None:
    test = result.test
    verdict = "ERROR" if result.error else "PASS " if result.passed else "FAIL "
    style = "green" if result.passed else "bold red"
    place = "" if result.passed else f" ({test.place.file}:{test.place.line})"
    terminal.result((verdict, style), f" {test.query.title}: {test.name}", (place, "dim"))
    for line in result.error.splitlines() or result.differences:
        terminal.result(f"      {line}")
