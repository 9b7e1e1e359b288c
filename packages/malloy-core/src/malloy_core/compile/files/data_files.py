"""Where a model's relative data files are."""

import glob
import os
from pathlib import Path

from msgspec import Struct

from malloy_core.config import Config
from malloy_core.errors import MissingTableError, Remedy


class DataFiles(Struct, frozen=True):
    root: Path
    config: Config
    project_dir: Path | None = None

    def find(self, model: str, connection: str, path: str) -> str:
        """Return the absolute path, or glob, of a data file that a model names."""
        wanted = Path(path).expanduser() if path.startswith("~/") else Path(path)
        folders = self._folders(model, connection)
        is_glob = any(char in path for char in "*?[")
        for folder in folders:
            # DuckDB reads every path as a glob, so brackets in a folder's name need escaping.
            pattern = os.path.normpath(Path(glob.escape(str(folder)), wanted))
            if (folder / wanted).exists() or (
                is_glob and next(glob.iglob(pattern, recursive=True), None)  # noqa: PTH207
            ):
                return Path(pattern).as_posix()
        looked = "" if wanted.is_absolute() else f" Looked in {', '.join(map(str, folders))}."
        raise MissingTableError(
            f'The data file "{path}" does not exist.{looked}', remedy=Remedy.PROJECT_DIR
        )

    def _folders(self, model: str, connection: str) -> list[Path]:
        if self.project_dir:
            return [self.project_dir]
        home = self.config.path.parent if self.config.path else None
        folders = []
        working = self.config.setting(connection, "workingDirectory")
        if home and isinstance(working, str):
            folders.append(home / working)
        top = home if home and home in self.root.parents else self.root.parent
        for folder in Path(os.path.normpath(self.root / model)).parents:
            folders.append(folder)
            if folder == top or folder in top.parents:
                break
        return list(dict.fromkeys([*folders, *filter(None, [home]), Path.cwd()]))
