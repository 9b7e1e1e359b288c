"""The database that dbt builds in, and how the new project names it without a secret."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dagster_malloy.engine.options import database_kind
from dagster_malloy.engine.project_settings import database_named_by
from dagster_malloy.engine.querying.configured import configured_settings
from dagster_malloy_warehouses import DuckDBSettings
from dagster_malloy_warehouses.registry import BUILT_IN
from malloy_core.config import Config, load_config
from malloy_core.errors import ConfigError

_SECRET_PARAMETER = re.compile("pass|pwd|token|secret|jwt|key$", re.IGNORECASE)
_LOGINS = {
    "postgres": "set `PGPASSWORD`, in the shell or in `.env`",
    "duckdb": "set `motherduck_token`, in the shell or in `.env`",
}


@dataclass(frozen=True)
class Destination:
    connection: str
    settings: object = field(repr=False)
    """As `adapter_for` takes them. They may hold a password."""
    config: Config
    keys: dict[str, Any]
    """For `[tool.dagster-malloy]`."""
    login: str = ""
    """How to give the credentials that were left out, if any were."""


def from_database(text: str, kind: str, output: Path) -> Destination:
    """Return the destination that `--database` names. `kind` is dbt's adapter."""
    _require_supported(kind)
    settings = database_named_by(text, "--database", Path.cwd())
    if (given := database_kind(settings)) != kind:
        has_url = kind == "duckdb" or BUILT_IN[kind].url_schemes
        remedy = (
            "Give that database"
            if has_url
            else "Describe it in malloy-config.json, and give --config"
        )
        raise ConfigError(f"dbt compiled for {kind}, and --database is {given}. {remedy}.")
    if isinstance(settings, DuckDBSettings) and (file := Path(settings.database)).is_absolute():
        if not file.is_file():
            raise ConfigError(f"The database {file} does not exist.")
        settings = DuckDBSettings(str(file), connection_config={"access_mode": "READ_ONLY"})
        return Destination(kind, settings, Config(), {"database": _from(output, file)})
    public = without_credentials(text)
    other = (
        "put the connection in `malloy-config.json`, and remove `database` from `pyproject.toml`"
    )
    login = _LOGINS.get(kind, other) if public != text else ""
    return Destination(kind, settings, Config(), {"database": public}, login)


def from_config(path: Path, kind: str, output: Path) -> Destination:
    """Return the connection of `--config` that is of dbt's kind. The file is not copied."""
    _require_supported(kind)
    config = load_config(output, path)
    names = [name for name in config.connections if config.database(name) == kind]
    if len(names) != 1:
        raise ConfigError(
            f"dbt compiled for {kind}, and {config.path} has {len(names)} such connections. Give "
            "a file that has one."
        )
    keys = {"config_path": _from(output, config.path or path), "execution_mode": "warehouse"}
    return Destination(names[0], configured_settings(config, names[0]), config, keys)


def without_credentials(url: str) -> str:
    """Return a URL without its password and secret parameters. The user's name stays."""
    place = re.sub(r"^(\w+://[^:/]*):[^/]*@", r"\1@", url.strip()).replace("://@", "://")
    place, _, query = place.partition("?")
    names = {each: unquote(each.partition("=")[0]) for each in query.split("&")}
    public = [each for each, name in names.items() if not _SECRET_PARAMETER.search(name)]
    return f"{place}?{'&'.join(public)}".removesuffix("?")


def _require_supported(kind: str) -> None:
    if kind not in BUILT_IN:
        raise ConfigError(
            f"dbt compiled for {kind or 'an unnamed database'}, for which there is no adapter. "
            f"There are adapters for {', '.join(BUILT_IN)}."
        )


def _from(folder: Path, file: Path) -> str:
    """Return a path that still holds when both have moved, unless they have nothing in common."""
    file = file.resolve()
    is_near = file.anchor == folder.anchor and file.parts[1] == folder.parts[1]
    return (Path(os.path.relpath(file, folder)) if is_near else file).as_posix()
