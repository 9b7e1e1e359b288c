"""`malloy-config.json`: which database each connection name stands for."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from malloy_core.errors import ConfigError
from malloy_core.project.files import read_text

CONFIG_NAME = "malloy-config.json"
_LOCAL_NAME = "malloy-config-local.json"

_DATABASES = {
    **{name: name for name in ("duckdb", "postgres", "snowflake", "bigquery", "redshift")},
    **{name: name for name in ("mysql", "trino", "presto", "databricks")},
    "postgresql": "postgres",
    "duckdb_wasm": "duckdb",
}


def database_named(name: str) -> str | None:
    """Return the kind of database that a connection or resource is named after, if any."""
    return _DATABASES.get(name.lower())


@dataclass(frozen=True)
class Config:
    """The connections of one config file, or none. They may hold secrets: never show them."""

    path: Path | None = None
    connections: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Environment variables that the process lacks."""

    def setting(self, connection: str, name: str, *, required: bool = True) -> Any:
        """Return a connection's setting, or None. An unset `env` is an error if `required`."""
        value = self.connections.get(connection, {}).get(name)
        if not (isinstance(value, dict) and list(value) == ["env"]):
            return value
        variable = str(value["env"])
        found = os.environ.get(variable, self.variables.get(variable))
        if required and found is None:
            raise ConfigError(
                f'{self.path}: "{name}" of the connection "{connection}" comes from the '
                f"environment variable {variable}, which is not set. Set it."
            )
        return found

    def database(self, connection: str) -> str | None:
        """Return the kind of database, from the config or else from the connection's name."""
        if kind := self.setting(connection, "is"):
            return database_named(kind.strip()) or str(kind).lower()
        return database_named(connection)

    def location(self, connection: str) -> dict[str, str]:
        """Return the connection's `database` and `schema`, where the config has them."""
        names = {
            "database": ("database", "databaseName", "databasePath", "projectId", "catalog"),
            "schema": ("schema", "dataset"),
        }
        return {
            # A MotherDuck path may carry a token after its question mark.
            key: value.partition("?")[0]
            for key, settings in names.items()
            for name in reversed(settings)
            if isinstance(value := self.setting(connection, name, required=False), str)
        }


def load_config(
    models: Path, path: str | Path | None = None, variables: Mapping[str, str] | None = None
) -> Config:
    """Read the config at `path`, or the nearest one at or above the models' folder."""
    if path is None:
        folders = [models, *models.parents]
    elif (given := Path(path).expanduser().absolute()).is_dir() or given.name == CONFIG_NAME:
        folders = [given if given.is_dir() else given.parent]
    else:
        folders = []
    candidates = [folder / name for folder in folders for name in (_LOCAL_NAME, CONFIG_NAME)]
    found = next((file for file in candidates or [given] if file.is_file()), None)
    if found is None and path is not None:
        raise ConfigError(f"The config {path} does not exist. Correct its path, or give none.")
    return replace(_read(found) if found else Config(), variables=variables or {})


def _read(path: Path) -> Config:
    shape = 'Write {"connections": {"NAME": {"is": "duckdb"}}}.'
    try:
        document = json.loads(read_text(path, str(path)))
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}:{error.lineno}:{error.colno}: This is not valid JSON: {error.msg}."
        ) from None
    except RecursionError:
        raise ConfigError(f"{path} nests too deeply. {shape}") from None
    connections = document.get("connections", {}) if isinstance(document, dict) else None
    if not isinstance(connections, dict):
        raise ConfigError(f'{path}: "connections" must be an object. {shape}')
    for name, entry in connections.items():
        kind = entry.get("is") if isinstance(entry, dict) else None
        if not (kind and isinstance(kind, str)) and not (
            isinstance(kind, dict) and list(kind) == ["env"]
        ):
            raise ConfigError(f'{path}: the connection "{name}" does not say what it "is". {shape}')
    return Config(path, connections)
