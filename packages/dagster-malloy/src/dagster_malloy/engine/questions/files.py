"""A question on model files alone, with no assets, so that nothing is read from a stored table."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from dagster_malloy.engine.model_files import ModelFiles
from dagster_malloy.engine.options import GivenDatabases, RunOptions, offered_by, serving
from dagster_malloy.engine.querying.connections import Connections
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy.engine.questions.lookup import question_in, require_known_givens
from malloy_core.config import load_config
from malloy_core.errors import worded
from malloy_core.project.graph import Node


@contextmanager
def open_query(
    path: str | Path, text: str, options: RunOptions, database: object, asked: Mapping[str, object]
) -> Iterator[tuple[QueryRunner, Node]]:
    """Yield a query on a file or a folder, and a runner for it.

    `database` serves every connection, unless it is None or `GivenDatabases`. The givens in `asked`
    must be declared.
    """
    if options.project_dir and Path(options.project_dir, path).exists():
        path = Path(options.project_dir, path)
    project = ModelFiles(path).load()
    config = load_config(project.scope.root, options.config_path)
    unnamed: GivenDatabases = {None: database} if database else {}
    project = project.served_by(
        offered_by(database if isinstance(database, dict) else unnamed, config)
    )
    node = question_in(project, text, options.givens)
    require_known_givens(asked, [project], node, "The call")
    given = database if isinstance(database, dict) else dict.fromkeys(node.connections, database)
    databases = {name: x for name in node.connections if (x := serving(given, name, config))}
    with (
        worded(options.wording),
        closing(Connections(databases, config)) as connections,
        closing(QueryRunner(project, connections, replace(options, asks=True))) as runner,
    ):
        yield runner, node
