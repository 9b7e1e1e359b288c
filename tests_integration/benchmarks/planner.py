"""Times each mart as it is planned, as SQL by hand, and under `optimize=false`.

Each side stores its rows in a table, as a build does. `MALLOY_BENCHMARK_SCALE` sets the size. With
`MALLOY_BENCHMARK_CLOCK=cpu` the database has one thread, whose CPU time counts: use that on a busy
machine. `MALLOY_BENCHMARK_MARTS` is a regular expression that picks marts by name.
"""

import os
import re
import time
from contextlib import closing
from decimal import Decimal
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import duckdb

from dagster_malloy import MalloyProject
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.querying.connections import Connections
from dagster_malloy.engine.querying.declared_keys import Evidence
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy_warehouses import DuckDBSettings, PostgresResource
from malloy_core.config import load_config
from malloy_core.planner.queries import planning_of
from tests_integration.benchmarks import marts
from tests_integration.benchmarks.projects import OFFLINE, require
from tests_integration.benchmarks.timing import Timing, compare, row, scaled
from tests_integration.databases.trino import Trino

ON_CPU = os.environ.get("MALLOY_BENCHMARK_CLOCK") == "cpu"
MARTS = [m for m in marts.MARTS if re.search(os.environ.get("MALLOY_BENCHMARK_MARTS", ""), m.name)]
RECORDS = {
    "DuckDB": "{'k': k, 'revenue': revenue}",
    "Postgres": "JSONB_BUILD_OBJECT('k', k, 'revenue', revenue)",
    "Trino": "CAST(ROW(k, revenue) AS ROW(k VARCHAR, revenue DECIMAL(38,2)))",
}


def _connect(bench, resource):
    connections = Connections({"db": resource}, load_config(bench.folder))
    return bench.stack.enter_context(closing(connections))


def _selects(users, spelled_pick):
    """The tables' SELECTs in another dialect, whose own hash spreads the values."""
    for name, select in marts.tables(users).items():
        yield name, re.sub(r"hash\(i, (\d+)\)", spelled_pick, select)


def planner_duckdb(bench):
    users = scaled(100_000)
    created = (f"CREATE TABLE {name} AS {sql}" for name, sql in marts.tables(users).items())
    file = bench.folder / "marts.duckdb"
    with duckdb.connect(file, config=OFFLINE) as db:
        db.execute(";".join(created))
    connections = _connect(bench, DuckDBSettings(str(file), OFFLINE))
    if ON_CPU:
        connections.adapter("db").execute("SET threads = 1")
    yield from _marts(bench, "DuckDB", connections, "main", users, time.process_time)


def planner_postgres(bench):
    users, connections = scaled(10_000), _connect(bench, PostgresResource(url=bench.postgres))
    execute = connections.adapter("db").execute
    for name, select in _selects(users, r"ABS(hashint8extended(i, \1))"):
        select = re.sub(r"range\(1, (\d+)\)", r"generate_series(1, \1 - 1)", select)
        execute(f"CREATE TABLE {name} AS {select}")
    for index in marts.INDEXES:
        execute(f"CREATE INDEX ON {index}")
    execute("VACUUM ANALYZE")
    if ON_CPU:
        execute("SET max_parallel_workers_per_gather = 0")
    [(process,)] = execute("SELECT pg_backend_pid()")

    def cpu():
        return int(Path(f"/proc/{process}/schedstat").read_text().split()[0]) / 1e9

    yield from _marts(bench, "Postgres", connections, "public", users, cpu)


