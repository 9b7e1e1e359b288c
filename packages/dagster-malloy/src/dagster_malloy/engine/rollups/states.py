"""The state of what a rollup is computed from, as hashes that its mark records.

Our own tables are known by their marks, files by their contents, and our views by their inputs.
Nothing shows whether any other input has changed, so it has another version in every run.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy.engine.targets import Resolver
from dagster_malloy.engine.versions.data_versions import DataVersions, files_version
from dagster_malloy.engine.versions.recipes import code_of, compile_stored, reads_in_environment
from dagster_malloy_warehouses.build.mark import Mark
from dagster_malloy_warehouses.build.strategies import View
from malloy_core.cache import digest
from malloy_core.compile.types import CompiledQuery, FileInput, Input, StoredInput


class UnreadableError(Exception):
    """A rollup may not be read. The message follows its name, and says why."""


class State(NamedTuple):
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
        self._protected: dict[tuple[str, str], bool] = {}

    def of(self, rollup: CompiledQuery) -> State:
        """Raises `UnreadableError` if the rollup's rows depend on when or by whom it is built."""
        versions = list(self._versions(rollup, set()))
        unknown = next((each.place for each in versions if each.rows is None), "")
        code = digest(rollup.aggregation, [(each.place, each.code) for each in versions])
        return State(code[:12], digest(versions, unknown and self._run)[:12], unknown)

    def require_unprotected(self, connection: str, path: str) -> None:
        """A policy gives each user other rows, and a rollup has those of its builder."""
        if (connection, path) not in self._protected:
            self._protected[connection, path] = self._connections.adapter(connection).has_policy(
                path
            )
        if self._protected[connection, path]:
            raise UnreadableError(f"is not read, since {path} has a row or masking policy")

    def _versions(self, query: CompiledQuery, seen: set[str]) -> Iterator[_Version]:
        if query.volatile:
            raise UnreadableError("reads a view that may depend on the clock or on chance")
        if query.unknown_reads or self._data.calls_user_function(query):
            yield _Version("what its SQL calls", None)
        for read in query.reads:
            ours = [each for each in self._resolver.inputs.named_in([read]) if each.is_direct]
            yield from self._of_model(ours[0], seen) if ours else self._of_other(read)

    def _of_other(self, read: Input) -> Iterator[_Version]:
        assert not isinstance(read, StoredInput)
        adapter = self._connections.adapter(read.connection)
        if isinstance(read, FileInput):
            yield _Version(read.path, read.location and files_version(adapter, read.location))
            return
        self._require_steady(read.connection, read.path)
        yield _Version(read.path, adapter.table_version(read.path))

    def _of_model(self, read: ModelRead, seen: set[str]) -> Iterator[_Version]:
        resolver, model = self._resolver, read.builder
        chosen = resolver.choices([read]).get(model.label)
        target = chosen.target if chosen else resolver.production(model) or model.target
        assert target is not None
        path = self._connections.adapter(read.connection).relation(target)
        if path in seen:
            return
        seen.add(path)
        mark = resolver.mark_of(read)
        if model.role == "view" and mark and (query := self._as_stored(read, mark)):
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

    def _as_stored(self, read: ModelRead, mark: Mark) -> CompiledQuery | None:
        """Return the query of one of our views, if that is what the database runs for it."""
        resolver, runner = self._resolver, self._runner
        model = resolver.graph.models.get(read.builder.key)
        if not model or mark.strategy != View.name:
            return None
        query = compile_stored(resolver, runner, model)
        if code_of(resolver, model, query, runner.givens).difference(mark):
            return None
        for each in resolver.inputs.named_in(query.reads):
            is_there = reads_in_environment(resolver, mark, each)
            if any(c.in_environment != is_there for c in resolver.choices([each]).values()):
                return None
        return query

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
