"""Opens DuckDB, and runs statements so that they can be stopped."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import duckdb
from msgspec import Struct

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.duckdb.attachments import attachments, prepare, shared_name
from dagster_malloy_warehouses.duckdb.instances import opened
from dagster_malloy_warehouses.duckdb.syntax import (
    DuckDBRows,
    DuckDBSyntax,
    described,
    exported,
    with_floats,
)
from dagster_malloy_warehouses.settings import duckdb_file
from dagster_malloy_warehouses.syntax import RESULT, select_from
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError

if TYPE_CHECKING:
    import pyarrow as pa
_Result = TypeVar("_Result")
_KNOWN_RESOURCES = ("dagster_duckdb.", f"{__package__}.")
POLL_SECONDS = 0.05
_kept_open: dict[str, ExitStack] = {}
_VIEW = "dagster_malloy_batch"


class _Loan(Struct):
    """A batch that can be taken back. DuckDB holds what was registered until the commit."""

    batch: pa.RecordBatch

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.batch.__arrow_c_stream__(requested_schema)


def _has_second_statement(sql: str) -> bool:
    tokens, text = duckdb.tokenize(sql) if ";" in sql else [], sql.encode()
    starts = bytes(text[at] for at, kind in tokens if kind != duckdb.token_type.comment)
    return b";" in starts.rstrip(b";")


class DuckDBConnection(DuckDBSyntax, Adapter):
    """Holds the connection and what is known of its session, and moves rows as Arrow."""

    driver_errors = (duckdb.Error,)
    loads_in_place = True
    rows_type = DuckDBRows

    def __init__(self, resource: Any) -> None:
        super().__init__(resource)
        self._attached = attachments(resource)
        self._catalog = ""
        self._catalogs: dict[str, str] = {}
        """The type of each attached database."""

    def connect(self, stack: ExitStack) -> duckdb.DuckDBPyConnection:
        for attempt in count():
            try:
                connection = self._open(stack)
                break
            except duckdb.IOException as error:
                if not any(sign in str(error) for sign in ("Conflicting lock", "already open in")):
                    raise
                file = re.search(r'file "(.+?)"', str(error))
            if not attempt:
                locked = file[1] if file else self.lock_order
                self.on_wait(f"Waiting for another process to close {locked}.")
            self.pause(POLL_SECONDS)
        self._worker = stack.enter_context(ThreadPoolExecutor(1, "duckdb"))
        connection.execute("SET SESSION TimeZone = 'UTC'")
        self.read_session(connection)
        return connection

    def read_session(self, connection: duckdb.DuckDBPyConnection) -> None:
        [(self._catalog, schema, catalogs)] = connection.execute(
            "SELECT current_database(), current_schema(), list([database_name, type])"
            " FROM duckdb_databases()"
        ).fetchall()
        self._catalogs = {self.column_key(name): kind for name, kind in catalogs}
        self.session_database, self.session_schema = self._catalog, schema
        self.known_schemas = {self.quote(schema)}
        name = re.escape(self._catalog)
        self._two_part_name = re.compile(rf'(?i)(?<![\w."])"?{name}"?\.("[^"]+"|\w+\b)(?!\.)')

    @property
    def lock_order(self) -> str | None:
        file = duckdb_file(str(getattr(self.resource, "database", "")))
        return file and str(Path(file).expanduser().resolve())

    def keep_open(self) -> None:
        """Keep the database open for as long as the process lives.

        After a failed commit, DuckLake never lets go of it, and once its last connection is closed,
        the next one waits for ever for it to shut down.
        """
        name = shared_name(str(getattr(self.resource, "database", "")), self._attached)
        if name not in _kept_open:
            self._open(_kept_open.setdefault(name, ExitStack()))

    def _open(self, stack: ExitStack) -> duckdb.DuckDBPyConnection:
        connection: duckdb.DuckDBPyConnection
        opener = getattr(self.resource, "get_connection", None)
        if opener is None or opener.__module__.startswith(_KNOWN_RESOURCES):
            # The resource's own wait for the file cannot be cancelled, and gives up. The config
            # must equal its and the IO manager's, or DuckDB refuses them while we are connected.
            config = {"custom_user_agent": "dagster", **self.resource.connection_config}
            database = shared_name(self.resource.database, self._attached)
            with ExitStack() as opening:  # Hold no file while waiting for an attached one.
                connection = opening.enter_context(opened(database, config, self.lock_order))
                prepare(connection, self.resource)
                stack.push(opening.pop_all())
        else:
            connection = stack.enter_context(opener())
            stack.callback(connection.close)
        return connection

    def message(self, error: Exception) -> str:
        message = super().message(error)
        for each in self._attached:
            message = each.hidden_in(message)
        return message

    def run(self, sql: str) -> list[tuple[Any, ...]]:
        connection: duckdb.DuckDBPyConnection = self.connection
        sql = self._unambiguous(sql)
        try:
            return self._stoppably(lambda: connection.execute(sql).fetchall())
        except duckdb.TransactionException as error:
            if "cannot rollback - no transaction is active" not in str(error):
                raise
            return []  # A failed COMMIT has rolled back. To disconnect would lose the staged rows.

    def _unambiguous(self, sql: str) -> str:
        """Spell out `marts.t`, which DuckDB refuses if both the file and a schema are `marts`."""
        may_name_it = self._catalog.lower() in sql.lower() and self._two_part_name.search(sql)
        if not (may_name_it and self._has_own_schema(self._catalog)):
            return sql
        from dagster_malloy_warehouses.duckdb.names import with_full_names

        return with_full_names(self, sql)

    def _has_own_schema(self, name: str) -> bool:
        here = "duckdb_schemas() WHERE database_name = current_database()"
        return bool(self.count(f"{here} AND lower(schema_name) = lower({self.literal(name)})"))

    def _stoppably(self, work: Callable[[], _Result]) -> _Result:
        """Leave the main thread free for signals: DuckDB would finish its statement first."""
        if threading.current_thread() is not threading.main_thread():
            return work()
        running = self._worker.submit(work)
        try:
            return running.result()
        finally:
            while not running.done():
                self.interrupt(self.connection)
                wait([running], POLL_SECONDS)

    def interrupt(self, connection: duckdb.DuckDBPyConnection) -> None:
        connection.interrupt()

    def is_missing(self, error: Exception) -> bool:
        signs = ("Table with name", "No files found that match", 'Binder Error: Catalog "')
        return any(sign in str(error).partition("\n")[0] for sign in signs)

    def describe_query(self, sql: str) -> tuple[Column, ...]:
        if _has_second_statement(sql):  # DuckDB would describe the first, and run the others.
            raise DatabaseError("This SQL has several statements. Leave only one query.")
        return tuple(Column(name, type) for name, type, *_ in self.execute(f"DESCRIBE {sql}"))

    def result_columns(self, sql: str) -> tuple[Column, ...]:
        # A third of the cost of DESCRIBE. The driver runs at once a query with side effects, such
        # as `nextval`, unless it has no rows.
        with self.calling(sql):
            connection, select = self.connection, self._unambiguous(f"{select_from(sql)} LIMIT 0")
            result = self._stoppably(lambda: connection.sql(select))
            return tuple(map(Column, result.columns, map(str, result.types)))

    def members(self, column: Column) -> dict[str, Column]:
        if not column.fields:  # An array's length is part of its type, so it counts as one value.
            column = described(column.name, self.connection.sqltype(column.type), ["list"])
        return super().members(column)

    def rounded(self, column: Column, value: str) -> str:
        return with_floats(self, value, self.connection.sqltype(column.type), self.significant)

    def read_through(self, select: str, columns: tuple[Column, ...]) -> None:
        # DuckDB would count a value that cannot be null without computing it.
        hashes = (f"MAX(hash({RESULT}.{self.quote(column.name)}))" for column in columns)
        self.execute(select_from(select, ", ".join(hashes)))

    def batches(self, query: CompiledQuery, batch_size: int) -> Generator[pa.RecordBatch]:
        import pyarrow as pa

        from dagster_malloy_warehouses.adapter.frames import empty

        result = self.connection.sql(self.labelled(self._unambiguous(query.sql)))
        names = list(map(self.quote, result.columns))
        values = [exported(self, *column) for column in zip(names, result.types, strict=True)]
        if values != names:
            wrapped = self.wrapped(query, ", ".join(map("{} AS {}".format, values, names)))
            result = self.connection.sql(self.labelled(self._unambiguous(wrapped.sql)))
        with closing(self._stoppably(lambda: result.to_arrow_reader(batch_size))) as reader:
            try:
                batches = iter(lambda: self._stoppably(lambda: next(reader, None)), None)
                yield next(batches, empty(reader.schema))
                yield from batches
            except (OSError, pa.ArrowException) as error:  # How Arrow passes on DuckDB's errors.
                raise duckdb.Error(str(error)) from None

    def _load_type(self, type_: pa.DataType) -> str:
        import pyarrow as pa

        with self.calling():
            return str(self.connection.from_arrow(pa.table({"value": pa.nulls(0, type_)})).types[0])

    def load_rows(
        self, relation: str, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]
    ) -> None:
        for batch in batches:
            loan = _Loan(batch)
            with self.calling():
                self.connection.register(_VIEW, loan)
            self.execute(f"INSERT INTO {relation} ({self.listed(columns)}) SELECT * FROM {_VIEW}")
            with self.calling():
                self.connection.unregister(_VIEW)
            del loan.batch
