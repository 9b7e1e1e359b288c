"""One step of a Dagster run: its context as the engine's options, and the run itself."""

from collections.abc import Iterator
from dataclasses import replace

from dagster import AssetExecutionContext

from dagster_malloy.dagster_internals import is_direct_call, resources_by_key
from dagster_malloy.definitions.code_location import CodeLocation, require_own_tables
from dagster_malloy.definitions.op import OpFunction
from dagster_malloy.definitions.partitions import with_partitions
from dagster_malloy.definitions.reporter import DagsterEvent, Reporter
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.progress import drain
from dagster_malloy.engine.run import Run
from dagster_malloy.run_config import merged
from dagster_malloy_warehouses.build.repairs import parse_since
from malloy_core.compile.givens import require_declared
from malloy_core.errors import ConfigError


def run_step(context: AssetExecutionContext, settings: RunOptions) -> Iterator[DagsterEvent]:
    """Yield the step's events. A failure skips what depends on it, and is raised at the end."""
    function = OpFunction.of(context.op_execution_context.op_def)
    if function is None:
        raise ConfigError(
            "materialize() works only in the body of @malloy_assets, with that body's context. "
            "Elsewhere, use execute_query()."
        )
    load, config = function.load, function.config(context)
    location = CodeLocation(context, load)
    selection, others = location.selection(), [each.graph for each in location.others]
    settings = load.run_options(settings)
    require_declared(config.givens, load.graph.givens, "The run config")
    if settings.givens:
        declared = (name for graph in (load.graph, *others) for name in graph.givens)
        require_declared(settings.givens, declared, "MalloyResource")
    require_own_tables(load, location.others, selection.models)
    location.require_loadable(selection.models)
    run_id = context.op_execution_context.run_id
    first_run = run_id if is_direct_call(context) else context.run.root_run_id or run_id
    options = replace(
        settings,
        givens=merged(settings.givens, config.givens),
        adopt=config.adopt,
        full_refresh=config.full_refresh,
        since=None if config.since is None else parse_since(str(config.since), first_run),
        discard_history=config.discard_history,
        traces_columns=True,
        run_id=run_id,
    )
    if definition := next(iter(load.partitions_of(selection)), None):
        instance = context.instance if options.full_refresh else None
        options = with_partitions(options, definition, _partition_keys(context), instance)
    resources = resources_by_key(context.resources)

    reporter = Reporter(context, load, selection, options)
    try:
        with Run(load.graph, load.databases(resources), options, others) as run:
            tasks = drain(run.plan(selection), reporter.log)
            location.require_order(selection.models, run.hidden_reads)
            for event in run.carry_out(tasks):
                yield from reporter.report(event)
    finally:
        reporter.flush()
    yield from reporter.finish()


def _partition_keys(context: AssetExecutionContext) -> list[str]:
    inner = context.op_execution_context
    if inner.has_partition_key:
        return [inner.partition_key]
    if not (inner.has_partition_key_range and (keys := list(inner.partition_keys))):
        raise ConfigError("Partitioned assets are selected, so choose a partition, or a range.")
    return keys
