"""Plan a chart: choose each axis's fields as Malloy's renderer does, and list the points."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timezone
from decimal import Decimal
from heapq import nlargest
from importlib.util import find_spec

from msgspec import Struct

from dagster_malloy.rendering.fields import (
    Row,
    Rows,
    Tags,
    has,
    is_nest,
    is_number,
    is_time,
    label,
    tag,
    tag_count,
    tag_text,
)
from dagster_malloy.rendering.markdown import escape, joined, one_line, truncated
from dagster_malloy.rendering.values import typed, value_text
from malloy_core.compile.types import Field
from malloy_core.errors import suggestion

CHART_ROWS = {"bar": 500, "line": 1000, "scatter": 500}
"""The most rows that each kind of chart is drawn from."""
MAX_BARS = 40
MAX_SERIES = 10
_LARGEST = Decimal("1e100")
"""Larger values are refused, well before an axis's arithmetic overflows."""
_SMALLEST = Decimal("1e-100")
"""Smaller values are drawn as zero."""


class NoChart(Exception):
    """A result cannot be drawn. The message gives the reason, as plain text."""

    def note(self, of: str = "") -> str:
        """Return the Markdown that is shown with the table that replaces the chart."""
        text = f"No chart of {truncated(of, 50)}: {self}" if of else f"No chart: {self}"
        return f"*{escape(truncated(text, 200))}{'.' * (not text.endswith('?'))}*"


class Channels(Struct, frozen=True):
    x: Field
    ys: Sequence[Field]
    series: Sequence[Field]


class Point(Struct, frozen=True):
    """One measure of one row."""

    row: int
    x: str | float
    x_text: str
    """The x value as a table shows it."""
    y: float
    measure: str
    """The name of the field that `y` comes from."""
    group: str
    """The values of the row's series fields."""
    series: str
    """The name in the legend."""


class Chart(Struct, frozen=True):
    kind: str
    options: Tags
    channels: Channels
    points: Sequence[Point]
    notes: str
    """Markdown that says what was left out."""


def requested_kind(tags: Tags) -> str | None:
    """Return the kind of chart that the tags ask for."""
    # A query's tags come after those of its view, and override them.
    for name in reversed(list(tags)):
        kind = tag_text(tags, name) if name == "viz" else name.removesuffix("_chart")
        if kind in CHART_ROWS and kind != name and has(tags, name):
            return kind
    return None


def chart_kind(tags: Tags) -> str | None:
    """Return the kind of chart that the tags ask for, if the `charts` extra is installed."""
    kind = requested_kind(tags)
    return kind if kind and find_spec("vl_convert") else None


def plan_chart(result: Rows) -> Chart | None:
    """Return the chart of a result, or None if the result has no chart tag or no rows.

    Raises:
        NoChart: If the result cannot be drawn.
    """
    if not result.rows or not requested_kind(result.tags):
        return None
    kind = chart_kind(result.tags)
    if kind is None:
        raise NoChart("install dagster-malloy[charts] to draw charts")
    options, channels = _channels(result, kind)
    rows = result.outline or result.rows[: CHART_ROWS[kind]]
    if not (found := list(_points(rows, channels, kind))):
        raise NoChart("every row has a null, NaN or infinite value")
    points, limits = _within_limits(found, channels, kind, options, result.series)
    if is_time(channels.x):
        points.sort(key=lambda point: point.x)
    has_gaps = len(found) < len(rows) * len(channels.ys)
    is_cut = not result.outline and (result.total is None or len(rows) < result.total)
    notes = joined(
        _rows_note(len({point.row for point in points}), result.total),
        "*Each line is traced by its highs and lows.*" * bool(result.outline),
        "*Whole series may be missing.*" * bool(is_cut and channels.series and not limits),
        *limits,
        "*Null, NaN and infinite values are not drawn.*" if has_gaps else "",
        _fields_note(result.fields, channels, points),
        by=" ",
    )
    return Chart(kind, options, channels, points, notes)


def lines_of(result: Rows) -> tuple[Channels, int] | None:
    """Return the fields of a line chart and the most series that it draws, if it can be drawn."""
    if chart_kind(result.tags) != "line":
        return None
    try:
        options, channels = _channels(result, "line")
    except NoChart:  # `plan_chart` gives the reason.
        return None
    return channels, _most_series(options, channels)


def _channels(result: Rows, kind: str) -> tuple[Tags, Channels]:
    own = result.tags.get(f"{kind}_chart", result.tags.get("viz"))
    options = {**result.tags, **(own if isinstance(own, dict) else {})}
    fields = [field for field in result.fields if not is_nest(field) and not field.dimensions]
    return options, _by_position(fields) if kind == "scatter" else _by_role(fields, options)


