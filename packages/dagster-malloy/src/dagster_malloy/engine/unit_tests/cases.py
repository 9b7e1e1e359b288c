"""Finds a project's test files, and reads the tests in them."""

import glob
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from dagster_malloy.engine.unit_tests.documents import Budget, Item, nearest, parse_yaml, read_csv
from malloy_core.errors import ModelError, Problem, suggestion
from malloy_core.project.files import read_text
from malloy_core.project.graph import Node
from malloy_core.project.loader import Project
from malloy_core.project.sql_headers import is_sql, is_tagged, model_name

MAX_ROWS = 1000
"""In one input, or in `expect`."""
_TEST_FILE = re.compile(r"(.*)\.tests?\.ya?ml", re.IGNORECASE)
_KEYS = ("name", "description", "query", "inputs", "expect", "givens", "now", "columns")


class Rows(Struct, frozen=True):
    """The rows of an input or of `expect`, from the test file or from a CSV file."""

    place: Item
    rows: list[Item]
    names: Mapping[str, Item]
    """The columns that any row names, each with its first cell."""


class UnitTest(Struct, frozen=True, eq=False):
    name: str
    place: Item
    model_file: str
    query: Node
    inputs: Mapping[str, Rows]
    expect: Rows
    givens: Mapping[str, Item]
    now: Item | None
    columns: Mapping[str, Item]
    """By input, the types that are declared for its columns."""


def find_tests(project: Project) -> list[UnitTest]:
    """Return the tests of the selected models. Raises `ModelError` with each mistake in them."""
    scope, tests, problems = project.scope, [], list[Problem]()
    files = [path.name for path in scope.root.iterdir()] if scope.only else list(scope.walk())
    models: dict[str, list[str]] = {}
    for file in sorted(filter(scope.contains, files)):
        if not is_sql(file) or is_tagged(scope.root / file):
            models.setdefault(file.rpartition(".")[0], []).append(file)
    for file in sorted(files):
        named = _TEST_FILE.fullmatch(file)
        if not named or posixpath.basename(file).startswith("."):
            continue
        beside = models.get(named[1], [])
        if any(map(scope.selects, beside)):
            tests += _TestFile(project, file, beside).read(problems)
        elif not (beside or scope.only):
            hint = suggestion(f"{named[1]}.malloy", (each[0] for each in models.values()))
            message = f"There is no {named[1]}.malloy or .sql. Name a test file for its model."
            problems.append(Problem(message + hint, file))
    if problems:
        raise ModelError(problems)
    return tests


class _TestFile:
    def __init__(self, project: Project, file: str, models: list[str]) -> None:
        """`models` are the files of its name: one in Malloy, one in SQL, or both."""
        self._project, self._file, self._models = project, file, models
        self._budget = Budget()

    def read(self, problems: list[Problem]) -> list[UnitTest]:
        """Return the tests that have no mistake, and add the mistakes to `problems`."""
        try:
            text = read_text(self._project.scope.root / self._file, self._file)
            document = parse_yaml(text, self._file, self._budget) or Item([], self._file, 1)
            items = document.items("a list of tests, each starting with `- name:`,")
            if not items:
                raise document.error("This file has no test. Add one, or delete the file.")
        except ModelError as error:
            problems += error.problems
            return []
        tests: dict[str, UnitTest] = {}
        for item in items:
            try:
                test = self._test(item)
                if test and (first := tests.setdefault(test.name, test)) is not test:
                    raise item.error(f"The test on line {first.place.line} has this name too.")
            except ModelError as error:
                problems += error.problems
                if self._budget.is_spent:
                    break
        return list(tests.values())

    def _test(self, item: Item) -> UnitTest | None:
        """Return a test, unless the file of its query is not selected."""
        entries = item.entries("a test, with `name`, `query`, `inputs` and `expect`,")
        for key, value in entries.items():
            if key not in _KEYS:
                raise value.key_error(f'"{key}" is not a key of a test.{nearest(key, _KEYS)}')
        for key in ("name", "query"):
            if key not in entries:
                raise item.error(f'This test has no "{key}". Add it.')
        if "expect" not in entries:
            raise item.error(
                'This test has no "expect", so it could not fail. For no rows, use [].'
            )
        name = entries["query"].text('the name of a query, or "source -> view",')
        in_sql = (each for each in self._models if is_sql(each) and model_name(each) == name)
        if not self._project.scope.selects(model := next(in_sql, self._models[0])):
            return None
        expect = self._rows(entries["expect"])

        def mapping(key: str, what: str) -> dict[str, Item]:
            return entries[key].entries(what) if key in entries else {}

        if expect.rows and not expect.names:
            raise expect.place.error("These rows name no column, so no value could differ.")
        inputs = mapping("inputs", "each input's name with its rows")
        return UnitTest(
            name=entries["name"].text("the test's name"),
            place=item,
            model_file=model,
            query=self._query(entries["query"], model, name),
            inputs={name: self._rows(rows) for name, rows in inputs.items()},
            expect=expect,
            givens=mapping("givens", "each given's name with its value"),
            now=entries.get("now"),
            columns=mapping("columns", "types by input, such as {orders: {id: number}},"),
        )

    def _query(self, item: Item, model: str, name: str) -> Node:
        names = self._project.modules[model].names
        if name in names and names[name].definition.persist:
            return names[name]
        owner, arrow, _ = (part.strip() for part in name.partition("->"))
        if arrow and owner not in names:
            raise item.error(f'{model} has no source "{owner}".{nearest(owner, names)}')
        try:
            return self._project.find_query(model, name)
        except ModelError as error:
            raise item.error(error.problems[0].message) from None

    def _rows(self, item: Item) -> Rows:
        if isinstance(item.value, str):
            file = posixpath.normpath(
                posixpath.join(posixpath.dirname(self._file), item.value.replace("\\", "/"))
            )
            path = Path(self._project.scope.root, file)
            if not os.path.isfile(path):  # noqa: PTH113 (never raises)
                beside = glob.glob("*", root_dir=path.parent)  # noqa: PTH207 (never raises)
                hint = suggestion(path.name, beside) or " Give rows, or a CSV file's path."
                raise item.error(f"There is no file {file}.{hint}")
            names, rows = read_csv(path, file, self._budget)
        else:
            rows, names = item.items("a list of rows, [] for none, or a CSV file's path"), {}
            for row in rows:
                for name, cell in row.entries("a row, such as {id: 1},").items():
                    names.setdefault(name, cell)
        if len(rows) > MAX_ROWS:
            raise item.error(f"These are {len(rows):,} rows, and {MAX_ROWS:,} are allowed.")
        return Rows(item, rows, names)
