"""Opens a folder of models with the loader's options as flags. It imports no Dagster."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from dagster_malloy.cli.flags import UsageError, folder_options
from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.projects.loads import OpenLoad, OpenProject
from dagster_malloy.cli.wording import WORDING
from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.options import FolderOptions, GivenDatabases, RunOptions, database_kind
from dagster_malloy.engine.project_settings import database_named_by
from dagster_malloy_warehouses import DuckDBSettings
from malloy_core.errors import ConfigError, suggestion

_NAMED = re.compile(r"(?:([\w-]+)=)?(.*)", re.DOTALL)
_READ_ONLY = {"access_mode": "READ_ONLY"}


def open_folder(arguments: argparse.Namespace, *, writes: bool, creates: bool) -> OpenProject:
    """Return the one load of DIR."""
    given = given_databases(arguments, writes=writes, creates=creates)
    options = FolderOptions(given_databases=given, **folder_options(arguments))
    mode = options.execution_mode or "warehouse"
    run = RunOptions(execution_mode=mode, project_dir=arguments.project_dir, wording=WORDING)
    return OpenProject([_load(options, run, all_used=bool(arguments.database))], {})


def given_databases(
    arguments: argparse.Namespace, *, writes: bool = False, creates: bool = False
) -> GivenDatabases:
    """Return the databases of `--database`, or without it those of the project's settings."""
    given: dict[str | None, object] = {} if arguments.database else arguments.settings.databases()
    for text in arguments.database or ():
        [(name, place)] = _NAMED.findall(text)[:1]
        if (name or None) in given:
            raise UsageError("Give --database once, or once for each connection as NAME=DATABASE.")
        given[name or None] = database_named_by(place, "--database", Path.cwd())
    for name, each in given.items():
        if not (isinstance(each, DuckDBSettings) and (file := Path(each.database)).is_absolute()):
            continue
        if file.is_file():
            given[name] = replace(each, connection_config={} if writes else _READ_ONLY)
        elif file.exists() or not file.parent.is_dir() or (arguments.database and not creates):
            raise ConfigError(f"The database {file} does not exist.")
        elif not (writes and creates):  # A project can be planned and tested before it is built.
            terminal.say(f"The database {file} does not exist yet, so it has no tables.")
            given[name] = DuckDBSettings(":memory:")
    return given


def _load(options: FolderOptions, run: RunOptions, *, all_used: bool) -> OpenLoad:
    """With `all_used`, a database that serves no connection is a mistake."""
    graph = build_graph(Naming(options))
    used = {name for node in graph.project.nodes() for name in node.connections}
    databases = graph.given_databases()
    for name, settings in options.given_databases.items() if all_used else ():
        if name and name not in used:
            hint = suggestion(name, used) or f" They use: {', '.join(sorted(used))}."
            raise ConfigError(f'--database names the connection "{name}", unused by models.{hint}')
        if used and settings not in databases.values():
            raise ConfigError(
                f"--database is a {database_kind(settings)} database, and no connection of the "
                f"models is: they use {', '.join(sorted(used))}. To use it anyway, write "
                "NAME=DATABASE."
            )
    return OpenLoad(graph, databases, run, lambda: _load(options, run, all_used=all_used))
