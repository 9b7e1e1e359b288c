"""Takes the first rows of a result, for its preview, report and metrics."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec

from dagster_malloy.engine.building.strategies.incremental import start_of
from dagster_malloy.engine.building.wanted import Wanted
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.partitions import Partitions, partitions_of
from dagster_malloy.engine.progress import optional_detail
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.results import ModelResult
from dagster_malloy_warehouses.build.decisions import Build
from dagster_malloy_warehouses.build.partition_filter import predicate
from dagster_malloy_warehouses.build.publishing import Built
from dagster_malloy_warehouses.samples import Sample
from dagster_malloy_warehouses.syntax import RESULT, select_from
from malloy_core.compile.types import Column

_INDEX, _RANK = "malloy_partition_index", "malloy_partition_rank"


def query_result(model: Model, query: BoundQuery, columns: tuple[Column, ...]) -> ModelResult:
    """Return what is known of a model's result before any row is read."""
    fields, tags = query.query.fields, query.query.tags
    sql, reads = query.compiled_sql, query.query.reads
    result = ModelResult(model, sql=sql, fields=fields, tags=tags, columns=columns, reads=reads)
    return replace(result, rollup=str(query.query.routing))


def table_result(options: RunOptions, wanted: Wanted, build: Build, built: Built) -> ModelResult:
    """Return what a run reports of a table that it has built or skipped, with a preview."""
    query, notes = wanted.query, [*built.notes, *wanted.notes]
    if build.query is not query.query:
        query = replace(query, query=build.query, compiled_sql=build.query.sql)
    result = replace(
        query_result(wanted.model, query, query.named(built.columns)),
        reason=built.reason,
        ddl=built.ddl,
        row_count=built.row_count,
        data_version=built.mark.data_version if built.mark else "",
        skipped=built.skipped,
        start=None if built.skipped else start_of(build),
        counts=built.counts,
        has_versions=build.strategy.keeps_history,
    )
    if options.previews and built.row_count is None and build.strategy.keeps_rows:
        with optional_detail("row count", notes, options.wording):
            result = replace(result, row_count=query.adapter.cheap_row_count(build.target))
    with optional_detail("preview", notes, options.wording):
        result = _with_preview(options, result, query, build, built)
    return replace(result, notes=tuple(notes))


def _with_preview(
    options: RunOptions, result: ModelResult, query: BoundQuery, build: Build, built: Built
) -> ModelResult:
    adapter, preview_rows = query.adapter, options.preview_rows
    if not options.previews:
        is_whole = result.row_count is not None and not result.model.is_partitioned
        return result if is_whole else replace(result, row_count=built.partition_row_count)
    if result.model.role == "view" and (adapter.bills_bytes or not preview_rows):
        return result
    if built.skipped and build.strategy.keeps_rows:  # Its preview is of the rows that a run wrote.
        return result
    relation = adapter.relation(build.target)
    # Only a watermark keeps such a database from billing the whole table for this run's rows.
    is_cheap = not adapter.bills_bytes or start_of(build) is not None
    if partitions := partitions_of(result.model, options.partitions):
        stored = query.reading(relation, predicate(adapter, (*partitions.values(),), built.columns))
        total = None if build.full_refresh else built.partition_row_count
        take = partial(stored.sample, total=total)
    else:
        rows = build.strategy.latest_rows(adapter, built.columns) if is_cheap else None
        if result.has_versions:
            result, query, rows = _of_versions(result, query, built, rows)
        elif result.start is not None:
            which = f"Only the rows from {result.start} on, which this run recomputed"
            result = replace(result, sampled=which)
        if rows:  # To sort or count the others would cost more with every run.
            stored = query.reading(relation, rows)
            total = built.partition_row_count
            take = partial(stored.sample, total=total)
            sampled = with_samples(result, stored, take, {}, preview_rows, total)
            return replace(sampled, row_count=result.row_count)
        stored, total = query.reading(relation), result.row_count
        take = partial(
            adapter.sample_table, build.target, stored.query, total=total, built=built.columns
        )
    return with_samples(result, stored, take, partitions, preview_rows, total)


