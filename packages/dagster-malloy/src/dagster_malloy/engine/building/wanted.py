"""Resolves a model to the table that is wanted, and reads what is stored. Nothing is written."""

from dataclasses import replace

from msgspec import Struct

from dagster_malloy.engine.building import skipping
from dagster_malloy.engine.building.ownership import require_abandoned
from dagster_malloy.engine.building.run_givens import refuse_run_givens, run_givens
from dagster_malloy.engine.building.strategies import incremental
from dagster_malloy.engine.building.strategies.choice import is_archive, strategy_of
from dagster_malloy.engine.building.upstream_code import require_current_upstream
from dagster_malloy.engine.checks.contracts import require_declared_columns
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.hidden_edges import require_ordered
from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.partitions import Partitions, partition_query, partitions_of
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.reviews import require_reviewed
from dagster_malloy.engine.versions.recipes import code_of
from dagster_malloy_warehouses.build import planning
from dagster_malloy_warehouses.build.decisions import Build
from dagster_malloy_warehouses.build.recipe import Difference
from dagster_malloy_warehouses.build.repairs import Since
from dagster_malloy_warehouses.build.strategies import Strategy, Table
from dagster_malloy_warehouses.build.strategies.base import Basis
from dagster_malloy_warehouses.build.strategies.snapshot import period_of
from dagster_malloy_warehouses.relations import TableLayout
from malloy_core.errors import MalloyError, Remedy, with_remedy

_UNNAMED = "To give it an ordinary run, select it without naming it, as a table downstream."
_BY_HAND = (
    "Mend it in the database, while no build runs: delete the wrong versions, and set the end of "
    "each version that they closed to null. Then build it without `since`."
)


class Request(Struct, frozen=True):
    """What a run asks of one table, beyond the run's options."""

    adopt: bool = False
    discard_history: bool = False
    """The table is named, so a full refresh or a repair may drop rows that it alone has."""
    reason: str = ""
    """Why `--changed` chose it."""


class Wanted(Struct, frozen=True):
    """The table that a model should have after this run."""

    model: Model
    request: Request
    query: BoundQuery
    """Bound to the database that stores it. Only the build runs it, on `Build.source`."""
    build: Build
    inputs: list[ModelRead]
    partitions: Partitions
    notes: tuple[str, ...]
    """Lines for the log."""


def resolve(context: Context, model: Model, request: Request) -> Wanted:
    """Compile a model, and work out its target, strategy, code and inputs."""
    options, resolver = context.options, context.resolver
    require_reviewed(resolver, model.node)
    kept = _kept_from_refresh(context, model, request) if options.full_refresh else ""
    notes = [f"The full refresh kept its stored rows, since {kept}"] * bool(kept)
    refreshes = options.full_refresh and not kept
    partitions = partitions_of(model, options.all_partitions if refreshes else options.partitions)
    query, partition_filter = partition_query(context, model, partitions)
    require_declared_columns(context, model, query)
    inputs = resolver.inputs.of(model.node, query.query)
    require_ordered(resolver.inputs, model, inputs)

    strategy = strategy_of(
        model, partition_filter, options.full_refresh and request.discard_history
    )
    if strategy.keeps_history:
        refuse_run_givens(context, model, inputs)
    if strategy.kind == "view" and query.adapter.binds_views:
        chosen = resolver.choices(inputs).values()
        if any(not choice.in_environment for choice in chosen):
            strategy = Table()
            notes.append("It is a table here, since a view would keep production's from changing.")
    build = replace(
        build_of(context, model, query, strategy),
        code=code_of(resolver, model, query.query, context.runner.givens),
        adopt=request.adopt,
        full_refresh=refreshes,
        since=_repair(context, model, strategy, request, notes),
        start_from=model.target if resolver.environment else None,
        givens=run_givens(context, model, inputs),
    )
    if build.since:
        notes += require_current_upstream(context, model)
    build = replace(
        incremental.with_lags(context, build), proof=skipping.proof(context, model, build)
    )
    query = replace(query, adapter=resolver.adapter_of(model))
    return Wanted(model, request, query, build, inputs, partitions, tuple(notes))


def build_of(context: Context, model: Model, query: BoundQuery, strategy: Strategy) -> Build:
    """Return a model's build with what its tags and the loader's options say of its table."""
    tags, resolver, loader = model.tags, context.resolver, context.graph.options
    build = Build(
        resolver.written_to(model),
        query.query,
        strategy,
        model.description,
        resolver.owner(model),
        source=query.adapter,
        layout=TableLayout(tags.cluster_by, tags.indexes, tags.transient),
        # A tag wins over the loader, privilege by privilege.
        grants={} if loader.environment else {**(loader.grants or {}), **tags.grants},
    )
    return incremental.with_inputs(context, model, build)


def read_stored(context: Context, wanted: Wanted, may_assume: bool = False) -> Build:
    """Return the wanted build with its basis, and with the query that follows from that.

    Publishing reads the target too. With `may_assume`, a build that does nothing else, and whose
    rows do not depend on what is stored, saves this first read.
    """
    adapter, request, build = wanted.query.adapter, wanted.request, wanted.build
    is_staged = adapter.always_stages or build.strategy.keeps_rows or build.source is not adapter
    if may_assume and not (is_staged or request.reason or context.graph.options.skip_unchanged):
        return replace(build, basis=Basis(build.target, adapter.now(), is_assumed=True))
    build = planning.read(adapter, build)
    basis, owner = build.basis, build.basis.mark and build.basis.mark.owner
    if owner and not (basis.adopted or request.adopt or basis.target != build.target):
        require_abandoned(context, wanted.model, owner)
    if request.reason and not (basis.existing and basis.difference):
        basis = replace(basis, difference=Difference(request.reason))
    basis = replace(basis, is_unchanged=skipping.is_unchanged(context, wanted.model, build))
    return incremental.from_its_start(context, wanted.model, replace(build, basis=basis))


def _repair(
    context: Context, model: Model, strategy: Strategy, request: Request, notes: list[str]
) -> Since | None:
    """Return the run's `since`, if it applies to this table. A named table must take it."""
    if not (since := context.options.since):
        return None
    obstacle, is_named = strategy.obstacle_to_repair(), request.discard_history
    if obstacle and is_named:
        advice = _BY_HAND if strategy.keeps_history else _UNNAMED
        raise MalloyError(f'`since` cannot repair "{model.label}": {obstacle}. {advice}')
    if strategy.keeps_history and not is_named:
        why = obstacle or "a snapshot loses versions only if it is named"
        remedy, wording = None if obstacle else Remedy.SINCE, context.options.wording
        notes.append(with_remedy(f"It was not repaired: {why}.", remedy, wording, [model.label]))
        return None
    return None if obstacle else since._replace(is_named=is_named)


def _kept_from_refresh(context: Context, model: Model, request: Request) -> str:
    """Return why a full refresh must leave a table its stored rows, if it must."""
    if not model.tags.full_refresh:
        return "it is tagged full_refresh=false."
    if period_of(mark := context.resolver.mark_at(model, context.resolver.written_to(model))):
        return "it is a snapshot."
    if request.discard_history or not is_archive(model, mark):
        return ""
    reason = "a table with merge_key alone holds rows that its source has dropped."
    return with_remedy(reason, Remedy.FULL_REFRESH, context.options.wording, [model.label])
