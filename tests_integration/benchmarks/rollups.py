"""Twenty marts on one source with one rollup, and a question that the rollup covers. On DuckDB."""

import shutil
from functools import partial

import duckdb

from dagster_malloy import MalloyProject
from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.options import GraphOptions
from dagster_malloy_warehouses import DuckDBSettings
from tests_integration.benchmarks.keys import build_all
from tests_integration.benchmarks.planner import plain_rows
from tests_integration.benchmarks.projects import OFFLINE, Project, require
from tests_integration.benchmarks.timing import compare, faster, in_process, millions, scaled

ROWS = scaled(50_000_000)
TABLE = (
    "CREATE TABLE raw_orders AS SELECT i AS id,"
    f" TIMESTAMP '2023-01-01' + to_seconds(i * 730 * 86400 // {ROWS}) AS placed,"
    " 'category ' || hash(8 * i + 1) % 12 AS category, 'region ' || hash(8 * i + 2) % 6 AS region,"
    " CASE WHEN hash(8 * i + 3) % 10 = 0 THEN 'returned' ELSE 'paid' END AS status,"
    " CAST(hash(8 * i + 4) % 50000 / 100 AS DECIMAL(10,2)) AS amount,"
    f" CAST(1 + hash(8 * i + 5) % 5 AS INT) AS units FROM range({ROWS}) t(i)"
)
SOURCE = """
source: orders is ROWS extend {
  dimension: order_day is placed.day
  #@ preaggregate grain="order_day, category, region, status"
  measure:
    revenue is amount.sum()
    order_count is count()
    units_sold is units.sum()
    basket is amount.avg()
}
"""
GROUPS = {
    "placed.day": "date_trunc('day', placed)",
    "placed.month": "date_trunc('month', placed)",
    "placed.year, category": "date_trunc('year', placed), category",
    "category, status": "category, status",
    "region": "region",
}
MEASURES = {
    "revenue, order_count": "sum(amount), count(*)",
    "units_sold, basket": "sum(units), avg(amount)",
    "lost is revenue { where: status = 'returned' }": "coalesce(sum(amount) FILTER (status = 'returned'), 0)",
    "price is revenue / units_sold": "sum(amount) / sum(units)",
}
MARTS = [
    (
        f"orders -> {{ group_by: {by}; aggregate: {what} }}",
        f"SELECT {by_sql}, {what_sql} FROM raw_orders GROUP BY ALL",
    )
    for by, by_sql in GROUPS.items()
    for what, what_sql in MEASURES.items()
]
QUESTION = "orders -> { group_by: placed.month, category; aggregate: revenue, basket }"


def rollups(bench):
    folder = (project := Project(bench, [])).folder
    data = bench.generated(f"rollups_{ROWS}.duckdb", "ATTACH '{file}' AS db; USE db", TABLE)
    file = str(shutil.copy(data, folder / "rollups.duckdb"))
    database = DuckDBSettings(file, OFFLINE)

    def builder(name, text):
        project.write(f"{name}/m.malloy", text)
        graph = build_graph(Naming(GraphOptions(folder / name, execution_mode="warehouse")))
        return partial(build_all, graph, database)

    def by_hand():
        with duckdb.connect(file, config=OFFLINE) as db:
            for at, (_, sql) in enumerate(MARTS):
                db.execute(f"CREATE OR REPLACE TABLE by_hand{at} AS {sql}")

    marts = "".join(f"query: mart{at} is {text}\n" for at, (text, _) in enumerate(MARTS))
    ours = builder("marts", SOURCE.replace("ROWS", "db.table('raw_orders')") + marts)
    sides = in_process(ours, check=lambda failures: not failures), in_process(by_hand)
    timings = compare(bench.repeats, rollup=sides[0], by_hand=sides[1])
    with duckdb.connect(file, config=OFFLINE) as db:
        for at in range(len(MARTS)):
            require(
                *(plain_rows(db.sql(f"FROM {side}{at}").fetchall()) for side in ("mart", "by_hand"))
            )
    ours, theirs = timings
    work = f"{len(MARTS)} marts and their rollup, {millions(ROWS)} rows"
    yield faster(work, ours, "the marts by hand", theirs, 5)

    # Outside its own run, a rollup is read only if its input is one of our tables.
    stored = "query: clean is db.table('raw_orders') -> { select: * }" + SOURCE.replace(
        "ROWS", "clean"
    )
    stored = stored.replace('"order_day, category, region, status"', '"category, order_day"')
    require(builder("covered", stored)(), [])
    project.write("uncovered/m.malloy", stored.replace("#@", "//"))
    covered, uncovered = (
        partial(MalloyProject(folder / name).query, QUESTION, database=database)
        for name in ("covered", "uncovered")
    )
    require(plain_rows(covered().rows()), plain_rows(uncovered().rows()))
    sides = {"rollup": in_process(covered), "source": in_process(uncovered)}
    ours, theirs = compare(max(bench.repeats, 9), **sides)
    work = f"A covered question in a warm process, {millions(ROWS)} rows"
    yield faster(work, ours, "from the source", theirs, 20)
