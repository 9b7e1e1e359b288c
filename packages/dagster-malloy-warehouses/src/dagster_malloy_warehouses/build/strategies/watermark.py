"""Where an incremental build starts."""

import math
import struct
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import TypeGuard
from zoneinfo import ZoneInfo

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build.lags import Lag
from dagster_malloy_warehouses.build.repairs import as_point
from dagster_malloy_warehouses.relations import Target
from dagster_malloy_warehouses.syntax import Syntax
from malloy_core.compile.givens import WATERMARK
from malloy_core.compile.types import Column, CompiledQuery, Grain
from malloy_core.errors import DatabaseError

Watermark = datetime | date | int | float | Decimal
Lookback = timedelta | int | float | None

_RECENT = timedelta(days=7)


def is_watermark(value: object) -> TypeGuard[Watermark]:
    """Tell whether a value from the database is a time or a finite number."""
    is_number = isinstance(value, int | float | Decimal) and math.isfinite(value)
    return is_number or isinstance(value, date)


def require_watermark(syntax: Syntax, column: Column, lookback: Lookback) -> None:
    """Refuse a column that has no order to go by, or a lookback of the other kind."""
    family, what = syntax.family(column), f'The watermark "{column.name}" is {column.type}'
    if family not in ("number", "date", "timestamp", "timestamptz"):
        raise DatabaseError(f"{what}. Name a date, timestamp or number column, or cast it.")
    if lookback and isinstance(lookback, timedelta) == (family == "number"):
        kind = "a number, as in lookback=1000"
        kind = kind if family == "number" else 'a duration, as in lookback="3 days"'
        raise DatabaseError(f"{what}, so its lookback must be {kind}.")


def uses_given(query: CompiledQuery) -> bool:
    """Tell whether the given WATERMARK decides a query's rows, or any of their values."""
    return WATERMARK in query.givens or any(WATERMARK in each.givens for each in query.groupings)


def in_zone(start: Watermark, zone: str | None) -> Watermark:
    """Return a start as the given gets it: a day in a time zone begins at midnight there."""
    if not (zone and isinstance(start, date)):
        return start
    if isinstance(start, datetime):
        return start.replace(tzinfo=start.tzinfo or timezone.utc).astimezone(ZoneInfo(zone))
    return datetime.combine(start, time(), ZoneInfo(zone))


def as_stored(adapter: Adapter, column: Column, start: Watermark) -> Watermark:
    """Return a start as its column holds it, so that the given WATERMARK equals `literal`."""
    if not adapter.is_float(column) or column.type.lower() in adapter.double_types:
        return start
    rounded: float = struct.unpack("f", struct.pack("f", start))[0]
    return rounded


def literal(syntax: Syntax, column: Column, value: Watermark) -> str:
    """Return a value as SQL that compares exactly with the column."""
    family = syntax.family(column)
    if isinstance(value, datetime) and family != "date":
        utc = value.astimezone(timezone.utc).replace(tzinfo=None) if value.tzinfo else value
        return f"CAST('{utc}{'+00:00' * (family == 'timestamptz')}' AS {column.type})"
    if isinstance(value, date):
        return f"DATE '{value.isoformat()[:10]}'"
    if isinstance(value, float):  # A bare 0.7 is more than a four-byte 0.7.
        return f"CAST('{value!r}' AS {column.type})"
    return format(Decimal(value), "f")


def highest(adapter: Adapter, target: Target, column: Column, until: Watermark) -> Watermark | None:
    """Return the highest stored watermark, up to `until` if that is of its kind. Not NaN."""
    name, conditions = adapter.quote(column.name), ["TRUE"]
    if not isinstance(until, date):
        conditions = [f"{name} <= {literal(adapter, column, until)}"]
    elif adapter.family(column) != "number":
        past = f"{name} <= {literal(adapter, column, until)}"
        # The first look reads, and on BigQuery bills, only the last few days.
        recent = until - _RECENT if until.year > 1 else until
        conditions = [f"{past} AND {name} >= {literal(adapter, column, recent)}", past]
    else:  # The second look is for a table whose highest value is NaN or infinite.
        conditions.append(f"{name} < 1e38")
    for condition in conditions:
        [(value,)] = adapter.execute(
            f"SELECT MAX({name}) FROM {adapter.rows_where(target, condition)}"
        )
        if is_watermark(value):
            return value
    return None


