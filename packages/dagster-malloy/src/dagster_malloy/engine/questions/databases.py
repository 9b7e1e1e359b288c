"""The databases that `MalloyProject` reads."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from dagster_malloy.engine.models import ModelGraph
from dagster_malloy.engine.options import GivenDatabases
from dagster_malloy.engine.project_settings import ProjectSettings, database_named_by
from dagster_malloy.engine.querying.configured import configured_settings, setup_sql
from dagster_malloy_warehouses import DuckDBSettings, PostgresSettings, adapter_type
from malloy_core.errors import ConfigError

_LIBPQ_VARIABLES = {
    "host": "PGHOST",
    "port": "PGPORT",
    "user": "PGUSER",
    "password": "PGPASSWORD",
    "database": "PGDATABASE",
    "sslmode": "PGSSLMODE",
}


def given_databases(database: object, settings: ProjectSettings) -> GivenDatabases:
    """Return the databases of `database=`, or without it those of the project's settings."""
    if database is None:
        return settings.databases()
    given: dict[str | None, object] = {}
    for name, each in (database if isinstance(database, Mapping) else {None: database}).items():
        if isinstance(each, str | Path):
            each = database_named_by(str(each), "database=", Path.cwd())
            if (file := local_file(each)) and not file.is_file():
                raise ConfigError(f"The database {file} does not exist.")
        elif adapter_type(each) is None:
            raise ConfigError(
                f"database= is a {type(each).__name__}. Give a DuckDB file, a URL, a database's "
                "settings or its Dagster resource; or a dict of those by connection name."
            )
        given[name] = each
    return given


def to_read(graph: ModelGraph, connections: Iterable[str]) -> dict[str, object]:
    """Return the databases by connection name, with each DuckDB file opened read-only."""
    config, databases = graph.config, graph.given_databases()
    for name in {*connections} - databases.keys() - graph.embedded:
        if config.database(name) == "duckdb" and not setup_sql(config, name):
            databases[name] = configured_settings(config, name)
    # Connections that shared a database still do.
    opened = {id(each): _to_read(each, config.variables) for each in databases.values()}
    return {name: opened[id(each)] for name, each in databases.items()}


def local_file(database: object) -> Path | None:
    """Return the DuckDB file that some settings or a resource name, if they do."""
    found = adapter_type(database)
    name = str(getattr(database, "database", "")) if found and found.kind == "duckdb" else ":"
    return Path(name).absolute() if os.path.isabs(name) or ":" not in name else None  # noqa: PTH117


def _to_read(database: object, variables: Mapping[str, str]) -> object:
    if isinstance(database, PostgresSettings):
        return _with_variables(database, variables)
    if not (isinstance(database, DuckDBSettings) and (file := local_file(database))):
        return database
    if not file.exists():  # As before a project's first build: it has no tables.
        return replace(database, database=":memory:")
    config = {**database.connection_config, "access_mode": "READ_ONLY"}
    return replace(database, connection_config=config)


def _with_variables(database: PostgresSettings, variables: Mapping[str, str]) -> PostgresSettings:
    """Fill in from `.env` what libpq would take from the process's own variables."""
    if not (found := {k: v for k, v in _LIBPQ_VARIABLES.items() if v in variables}):
        return database
    given = database.connection_settings()
    given["database"] = given.get("dbname")
    return replace(database, **{k: variables[v] for k, v in found.items() if not given.get(k)})  # type: ignore[arg-type]