def _most_series(options: Tags, channels: Channels) -> int:
    # A group takes one colour for each measure, and is kept or dropped with all its measures.
    return _limit(options, "series", MAX_SERIES // len(channels.ys))


def _within_limits(
    points: list[Point], channels: Channels, kind: str, options: Tags, series: int
) -> tuple[list[Point], list[str]]:
    """Keep the largest series and the first bars. Return their points, and a note for each cut."""
    totals: defaultdict[str, float] = defaultdict(float)
    for point in points:
        totals[point.group] += abs(point.y)
    most = _most_series(options, channels)
    groups = nlargest(most, totals, key=totals.__getitem__)
    points = [point for point in points if point.group in groups]
    notes = []
    if max(len(totals), series) > most:
        notes.append(f"*Only the largest {most * len(channels.ys)} series are drawn.*")
    xs, most = list(dict.fromkeys(point.x for point in points)), _limit(options, "x", MAX_BARS)
    if kind == "bar" and len(xs) > most:
        points = [point for point in points if point.x in xs[:most]]
        notes.append(f"*Only the first {most} categories are drawn.*")
    return points, notes


def _rows_note(drawn: int, total: int | None) -> str:
    if total is None:
        return f"*The chart shows {drawn:,} rows; there are more.*"
    return f"*The chart shows {drawn:,} of {total:,} rows.*" if drawn < total else ""


def _fields_note(fields: Sequence[Field], channels: Channels, points: Sequence[Point]) -> str:
    drawn = {field.name for field in (channels.x, *channels.series)}
    drawn |= {point.measure for point in points}
    missing = ", ".join(label(field) for field in fields if field.name not in drawn)
    return f"*Not in the chart: {escape(truncated(missing, 500))}.*" if missing else ""


def _limit(options: Tags, channel: str, most: int) -> int:
    return min(tag_count(options, channel, "limit") or most, most)


def _by_position(fields: Sequence[Field]) -> Channels:
    if len(fields) < 2 or not is_number(fields[1]):
        raise NoChart("a scatter chart needs a number as its second field")
    return Channels(fields[0], fields[1:2], [f for f in fields[2:3] if not is_number(f)])


def _by_role(fields: Sequence[Field], options: Tags) -> Channels:
    def named(channel: str) -> list[Field]:
        value = tag(options, channel)
        names = value if isinstance(value, list) else [tag_text(options, channel)]
        known = [field.name for field in fields]
        if wrong := next((str(name) for name in names if name and name not in known), ""):
            hint = suggestion(wrong, known)
            raise NoChart(f"{channel}={wrong} names no field that it can draw{hint and '.'}{hint}")
        return [field for field in fields if field.name in names or has(field.tags, channel)]

    xs, series = named("x"), named("series")
    ys = named("y")
    if texts := [field.name for field in ys if not is_number(field)]:
        raise NoChart(f"the y axis needs numbers, and {texts[0]} is none")
    ys = ys or [field for field in fields if field.measure and is_number(field)][:1]
    free = [field for field in fields if not field.measure and field not in xs + ys + series]
    xs = xs or [field for field in free if is_time(field)][:1] or free[:1]
    free = [field for field in free if field not in xs]
    if not series:
        series, free = free[:1], free[1:]
    if not ys:
        raise NoChart("the y axis needs a measure that is a number")
    if len(xs) != 1:
        raise NoChart("the x axis needs exactly one dimension")
    if free:  # Several rows would be drawn in the same place.
        raise NoChart(f"the dimension {free[0].name} is neither the x axis nor a series")
    return Channels(xs[0], ys[:MAX_SERIES], series)


def is_continuous(x: Field, kind: str) -> bool:
    return kind != "bar" and (is_time(x) or is_number(x))


def _points(rows: Sequence[Row], channels: Channels, kind: str) -> Iterator[Point]:
    """Yield a point for each measure of each row, if its x and y can be drawn."""
    names = {field.name: one_line(label(field)) for field in channels.ys}
    if len(set(names.values())) < len(names):  # Measures with one label would be one series.
        names = {name: one_line(name) for name in names}
    for index, row in enumerate(rows):
        fields = channels.x, *channels.series
        x_text, *texts = (one_line(value_text(row.get(field.name), field)) for field in fields)
        x = _position(row, channels.x) if is_continuous(channels.x, kind) else x_text
        group = " · ".join(texts)
        for field in channels.ys:
            if (y := _position(row, field)) is not None and x is not None:
                series = joined(group, names[field.name] if len(names) > 1 else "", by=" · ")
                yield Point(index, x, x_text, y, field.name, group, series)


def _position(row: Row, field: Field) -> float | None:
    """Return a value's place on an axis. For a time, that is its milliseconds since 1970."""
    value = typed(row.get(field.name), field)
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() * 1000
    if not isinstance(value, int | float | Decimal) or not (exact := Decimal(value)).is_finite():
        return None
    if exact.copy_abs() > _LARGEST:
        raise NoChart(f"{label(field)} has a value that is too large to draw")
    return float(exact) if exact.copy_abs() >= _SMALLEST else 0.0
