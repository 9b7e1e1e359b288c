"""Repairs: what `--since` asks of a table, and how its readers hear of it in any later run.

A repaired table lists the repair in its mark. A reader that finds one which it has not seen goes
back as far, and lists a repair of its own, so that the news travels down as the rows do.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import NamedTuple

from msgspec import Struct

from malloy_core.cache import digest
from malloy_core.errors import ConfigError

Point = datetime | Decimal
"""A watermark of any column: a time in UTC, or a number."""

_NUMBER = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_MAX_REPAIRS = 4
_OVERLAP = timedelta(days=1)
"""A repair's rows may still have been unseen this long after its run began to write them."""


class Since(NamedTuple):
    """A run's request to recompute rows."""

    start: Point
    asked: datetime
    is_named: bool = False
    """The run names the table, rather than only selecting it."""
    request: str = ""
    """What its retries have in common, if it can have any."""


class Repair(Struct, frozen=True, array_like=True):
    """A run that changed rows which ordinary runs leave alone."""

    began: datetime
    """When it began to publish, however long it had taken to compute the rows."""
    definition: str
    """That of the table whose watermark `start` is. Tables with no watermark pass it on."""
    start: str
    """From `as_text`. Empty if any row may have changed."""

    @property
    def name(self) -> str:
        return self.definition.partition(":")[2]


def parse_since(text: str, first_run: str = "") -> Since:
    """Return the request that a user has written, or refuse it. A retry names its first run."""
    now = datetime.now(timezone.utc)
    try:
        start = as_point(text.strip())
    except (ValueError, OverflowError):
        raise ConfigError(
            f"`since` is {text!r}, which is no time or number. Write it as 2024-01-17, "
            "2024-01-17T09:30 or 2024-01-17T09:30+01:00, or as a numeric watermark."
        ) from None
    if isinstance(start, datetime) and start > now:
        raise ConfigError(
            f"`since` is {as_text(start)} UTC, which is in the future: it is now "
            f"{now:%Y-%m-%dT%H:%M} UTC. A time with no zone is in UTC."
        )
    return Since(start, now, request=first_run and digest(first_run, as_text(start))[:8])


def as_point(value: str | date | float | Decimal) -> Point:
    """Return a watermark, or its text, in the form in which all are compared."""
    if isinstance(value, str) and not _NUMBER.fullmatch(value):
        value = datetime.fromisoformat(re.sub("[Zz]$", "+00:00", value))
    if not isinstance(value, date):
        return Decimal(str(value))
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone(timezone.utc)


def as_text(value: date | float | Decimal | None) -> str:
    """Return a watermark as `--since` takes it. None, which is before every row, is empty."""
    point = None if value is None else as_point(value)
    if isinstance(point, datetime):
        return point.replace(tzinfo=None).isoformat().removesuffix("T00:00:00")
    return "" if point is None else format(point, "f")


def earliest(starts: Iterable[str]) -> str:
    """Return the first of some watermarks' texts. A time and a number have only "" before both."""
    points = [as_point(start) if start else None for start in starts]
    times = [point for point in points if isinstance(point, datetime)]
    numbers = [point for point in points if isinstance(point, Decimal)]
    if len(points) not in (len(times), len(numbers)):
        return ""
    return as_text(min(times) if times else min(numbers, default=None))


def unseen(
    repairs: Iterable[Repair], last_build: datetime | None, seen: Sequence[datetime]
) -> tuple[Repair, ...]:
    """Return those of its inputs' repairs that a table was not built from."""
    recent = (each for each in repairs if not last_build or each.began > last_build - _OVERLAP)
    return tuple(each for each in recent if each.began not in seen)


def seen_by(repairs: Iterable[Repair], began: datetime) -> tuple[datetime, ...]:
    """Return what a build must record, so that `unseen` finds none of these again."""
    return tuple(sorted({each.began for each in unseen(repairs, began, ())}))


def bounded(repairs: Iterable[Repair]) -> tuple[Repair, ...]:
    """Return a short list that sends each reader at least as far back as these repairs do."""
    kept = sorted(dict.fromkeys(repairs), key=lambda each: each.began)
    while len(kept) > _MAX_REPAIRS:
        first, second = kept[:2]
        is_alike = first.definition == second.definition
        start = earliest([first.start, second.start]) if is_alike else ""
        kept[:2] = [Repair(second.began, second.definition, start)]
    return tuple(kept)


def cause(repairs: Iterable[Repair]) -> str:
    """Say which tables upstream were repaired."""
    names = dict.fromkeys(f"`{each.name}`" for each in repairs)
    return f"{' and '.join(names)} {'was' if len(names) == 1 else 'were'} repaired"
