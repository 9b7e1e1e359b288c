"""A folder of models, and how its manifest is kept."""

import logging
from dataclasses import dataclass
from pathlib import Path

from malloy_core.errors import ConfigError
from malloy_core.project.files import Globs, Scope
from malloy_core.project.loader import Project, load_project, trust_project
from malloy_core.project.manifest import MANIFEST_NAME, Manifest, read_manifest, write_manifest

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    """The part of `MalloyProject` that reads models. That class explains the fields."""

    path: str | Path
    manifest_path: str | Path | None = None
    auto_recompile_if_stale: bool = True

    def load(
        self, select: Globs = None, exclude: Globs = None, *, use_manifest: bool = True
    ) -> Project:
        """Return the selected files' definitions."""
        scope = Scope.of(self.path, select, exclude)
        path = Path(self.manifest_path or scope.root / MANIFEST_NAME).expanduser()
        if use_manifest and not self.auto_recompile_if_stale:
            return trust_project(scope, path)
        previous = read_manifest(path) if use_manifest else None
        project = load_project(scope, previous)
        if self.manifest_path and use_manifest:
            _write_back(path, previous, project)
        return project


def _write_back(path: Path, previous: Manifest | None, project: Project) -> None:
    manifest = project.manifest_after(previous)
    try:
        if manifest != previous:
            write_manifest(path, manifest)
    except ConfigError as error:
        _log.warning("%s The models were loaded all the same.", error)
