"""Writes the demo's folder, and tells what in it is the user's own work."""

import hashlib
import shutil
from importlib.metadata import version
from pathlib import Path

from dotenv import dotenv_values, set_key

from dagster_malloy.installation import dependencies
from malloy_core.errors import ConfigError

TEMPLATE = Path(__file__).parent / "template"
MARKER = ".malloy-demo"
"""Marks a folder as ours, and holds the digest of the data that we generated."""
INSTANCE_READY = "ready"
"""A file in the instance's folder. Two processes that both create an instance would collide."""

_GITIGNORE = ".dagster/\n.env\n.venv/\n__pycache__/\ndata/\n"
_DAGSTER = ("dagster-dg-cli", "dagster-webserver")
_PROJECT = '[project]\nname = "malloy-demo"\nversion = "0.1.0"\nrequires-python = ">=3.10"\n'
_INSTANCE = """\
telemetry:
  enabled: false
nux:
  enabled: false
run_queue:
  dequeue_interval_seconds: 1
"""


def write_project(folder: Path) -> bool:
    """Write the project, unless it is there already. Tell whether it was written."""
    if (folder / MARKER).exists():
        return False
    # Building whatever definitions.py we found there could run someone's real pipeline.
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists and is not a demo. Name a new or an empty folder.")
    shutil.copytree(
        TEMPLATE,
        folder,
        ignore=shutil.ignore_patterns("__pycache__"),
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    (folder / ".gitignore").write_text(_GITIGNORE, encoding="utf-8")
    _write_pyproject(folder)
    (folder / MARKER).touch()
    return True


def _write_pyproject(folder: Path) -> None:
    needs = dependencies("charts", *(f"{name}>={version(name)}" for name in _DAGSTER))
    (folder / "pyproject.toml").write_text(f"{_PROJECT}{needs.toml}\n", encoding="utf-8")
    for path, wheel in needs.wheels.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(wheel)


def dagster_home(folder: Path) -> Path:
    """Return the instance's folder. `.env` names it, so a plain `dg dev` has the same history."""
    env, home = folder / ".env", folder / ".dagster"
    named = dotenv_values(env).get("DAGSTER_HOME")
    if not named:
        set_key(env, "DAGSTER_HOME", home.as_posix())
    elif Path(named) != home:
        raise ConfigError(
            f"{env} sets DAGSTER_HOME to {named}, and the demo keeps its history in {home}. "
            "If the folder was moved or copied, remove that line."
        )
    home.mkdir(exist_ok=True)
    if not (home / "dagster.yaml").exists():
        (home / "dagster.yaml").write_text(_INSTANCE, encoding="utf-8")
    return home


def needs_data(folder: Path, *, resize: bool) -> bool:
    """Tell whether to generate data. Refuses to resize files that the user has changed."""
    if not _data_files(folder):
        return True
    if resize and _data_digest(folder) != (folder / MARKER).read_text(encoding="utf-8"):
        raise ConfigError(
            f"--scale would replace the CSV files in {folder / 'data'}, which have been changed. "
            "Leave --scale out to keep them, or delete them first."
        )
    return resize


def record_data(folder: Path) -> None:
    (folder / MARKER).write_text(_data_digest(folder), encoding="utf-8")


def _data_files(folder: Path) -> list[Path]:
    return sorted((folder / "data").glob("*.csv"))


def _data_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in _data_files(folder):
        digest.update(file.read_bytes())
    return digest.hexdigest()
