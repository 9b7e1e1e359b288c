"""Draw a chart with Vega-Lite, as a small SVG in a data URI."""

import re
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from dagster_malloy.rendering import axes
from dagster_malloy.rendering.charts import Chart, NoChart, Point, is_continuous
from dagster_malloy.rendering.fields import is_time, is_true, label, tag_count, tag_text
from dagster_malloy.rendering.labels import shortened
from dagster_malloy.rendering.markdown import one_line
from dagster_malloy.rendering.numbers import AxisFormat, axis_format
from malloy_core.compile.types import Field

_SIZES = {
    "spark": (180, 28),
    "xs": (240, 100),
    "sm": (315, 150),
    "md": (480, 200),
    "lg": (570, 300),
    "xl": (606, 400),
    "2xl": (828, 520),
}
# An image cannot know the UI's theme, so it is transparent and its colours suit light and dark.
_INK = "#7d8498"
_COLOURS = "#6b63f0 #1fa8a0 #f08c2e #e0569b #4a9fe8 #7cb342 #d9534f #b07ad9 #c9a227 #8d99ae"
_TEXT = {"labelColor": _INK, "titleColor": _INK, "labelFontSize": 11, "titleFontSize": 11}
_CONFIG = {
    "aria": False,
    "font": "Arial, sans-serif",
    "view": {"stroke": None},
    "mark": {"color": _COLOURS.split()[0]},
    "range": {"category": _COLOURS.split()},
    "title": {"color": _INK, "subtitleColor": _INK, "anchor": "start", "offset": 12},
    "legend": {**_TEXT, "symbolType": "circle", "symbolOpacity": 1, "labelLimit": 0},
    "axisX": {"grid": False},
    "axis": {
        **_TEXT,
        "domain": False,
        "ticks": False,
        "tickColor": _INK,
        "labelPadding": 6,
        "titlePadding": 10,
        "labelLimit": 0,
        "gridColor": _INK,
        "gridOpacity": 0.2,
    },
}
_UNSEEN = re.compile(
    r' (?:class|role|aria-[a-z]+|pointer-events|xmlns:xlink)="[^"]*"| opacity="1"'
    r'| transform="translate\(0,0\)"'
)
_DOT = re.compile(r'<path transform="translate\(([^)]*)\)" d="M3,0A3,3[^"]*" fill="(#\w+)"[^>]*/>')


def picture(chart: Chart, *, small: bool = False) -> str:
    """Return a Markdown image of the chart, or raise `NoChart` if Vega-Lite cannot draw it."""
    import vl_convert

    spec = _spec(_with_short_names(chart), small)
    try:
        svg = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
    except ValueError as error:
        # The lines after the first two are a JavaScript stack trace.
        raise NoChart(" ".join(str(error).splitlines()[:2])) from error
    data = b64encode(_minified(svg).encode()).decode()
    return f"![{chart.kind} chart](data:image/svg+xml;base64,{data})"


def _with_short_names(chart: Chart) -> Chart:
    """Vega would cut long names at their ends, which may be all that tells them apart."""
    series = shortened([point.series for point in chart.points])
    named = () if is_time(chart.channels.x) else chart.points
    xs: dict[Any, Any] = shortened([point.x for point in named if isinstance(point.x, str)])
    points = [replace(p, x=xs.get(p.x, p.x), series=series[p.series]) for p in chart.points]
    return replace(chart, points=points)


def _minified(svg: str) -> str:
    """Remove invisible parts of the SVG, because every image is stored in the event log."""

    def element(found: re.Match[str]) -> str:
        return re.sub(r"(\.\d\d)\d+(?![\de])", r"\1", _UNSEEN.sub("", found[0]))

    svg = re.sub(r'<path class="(?:background|foreground)"[^>]*/>', "", svg)
    svg = re.sub(r"<[^>]*>", element, svg)
    return re.sub(f"(?:{_DOT.pattern})+", _merged_dots, svg)


def _merged_dots(dots: re.Match[str]) -> str:
    """Merge a scatter chart's dots into one path per colour, which takes a tenth of the bytes."""
    paths: defaultdict[str, str] = defaultdict(str)
    for place, colour in _DOT.findall(dots[0]):
        paths[colour] += f"M{place}h0"
    return "".join(
        f'<path d="{path}" stroke="{colour}" stroke-width="6" stroke-linecap="round" opacity=".8"/>'
        for colour, path in paths.items()
    )


