"""What a declared check asks of a source's or a query's rows.

A rule's `repr` is hashed into the marks of stored tables, so its class and fields keep their names.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta

from msgspec import Struct

from malloy_core.project.manifest import Definition, Span


class _OnColumn(Struct, frozen=True):
    column: str

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)


class Unique(Struct, frozen=True):
    columns: tuple[str, ...]

    @property
    def name(self) -> str:
        return "_".join(("unique", *self.columns))

    def __str__(self) -> str:
        return f"No two rows have the same {' and '.join(self.columns)}."


class PrimaryKey(_OnColumn, frozen=True):
    name = "primary_key"

    def __str__(self) -> str:
        return f"The primary key {self.column} is unique and never null."


class NotNull(_OnColumn, frozen=True):
    @property
    def name(self) -> str:
        return f"not_null_{self.column}"

    def __str__(self) -> str:
        return f"{self.column} is never null."


class AcceptedValues(_OnColumn, frozen=True):
    values: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"accepted_values_{self.column}"

    def __str__(self) -> str:
        return f"{self.column} is one of: {', '.join(self.values)}."


class Between(_OnColumn, frozen=True):
    low: str | None
    high: str | None

    @property
    def name(self) -> str:
        return f"between_{self.column}"

    def __str__(self) -> str:
        ends = (self.low and f"at least {self.low}", self.high and f"at most {self.high}")
        return f"{self.column} is {' and '.join(filter(None, ends))}."


class References(_OnColumn, frozen=True):
    owner: str
    owner_column: str

    @property
    def name(self) -> str:
        return f"references_{self.column}"

    def __str__(self) -> str:
        return f"Every {self.column} is in {self.owner}.{self.owner_column}."


class Freshness(_OnColumn, frozen=True):
    warn: timedelta | None
    error: timedelta | None

    name = "freshness"

    def __str__(self) -> str:
        limit = duration_text(self.warn or self.error or timedelta())
        return f"The newest {self.column} is at most {limit} old."


class JoinOne(Struct, frozen=True):
    join: str

    @property
    def name(self) -> str:
        return f"join_one_{self.join}"

    def __str__(self) -> str:
        return f"Each row matches at most one row of {self.join}."


@dataclass(frozen=True)
class Condition:
    """An `assert` that looks at one row alone."""

    name: str
    written: str = field(repr=False)
    sql: str
    spans: tuple[Span, ...]
    """Where the SQL seems to name a column."""
    columns: tuple[str, ...] = ()
    """Known only once the fields are."""

    @property
    def names(self) -> dict[Span, str]:
        """The name at each of the spans, without its quotes."""
        return {span: self.sql[slice(*span)].strip('"`') for span in self.spans}

    def __str__(self) -> str:
        return f"No row makes this false: {self.written}"


@dataclass(frozen=True)
class NoRows:
    """An `assert_empty`, or an `assert` with a subquery. The check has the query."""

    name: str
    description: str = field(repr=False)

    def __str__(self) -> str:
        return self.description


ColumnRule = (
    Unique | PrimaryKey | NotNull | AcceptedValues | Between | References | Freshness | Condition
)
Rule = ColumnRule | JoinOne | NoRows


def tagged_rules(definition: Definition) -> Iterator[ColumnRule]:
    """Yield what a definition's tags declare."""
    tags = definition.options
    yield from map(Unique, tags.unique)
    yield from map(NotNull, tags.not_null)
    yield from (AcceptedValues(name, values) for name, values in tags.accepted_values.items())
    yield from (Between(name, *ends) for name, ends in tags.between.items())
    yield from (References(name, *other) for name, other in tags.references.items())
    if tags.loaded_at and tags.freshness:
        yield Freshness(tags.loaded_at, tags.freshness.warn, tags.freshness.error)


def declared_rules(definition: Definition, model_checks: bool | None) -> Iterator[Rule]:
    """Yield the rules of a definition's tags and, with `model_checks`, of its keys and joins."""
    yield from tagged_rules(definition)
    yield from _asserted_rules(definition)
    if definition.options.model_checks is not None:
        model_checks = definition.options.model_checks
    # A source with parameters has no rows of its own: each reader's arguments decide them.
    if model_checks and not (definition.has_parameters or definition.options.check):
        if definition.primary_key:
            yield PrimaryKey(definition.primary_key)
        yield from (JoinOne(join.name) for join in definition.joins_one)


def _asserted_rules(definition: Definition) -> Iterator[Rule]:
    tags = definition.options
    for each in definition.assertions:
        if call := tags.assert_empty.get(each.name):
            yield NoRows(each.name, f"This returns no rows: {call}")
        else:
            rule = Condition(each.name, tags.assert_[each.name], each.sql, each.columns)
            yield NoRows(rule.name, str(rule)) if each.query else rule


def duration_text(duration: timedelta) -> str:
    """Return the two largest units of a duration, such as `1 day 3 hours`."""
    rest, parts = round(duration.total_seconds()), []
    for unit, size in (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1)):
        count, rest = divmod(rest, size)
        if count:
            parts.append(f"{count:,} {unit}{'s' * (count != 1)}")
    return " ".join(parts[:2]) or "0 seconds"
