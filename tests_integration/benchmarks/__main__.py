"""Prints the figures behind docs/performance.md, each as it is measured. Every timing goes to stderr."""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests_integration.benchmarks import (
    builds,
    commands,
    declared_checks,
    features,
    headline,
    imported,
    incremental,
    keys,
    planner,
    questions,
    rollups,
    sizes,
    sql_models,
    tpch,
    transfers,
)
from tests_integration.benchmarks.projects import Bench
from tests_integration.benchmarks.timing import HEADER

CASES = {
    case.__name__: case
    for case in [
        imported.imported,
        headline.peers_duckdb,
        headline.peers_postgres,
        headline.skipping,
        sizes.query_chain,
        sizes.many_tables,
        sql_models.sql_models,
        transfers.dataframe_postgres,
        transfers.seed_postgres,
        incremental.incremental_duckdb,
        incremental.incremental_postgres,
        declared_checks.declared_checks,
        keys.keys,
        planner.planner_duckdb,
        planner.planner_postgres,
        planner.planner_trino,
        rollups.rollups,
        commands.unit_tests,
        commands.daily_loop,
        questions.questions,
        commands.diff,
        tpch.tpch,
        commands.demo,
        sizes.load,
        builds.ten_tables,
        features.features,
        commands.daily_loop_large,
        builds.large_table,
        builds.dataframes,
        builds.notebook,
        builds.postgres,
        sizes.one_asset,
        sizes.many_queries,
        sizes.import_chain,
        builds.samples,
    ]
}


def folder(text):
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).absolute()


def main():
    parser = argparse.ArgumentParser("python -m tests_integration.benchmarks", description=__doc__)
    for flag, text in {
        "--ours": "an environment with dagster-malloy (default: this one)",
        "--dbt": "an environment with dagster-dbt, dbt-duckdb and dbt-postgres",
        "--sqlmesh": "an environment with sqlmesh[postgres]",
        "--samples": "a checkout of malloydata/malloy-samples",
        "--data": "a folder that keeps the generated data for the next run",
    }.items():
        parser.add_argument(flag, metavar="PATH", type=folder, help=text)
    option = parser.add_argument
    built = "dbt projects on DuckDB, each compiled, with its profiles.yml and warehouse.duckdb"
    option("--dbt-project", metavar="PATH", nargs="+", type=folder, help=built)
    option("--only", metavar="NAME", nargs="+", choices=CASES, help=", ".join(CASES))
    option("--repeats", metavar="N", type=int, default=3, help="timings of each side (default: 3)")
    options = vars(parser.parse_args())
    names, started = options.pop("only") or CASES, time.monotonic()

    print(HEADER, flush=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-data-") as data:
        options["data"] = options["data"] or Path(data)
        options["ours"] = options["ours"] or Path(sys.prefix)
        for name in names:
            print(f"{name}, at {time.monotonic() - started:.0f} s", file=sys.stderr)
            with ExitStack() as stack:
                for line in CASES[name](Bench(stack, **options)):
                    print(line, flush=True)


main()
