"""Materializes a model of any role."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from dagster_malloy.engine.building.column_lineage import with_lineage
from dagster_malloy.engine.building.notebooks import notebook_report
from dagster_malloy.engine.building.previews import query_result, with_samples
from dagster_malloy.engine.building.tables import build_table
from dagster_malloy.engine.building.wanted import Request
from dagster_malloy.engine.checks.audit import Audit
from dagster_malloy.engine.checks.contracts import require_declared_columns
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.partitions import partition_query, partitions_of
from dagster_malloy.engine.progress import optional_detail
from dagster_malloy.engine.results import ModelResult
from dagster_malloy.engine.reviews import require_reviewed
from dagster_malloy.engine.targets import Resolver, StoredTables
from dagster_malloy.engine.versions.recipes import current_code
from malloy_core.compile.types import Column
from malloy_core.errors import MalloyError


def materialize(
    context: Context, model: Model, audit: Audit, request: Request
) -> ModelResult | None:
    """Build the model behind its blocking checks. Returns None if one of them held it back."""
    started = time.perf_counter()
    with _explaining_outdated_upstream(context, model):
        if model.target:
            result = build_table(context, model, audit, request)
        else:
            result = _compute(context, model)
            result = result if audit.run() else None
    result = result and _with_environment(context.resolver, result)
    if result and context.options.traces_columns and result.fields:
        result = _with_column_lineage(context, result)
    return result and replace(result, seconds=time.perf_counter() - started)


@contextmanager
def _explaining_outdated_upstream(context: Context, model: Model) -> Iterator[None]:
    """Add to an error that a table which the model reads was built from other code."""
    graph, resolver = context.graph, context.resolver
    try:
        yield
    except MalloyError as error:
        read = (key for each in graph.computed_from([model.key]) for key in each.reads)
        # In an environment, a table that is outdated is never read.
        for key in () if resolver.environment else dict.fromkeys(read):
            # This only adds a hint. The error that is being raised is the one to report.
            with suppress(MalloyError):
                mark = resolver.mark(upstream) if (upstream := graph.models.get(key)) else None
                if not (upstream and mark and mark.fingerprint):
                    continue
                _, code = current_code(resolver, context.runner, upstream)
                if code.is_edit_of(mark):
                    error.hints += (
                        f'The table "{resolver.read_from(upstream)}" was built on '
                        f"{mark.began:%Y-%m-%d %H:%M} UTC from other code than its query has now. "
                        f'Materialize "{upstream.label}" first.',
                    )
        raise


def _with_column_lineage(context: Context, result: ModelResult) -> ModelResult:
    notes = list(result.notes)
    with optional_detail("column lineage to the raw tables", notes, context.options.wording):
        result = with_lineage(context, result)
    return replace(result, notes=tuple(notes))


def _with_environment(resolver: Resolver, result: ModelResult) -> ModelResult:
    """Say where the model was written, and which of its inputs came from production."""
    if not resolver.environment:
        return result
    model, name = result.model, resolver.environment
    tables = resolver.choices(resolver.inputs.named_in(result.reads))
    read_from = {label: name if c.in_environment else "production" for label, c in tables.items()}
    notes = (
        f"Read {label} from {'the environment' if c.in_environment else 'production'} ({c.target})."
        for label, c in tables.items()
    )
    return replace(
        result,
        environment=name,
        target=resolver.written_to(model) if model.target else None,
        read_from=read_from,
        notes=(*notes, *result.notes),
    )


def source_result(context: Context, model: Model) -> ModelResult:
    """Compile a source against the live tables. It stores nothing."""
    require_declared_columns(context, model, None)
    fields = context.runner.fields(model.node, StoredTables(context.resolver))
    # The database's types, or Malloy's for the fields that are computed.
    columns = (Column(f.name, f.database_type or f.type + "[]" * f.dimensions) for f in fields)
    return ModelResult(model, fields=fields, columns=tuple(columns))


def _compute(context: Context, model: Model) -> ModelResult:
    if model.role == "notebook":
        text = context.runner.compiler.text(model.node.file)
        report, rollup = notebook_report(model.node, text, partial(context.query, ad_hoc=True))
        return ModelResult(model, report=report, rollup=rollup)
    if model.role == "source":
        return source_result(context, model)

    require_reviewed(context.resolver, model.node)
    partitions = partitions_of(model, context.options.partitions)
    query, wanted = partition_query(context, model, partitions)
    if model.role == "dashboard":
        return with_samples(query_result(model, query, query.columns()), query, query.sample, {}, 0)
    require_declared_columns(context, model, query)
    query = query.typed(wanted)
    frame = query.fetch()
    result = replace(query_result(model, query, query.columns()), frame=frame)
    return with_samples(
        result,
        query,
        lambda limit: query.sample_of(frame, limit),
        partitions,
        context.options.preview_rows,
        frame.height,
    )
