"""Random queries give the same rows with random rollups as without, while data and code change."""

import os
from random import Random

import pytest

from dagster_malloy.engine.plan import Selection
from dagster_malloy.engine.progress import Finished
from dagster_malloy.engine.targets import StoredTables
from tests_integration.environments.conftest import Project, finish
from tests_integration.planner import cases, shops
from tests_integration.planner.conftest import comparable
from tests_integration.planner.reference import result_of
from tests_integration.planner.test_random_queries import create

SEEDS = int(os.environ.get("MALLOY_TEST_ROLLUPS", "1"))
QUERIES_PER_STEP = 8


def faults_of(run, keys):
    ended = (each for each in run.execute(Selection(keys, ())) if isinstance(each, Finished))
    return [str(failure.error) for each in ended for failure in each.outcome.failures]


class Trial:
    def __init__(self, database, folder, random, *, on_raw):
        self.project, self._random = Project(database, folder), random
        self._shop = shops.Shop(random, on_raw=on_raw)
        self._sources, self._ids = self._shop.sources(), iter(range(1, 1000))
        self.asked = self.routed = 0
        self._sql("DROP TABLE SCHEMA.raw_orders")
        for (name, columns), size in zip(shops.TABLES.items(), (0, 3, 12), strict=True):
            self._sql(f"CREATE TABLE SCHEMA.{name} ({columns})")
            if size:
                self._sql(shops.rows(random, name, range(1, size + 1)))

    def _sql(self, statement):
        self.project.database.sql(statement.replace("SCHEMA", self.project.schema))

    def add_orders(self, count):
        ids = [next(self._ids) for _ in range(count)]
        self._sql(shops.rows(self._random, "raw_orders", ids))

    def edit(self):
        old, new = self._random.choice([each for each in shops.EDITS if each[0] in self._sources])
        self._sources = self._sources.replace(old, new)

    def step(self, builds, count=QUERIES_PER_STEP, **givens):
        """Build the assets that a function chooses, and then ask new queries in the same run."""
        texts = [self._shop.query() for _ in range(count)]
        queries = (
            f"#(dagster) materialize=none\nquery: q{n} is {x}\n" for n, x in enumerate(texts)
        )
        self.project.write("".join(queries), sources=self._sources)
        print(self._sources)
        with self.project.run(run={"givens": givens, "threads": 1}) as run:
            graph = run.context.graph
            assert not faults_of(run, [key for key, model in graph.own.items() if builds(model)])
            for at, text in enumerate(texts):
                print(text)
                node = graph.project.modules["m.malloy"].names[f"q{at}"]
                finish(run.call(lambda node=node: self._compare(run.context, node)))

    def _compare(self, context, node):
        query = context.query(node)
        # A fault in the SQL on a rollup would otherwise pass for a query that it does not cover.
        assert "cannot be" not in str(query.query.routing)
        self.asked += 1
        if query.query.routing.read:
            self.routed += 1
            plain = context.runner.query(node, StoredTables(context.resolver))
            assert "__rollup__" in query.query.sql.lower()
            assert "__rollup__" not in plain.query.sql.lower()
            ours, own = (each.adapter.fetch(each.typed().query) for each in (query, plain))
            assert ours.schema == own.schema
            assert comparable(ours.to_pylist()) == comparable(own.to_pylist()), query.query.sql


@pytest.mark.databases("duckdb", "postgres")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_rollup_changes_no_result(database, tmp_path, seed, record_property):
    random = Random(f"{database.name} {seed}")
    trial = Trial(database, tmp_path, random, on_raw=seed % 4 == 3)
    everything, nothing = (lambda model: True), (lambda model: False)

    trial.step(everything, count=3)  # There are no orders yet.
    trial.add_orders(40)
    trial.step(everything)
    trial.step(nothing, LEAST=random.choice([5, 100]), KIND="b")
    trial.add_orders(5)
    trial.step(lambda model: not model.is_rollup or random.random() < 0.5)
    trial.edit()
    trial.step(lambda model: random.random() < 0.3, count=4)
    trial.step(everything, LEAST=random.choice([5, 100]))
    trial.step(nothing, count=4)

    record_property("rollups", (trial.routed, trial.asked))
    assert trial.routed >= 3 or seed


@pytest.mark.databases("duckdb", "postgres")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_rollup_over_random_joins_changes_no_result(database, tmp_path, seed, record_property):
    random, project = Random(f"{database.name} {seed}"), Project(database, tmp_path)
    tables = cases.tables(random, "t")
    for table in tables:
        create(database, table)
    drawn = [cases.Case(random, tables) for _ in range(15)]
    texts = [case.with_rollup(database.schema, f"c{at}") for at, case in enumerate(drawn)]
    project.write("".join(texts), sources="##! experimental.join_types\n")

    def is_routed(at):
        print(texts[at])
        query = run.context.query(run.context.graph.project.modules["m.malloy"].names[f"on_c{at}"])
        assert "same column types" not in str(query.query.routing)
        if query.query.routing.read:
            rows = query.adapter.fetch(query.query).to_pylist()
            assert comparable(rows) == comparable(result_of(drawn[at])), query.query.sql
        return bool(query.query.routing.read)

    with project.run(run={"threads": 1}) as run:
        for fault in faults_of(run, run.context.graph.own):
            assert "No query could ever read" in fault or "is repeated or null" in fault
        routed = sum(finish(run.call(lambda: list(map(is_routed, range(len(drawn)))))))
    record_property("rollups", (routed, len(drawn)))
    assert routed or seed  # Some seeds draw no query that is covered.
