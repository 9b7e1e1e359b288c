"""A random incremental query is refused at its first build, or always equals a whole build."""

import os
import random
from collections import Counter
from datetime import datetime, timedelta

import pytest

from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.options import GraphOptions, RunOptions
from dagster_malloy.engine.plan import Selection
from dagster_malloy.engine.progress import Finished
from dagster_malloy.engine.questions.answers import sql_of
from dagster_malloy.engine.run import Run
from tests_integration.adapters.queries import literal
from tests_integration.strategies.random_queries import LOOKBACK, SUM, chain

SEEDS = int(os.environ.get("MALLOY_TEST_SEEDS", "1"))
CHAINS, RUNS = 24, 5
SOURCES = "##! experimental.join_types\n" + "".join(
    f"source: {name} is db.table('SCHEMA.{name}')\n" for name in ("events", "items", "customers")
)
DAILY = f"group_by: d is d.day; {SUM}"
USUAL = [
    ("", "events -> { select: * }"),
    ("merge_key=id", "items -> { where: not gone; select: * }"),
    ("", f"events -> {{ where: not gone; {DAILY}; having: amt > 9 }}"),
    ("merge_key=[d, status]", f"events -> {{ group_by: status; {DAILY} }}"),
    ("merge_key=c", f"items -> {{ where: not gone; group_by: c; {SUM}, d is max(d) }}"),
    ("merge_key=c", f"events -> {{ group_by: c; {SUM}, d is min(d) }}"),
    ("", f"events -> {{ {DAILY}; calculate: so_far is sum_cumulative(amt); order_by: d }}"),
    ("", f"events -> {{ group_by: c; {DAILY}, of_day is all(amt.sum(), d) }}"),
    ("", f"events -> {{ {DAILY}; nest: top is {{ group_by: c; order_by: c; limit: 2 }} }}"),
    (
        "merge_key=id",
        "items extend { join_one: customers on customers.c = c } -> { select: id, d, customers.bonus }",
    ),
    (
        "merge_key=c",
        "events -> { select: *; calculate: n is row_number() { partition_by: c; order_by: d desc } }"
        " -> { where: n = 1 and not gone; select: * }",
    ),
    (
        "merge_key=c",
        'db.sql("""WITH ranked AS (SELECT *, row_number() OVER (PARTITION BY c ORDER BY d DESC) AS n'
        ' FROM SCHEMA.events) SELECT * FROM ranked WHERE n = 1""") -> { select: * }',
    ),
    (
        "",
        'db.sql("""SELECT CAST(e.d AS DATE) AS d, count(*) AS n FROM SCHEMA.events AS e'
        ' JOIN SCHEMA.customers USING (c) GROUP BY 1""") -> { select: * }',
    ),
    ("", "usual_1 -> { select: id, d }"),
    ("", f"usual_0 -> {{ {DAILY} }}"),
    ("", f"usual_1 -> {{ {DAILY} }}"),
    ("", f"usual_1 -> {{ group_by: d is (@2024-01-01 + id days)::date; {SUM} }}"),
    (
        "merge_key=id",
        'db.sql("""SELECT CAST(id AS BIGINT) AS id, CAST(status AS TEXT) AS state, d'
        """ FROM SCHEMA.items WHERE status <> 'x' AND NOT gone\"\"\") -> { select: * }""",
    ),
]


