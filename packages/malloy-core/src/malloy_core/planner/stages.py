"""A stage as `bridge/planning` describes it, and the plan that the bridge gets back.

A source is known by its index in `Stage.sources`. The stage's own source is 0.
"""

from typing import Literal

from msgspec import Struct


class UnplannableError(Exception):
    """A plan would not provably give the rows of Malloy's SQL. The message says why."""


class Term(Struct, frozen=True):
    """An expression on one joined row."""

    sql: str
    reads: frozenset[int] = frozenset()
    null_without: frozenset[int] = frozenset()
    """If one of these sources has no row, it is null. A condition may be false instead."""
    can_fail: bool = False
    """It may raise an error for some values, as a cast or a division does."""
    otherwise: str = ""
    """For a dimension, its constant value where its only source has no row, if that is known."""


class Condition(Struct, frozen=True):
    """A part of a join's `on`, or of the joined source's `where:`."""

    term: Term
    sides: tuple[Term, ...] = ()
    """Its two operands, if it is an equality."""


class Source(Struct, frozen=True):
    """The source that a stage starts from, or one that it joins."""

    alias: str
    text: str
    """The SQL that computes its rows. Empty for a table."""
    is_many: bool
    is_inner: bool
    conditions: tuple[Condition, ...]
    declared_in: int = 0
    table: str = ""
    """Its path, if it is a table."""
    key: Term | None = None
    """Its primary key, only if Malloy's own SQL relies on that too. A build then verifies it."""
    spare_key: Term | None = None
    """A column that is its primary key, if Malloy's SQL does not use that. Nothing verifies it."""


class Dimension(Struct, frozen=True):
    """A `group_by:` of the stage or of a nest, or the condition of a nest's `where:`."""

    value: Term
    group_sets: frozenset[int]
    values: Literal["few", "repeated", "many", "unique"]
    """A guess from its type at how many values it has. Only a plan's speed depends on it.

    Those of a foreign key are `repeated`: many, but far fewer than the rows.
    """


class Number(Struct, frozen=True):
    """The database's type of a number."""

    kind: Literal["integer", "bigint", "decimal", "real", "double"]
    scale: int | None = None


class Aggregate(Struct, frozen=True):
    """One call of an aggregate, in a measure, a calculation or `having:`."""

    function: Literal["sum", "avg", "count", "min", "max", "distinct"]
    filters: tuple[Term, ...]
    once: bool
    """It takes each row of `source` once in a group, however often the joins repeat the row."""
    group_set: int
    value: Term | None = None
    source: int | None = None
    """It takes only the joined rows in which this source has a row."""
    number: Number | None = None
    """The type of `value`, if it is known."""


class Stage(Struct, frozen=True):
    """A stage that aggregates."""

    dialect: str
    sources: tuple[Source, ...]
    filters: tuple[Term, ...]
    dimensions: tuple[Dimension, ...]
    aggregates: tuple[Aggregate, ...]
    group_sets: int
    """How many groupings Malloy computes: one for the stage, and one for each nest and total."""
    allows_windows: bool
    """It has no nest, `having:` or `calculate:`, so a total can be a window over its groups."""
    is_narrowed: bool
    """Whatever reads its result may keep only some groups."""


class Merge(Struct, frozen=True):
    """SQL that gives an aggregate's value from its partial results."""

    columns: tuple[tuple[str, str], ...]
    """Each is Malloy's `sum`, `min` or `max`, and a column. A sum of no values is 0."""
    around: tuple[str, ...]
    """The text before, between and after them."""
    window: str = ""
    """For a total, the OVER clause in which each of them is merged once more."""


class Plan(Struct, frozen=True):
    """Rows of partial results, which a stage reads as `base` in place of its joins."""

    steps: list[str]
    """SELECTs. They name the sources and each other by `relation`."""
    rows: str
    condition: str
    dimensions: list[str]
    """The SQL for each of `Stage.dimensions`. Empty for a constant."""
    aggregates: list[Merge]
    computes_totals: bool
    """The totals are windows, so Malloy computes the stage's own groups and no others."""
    keys: str
    """A SELECT of no rows, with two columns for each equality of a join. Empty if there is none."""
    rereads: list[int]
    """The sources that are read more than once."""
    has_whole_groups: bool = False
    """No group has more than one of its rows."""
    spare_keys: tuple[str, ...] = ()
    """A SELECT of each `Source.spare_key` that it relies on."""
    materializes_rows: bool = False
    """If not, Postgres splits the stage's grouping among workers, and groups each row twice."""


def relation(index: int) -> str:
    """Return what stands for a source in a plan's SQL, or for a step. Steps follow the sources."""
    return f"\0{index}\0"


def relations_in(sql: str) -> list[int]:
    return [int(index) for index in sql.split("\0")[1::2]]
