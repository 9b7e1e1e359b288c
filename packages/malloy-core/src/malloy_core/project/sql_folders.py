"""What a SQL model depends on without importing it: defaults, macros, and the models it names."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from malloy_core.cache import digest
from malloy_core.errors import ModelError, Problem
from malloy_core.project.expansion import HOLDS_SQL
from malloy_core.project.files import Scope, read_text, read_toml
from malloy_core.project.manifest import ModelFile
from malloy_core.project.sql_headers import header_of, is_sql, macro_names, model_name


class SqlFolder:
    """All the files of a project, selected or not. Nothing is read until it is asked for."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.text = cache(lambda file: read_text(scope.root / file, file))
        self._defaults = cache(self._read_defaults)
        self._above = cache(self._defaults_above)
        self.selected = scope.find_files()

    @cached_property
    def is_all_selected(self) -> bool:
        scope = self._scope
        return (
            not (scope.only or scope.select or scope.exclude) and self._home == scope.root.resolve()
        )

    @cached_property
    def _home(self) -> Path:
        root = self._scope.root.resolve()
        return _models_folder(root) or root

    @cached_property
    def files(self) -> list[str]:
        """They include those outside the load's path, if that is a part of the project's models."""
        if self.is_all_selected:
            return self.selected
        root, home = self._scope.root.resolve(), self._home
        files = Scope(home).model_files(skips_unreadable=bool(self._scope.only))
        if home == root:
            return files
        return [Path(os.path.relpath(home / file, root)).as_posix() for file in files]

    @cached_property
    def macro_files(self) -> dict[str, str]:
        """The text of each file that is tagged `macros`."""
        return {file: self.text(file) for file in self._by_role.get("macros", ())}

    @property
    def shared_files(self) -> list[str]:
        """The files of defaults and macros."""
        return [*self._by_role.get("defaults", ()), *self.macro_files]

    def context(self, file: str) -> str:
        """Return a hash of all that decides a file's entry in the manifest, besides its text."""
        above = self._above(posixpath.dirname(file)) if is_sql(file) else ()
        macros = self._macros_digest if self.macros_for(file) else ""
        return digest([self.text(each) for each in above], macros)[:16] if above or macros else ""

    def macros_for(self, file: str) -> dict[str, str]:
        """Return the files of macros, if a file or its defaults may call one."""
        text = self.text(file)
        if not (is_sql(file) or HOLDS_SQL.search(text)) or not self.macro_files:
            return {}
        above = self._above(posixpath.dirname(file)) if is_sql(file) else ()
        code = "\n".join([text, *map(self.text, above)]).casefold()
        names = ("assert_empty", *self._macro_names)
        is_named = file in self.macro_files or any(name in code for name in names)
        return self.macro_files if is_named else {}

    def parse(self, file: str, text: str) -> ModelFile:
        """Return the entry of a .sql file."""
        from malloy_core.project.sql_models import parse_sql_file
        from malloy_core.project.tags import ADDED_TO_DEFAULTS

        defaults: dict[str, Any] = {}
        for each in self._above(posixpath.dirname(file)):
            nearer = self._defaults(each)
            both = (name for name in ADDED_TO_DEFAULTS if nearer.get(name))
            defaults |= nearer | {name: defaults.get(name, {}) | nearer[name] for name in both}
        definitions = () if file in self.shared_files else parse_sql_file(file, text, defaults)
        return ModelFile(digest(text), definitions)

    def may_define(self, names: Iterable[str]) -> Iterator[str]:
        """Yield the files that may have a definition with one of these names, in lower case."""
        for name in sorted(names):
            if name in self._by_name:
                yield from self._by_name[name]
            else:
                yield from (file for file, text in self._malloy.items() if name in text)

    @cached_property
    def _by_role(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for file in filter(is_sql, self.files):
            header = header_of(self.text(file))
            found.setdefault(header.role if header else "", []).append(file)
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for file in self._by_role.get("model", ()):
            found.setdefault(model_name(file).casefold(), []).append(file)
        return found

    @cached_property
    def _malloy(self) -> dict[str, str]:
        return {file: self.text(file).casefold() for file in self.files if not is_sql(file)}

    @cached_property
    def _macros_digest(self) -> str:
        return digest(self.macro_files)

    @cached_property
    def _macro_names(self) -> set[str]:
        return macro_names(self.macro_files)

    def _defaults_above(self, folder: str) -> list[str]:
        """Return the files of defaults that apply in a folder, the nearest last."""
        root = self._scope.root
        here, found = Path(os.path.normpath(root / folder)), dict[Path, str]()
        for file in self._by_role.get("defaults", ()):
            place = Path(os.path.normpath(root / file)).parent
            if here.is_relative_to(place) and (first := found.setdefault(place, file)) != file:
                message = f"{first} has this folder's defaults too. Keep them in one file."
                raise ModelError([Problem(message, file, 1)])
        return [found[place] for place in sorted(found)]

    def _read_defaults(self, file: str) -> dict[str, Any]:
        from malloy_core.project.sql_tags import defaults_in

        return defaults_in(file, self.text(file))


def _models_folder(root: Path) -> Path | None:
    """Return `models` of the project's settings, if this folder lies in it."""
    files = (folder / "pyproject.toml" for folder in (root, *root.parents))
    if (file := next(filter(Path.is_file, files), None)) is None:
        return None
    match read_toml(file):
        case {"tool": {"dagster-malloy": {"models": str(models)}}}:
            folder = (file.parent / Path(models).expanduser()).resolve()
            return folder if root.is_relative_to(folder) else None
    return None
