"""What a database tells the compiler, and what the compiler hands back."""

from typing import Any, Literal

from msgspec import Struct

from malloy_core.compile.claims import Claim
from malloy_core.planner.rollups.stored import Aggregation, Routing


class Column(Struct, frozen=True, omit_defaults=True):
    """A column as its database describes it.

    For DuckDB, `type` alone is enough: Malloy parses it, lists and structs included.
    """

    name: str
    type: str
    """The database's own name for the type, in full, as users should see it."""
    scalar: str | None = None
    """What Malloy's type mapper is given, if not `type`. For an array, that of its elements."""
    dimensions: int = 0
    """How many arrays deep the scalar or record lies."""
    fields: "tuple[Column, ...]" = ()
    """The members, if it is a record."""


class Origin(Struct, frozen=True):
    """A stored column that a field is computed from."""

    table: str
    """The table or file, as the model names it. Empty for a `definition`."""
    column: str
    connection: str = ""
    definition: str = ""
    """Set if the table is what this definition of the project stored."""


class Grain(Struct, frozen=True):
    """The period that a date or timestamp is truncated to."""

    unit: Literal["second", "minute", "hour", "day", "week", "month", "quarter", "year"]
    zone: str | None = None
    """The time zone in which the period starts. None if it was truncated from a plain date."""


class Field(Struct, frozen=True, omit_defaults=True):
    """A field of a source or of a query's result, as Malloy sees it."""

    name: str
    type: str
    """Malloy's type: string, number, boolean, date, timestamp, timestamptz, json, sql native or
    record. For an array, that of its elements; a nest is a record with one dimension."""
    dimensions: int = 0
    fields: "tuple[Field, ...]" = ()
    ordered_by: tuple[str, ...] = ()
    """For a nest, the columns of its `order_by:`."""
    number_type: Literal["integer", "bigint", "decimal", "float"] | None = None
    scale: int | None = None
    """For a decimal, its digits after the point, if they are fixed."""
    timeframe: str | None = None
    """The unit that a date or timestamp is truncated to, such as `month`."""
    grain: Grain | None = None
    """Set if it is a truncation, or a timestamp cast to a date, in this query or beneath it."""
    measure: bool = False
    computed: bool = False
    """The query itself computes it, rather than passing on a column or dimension of its input."""
    aggregated: bool = False
    """It comes from an aggregate, in this query or in one beneath it that is not stored."""
    divided: bool = False
    """A quotient or an average went into it, so its last digits may be rounded."""
    doc: str = ""
    tags: dict[str, Any] = {}
    """Rendering tags. `# currency` is `{"currency": True}`, `# label="A"` is `{"label": "A"}`, and
    `# bar_chart { x=a }` is `{"bar_chart": {"x": "a"}}`. A value beside properties is under "="."""
    origins: tuple[Origin, ...] = ()
    """Those behind a SQL block are left out, unless the compiler or a watermark asks for them."""
    database_type: str | None = None
    """For a source's field that is a column of its table, the database's name for the type."""
    is_column: bool = False
    """It is a public column of a source's table or query, rather than a dimension or measure."""


class StoredInput(Struct, frozen=True, tag=True):
    """The table of a stored query or persisted source."""

    definition: str
    """The node's id."""


class TableInput(Struct, frozen=True, tag=True):
    """A table or view that `table(…)` or a SQL block names."""

    connection: str
    path: str
    """As in `TableRead.path`."""


class FileInput(Struct, frozen=True, tag=True):
    """A data file, glob or URL."""

    connection: str
    path: str
    """As in `TableRead.path`."""
    location: str | None = None
    """The absolute path, as a glob. None for a URL, or if the read is redirected."""


Input = StoredInput | TableInput | FileInput


