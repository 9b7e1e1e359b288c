"""What only several processes show: executors, waiting for each other, cancellation and kills."""

import json
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from tests_integration.databases.trino import wait_for_write

pytestmark = pytest.mark.slow

FAKE_CLI = Path(__file__).parents[1] / "packages/dagster-malloy/tests/engine/fake_malloy_cli.py"
KILLS = int(os.environ.get("MALLOY_TEST_KILLS", "3"))

PIPELINE = """
import sys
from pathlib import Path

import dagster as dg
import polars as pl
from dagster_duckdb import DuckDBResource
from dagster_malloy import MalloyResource, load_malloy_assets

here, mode = Path(__file__).parent, {mode!r}
warehouse = DuckDBResource(database=str(here / "w.duckdb"))

@dg.asset
def orders():
    pl.DataFrame({{"user_id": [1, 1, 2], "amount": [10, 20, 5]}}).write_parquet(here / "orders.parquet")

if mode == "warehouse":
    @dg.asset(deps=[["m", "totals"]])
    def best():
        with warehouse.get_connection() as connection:
            (here / "best").write_text(str(connection.execute("SELECT max(total) FROM totals").fetchone()[0]))
else:
    @dg.asset(ins={{"totals": dg.AssetIn(["m", "totals"])}})
    def best(totals: pl.DataFrame):
        (here / "best").write_text(str(totals["total"].max()))

def job():
    return dg.Definitions(
        assets=[orders, load_malloy_assets(here, execution_mode=mode), best],
        jobs=[dg.define_asset_job("all", executor_def=dg.multiprocess_executor)],
        resources={{"malloy": MalloyResource(cli_path={cli!r}), "duckdb": warehouse}},
    ).resolve_job_def("all")

if __name__ == "__main__":
    with dg.instance_for_test() as instance, dg.execute_job(dg.reconstructable(job), instance) as result:
        [check] = result.get_asset_check_evaluations()
        sys.exit(not (result.success and check.passed))
"""


