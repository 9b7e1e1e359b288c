"""Compiles a question. Every front end comes through `answer`."""

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy.engine.unsafe_imports import refuse_unsafe_imports
from malloy_core.project.graph import Node


def answer(node: Node, reader: Context | QueryRunner) -> BoundQuery:
    """Return a question's rows, with Malloy's types, ready to fetch.

    A `Context` reads the stored tables of the queries beneath it. A runner computes those too.
    """
    if isinstance(reader, Context):
        others = [load for load in reader.resolver.loads if load is not reader.graph]
        refuse_unsafe_imports(reader, [node], others)
    return reader.query(node, ad_hoc=True).typed()


def sql_of(node: Node, reader: Context | QueryRunner) -> str:
    """Return the SQL that `answer` would send."""
    if isinstance(reader, QueryRunner) and reader.uses_cli(node):
        return reader.cli_sql(node)  # To bind a query, malloy-cli would have to run it.
    return answer(node, reader).query.sql
