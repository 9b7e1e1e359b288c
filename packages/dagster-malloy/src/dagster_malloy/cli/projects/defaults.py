"""What a command takes from the project that it runs in: the models, the settings and `.env`."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dagster_malloy.cli.flags import UsageError
from dagster_malloy.engine.project_settings import dotenv_folders, find_settings, read_dotenv
from malloy_core.project.files import read_toml


@contextmanager
def project_defaults(arguments: argparse.Namespace) -> Iterator[None]:
    """Read `.env` for the block. Add `settings`, `dg_project` and a missing DIR to the flags."""
    given, here = vars(arguments), Path.cwd()
    places = [given.get(name) for name in ("path", "python_file", "module_name")]
    if sum(place is not None for place in places) > 1:
        raise UsageError("Give only one of DIR, -f and -m.")
    is_bare = all(place is None for place in places)
    may_be_dagster = "python_file" in given and arguments.path is None
    dg_project = arguments.dg_project = _dg_project(here) if may_be_dagster and is_bare else None
    start = Path(next(filter(None, places[:2]), here)).absolute()
    settings = arguments.settings = find_settings(start)
    is_dagster = may_be_dagster and (dg_project or not is_bare)
    if is_bare and not is_dagster:
        if settings.models is None:
            raise UsageError(
                "This is not a dg project. " * may_be_dagster
                + "Give DIR, the folder of your models"
                + ", or -f FILE or -m MODULE" * may_be_dagster
                + '. Or write models = "FOLDER" under [tool.dagster-malloy] in pyproject.toml.'
            )
        arguments.path = str(settings.models)

    before = dict(os.environ)
    try:
        if is_dagster:  # As in Dagster's own commands, this file wins over the shell's variables.
            root = dg_project[0] if dg_project else here
            os.environ.update(read_dotenv(root, os.environ, override=True))
        for folder in dotenv_folders(start, settings):
            os.environ.update(read_dotenv(folder, os.environ))
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _dg_project(start: Path) -> tuple[Path, str] | None:
    """Return the root of the nearest `dg` project, and the module of its definitions."""
    for file in (
        d / name for d in (start, *start.parents) for name in ("dg.toml", "pyproject.toml")
    ):
        settings = read_toml(file)
        settings = settings if file.name == "dg.toml" else settings.get("tool", {}).get("dg", {})
        if root := (project := settings.get("project", {})).get("root_module"):
            return file.parent, project.get("code_location_target_module", f"{root}.definitions")
    return None
