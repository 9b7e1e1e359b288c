"""The SQL for the rows that break a column's rule. A tag's values are written as literals."""

import sys
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import cached_property

import msgspec

from dagster_malloy.engine.checks.assertions import condition_sql
from dagster_malloy.engine.literals import EXAMPLES, MOMENT, NUMBER, parse_literal
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.rules import (
    AcceptedValues,
    Between,
    ColumnRule,
    Condition,
    References,
    Unique,
)
from dagster_malloy_warehouses.syntax import RESULT, Family, select_from, subquery
from malloy_core.compile.types import Column, CompiledQuery, Field
from malloy_core.errors import MalloyError

_TIMES = ("date", "timestamp", "timestamptz")
_FLOATS = ("real", "float", "float64", "double", "double precision")
_REFERENCED = "_referenced"


class CheckedRows:
    """Some columns of a source or a query."""

    def __init__(self, query: BoundQuery, names: Sequence[str]) -> None:
        self.adapter, self.query = query.adapter, query.typed().query
        if not self.query.fields:  # malloy-cli names no columns for an empty result.
            nulls = ", ".join(f"NULL AS {self.adapter.quote(name)}" for name in names)
            fields = tuple(Field(name, "unknown") for name in names)
            self.query = CompiledQuery(f"SELECT {nulls} WHERE false", self.query.connection, fields)

    @cached_property
    def _columns(self) -> dict[str, tuple[Column, Field]]:
        return {f.name: (c, f) for c, f in self.adapter.with_fields(self.query) if f}

    def where(self, condition: str) -> CompiledQuery:
        """Return the rows that meet a condition."""
        sql = f"{select_from(self.query.sql)}\nWHERE {condition}"
        return msgspec.structs.replace(self.query, sql=sql, order_by=())

    def breaks(self, rule: ColumnRule) -> str:
        """Return the condition for a row that breaks a rule on its own."""
        if isinstance(rule, Condition):
            return f"NOT ({condition_sql(rule, self.adapter.quote)})"
        if isinstance(rule, AcceptedValues):
            value, literals = self._compared(rule, rule.values)
            return f"{value} NOT IN ({', '.join(literals)})"
        if isinstance(rule, Between):
            ends = {sign: end for sign, end in ((">=", rule.low), ("<=", rule.high)) if end}
            value, literals = self._compared(rule, list(ends.values()))
            bounds = dict(zip(ends, literals, strict=True))
            # NaN is in no range. Some databases put it above every number, and some nowhere.
            if self._columns[rule.column][0].type.lower() in _FLOATS:
                bounds.setdefault("<=", repr(sys.float_info.max))
            return " OR ".join(f"NOT ({value} {sign} {end})" for sign, end in bounds.items())
        return f"{self._value(rule.columns[0])} IS NULL"

    def orphans(self, rule: References, other: "CheckedRows") -> CompiledQuery:
        """Return the rows whose value is not among the other's."""
        if other.adapter is not self.adapter:
            raise MalloyError(
                f'"references" names "{rule.owner}", which is on the connection '
                f'"{other.query.connection}", and these rows are on "{self.query.connection}". '
                "Store one of them in the other's database."
            )
        values = [self._value(rule.column), other._value(rule.owner_column)]
        families = {self._family(rule.column), other._family(rule.owner_column)}
        if len(families) > 1 and not families <= {*_TIMES}:
            # Some databases refuse to compare a number or a UUID with a text, and others guess.
            values = [f"CAST({value} AS {self.adapter.text_type})" for value in values]
        # DuckDB takes twice as long for NOT EXISTS, and Postgres can take for ever for NOT IN.
        known = select_from(other.query.sql, f"DISTINCT {values[1]} AS known")
        sql = (
            f"{select_from(self.query.sql, f'{RESULT}.*')}\n"
            f"LEFT JOIN {subquery(known)} AS {_REFERENCED} ON {_REFERENCED}.known = {values[0]}\n"
            f"WHERE {self._value(rule.column)} IS NOT NULL AND {_REFERENCED}.known IS NULL"
        )
        return msgspec.structs.replace(self.query, sql=sql, order_by=())

    def repeated(self, rule: ColumnRule) -> CompiledQuery:
        """Return each value that several rows have, with their number. Null breaks a key too."""
        count = "row_count"
        while count in map(str.lower, rule.columns):
            count += "_"
        values = [self._value(name) for name in rule.columns]
        if isinstance(rule, Unique):
            where, null = f"\nWHERE {' AND '.join(f'{v} IS NOT NULL' for v in values)}", ""
        else:
            where, null = "", f" OR COUNT({values[0]}) = 0"
        listed = ", ".join(values)
        sql = select_from(self.query.sql, f"{listed}, COUNT(*) AS {self.adapter.quote(count)}")
        fields = (*(self._columns[name][1] for name in rule.columns), Field(count, "number"))
        return CompiledQuery(
            f"{sql}{where}\nGROUP BY {listed} HAVING COUNT(*) > 1{null}",
            self.query.connection,
            fields,
            order_by=((count, "desc"),),
        )

    def any_repeated(self, rule: ColumnRule) -> str:
        """Return a SELECT that has rows if a value is repeated. It need not say which."""
        columns = [self._columns[name][0] for name in rule.columns]
        return self.adapter.repeats(subquery(self.query.sql), columns)

    def newest(self, name: str) -> str:
        """Return the aggregate for the latest time in a column."""
        column, field = self._columns[name]
        if field.type == "unknown":
            return f"MAX(CAST({self._value(name)} AS TIMESTAMP))"
        if self._family(name) not in _TIMES:
            raise MalloyError(
                f'"loaded_at" needs a date or a timestamp, and "{name}" is {column.type}. Cast it '
                "in the query or in a dimension, or name another column."
            )
        return f"MAX({self._value(name)})"

    def moment(self, name: str, value: object) -> datetime | None:
        """Return the driver's value for `newest` as an instant. One with no zone is in UTC."""
        if value is None:
            return None
        found = parse_literal(str(value), "timestamp")
        if not isinstance(found, datetime):
            raise MalloyError(f'The newest "{name}" is {value}, which has no age. Filter it out.')
        return found.replace(tzinfo=timezone.utc)

    def _value(self, name: str) -> str:
        return f"{RESULT}.{self.adapter.quote(name)}"

    def _family(self, name: str) -> Family | None:
        return self.adapter.family(self._columns[name][0])

    def _compared(
        self, rule: AcceptedValues | Between, texts: Sequence[str]
    ) -> tuple[str, list[str]]:
        """Return a column's value, and some texts as values of its type."""
        (column, field), value = self._columns[rule.column], self._value(rule.column)
        if column.dimensions or column.fields or field.dimensions or field.fields:
            raise MalloyError(
                f'{rule.name} needs single values, and "{rule.column}" is {column.type}. Check a '
                "query that selects its members."
            )
        family, type_ = self._family(rule.column), column.scalar or column.type
        if field.type == "unknown":
            family, type_ = _guessed(texts, family, ordered=isinstance(rule, Between))
            value = f"CAST({value} AS {type_})"
        elif family is None and isinstance(rule, AcceptedValues):  # Such as an enum or a UUID.
            family, value = "text", f"CAST({value} AS {self.adapter.text_type})"
            texts = [text.lower() for text in texts] if type_.lower() == "uuid" else texts
        return value, [self._literal(rule, text, family, type_) for text in texts]

    def _literal(
        self, rule: AcceptedValues | Between, text: str, family: Family | None, type_: str
    ) -> str:
        if family is None or family == "text":
            literal = self.adapter.literal(text)
            return literal if family else f"CAST({literal} AS {type_})"
        value = parse_literal(text, family)
        if value is None or (family == "number" and not NUMBER.fullmatch(text)):
            raise MalloyError(
                f'{rule.name} has the value {text!r}, and "{rule.column}" is {type_}. '
                f"Write {EXAMPLES[family]}."
            )
        if family == "number":
            # As a double, a stored 0.1 of single precision is more than 0.1.
            return f"CAST({text} AS {type_})" if type_.lower() in ("real", "float") else text
        if isinstance(value, datetime):
            return f"CAST('{value}{'+00:00' * (family == 'timestamptz')}' AS {type_})"
        return f"DATE '{value}'" if family == "date" else str(value).upper()


def _guessed(texts: Sequence[str], family: Family | None, *, ordered: bool) -> tuple[Family, str]:
    """malloy-cli tells no types, and prints large numbers and times as text."""
    if all(map(NUMBER.fullmatch, texts)) and (ordered or family == "number"):
        return "number", "DOUBLE"
    is_time = all(map(MOMENT.fullmatch, texts))
    return ("timestamp", "TIMESTAMP") if is_time else ("text", "VARCHAR")
