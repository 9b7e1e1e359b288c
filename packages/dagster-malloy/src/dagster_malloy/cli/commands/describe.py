"""List the sources, or one source's dimensions, measures, joins and views.

examples:
  dagster-malloy describe
  dagster-malloy describe orders
  dagster-malloy describe orders.customers
  dagster-malloy describe models orders --database shop.duckdb --format json
"""

import argparse
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from dagster_malloy.cli import flags
from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.projects.opening import open_project
from dagster_malloy.engine.questions.descriptions import Description, describe_source, list_sources
from dagster_malloy.engine.questions.lookup import find_described
from malloy_core.errors import ConfigError
from malloy_core.project.files import Scope


class _Name(argparse.Action):
    """One word alone is DIR if it is written as a path or holds models, and otherwise NAME."""

    def __call__(self, _: Any, arguments: argparse.Namespace, name: Any, *__: Any) -> None:
        arguments.name = name
        if name is None and arguments.path is not None and not _is_folder(arguments.path):
            arguments.name, arguments.path = arguments.path, None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [DIR] [NAME] [OPTIONS]"
    flags.add_project(parser)
    text = "a source, a query or an asset key; SOURCE.JOIN for what a join has"
    parser.add_argument("name", metavar="NAME", nargs="?", action=_Name, help=text)
    parser.add_argument("--format", choices=("table", "json"), help="default: table")


def run(arguments: argparse.Namespace) -> None:
    with open_project(arguments) as project:
        graphs = [load.graph for load in project.loads]
        if arguments.name is None:
            found = list_sources(graphs)
        else:
            graph, node, joins = find_described(graphs, arguments.name)
            found = project.call(project.load_of(graph), describe_source, node, joins)
    if arguments.format == "json":
        print(json.dumps(list(map(asdict, found)), indent=2))
    else:
        _print(found, ("name", "kind", "type") if arguments.name else ("name",))


def _print(found: Sequence[Description], columns: Sequence[str]) -> None:
    rows = [
        [*(getattr(each, name) for name in columns), " ".join(each.description.split())]
        for each in found
    ]
    terminal.table([*columns, "description"], rows)


def _is_folder(word: str) -> bool:
    if word.startswith((".", "~")) or os.path.isabs(word):  # noqa: PTH117
        return True
    try:
        return Scope.of(word).find_files() != []
    except ConfigError:
        return False
