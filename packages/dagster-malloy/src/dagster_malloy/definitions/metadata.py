"""The metadata of a materialization, and of a check's result."""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from dagster import (
    AssetCheckSeverity,
    AssetKey,
    MetadataValue,
    TableColumn,
    TableColumnDep,
    TableColumnLineage,
    TableSchema,
)
from msgspec import Struct

from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.progress import counted, describe_error, optional_detail
from dagster_malloy.engine.results import CheckResult, ModelResult
from dagster_malloy.rendering.lineage import render_column_lineage
from dagster_malloy.rendering.markdown import code_block, escape, joined
from dagster_malloy.rendering.reports import REPORT_ROWS, render_report
from dagster_malloy.rendering.results import MAX_CHARTS_IN_RANGE, is_plain, render_result
from dagster_malloy_warehouses.samples import Sample
from malloy_core.compile.types import Field
from malloy_core.redaction import redact

Metadata = dict[str, Any]

_MAX_SQL_CHARACTERS = 200_000
_MIN_SQL_CHARACTERS = 4_000


class Described(Struct, frozen=True):
    """A materialization's metadata."""

    shared: Metadata
    each: dict[str, Metadata]
    """In a range, what is particular to each partition."""
    notes: list[str]
    """What is missing, and why."""


def sql_block(sql: str, limit: int = _MAX_SQL_CHARACTERS) -> MetadataValue[Any]:
    text = redact(sql.strip())
    if len(text) > limit:
        text = f"{text[:limit]}\n-- Cut here, of {len(text):,} characters."
    return MetadataValue.md(code_block(text, "sql"))


