"""Finding and reading a project's model files."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from malloy_core.errors import ConfigError, ModelError, Problem
from malloy_core.project.sql_headers import is_sql, is_tagged

MAX_FILE_BYTES = 4 * 2**20
_SUFFIXES = (".malloy", ".malloynb", ".sql")

Globs = str | Iterable[str] | None


def read_text(path: Path, name: str) -> str:
    """Return a file's text with no BOM and plain line ends. Errors call it `name`."""
    if any("\ud800" <= char <= "\udfff" for char in name):
        raise ModelError([Problem("This file's name is not UTF-8. Rename it.", ascii(name))])
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            message = f"This file is larger than {MAX_FILE_BYTES // 2**20} MB. Split it."
            raise ModelError([Problem(message, name)])
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(
            [Problem("This is not UTF-8. Save the file as UTF-8.", name, line)]
        ) from None
    except OSError as error:
        raise ModelError([Problem(f"Cannot read this file: {error.strerror}.", name)]) from None


def read_toml(file: Path) -> dict[str, Any]:
    """Return the contents of a project's TOML file, or nothing if there is no such file."""
    try:
        settings: dict[str, Any] = (
            msgspec.toml.decode(file.read_text("utf-8-sig")) if file.is_file() else {}
        )
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(f"{file} names the project, and cannot be read: {error}") from None
    return settings


def _is_skipped(name: str) -> bool:
    return name.startswith(".") or name == "node_modules"


def _globs(globs: Globs) -> tuple[str, ...]:
    listed = [globs] if isinstance(globs, str | Path) else globs or ()
    return tuple(posixpath.normpath(str(glob).replace("\\", "/")) for glob in listed)


def _matches(file: str, glob: str) -> bool:
    forms = (glob, f"{glob}/*", glob.replace("**/", ""))
    return any(fnmatchcase(file, form) for form in forms)


class Scope(msgspec.Struct, frozen=True):
    """Which files make a project. Files are named by their path from `root`."""

    root: Path
    only: str | None = None
    select: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(cls, path: str | Path, select: Globs = None, exclude: Globs = None) -> "Scope":
        """The scope of a folder, or of one file."""
        place = Path(os.path.normpath(Path(path).expanduser().absolute()))
        if not place.exists():
            raise ConfigError(
                f"{place} does not exist. Give the folder that holds your .malloy files, or one "
                "file. A relative path starts from the working directory."
            )
        root, only = (place, None) if place.is_dir() else (place.parent, place.name)
        return cls(root, only, _globs(select), _globs(exclude))

    def contains(self, file: str) -> bool:
        """Whether a file belongs to the project, selected or not. A .sql file needs tags too."""
        if self.only:
            return file == self.only
        return file.lower().endswith(_SUFFIXES) and not any(map(_is_skipped, file.split("/")))

    def selects(self, file: str) -> bool:
        return (
            self.contains(file)
            and (not self.select or any(_matches(file, glob) for glob in self.select))
            and not any(_matches(file, glob) for glob in self.exclude)
        )

    def choose(self, files: Iterable[str]) -> list[str]:
        """Return those of the files that are selected, in order. Choosing none is an error."""
        known = sorted(filter(self.contains, files))
        if not known:
            raise ConfigError(
                f"{self.root} holds no .malloy or .malloynb file, and no .sql file that opens with "
                "`-- #(dagster)`. Add one, or point to the folder that has your models. "
                "Hidden folders and virtual environments are not searched."
            )
        chosen = list(filter(self.selects, known))
        unmatched = [g for g in self.select if not any(_matches(file, g) for file in known)]
        if unmatched or not chosen:
            fault = f'select="{unmatched[0]}" matches' if unmatched else "select and exclude leave"
            raise ConfigError(
                f"{fault} no file in {self.root}. Globs match paths from that folder, such as "
                f'"{known[0]}".'
            )
        return chosen

    def find_files(self) -> list[str]:
        return self.choose([self.only] if self.only else self.model_files())

    def model_files(self, *, skips_unreadable: bool = False) -> list[str]:
        """Return the files of the project, selected or not."""
        files = filter(self.contains, self._walk(self.root, "", (), skips_unreadable))
        return [file for file in files if not is_sql(file) or is_tagged(self.root / file)]

    def walk(self) -> Iterator[str]:
        """Yield every file in the folders that are searched, whether it is a model or not."""
        return self._walk(self.root, "", (), False)

    def _walk(
        self, folder: Path, prefix: str, above: tuple[Path, ...], skips_unreadable: bool
    ) -> Iterator[str]:
        real = folder.resolve()
        if real in above or (skips_unreadable and not os.access(folder, os.R_OK | os.X_OK)):
            return
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            raise ConfigError(f"Cannot search {folder} for models: {error.strerror}.") from None
        if prefix and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
            return
        for entry in entries:
            if not entry.is_dir():
                yield prefix + entry.name
            elif not _is_skipped(entry.name):
                yield from self._walk(
                    Path(entry), f"{prefix}{entry.name}/", (*above, real), skips_unreadable
                )

    def resolve_import(self, importer: str, url: str) -> str | None:
        """Return the file that an import names, or None if it is not on this machine."""
        path = unquote(url.removeprefix("file://")).replace("\\", "/")
        if "://" in path:
            return None
        place = os.path.join(self.root, posixpath.dirname(importer), path)  # noqa: PTH118
        return os.path.relpath(place, self.root).replace(os.sep, "/")
