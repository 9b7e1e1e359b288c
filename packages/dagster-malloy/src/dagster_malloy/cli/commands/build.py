"""Build the tables and run their checks.

It builds as a Dagster run would, but records nothing in Dagster. The exit code is 1 if a build
fails, or a check that is not a mere warning.

examples:
  dagster-malloy build                                  everything in this project
  dagster-malloy build --changed --env alice            what you edited, in your own schemas
  dagster-malloy build --watch --env alice              the same, on every save
  dagster-malloy build --assets +revenue                revenue, and what is upstream
  dagster-malloy build --assets orders+ --since 2024-01-17
  dagster-malloy build --partition 2024-01-01...2024-01-31
  dagster-malloy build models --database shop.duckdb    a folder, with no Dagster
"""

import argparse
from contextlib import ExitStack
from functools import cache, partial

from dagster_malloy.cli import flags
from dagster_malloy.cli.building import ProjectBuild
from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.projects.opening import open_project
from malloy_core.project.files import Scope


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_project(parser, *flags.FOR_BUILDS)
    text = "--changed, again on every save; needs --env or MALLOY_ENV"
    parser.add_argument("--watch", action="store_true", help=text)


def run(arguments: argparse.Namespace) -> int:
    if arguments.watch and (arguments.full_refresh or arguments.since):
        flag = "--since" if arguments.since else "--full-refresh"
        raise flags.UsageError(f"{flag} is for one build, so it does not go with --watch.")
    if arguments.watch:
        _watch(arguments)
    try:
        with open_project(arguments, writes=True, creates=True) as project:
            return ProjectBuild(project, arguments).run()
    except KeyboardInterrupt:
        terminal.say(("\nCancelled. ", "bold"), "Each table has its old rows or its new ones.")
        raise


def _watch(arguments: argparse.Namespace) -> None:
    from dagster_malloy.cli.watching import watch_project

    arguments.changed = True
    with ExitStack() as stack:
        opening = partial(open_project, arguments, writes=True, creates=True)
        first = cache(lambda: stack.enter_context(opening()))  # A failure is not cached.
        # Until a Dagster project has loaded, there is no telling where its models are.
        root = Scope.of(arguments.path).root if arguments.path is not None else None
        if root is None:
            first()
        watch_project(root, lambda: first().reloaded(), lambda x: ProjectBuild(x, arguments).run())
