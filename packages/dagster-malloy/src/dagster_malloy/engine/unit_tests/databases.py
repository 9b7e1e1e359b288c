"""Where tests run, and what a database knows of their inputs' columns."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.unit_tests.column_types import column_for
from dagster_malloy.engine.unit_tests.inputs import Input, InputFinder, ReadTable
from dagster_malloy_warehouses import Adapter, DuckDBSettings
from dagster_malloy_warehouses.inline_rows import JSON_TYPES
from malloy_core.cache import digest
from malloy_core.compile.catalog import Catalog
from malloy_core.compile.files.file_scans import FileScan
from malloy_core.compile.partial import last_stage, stored_select
from malloy_core.compile.types import Column
from malloy_core.errors import MissingTableError, ModelError
from malloy_core.project.graph import Node, edited
from malloy_core.project.table_names import quote_file

Columns = tuple[Column, ...]

_EMBEDDED = DuckDBSettings(":memory:", {"autoinstall_known_extensions": False})
_RELATION = re.compile("test_rows_[0-9a-f]{32}")


class Databases(Catalog):
    """Each connection's own database if it has one, and otherwise the embedded DuckDB.

    It is the compiler's catalog, in which the only tables are the tests' stand-ins.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._connections = context, context.runner.connections
        self.finder = InputFinder(context)
        self._is_live, self.live_columns = cache(self._find_is_live), cache(self._live_columns)
        self._stand_ins: dict[str, tuple[Columns, Callable[[bool], str]]] = {}
        self._described: dict[str, Columns] = {}

    def adapter(self, connection: str) -> Adapter:
        if self._is_live(connection):
            return self._connections.adapter(connection)
        return self._connections.adapter_on(_EMBEDDED)

    def dialect(self, connection: str) -> str:
        return self.adapter(connection).dialect

    def describe_table(self, connection: str, path: str) -> Columns:
        return self._stand_ins[path.strip()][0]

    def describe_query(self, connection: str, sql: str) -> Columns:
        if (sql := sql.strip()) not in self._described:
            empty = self.with_rows(sql, empty=True)
            self._described[sql] = self.adapter(connection).describe_query(empty)
        return self._described[sql]

    def fetch_anew(self, connection: str, sql: str) -> Sequence[object]:
        return self.adapter(connection).execute(sql)[0]

    def supply(self, meant: Input, columns: Columns, rows: list[dict[str, object]]) -> str:
        """Make rows stand in for an input, and return their name in compiled SQL.

        Tests whose inputs have the same columns get the same name, and so share their SQL.
        """
        name = f"test_rows_{digest(meant.id, columns)}"
        writer = self.adapter(meant.connection or "").inline_rows()
        self._stand_ins[name] = (
            columns,
            lambda empty: writer.relation(columns, [] if empty else rows),
        )
        self._described[stored_select(name)] = columns
        return name

    def with_rows(self, sql: str, *, empty: bool = False) -> str:
        """Return SQL with the rows of the current test in the place of its stand-ins' names."""
        return _RELATION.sub(lambda name: self._stand_ins[name[0]][1](empty), sql)

    def _find_is_live(self, connection: str) -> bool:
        is_live = self._connections.is_reachable(connection)
        # Opening a DuckDB file that no run has made yet would create it.
        file = is_live and self._connections.adapter(connection).lock_order
        return is_live and (not file or Path(file).exists())

    def _live_columns(self, meant: Input) -> Columns | None:
        """Return an input's columns as its database has them, or None if it does not."""
        if self._is_live(connection := meant.connection or ""):
            with suppress(MissingTableError):
                found = self._of_node(meant) if isinstance(meant, Node) else self._of_table(meant)
                return found and tuple(map(self.adapter(connection).inline_rows().expanded, found))
        return None

    def stated_names(self, meant: Input) -> list[str]:
        """Return an input's column names, if its model or its file tells them all, or else none."""
        if isinstance(meant, ReadTable):
            with suppress(MissingTableError):
                return [column.name for column in (meant.name.file and self._of_table(meant)) or ()]
            return []
        last, [shape, *_] = last_stage(meant, self._context.runner.compiler)
        if shape.sql:
            from malloy_core.project.sql_blocks import selected_names

            return selected_names(shape.sql)
        # A view that is defined within the query may hide another of its name.
        is_hidden = shape.result.view and "view:" in meant.definition.code
        return [] if is_hidden else list(last.columns or ())

    def _of_table(self, table: ReadTable) -> Columns | None:
        read, file, compiler = table.read, table.name.file, self._context.runner.compiler
        if file is None:
            return self._connections.describe_table(read.connection, read.path)
        if not table.name.is_local_file:  # A unit test fetches nothing from the network.
            return None
        location = compiler.find_file(table.reader.file, read.connection, file)
        text, edit = compiler.text(table.reader.file), (*read.span, quote_file(location))
        written = edited(text, [edit], read.whole or read.span)
        scan = FileScan(file, location, self, read.connection, read.listed).scan(written)
        return self.describe_query(read.connection, f"SELECT * FROM {scan.sql}")

    def _of_node(self, node: Node) -> Columns | None:
        """Return the columns that a definition gives today, or else those of its stored table."""
        connection = node.connection or ""
        reads = ((each, read) for each in node.closure() for read in each.definition.tables)
        computable = all(map(self._is_live, node.connections)) and node.origin == connection
        if computable and all(self.live_columns(self.finder.table(*read)) for read in reads):
            # A fault upstream is no fault of the query under test, which never computes it.
            with suppress(ModelError):
                return self._computed(node)
        model = self._context.graph.by_node.get(node.id)
        if not (model and self._context.resolver.read_from(model)):
            return None
        relation = self._context.resolver.current_rows(model)
        return self._connections.describe_query(connection, f"SELECT * FROM {relation} AS kept")

    def _computed(self, node: Node) -> Columns:
        runner = self._context.runner
        compiled = runner.compiler.compile(node, givens=runner.givens)
        query = BoundQuery(self.adapter(compiled.connection), compiled, compiled.sql).typed()
        fields, rows = {f.name: f for f in query.query.fields}, query.adapter.inline_rows()
        columns = []
        for column in query.columns():
            field = fields.get(column.name)
            # Where a nest is stored as JSON, only Malloy knows its members.
            if field and (field.fields or field.dimensions) and column.type.lower() in JSON_TYPES:
                shaped = column_for(field, rows)
                scalar = None if field.fields else shaped.type
                column = replace(shaped, type=column.type, scalar=scalar)
            columns.append(column)
        return tuple(columns)
