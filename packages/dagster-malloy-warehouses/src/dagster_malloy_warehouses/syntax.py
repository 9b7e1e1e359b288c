"""How a database spells names, values, types and comparisons."""

import re
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from dagster_malloy_warehouses.samples import SAMPLE_CHARACTERS
from dagster_malloy_warehouses.widths import is_wider
from malloy_core.compile.types import Column, CompiledQuery, Field
from malloy_core.errors import DatabaseError

Family = Literal["text", "number", "boolean", "date", "timestamp", "timestamptz"]
"""Types that compare alike. A `timestamp` has no zone, and a `timestamptz` is an instant."""
Named = TypeVar("Named", Column, Field)
RESULT = "_result"
"""The alias of wrapped rows. BigQuery takes a column with its alias's name for the whole row."""
FLOAT_DIGITS = 12
"""The digits of a float that count. The last ones depend on the order in which a sum was added."""

_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_$]*")
_NAME_PART = re.compile(r"""\s*(?:"((?:[^"]|"")+)"|`([^`]+)`|([\w$-]+))\s*""")
_DOTTED_NAME = re.compile(rf"{_NAME_PART.pattern}(?:\.{_NAME_PART.pattern})*")
_TYPE_PARAMETERS = re.compile(r"\([\d, ]*\)")
_STANDARD_TYPES: dict[Family, str] = {
    "text": "text,varchar,character varying,character,char,string",
    "number": "tinyint,smallint,integer,int,bigint,hugeint,utinyint,usmallint,uinteger,ubigint,"
    "uhugeint,int64,numeric,decimal,number,bignumeric,real,float,float64,double,double precision",
    "boolean": "boolean,bool",
    "date": "date",
    "timestamp": "timestamp,timestamp without time zone,datetime,timestamp_ntz,timestamp_s,"
    "timestamp_ms,timestamp_ns",
    "timestamptz": "timestamptz,timestamp with time zone,timestamp_tz,timestamp_ltz",
}
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_FLOATS = ("real", "float", "float4", "float8", "float64", "double", "double precision")
_WITHIN_DOUBLE = re.compile(r"real|float|u?(tinyint|smallint|integer)")


@dataclass(frozen=True)
class MergeKey:
    """The columns that identify a row. Null equals null."""

    columns: tuple[Column, ...]
    nullable: frozenset[Column] = frozenset()
    """Those that are null in some new row. The others are compared with `=`, as indexes need."""


