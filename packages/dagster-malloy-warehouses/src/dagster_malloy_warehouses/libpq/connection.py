"""A connection to Postgres or Redshift, through psycopg."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import psycopg
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import Loader
from psycopg.types.json import set_json_loads

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.adapter.values import load_json
from dagster_malloy_warehouses.relations import Target
from dagster_malloy_warehouses.syntax import select_from
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError

# A NAT gateway forgets a connection that is silent for minutes, and a long query then hangs.
_DEFAULTS = {"connect_timeout": 30, "keepalives_idle": 60}
_TIMES = ("date", "time", "timetz", "timestamp", "timestamptz", "interval")


class _OrText(Loader):
    """Gives text for what Python has no equal for, such as `infinity`, `24:00:00` or `1 mon`."""

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        standard = psycopg.adapters.get_loader(oid, self.format)
        assert standard is not None
        self._load = standard(oid, context).load

    def load(self, data: Buffer) -> Any:
        text = bytes(data)
        if b"mon" in text or b"year" in text:  # psycopg would take a month for 30 days.
            return text.decode()
        try:
            return self._load(text)
        except psycopg.DataError:
            return text.decode()


class LibpqConnection(Adapter):
    """Runs statements, and describes their results."""

    driver_errors = (psycopg.Error,)
    folds_names = "lower"
    session_settings: ClassVar[tuple[str, ...]] = ("SET timezone TO 'UTC'",)

    def __init__(self, resource: Any) -> None:
        super().__init__(resource)
        self._password: str | None = None
        self._stages = 0
        self.sqlstate: str | None = None
        """The code of the last error."""
        self._types: dict[tuple[int, int], tuple[str, str, int]] = {}

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return libpq's connection settings."""

    def connect(self, stack: ExitStack) -> psycopg.Connection[Any]:
        # Redshift's default encoding has a name that psycopg does not know.
        settings = {**_DEFAULTS, **self.settings(), "client_encoding": "utf8"}
        self._password = settings.get("password")
        connection = psycopg.connect(**settings, autocommit=True, prepare_threshold=None)
        stack.callback(connection.close)
        set_json_loads(load_json, connection)
        for name in _TIMES:
            connection.adapters.register_loader(name, _OrText)
        connection.execute("; ".join(self.session_settings))
        self.read_session(connection)
        return connection

    def read_session(self, connection: psycopg.Connection[Any]) -> None:
        self.known_schemas, self.session_database = set(), connection.info.dbname
        self.session_schema = connection.execute("SELECT current_schema()").fetchall()[0][0]

    def run(self, sql: str) -> list[tuple[Any, ...]]:
        cursor = self._send(sql)
        self.changed_rows = cursor.rowcount
        return cursor.fetchall() if cursor.description is not None else []

    def _send(self, sql: str, alone: bool = False) -> psycopg.Cursor[Any]:
        """With `alone`, the server refuses several statements, as it does for any binary result."""
        self._drop_if_dead()
        connection: psycopg.Connection[Any] = self.connection
        with self.stopping_on_error():
            # Without parameters, psycopg leaves each % alone.
            cursor = connection.execute(sql, binary=alone)
        while cursor.nextset():  # Of several statements, the last gives the result.
            pass
        return cursor

    @contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        """Leave no statement running, and no dead connection, if the block fails."""
        connection: psycopg.Connection[Any] = self.connection
        try:
            yield
        except BaseException:
            # psycopg cancels on KeyboardInterrupt, but not on Dagster's interrupt.
            if connection.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                self.interrupt(connection)
                self.close()
            elif connection.closed:
                self.close()
            raise

    def _drop_if_dead(self) -> None:
        """Forget a connection that the server has closed, unless work would be lost with it."""
        pgconn = self.connection.pgconn
        if self._stages or pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            return
        try:
            pgconn.consume_input()  # This reads the server's reason, without waiting,
            pgconn.consume_input()  # and this the end of the stream.
        except psycopg.OperationalError:
            self.close()

    @contextmanager
    def staged(self, target: Target, select: str) -> Iterator[str]:
        with super().staged(target, select) as stage:
            self._stages += 1
            try:
                yield stage
            finally:
                self._stages -= 1

    def interrupt(self, connection: psycopg.Connection[Any]) -> None:
        connection.cancel_safe(timeout=5)

    def translate(self, error: Exception, sql: str = "") -> DatabaseError:
        self.sqlstate = getattr(error, "sqlstate", None)
        return super().translate(error, sql)

    def is_missing(self, error: Exception) -> bool:
        return isinstance(error, psycopg.errors.UndefinedTable | psycopg.errors.InvalidSchemaName)

    def secrets(self) -> Sequence[str | None]:
        return [self._password]

    def message(self, error: Exception) -> str:
        # The server's hint for a blocked drop is CASCADE, which would drop the user's views.
        lines = super().message(error).splitlines()
        return "\n".join(n for n in lines if not (n.startswith("HINT:") and "CASCADE" in n))

    def describe_query(self, sql: str) -> tuple[Column, ...]:
        with self.calling(sql):
            result = self.describe_result(sql)
        names = [(result.fname(index) or b"").decode() for index in range(result.nfields)]
        types = [(result.ftype(index), result.fmod(index)) for index in range(result.nfields)]
        for type_ in set(types) - self._types.keys():
            self._types[type_] = self._describe_type(*type_)
        return tuple(Column(n, *self._types[type_]) for n, type_ in zip(names, types, strict=True))

    def describe_result(self, sql: str) -> psycopg.pq.abc.PGresult:
        """Return a result with a SELECT's columns and no rows. It runs within `calling`."""
        # After a stray `)`, a semicolon would begin another statement.
        result = self._send(self.labelled(f"{select_from(sql)} LIMIT 0"), ";" in sql).pgresult
        assert result is not None
        return result

    def _describe_type(self, oid: int, modifier: int) -> tuple[str, str, int]:
        [(full, bare, kind, base, element)] = self.execute(
            f"SELECT format_type(oid, {modifier}), format_type(oid, NULL), typtype, typbasetype,"
            f" typelem FROM pg_catalog.pg_type WHERE oid = {oid}"
        )
        if bare.endswith("[]"):
            return full, self._describe_type(element, -1)[1], 1
        if kind == "d":  # A domain within an array. The server resolves the others.
            return full, *self._describe_type(base, -1)[1:]
        return full, "text" if kind == "e" or bare == "citext" else bare, 0

    def describe_table(self, path: str) -> tuple[Column, ...]:
        # The server would cut a long name, and could then find another table.
        for part in () if "(" in path else path.split("."):
            if name := part.replace('""', "_").strip('"'):
                self.check_name(name)
        return super().describe_table(path)
