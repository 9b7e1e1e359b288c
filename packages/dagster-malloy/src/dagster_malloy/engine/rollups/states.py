"""The state of what a rollup is computed from, as hashes that its mark records.

Our own tables are known by their marks, files by their contents, and our views by their inputs.
Nothing shows whether any other input has changed, so it has another version in every run.
"""

import os
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from msgspec import Struct

from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy.engine.targets import Resolver
from dagster_malloy.engine.versions.data_versions import DataVersions, files_version
from dagster_malloy.engine.versions.recipes import view_query
from dagster_malloy_warehouses.build.strategies import View
from malloy_core.cache import digest
from malloy_core.compile.types import CompiledQuery, FileInput, Input, StoredInput


class UnreadableError(Exception):
    """A rollup may not be read. The message follows its name, and says why."""


class State(Struct, frozen=True):
    code: str
    """Its SQL with the givens in it, which tables that reads, and the code of our own."""
    inputs: str
    unknown: str
    """An input whose version holds only for this run, if there is one."""


class _Version(NamedTuple):
    place: str
    rows: object
    """None if nothing shows whether they have changed."""
    code: str = ""


class States:
    """Works out states for one run."""

    def __init__(self, resolver: Resolver, runner: QueryRunner) -> None:
        self._resolver, self._runner, self._connections = resolver, runner, runner.connections
        self._run, self._data = os.urandom(8).hex(), DataVersions(resolver, runner)
        adapter = runner.connections.adapter
        self._has_policy = cache(lambda connection, path: adapter(connection).has_policy(path))

    def of(self, rollup: CompiledQuery) -> State:
        """Raises `UnreadableError` if the rollup's rows depend on when or by whom it is built."""
        versions = list(self._versions(rollup, set()))
        unknown = next((each.place for each in versions if each.rows is None), "")
        code = digest(rollup.aggregation, [(each.place, each.code) for each in versions])
        return State(code[:12], digest(versions, unknown and self._run)[:12], unknown)

    def require_unprotected(self, connection: str, path: str) -> None:
        """A policy gives each user other rows, and a rollup has those of its builder."""
        if self._has_policy(connection, path):
            raise UnreadableError(f"is not read, since {path} has a row or masking policy")

    def _versions(self, query: CompiledQuery, seen: set[str]) -> Iterator[_Version]:
        if query.volatile:
            raise UnreadableError("reads a view that may depend on the clock or on chance")
        if query.unknown_reads or self._data.calls_user_function(query):
            yield _Version("what its SQL calls", None)
        for read in query.reads:
            ours = [each for each in self._resolver.inputs.named_in([read]) if each.is_direct]
            yield from self._of_model(ours[0], seen) if ours else [self._of_other(read)]

    def _of_other(self, read: Input) -> _Version:
        assert not isinstance(read, StoredInput)
        adapter = self._connections.adapter(read.connection)
        if isinstance(read, FileInput):
            return _Version(read.path, read.location and files_version(adapter, read.location))
        self._require_steady(read.connection, read.path)
        return _Version(read.path, adapter.table_version(read.path))

    def _of_model(self, read: ModelRead, seen: set[str]) -> Iterator[_Version]:
        resolver, target = self._resolver, self._resolver.choice_of(read).target
        path = self._connections.adapter(read.connection).relation(target)
        if path in seen:
            return
        seen.add(path)
        mark, model = resolver.mark_of(read), resolver.graph.models.get(read.builder.key)
        if model and mark and (query := view_query(resolver, self._runner, model, mark)):
            self.require_unprotected(read.connection, path)
            yield _Version(str(target), "", query.fingerprint)
            yield from self._versions(query, seen)
        elif mark and mark.strategy not in ("", View.name):
            self.require_unprotected(read.connection, path)
            rows = (mark.began, mark.data_version) if mark.data_version else None
            yield _Version(str(target), rows, mark.code)
        else:
            self._require_steady(read.connection, path)
            yield _Version(str(target), None, mark.code if mark else "")

    def _require_steady(self, connection: str, path: str) -> None:
        """Look beneath a table or view whose SQL we do not have."""
        table = self._resolver.graph.lineage.table(connection, path)
        paths = [path, *self._resolver.inputs.beneath(table)]
        for each in paths:
            self.require_unprotected(connection, each)
        if self._connections.adapter(connection).has_volatile_view(paths):
            raise UnreadableError(
                f"reads {path}, which may depend on the clock, chance or the user"
            )