def describe(result: ModelResult, preview_rows: int) -> Described:
    """Return a materialization's metadata. The rows are published, so this never raises."""
    described = Described(_of_build(result), {}, [])
    shared = described.shared

    def add(to: Metadata, what: str, make: Callable[..., Metadata], *arguments: object) -> None:
        with optional_detail(what, described.notes, {}):
            to |= make(*arguments)

    if result.sample:
        add(shared, "preview", _of_sample, result, result.sample, preview_rows, result.sampled)
    for key, sample in result.partitions.items():
        own = described.each.setdefault(key, {}) if len(result.partitions) > 1 else shared
        own["dagster/partition_row_count"] = sample.total
        add(own, "preview", _of_sample, result, sample, preview_rows, f"Only the partition {key}")
    if any("preview" in own for own in described.each.values()):
        # Dagster lists a partition's own entries last, below the SQL, unless they replace one.
        shared["preview"] = MetadataValue.md("Each partition has its own preview.")
    if result.model.role == "notebook":
        shared["report"] = MetadataValue.md(render_report(result.report))
    add(shared, "column lineage", _of_columns, result)
    # Dagster repeats this in the event of each partition, and a range's SQL has a part for each.
    limit = max(_MAX_SQL_CHARACTERS // max(len(result.partitions), 1), _MIN_SQL_CHARACTERS)
    for name, sql in (("compiled_sql", result.sql), ("ddl", result.ddl)):
        if sql:
            shared[name] = sql_block(sql, limit if name == "ddl" else _MAX_SQL_CHARACTERS)
    return described


def describe_check(result: CheckResult, options: RunOptions) -> dict[str, Any]:
    """Return the fields of a check's event."""
    check = result.check
    metadata: Metadata = {}
    description = f"{result.invalid_count:,} invalid" if result.invalid_count else None
    if result.finding:
        description = f"Found {result.finding}."
    if result.error:
        description = "The check could not run."
        metadata = {"error": MetadataValue.text(describe_error(result.error, options.wording))}
    else:
        metadata["invalid_count"] = MetadataValue.int(result.invalid_count)
        if (sample := result.failing_rows) and sample.rows:
            table = render_result(result.fields, {}, sample, max_rows=options.preview_rows)
            metadata["failing_rows"] = MetadataValue.md(table)
        if result.newest and result.age is not None:
            metadata["newest_row"] = MetadataValue.timestamp(result.newest)
            metadata["age_seconds"] = MetadataValue.float(result.age.total_seconds())
        if result.rollup:
            metadata["malloy/rollup"] = MetadataValue.text(result.rollup)
        metadata["compiled_sql"] = sql_block(result.sql)
    warns = result.severity == "warn"
    return {
        "passed": result.passed,
        "asset_key": AssetKey(check.key),
        "check_name": check.name,
        "severity": AssetCheckSeverity.WARN if warns else AssetCheckSeverity.ERROR,
        "description": description,
        "metadata": metadata,
    }


def _of_build(result: ModelResult) -> Metadata:
    """What a run did to a table, why, and where."""
    start = result.start
    found = {
        "execution_duration_seconds": round(result.seconds, 4),
        "dagster/row_count": result.row_count,
        "malloy/reason": result.reason or None,
        "malloy/rollup": result.rollup or None,
        "malloy/skipped": result.skipped or None,
        "malloy/start": start if isinstance(start, int | float | None) else str(start),
        **{f"malloy/rows_{verb}": count for verb, count in result.counts.items()},
        "malloy/environment": result.environment or None,
        "malloy/read_from": dict(result.read_from) or None,
        "dagster/table_name": result.target and str(result.target),
    }
    return {name: value for name, value in found.items() if value is not None}


def _of_sample(result: ModelResult, sample: Sample, preview_rows: int, which: str) -> Metadata:
    found = _metrics(sample.rows[0]) if sample.total == 1 else {}
    tags = result.tags if len(result.partitions) <= MAX_CHARTS_IN_RANGE else {}
    shown = {
        "report": REPORT_ROWS * result.model.node.definition.dashboard,
        "preview": preview_rows * (result.model.role != "dashboard"),
    }
    fields = result.fields
    if result.has_versions and is_plain(tags):
        period = result.model.tags.valid_from, result.model.tags.valid_to
        stored = {name.casefold(): name for row in sample.rows[:1] for name in row}
        fields += tuple(Field(stored.get(name.casefold(), name), "timestamp") for name in period)
    whole = (
        "" if result.row_count is None else f" The table has {counted(result.row_count, 'row')}."
    )
    caption = which and f"*{escape(which)}.{whole}*"
    for name, rows in shown.items():
        if rows:
            text = render_result(fields, tags, sample, max_rows=rows)
            found[name] = MetadataValue.md(joined(caption, text))
    return found


def _of_columns(result: ModelResult) -> Metadata:
    """The columns' types and docs, and the upstream columns that each is computed from."""
    if not result.fields:
        return {}
    docs = {field.name: redact(field.doc) for field in result.fields}
    if result.has_versions:
        tags = result.model.tags
        docs[tags.valid_from] = "When this version of the row began, in UTC."
        docs[tags.valid_to] = "When this version ended, in UTC. Null while it is current."
    schema = [TableColumn(c.name, c.type, docs.get(c.name) or None) for c in result.columns]

    deps = {
        name: [TableColumnDep(AssetKey(key), column) for key, column in columns]
        for name, columns in result.direct_columns.items()
    }
    found: Metadata = {"dagster/column_schema": TableSchema(schema)}
    if deps:
        found["dagster/column_lineage"] = TableColumnLineage(deps)
    # Only Dagster+ draws the lineage, so it is also written out.
    if any(result.raw_columns.values()):
        found["column_sources"] = MetadataValue.md(render_column_lineage(result.raw_columns))
    return found


def _metrics(row: Mapping[str, Any]) -> Metadata:
    """The numbers of a result's only row, typed so that Dagster plots them."""
    found: Metadata = {}
    for name, value in row.items():
        if type(value) is int or (isinstance(value, Decimal) and value.as_tuple().exponent == 0):
            found[f"metric/{name}"] = int(value)
        elif isinstance(value, float | Decimal) and math.isfinite(value):
            found[f"metric/{name}"] = float(value)
    return found
