"""`[tool.dagster-malloy]` in pyproject.toml: the defaults of the command line and the loader."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec

from dagster_malloy.engine.options import PATH_OPTIONS, TABLE_OPTIONS, GraphOptions
from dagster_malloy_warehouses import DuckDBSettings
from dagster_malloy_warehouses.registry import settings_from_url, url_kinds
from malloy_core.errors import ConfigError, suggestion
from malloy_core.project.files import read_toml

_PATHS = ("models", *PATH_OPTIONS)
_TYPES: Mapping[str, Any] = {
    **{f.name: f.type for f in fields(GraphOptions) if f.name not in ("path", "project")},
    **dict.fromkeys((*_PATHS, "name", "resource_key", "io_manager_key", "pool"), str),
    **dict.fromkeys(("database", "db_resource_key"), str | dict[str, str]),
    "op_tags": dict[str, Any],
}
_OF_THE_MODELS_FOLDER = ("select", "exclude", "manifest_path", "name")
_TRUE = ("1", "true", "t", "yes", "y")


@dataclass(frozen=True)
class ProjectSettings:
    """The settings in one pyproject.toml, with absolute paths. They may hold a password."""

    file: Path | None = None
    values: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def models(self) -> Path | None:
        models: Path | None = self.values.get("models")
        # Otherwise a load that is given this folder would find other settings, or none.
        if models and _nearest_file(models) != self.file:
            raise ConfigError(
                f"{self.file}: `models` is {models}, and this is not the nearest pyproject.toml "
                "above that folder. Move [tool.dagster-malloy] to the nearest."
            )
        return models

    def options(self, path: str | Path) -> dict[str, Any]:
        """Return the loader's options for a folder or file of models."""
        left_out = {"models", "database"}
        if (models := self.values.get("models")) and models != Path(path).expanduser().resolve():
            left_out.update(_OF_THE_MODELS_FOLDER)
        if os.environ.get("MALLOY_ENV"):
            left_out.add("environment")
        return {name: value for name, value in self.values.items() if name not in left_out}

    def folder_options(self, path: str | Path, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `GraphOptions` of a folder that is opened without Dagster. `given` wins."""
        values, given = graph_options(self.options(path)), graph_options(given)
        if (values | given).get("execution_mode") in ("dataframe", "cli"):
            return {name: values[name] for name in values if name not in TABLE_OPTIONS} | given
        return values | {"execution_mode": "warehouse"} | given

    def databases(self) -> dict[str | None, object]:
        """Return the databases by connection name, or under None the one for all connections."""
        given, found = self.values.get("database", {}), dict[str | None, object]()
        for name, text in ({None: given} if isinstance(given, str) else given).items():
            assert self.file is not None
            found[name] = database_named_by(text, f"{self.file}: `database`", self.file.parent)
            if text.startswith(":memory:"):
                raise ConfigError(f"{self.file}: `database` is in memory. Name a file.")
        return found


def graph_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of some flags or settings that are `GraphOptions`, and are set."""
    return {f.name: values[f.name] for f in fields(GraphOptions) if values.get(f.name) is not None}


def find_settings(path: str | Path) -> ProjectSettings:
    """Return the settings in the nearest pyproject.toml at or above a path, which may be none."""
    if (file := _nearest_file(path)) is None:
        return ProjectSettings()
    tools = read_toml(file).get("tool", {})
    table = tools.get("dagster-malloy", {})
    if "dagster_malloy" in tools or not isinstance(table, dict):
        raise ConfigError(f"{file}: Write the settings under the heading [tool.dagster-malloy].")
    values = {}
    for name, value in table.items():
        if name not in _TYPES:
            hint = suggestion(name, _TYPES) or f" The keys are {', '.join(sorted(_TYPES))}."
            raise ConfigError(f'{file}: [tool.dagster-malloy] has no key "{name}".{hint}')
        try:
            values[name] = msgspec.convert(value, _TYPES[name])
        except msgspec.ValidationError as error:
            cause = str(error).replace(" | null", "")  # TOML has no null.
            raise ConfigError(f"{file}: `{name}` is not valid: {cause}.") from None
        if name in _PATHS:
            values[name] = (file.parent / Path(value).expanduser()).resolve()
    return ProjectSettings(file, values)


def dotenv_folders(start: Path, settings: ProjectSettings) -> list[Path]:
    """Return the folders whose `.env` applies to some models. The first wins."""
    here = Path.cwd()
    nearest = next((f for f in (start, *start.parents) if (f / ".env").is_file()), here)
    return list(dict.fromkeys([settings.file.parent if settings.file else nearest, here]))


def read_dotenv(
    folder: Path, current: Mapping[str, str], *, override: bool = False
) -> dict[str, str]:
    """Return the variables that a folder's `.env` adds to the current ones.

    With `override` the file replaces current ones too, but never an environment that has been
    named. An empty `MALLOY_ENV` names none.
    """
    is_disabled = current.get("PYTHON_DOTENV_DISABLED", "").casefold() in _TRUE
    if is_disabled or not (file := folder / ".env").is_file():
        return {}
    # python-dotenv would fill in `${NAME}` from the process, which lacks an earlier file's values.
    from dotenv.main import DotEnv
    from dotenv.variables import parse_variables

    known = {name: value for name, value in current.items() if value or name != "MALLOY_ENV"}
    values: dict[str, str | None] = {}
    try:
        for name, text in DotEnv(file, encoding="utf-8-sig").parse():
            if "\0" in f"{name}{text}":
                raise UnicodeError  # It is UTF-16 with no byte order mark.
            visible = known | values if override else values | known
            values[name] = text and "".join(part.resolve(visible) for part in parse_variables(text))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(f"Cannot read {file}: {cause}.") from None

    def is_kept(name: str) -> bool:
        return name in known if name == "MALLOY_ENV" else name in current and not override

    return {name: text for name, text in values.items() if text is not None and not is_kept(name)}


def database_named_by(text: str, option: str, folder: Path) -> object:
    """Return the settings of the URL, or of the DuckDB file from a folder, that an option names."""
    if settings := settings_from_url(text):
        return settings
    path = folder / Path(text).expanduser()
    # A mistyped URL must not be repeated as the name of a file, since it may hold a password.
    if "://" in text or not text or (re.search(":.*@", text) and not path.parent.is_dir()):
        raise ConfigError(
            f"{option} takes a DuckDB file or a {url_kinds()} URL. Describe any other database "
            "in malloy-config.json."
        )
    return DuckDBSettings(text if text.startswith(("md:", "motherduck:")) else str(path))


def _nearest_file(path: str | Path) -> Path | None:
    start = Path(path).expanduser().resolve()
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    return next(filter(Path.is_file, files), None)
