"""What the placeholders in compiled SQL stand for, in one run and environment."""

from dataclasses import dataclass, field
from typing import Protocol

from malloy_core.compile.catalog import Catalog
from malloy_core.compile.files.file_scans import FileScan
from malloy_core.compile.givens import Givens
from malloy_core.compile.placeholders import Placeholder, substitute
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError
from malloy_core.project.graph import Node
from malloy_core.project.manifest import TableRead
from malloy_core.project.table_names import parse_table_name, quote_file


class Workspace(Protocol):
    """What linking needs to know beyond the manifest."""

    def text(self, file: str) -> str: ...
    def flags(self, file: str) -> tuple[str, ...]: ...
    def dialect(self, connection: str) -> str: ...
    def find_file(self, model: str, connection: str, path: str) -> str: ...


class Stored(Protocol):
    """The definitions whose rows are read from a table, rather than computed again."""

    def __contains__(self, node: Node, /) -> bool: ...
    def __getitem__(self, node: Node, /) -> str:
        """Return the rows, as SQL fit for a FROM clause, with no alias."""

    def get(self, read: TableRead, /) -> str | None:
        """Return rows, in the same form, to read in place of a table or data file, if any.

        It is asked about each `table(…)`, and each name in a SQL block, that the SQL reads.
        """


def local_file(read: TableRead, dialect: str) -> str | None:
    """Return the path, as typed, if a read is of a data file on this machine."""
    table = parse_table_name(read.path, dialect)
    return table.file if table.is_local_file else None


@dataclass
class Bindings:
    """Placeholders, and all that decides their values."""

    workspace: Workspace
    stored: Stored
    givens: Givens
    databases: Catalog | None = None
    """Without them, DuckDB's defaults read data files."""
    amends_files: bool = True
    """Whether to read data files with `Scan.sql`, and not `Scan.before`."""
    amended_files: set[str] = field(default_factory=set)
    """Each `Scan.before` of what has been bound."""
    placeholders: dict[str, Placeholder] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    """By id, the definitions that the placeholders refer to."""
    _scans: dict[tuple[Placeholder, str], str | None] = field(default_factory=dict)

    def text_of(self, node: Node) -> str:
        """Return the text that a definition's spans are in."""
        return node.written.code if node.written else self.workspace.text(node.file)

    def flags_of(self, node: Node) -> tuple[str, ...]:
        return node.written.flags if node.written else self.workspace.flags(node.file)

    def describe(self, connection: str, sql: str) -> tuple[Column, ...]:
        """Return the columns of a SELECT that has no placeholders left."""
        assert self.databases is not None
        return self.databases.describe_query(connection, sql)

    def bind(self, sql: str) -> str:
        """Put in what the placeholders stand for."""
        return substitute(sql, self.placeholders, self.value_of)

    def value_of(self, placeholder: Placeholder, enclosed: str) -> str | None:
        """Return the SQL for a placeholder, or None to keep the text that it encloses."""
        node, kind = self.nodes[placeholder.definition], placeholder.kind
        if kind == "stored":
            return self.stored[node]
        if kind == "value":
            return self.givens.text_for(node)
        if kind == "given":
            return None
        read = self.read_of(placeholder)
        if kind == "file":
            return quote_file(self.find_file(placeholder))
        rows = self.stored.get(read)
        if rows and read.in_sql and (read.listed or read.whole is None):
            raise DatabaseError(
                f"{read.path} ({node.file}:{read.line}) cannot be redirected to other rows. Read "
                "it on its own, not in a list of files. If you ship a manifest, build it again."
            )
        if kind == "qualifier":
            return "" if rows else None
        if not rows and (placeholder, enclosed) not in self._scans:
            self._scans[placeholder, enclosed] = self._scan(placeholder, enclosed)
        rows = rows or self._scans[placeholder, enclosed]
        if rows and read.in_sql:
            return f" {rows} AS {read.alias} " if read.alias else f" {rows} "
        return rows

    def _scan(self, placeholder: Placeholder, enclosed: str) -> str | None:
        read = self.read_of(placeholder)
        table = parse_table_name(read.path, self.workspace.dialect(read.connection))
        if not (self.databases and table.file) or (read.in_sql and read.whole is None):
            return None
        location = self.find_file(placeholder) if table.is_local_file else None
        file = FileScan(table.file, location, self.databases, read.connection, read.listed)
        scan = file.scan(self.bind(enclosed).strip())
        if scan.before:
            self.amended_files.add(scan.before)
        return scan.sql if self.amends_files else scan.before or scan.sql

    def read_of(self, placeholder: Placeholder) -> TableRead:
        return self.nodes[placeholder.definition].definition.tables[placeholder.index]

    def find_file(self, placeholder: Placeholder) -> str:
        """Return the absolute path, or glob, of the data file that a placeholder reads."""
        read = self.read_of(placeholder)
        path = parse_table_name(read.path).file or read.path
        model = self.nodes[placeholder.definition].file
        return self.workspace.find_file(model, read.connection, path)

    def as_typed(self, text: str, *, keep_stored: bool = False) -> str:
        """Return a text with the model's own words in place of the placeholders."""

        def words(placeholder: Placeholder, _: str) -> str | None:
            if placeholder.kind == "file":
                path = self.read_of(placeholder).path
                return quote_file(parse_table_name(path).file or path)
            alone = placeholder.kind == "value" or (
                placeholder.kind == "stored" and not keep_stored
            )
            return self.nodes[placeholder.definition].name if alone else None

        return substitute(text, self.placeholders, words)
