"""The options of one load."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from dagster import BackfillPolicy, PartitionsDefinition, RetryPolicy

from dagster_malloy.engine.options import TABLE_OPTIONS, Database, GivenDatabases, GraphOptions
from dagster_malloy.engine.project_settings import find_settings
from dagster_malloy.translator import MalloyTranslator
from malloy_core.config import Config, database_named
from malloy_core.errors import ConfigError, Wording
from malloy_core.project.sql_links import Offered


@dataclass(frozen=True, kw_only=True)
class LoadOptions(GraphOptions):
    """The engine's options and Dagster's. `load_malloy_assets` explains each."""

    wording: ClassVar[Wording] = {}
    """How the interface that made the load spells the settings that errors suggest."""

    db_resource_key: str | Mapping[str, str] | None = None
    resource_key: str = "malloy"
    translator: MalloyTranslator | None = field(default=None, repr=False)
    partitions_def: PartitionsDefinition[str] | None = None
    name: str | None = None
    io_manager_key: str | None = None
    backfill_policy: BackfillPolicy | None = None
    retry_policy: RetryPolicy | None = None
    op_tags: Mapping[str, Any] | None = None
    pool: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.translator, MalloyTranslator | None):
            raise ConfigError("translator must be an instance of a MalloyTranslator subclass.")
        if not isinstance(self.db_resource_key, str | Mapping | None):
            raise ConfigError(
                "db_resource_key is the resource's key in Definitions(resources=…), such as "
                '"duckdb", or {connection name: key}; not the resource itself.'
            )
        super().__post_init__()

    @property
    def builds_tables(self) -> bool:
        if self.execution_mode in (None, "auto"):
            return bool(self.db_resource_key or self.given_databases)
        return super().builds_tables

    @cached_property
    def given_databases(self) -> GivenDatabases:  # type: ignore[override]
        if self.db_resource_key or self.execution_mode == "cli":
            return {}
        return find_settings(self.project.path if self.project else self.path or "").databases()

    def database(self, connection: str, config: Config) -> Database:
        if self.given_databases:
            return super().database(connection, config)
        key = self.resource_key_for(connection) or connection
        return Database(key, config.database(connection) or database_named(key))

    def names_connection(self, connection: str) -> bool:
        keys = self.db_resource_key
        return connection in (keys if isinstance(keys, Mapping) else self.given_databases)

    def offered(self, config: Config) -> Offered:
        if isinstance(key := self.db_resource_key, str):
            return Offered(
                (), tuple(config.connections) if len(config.connections) == 1 else (key,)
            )
        return Offered(tuple(key)) if key else super().offered(config)

    def resource_key_for(self, connection: str) -> str | None:
        """Return the key of the database resource that serves a connection, if there is one."""
        if isinstance(self.db_resource_key, str):
            return self.db_resource_key
        default = connection if self.builds_tables and not self.given_databases else None
        return (self.db_resource_key or {}).get(connection, default)


def with_settings(path: str | Path | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a load's arguments, with the project's settings for those that are missing or None."""
    project = arguments.get("project")
    place = project.path if project else path
    settings = find_settings("" if place is None else place)
    if place is None and (place := settings.models) is None:
        return dict(arguments)
    defaults = settings.options(place) | ({} if project and path is None else {"path": place})
    if project:
        defaults.pop("manifest_path", None)
    values = {**arguments, **{k: v for k, v in defaults.items() if arguments.get(k) is None}}
    mode, key = values.get("execution_mode"), values.get("db_resource_key")
    if LoadOptions(place, execution_mode=mode, db_resource_key=key, environment="").builds_tables:
        return values
    unfit = (name for name in TABLE_OPTIONS if arguments.get(name) is None)
    return {name: values[name] for name in values.keys() - set(unfit)}
