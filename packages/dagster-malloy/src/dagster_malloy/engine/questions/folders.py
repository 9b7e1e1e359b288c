"""A folder of models, as `MalloyProject` asks it questions: with its settings and its `.env`.

The settings and the schemas are read again for each question, and the graph after each edit. No
connection stays open.
"""

import logging
import os
from collections import ChainMap
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.model_files import ModelFiles
from dagster_malloy.engine.models import ModelGraph
from dagster_malloy.engine.options import FolderOptions, RunOptions, database_kind
from dagster_malloy.engine.progress import Event, Waiting, drain
from dagster_malloy.engine.project_settings import dotenv_folders, find_settings, read_dotenv
from dagster_malloy.engine.questions.databases import given_databases, local_file, to_read
from dagster_malloy.engine.questions.graphs import kept_graph
from dagster_malloy.engine.questions.turns import turn_at
from dagster_malloy.engine.run import Run
from malloy_core.cache import digest
from malloy_core.config import load_config
from malloy_core.project.files import Scope
from malloy_core.project.graph import Node
from malloy_core.project.manifest import MANIFEST_NAME

T = TypeVar("T")

_log = logging.getLogger(__name__)


def open_folder(files: ModelFiles, database: object, environment: str | None) -> ModelGraph:
    """Return a folder's graph. `database` and `environment`, unless None, override its settings."""
    scope, settings = Scope.of(files.path), find_settings(files.path)
    path = scope.root / (scope.only or "")
    variables: dict[str, str] = {}
    for folder in dotenv_folders(path, settings):
        variables |= read_dotenv(folder, ChainMap(variables, os.environ))
    values = settings.folder_options(path, {})
    default, manifest = values.pop("environment", None), values.pop("manifest_path", None)
    if environment is None:
        environment = os.environ.get("MALLOY_ENV") or variables.get("MALLOY_ENV") or default
    if manifest := files.manifest_path or manifest:
        manifest = Path(manifest).expanduser().absolute()

    project = ModelFiles(path, manifest, files.auto_recompile_if_stale)
    given = given_databases(database, settings)
    options = FolderOptions(
        project=project, environment=environment, given_databases=given, dotenv=variables, **values
    )
    # A graph depends on which databases are the same, and not on where they are.
    same = [
        (name, database_kind(each), [*given.values()].index(each)) for name, each in given.items()
    ]
    config = load_config(scope.root, options.config_path, variables)
    key = digest(repr((project, values, same, config.path, config.connections, variables)))
    trusted = [] if files.auto_recompile_if_stale else [manifest or scope.root / MANIFEST_NAME]
    return replace(kept_graph(key).current(scope, options, trusted), options=options)


def call_on(graph: ModelGraph, node: Node, options: RunOptions, work: Callable[[Context], T]) -> T:
    """Open the databases that a definition reads, call a function, and close them."""
    mode = graph.options.execution_mode or "warehouse"
    options = replace(options, execution_mode=mode, threads=1, asks=True)
    databases = to_read(graph, node.connections)
    files = {local_file(databases[name]) for name in node.connections if name in databases}
    with ExitStack() as stack:
        for file in sorted(filter(None, files)):
            stack.enter_context(turn_at(file))
        run = stack.enter_context(Run(graph, databases, options))
        return drain(run.call(lambda: work(run.context)), _log_wait)


def _log_wait(event: Event) -> None:
    if isinstance(event, Waiting):
        _log.warning("%s", event.reason)