class Grouping(Struct, frozen=True):
    """A step whose result for one row depends on other rows."""

    kind: Literal["aggregate", "ungrouped", "window", "limit", "join", "sql", "filter", "hidden"]
    """`ungrouped` is `all()` or `exclude()`, `join` is that of a table to itself, and `sql` is in
    a SQL block. `filter` stands for all the uses of WATERMARK: they change no row in which one of
    `columns` is at or after its value. `hidden` is a condition in a SQL block that
    `Compiler.changes` could not take out."""
    givens: tuple[str, ...]
    """Those that filter its input."""
    columns: tuple[str, ...] = ()
    """The result's columns that are the same for all the rows which the step combines."""
    ordered: tuple[str, ...] = ()
    """The result's columns in which no row depends on a row with a higher value."""
    driving: bool = False
    """Its input comes from the table that the query starts from, or from that of its watermark."""
    embedded: str = ""
    """If it is in the `%{ … }` of a SQL block, how the bridge writes that."""


class WatermarkOrigin(Struct, frozen=True):
    """How an incremental query comes by its watermark."""

    expires: bool = False
    """Old rows may go though its table keeps them: it is looked up, or a filter reads the clock."""
    computed: bool = False
    """It is more than a column that is truncated, shifted, chosen or given to `max()`."""


class Shortcut(Struct, frozen=True):
    """Faster SQL for a query, which is right only if some keys hold that nothing verifies."""

    instead_of: str
    sql: str
    keys: tuple[str, ...]
    """A SELECT of each key, which must be unique and never null."""


class CompiledQuery(Struct, frozen=True, omit_defaults=True):
    """One SELECT statement, and what Malloy knows of its result."""

    sql: str
    connection: str
    fields: tuple[Field, ...]
    order_by: tuple[tuple[str, Literal["asc", "desc"]], ...] = ()
    """The result's order, for whoever wraps `sql` and so loses it. Nulls come last."""
    ordered_by: tuple[str, ...] = ()
    """The columns of the query's own `order_by:`. Empty if the order is Malloy's default."""
    tags: dict[str, Any] = {}
    """The query's own rendering tags, shaped like `Field.tags`."""
    column_types: dict[str, str] = {}
    """For a seed, the types that some columns are to have in its destination."""
    timezone: str | None = None
    zoned: tuple[str, ...] = ()
    """What in the query a session's time zone could affect, in words fit for a message: a
    `timezone:` statement, `now`, or a timestamptz column that is not merely passed through."""
    givens: tuple[str, ...] = ()
    """The givens that decide which rows there are."""
    exclusive_givens: tuple[str, ...] = ()
    """The givens that are compared as in `x > $GIVEN`, which leaves out the value itself."""
    groupings: tuple[Grouping, ...] = ()
    keys: tuple[str, ...] = ()
    """The columns that identify a row: the last stage's `group_by`, or a key that is passed on.
    For a source, its primary key."""
    grouped_by: tuple[str, ...] | None = None
    """The columns that identify a row because the query groups by them, whatever its data."""
    claims: tuple[Claim, ...] = ()
    """Only `Compiler.claims` fills it in."""
    totals: tuple[str, ...] = ()
    """The columns with an aggregate other than `min()` or `max()`, or with a window, in them."""
    watermark: WatermarkOrigin = WatermarkOrigin()
    """Only `Compiler.changes` fills it in."""
    calculates: bool = False
    """It uses `calculate:`, in some stage or in a query beneath it that is not stored."""
    fingerprint: str = ""
    """A hash of the SQL that is the same in every checkout and environment. It leaves out where
    tables and files are, comments, and the values of `PARTITION_*` and `WATERMARK`."""
    unamended: str = ""
    """The fingerprint that a mark of format 2 has, if a later correction has changed the result."""
    reads: tuple[Input, ...] = ()
    """What the SQL reads, as the models name it, whether redirected or not."""
    unknown_reads: bool = False
    """The SQL may read more than `reads` lists."""
    functions: tuple[str, ...] = ()
    """The functions in its SQL blocks that may be a user's, as `name` or `schema.name`."""
    calls: tuple[str, ...] = ()
    """All the names that its SQL blocks call, in lower case and without their schemas."""
    volatile: bool = True
    """False only if the SQL is known not to depend on the clock or on chance."""
    aggregation: Aggregation | None = None
    """For a rollup, what its rows hold."""
    routing: Routing = Routing()
    """The rollups that `sql` reads. All else, `reads` too, is as if it read their sources."""
    shortcut: Shortcut | None = None
    """For whoever is about to run `sql`, and so may scan those keys first."""
