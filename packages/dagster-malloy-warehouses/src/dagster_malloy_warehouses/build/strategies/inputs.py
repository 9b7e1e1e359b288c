"""What an incremental build can learn of its input, beyond the latest rows of its result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from msgspec import Struct, structs

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.relations import Target
from dagster_malloy_warehouses.syntax import select_from
from malloy_core.compile.types import CompiledQuery
from malloy_core.errors import DatabaseError

_SKIPPED = (
    "Some input rows that the filters leave out cannot be parsed. A stored row stays if its key or "
    "watermark has become unreadable."
)
_REFUSED = (
    "The run could not read the input rows that the query's filters leave out, so it cannot tell "
    "which stored rows have stopped passing them. The table was left alone. If a filter is what "
    "lets the key, the watermark or a join's column be parsed, make that value null for the other "
    "rows, as in `CASE WHEN t <> '' THEN CAST(t AS date) END`, or with `pick`."
)


class Inputs(Struct, frozen=True):
    """Other forms of a build's query. They tell a row that fails a filter from one that is gone."""

    database: Adapter
    """The one that computes them."""
    whole: CompiledQuery
    """The query, with the default of the given WATERMARK."""
    changes: CompiledQuery
    """See `Compiler.changes`. The stored queries that it starts from are written out in it."""
    upstream: CompiledQuery
    """The same, as far as an incremental table. That answers for the steps before it."""

    @contextmanager
    def search(
        self,
        names: Sequence[str],
        find: Callable[["Inputs"], AbstractContextManager[str]],
        notes: list[str],
    ) -> Iterator[str]:
        """Hold what `find` makes of `changes`, though a filter may be what lets columns be parsed.

        If it fails, those get null where they cannot be computed, and a note says so. If the
        database has no way to say that, the run is refused, since it would keep outdated rows.
        """
        with ExitStack() as held:
            try:
                found = held.enter_context(find(self))
            except DatabaseError as error:
                from malloy_core.compile.sql_filters import with_nulls_for_errors

                sql = with_nulls_for_errors(self.changes.sql, self.database.dialect, names)
                if type(error) is not DatabaseError or not sql:
                    raise
                said = f"The database said: {error.args[0].splitlines()[0]}"
                if sql == self.changes.sql:
                    raise DatabaseError(f"{_REFUSED} {said}") from error
                tried = structs.replace(self, changes=structs.replace(self.changes, sql=sql))
                try:
                    found = held.enter_context(find(tried))
                except DatabaseError as again:
                    raise DatabaseError(f"{_REFUSED} {said}") from again
                notes.append(f"{_SKIPPED} {said}")
            yield found

    @contextmanager
    def keys(self, adapter: Adapter, target: Target, names: Sequence[str]) -> Iterator[str]:
        """Yield a SELECT of some columns of `changes`, for the database of the target."""
        key = self.database.column_key
        fields = tuple(f for f in self.changes.fields if key(f.name) in map(key, names))
        listed = ", ".join(self.database.quote(field.name) for field in fields)
        query = structs.replace(
            self.changes, sql=select_from(self.changes.sql, listed), fields=fields
        )
        with self.select(adapter, target, structs.replace(query, order_by=())) as select:
            yield select

    @contextmanager
    def select(self, adapter: Adapter, target: Target, query: CompiledQuery) -> Iterator[str]:
        if self.database is adapter:
            yield adapter.select(query).sql
            return

        from dagster_malloy_warehouses.build.transfer import loaded

        with loaded(self.database, query, adapter, target) as rows:
            yield f"SELECT * FROM {rows}"
