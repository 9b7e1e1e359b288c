"""Print a query's SQL, compiled against the live schemas.

Queries that it starts from are written out in full, even where a run would read their tables.

examples:
  dagster-malloy compile models/sales.malloy revenue --database shop.duckdb
  dagster-malloy compile models/sales.malloy "orders -> by_month"
  dagster-malloy compile models "orders -> { group_by: status; aggregate: revenue }"
"""

import argparse

from dagster_malloy.cli import flags
from dagster_malloy.cli.projects.folder import given_databases
from dagster_malloy.cli.wording import WORDING
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.questions.answers import sql_of
from dagster_malloy.engine.questions.files import open_query


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="FILE", help="a model file, or the folder of models")
    parser.add_argument("query", metavar="QUERY", help="a query's name, or any Malloy query")
    flags.add(parser, "--database", "--config", "--givens", "--project-dir")


def run(arguments: argparse.Namespace) -> None:
    given = given_databases(arguments)
    is_for_all = arguments.database and list(given) == [None]
    database = given[None] if is_for_all else given
    givens = arguments.givens
    options = RunOptions(
        config_path=flags.folder_options(arguments).get("config_path"),
        project_dir=arguments.project_dir,
        givens=givens,
        wording=WORDING,
    )
    with open_query(arguments.path, arguments.query, options, database, givens) as (runner, node):
        print(sql_of(node, runner).strip())