def lookback_for(syntax: Syntax, column: Column, lag: Lag) -> Lookback:
    """Return the lookback that covers a lag."""
    if syntax.family(column) != "number":
        return timedelta(seconds=lag.seconds)
    return int(lag.amount) if lag.amount == int(lag.amount) else lag.amount


def distance(top: Watermark, below: Watermark) -> Lag:
    """Return how far a stored watermark lies behind the highest."""
    if isinstance(top, date) and isinstance(below, date):
        return Lag.of(top - below)
    if not isinstance(top, date) and not isinstance(below, date):
        return Lag.of(float(top) - float(below))
    return Lag()


def start_from(top: Watermark, lookback: Lookback, grain: Grain | None) -> Watermark | None:
    """Return the highest watermark less the lookback. None lies before every row."""
    if not lookback:
        return top
    if not isinstance(top, date):
        assert not isinstance(lookback, timedelta)
        if isinstance(top, int):
            return top - math.floor(lookback)
        return top - Decimal(str(lookback)) if isinstance(top, Decimal) else top - lookback
    assert isinstance(lookback, timedelta)
    moment = top if isinstance(top, datetime) else datetime.combine(top, time())
    try:
        start = moment - lookback
        # A month is recomputed whole, though the lookback reaches only its last days.
        if grain and not isinstance(top, datetime):
            start = _floor(start, Grain(grain.unit))
        elif grain and _floor(moment, grain) == moment:
            start = _floor(start, grain)
    except OverflowError:
        return None
    return start if isinstance(top, datetime) else start.date()


def rewound(start: Watermark, to: str, grain: Grain | None, is_instant: bool = True) -> Watermark:
    """Return a start moved back to the period that holds a repair's, if that is earlier.

    Unless `is_instant`, a bare date stands for that day of a date column, in whatever time zone.
    """
    point = as_point(to)
    if isinstance(point, Decimal):
        assert not isinstance(start, date)
        number = float(point) if isinstance(start, float) else point
        return min(start, math.floor(point) if isinstance(start, int) else number)
    assert isinstance(start, date)
    if point.year > 1 and grain:
        is_instant = is_instant or point.time() != time()
        if grain.zone and is_instant and not isinstance(start, datetime):
            point = min(point, point.astimezone(ZoneInfo(grain.zone)).replace(tzinfo=timezone.utc))
        point = _floor(point, grain if isinstance(start, datetime) else Grain(grain.unit))
    if not isinstance(start, datetime):
        return min(start, point.date())
    return min(start, point if start.tzinfo else point.replace(tzinfo=None))


def lowest(adapter: Adapter, target: Target, column: Column) -> Watermark | None:
    """Return the lowest stored watermark."""
    rows = adapter.rows_where(target, "TRUE")
    [(value,)] = adapter.execute(f"SELECT MIN({adapter.quote(column.name)}) FROM {rows}")
    return value if is_watermark(value) else None


def _floor(moment: datetime, grain: Grain) -> datetime:
    """Return the start of the period that holds a time, in the time zone of the periods."""
    instant = moment.replace(tzinfo=moment.tzinfo or timezone.utc)
    local = instant.astimezone(ZoneInfo(grain.zone) if grain.zone else timezone.utc)
    start = period_start(grain.unit, local).astimezone(timezone.utc)
    return start if moment.tzinfo else start.replace(tzinfo=None)


def period_start(unit: str, local: datetime) -> datetime:
    """Return when the period of a wall-clock time starts. Malloy's weeks start on Sunday."""
    day = local.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    return {
        "second": local.replace(microsecond=0),
        "minute": local.replace(second=0, microsecond=0),
        "hour": local.replace(minute=0, second=0, microsecond=0),
        "day": day,
        "week": day - timedelta(days=day.isoweekday() % 7),
        "month": day.replace(day=1),
        "quarter": day.replace(day=1, month=day.month - (day.month - 1) % 3),
        "year": day.replace(day=1, month=1),
    }[unit]