class Source:
    """Rows that are inserted and updated on time: less than two days behind the latest."""

    def __init__(self, database, chance):
        self.database, self.chance, self.now = database, chance, datetime(2024, 1, 1)
        self.tables = {"events": {}, "items": {}}
        columns = "id INTEGER, c INTEGER, d TIMESTAMP, amt INTEGER, status TEXT, gone BOOLEAN"
        for name in self.tables:
            database.sql(f"CREATE TABLE {database.table(name)} ({columns})")
        customers = "SELECT 1 AS c, 10 AS bonus UNION ALL SELECT 2, 20 UNION ALL SELECT 4, 40"
        database.sql(f"CREATE TABLE {database.table('customers')} AS {customers}")
        for _ in range(4):
            self.change()

    def change(self):
        chance, behind = self.chance, self.now
        self.now += timedelta(hours=chance.choice([1, 20, 50, 120]))

        def time():
            return self.now - timedelta(seconds=chance.randrange(40 * 3600))

        def values():
            return chance.randint(1, 9), chance.choice("xyz"), chance.random() < 0.3

        for name, rows in self.tables.items():
            # The first row stays. If it left too, the source would seem to drop old rows.
            for id_, (c, d, *_) in list(rows.items())[1:]:
                if name == "items" and chance.random() < 0.2:
                    rows[id_] = c, max(time(), d + timedelta(seconds=1)), *values()
                elif d > behind - timedelta(hours=40) and chance.random() < 0.4:
                    rows[id_] = c, d, *values()
            for _ in range(chance.randint(1, 4)):
                rows[len(rows)] = (
                    chance.randint(1, 5),
                    time() if rows else datetime(2023, 12, 1),
                    *values(),
                )
            listed = (", ".join(map(literal, (id_, *row))) for id_, row in rows.items())
            table = self.database.table(name)
            self.database.sql(
                f"DELETE FROM {table}; INSERT INTO {table} VALUES ({'), ('.join(listed)})"
            )


def follow(database, folder, chance, definitions):
    """Build again and again, and return the incremental tables that were and were not accepted."""
    adapter = database.adapter()
    adapter.execute("SELECT 1")  # An open DuckDB file is much quicker to connect to.
    source = Source(database, chance)
    model = (SOURCES + "".join(definitions.values())).replace("SCHEMA", database.schema)
    (folder / "m.malloy").write_text(model)
    settings = {"target_schema": database.schema, "include_sources": False}
    graph = build_graph(Naming(GraphOptions(folder, execution_mode="warehouse", **settings)))
    wanted, whole, refused = list(graph.own), {}, set()
    read = {key for each in graph.own.values() for key in each.reads}

    def written(name):
        chain = [name, *(key[-1] for key in graph.own["m", name].reads if key in graph.own)]
        return "".join(map(written, chain[1:])) + definitions[name]

    def rows(select):
        return Counter(map(repr, adapter.execute(select)))

    for index in range(RUNS):
        # A table may miss a run, while those that it reads have theirs.
        keys = [key for key in wanted if not index or key in read or chance.random() < 0.8]
        with Run(graph, {"db": database.resource}, RunOptions(preview_rows=0)) as run:
            outcomes = [
                e.outcome for e in run.execute(Selection(keys, [])) if isinstance(e, Finished)
            ]
            built = [outcome.result.model for outcome in outcomes if outcome.result]
            if not index:
                wanted = [each.key for each in built]
                whole = {m.key: sql_of(m.node, run.context.runner) for m in built if m.tags.refresh}
        for failure in (failure for outcome in outcomes for failure in outcome.failures):
            name, error = failure.label.split("/")[-1], str(failure.error)
            assert not index, f"{error}\n{written(name)}"
            assert "cannot be incremental" in error, f"{error}\n{written(name)}"
            refused.add(name)
        for key in whole.keys() & set(keys):
            stored = rows(f"SELECT * FROM {database.table(key[-1])}")
            assert stored == rows(whole[key]), f"{key[-1]} in run {index}\n{written(key[-1])}"
        source.change()
    return {key[-1] for key in whole}, refused


@pytest.mark.databases("duckdb", "postgres")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_usual_queries_are_accepted_and_equal_a_whole_build(database, tmp_path, seed):
    definitions = {
        f"usual_{index}": f"#(dagster) refresh=incremental watermark=d {tags}"
        f" {LOOKBACK * ('usual' not in query)}\nquery: usual_{index} is {query}\n"
        for index, (tags, query) in enumerate(USUAL)
    }
    accepted, refused = follow(database, tmp_path, random.Random(seed), definitions)
    assert (len(accepted), refused) == (len(USUAL), set())


@pytest.mark.databases("duckdb", *["postgres"] * (SEEDS > 1))
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_query_is_refused_at_first_or_equals_a_whole_build(database, tmp_path, seed):
    chance, definitions = random.Random(seed), {}
    for index in range(CHAINS):
        definitions |= chain(f"q{index}", chance)
    accepted, refused = follow(database, tmp_path, chance, definitions)
    print(f"{len(accepted)} accepted, {len(refused)} refused")
    assert len(accepted) >= CHAINS / 5
    assert refused
