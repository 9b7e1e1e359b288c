"""Print a query's result. It builds nothing.

The query is computed as it is written now, from the stored tables of the queries that it reads.

examples:
  dagster-malloy show --query revenue
  dagster-malloy show --query "orders -> by_month" --limit 12
  dagster-malloy show --query "orders -> { group_by: status; aggregate: revenue }"
  dagster-malloy show models --database shop.duckdb --query revenue --format csv
  dagster-malloy show --query revenue --env alice --output revenue.parquet
"""

import argparse
import sys
from dataclasses import replace

from dagster_malloy.cli import flags
from dagster_malloy.cli.output import rows, terminal
from dagster_malloy.cli.output.report import follow
from dagster_malloy.cli.projects.opening import open_project
from dagster_malloy.engine.progress import counted
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.questions.answers import answer
from dagster_malloy.engine.questions.lookup import find_question, require_known_givens

_TABLE_ROWS = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [DIR] --query QUERY [OPTIONS]"
    parser.add_argument(
        "--query",
        required=True,
        metavar="QUERY",
        help="a query's name or asset key, or any Malloy query",
    )
    parser.add_argument(
        "--limit",
        metavar="N",
        type=flags.count,
        help=f"the most rows (default: {_TABLE_ROWS} in a table, and otherwise all)",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--format", choices=("table", "csv", "json"), help="default: table")
    output.add_argument(
        "--output",
        metavar="FILE.parquet",
        type=flags.absolute_path,
        help="write the rows to a .parquet, .csv or .json file",
    )
    parser.add_argument(
        "--max-age",
        metavar="AGE",
        type=flags.age,
        help='read a rollup of up to this age, such as "1 day", though its inputs may have changed',
    )
    parser.add_argument(
        "--explain", action="store_true", help="say which rollup is read, or why none is"
    )
    flags.add_project(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.output and arguments.output.suffix[1:].lower() not in rows.WRITERS:
        raise flags.UsageError("--output must end in .parquet, .csv or .json.")
    with open_project(arguments, checks_givens=False) as project:
        graphs = [load.graph for load in project.loads]
        graph, node = find_question(graphs, arguments.query, arguments.givens)
        require_known_givens(arguments.givens, (g.project for g in graphs), node, "--givens")
        load = project.load_of(graph)
        options = replace(load.options, asks=True, max_age=arguments.max_age)
        with project.run(load, options) as engine:
            query = follow(engine.call(lambda: answer(node, engine.context)))
            if arguments.explain:
                routing = str(query.query.routing) or "none was read: its sources declare none"
                is_data = arguments.format in ("csv", "json")  # Its output must hold only rows.
                (terminal.say if is_data else terminal.result)(f"Rollup: {routing}.")
            if arguments.output or arguments.format in ("csv", "json"):
                follow(engine.call(lambda: _write(query, arguments)))
                return
            with terminal.working(f"Running {node.title}"):
                sample = follow(engine.call(lambda: query.sample(arguments.limit or _TABLE_ROWS)))
    rows.print_table(query.query.fields, sample)
    size = counted(sample.total, "row")
    if len(sample.rows) < sample.total:
        size = f"{len(sample.rows):,} of {size}. For more, use --limit."
    sys.stdout.flush()
    terminal.say((size, "dim"))


def _write(query: BoundQuery, arguments: argparse.Namespace) -> None:
    query = query.limited(arguments.limit) if arguments.limit else query
    if arguments.output:
        count = rows.write_file(query, arguments.output)
        terminal.say(f"Wrote {counted(count, 'row')} to {arguments.output}.")
    else:
        rows.WRITERS[arguments.format](query, sys.stdout.buffer)
