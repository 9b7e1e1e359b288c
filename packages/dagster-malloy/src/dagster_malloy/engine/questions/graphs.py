"""Keeps the graphs of the folders that a process asks about, until their files change."""

import os
import threading
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.models import ModelGraph
from dagster_malloy.engine.options import GraphOptions
from malloy_core.project.files import Scope

_SETTLED_NS = 2 * 10**9
"""A file system's clock can be this coarse, so a younger file may change and keep its times."""


class _State(Struct, frozen=True):
    status: tuple[int, ...]
    contents: int | None = None
    """A hash, if the file was written a moment ago."""


def _state(path: str, with_contents: bool = False) -> _State:
    try:
        found = os.stat(path)  # noqa: PTH116 (far faster, and there may be thousands)
        status = max(found.st_mtime_ns, found.st_ctime_ns), found.st_size, found.st_ino
        if with_contents or time.time_ns() - status[0] <= _SETTLED_NS:
            return _State(status, hash(Path(path).read_bytes()))
        return _State(status)
    except OSError:  # If it is needed, loading the project reports it.
        return _State(())


class KeptGraph:
    """The graph of one folder under one set of options. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._graph: ModelGraph | None = None
        self._states: dict[str, _State] = {}

    def current(self, scope: Scope, options: GraphOptions, others: Iterable[Path]) -> ModelGraph:
        """Return the graph of the models as they are now. It depends on `others` too."""
        listed = [scope.only] if scope.only else filter(scope.contains, scope.walk())
        paths = {*_paths(scope, listed), *map(str, others)}
        with self._lock:
            if self._graph and paths <= self._states.keys() and all(map(self._holds, self._states)):
                return self._graph
            self._graph = None
            while True:
                # The states come first, so that no edit goes unseen. Imports may add to them.
                self._states = {path: _state(path) for path in paths}
                graph = build_graph(Naming(options))
                paths.update(_paths(scope, graph.project.modules))
                if len(paths) == len(self._states):
                    self._graph = graph
                    return graph

    def _holds(self, path: str) -> bool:
        then = self._states[path]
        if then.contents is None:
            return _state(path).status == then.status
        has_settled = time.time_ns() - then.status[0] > _SETTLED_NS
        if _state(path, with_contents=True) != then:
            return False
        if has_settled:
            self._states[path] = _State(then.status)
        return True


def _paths(scope: Scope, files: Iterable[str]) -> Iterable[str]:
    root = str(scope.root)
    return (f"{root}/{file}" for file in files)


@lru_cache(maxsize=8)
def kept_graph(key: str) -> KeptGraph:
    """Return where a graph is kept. The key stands for all that decides it, but the models."""
    return KeptGraph()
