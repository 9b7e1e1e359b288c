"""Builds a table or view: resolve, decide, act."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from dagster_malloy.engine.building import skipping
from dagster_malloy.engine.building.claims.verification import verify_claims
from dagster_malloy.engine.building.previews import table_result
from dagster_malloy.engine.building.rollups import build_rollup
from dagster_malloy.engine.building.run_givens import refuse_run_givens
from dagster_malloy.engine.building.wanted import Request, Wanted, read_stored, resolve
from dagster_malloy.engine.checks.audit import Audit
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.hidden_edges import require_ordered
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.results import ModelResult
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.build.decisions import Build, decide
from dagster_malloy_warehouses.build.pipeline import stage, trial_reads
from dagster_malloy_warehouses.build.planning import copy_basis
from dagster_malloy_warehouses.build.publishing import Built, OutdatedAudit, Staged
from dagster_malloy_warehouses.build.strategies.base import Decision, OutdatedBuild, outdated

_ATTEMPTS = 7
_LONGEST_PAUSE = 30
"""In seconds, before a run that was overtaken audits its rows again."""
_PUBLISHED_TOGETHER = (
    "nothing was built from {}. Another partition was published at the same moment, and both are "
    "stored. Correct the source, and run one of them again"
)


def build_table(
    context: Context, model: Model, audit: Audit, request: Request
) -> ModelResult | None:
    """Publish the model's table or view. Returns None if a blocking check held it back.

    If another run changes the table between the decision and the publishing, it starts again.
    """
    for attempt in range(_ATTEMPTS):
        wanted = resolve(context, model, request)
        build = read_stored(context, wanted, may_assume=not (attempt or audit.has_checks))
        decision = decide(build)
        if build.query.shortcut and decision.action != "skip" and not decision.error:
            adapter = context.runner.connections.adapter(build.query.connection)
            build = replace(build, query=context.evidence.fastest(adapter, build.query))
        with suppress(OutdatedBuild):
            act = partial(_act, context, wanted, build, decision, audit)
            built = build_rollup(context, model, build, act) if model.is_rollup else act()
            return table_result(context.options, wanted, build, built) if built else None
    raise outdated(build.target)


def _act(
    context: Context, wanted: Wanted, build: Build, decision: Decision, audit: Audit
) -> Built | None:
    adapter, model = wanted.query.adapter, wanted.model
    if decision.error:
        raise decision.error
    if build.basis.target != build.target:
        copy_basis(adapter, build)
        raise outdated(build.target)
    if decision.action == "skip":
        built = replace(skipping.leave(context, model, build), reason=decision.reason)
        context.resolver.published(model, built.mark)
        return built if audit.run() else None
    if not (written := _write(context, wanted, build, audit)):
        return None
    context.resolver.published(model, written.mark)
    if written.columns_changed:
        context.runner.connections.forget_schemas()
    # Without a lock, two partitions can publish at the same moment. The last one sees both.
    is_unsure = audit.reads_other_partitions and not adapter.transactional_ddl
    if is_unsure and not audit.confirm(_PUBLISHED_TOGETHER.format(build.target)):
        return None
    return written


def _write(context: Context, wanted: Wanted, build: Build, audit: Audit) -> Built | None:
    """Verify what the query relies on, and then stage, audit and publish its rows."""
    adapter, model, finder = wanted.query.adapter, wanted.model, context.resolver.inputs
    if finder.is_opaque(build.query):
        tried = finder.in_functions(build.query, trial_reads(adapter, build))
        require_ordered(finder, model, tried)
        context.resolver.require_redirected(tried)
    verify_claims(context, model, build, wanted.partitions, audit)
    is_read_twice = audit.has_checks or context.graph.options.skip_unchanged
    with stage(adapter, build, audited=is_read_twice) as staged:
        if build.strategy.keeps_history:  # Another run may have built one of its inputs meanwhile.
            refuse_run_givens(context, model, wanted.inputs)
        publish = partial(skipping.publish, context, model, wanted.build)
        return _audit_and_publish(staged, audit, publish)


def _audit_and_publish(
    staged: Staged, audit: Audit, publish: Callable[[Staged], Built]
) -> Built | None:
    """Act on a verdict only if it is about the table as it is. Otherwise audit again.

    Rows that were worked out from an older table raise `OutdatedBuild` instead. The rounds need no
    limit: each one means that another run has published, and none computes the rows again.
    """
    staged, started = replace(staged, guarded=audit.reads_other_partitions), time.monotonic()
    while audit.run(staged, partial(_held_back, staged.adapter, staged.build)):
        with suppress(OutdatedAudit):
            return publish(replace(staged, build=replace(staged.build, checks=audit.passed())))
        # Or all the runs that were overtaken would audit together again, and only one publish.
        staged.adapter.pause(random.uniform(0, min(time.monotonic() - started, _LONGEST_PAUSE)))
        staged = staged.caught_up()
    staged.caught_up()
    return None


def _held_back(adapter: Adapter, build: Build) -> str:
    if adapter.inspect(build.target) is None:
        return f"{build.target} was not created"
    if build.strategy.kind == "view":
        return (
            f"the new definition of the view {build.target} was not published. A view stores "
            "nothing, so its readers still see the current rows of its tables"
        )
    return f"{build.target} was not published and keeps its old rows"
