"""`build --watch`: builds what has changed, on every save."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from watchfiles import Change, watch

from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.output.report import listed, status
from dagster_malloy.cli.projects.loads import OpenProject
from dagster_malloy.cli.wording import WORDING
from malloy_core.compile.files.data_files import DataFiles
from malloy_core.errors import MalloyError, MissingTableError
from malloy_core.project.table_names import parse_table_name
from malloy_core.v8 import current_isolate

_ENDINGS = (".malloy", ".malloynb", ".sql", "malloy-config.json", "malloy-config-local.json")
_QUIET_MILLISECONDS = 25
"""How long no file may change before a save counts as complete."""


@dataclass
class _Watched:
    """Folders are watched one by one, since a file's folder may also hold a virtual environment."""

    folders: set[Path] = field(default_factory=set)
    data_files: set[str] = field(default_factory=set)

    def existing(self) -> set[Path]:
        """Return the folders, and for each that is gone the one in which it would appear again."""
        return {next(filter(Path.is_dir, (each, *each.parents))) for each in self.folders}

    def matters(self, _: Change, path: str) -> bool:
        if Path(path).name.startswith("."):
            return False
        is_folder = Path(path) in self.folders or Path(path).is_dir()
        is_data = any(fnmatch(path, pattern) for pattern in self.data_files)
        # DuckDB makes a folder beside its file when a statement does not fit in memory.
        return path.lower().endswith(_ENDINGS) or is_data or (is_folder and path[-4:] != ".tmp")


def watch_project(
    root: Path | None, load: Callable[[], OpenProject], build: Callable[[OpenProject], object]
) -> None:
    """Build now and after every save, until interrupted. A fault ends one build, not the watch."""
    project: OpenProject | None = None
    watched = _Watched()
    while True:
        with suppress(MalloyError):  # The build below reports it.
            project = project or load()
        _add_folders(watched, root, project)
        folders = watched.existing()
        for saved in _saves(watched, folders):
            if saved:
                terminal.say()
                status("Changed", listed(sorted({os.path.relpath(path) for path in saved})))
            try:
                project = load()
                build(project)
            except MalloyError as error:
                terminal.error(error.explain(error.wording or WORDING))
            # An import or a data file may have brought a new folder. A watch dies with its folder.
            _add_folders(watched, root, project)
            if watched.existing() != folders or folders.intersection(map(Path, saved)):
                break
            status("Watching", "for changes. Press Ctrl-C to stop.")
            current_isolate()  # The first build may have come from the cache, without a compiler.


def _saves(watched: _Watched, folders: set[Path]) -> Iterator[list[str]]:
    """Yield no paths once the watch has begun, and then the paths of each save."""
    changes = watch(
        *folders,
        watch_filter=watched.matters,
        recursive=False,
        step=_QUIET_MILLISECONDS,
        rust_timeout=4 * _QUIET_MILLISECONDS,
        yield_on_timeout=True,
    )
    try:
        next(changes)
    except FileNotFoundError:  # A folder has just gone, and the caller looks again.
        return
    yield []
    yield from ([path for _, path in found] for found in changes if found)


def _add_folders(watched: _Watched, root: Path | None, project: OpenProject | None) -> None:
    """Add what the project reads. Nothing is dropped, since what is gone may come back."""
    roots = [root] if root else []
    for load in project.loads if project else ():
        graph, folder = load.graph, load.options.project_dir
        scope = graph.project.scope
        roots.append(scope.root)
        files = [scope.root / file for file in graph.project.modules]
        finder = DataFiles(scope.root, graph.config, Path(folder).absolute() if folder else None)
        for node in graph.project.nodes():
            for read in node.definition.tables:
                if (table := parse_table_name(read.path)).is_local_file and table.file:
                    with suppress(MissingTableError):  # The build reports it.
                        watched.data_files.add(finder.find(node.file, read.connection, table.file))
        files += [*map(Path, watched.data_files), *filter(None, [graph.config.path])]
        watched.folders |= {Path(os.path.normpath(file.parent)) for file in files}
    watched.folders.update(roots)
    for top in roots:
        for place, inside, names in os.walk(top):
            skipped = "pyvenv.cfg" in names
            inside[:] = (n for n in inside if not (skipped or n[0] == "." or n == "node_modules"))
            watched.folders.add(Path(place))
