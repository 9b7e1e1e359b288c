"""What a front end tells the engine: how to load a project, and how to run it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast, get_args

from msgspec import Struct

from dagster_malloy.engine.model_files import ModelFiles
from dagster_malloy_warehouses.build.repairs import Since
from malloy_core.cache import digest
from malloy_core.config import Config, database_named
from malloy_core.errors import ConfigError, Wording, suggestion
from malloy_core.project.loader import Project
from malloy_core.project.manifest import Options
from malloy_core.project.sql_links import Offered

ExecutionMode = Literal["auto", "warehouse", "dataframe", "cli"]
MaterializationMode = Literal["table", "view"]
PATH_OPTIONS = ("manifest_path", "config_path")
TABLE_OPTIONS = ("materialization_mode", "target_schema", "target_database", "grants")
"""The options that a load of DataFrames does not take."""


def require_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that is not one of a `Literal`'s."""
    if value not in get_args(choices):
        listed = ", ".join(f'"{choice}"' for choice in get_args(choices))
        hint = suggestion(str(value), get_args(choices))
        raise ConfigError(f"{name}={value!r} is not known. Use one of {listed}.{hint}")


def environment_name(given: str | None) -> str:
    """Return the environment that an option or else `MALLOY_ENV` names. Production is empty."""
    source = "The variable MALLOY_ENV" if given is None else "The environment"
    name = os.environ.get("MALLOY_ENV", "") if given is None else str(given)
    if name.lower() == "production":
        return ""
    if name.lower() == "prod":
        raise ConfigError(
            f"{source} is {name!r}, which would build a copy in schemas that end in __{name}. "
            'To build production, write "production".'
        )
    # With `__` or `_` at an end, two schemas of two environments could get one name.
    words = re.findall("[A-Za-z0-9]+", name)
    if name != "_".join(words):
        example = "_".join(words).lower() or "alice"
        raise ConfigError(
            f"{source} is {name!r}, which cannot end a schema's name. Use ASCII letters and "
            f'digits, with single underscores between them, such as "{example}".'
        )
    return name.lower()


def _checked_grants(grants: Any) -> dict[str, tuple[str, ...]] | None:
    if grants is None:
        return None
    # A privilege is a keyword in SQL, and so cannot be quoted.
    if not isinstance(grants, Mapping) or not all(
        re.fullmatch("[A-Za-z]+", str(privilege))
        and isinstance(roles, list | tuple | set | frozenset)
        and all(role and isinstance(role, str) for role in roles)
        for privilege, roles in grants.items()
    ):
        raise ConfigError(
            f"grants={grants!r} is not valid. Give each privilege, as one word, a list of roles, "
            'as in {"select": ["bi"]}.'
        )
    return {privilege.lower(): tuple(sorted(roles)) for privilege, roles in grants.items()}


class Database(NamedTuple):
    """What is known at load about the database behind a connection name."""

    identity: str
    """Equal for two connection names, in one load or two, that lead to the same database."""
    kind: str | None


GivenDatabases = Mapping[str | None, object]
"""Databases' settings by connection name, and under None the one that was given no name."""


def database_kind(settings: object) -> str:
    """Return the kind of database of some settings or a Dagster resource, without its driver."""
    names = (base.__name__ for base in type(settings).__mro__)
    kinds = (database_named(re.sub("(Settings|(Client)?Resource)$", "", name)) for name in names)
    return next(filter(None, kinds), type(settings).__name__.removesuffix("Settings").lower())


def serving(given: GivenDatabases, connection: str, config: Config) -> object | None:
    """A database with no name serves each connection that is not known to be another kind."""
    default = given.get(None)
    fits = default and config.database(connection) in (None, database_kind(default))
    return given.get(connection) or (default if fits else None)


def offered_by(given: GivenDatabases, config: Config) -> Offered:
    """Return the connections of these databases. One with no name is called after its kind."""
    names = list(config.connections)
    if default := given.get(None):
        names = [name for name in names if serving(given, name, config)]
        names = names if len(names) == 1 else [database_kind(default)]
    return Offered(tuple(filter(None, given)), tuple(names or ["duckdb"]))


