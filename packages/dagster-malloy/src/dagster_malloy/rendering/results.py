"""Render a result as a table, a chart or a dashboard, according to its tags."""

from collections.abc import Sequence

from dagster_malloy.rendering.charts import (
    CHART_ROWS,
    NoChart,
    chart_kind,
    plan_chart,
    requested_kind,
)
from dagster_malloy.rendering.fields import Row, Rows, Tags, has, is_nest, label, nested, shown, tag
from dagster_malloy.rendering.markdown import NOTE_BYTES, counted, escape, joined, size, within
from dagster_malloy.rendering.pictures import picture
from dagster_malloy.rendering.tables import is_list, listed, table
from dagster_malloy.rendering.values import value_text
from dagster_malloy_warehouses.samples import Sample
from malloy_core.compile.types import Field

RESULT_BYTES = 200_000
MAX_CHARTS_IN_RANGE = 50
"""A run of more partitions than this shows tables only."""


def rows_needed(tags: Tags, fields: Sequence[Field], default: int) -> int:
    """Return how many rows to sample: `default`, or up to 1,000 for a chart that can be drawn."""
    kind = chart_kind(tags) if default and len(fields) != 1 else None
    return max(default, CHART_ROWS[kind]) if kind else default


def is_plain(tags: Tags) -> bool:
    """Tell whether a result with these tags is shown as a table of its rows."""
    return not (requested_kind(tags) or _is_dashboard(tags))


def _is_dashboard(tags: Tags) -> bool:
    return has(tags, "dashboard") or tag(tags, "viz") == "dashboard"


def render_result(
    fields: Sequence[Field],
    tags: Tags,
    sample: Sample,
    *,
    max_rows: int,
    budget: int = RESULT_BYTES,
    with_rows: bool = True,
) -> str:
    """Return at most `budget` bytes of Markdown, with at most `max_rows` rows or groups.

    `with_rows` adds a table of the first rows below a chart, which may leave columns out.
    A result that cannot be drawn is a table, with a note that says why.
    """
    rows = sample.rows, sample.total, sample.outline, sample.series
    result = Rows(shown(fields, sample.rows), tags, *rows)
    return _render(result, max_rows, budget, level=3, with_rows=with_rows)


def _render(result: Rows, max_rows: int, budget: int, level: int, with_rows: bool = False) -> str:
    if result.rows and _is_dashboard(result.tags):
        return _dashboard(result, max_rows, budget, level)
    try:
        return _chart(result, max_rows, budget, with_rows) or table(result, max_rows, budget)
    except NoChart as reason:
        note = reason.note()
        return joined(*within([note], budget), table(result, max_rows, budget - size(note) - 2))


def _chart(result: Rows, max_rows: int, budget: int, with_rows: bool) -> str | None:
    chart = plan_chart(result)
    if chart is None:
        return None
    drawn = joined(picture(chart), chart.notes)
    if size(drawn) > budget:
        raise NoChart(f"its {size(drawn) // 1000} kB would exceed the size limit")
    if with_rows and size(drawn) <= budget // 2:
        return joined(drawn, table(result, max_rows, budget // 2 - 2))
    return drawn


def _dashboard(result: Rows, max_rows: int, budget: int, level: int) -> str:
    budget -= NOTE_BYTES
    groups = (
        joined("---" if index else "", _group(result, row, max_rows, budget, level))
        for index, row in enumerate(result.rows[:max_rows])
    )
    kept = within(groups, budget)
    return joined(*kept, counted(len(kept), result.total, "groups"))


def _group(result: Rows, row: Row, max_rows: int, budget: int, level: int) -> str:
    """Render one row of a dashboard: its dimensions as a heading, its measures, then its nests."""
    nests = [field for field in result.fields if is_nest(field)]
    figures = [field for field in result.fields if field.measure and not is_nest(field)]
    title = " · ".join(
        f"{label(field)}: {value_text(row.get(field.name), field)}"
        for field in result.fields
        if not field.measure and not is_nest(field)
    )
    blocks = [_heading(title, level)] if title else []
    if figures:
        blocks.append(table(Rows(figures, {}, [row], 1), 1, budget // 2))
    level += bool(title)
    for index, field in enumerate(nests):
        blocks.append(_heading(label(field), level))
        share = (budget - size(joined(*blocks)) - NOTE_BYTES) // (len(nests) - index)
        nest = nested(field, row)
        blocks.append(
            listed(nest, max_rows) if is_list(field) else _render(nest, max_rows, share, level + 1)
        )
    return joined(*blocks)


def _heading(text: str, level: int) -> str:
    return f"{'#' * min(level, 6)} {escape(text)}"