@pytest.mark.parametrize("mode", ["warehouse", "dataframe", "cli"])
def test_a_pipeline_runs_under_the_multiprocess_executor(tmp_path, mode):
    offline = {"is": "duckdb", "enableExternalAccess": False, "allowedDirectories": [str(tmp_path)]}
    (tmp_path / "malloy-config.json").write_text(json.dumps({"connections": {"duckdb": offline}}))
    (tmp_path / "m.malloy").write_text("""
        query: totals is duckdb.table('orders.parquet') -> { group_by: user_id; aggregate: total is amount.sum() }
        query: check_totals is totals -> { where: total != 30 and total != 5; select: * }
    """)
    cli = os.environ.get("MALLOY_CLI", f'"{sys.executable}" "{FAKE_CLI}"')
    (tmp_path / "pipeline.py").write_text(PIPELINE.format(mode=mode, cli=cli))
    done = subprocess.run(
        [sys.executable, "pipeline.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert (tmp_path / "best").read_text() == "30"


RUNNER = """
import json, sys
from contextlib import closing

import dagster as dg
from dagster._utils.interrupts import capture_interrupts
from dagster_duckdb import DuckDBResource
from dagster_malloy import MalloyResource, load_malloy_assets
from dagster_malloy_warehouses import PostgresResource, TrinoResource, adapter_for
from dagster_malloy_warehouses.relations import Target

folder, schema, settings, *versions = sys.argv[1:]
settings = json.loads(settings)
resource_type = PostgresResource if "url" in settings else DuckDBResource
database = (TrinoResource if "catalog" in settings else resource_type)(**settings)
assets = load_malloy_assets(folder, db_resource_key="db", target_schema=schema, blocking_checks=True)
for version in versions:
    print("starting", flush=True)
    with closing(adapter_for(database)) as adapter:
        if adapter.inspect(Target("clock", schema)):
            adapter.execute(f"INSERT INTO {schema}.clock VALUES (1)")
    resources = {"db": database, "malloy": MalloyResource(givens={"VERSION": int(version)})}
    # As in a run that Dagster launched.
    with capture_interrupts():
        dg.materialize([assets], resources=resources)
"""


@pytest.fixture
def start(database, tmp_path):
    """Return a function that starts a process, which builds a model once for each version."""
    resource, started = database.resource, []
    fields = resource.model_dump(exclude_none=True)
    settings = {"url": database.url} if database.name == "postgres" else fields

    def start(model, *versions):
        head = "##! experimental.givens\ngiven: VERSION :: number\n"
        if not started:
            (tmp_path / "m.malloy").write_text(head + textwrap.dedent(model))
        arguments = [tmp_path, database.schema, json.dumps(settings), *map(str, versions)]
        command = [sys.executable, "-c", RUNNER, *arguments]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


# Each run moves the clock on, which adds a hundred rows to `growing` and changes some of the others.
NUMBERS = """
    source: numbers is db.sql("SELECT n FROM SCHEMA.series")
    query: plain is numbers -> { select: n, version is $VERSION }
    query: audited is plain -> { select: n, version }
    query: check_audited is audited -> { where: n < 0; select: n }

    source: growing is db.sql(\"""
      SELECT n, CASE WHEN n % 10 = 0 OR n > 10000 THEN tick ELSE 0 END AS tick
      FROM SCHEMA.series AS t, SCHEMA.ticks AS c
      WHERE n <= 10000 + 100 * tick
    \""")
    #(dagster) refresh=incremental watermark=tick merge_key=n
    query: merged is growing -> { select: n, tick }
    #(dagster) refresh=incremental watermark=n lookback=100000
    query: ranged is growing -> { select: n, tick }
    #(dagster) materialize=snapshot merge_key=n
    query: history is growing -> { select: n, tick }
"""


@pytest.fixture
def numbers(database):
    database.sql(f"CREATE TABLE {database.table('clock')} AS SELECT 0 AS step")
    ticks = f"SELECT sum(step) AS tick FROM {database.table('clock')}"
    database.sql(f"CREATE VIEW {database.table('ticks')} AS {ticks}")
    database.hand_over("clock")
    series = "generate_series(1, 50000)"
    if database.name == "trino":
        series = "(SELECT row_number() OVER () FROM tpch.tiny.lineitem LIMIT 50000)"
    database.sql(f"CREATE TABLE {database.table('series')} AS SELECT n FROM {series} AS t(n)")
    return NUMBERS.replace("SCHEMA", database.schema)


def assert_whole(database, up_to_date=False):
    for table in ("plain", "audited"):
        counts = f"SELECT count(*), count(DISTINCT n), count(DISTINCT version) FROM {database.table(table)}"
        assert database.sql(counts) == [(50000, 50000, 1)]

    history = database.table("history")
    starts = database.sql(f"SELECT DISTINCT valid_from FROM {history} ORDER BY 1")
    as_of = "{0} WHERE valid_from <= {1} AND (valid_to IS NULL OR valid_to > {1})".format
    latest = [
        database.table("merged"),
        database.table("ranged"),
        f"{history} WHERE valid_to IS NULL",
    ]
    [(clock,)] = database.sql(f"SELECT sum(step) FROM {database.table('clock')}")
    for rows in [*latest, *(as_of(history, f"TIMESTAMP '{start}'") for (start,) in starts)]:
        counts = "count(*), count(DISTINCT n), max(n), sum(tick)"
        [(tick, *found)] = database.sql(f"SELECT max(tick), {counts} FROM {rows}")
        assert found == [10000 + 100 * tick] * 3 + [(1000 + 100 * tick) * tick], rows
        assert tick == clock or not (up_to_date and rows in latest)


@pytest.mark.databases("duckdb", "postgres", "trino")
def test_runs_in_several_processes_lose_and_double_nothing(database, start, numbers):
    count = 2 if database.name == "trino" else 3
    processes = [start(numbers, *[n] * count) for n in range(count)]
    assert [process.wait() for process in processes] == [0] * count
    assert_whole(database, up_to_date=True)


@pytest.mark.databases("duckdb", "postgres", "trino")
def test_a_run_killed_at_any_moment_leaves_whole_tables(database, start, numbers, monkeypatch):
    assert start(numbers, 0).wait() == 0
    chance = random.Random(7)
    for _ in range(KILLS):
        process = start(numbers, *range(1, 1000))
        process.stdout.readline()
        if database.name == "trino":  # A run takes many seconds, so wait for one of its writes.
            wait_for_write(database, chance.choice(["MERGE INTO", "CREATE OR REPLACE"]))
        else:
            process.stdout.readline()
        time.sleep(chance.uniform(0, 0.5))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert_whole(database)
    assert start(numbers, 0).wait() == 0
    assert_whole(database, up_to_date=True)
    if database.name == "trino":  # As a build would, an hour later.
        monkeypatch.setattr("dagster_malloy_warehouses.trino.staging.ABANDONED_SECONDS", 0)
        database.adapter().ensure_schema(database.target("plain"))
    built = ("plain", "audited", "merged", "ranged", "history")
    assert database.relations() == dict.fromkeys((*built, "clock", "series"), "table") | {
        "ticks": "view"
    }


@pytest.mark.databases("duckdb", "postgres")
def test_cancelling_a_run_stops_its_statements_and_keeps_the_old_rows(database, start):
    endless = "SELECT max(a * b % 7) AS n FROM generate_series(1, size) AS x(a), generate_series(1, size) AS y(b)"
    sized = "%{ db.sql(\"SELECT 1 AS one\") -> { select: size is $VERSION::'bigint' } }"
    model = f'query: slow is db.sql("""{endless.replace("FROM ", f"FROM {sized} AS s, ")}""") -> {{ select: n }}'
    assert start(model, 2).wait() == 0
    process = start(model, 3_000_000)
    process.stdout.readline()

    if database.name == "postgres":
        active = f"SELECT 1 FROM pg_stat_activity WHERE state = 'active' AND query LIKE '%CREATE%{3_000_000}%' AND pid <> pg_backend_pid()"
        busy = lambda: database.sql(active)  # noqa: E731
    else:
        watched = psutil.Process(process.pid)
        idle = watched.cpu_times().user
        busy = lambda: process.poll() is None and watched.cpu_times().user > idle + 3  # noqa: E731
    while not busy():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) != 0
    assert not busy()
    assert database.sql(f"SELECT n FROM {database.table('slow')}") == [(4,)]
