"""MetricFlow's `Dimension('order__status')` and its like, and the filters that hold them."""

import ast
import re
from collections.abc import Callable

from sqlglot import exp

from dagster_malloy.dbt_import.semantics import expressions
from dagster_malloy.dbt_import.semantics.dimensions import METRIC_TIME
from dagster_malloy.dbt_import.semantics.sources import Source
from dagster_malloy.dbt_import.semantics.values import TIMES, UntranslatableError, Value, truncated

_CALLS: dict[str, Callable[..., tuple[list[object], object]]] = {
    "Dimension": lambda name, entity_path=(): ([*(entity_path or ()), name], None),
    "Entity": lambda entity_name, entity_path=(): ([*(entity_path or ()), entity_name], None),
    "TimeDimension": lambda time_dimension_name, time_granularity_name=None, entity_path=(): (
        [*(entity_path or ()), time_dimension_name],
        time_granularity_name,
    ),
}
"""With MetricFlow's parameters. Each gives the path to an item, and its granularity."""
_GRAIN = re.compile(r"(?:nano|micro|milli)?second|minute|hour|day|week|month|quarter|year")
_JINJA = re.compile(r"\{\{-?(.*?)-?\}\}", re.DOTALL)
_MARK = "dbt_item_"


def _parse(call: str) -> tuple[list[str], str]:
    """Return the entities that lead to an item followed by its name, and the granularity."""
    unknown = UntranslatableError(
        "It uses Jinja other than `Dimension`, `TimeDimension` or `Entity`."
    )
    try:
        node, grain = ast.parse(call.strip(), mode="eval").body, None
        match node:
            case ast.Call(func=ast.Attribute(value=inner, attr="grain"), args=[argument]):
                node, grain = inner, ast.literal_eval(argument)
        match node:
            case ast.Call(func=ast.Name(id="Metric")):
                raise UntranslatableError("It filters on another metric, which takes a subquery.")
            case ast.Call(func=ast.Name(id=kind)) if kind in _CALLS:
                named = {str(each.arg): ast.literal_eval(each.value) for each in node.keywords}
                path, own_grain = _CALLS[kind](*map(ast.literal_eval, node.args), **named)
            case _:
                raise unknown
    except (SyntaxError, ValueError, TypeError):
        raise unknown from None
    parts = "__".join(map(str, path)).lower().split("__")
    suffix = parts.pop() if len(parts) > 1 and _GRAIN.fullmatch(parts[-1]) else ""
    return parts, str(grain or own_grain or suffix).lower()


def _find(
    source: Source, parts: list[str], *, has_joins: bool = True
) -> list[tuple[tuple[str, ...], Source]]:
    """Return the shortest ways to the source that has an item: the joins' names, and the source."""
    *links, name = parts
    model = source.model
    has_item = name in source.dimension_fields or name in source.entity_fields
    if not links:
        return [((), source)] if has_item else []
    own = {entity.name.lower() for entity in model.entities if entity.type != "foreign"}
    if has_item and len(links) == 1 and links[0] in (*own, (model.primary_entity or "").lower()):
        return [((), source)]
    return [
        ((join.name, *joins), owner)
        for join in source.joins
        if has_joins and links[0] in join.entities
        for joins, owner in _find(join.target, parts[1:], has_joins=join.is_whole)
    ]


def item(source: Source, call: str, time: str | None, *, needs_grain: bool = False) -> Value:
    """Return the field for a call. `time` is the dimension that `metric_time` stands for.

    `needs_grain` says that the metric has a granularity of its own for `metric_time`.
    """
    parts, grain = _parse(call)
    spelt = "__".join(parts)
    if parts == [METRIC_TIME]:
        if needs_grain and not grain:
            raise UntranslatableError("It filters on `metric_time` and states no granularity.")
        parts = [(time or "").lower()]
    ways = _find(source, parts)
    if not ways and len(parts) == 2:  # MetricFlow lets the first of two joins go unsaid.
        firsts = sorted({entity for join in source.joins for entity in join.entities})
        longer = (way for first in firsts for way in _find(source, [first, *parts]))
        ways = [way for way in longer if len(way[0]) == 2]
    if len(ways) != 1:
        raise UntranslatableError(f"No one field of `{source.name}` or its joins is `{spelt}`.")
    (joins, owner), name = ways[0], parts[-1]
    value = owner.dimension_fields.get(name) or owner.entity_fields[name]
    if grain and grain != owner.grains.get(value):
        if value.type not in TIMES:
            raise UntranslatableError(f"`{spelt}` is not a time.")
        value = owner.as_field(truncated(value, grain), f"{value.path[-1]}_{grain}")
    return value.through(joins)


def condition(source: Source, template: str, time: str | None, *, needs_grain: bool = False) -> str:
    """Translate a filter."""
    items: dict[str, Value] = {}

    def marked(call: re.Match[str]) -> str:
        items[mark := f"{_MARK}{len(items)}"] = item(source, call[1], time, needs_grain=needs_grain)
        return mark

    def resolve(column: exp.Column) -> Value:
        if column.table or column.name.lower() not in items:
            raise UntranslatableError(
                "Its filter names a column, and not a dimension or an entity."
            )
        return items[column.name.lower()]

    sql = _JINJA.sub(marked, template)
    used = {c.name.lower() for c in expressions.parsed(sql, source.dialect).find_all(exp.Column)}
    if items.keys() - used or "{%" in sql or "{#" in sql:
        raise UntranslatableError("Its filter uses Jinja other than for a dimension or an entity.")
    return expressions.of_row(sql, source.dialect, resolve, "boolean").text
