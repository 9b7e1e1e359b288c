"""Turn a dbt project into one that builds the same tables.

Run `dbt compile --full-refresh` first. Nothing changes in the dbt project or in the database, and
no file that you have edited is overwritten. IMPORT.md says what to look at, and what to run next.

examples:
  dagster-malloy import-dbt ../jaffle_shop --output shop --database ../jaffle_shop/shop.duckdb
  dagster-malloy import-dbt . --output ../shop --database postgresql://etl@db/shop --keep 'stg_*'
  dagster-malloy import-dbt . --output ../metrics --config malloy-config.json --keep '*'
"""

import argparse
import os
from pathlib import Path

from dagster_malloy.cli import flags
from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.output.report import listed, status
from dagster_malloy_warehouses.registry import url_kinds
from malloy_core.errors import ConfigError

_FOLDERS = {"model": "models", "seed": "seeds", "snapshot": "snapshots", "test": "tests"}
_FOLDERS |= {"macro": "macros", "analysis": "analyses"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DBT_PROJECT --output DIR --database DATABASE [OPTIONS]"
    parser.add_argument("path", metavar="DBT_PROJECT", help="the folder that has dbt_project.yml")
    parser.add_argument(
        "--output",
        required=True,
        metavar="DIR",
        type=flags.absolute_path,
        help="the new project's folder, or that of an earlier import",
    )
    database = parser.add_mutually_exclusive_group(required=True)
    database.add_argument(
        "--database",
        metavar="FILE.duckdb|URL",
        help=f"where dbt builds: a DuckDB file or a {url_kinds()} URL",
    )
    database.add_argument(
        "--config",
        metavar="FILE",
        type=flags.absolute_path,
        help="or a malloy-config.json that describes that database",
    )
    parser.add_argument(
        "--keep",
        metavar="GLOB",
        action="append",
        default=[],
        help="leave in dbt the models whose names or paths match; may be repeated",
    )
    parser.add_argument(
        "--no-review",
        action="store_true",
        help="write no review tags, which hold back a model until somebody has looked at it",
    )


def run(arguments: argparse.Namespace) -> None:
    from dagster_malloy.dbt_import.destination import from_config, from_database
    from dagster_malloy.dbt_import.folder import DbtFolder
    from dagster_malloy.dbt_import.importer import import_project
    from dagster_malloy.dbt_import.project import Topic
    from dagster_malloy.dbt_import.report import REPORT, moved
    from dagster_malloy.dbt_import.writing import write_project

    output = arguments.output.resolve()
    folder = DbtFolder(Path(arguments.path).expanduser().resolve())
    _require_apart(folder.root, folder.settings, output)
    kind = folder.manifest.metadata.adapter_type or ""
    if arguments.config:
        destination = from_config(arguments.config, kind, output)
    else:
        destination = from_database(arguments.database, kind, output)
    with terminal.working("Importing"):
        keep = [glob.strip() for globs in arguments.keep for glob in globs.split(",")]
        imported = import_project(folder, destination, output, keep, not arguments.no_review)
        written = write_project(output, imported.files)

    for word, topic, why in (
        ("Kept", Topic.KEPT, "still built by dbt"),
        (
            "Review",
            Topic.REVIEW,
            "built as is" if arguments.no_review else "refused until reviewed",
        ),
    ):
        if names := sorted({note.subject for note in imported.notes if note.topic is topic}):
            status(word, listed(names), why)
    for name in written.edited:
        status(
            "Warning", name, "it has been edited, so it was left alone. Delete it to get a new one"
        )
    for name in written.outdated:
        status("Warning", name, "it is no longer imported, but has been edited, so it was left")
    place = os.path.relpath(output)
    terminal.result(
        ("Imported", "bold green"),
        f" {moved(imported.project)} to {place}. Read {Path(place, REPORT)} next.",
    )


def _require_apart(root: Path, settings: dict[str, object], output: Path) -> None:
    """Each tool would take the other's files for its own."""
    named = (settings.get(f"{kind}-paths") or [default] for kind, default in _FOLDERS.items())
    theirs = [root / str(path) for paths in named if isinstance(paths, list) for path in paths]
    is_mixed = root.is_relative_to(output / "models") or any(map(output.is_relative_to, theirs))
    if output == root or is_mixed:
        raise ConfigError(f"{output} would mix the two projects' files. Choose another --output.")
