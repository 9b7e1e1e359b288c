"""List each model, measure and check that uses a column, directly or further down, and how.

It builds nothing, and no table of ours has to exist.

examples:
  dagster-malloy impact raw.orders.status
  dagster-malloy impact orders.revenue --format json
  dagster-malloy impact models raw.orders.status --database shop.duckdb
"""

import argparse
import json
import sys
from contextlib import ExitStack

from dagster_malloy.cli import flags
from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.output.report import follow
from dagster_malloy.cli.projects.opening import open_project
from dagster_malloy.engine.impact.tracing import find_impact


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [DIR] COLUMN [OPTIONS]"
    flags.add_project(parser)
    parser.add_argument("column", metavar="COLUMN", help="TABLE.COLUMN, or SOURCE.FIELD")
    parser.add_argument("--format", choices=("table", "json"), help="default: table")


def run(arguments: argparse.Namespace) -> None:
    with open_project(arguments) as project, ExitStack() as stack:
        runs = [stack.enter_context(project.run(load)) for load in project.loads]
        contexts = [each.context for each in runs]
        with terminal.working("Compiling the models"):
            found = follow(
                runs[0].call(lambda: find_impact(contexts, project.foreseen, arguments.column))
            )
    if arguments.format == "json":
        rows = dict.fromkeys(each[:3] for each in found)
        keys = "asset", "column", "use"
        print(json.dumps([dict(zip(keys, row, strict=True)) for row in rows], indent=2))
        return
    if found:
        cells = [[e.asset, e.column or ("(rows)", "dim"), e.use, (e.note, "dim")] for e in found]
        terminal.table(["asset", "column", "use", ""], cells)
    sys.stdout.flush()
    users = len({each.asset for each in found})
    terminal.say((f"Models and checks that use it: {users:,}.", "dim"))