def _of_versions(
    result: ModelResult, query: BoundQuery, built: Built, current: str | None
) -> tuple[ModelResult, BoundQuery, str | None]:
    """Choose a snapshot's rows and their order. Without `current`, they can only be listed."""
    from dagster_malloy.rendering.results import is_plain

    if not current:
        return replace(result, sampled="Some of all the versions"), query, None
    which = "Only the current versions"
    start = query.adapter.column_in(built.columns, result.model.tags.valid_from)
    # A chart or a metric must not take several versions of a row.
    if start and is_plain(result.tags) and built.partition_row_count != 1:
        if result.row_count is not None:  # Otherwise the history is too large to read for this.
            which, current = "All the versions", None
        newest = msgspec.structs.replace(query.query, order_by=((start.name, "desc"),))
        which, query = f"{which}, newest first", replace(query, query=newest)
    return replace(result, sampled=which), query, current


def with_samples(
    result: ModelResult,
    query: BoundQuery,
    take: Callable[[int], Sample],
    partitions: Partitions,
    preview_rows: int,
    total: int | None = None,
) -> ModelResult:
    """Return the result with its first rows, or with those of each partition.

    `take` samples the query, and is called at most once. `total` is its size, if known.
    """
    # Imported here, since a build in the terminal has no previews.
    from dagster_malloy.engine.building.line_charts import with_outline
    from dagster_malloy.rendering.reports import REPORT_ROWS
    from dagster_malloy.rendering.results import MAX_CHARTS_IN_RANGE, rows_needed

    shown = max(preview_rows, REPORT_ROWS * result.model.node.definition.dashboard)
    tags = result.tags if len(partitions) <= MAX_CHARTS_IN_RANGE else {}
    limit = rows_needed(tags, result.fields, shown)
    if len(partitions) > 1:
        return replace(result, partitions=_sample_each(query, partitions, limit or 1))
    # With nothing to show, a single row is still wanted for its metrics.
    sample = with_outline(query, take(limit or int(total in (1, None))))
    if partitions:
        return replace(result, partitions=dict.fromkeys(partitions, sample))
    return replace(result, sample=sample, row_count=sample.total)


def _sample_each(query: BoundQuery, partitions: Partitions, limit: int) -> dict[str, Sample]:
    """Return each partition's size and first rows. Only a long line chart adds a statement."""
    from dagster_malloy.engine.building.line_charts import with_outline

    adapter, columns = query.adapter, query.columns()
    cases = " ".join(
        f"WHEN {predicate(adapter, (partition,), columns)} THEN {number}"
        for number, partition in enumerate(partitions.values())
    )
    index, rank = adapter.quote(_INDEX), adapter.quote(_RANK)
    indexed = select_from(query.query.sql, f"{RESULT}.*, CASE {cases} END AS {index}")
    totals = dict(adapter.execute(select_from(indexed, f"{index}, COUNT(*)") + " GROUP BY 1"))

    order = adapter.order_by(query.query) or f"ORDER BY {index}"
    ranked = select_from(
        indexed, f"{RESULT}.*, ROW_NUMBER() OVER (PARTITION BY {index} {order}) AS {rank}"
    )
    first = msgspec.structs.replace(
        query.query, sql=f"{select_from(ranked)} WHERE {rank} <= {limit}"
    )
    count = sum(min(limit, int(total)) for total in totals.values())
    rows: dict[int, list[dict[str, object]]] = {}
    for row in adapter.sample(first, count, count).rows:
        del row[_RANK]
        rows.setdefault(int(row.pop(_INDEX)), []).append(row)
    return {
        key: with_outline(
            query.reading(query.relation, predicate(adapter, (partition,), columns)),
            Sample(tuple(rows.get(number, ())), int(totals.get(number, 0))),
        )
        for number, (key, partition) in enumerate(partitions.items())
    }
