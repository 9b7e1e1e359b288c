"""Malloy expressions with their types, so that only what compiles is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum

from dagster_malloy.dbt_import.project import Note, Topic
from dagster_malloy.engine.export.table_queries import malloy_string
from malloy_core.vocabulary import identifier

TIMES = ("date", "timestamp", "timestamptz")
SCALARS = ("string", "number", "boolean", *TIMES)
_GRAINS = ("second", "minute", "hour", "day", "week", "month", "quarter", "year")


class UntranslatableError(Exception):
    """Malloy cannot be made to mean the same. The message says why, for IMPORT.md."""


@contextmanager
def attempt(notes: list[Note], subject: str) -> Iterator[None]:
    """Leave a block at an `UntranslatableError`, and make that a note."""
    try:
        yield
    except UntranslatableError as error:
        notes.append(Note(Topic.METRICS, subject, str(error)))


class Binding(IntEnum):
    """How tightly an expression holds together, as an operand."""

    LOOSE = 0
    OR = 1
    AND = 2
    COMPARISON = 3
    SUM = 4
    PRODUCT = 5
    ATOM = 6


@dataclass(frozen=True)
class Value:
    text: str
    type: str
    """As in `ColumnType`, or `null`."""
    number: str = ""
    """As in `ColumnType`."""
    nullable: bool = True
    binding: Binding = Binding.ATOM
    path: tuple[str, ...] = ()
    """If it is a field, the names of the joins that lead to it, and its own."""
    database_type: str = ""
    """If it is a column, the database's name for its type."""

    @property
    def is_whole(self) -> bool:
        return self.number in ("integer", "bigint")

    def operand(self, binding: Binding = Binding.ATOM) -> str:
        return self.text if self.binding >= binding else f"({self.text})"

    def named(self, *path: str) -> "Value":
        """Return a reference to the field that has this value."""
        return replace(self, text=".".join(map(identifier, path)), path=path, binding=Binding.ATOM)

    def through(self, joins: tuple[str, ...]) -> "Value":
        """Return this field as it is seen across joins, which may match no row."""
        return replace(self.named(*joins, *self.path), nullable=self.nullable or bool(joins))

    def equals_type(self, other: "Value") -> bool:
        """Tell whether Malloy can join on the two."""
        if self.type == "sql native":
            return self.database_type == other.database_type
        return self.type == other.type and self.type in SCALARS


def string(text: str) -> str:
    return malloy_string(text).replace("\n", "\\n").replace("\r", "\\r")


def truncated(time: Value, grain: str) -> Value:
    """Return the start of the period that a time is in."""
    if grain not in _GRAINS:
        raise UntranslatableError(f"Malloy has no time granularity `{grain}`.")
    if time.type == "date" and _GRAINS.index(grain) <= _GRAINS.index("day"):
        return time
    if grain == "week":  # Malloy's weeks start on Sunday, and MetricFlow's on Monday.
        text = f"({time.operand()} - 1 day).week + 1 day"
        return Value(text, time.type, nullable=time.nullable, binding=Binding.SUM)
    return Value(f"{time.operand()}.{grain}", time.type, nullable=time.nullable)
