"""Every column that a definition uses, and how."""

from typing import Literal, NamedTuple

from msgspec import Struct

How = Literal["value", "filter", "join", "grouping", "count", "rows", "unknown"]
"""`count` counts a table's rows, `rows` reads them, and `unknown` may use any of its columns.
Those three name no column."""


class Use(NamedTuple):
    how: How
    table: str
    """The table or file, as the model names it. Empty for a `definition`, or if it is unknown."""
    connection: str = ""
    definition: str = ""
    """The id of the stored model whose column it is, or of the source or query that defines it."""
    column: str = ""

    def serving(self, how: How) -> "Use":
        """Return the use of the same column, where its value serves to filter, join or group."""
        return self._replace(how=how) if self.how == "value" else self


class Uses(Struct, frozen=True):
    fields: dict[str, tuple[Use, ...]] = {}
    """By each column of a query's result; or each field, join and view of a source."""
    rows: tuple[Use, ...] = ()
    """What decides which rows there are."""
    named: tuple[Use, ...] = ()
    """What its text names though nothing depends on it, such as a column that it then drops."""
    columns: dict[str, str] = {}
    """The name, in the table beneath, of each of a source's plain columns."""
