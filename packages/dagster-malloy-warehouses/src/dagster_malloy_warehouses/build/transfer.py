"""Carries a query's rows from the database that computes them to the one that stores them."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import chain

import pyarrow as pa

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build.column_types import cast_rows
from dagster_malloy_warehouses.relations import Target
from dagster_malloy_warehouses.syntax import subquery
from malloy_core.compile.types import CompiledQuery
from malloy_core.errors import DatabaseError

_BATCH_ROWS = 32_768
_WIDER = {
    pa.int8(): pa.int16(),
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.null(): pa.string(),
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}


class Transfer:
    """A query that is running on its source. Its first batch has told the columns' types."""

    def __init__(self, source: Adapter, query: CompiledQuery, destination: Adapter) -> None:
        self._source, self._query, self._destination = source, source.select(query), destination
        self._stream = source.stream(self._query, _BATCH_ROWS)
        # A query that is derived from a seed's may select only some of its columns.
        selected = {field.name for field in query.fields}
        self._types = {name: to for name, to in query.column_types.items() if name in selected}
        try:
            first = next(self._stream)
            # Some databases put the model's names in lower case.
            names = {source.column_key(field.name): field.name for field in query.fields}
            self._schema = pa.schema(
                (names.get(source.column_key(field.name), field.name), _plain(field.type))
                for field in first.schema
            )
            self.columns = destination.load_columns(self._schema)
            """The result's columns, with the destination's types."""
        except BaseException:
            self.close()  # The source runs nothing else while a result is open.
            raise
        self._first: pa.RecordBatch | None = first
        self.count = 0
        """How many rows `load` has written."""

    def close(self) -> None:
        self._stream.close()

    def load(self, relation: str) -> None:
        """Append the rows to a table. A second call, after a rollback, runs the query again."""
        first, self._first, self.count = self._first, None, 0
        if first is None:
            self.close()
            self._stream = self._source.stream(self._query, _BATCH_ROWS)
        batches = self._stream if first is None else chain([first], self._stream)
        with closing(self._converted(batches)) as converted:
            self._destination.load_rows(relation, self.columns, converted)

    def inline(self) -> str:
        """Return the rows as SQL fit for a FROM clause, for a role that may create no table."""
        batches = self._converted(chain(filter(None, [self._first]), self._stream))
        rows = [row for batch in batches for row in batch.to_pylist()]
        return self.as_stored(self._destination.inline_rows().relation(self.columns, rows))

    def as_stored(self, rows: str) -> str:
        """Return a relation that holds the rows, in the types that their table has."""
        if not self._types:
            return rows
        return subquery(cast_rows(self._destination, self._types, rows, self.columns))

    def _converted(self, batches: Iterator[pa.RecordBatch]) -> Generator[pa.RecordBatch]:
        for batch in batches:
            arrays = [_cast(*pair) for pair in zip(batch.columns, self._schema, strict=True)]
            self.count += batch.num_rows
            yield pa.RecordBatch.from_arrays(arrays, schema=self._schema)


@contextmanager
def loaded(source: Adapter, query: CompiledQuery, into: Adapter, target: Target) -> Iterator[str]:
    """Hold a query's rows in a staging table of another database, and yield it as a relation."""
    with (
        closing(Transfer(source, query, into)) as transfer,
        into.load_table(target, transfer.columns) as rows,
    ):
        transfer.load(rows)
        yield transfer.as_stored(rows)


def _plain(type_: pa.DataType) -> pa.DataType:
    """Return the type, of the few that every loader knows, that holds the same values."""
    if pa.types.is_dictionary(type_):
        return _plain(type_.value_type)
    if isinstance(type_, pa.BaseExtensionType) and pa.types.is_string(type_.storage_type):
        return pa.string()
    if pa.types.is_timestamp(type_):
        return pa.timestamp("us", type_.tz and "UTC")
    if pa.types.is_time(type_):
        return pa.time64("us")
    if pa.types.is_duration(type_):
        return pa.duration("us")
    if pa.types.is_decimal(type_):
        return pa.decimal128(type_.precision, type_.scale)
    return _WIDER.get(type_, type_)


def _cast(array: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return array if array.type == field.type else array.cast(field.type, safe=True)
    except pa.ArrowException as error:
        raise DatabaseError(
            f'The column "{field.name}" has a value that cannot be loaded exactly: {error}. '
            "Round it in the query, or cast it to a string."
        ) from None
