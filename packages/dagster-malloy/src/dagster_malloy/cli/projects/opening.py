"""Opens what the flags point to: a folder of models, or a Dagster project."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from msgspec import structs

from dagster_malloy.cli.flags import UsageError, require_fitting
from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.projects.destination import announce_destination
from dagster_malloy.cli.projects.folder import open_folder
from dagster_malloy.cli.projects.loads import OpenLoad, OpenProject
from dagster_malloy.engine.project_settings import graph_options
from malloy_core.compile.givens import require_declared


@contextmanager
def open_project(
    arguments: argparse.Namespace,
    *,
    writes: bool = False,
    creates: bool = False,
    checks_givens: bool = True,
) -> Iterator[OpenProject]:
    """Yield the project of a command that has the flags of `flags.add_project`.

    Args:
        arguments: The parsed flags.
        writes: Whether the command writes. If not, a DuckDB file of DIR's is opened read-only.
        creates: Whether that file may be new.
        checks_givens: Whether to refuse the givens that no model declares.
    """
    require_fitting(arguments)
    with ExitStack() as stack:
        if arguments.path is not None:
            project = open_folder(arguments, writes=writes, creates=creates)
        else:
            root, module = arguments.dg_project or (None, arguments.module_name)
            with terminal.working("Loading the Dagster project"):
                from dagster_malloy.cli.projects.dagster_project import open_dagster_project

                opened = open_dagster_project(arguments.python_file, module, root)
                project = stack.enter_context(opened)
        declared = (name for load in project.loads for name in load.graph.givens)
        require_declared(arguments.givens if checks_givens else (), declared, "--givens")
        is_named = all(load.graph.options.names_environment for load in project.loads)
        if vars(arguments).get("watch") and not (is_named or arguments.environment):
            raise UsageError(
                "--watch builds every edit that you save, so name its environment: --env NAME, or "
                "--env production."
            )
        loads = [_with_flags(load, arguments) for load in project.loads]
        project = OpenProject(loads, project.assets.others)
        if writes:
            announce_destination(project)
        yield project


def _with_flags(load: OpenLoad, arguments: argparse.Namespace) -> OpenLoad:
    """Apply the flags that override a Dagster project's own settings too."""
    graph, options = load.graph, load.options
    if arguments.path is None and (changes := graph_options(vars(arguments))):
        graph = replace(graph, options=replace(graph.options, **changes))
    givens, threads = {**options.givens, **arguments.givens}, arguments.threads or options.threads
    return structs.replace(
        load,
        graph=graph,
        options=replace(options, givens=givens, threads=threads),
        reload=lambda: _with_flags(load.reload(), arguments),
    )
