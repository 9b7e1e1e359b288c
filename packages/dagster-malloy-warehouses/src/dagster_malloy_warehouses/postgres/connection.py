"""A session on Postgres, from `PostgresSettings` or `PostgresResource`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

import psycopg

from dagster_malloy_warehouses.libpq.adapter import LibpqAdapter
from dagster_malloy_warehouses.postgres.syntax import PostgresSyntax
from malloy_core.compile.types import Column, CompiledQuery

if TYPE_CHECKING:
    import pyarrow as pa
HUGE_CHARACTERS = 20_000


def _set_if_known(setting: str) -> str:
    """Return a SET that is skipped before Postgres 14, or where the server's system lacks it."""
    unknown = "undefined_object OR invalid_parameter_value"
    return f"DO $$ BEGIN SET {setting}; EXCEPTION WHEN {unknown} THEN NULL; END $$"


class PostgresConnection(PostgresSyntax, LibpqAdapter):
    """Sets the session up, and moves rows with COPY."""

    loads_in_place = True
    session_settings = (
        *LibpqAdapter.session_settings,
        "SET standard_conforming_strings TO on",
        "SET datestyle TO ISO",
        "SET intervalstyle TO postgres",
        "SET cursor_tuple_fraction TO 1",
        # An older snapshot would hide the rows of the writer that we waited for.
        "SET default_transaction_isolation TO 'read committed'",
        "SET extra_float_digits TO 1",
        # Staged rows end with the session, which is idle while their checks are compiled.
        _set_if_known("idle_session_timeout TO 0"),
        # Or a killed run's statement goes on, and holds its locks.
        _set_if_known("client_connection_check_interval TO '1s'"),
    )
    _is_remade = False
    """Whether this transaction made or rewrote the target, whose rows can then be frozen."""

    def settings(self) -> dict[str, Any]:
        return {
            "fallback_application_name": "dagster-malloy",
            **self.resource.connection_settings(),
        }

    def _send(self, sql: str, alone: bool = False) -> psycopg.Cursor[Any]:
        # Compiling a union of a thousand partitions takes minutes, and cannot be cancelled.
        is_huge = len(sql) > HUGE_CHARACTERS and not alone
        return super()._send("SET LOCAL jit TO off; " * is_huge + sql, alone)

    def now(self) -> datetime:
        moment: datetime = self.execute("SELECT clock_timestamp()")[0][0]
        return moment

    @contextmanager
    def copying(self, sql: str) -> Iterator[psycopg.Copy]:
        """Run a COPY to or from us for the block."""
        with self.calling(sql), self.stopping_on_error(), self.connection.cursor() as cursor:
            with cursor.copy(self.labelled(sql)) as copy:
                yield copy
            self.changed_rows = cursor.rowcount

    def fetch(self, query: CompiledQuery) -> pa.Table:
        # Not for `stream`: the time that its reader takes would count towards statement_timeout.
        import pyarrow as pa

        from dagster_malloy_warehouses.libpq.arrow import Reader
        from dagster_malloy_warehouses.postgres.copying import text_batches

        if len(query.sql) > HUGE_CHARACTERS or not (reader := Reader(self, query)).takes_text:
            return super().fetch(query)
        with self.copying(f"COPY (\n{reader.sql}\n) TO STDOUT (FORMAT CSV)"):
            texts = text_batches(self.connection, reader.width)
            batches = [reader.batch_from_text(batch.columns) for batch in texts if batch.num_rows]
        reader.refuse_rounded_data()
        return pa.Table.from_batches(batches or [reader.batch([])])

    def load_rows(
        self, relation: str, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]
    ) -> None:
        from dagster_malloy_warehouses.postgres.copying import in_binary

        options = "FORMAT BINARY" + ", FREEZE" * self._is_remade
        with self.copying(
            f"COPY {relation} ({self.listed(columns)}) FROM STDIN ({options})"
        ) as copy:
            for data in in_binary(batches):
                self.pause(0)
                copy.write(data)