@dataclass(frozen=True)
class GraphOptions:
    """The options that decide a project's graph. `load_malloy_assets` explains each."""

    path: str | Path | None = None
    _: KW_ONLY
    project: ModelFiles | None = None
    manifest_path: str | Path | None = None
    use_manifest_if_exists: bool = True
    config_path: str | Path | None = None
    execution_mode: ExecutionMode | None = None
    materialization_mode: MaterializationMode = "table"
    target_schema: str | None = None
    target_database: str | None = None
    grants: Mapping[str, Sequence[str]] | None = field(default=None, hash=False)
    environment: str | None = None
    skip_unchanged: bool = False
    include_checks: bool = True
    include_sources: bool = True
    blocking_checks: bool = False
    model_checks: bool | None = None
    select: str | Sequence[str] | None = None
    exclude: str | Sequence[str] | None = None

    names_environment = False
    """Whether the environment was named, rather than left to be production by default."""
    stands_alone = False
    """Whether the loads of the files that it only imports cannot be known, as with DIR."""
    given_databases = cast("GivenDatabases", {})
    """The databases of `--database`, or of the project's settings."""
    dotenv = cast("Mapping[str, str]", {})
    """The variables of `.env`, for a front end that must not put them in the process's."""
    _to_build_tables = 'Give the load a database and execution_mode="warehouse"'

    def __post_init__(self) -> None:
        named = os.environ.get("MALLOY_ENV") if self.environment is None else self.environment
        object.__setattr__(self, "names_environment", bool(named))
        require_choice("execution_mode", self.execution_mode or "auto", ExecutionMode)
        require_choice("materialization_mode", self.materialization_mode, MaterializationMode)
        object.__setattr__(self, "environment", environment_name(self.environment))
        object.__setattr__(self, "grants", _checked_grants(self.grants))
        if (self.path is None) == (self.project is None):
            raise ConfigError(
                "Give either path, the folder of your models, or project. With neither, "
                "[tool.dagster-malloy] in pyproject.toml must have `models`."
            )
        if self.project and self.manifest_path:
            raise ConfigError("With project=, give manifest_path to MalloyProject instead.")
        for name in () if self.builds_tables else TABLE_OPTIONS:
            if (value := getattr(self, name)) and value != getattr(GraphOptions, name):
                raise ConfigError(
                    f"{name} applies to tables in a warehouse, and these assets are DataFrames. "
                    f"{self._to_build_tables}, or remove it."
                )

    @property
    def builds_tables(self) -> bool:
        """Whether queries become tables and views, rather than DataFrames."""
        return self.execution_mode == "warehouse"

    def database(self, connection: str, config: Config) -> Database:
        """Return the database that serves a connection."""
        if settings := serving(self.given_databases, connection, config):
            return Database(digest(repr(vars(settings))), database_kind(settings))
        return Database(connection, config.database(connection))

    def names_connection(self, connection: str) -> bool:
        """Whether a database is given for this very connection, rather than one for all."""
        return connection in self.given_databases

    def offered(self, config: Config) -> Offered:
        """Return the connections that a SQL model with no `connection` tag may run on."""
        return offered_by(self.given_databases, config)

    def blocks(self, tags: Options) -> bool:
        """Whether a check with these tags blocks. As in Dagster, a warning stops nothing."""
        blocking = self.blocking_checks if tags.blocking is None else tags.blocking
        return blocking and tags.severity == "error"

    def load_project(self) -> Project:
        """Read the selected files, or their manifest."""
        project = self.project or ModelFiles(self.path or "", self.manifest_path)
        return project.load(self.select, self.exclude, use_manifest=self.use_manifest_if_exists)


@dataclass(frozen=True, kw_only=True)
class FolderOptions(GraphOptions):
    """The options of a folder that is opened without Dagster."""

    given_databases: GivenDatabases = field(default_factory=dict)
    dotenv: Mapping[str, str] = field(default_factory=dict, repr=False)
    stands_alone = True


class TimeWindow(NamedTuple):
    """From `start` until just before `end`. Both are in the time zone of the partitions."""

    start: datetime
    end: datetime


class RunPartition(Struct, frozen=True):
    """One partition that a run is for."""

    key: str
    dimensions: Mapping[str, TimeWindow | str]
    """The window or key in each dimension. A single dimension has the empty name."""

    @property
    def window(self) -> TimeWindow | None:
        return next((v for v in self.dimensions.values() if isinstance(v, TimeWindow)), None)


@dataclass(frozen=True)
class RunOptions:
    """The options of one run or query. `MalloyResource` and `MalloyRunConfig` explain most."""

    execution_mode: str = "auto"
    cli_path: str | None = None
    config_path: str | Path | None = None
    project_dir: str | Path | None = None
    givens: Mapping[str, Any] = field(default_factory=dict)
    standing_givens: Mapping[str, Any] = field(default_factory=dict)
    """The givens that every run has, such as the resource's. A snapshot refuses any others."""
    threads: int = 4
    preview_rows: int = 10
    adopt: Sequence[str] = ()
    full_refresh: bool = False
    since: Since | None = None
    discard_history: Sequence[str] = ()
    partitions: Sequence[RunPartition] = ()
    all_partitions: Sequence[RunPartition] = ()
    """With `full_refresh`, the partitions that make a whole table."""
    previews: bool = True
    """Whether the first rows of each built table are read. Checks show theirs regardless."""
    traces_columns: bool = False
    """Whether to follow each column to the raw tables, for `ModelResult.raw_columns`."""
    asks: bool = False
    """Whether it answers a caller's question, and so shares the compiler of earlier ones."""
    max_age: timedelta | None = None
    """For a question, the age of a rollup that will do though its inputs may have changed."""
    run_id: str = ""
    wording: Wording = field(default_factory=dict)
    """How the front end spells the settings that errors suggest."""

    def __post_init__(self) -> None:
        if self.since and self.full_refresh:
            raise ConfigError("A repair keeps the rows before `since`, so it is no full refresh.")
