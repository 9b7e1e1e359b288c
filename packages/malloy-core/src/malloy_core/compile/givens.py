"""The values of a model's givens."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from malloy_core.errors import ConfigError, ModelError, suggestion
from malloy_core.project.graph import Node

PARTITION_GIVENS = ("PARTITION_START", "PARTITION_END", "PARTITION_KEY")
WATERMARK = "WATERMARK"
ANY_PARTITION: dict[str, datetime | str] = {
    "PARTITION_START": datetime(2000, 1, 1, tzinfo=timezone.utc),
    "PARTITION_END": datetime(2000, 1, 2, tzinfo=timezone.utc),
    "PARTITION_KEY": "0",
}
"""Values to compile with where the partition makes no difference, as to a fingerprint."""

_FIXED = {
    "string": "",
    "number": "0",
    "date": "2000-01-01",
    "timestamp": "2000-01-01 00:00:00",
    "timestamptz": "2000-01-01T00:00:00Z",
}
"""A valid value of each type that can have a stand-in."""

_INERT = re.compile(r"[A-Za-z0-9_ :.|+-]{1,256}")
"""Text that every dialect writes into a literal unchanged. Redshift's would cut longer text."""
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class GivenValue(Struct, frozen=True):
    value: Any
    utc: bool = False
    """It is an instant, whatever the query's time zone."""
    fallback: bool = False
    """Used only when the given has no default."""
    token: str | None = None
    """The placeholder to write in the SQL, in place of the text of `value`."""


def varies_by_run(given: Node) -> bool:
    """Whether a definition is a partition's or watermark's given, or is evaluated from one."""
    if given.definition.given_type not in (*_FIXED, "boolean"):
        return False
    names = given.givens() if given.definition.inline else {given.name}
    return not names.isdisjoint((*PARTITION_GIVENS, WATERMARK))


