"""Hashes of the data that a query reads, for `skip_unchanged`.

A wrong skip is a wrong result, so whatever cannot be proved is None, and means a rebuild.
"""

import glob
from functools import cache
from pathlib import Path

from msgspec import Struct

from dagster_malloy.engine.models import Key, Model
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy.engine.targets import Resolver
from dagster_malloy.engine.versions.recipes import view_query
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.relations import Target
from dagster_malloy_warehouses.syntax import RESULT
from malloy_core.cache import digest
from malloy_core.compile.files.file_contents import content_hash
from malloy_core.compile.types import Column, CompiledQuery, FileInput, Input, StoredInput

_STANDARD_SQL = frozenset(
    """
    select from join using on where and or not in exists any all as by having when then else union
    intersect except values over filter between distinct cast decimal numeric varchar char
    count sum min max avg row_number rank dense_rank lag lead coalesce nullif extract date_trunc
    abs round floor ceil lower upper trim substring length replace concat
    """.split()  # noqa: SIM905
)
"""Words that can stand before a bracket, and that every database has built in."""


class Contents(Struct, frozen=True):
    """What a table holds."""

    version: str
    row_count: int


def contents_of(adapter: Adapter, relation: str, columns: tuple[Column, ...]) -> Contents | None:
    """Hash a relation's rows in the database, if it can do that."""
    # A table that is kept across builds has its columns in an order of its own.
    columns = tuple(sorted(columns, key=lambda column: column.name))
    checksum = adapter.row_checksum(columns)
    if checksum is None:
        return None
    [(count, *sums)] = adapter.execute(f"SELECT COUNT(*), {checksum} FROM {relation} AS {RESULT}")
    shape = [(column.name, adapter.family(column)) for column in columns]
    return Contents(digest(shape, count, list(map(str, sums)))[:16], int(count))


class DataVersions:
    """What one run has found the inputs of its queries to hold."""

    def __init__(self, resolver: Resolver, runner: QueryRunner) -> None:
        self._resolver, self._runner, self._connections = resolver, runner, runner.connections
        self._tables: dict[Key, Contents | None] = {}
        self._user_functions = cache(lambda name: runner.connections.adapter(name).user_functions())

    def note(self, model: Model, contents: Contents | None) -> None:
        """Record what a model's table holds now, or that this is not known."""
        self._tables.pop(model.key, None)
        if contents:
            self._tables[model.key] = contents

    def of_table(self, model: Model, target: Target) -> Contents | None:
        """Return what a model's table holds. It is read once in a run."""
        if model.key not in self._tables:
            adapter = self._resolver.adapter_of(model)
            relation = adapter.relation(target)
            self._tables[model.key] = contents_of(
                adapter, relation, adapter.stored_columns(relation)
            )
        return self._tables[model.key]

    def of(self, query: CompiledQuery) -> str | None:
        """Return a hash that is equal for two runs of a query only if its result is."""
        if query.volatile or query.unknown_reads:
            return None
        proofs = []
        for read in query.reads:
            proofs.append(self._of_input(read))
            if proofs[-1] is None:
                return None
        # After an edit by hand of its input, a rollup has other rows until it is built again.
        for model in self._resolver.graph.models.values() if query.routing.read else ():
            if model.is_rollup and model.label in query.routing.read:
                proofs.append(self._of_model(model))
        is_unknown = None in proofs or self.calls_user_function(query)
        return None if is_unknown else digest(query.fingerprint, proofs)

    def calls_user_function(self, query: CompiledQuery) -> bool:
        """A name that is built into some database, such as `safe_divide`, may be a user's here."""
        defined = self._user_functions(query.connection) if query.calls else None
        return any(
            name not in _STANDARD_SQL if defined is None else name in defined
            for name in query.calls
        )

    def _of_input(self, read: Input) -> object:
        if isinstance(read, StoredInput):
            return self._of_model(self._resolver.graph.by_node[read.definition])
        adapter = self._connections.adapter(read.connection)
        if isinstance(read, FileInput):
            return read.location and files_version(adapter, read.location)
        if model := self._resolver.builder(read.connection, read.path):
            return self._of_model(model)
        version = adapter.table_version(read.path)
        return version and (version, adapter.describe_table(read.path))

    def _of_model(self, model: Model) -> object:
        resolver, runner = self._resolver, self._runner
        mark, target = resolver.mark(model), resolver.read_from(model)
        foreseen = resolver.foreseen.get(model.key)
        if not (mark and target) or (foreseen and not foreseen.has_its_rows):
            return None
        if model.role == "view":
            # In an environment, the stored view may read other tables than its query would now.
            query = None if resolver.environment else view_query(resolver, runner, model, mark)
            return self.of(query) if query else None
        relation = resolver.adapter_of(model).relation(target)
        columns = self._connections.describe_table(model.node.connection or "", relation)
        contents = self.of_table(model, target)
        return contents and (contents.version, sorted((each.name, each.type) for each in columns))


def files_version(adapter: Adapter, pattern: str) -> object:
    """Return what is equal for the files of a glob only while they hold the same."""
    # DuckDB says which files it would read. Their paths count too, since they can be columns.
    if glob.has_magic(pattern) or not Path(pattern).is_file():
        files = adapter.execute(f"SELECT file FROM glob({adapter.literal(pattern)}) ORDER BY 1")
    else:
        files = [(pattern,)]
    try:
        return [(file, content_hash(Path(file))) for (file,) in files] or None
    except OSError:  # The build meets the same fault, and reports it.
        return None
