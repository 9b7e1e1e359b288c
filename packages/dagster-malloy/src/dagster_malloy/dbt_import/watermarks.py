"""Asks the engine which of the imported watermarks a build would refuse."""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from dagster_malloy.dbt_import.writing import write_project
from dagster_malloy.engine.building.dry_run import stand_ins
from dagster_malloy.engine.building.strategies.choice import strategy_of
from dagster_malloy.engine.building.wanted import build_of
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.options import GraphOptions, RunOptions
from dagster_malloy.engine.run import Run
from dagster_malloy_warehouses.build.pipeline import rehearse
from malloy_core.errors import DatabaseError, MalloyError


def refused_watermarks(
    files: Mapping[str, str | bytes],
    names: Collection[str],
    schema: str | None,
    databases: Mapping[str, object],
) -> set[str]:
    """Return those of some models that cannot go by their watermarks, as a running total cannot.

    `files` has these models, and all that is upstream of them.
    """
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder), {"pyproject.toml": "", **files})
        options = GraphOptions(
            folder, execution_mode="warehouse", target_schema=schema, environment=""
        )
        graph = build_graph(Naming(options))
        with Run(graph, databases, RunOptions(execution_mode="warehouse")) as run:
            models = (model for model in graph.own.values() if model.node.name in names)
            return {model.node.name for model in models if _is_refused(run.context, model)}


def _is_refused(context: Context, model: Model) -> bool:
    try:
        query = context.query(model.node)
        build = build_of(context, model, query, strategy_of(model))
        no_rows = stand_ins(query.adapter, build).result
    except MalloyError:  # dbt has not built its inputs. The first build will judge it.
        return False
    try:
        rehearse(query.adapter, build, no_rows)
    except DatabaseError:
        return True
    return False
