"""A Malloy source as it is put together: its names, columns, dimensions, measures and joins."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from sqlglot import exp

from dagster_malloy.dbt_import.names import Names
from dagster_malloy.dbt_import.project import Table
from dagster_malloy.dbt_import.semantics import expressions
from dagster_malloy.dbt_import.semantics.keys import Asserted
from dagster_malloy.dbt_import.semantics.specs import Entry, SemanticModel
from dagster_malloy.dbt_import.semantics.values import SCALARS, UntranslatableError, Value
from malloy_core.dialects import sqlglot_dialect
from malloy_core.vocabulary import type_of


@dataclass(frozen=True)
class Definition:
    """A dimension, a measure or a view."""

    text: str
    entry: Entry | None = None
    """What it was in dbt, with the description and label."""


@dataclass(eq=False)
class Join:
    name: str
    target: "Source"
    pairs: list[tuple[Value, Value]]
    """The fields that must be equal: ours, and the target's."""
    entities: set[str] = field(default_factory=set)
    """The entities that lead through it, in lower case."""
    is_whole: bool = True
    """Otherwise it joins the target's base, which has no joins or measures."""


@dataclass(eq=False)
class Source:
    name: str
    table: Table
    dialect: str
    model: SemanticModel
    """An empty one, for a table that has none."""
    names: Names = field(default_factory=Names)
    columns: dict[str, Value] = field(default_factory=dict)
    """By the database's name. A column's field has another if a metric or dimension has that."""
    descriptions: dict[str, str] = field(default_factory=dict)
    """Those of columns, by the database's name."""
    keys: list[list[Value]] = field(default_factory=list)
    primary_key: Value | None = None
    dimensions: dict[str, Definition] = field(default_factory=dict)
    measures: dict[str, Definition] = field(default_factory=dict)
    views: dict[str, Definition] = field(default_factory=dict)
    joins: list[Join] = field(default_factory=list)
    entity_fields: dict[str, Value] = field(default_factory=dict)
    dimension_fields: dict[str, Value] = field(default_factory=dict)
    """These two are by dbt's name, in lower case."""
    grains: dict[Value, str] = field(default_factory=dict)
    """The granularity of each time dimension."""
    _defined: dict[str, Value] = field(default_factory=dict)

    def add_columns(self, asserted: Asserted, reserved: Collection[str]) -> None:
        """Add the table's columns, out of the way of the names that are `reserved`."""
        columns = self.table.columns or ()
        wanted = Names(reserved)
        self.names = Names([*reserved, *(column.name for column in columns)])
        for column in columns:
            type = type_of(column, self.dialect)
            name = self.names.take(f"{column.name}_value") if column.name in wanted else column.name
            value = Value("", type.type, type.number, database_type=column.type)
            self.columns[column.name] = value.named(name)
        for name in filter(None, map(self.table.column_named, asserted.not_null)):
            self.columns[name] = replace(self.columns[name], nullable=False)
        for documented in self.table.node.columns.values():
            if documented.description and (found := self.table.column_named(documented.in_sql)):
                self.descriptions[found] = documented.description
        self.keys = [key for key in map(self.fields_named, asserted.keys) if key]
        # Malloy's sums leave out a row whose primary key is null.
        candidates = (key[0] for key in self.keys if len(key) == 1 and not key[0].nullable)
        self.primary_key = next(filter(can_be_key, candidates), None)

    def fields_named(self, spellings: tuple[str, ...]) -> list[Value]:
        """Return the fields of some columns, or none if any is not a column."""
        return [self.columns[name] for name in self.table.columns_named(spellings)]

    def resolve(self, column: exp.Column) -> Value:
        is_bare = not column.table and isinstance(column.this, exp.Identifier)
        if not (is_bare and (name := self.table.column_named(column.this.sql(comments=False)))):
            spelt = ".".join(part.name for part in column.parts).replace("`", "")
            raise UntranslatableError(f"`{spelt}` is not a column of `{self.table.name}`.")
        return self.columns[name]

    def expression(self, sql: str, expected: str = "") -> Value:
        """Translate an `expr`. MetricFlow takes a lone word for a column, even a keyword."""
        if (name := self.table.column_named(sql)) and not sql.strip().isdigit():
            quoted = exp.column(name, quoted=True).sql(sqlglot_dialect(self.dialect))
            return expressions.of_row(quoted, self.dialect, self.resolve, expected)
        return expressions.of_row(sql, self.dialect, self.resolve, expected)

    def define(self, name: str, value: Value, entry: Entry | None = None) -> Value:
        """Add a dimension, whose name must have been taken, and return a reference to it."""
        self.dimensions[name] = Definition(value.text, entry)
        self._defined.setdefault(value.text, value.named(name))
        return value.named(name)

    def as_field(self, value: Value, name: str) -> Value:
        """Return a field with a value. If there is none yet, add a dimension."""
        if value.path:
            return value
        return self._defined.get(value.text) or self.define(self.names.take(name), value)


def can_be_key(value: Value) -> bool:
    return value.type in (*SCALARS, "sql native")
