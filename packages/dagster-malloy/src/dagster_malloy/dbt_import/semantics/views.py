"""dbt's saved queries, as views of the source that has their metrics."""

from collections.abc import Iterable, Mapping

from dagster_malloy.dbt_import.names import Names
from dagster_malloy.dbt_import.project import Note, Topic
from dagster_malloy.dbt_import.semantics import filters
from dagster_malloy.dbt_import.semantics.dimensions import METRIC_TIME
from dagster_malloy.dbt_import.semantics.sources import Definition, Source
from dagster_malloy.dbt_import.semantics.specs import SavedQuery, templates
from dagster_malloy.dbt_import.semantics.values import UntranslatableError, attempt
from malloy_core.vocabulary import identifier


def add_views(
    queries: Iterable[SavedQuery], homes: Mapping[str, Source], notes: list[Note]
) -> None:
    """`homes` has the source of each metric that was translated."""
    for query in queries:
        with attempt(notes, query.name):
            source, text = _view(query, homes)
            name = source.names.take(query.name, f"{query.name}_view")
            source.views[name] = Definition(text, query)
            if query.exports:
                why = (
                    "The saved query is a view of its source, and is not exported. To store it, "
                    "tag the view `#(dagster) materialize=table`."
                )
                notes.append(Note(Topic.DIFFERENT, query.name, why))


def _view(query: SavedQuery, homes: Mapping[str, Source]) -> tuple[Source, str]:
    params = query.query_params
    if lacking := [name for name in params.metrics if name not in homes]:
        raise UntranslatableError(f"It reads `{lacking[0]}`, which was not translated.")
    sources = {homes[name] for name in params.metrics}
    if len(sources) != 1:
        raise UntranslatableError("A view is of one source, and this saved query is not.")
    if params.order_by or params.limit is not None:
        raise UntranslatableError("A saved query with `order_by` or `limit` is not translated.")
    source = sources.pop()
    time = METRIC_TIME if METRIC_TIME in source.dimension_fields else None
    names, groups = Names(params.metrics), []
    for value in dict.fromkeys(filters.item(source, call, time) for call in params.group_by):
        name = names.take(value.path[-1], "_".join(value.path))
        groups.append(
            value.text if name == value.path[-1] else f"{identifier(name)} is {value.text}"
        )
    parts = {
        "where": [filters.condition(source, each, time) for each in templates(params.where)],
        "group_by": groups,
        "aggregate": list(map(identifier, dict.fromkeys(params.metrics))),
    }
    lines = [f"  {keyword}: {', '.join(items)}" for keyword, items in parts.items() if items]
    return source, "\n".join(["{", *lines, "}"])
