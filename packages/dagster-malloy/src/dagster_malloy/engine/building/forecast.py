"""Decides on a table as a build would, and writes nothing.

Its readers are then decided on against the mark and the columns that the build would have left.
"""

from msgspec import structs

from dagster_malloy.engine.building.dry_run import Rehearsal, stand_ins
from dagster_malloy.engine.building.hidden_columns import hidden_from, hidden_upstream
from dagster_malloy.engine.building.models import source_result
from dagster_malloy.engine.building.wanted import Request, Wanted, read_stored, resolve
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Key, Model
from dagster_malloy.engine.targets import Foreseen
from dagster_malloy_warehouses.build.decisions import Build, decide, marks_after
from dagster_malloy_warehouses.build.eras import has_other_code
from dagster_malloy_warehouses.build.lags import Lags
from dagster_malloy_warehouses.build.pipeline import rehearse, rehearse_change
from dagster_malloy_warehouses.build.strategies.base import Decision
from dagster_malloy_warehouses.syntax import subquery
from malloy_core.errors import MalloyError


def forecast(
    context: Context, model: Model, request: Request, foreseen: dict[Key, Foreseen]
) -> Decision | None:
    """Return what a build would do with a model's table, and add that table to `foreseen`.

    A model with no table gets a decision only if it would fail, and so hold up its readers.
    """
    doubt = ""
    try:
        doubt = hidden_from(context.resolver, foreseen, model)
        if model.target:
            return _table(context, resolve(context, model, request), foreseen, doubt)
        if model.role == "source":
            source_result(context, model)
    except MalloyError as error:
        error.assets = error.assets or [model.label]
        doubt = doubt or hidden_upstream(context.resolver, foreseen, [model.node], error)
        if doubt and not error.remedy:
            return Decision("unknown", f"unknown: it depends on {doubt}. Without them: {error}")
        return Decision.refuse(error)
    return None


def _table(context: Context, wanted: Wanted, foreseen: dict[Key, Foreseen], doubt: str) -> Decision:
    build, adapter = read_stored(context, wanted), wanted.query.adapter
    if (decision := decide(build)).error:
        decision.error.assets = decision.error.assets or [wanted.model.label]
        return decision
    reads = context.resolver.inputs.through_views(wanted.inputs)
    tables = ((read.builder, foreseen.get(read.builder.key)) for read in reads)
    earlier = [f"`{each.node.title}`" for each, table in tables if table and not table.has_its_rows]
    knows_rows = not earlier and build.source is adapter
    rehearsal = stand_ins(adapter, build)
    if decision.action != "skip":
        rehearse(adapter, build, rehearsal.result)
        rows = subquery(build.query.sql) if knows_rows else None
        rehearse_change(adapter, build, rows, rehearsal.result)
    after = foreseen[wanted.model.key] = _after(wanted, build, decision, rehearsal)

    unless = ""
    if decision.protects_rows and not knows_rows:
        unless = "it is refused if that would lose stored rows"
    elif earlier and context.graph.options.skip_unchanged and decision.action != "create":
        unless = "it may be skipped if its inputs come out the same"
    if unless and earlier:
        unless += f", which depends on the new rows of {', '.join(dict.fromkeys(earlier))}"
    mixing = ""
    # A partitioned table records no eras.
    if after.mark and (has_other_code(after.mark.eras) or not after.mark.eras):
        mixing = build.strategy.mixing(adapter, build.basis, after.mark)
    remarks = [decision.reason, unless, doubt and f"it may fail, which depends on {doubt}", mixing]
    rollup = "" if decision.action == "skip" else str(build.query.routing)
    return structs.replace(decision, reason="; ".join(filter(None, remarks)), rollup=rollup)


def _after(wanted: Wanted, build: Build, decision: Decision, rehearsal: Rehearsal) -> Foreseen:
    basis = build.basis
    stored, (whole, partial) = basis.mark, marks_after(build, basis)
    mark = whole
    if stored and decision.action in ("merge", "skip"):
        mark = structs.replace(partial, lags=(partial.lags or Lags()) | (stored.lags or Lags()))
    is_edit = not stored or build.code.is_edit_of(stored) or stored.strategy != mark.strategy
    is_same = decision.action == "skip" or (build.strategy.kind == "view" and not is_edit)
    if is_same or (decision.action == "merge" and not is_edit):
        return Foreseen(wanted.query.adapter.relation(basis.target), mark, has_its_rows=is_same)
    return Foreseen(rehearsal.table, mark, columns=rehearsal.columns)