@dataclass(frozen=True)
class Givens:
    """Values by the name under which a given is declared."""

    values: Mapping[str, Any] = field(default_factory=dict)
    partition: Mapping[str, datetime | str] = field(default_factory=dict)
    """A datetime without a zone is compared with timestamps as it is, as `local_time` needs."""
    watermark: datetime | date | int | float | Decimal | None = None
    """Where an incremental build starts. Without it, the given WATERMARK has its default."""

    def value_for(self, given: Node) -> GivenValue | None:
        """Return the value that is set for a given, if any."""
        kind = given.definition.given_type
        if (value := self._run_value(given)) is not None:
            if isinstance(value, datetime) and kind in ("date", "string"):
                return GivenValue((value.date() if kind == "date" else value).isoformat())
            return GivenValue(_plain(value, given), utc=True)
        if given.name in self.values:
            value = self.values[given.name]
            if kind == "timestamp" and isinstance(value, str):
                # Malloy refuses an offset here, and Dagster's config holds a datetime as text.
                with suppress(msgspec.ValidationError):
                    value = msgspec.convert(value, datetime)
            aware = isinstance(value, datetime) and value.tzinfo is not None
            return GivenValue(_plain(value, given), utc=aware)
        return None

    def stand_in(self, given: Node, token: str) -> GivenValue | None:
        """Return a placeholder to compile with, so that one compilation serves every run.

        A given that has no value gets one too, since that serves to find a SQL block's columns.
        """
        name, kind = given.name, given.definition.given_type
        if name not in (*PARTITION_GIVENS, WATERMARK) or kind not in _FIXED:
            return None
        value = self._run_value(given)
        if value is None and name in self.values:
            return None
        if isinstance(value, str) and not (kind == "string" and _INERT.fullmatch(value)):
            return None
        if isinstance(value, datetime) and kind in ("string", "number"):
            return None
        return GivenValue(_FIXED[kind], utc=True, fallback=value is None, token=token)

    def text_for(self, given: Node) -> str:
        """Return the text that a stand-in's placeholder is replaced with."""
        value, kind = self._run_value(given), given.definition.given_type
        if isinstance(value, datetime):
            if kind == "date":
                return value.date().isoformat()
            instant = value.astimezone(timezone.utc) if value.tzinfo else value
            return instant.replace(tzinfo=None).isoformat(" ")
        if value is None or (isinstance(value, str) and not _INERT.fullmatch(value)):
            return _FIXED["timestamp" if kind == "timestamptz" else kind]
        text = str(value)
        if isinstance(value, float) and "e" not in text:
            text += "e0"  # DuckDB 1 would read a decimal, and convert it to a neighbouring float.
        # After a minus sign, another would start a comment.
        return f"({text})" if kind == "number" and text.startswith("-") else text

    def require(self, needed: Iterable[Node]) -> None:
        """Refuse SQL that needs givens which have a stand-in and no value."""
        problems = [
            given.problem(
                "Given 'WATERMARK' has no value in a whole build. Declare a default that lies "
                "before every row."
                if given.name == WATERMARK
                else f"Given '{given.name}' has no value, since only a partition_by query gets one "
                "from its partition. Tag the query, or declare a default."
            )
            for given in needed
            if self._run_value(given) is None
        ]
        if problems:
            raise ModelError(problems)

    def _run_value(self, given: Node) -> datetime | str | int | float | Decimal | None:
        """Return the value that a partition or a watermark gives."""
        if given.name in self.partition:
            self._require_whole_days(given)
            return self.partition[given.name]
        value, kind = self.watermark, given.definition.given_type
        if given.name != WATERMARK or value is None:
            return None
        if isinstance(value, date):
            if kind in ("date", "timestamp", "timestamptz"):
                return value if isinstance(value, datetime) else datetime.combine(value, time())
        elif kind == "number":
            return value
        wanted = "timestamp" if isinstance(value, datetime) else "date"
        wanted = wanted if isinstance(value, date) else "number"
        message = f"The watermark column is a {wanted}. Declare WATERMARK :: {wanted}."
        raise ModelError([given.problem(message)])

    def _require_whole_days(self, given: Node) -> None:
        start, end = (self.partition.get(name) for name in PARTITION_GIVENS[:2])
        if not (isinstance(start, datetime) and isinstance(end, datetime)):
            return
        by_the_clock = end.replace(tzinfo=None) - start.replace(tzinfo=None)
        if given.definition.given_type == "date" and by_the_clock < timedelta(days=1):
            message = f"A date cannot bound less than a day. Declare {given.name} :: timestamp."
            raise ModelError([given.problem(message)])


def _plain(value: Any, given: Node) -> Any:
    """Return a value in the form that Malloy takes from JSON."""
    kind = given.definition.given_type
    if isinstance(value, datetime):
        if value.tzinfo is not None and not kind.startswith("timestamptz"):
            value = value.astimezone(timezone.utc).replace(tzinfo=None)
        return value.isoformat()
    if isinstance(value, date):
        return value.isoformat()
    if kind == "date" and isinstance(value, str) and not is_date(value):
        raise ModelError(
            [given.problem(f'The given "{given.name}" must be a date, as YYYY-MM-DD.')]
        )
    if isinstance(value, str) and _SURROGATE.search(value):
        raise ModelError([given.problem(f'The given "{given.name}" is not valid Unicode.')])
    if isinstance(value, Mapping):
        return {str(name): _plain(item, given) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, given) for item in value]
    # JavaScript would round these, and Malloy takes a number as text too.
    if isinstance(value, Decimal) or (isinstance(value, int) and abs(value) > 2**53):
        return str(value)
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    message = f'The given "{given.name}" is a {kind}, and cannot take this {type(value).__name__}.'
    raise ModelError([given.problem(message)])


def is_date(text: str) -> bool:
    """Whether a text is a real date, written as YYYY-MM-DD."""
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def require_declared(supplied: Iterable[str], declared: Iterable[str], origin: str) -> None:
    """Refuse a value for a given that no model declares."""
    known = sorted(set(declared))
    for name in supplied:
        if name not in known:
            hint = suggestion(name, known) or f" Declared: {', '.join(known) or 'none'}."
            raise ConfigError(f'{origin} sets the given "{name}", which no model declares.{hint}')
