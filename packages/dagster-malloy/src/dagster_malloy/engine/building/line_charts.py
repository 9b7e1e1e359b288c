"""Picks the points of a line chart in the database, if its result has more rows than a sample."""

from dataclasses import replace

from msgspec import structs

from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.rendering.charts import CHART_ROWS, lines_of
from dagster_malloy.rendering.fields import Rows, shown
from dagster_malloy_warehouses.samples import Sample
from dagster_malloy_warehouses.syntax import RESULT, select_from
from malloy_core.compile.types import Field

_PREFIX = "malloy_line_"


def with_outline(query: BoundQuery, sample: Sample) -> Sample:
    """Return the sample, with rows that trace each series from end to end.

    Each series is cut into equal stretches, and keeps the highest and lowest point of each.
    """
    if not CHART_ROWS["line"] <= len(sample.rows) < sample.total:
        return sample
    rows = Rows(shown(query.query.fields, sample.rows), query.query.tags, sample.rows, sample.total)
    if not (lines := lines_of(rows)):
        return sample
    adapter, (channels, most) = query.adapter, lines
    columns = adapter.result_columns(query.query.sql)

    def value(field: Field) -> str:
        return f"{RESULT}.{adapter.quote(field.name)}"

    def comparable(field: Field) -> str:
        column = adapter.column_in(columns, field.name)
        assert column is not None
        as_key = adapter.as_text if adapter.is_float(column) else adapter.comparable
        return as_key(column, value(field))

    def adding(sql: str, **values: str) -> str:
        named = (f"{sql} AS {own(name)}" for name, sql in values.items())
        return select_from(sql, ", ".join([f"{RESULT}.*", *named]))

    def own(name: str) -> str:
        return adapter.quote(_PREFIX + name)

    def rank(by: list[str], order: str, function: str = "ROW_NUMBER()") -> str:
        partition = f"PARTITION BY {', '.join(by)} " * bool(by)
        return f"{function} OVER ({partition}{order and f'ORDER BY {order}'})"

    x, series = comparable(channels.x), [*map(comparable, channels.series)]
    x = value(channels.x) if channels.x.type == "number" else x
    stretches = max(CHART_ROWS["line"] // ((most if series else 1) * len(channels.ys)), 1)
    size = " + ".join(f"ABS(COALESCE({value(y)}, 0) * 1e0)" for y in channels.ys)
    sql = adding(
        f"{select_from(query.query.sql)} WHERE {value(channels.x)} IS NOT NULL",
        size=rank(series, "", f"SUM({size})"),
        stretch=rank(series, x, f"NTILE({stretches})"),
    )
    kept = {"first": rank(series, x), "last": rank(series, f"{x} DESC")}
    for index, y in enumerate(channels.ys):
        for way in ("ASC", "DESC"):
            order = f"{value(y)} {way} NULLS LAST, {x}"
            kept[f"{way.lower()}_{index}"] = rank([*series, own("stretch")], order)
    by_size = ", ".join([f"{own('size')} DESC", *series])
    sql = adding(sql, place=rank([], by_size, "DENSE_RANK()"), **kept)
    sql = adding(sql, count=rank([], "", f"MAX({own('place')})"))
    names = [*map(value, (channels.x, *channels.series, *channels.ys)), own("count")]
    where = f"{own('place')} <= {most} AND 1 IN ({', '.join(map(own, kept))})"
    limit = most * 2 * (stretches * len(channels.ys) + 1)
    sql = f"{select_from(sql, ', '.join(dict.fromkeys(names)))} WHERE {where}"
    by_x = structs.replace(query.query, sql=sql, order_by=((channels.x.name, "asc"),))
    points = adapter.sample(by_x, limit, limit).rows
    count = int(points[0][f"{_PREFIX}count"]) if points else 0
    return replace(sample, outline=points, series=count)
