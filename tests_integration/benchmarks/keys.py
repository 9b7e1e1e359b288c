"""What it costs to verify keys and joins: the same builds with the default, and with it off.

Each side is a whole run of the engine on DuckDB, with its SQL cached.
"""

import shutil
from functools import partial

from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.options import GraphOptions, RunOptions
from dagster_malloy.engine.plan import Selection
from dagster_malloy.engine.progress import Finished
from dagster_malloy.engine.run import Run
from dagster_malloy_warehouses import DuckDBSettings
from tests_integration.benchmarks.projects import OFFLINE, Project
from tests_integration.benchmarks.timing import compare, in_process, millions, scaled, within

ROWS = scaled(20_000_000)
ORDERS, USERS = ROWS // 4, ROWS // 40
TABLES = (
    f"CREATE TABLE items AS SELECT i // 4 AS order_id, i * 31 % 997 AS amount,"
    f" DATE '2024-01-01' + CAST(i * 365 // {ROWS} AS INT) AS sold, i // 4 * 7919 % {USERS} AS user_id"
    f" FROM range({ROWS}) t(i)",
    f"CREATE TABLE orders AS SELECT i AS id, i % 7 AS fee, i % 5 AS shop FROM range({ORDERS}) t(i)",
    f"CREATE TABLE users AS SELECT i AS id, i % 50 AS country FROM range({USERS}) t(i)",
    "CREATE TABLE tiers AS SELECT id, half AS tier, DATE '2024-01-01' + CAST(half * 183 AS INT) AS since,"
    " DATE '2024-01-01' + CAST(half * 183 + 183 AS INT) AS until FROM users, range(2) t(half)",
)
SOURCES = """
source: users is db.table('users') extend { primary_key: id }
source: orders is db.table('orders') extend { primary_key: id }
source: items is db.table('items') extend {
  join_one: users with user_id
  join_one: orders with order_id
  join_one: tiers is db.table('tiers') on user_id = tiers.id and sold >= tiers.since and sold < tiers.until
  measure: revenue is amount.sum()
}
"""
BY_DAY = "items -> { group_by: sold, users.country, orders.shop; aggregate: revenue }"
MODELS = {
    "One table with two joins": f"query: q is {BY_DAY}",
    "Five tables with the same joins": "\n".join(f"query: q{n} is {BY_DAY}" for n in range(5)),
    "A sum that relies on a primary key": "query: q is items -> { aggregate: revenue, orders.fee.sum() }",
    "A join on a range of dates": "query: q is items -> { group_by: tiers.tier; aggregate: revenue }",
    "An incremental run of one day": f"#(dagster) refresh=incremental watermark=sold\nquery: q is {BY_DAY}",
}


def build_all(graph, database):
    with Run(graph, {"db": database}, RunOptions()) as run:
        ended = [e for e in run.execute(Selection.everything(graph)) if isinstance(e, Finished)]
    return [failure for event in ended for failure in event.outcome.failures]


def keys(bench):
    project = Project(bench, [])
    data = bench.generated(f"keys_{ROWS}.duckdb", "ATTACH '{file}' AS db; USE db", *TABLES)
    file = shutil.copy(data, project.folder / "keys.duckdb")
    database = DuckDBSettings(str(file), OFFLINE)
    for index, (work, text) in enumerate(MODELS.items()):
        project.write(f"keys{index}/m.malloy", SOURCES + text)
        sides = {}
        for name, model_checks in (("verified", None), ("unverified", False)):
            options = GraphOptions(
                project.folder / f"keys{index}",
                execution_mode="warehouse",
                target_schema=f"{name}{index}",
                model_checks=model_checks,
            )
            build = partial(build_all, build_graph(Naming(options)), database)
            build()  # The runs of an incremental table after its first have their own SQL.
            sides[name] = in_process(build, check=lambda failures: not failures)
        verified, unverified = compare(bench.repeats, **sides)
        yield within(f"{work}, {millions(ROWS)} rows", verified, "`model_checks=False`", unverified)
