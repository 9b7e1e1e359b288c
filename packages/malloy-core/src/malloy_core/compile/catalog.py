"""What the compiler asks of the databases behind a project's connection names."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol

from malloy_core.compile.types import Column


class Catalog(Protocol):
    """Each method takes a connection's name first. Failures are `DatabaseError`s."""

    def dialect(self, connection: str) -> str: ...
    def describe_table(self, connection: str, path: str) -> tuple[Column, ...]: ...
    def describe_query(self, connection: str, sql: str) -> tuple[Column, ...]: ...
    def fetch_anew(self, connection: str, sql: str) -> Sequence[Any]:
        """Return the first row of a query."""

    def fetch_row(self, connection: str, sql: str) -> Sequence[Any]:
        """Return the one row that tells what is in a data file. It may be kept as a schema is."""
        return self.fetch_anew(connection, sql)

    def describe_ahead(self, connection: str, paths: Iterable[str]) -> None:
        """Read at once, if the database can, the schemas that will be asked for next."""
        return

    def may_vary(self, connection: str, paths: Collection[str], functions: Collection[str]) -> bool:
        """Tell whether one of these tables or functions could give other values if read again."""
        return True
