"""The files of a dbt project that say what its manifest does not."""

import os
import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import msgspec
import yaml

from dagster_malloy.dbt_import.manifest import Manifest, Node, read_manifest
from malloy_core.errors import ConfigError
from malloy_core.project.files import read_text

TESTS = ("tests", "data_tests")
_SETTINGS = "dbt_project.yml"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Run(msgspec.Struct):
    metadata: dict[str, Any] = {}
    args: dict[str, Any] = {}


class DbtFolder:
    """A compiled dbt project on disk. It is only read."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise ConfigError(f"{root} is not a folder. Give the one that has {_SETTINGS}.")
        self.root = root
        self.settings = _read_yaml(root / _SETTINGS)
        named = os.environ.get("DBT_TARGET_PATH") or self.settings.get("target-path")
        self._target = root / str(named or "target")
        self.manifest_file = self._target / "manifest.json"
        self.manifest: Manifest = read_manifest(self.manifest_file)
        self._with_jinja = cache(_yaml_with_jinja)

    @cached_property
    def _packages(self) -> dict[str, tuple[Path, dict[str, Any]]]:
        installed = self.root / str(self.settings.get("packages-install-path") or "dbt_packages")
        found = [(f.parent, _read_yaml(f)) for f in sorted(installed.glob(f"*/{_SETTINGS}"))]
        packages = {str(settings.get("name")): (folder, settings) for folder, settings in found}
        return packages | {self.manifest.metadata.project_name or "": (self.root, self.settings)}

    def file(self, package: str, path: str) -> Path:
        """Return where a package has a file, which may be missing."""
        folder = self._packages.get(package, (self.root / "dbt_packages" / package, {}))[0]
        return folder / path.replace("\\", "/")

    def variables(self) -> dict[str, list[Any]]:
        """Return the values of each `var`, in the project and its packages."""
        found: dict[str, list[Any]] = {}
        for _, settings in self._packages.values():
            for name, value in (settings.get("vars") or {}).items():
                is_scope = name in self._packages and isinstance(value, dict)
                for each, its_value in value.items() if is_scope else [(name, value)]:
                    found.setdefault(each, []).append(its_value)
        return found

    def entries(self, package: str, path: str, section: str, name: str) -> list[dict[str, Any]]:
        """Return how a YAML file describes something, before its Jinja was rendered.

        A file whose Jinja can only be `doc`, `ref` and the like is not read, and gives none.
        """
        entries = self._with_jinja(self.file(package, path)).get(section) or ()
        return [each for each in entries if isinstance(each, dict) and each.get("name") == name]

    def declarations(self, node: Node) -> list[dict[str, Any]]:
        """Return the entries that describe a node. The manifest has only their rendered values."""
        package, file = node.package_name, node.original_file_path
        if node.resource_type == "source":
            sources = self.entries(package, file, "sources", node.source_name or "")
            tables = (t for each in sources for t in each.get("tables") or ())
            own = [t for t in tables if isinstance(t, dict) and t.get("name") == node.name]
            return own + [{k: v for k, v in each.items() if k != "tables"} for each in sources]
        if node.test_metadata:
            section, _, name = (node.file_key_name or "").partition(".")
            return list(_uses(self.entries(package, file, section, name), node))
        package, _, file = (node.patch_path or "").rpartition("://")
        section = "data_tests" if node.resource_type == "test" else f"{node.resource_type}s"
        return self.entries(package, file, section, node.name) if file else []

    def was_full_refresh(self) -> bool | None:
        """Tell whether the command that wrote the manifest had --full-refresh, if that is known."""
        file = self._target / "run_results.json"
        try:
            run = msgspec.json.decode(file.read_bytes(), type=_Run) if file.is_file() else _Run()
        except (OSError, msgspec.DecodeError) as error:
            raise ConfigError(f"Cannot read {file}: {error}. Remove it.") from None
        ours = self.manifest.metadata.invocation_id
        is_same = ours and run.metadata.get("invocation_id") == ours
        return bool(run.args.get("full_refresh")) if is_same else None

    def last_run(self, node: Node) -> str:
        """Return the statement with which dbt last built a model here, if it has."""
        path = node.original_file_path.replace("\\", "/")
        file = self._target / "run" / node.package_name / path
        return read_text(file, str(file)) if file.is_file() else ""


def _uses(entries: Any, test: Node, are_columns: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the settings of each use of a generic test on its column, without the arguments."""
    wanted = (test.column_name or "").strip('"`')
    for entry in (each for each in entries or () if isinstance(each, dict)):
        name = str(entry.get("name")).strip('"`') if are_columns else ""
        for key in "tables", "versions", "columns":
            yield from _uses(entry.get(key), test, key == "columns")
        uses = [use for key in TESTS for use in entry.get(key) or () if isinstance(use, dict)]
        for use in uses if name == wanted else ():
            called, given = (
                (use["test_name"], use) if "test_name" in use else next(iter(use.items()))
            )
            if str(called).rpartition(".")[2] == test.generic and isinstance(given, dict):
                yield {k: v for k, v in given.items() if k not in ("arguments", *test.arguments)}


def _yaml_with_jinja(file: Path) -> dict[str, Any]:
    text = read_text(file, str(file)) if file.is_file() else ""
    return (
        _read_yaml(file)
        if re.search(r"var\b|\b(target|modules|run_started_at|invocation_id)\b", text)
        else {}
    )


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        found = yaml.load(read_text(file, str(file)), _LOADER) if file.is_file() else {}
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{file}:{mark.line + 1}" if mark else file
        raise ConfigError(f"{place}: This is not valid YAML. Correct it, and compile.") from None
    return found if isinstance(found, dict) else {}
