"""A project with a few orders, which the engine builds in production or in an environment."""

import textwrap
from dataclasses import dataclass

import pytest

from dagster_malloy.engine.environments.prune import drop_orphans, find_orphans
from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.options import GraphOptions, RunOptions
from dagster_malloy.engine.plan import Selection
from dagster_malloy.engine.progress import Finished, log_lines
from dagster_malloy.engine.run import Run

ORDERS = """
    source: orders is db.table('SCHEMA.raw_orders') extend {
      primary_key: id
      measure: revenue is amount.sum(), n is count()
    }
"""


def finish(events, seen=None):
    while True:
        try:
            (seen if seen is not None else []).append(next(events))
        except StopIteration as done:
            return done.value


def selected(graph, only):
    if not only:
        return Selection.everything(graph)
    keys = [key for key in graph.own if key[-1] in only.split()]
    return Selection(keys, [check for check in graph.checks if check.key in keys])


@dataclass
class Built:
    tables: list
    checks: dict
    error: str
    log: str


class Project:
    def __init__(self, database, folder):
        self.database, self.schema = database, database.schema
        self.models = folder / "models"
        self.models.mkdir()
        (folder / "pyproject.toml").write_text('[project]\nname = "shop"\n')
        self.create("raw_orders", "id region amount", "1, 'n', 10", "2, 'n', 20", "3, 's', 5")

    def create(self, name, columns, *rows):
        names = map(self.database.quote, columns.split())
        first = ", ".join(f"{v} AS {n}" for v, n in zip(rows[0].split(", "), names, strict=True))
        union = " UNION ALL SELECT ".join([first, *rows[1:]])
        self.database.sql(f"CREATE TABLE {self.database.table(name)} AS SELECT {union}")

    def write(self, text, file="m.malloy", sources=ORDERS):
        model = textwrap.dedent(sources) + textwrap.dedent(text)
        (self.models / file).write_text(model.replace("SCHEMA", self.schema), encoding="utf-8")

    def edit(self, old, new, file="m.malloy"):
        text = (self.models / file).read_text(encoding="utf-8")
        assert old in text
        (self.models / file).write_text(text.replace(old, new), encoding="utf-8")

    def graph(self, env="", **options):
        options = {"target_schema": self.schema, "include_sources": False, **options}
        settings = GraphOptions(self.models, execution_mode="warehouse", environment=env, **options)
        return build_graph(Naming(settings))

    def run(self, env="", others=(), run=None, **options):
        settings = RunOptions(execution_mode="warehouse", preview_rows=0, **run or {})
        return Run(self.graph(env, **options), {"db": self.database.resource}, settings, others)

    def attempt(self, env="", only=None, changed=False, **options):
        events = []
        with self.run(env, **options) as run:
            selection = selected(run.context.graph, only)
            if changed:
                selection = finish(run.changes(selection)).selection
            finish(run.execute(selection), events)
        outcomes = [event.outcome for event in events if isinstance(event, Finished)]
        return Built(
            sorted(each.result.model.node.name for each in outcomes if each.result),
            {result.check.name: result.passed for each in outcomes for result in each.checks},
            "\n".join(str(failure.error) for each in outcomes for failure in each.failures),
            "\n".join(line for event in events for line in log_lines(event)),
        )

    def build(self, *arguments, **options):
        built = self.attempt(*arguments, **options)
        assert not built.error
        return built

    def plan(self, env="", only=None, **options):
        """Return the reason for each table, by its name."""
        with self.run(env, **options) as run:
            events = run.forecast(finish(run.plan(selected(run.context.graph, only))))
            done = [event for event in events if isinstance(event, Finished)]
        return {e.task.key[-1]: e.outcome.decision.reason for e in done if e.outcome.decision}

    def diff(self, env=""):
        with self.run(env) as run:
            found = finish(run.diff(run.context.graph.own))
        return {each.model.node.name: each for each in found}

    def prune(self, env="", patterns=None, knows_assets=False, **options):
        """Return why each listed table was not dropped, which is empty if it was."""
        with self.run(env, **options) as run:
            context = run.context
            found = find_orphans(
                context, [context.graph], ["db"], patterns, knows_assets=knows_assets
            )
            failures = drop_orphans(context, found)
        return {o.target.name.lower(): o.kept or str(failures.get(o.target, "")) for o in found}

    def rows(self, name, env=""):
        schema = f"{self.schema}__{env}" if env else self.schema
        return sorted(map(tuple, self.database.sql(f"SELECT * FROM {schema}.{name}")))

    def tables(self, env=""):
        adapter = self.database.adapter()
        schema = adapter.stored_name(f"{self.schema}__{env}" if env else self.schema)
        found = sorted(target.name.lower() for target, _ in adapter.relations(None, [schema]))
        adapter.close()
        return found

    def comment(self, name, text, kind="table"):
        adapter = self.database.adapter()
        adapter.set_comment(self.database.target(name), kind, text)
        adapter.close()


@pytest.fixture
def project(database, tmp_path):
    project = Project(database, tmp_path)
    yield project
    if project.tables("alice"):  # A real account keeps what a test leaves.
        database.sql(f"DROP SCHEMA {database.schema}__alice CASCADE")