class Syntax:
    """The part of an adapter that writes SQL without running any. The defaults are standard SQL."""

    dialect: str
    """Malloy's name for the SQL dialect."""
    kind: ClassVar[str]
    """Dagster's name for the database, as in an asset's kinds."""
    folds_names: ClassVar[Literal["lower", "upper"] | None] = None
    """The case that the database gives a name written without quotes."""
    case_sensitive: ClassVar[bool] = True
    """Whether two quoted column names that differ only in case are two columns."""
    backslash_escapes: ClassVar[bool] = False
    """Whether a backslash in a string literal starts an escape."""
    max_name_bytes: ClassVar[int | None] = None
    max_comment_characters: ClassVar[int | None] = None
    text_type: ClassVar[str] = "VARCHAR"
    families: ClassVar[Mapping[str, Family]] = {
        name: family for family, names in _STANDARD_TYPES.items() for name in names.split(",")
    }
    """The family of each type, by its name in lower case and without parameters."""
    timestamp_type: ClassVar[str] = "TIMESTAMP"
    """A type that holds a time in UTC, to the microsecond."""
    one_second: ClassVar[str] = "INTERVAL '1' SECOND"
    except_distinct: ClassVar[str] = "EXCEPT"
    adds_if_missing: ClassVar[bool] = False
    """Whether ADD COLUMN needs IF NOT EXISTS, since no lock keeps another run from adding it."""
    sum_types: ClassVar[Mapping[str, str]] = {}
    """A wider type for each type whose SUM can overflow, as a sum of hashes or ids would."""
    double_types: ClassVar[tuple[str, ...]] = ("double", "double precision", "float64")
    """The names of the 64-bit float, in lower case."""
    load_types: ClassVar[Mapping[str, str]] = {
        "bool": "BOOLEAN",
        "int16": "SMALLINT",
        "int32": "INTEGER",
        "int64": "BIGINT",
        "float": "REAL",
        "double": "DOUBLE PRECISION",
        "decimal": "DECIMAL({precision}, {scale})",
        "date32[day]": "DATE",
        "time64[us]": "TIME",
        "timestamp[us]": "TIMESTAMP",
        "timestamp[us, tz=UTC]": "TIMESTAMP WITH TIME ZONE",
    }
    """The column type for each Arrow type. Text is `text_type`. Batches have no other scalars than
    these, `string`, `binary` and `duration[us]`."""

    def quote(self, name: str) -> str:
        """Return a column's name as SQL."""
        return quoted(name)

    def listed(self, columns: Sequence[Column]) -> str:
        """Return the columns' names as a list in SQL."""
        return ", ".join(self.quote(column.name) for column in columns)

    def nulls(self, columns: Sequence[Column]) -> str:
        """Return a SELECT of one row of nulls, with these columns."""
        listed = (f"CAST(NULL AS {column.type}) AS {self.quote(column.name)}" for column in columns)
        return f"SELECT {', '.join(listed)}"

    def literal(self, text: str) -> str:
        """Return a text as SQL."""
        if "\0" in text:
            raise DatabaseError(f"SQL cannot hold the NUL character in {text[:80]!r}. Remove it.")
        if self.backslash_escapes:
            text = text.replace("\\", "\\\\")
        return "'" + text.replace("'", "''") + "'"

    def stored_name(self, name: str) -> str:
        """Return a table's or schema's name as the catalog has it.

        A plain name is folded, so that models and people who write it without quotes find it.
        """
        if self.folds_names is None or not _PLAIN_NAME.fullmatch(name):
            return name
        return name.lower() if self.folds_names == "lower" else name.upper()

    def name_parts(self, path: str) -> list[str]:
        """Split a table's name in SQL into names as the catalog has them. A file has none."""
        parts: list[str] = []
        for in_quotes, ticked, bare in (
            _NAME_PART.findall(path) if _DOTTED_NAME.fullmatch(path) else ()
        ):
            if ticked:  # On BigQuery, a dot separates names even between backticks.
                parts += ticked.split(".")
            elif in_quotes or self.folds_names is None:
                parts.append(in_quotes.replace('""', '"') or bare)
            else:
                parts.append(ascii_lower(bare) if self.folds_names == "lower" else bare.upper())
        return parts

    def column_key(self, name: str) -> str:
        """Return what is equal for two names of one column."""
        return name if self.case_sensitive else ascii_lower(name)

    def column_in(self, columns: Sequence[Named], name: str) -> Named | None:
        """Return the column or field that a name means, if there is one."""
        key = self.column_key(name)
        return next((column for column in columns if self.column_key(column.name) == key), None)

    def check_name(self, name: str) -> None:
        """Refuse a name that the database would cut or reject."""
        if not name or "\0" in name:
            raise DatabaseError(f"{name!r} cannot name a table, schema or column. Rename it.")
        if self.max_name_bytes and len(name.encode()) > self.max_name_bytes:
            raise DatabaseError(
                f'The name "{name}" has {len(name.encode())} bytes, and {self.kind} allows '
                f"{self.max_name_bytes}. Shorten it; #(dagster) table=NAME renames a table."
            )

    def _among(self, value: str, names: Collection[str] | None) -> str:
        """Return the condition that a name in the catalog is one of these. None stands for all."""
        if not names:
            return "1 = 1" if names is None else "1 = 0"
        listed = ", ".join(self.literal(self.column_key(name)) for name in names)
        return f"{value if self.case_sensitive else f'lower({value})'} IN ({listed})"

    def family(self, column: Column) -> Family | None:
        """Return the family of a column's type, or None for a list, a record or a rarer type."""
        if column.dimensions or column.fields:
            return None
        name = _TYPE_PARAMETERS.sub("", column.scalar or column.type)
        return self.families.get(name.lower())

    def is_float(self, column: Column) -> bool:
        """Tell whether a column holds binary floating-point numbers."""
        return self.family(column) == "number" and column.type.lower() in _FLOATS

    def holds(self, stored: Column, new: Column) -> bool:
        """Tell whether a stored column takes the new one's values as they are."""
        return stored.type == new.type

    def takes_values(self, wide: Column, narrow: Column) -> bool:
        """Tell whether a column could hold every value of another's type."""
        if wide.type.lower() in self.double_types and _WITHIN_DOUBLE.fullmatch(narrow.type.lower()):
            return True
        return self.holds(wide, narrow) or is_wider(wide.type, narrow.type)

    def unchanged_as_floats(self, value: str, stored: Column, new: Column) -> str | None:
        """Return an exact test that stored floats keep a value's digits, if there is one."""
        return None

    def members(self, column: Column) -> dict[str, Column]:
        """Return the single values in a column, by paths such as `items[].price`."""
        path = column.name + "[]" * column.dimensions
        if column.fields:
            inner = (member for field in column.fields for member in self.members(field).items())
            return {f"{path}.{name}": member for name, member in inner}
        bare = column.type.replace("[]", "")
        is_wrapped = column.dimensions and bare == column.type
        return {path: Column("", (is_wrapped and column.scalar) or bare)}

    def extends(self, new: Column, stored: Column) -> bool:
        """Tell whether a type has room for every value of a stored column, at any depth."""
        wider = {self.column_key(path): member for path, member in self.members(new).items()}
        return all(
            (wide := wider.get(self.column_key(path))) and self.takes_values(wide, member)
            for path, member in self.members(stored).items()
        )

    def can_widen(self, stored: Column, new: Column) -> bool:
        """Tell whether `widen` can give a stored column a new one's type, and keep its values."""
        return False

    def as_wider(self, value: str, stored: Column, new: Column) -> str:
        """Return a stored value as it will be after `widen`."""
        return f"CAST({value} AS {new.type})"

    def add_column(self, relation: str, column: Column) -> str:
        """Return the statement that adds a column."""
        add = "ADD COLUMN" + " IF NOT EXISTS" * self.adds_if_missing
        return f"ALTER TABLE {relation} {add} {self.quote(column.name)} {column.type}"

    def may_need_cast(self, field: Field) -> bool:
        """Tell whether the database may give a field another type than Malloy does."""
        return field.type == "date" and not field.dimensions

    def cast(self, field: Field, column: Column) -> str | None:
        """Return the SQL that gives such a column Malloy's type, or None if it has it."""
        return None if self.family(column) == "date" else f"CAST({self.quote(column.name)} AS DATE)"

    def shorten(self, column: Column, field: Field | None) -> str:
        """Return SQL for a column's value in a sample, with long texts and lists cut."""
        name = self.quote(column.name)
        return f"LEFT({name}, {SAMPLE_CHARACTERS + 1})" if self.family(column) == "text" else name

    def decode(self, value: Any, column: Column, field: Field | None) -> Any:
        """Return a value from `run` as plain Python, with nests as lists of dicts."""
        return value

    def as_text(self, column: Column, value: str) -> str:
        """Return a value of any type, a nest included, as text."""
        return f"CAST({value} AS {self.text_type})"

    def comparable(self, column: Column, value: str) -> str:
        """Return a value in a form that `=` and GROUP BY take."""
        return value if self.family(column) else self.as_text(column, value)

    def beside(self, column: Column, other: Column, value: str) -> str:
        """Return a value as `comparable` does, in a form that a UNION with `other` keeps exact."""
        return self.comparable(column, value)

    def rounded(self, column: Column, value: str) -> str:
        """Return what `comparable` gave, with its floats cut to the digits that count."""
        return self.significant(value) if self.is_float(column) else value

    def is_whole(self, value: str) -> str:
        """Return the condition that a float is a whole number, whose sums are exact."""
        return f"(ABS({value}) < 1e14 AND {value} = FLOOR({value}))"

    def significant(self, value: str) -> str:
        """Return a float rounded to `FLOAT_DIGITS`. Whole numbers, NaN and infinities stay."""
        unit = f"POWER(10, FLOOR(LN(ABS({value})) / LN(10) + 1e-9) - {FLOAT_DIGITS - 1})"
        return (
            f"CASE WHEN ABS({value}) BETWEEN 1e-290 AND 1e290 AND NOT {self.is_whole(value)}"
            f" THEN ROUND({value} / {unit}) * {unit} ELSE {value} END"
        )

    def differs(self, column: Column, left: str, right: str) -> str:
        """Return the condition that two values of a column differ. It is never null."""
        return f"{left} IS DISTINCT FROM {right}"

    def same_key(self, key: MergeKey, left: Sequence[str], right: Sequence[str]) -> str:
        """Return the condition that two rows have one key, given the SQL of each one's values."""
        terms = []
        for column, a, b in zip(key.columns, left, right, strict=True):
            if column in key.nullable:
                # Several databases cannot hash a join on IS NOT DISTINCT FROM.
                terms.append(f"({a} IS NULL) = ({b} IS NULL)")
                a, b = self._never_null(column, a), self._never_null(column, b)
            terms.append(f"{a} = {b}")
        return " AND ".join(terms)

    def _never_null(self, column: Column, value: str) -> str:
        """Return a key's value with a constant for null. Values that were equal must stay equal."""
        match self.family(column):
            case "number":
                return f"COALESCE({value}, 0)"
            case "boolean":
                return f"COALESCE({value}, FALSE)"
            case "date" | "timestamp" | "timestamptz":
                return f"COALESCE({value}, CAST('2000-01-01' AS {column.type}))"
            case _:
                return f"COALESCE({self.as_text(column, value)}, '')"

    def has_key_in(self, key: MergeKey, rows: str) -> str:
        """Return the condition that a row's key is among those of the relation `rows`."""
        names = [self.quote(column.name) for column in key.columns]
        others = [f"_key_{index}" for index in range(len(names))]
        listed = ", ".join(f"{name} AS {other}" for name, other in zip(names, others, strict=True))
        return (
            f"EXISTS (SELECT 1 FROM (SELECT {listed} FROM {rows} AS _keyed) AS _keys"
            f" WHERE {self.same_key(key, names, others)})"
        )

    def keys_of(self, key: MergeKey, rows: str, others: str) -> str:
        """Return a relation with the keys of one relation, and of another unless that is empty."""
        names = self.listed(key.columns)
        both = " UNION ALL ".join(f"SELECT {names} FROM {each} AS _side" for each in (rows, others))
        return f"({both})" if others else rows

    def row_checksum(self, columns: tuple[Column, ...]) -> str | None:
        """Return aggregates over the rows `RESULT` that any change alters, but not their order.

        Without them, `skip_unchanged` can prove nothing here, and rebuilds every table.
        """
        return None

    bitmap_types: tuple[str, ...] = ()
    """The types of a single key in which `repeats` is about as fast as reading it."""

    def repeats(self, relation: str, columns: Sequence[Column]) -> str:
        """Return a SELECT that has rows just if two rows agree in these columns, nulls aside."""
        values = [f"{RESULT}.{self.quote(column.name)}" for column in columns]
        known = " AND ".join(f"{value} IS NOT NULL" for value in values)
        return (
            f"SELECT COUNT(*) AS row_count FROM {relation} AS {RESULT}\nWHERE {known}\n"
            f"GROUP BY {', '.join(values)} HAVING COUNT(*) > 1"
        )

    def planned_whole(self, select: str) -> str:
        """Return a SELECT that is planned for all its rows, though a LIMIT outside takes a few."""
        return select

    def order_by(self, query: CompiledQuery) -> str:
        """Return the clause that restores the order of a query wrapped as `RESULT`."""
        terms = [
            f"{RESULT}.{self.quote(name)} {way.upper()} NULLS LAST" for name, way in query.order_by
        ]
        return f"\nORDER BY {', '.join(terms)}" if terms else ""

    def wrapped(self, query: CompiledQuery, columns: str, where: str = "") -> CompiledQuery:
        """Return a SELECT of these expressions from the query's result, in its order."""
        sql = select_from(query.sql, columns) + where + self.order_by(query)
        return msgspec.structs.replace(query, sql=sql)


def quoted(name: str) -> str:
    """Return a name as standard SQL."""
    return '"' + name.replace('"', '""') + '"'


def ascii_lower(name: str) -> str:
    """Return a name in lower case as databases make it, with other letters left alone."""
    return name.translate(_ASCII_LOWER)


def subquery(sql: str) -> str:
    """Return a SELECT in parentheses, on lines of its own in case it ends with a comment."""
    return f"(\n{sql.strip()}\n)"


def select_from(sql: str, columns: str = "*") -> str:
    """Return a SELECT of these expressions from another's result."""
    return f"SELECT {columns} FROM {subquery(sql)} AS {RESULT}"