def _spec(chart: Chart, small: bool) -> dict[str, Any]:
    """Return the Vega-Lite spec: one panel for each number format, one above the other."""
    options = chart.options
    drawn = {point.measure for point in chart.points}
    formats: defaultdict[AxisFormat, list[Field]] = defaultdict(list)
    for field in chart.channels.ys:
        if field.name in drawn:
            formats[axis_format(field)].append(field)
    width, height = _size(chart, small, len(formats))
    panels = [_panel(chart, ys, width, height, small) for ys in formats.values()]
    for panel in panels[:-1]:
        panel["encoding"]["x"]["title"] = None
    spec: dict[str, Any] = {"background": None, "config": _CONFIG, "vconcat": panels}
    spec["resolve"] = {"scale": {"xOffset": "independent"}}
    if title := tag_text(options, "title"):
        spec["title"] = {
            "text": one_line(title),
            "subtitle": one_line(tag_text(options, "subtitle")),
        }
    return spec


def _size(chart: Chart, small: bool, panels: int) -> tuple[int, int]:
    options, x = chart.options, chart.channels.x
    preset = _SIZES.get(tag_text(options, "size"))
    width, height = preset or _SIZES["xs" if small else "md"]
    if not preset and chart.kind == "bar" and not is_time(x):
        bars = len({point.x for point in chart.points})
        width = max(width, axes.LINE_HEIGHT * bars)  # Room for every bar's name.
    if panels > 1:
        height = height * 2 // 3
    return (
        min(tag_count(options, "size", "width") or width, 2000),
        min(tag_count(options, "size", "height") or height, 2000),
    )


def _panel(
    chart: Chart, ys: Sequence[Field], width: int, height: int, small: bool
) -> dict[str, Any]:
    names = {field.name for field in ys}
    points = [point for point in chart.points if point.measure in names]
    stacked = is_true(chart.options, "stack")
    zero = chart.kind == "bar" or is_true(chart.options, "zero_baseline")
    y_axis = axes.number_axis(ys[0], [point.y for point in points], height // 45, zero)
    # The data's columns have fixed names, because Vega reads dots and brackets in a name as a path.
    encoding: dict[str, Any] = {
        "x": {
            "field": "x",
            "title": None if small else _title(chart.channels.x),
            **_x_axis(chart, width),
        },
        "y": {"field": "y", "title": None if small else _title(*ys), **y_axis},
    }
    if chart.channels.series or len(chart.channels.ys) > 1:
        title = _title(*chart.channels.series)
        encoding["color"] = {"field": "series", "type": "nominal", "title": title}
        if not chart.channels.series:  # Measures keep the order of their panels.
            order = {point.measure: _key(point.series) for point in chart.points}
            measures = [order[field.name] for field in chart.channels.ys if field.name in order]
            encoding["color"]["scale"] = {"domain": measures}
        if chart.kind == "bar" and not stacked:
            encoding["xOffset"] = {"field": "series"}
            if not chart.channels.series:
                encoding["xOffset"]["sort"] = encoding["color"]["scale"]["domain"]
    if chart.kind == "bar":
        encoding["y"]["stack"] = "zero"
    if tag_text(chart.options, "size") == "spark":
        encoding["x"]["axis"] = encoding["y"]["axis"] = None
    data = [{"x": _key(point.x), "y": point.y, "series": _key(point.series)} for point in points]
    return {
        "width": width,
        "height": height,
        "data": {"values": data},
        "mark": _mark(chart, points),
        "encoding": encoding,
    }


def _key(value: str | float) -> str | float:
    # Vega uses texts as keys of JavaScript objects, so "constructor" would break it. The added
    # space is not drawn.
    return f"{value} " if isinstance(value, str) else value


def _title(*fields: Field) -> str | None:
    return one_line(", ".join(map(label, fields))) or None


def _mark(chart: Chart, points: Sequence[Point]) -> dict[str, Any]:
    if chart.kind == "bar":
        return {"type": "bar"}
    if chart.kind == "scatter":
        return {"type": "circle", "size": 36}  # A radius of 3, which _DOT looks for.
    stepped = tag_text(chart.options, "interpolate") == "step"
    # A line through one point is invisible.
    lonely = 1 in Counter(point.series for point in points).values()
    return {"type": "line", "interpolate": "step" if stepped else "linear", "point": lonely}


def _x_axis(chart: Chart, width: int) -> axes.Encoding:
    x, xs = chart.channels.x, list(dict.fromkeys(point.x for point in chart.points))
    if not is_continuous(x, chart.kind):
        return axes.category_axis([str(_key(at)) for at in xs], width, times=is_time(x))
    if is_time(x):
        return axes.time_axis({float(point.x): point.x_text for point in chart.points}, width)
    axis = axes.number_axis(x, list(map(float, xs)), width // 80)
    if chart.kind == "line":  # A line spans the whole width.
        axis["scale"]["nice"] = False
    axis["axis"] |= {"labelOverlap": True, "labelSeparation": 6}
    return axis
