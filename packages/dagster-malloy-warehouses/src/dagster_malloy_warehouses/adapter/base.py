"""The interface to one connection of one database."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING, ClassVar

import msgspec

from dagster_malloy_warehouses.adapter.writer import Writer
from dagster_malloy_warehouses.inline_rows import InlineRows
from dagster_malloy_warehouses.relations import TableSpec, Target
from dagster_malloy_warehouses.samples import Sample, shortened
from dagster_malloy_warehouses.syntax import RESULT, MergeKey, select_from
from malloy_core.compile.types import Column, CompiledQuery, Field
from malloy_core.errors import DatabaseError

if TYPE_CHECKING:
    import pyarrow as pa
_FETCH_ROWS = 100_000
_ROWS_PER_INSERT = 1000


class Adapter(Writer):
    """One connection, opened on first use and used by one thread. Only `cancel` may cross threads.

    Every failure is a `DatabaseError` with the database's message and no secret.

    It has four parts, each of which uses only those before it: `Syntax`, `Connection`, `Catalog`
    and `Writer`. This class adds the rows that pass through Python: results, samples and loads.
    A subclass supplies the abstract methods, sets the class constants that differ for its database,
    and overrides the statements that it spells differently. Methods whose names start with an
    underscore serve the built-in databases, and may change.
    """

    nests_as_json: ClassVar[bool] = False
    """Whether a table holds a nest as JSON, in which Malloy cannot see the fields."""
    bills_bytes: ClassVar[bool] = False
    """Whether a query costs all the bytes of the columns that it reads, whatever its LIMIT."""
    loads_in_place: ClassVar[bool] = False
    """Whether `load_rows` can fill the target itself within `exclusively`, unseen by readers."""
    rows_type: ClassVar[type[InlineRows]] = InlineRows

    @abstractmethod
    def batches(self, query: CompiledQuery, batch_size: int) -> Generator[pa.RecordBatch]:
        """Yield the result from the driver, in at least one batch. It runs within `calling`."""

    def inline_rows(self) -> InlineRows:
        """Return what writes rows into a statement, for unit tests, dry runs and slow loads."""
        return self.rows_type(self)

    def view_hazards(self, query: CompiledQuery) -> list[str]:
        """Name what in a query depends on the session's time zone or week start."""
        return list(query.zoned)

    def written_columns(self, target: Target, built: tuple[Column, ...]) -> tuple[Column, ...]:
        """Return the columns of a target just built from `built`, whose types it may convert."""
        return built

    def storable(self, select: str) -> str:
        """Return a SELECT with its columns in the types that a table would give them."""
        return select

    def in_stored_form(self, spec: TableSpec, stored: tuple[Column, ...]) -> TableSpec:
        """Convert the columns of rows that will join a table, if that loses nothing."""
        return spec

    def pruned_key(
        self, spec: TableSpec, key: MergeKey, rows: str, gone: str, latest: str
    ) -> MergeKey:
        """Return a key with which `merge_rows` finds the same stored rows at less cost.

        `latest` is the condition that a row lies at or after the run's start.
        """
        return key

    def read_through(self, select: str, columns: tuple[Column, ...]) -> None:
        """Compute every value of a SELECT and keep none, to see whether one fails."""
        counts = (f"COUNT({RESULT}.{self.quote(column.name)})" for column in columns)
        self.execute(select_from(select, ", ".join(counts)))

    def select(self, query: CompiledQuery) -> CompiledQuery:
        """Return the query with the types that Malloy gives it, or refuse its columns' names."""
        return self._select(query)[0]

    def select_with_columns(self, query: CompiledQuery) -> tuple[str, tuple[Column, ...]]:
        """Return the SQL that `select` gives, and its columns."""
        query, columns = self._select(query)
        sql = query.sql.strip()
        return sql, columns or self.result_columns(sql)

    def _select(self, query: CompiledQuery) -> tuple[CompiledQuery, tuple[Column, ...]]:
        """Return the typed query, with its columns if they had to be read."""
        for field in self._by_key(query).values():
            self.check_name(field.name)
        if not any(map(self.may_need_cast, query.fields)):
            return query, ()
        columns = self.result_columns(query.sql.strip())
        casts = {
            self.quote(column.name): field
            and self.may_need_cast(field)
            and self.cast(field, column)
            for column, field in self.with_fields(query, columns)
        }
        if not any(casts.values()):
            return query, columns
        listed = (f"{cast} AS {name}" if cast else name for name, cast in casts.items())
        return self.wrapped(query, ", ".join(listed)), ()

    def sample(
        self,
        query: CompiledQuery,
        limit: int,
        total: int | None = None,
        known: tuple[Column, ...] = (),
    ) -> Sample:
        """Run the query once, for its first rows in order and, without `total`, its size.

        `known` is its columns, if the caller has them.
        """
        if limit == 0 or total == 0:
            if total is None:
                [(total,)] = self.execute(select_from(query.sql, "COUNT(*)"))
            return Sample((), total)
        columns = self.with_fields(query, known)
        values = [self.shorten(column, field) for column, field in columns]
        if total is None:
            values.append("COUNT(*) OVER ()")
        listed = ", ".join(f"{value} AS sampled_{index}" for index, value in enumerate(values))
        rows = self.execute(f"{self.wrapped(query, listed).sql}\nLIMIT {limit:d}")
        if total is None:
            total = int(rows[0][-1]) if rows else 0
        decoded = (
            {
                field.name if field else column.name: shortened(self.decode(value, column, field))
                for (column, field), value in zip(columns, row, strict=False)
            }
            for row in rows
        )
        return Sample(tuple(decoded), total)

    def sample_table(
        self,
        target: Target,
        query: CompiledQuery,
        limit: int,
        total: int | None = None,
        built: tuple[Column, ...] = (),
    ) -> Sample:
        """Return the first rows of the table or view that holds all of a query's result.

        `built` is its columns, if a build has just reported them.
        """
        sql = f"SELECT * FROM {self.relation(target)} AS {RESULT}"
        stored = msgspec.structs.replace(query, sql=sql)
        return self.sample(stored, limit, total, built)

    def fetch(self, query: CompiledQuery) -> pa.Table:
        """Return the whole result."""
        import pyarrow as pa

        # A number in a JSON nest may prove to have a fraction only in a later batch.
        parts = [pa.Table.from_batches([batch]) for batch in self.stream(query, _FETCH_ROWS)]
        alike = all(part.schema == parts[0].schema for part in parts)
        return pa.concat_tables(parts, promote_options="none" if alike else "permissive")

    def stream(self, query: CompiledQuery, batch_size: int) -> Generator[pa.RecordBatch]:
        """Yield the result in bounded memory. An empty result is one empty batch."""
        from dagster_malloy_warehouses.adapter.frames import for_polars

        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        with closing(self.batches(query, batch_size)) as batches:
            while True:
                with self.calling(query.sql):
                    batch = next(batches, None)
                if batch is None:
                    return
                yield for_polars(batch)

    def with_fields(
        self, query: CompiledQuery, known: tuple[Column, ...] = ()
    ) -> list[tuple[Column, Field | None]]:
        """Return each column of the result, beside what Malloy knows of it."""
        fields, columns = self._by_key(query), known or self.result_columns(query.sql)
        return [(column, fields.get(self.column_key(column.name))) for column in columns]

    def _by_key(self, query: CompiledQuery) -> dict[str, Field]:
        fields: dict[str, Field] = {}
        for field in query.fields:
            if (first := fields.setdefault(self.column_key(field.name), field)) is not field:
                raise DatabaseError(
                    f'The columns "{first.name}" and "{field.name}" differ only in case, which '
                    f"{self.kind} ignores. Rename one."
                )
        return fields

    def _load_type(self, type_: pa.DataType) -> str | None:
        """Return the type of a column that holds such values exactly, or None if there is none."""
        import pyarrow as pa

        if pa.types.is_decimal(type_):
            return self.load_types["decimal"].format(precision=type_.precision, scale=type_.scale)
        return self.text_type if pa.types.is_string(type_) else self.load_types.get(str(type_))

    def load_columns(self, schema: pa.Schema) -> tuple[Column, ...]:
        """Return the columns of a table for such batches, or refuse one by its name."""
        columns = []
        for field in schema:
            self.check_name(field.name)
            if (type_ := self._load_type(field.type)) is None:
                raise DatabaseError(
                    f'The column "{field.name}" has the type {field.type}, which cannot be loaded '
                    f"into {self.kind}. Leave it out, cast it to a string, or load a nest's rows "
                    "as a table of their own."
                )
            columns.append(Column(field.name, type_))
        return tuple(columns)

    def load_table(self, target: Target, columns: Sequence[Column]) -> AbstractContextManager[str]:
        """Hold an empty staging table for the block, and yield its name."""
        return self.staged(target, f"{self.nulls(columns)} LIMIT 0")

    def load_rows(
        self, relation: str, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]
    ) -> None:
        """Append the batches to a table, holding one at a time. Their iterator may raise.

        The default is INSERT … VALUES, which is slow.
        """
        names, writer = self.listed(columns), self.inline_rows()
        for batch in batches:
            for start in range(0, batch.num_rows, _ROWS_PER_INSERT):
                arrays = batch.slice(start, _ROWS_PER_INSERT).columns
                cells = (
                    [writer.value(value, column) for value in array.to_pylist()]
                    for column, array in zip(columns, arrays, strict=True)
                )
                rows = ",\n".join(f"({', '.join(row)})" for row in zip(*cells, strict=True))
                self.execute(f"INSERT INTO {relation} ({names}) VALUES\n{rows}")
