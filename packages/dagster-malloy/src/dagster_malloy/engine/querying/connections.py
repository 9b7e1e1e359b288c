"""The databases behind a project's connection names, and the schemas read from them."""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from dagster_malloy.engine.querying.configured import configured_settings, setup_sql
from dagster_malloy.engine.querying.memo import Memo
from dagster_malloy_warehouses import Adapter, adapter_for, adapter_type
from dagster_malloy_warehouses.settings import allows_threads
from malloy_core.compile.catalog import Catalog
from malloy_core.compile.types import Column
from malloy_core.config import Config
from malloy_core.errors import ConfigError, DatabaseError

Columns = tuple[Column, ...]


class Connections(Catalog):
    """Gives each thread its own adapter on each database. It is the compiler's catalog."""

    def __init__(self, databases: Mapping[str, object], config: Config) -> None:
        """`databases` has, by connection name, anything that `adapter_for` takes."""
        self._resources, self.config = dict(databases), config
        self.on_wait: Callable[[str | None, str], None] | None = None
        """Told, on the waiting thread, which asset waits, and for which lock or file."""
        self._configured: set[str] = set()
        self._adapters: dict[tuple[int, int], Adapter] = {}
        self._labels = threading.local()
        self._schemas = Memo()
        self._lock = threading.Lock()
        self._cancelled = False

    def is_reachable(self, connection: str) -> bool:
        """Whether we can run SQL there ourselves."""
        if connection in self._resources or self.config.database(connection) == "duckdb":
            return True
        try:
            return bool(adapter_type(configured_settings(self.config, connection)))
        except ConfigError:  # `adapter` gives the reason to callers that cannot use malloy-cli.
            return False

    def adapter(self, connection: str) -> Adapter:
        with self._lock:
            if connection not in self._resources:
                self._resources[connection] = configured_settings(self.config, connection)
                self._configured.add(connection)
            resource = self._resources[connection]
        return self.adapter_on(
            resource, setup=connection if connection in self._configured else None
        )

    def adapter_on(self, resource: object, setup: str | None = None) -> Adapter:
        key = threading.get_ident(), id(resource)
        with self._lock:
            if self._cancelled:
                raise DatabaseError("The run was cancelled.")
            if is_new := key not in self._adapters:
                self._adapters[key] = adapter_for(resource)
            adapter = self._adapters[key]
        if is_new and (report := self.on_wait):
            adapter.on_wait = lambda reason: report(adapter.labels.get("asset"), reason)
        adapter.labels = getattr(self._labels, "value", {})
        if is_new and setup and (sql := setup_sql(self.config, setup)):
            _ = adapter.connection  # A failure to connect is not the statement's.
            try:
                adapter.set_up(sql)
            except DatabaseError as error:
                self.release(setup)
                # The rest of the message quotes the SQL, which may create a secret.
                how = ". Run it in the database"
                if adapter.kind == "duckdb":
                    how = f" with a {str(error).partition(':')[0]}. Run it in DuckDB"
                raise ConfigError(
                    f'{self.config.path}: "setupSQL" of the connection "{setup}" failed{how} to '
                    "see why."
                ) from None
        return adapter

    def allows_threads(self) -> bool:
        """Whether every database does. A DuckDB's `setupSQL` cannot run twice."""
        embedded = (
            entry
            for name, entry in self.config.connections.items()
            if name not in self._resources and self.config.database(name) == "duckdb"
        )
        has_setup = any("setupSQL" in entry for entry in embedded)
        return not has_setup and all(map(allows_threads, self._resources.values()))

    def open_in_order(self, connections: Iterable[str]) -> None:
        """Open database files in one fixed order, so that two runs cannot wait for each other."""
        adapters = {self.adapter(name) for name in connections if self.is_reachable(name)}
        locking = [adapter for adapter in adapters if adapter.lock_order]
        if len(locking) > 1:
            for adapter in sorted(locking, key=lambda adapter: adapter.lock_order or ""):
                _ = adapter.connection

    def label(self, labels: Mapping[str, str]) -> None:
        """Have this thread's statements carry these labels from now on."""
        self._labels.value = labels

    def dialect(self, connection: str) -> str:
        return self.adapter(connection).dialect

    def describe_table(self, connection: str, path: str) -> Columns:
        describe = partial(self.adapter(connection).describe_table, path)
        return self._schemas.once(("table", connection, path), describe)

    def describe_ahead(self, connection: str, paths: Iterable[str]) -> None:
        known = self._schemas.known
        unknown = [p for p in dict.fromkeys(paths) if ("table", connection, p) not in known]
        if len(unknown) > 1:
            for path, columns in self.adapter(connection).describe_together(unknown).items():
                known.setdefault(("table", connection, path), columns)

    def describe_query(self, connection: str, sql: str) -> Columns:
        describe = partial(self.adapter(connection).describe_query, sql)
        return self._schemas.once(("query", connection, sql), describe)

    def fetch_row(self, connection: str, sql: str) -> tuple[Any, ...]:
        return self._schemas.once(
            ("row", connection, sql), partial(self.fetch_anew, connection, sql)
        )

    def fetch_anew(self, connection: str, sql: str) -> tuple[Any, ...]:
        return tuple(self.adapter(connection).execute(sql)[0])

    def may_vary(self, connection: str, paths: Collection[str], functions: Collection[str]) -> bool:
        return self.adapter(connection).may_vary(paths, functions)

    def forget_schemas(self) -> None:
        """Drop every cached schema. Any name may be a view on a table whose columns changed."""
        self._schemas = Memo()  # A schema that is being read now goes with the old one.

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            adapters = list(self._adapters.values())
        for adapter in adapters:
            adapter.cancel()

    def release(self, connection: str) -> None:
        """Close this thread's connection, so that another program can open the database."""
        with self._lock:
            key = threading.get_ident(), id(self._resources.get(connection))
            adapter = self._adapters.pop(key, None)
        if adapter:
            adapter.close()

    def close(self) -> None:
        for adapter in self._adapters.values():
            adapter.close()
