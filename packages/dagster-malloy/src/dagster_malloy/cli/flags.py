"""The flags that several commands share. One that sets a loader's option has its name."""

import argparse
import json
from datetime import timedelta
from pathlib import Path
from typing import Any

from dagster_malloy.engine.project_settings import ProjectSettings
from dagster_malloy_warehouses.build.repairs import Since, parse_since
from dagster_malloy_warehouses.registry import url_kinds
from malloy_core.errors import ConfigError


class UsageError(Exception):
    """The flags do not fit together. The exit code is 2."""


def absolute_path(text: str) -> Path:
    """The type of a flag that names a file. In a `dg` project, the working directory moves."""
    return Path(text).expanduser().absolute()


def count(text: str) -> int:
    """The type of a flag that takes a number from 1 up."""
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _name(text: str, advice: str = "") -> str:
    if not text:
        raise argparse.ArgumentTypeError(
            f"the name is empty, as from a shell variable that is not set. Give a name{advice}"
        )
    return text


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"this is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("this must be a JSON object, in braces")
    return value


def age(text: str) -> timedelta:
    from malloy_core.project.tag_values import read_age

    try:
        return read_age(text)
    except (ValueError, OverflowError):
        message = f'"{text}" is not an age, such as "30 minutes" or "1 day"'
        raise argparse.ArgumentTypeError(message) from None


def _since(text: str) -> Since:
    try:
        return parse_since(text)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _value(metavar: str, text: str, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": text, **more}


def _names(metavar: str, text: str) -> dict[str, Any]:
    """A flag that may be repeated, and takes names with commas between."""
    return _value(metavar, text, action="extend", type=lambda x: map(str.strip, x.split(",")))


def _switch(text: str, action: object = argparse.BooleanOptionalAction) -> dict[str, Any]:
    return {"help": text, "action": action}


_FILES = "the files that match, such as 'marts/*'; may be repeated"
_WITH_DIR = {
    "--database": _value(
        "FILE.duckdb|URL",
        f"a DuckDB file or a {url_kinds()} URL; for one connection of several, NAME=…",
        action="append",
    ),
    "--config": _value("FILE", "default: the nearest malloy-config.json", dest="config_path"),
    "--select": _value("GLOB", f"take only {_FILES}", action="append"),
    "--exclude": _value("GLOB", f"take all but {_FILES}", action="append"),
    "--target-schema": _value("NAME", "where tables are built", type=_name),
    "--target-database": _value("NAME", "the catalog that holds them"),
    "--grants": _value("JSON", 'such as \'{"select": ["bi"]}\'', type=_json_object),
    "--materialization-mode": {
        "choices": ("table", "view"),
        "help": "for queries with no tag of their own (default: table)",
    },
    "--blocking-checks": _switch("checks block, unless their tags say otherwise"),
    "--model-checks": _switch(
        "check every primary_key and join_one, or none; default: those that tables need"
    ),
    "--project-dir": _value("DIR", "the folder that relative data files are found in"),
}
"""A Dagster project sets these itself."""
FOR_BUILDS = {
    "--assets": _names(
        "NAMES",
        "names, keys or globs, with commas between; +NAME adds what is upstream, and NAME+ what "
        "is downstream",
    ),
    "--changed": _switch(
        "only tables that are missing or whose SQL has changed, and what is downstream",
        "store_true",
    ),
    "--skip-unchanged": _switch(
        "leave a table as it is if its SQL and its input data are proved unchanged"
    ),
    "--full-refresh": _switch(
        "rebuild incremental and partitioned tables whole; one with merge_key alone only if "
        "--assets names it exactly",
        "store_true",
    ),
    "--since": _value(
        "TIME",
        "repair: recompute incremental tables from this time (UTC) or number on; a snapshot loses "
        "its versions from then on, if --assets names it exactly",
        type=_since,
    ),
    "--adopt": _names("GLOB", "take over these existing tables, which something else built"),
    "--partition": _value("KEY|A...B", "in a Dagster project, the partitions to build"),
}
_FOR_RUNS = {
    "--env": _value(
        "NAME",
        "production, or work in the schemas that end in __NAME (default: $MALLOY_ENV, or else "
        "production)",
        dest="environment",
        type=lambda text: _name(text, ", or --env production"),
    ),
    "--givens": _value("JSON", 'such as \'{"REGION": "west"}\'', type=_json_object, default={}),
    "--threads": _value("N", "how many statements may run side by side", type=count),
}


def add(parser: argparse._ActionsContainer, *flags: str, **changes: Any) -> None:
    """Add some of the flags above."""
    for flag in flags:
        parser.add_argument(flag, **(_WITH_DIR | FOR_BUILDS | _FOR_RUNS)[flag] | changes)


def add_project(parser: argparse.ArgumentParser, *flags: str) -> None:
    """Add these flags, and those that `open_project` reads: where models and databases are."""
    parser.usage = parser.usage or "%(prog)s [DIR] [OPTIONS]"
    add_path(parser, "the dg project that you are in, or else ")
    add(parser, *flags, *_FOR_RUNS)
    dagster = parser.add_argument_group("in a Dagster project that is not a dg project")
    dagster.add_argument("-f", "--python-file", metavar="FILE", help="the file of its Definitions")
    dagster.add_argument("-m", "--module-name", metavar="MODULE", help="or their module")
    title = "with DIR, overriding [tool.dagster-malloy] in pyproject.toml"
    add(parser.add_argument_group(title), *_WITH_DIR)


def add_path(parser: argparse.ArgumentParser, first: str = "") -> None:
    text = f"the folder of models, or one file (default: {first}`models` in pyproject.toml)"
    parser.add_argument("path", metavar="DIR", nargs="?", help=text)


def require_fitting(arguments: argparse.Namespace) -> None:
    """Refuse the flags that go only with DIR, or only without it."""
    given = vars(arguments)
    for flag, settings in _WITH_DIR.items() if arguments.path is None else ():
        if given[settings.get("dest", flag[2:].replace("-", "_"))] is not None:
            raise UsageError(f"{flag} goes with DIR. A Dagster project sets that itself.")
    if given.get("partition") and arguments.path is not None:
        raise UsageError(
            "--partition needs the partitions of a Dagster project. Give -f FILE, or in a dg "
            "project leave out DIR."
        )


def folder_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the `GraphOptions` of DIR: the flags, or else the project's settings."""
    settings: ProjectSettings = arguments.settings
    return settings.folder_options(arguments.path, vars(arguments))