def planner_trino(bench):
    users = scaled(10_000)
    database = Trino(bench.stack.enter_context(Trino.serve()), bench.folder)
    database.set_up()
    bench.stack.callback(database.tear_down)
    pick = r"ABS(from_big_endian_64(xxhash64(to_big_endian_64(i * 16 + \1))))"
    numbers = r"(SELECT a * 1000 + b FROM UNNEST(sequence(0, \1 / 1000)) x(a), UNNEST(sequence(1, 1000)) y(b) WHERE a * 1000 + b < \1)"
    for name, select in _selects(users, pick):
        select = re.sub(r"range\(1, (\d+)\)", numbers, select)
        select = re.sub(r"(' \|\|) (i|CAST\(.*? AS INT\))", r"\1 CAST(\2 AS VARCHAR)", select)
        select = select.replace("DATE '2024-01-01' + ", "DATE '2024-01-01' + INTERVAL '1' DAY * ")
        database.sql(f"CREATE TABLE {database.table(name)} AS {select}")
    connections = _connect(bench, database.resource)
    yield from _marts(bench, "Trino", connections, database.schema, users, None)


def _marts(bench, name, connections, schema, users, cpu):
    lines = [marts.MODEL.replace("SCHEMA", schema)]
    for at, mart in enumerate(MARTS):
        lines += [f"query: q{at} is {mart.malloy}"]
        lines += ["#(dagster) optimize=false", f"query: own{at} is {mart.malloy}"]
    model = bench.folder / "marts" / "m.malloy"
    model.parent.mkdir()
    model.write_text("\n".join(lines))
    project, adapter = MalloyProject(model.parent).load(), connections.adapter("db")
    runner = QueryRunner(project, connections, RunOptions(), partial(planning_of, role="table"))
    bench.stack.enter_context(closing(runner))
    nodes, clock = project.modules["m.malloy"].names, cpu if ON_CPU and cpu else time.perf_counter

    def timed(query, sql, columns, results):
        started = clock()
        if sql == query.sql:  # A key that only the plan needs is scanned at the plan's cost.
            sql = Evidence().fastest(adapter, query).sql
        adapter.execute(f"CREATE TABLE {schema}.mart ({columns}) AS {sql}")
        seconds = clock() - started
        if sql not in results:
            results[sql] = plain_rows(adapter.execute(f"SELECT * FROM {schema}.mart"))
        adapter.execute(f"DROP TABLE {schema}.mart")
        return Timing(seconds, seconds)

    ratios, slower = [], 0
    for at, mart in enumerate(MARTS):
        query = runner.query(nodes[f"q{at}"]).query
        texts = {"planned": query.sql, "Malloy's": runner.query(nodes[f"own{at}"]).query.sql}
        for way, sql in enumerate(mart.by_hand, 1):
            sql = re.sub(
                r"(FROM|JOIN) (?=users|products|purchases|items|visits)", rf"\1 {schema}.", sql
            )
            texts[f"by hand {way}"] = sql.replace("RECORD", RECORDS[name])
        columns, results = ", ".join(f"c{n}" for n in range(len(query.fields))), {}
        sides = {side: partial(timed, query, sql, columns, results) for side, sql in texts.items()}
        ours, own, *ways = compare(bench.repeats, **sides)
        for rows in results.values():
            require(rows, results[texts["Malloy's"]])
        best = min(ways, key=lambda timing: timing.seconds)
        ratios.append(ours.seconds / best.seconds)
        is_slower = ours.seconds > own.seconds * 1.1 + 0.005
        slower += is_slower
        against = f"by hand {best}, `optimize=false` {own}"
        met = ratios[-1] <= 1.5 and not is_slower
        yield row(f"{name}: {mart.name}", ours, against, f"{ratios[-1]:.2f}x", "at most 1.5x", met)
    mean, work = geometric_mean(ratios), f"{name}: {len(ratios)} marts, {users:,} users"
    against = f"by hand; {slower} slower than `optimize=false`"
    yield row(work, "geometric mean", against, f"{mean:.2f}x", "at most 1.2x", mean <= 1.2)


def plain_rows(rows):
    """Return rows in a form that is the same for equal values of other types."""

    def plain(value):
        if isinstance(value, dict):
            value = tuple(value.values())
        if isinstance(value, list):  # A nest, whose ties may be in any order.
            return sorted(map(plain, value))
        if isinstance(value, tuple):
            return [plain(each) for each in value]
        return f"{float(value):.10g}" if isinstance(value, int | float | Decimal) else str(value)

    return plain(list(map(tuple, rows)))
