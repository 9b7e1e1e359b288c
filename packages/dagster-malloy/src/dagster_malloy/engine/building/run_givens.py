"""Keeps the givens that one run sets out of snapshots, which would record them as history."""

from collections.abc import Iterable
from dataclasses import replace

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.models import Model
from dagster_malloy_warehouses.build.mark import Mark, read_mark
from malloy_core.errors import MalloyError, ModelError, Remedy
from malloy_core.project.graph import in_order


def run_givens(context: Context, model: Model, inputs: Iterable[ModelRead]) -> tuple[str, ...]:
    """Return `Mark.givens` for a table or view that is built now."""
    resolver, names = context.resolver, set(_own(context, model))
    if model.role != "view":  # The readers of a view look at the tables beneath it themselves.
        for mark in map(resolver.mark_of, resolver.inputs.through_views(inputs)):
            names.update(mark.givens if mark else ())
    return tuple(sorted(names))


def refuse_run_givens(context: Context, model: Model, inputs: Iterable[ModelRead]) -> None:
    """Refuse a snapshot's rows if a value for one run may have filtered or changed them."""
    effect = "The snapshot's history would record the difference as changes to the rows."
    if names := _own(context, model):
        raise MalloyError(
            f"This run sets the given {', '.join(names)}, which the snapshot uses. {effect} Leave "
            "the snapshot out of this run, or make the value the given's default."
        )
    resolver = context.resolver

    def mark_now(read: ModelRead) -> Mark | None:
        if read.builder.key in resolver.foreseen:
            return resolver.mark_of(read)
        target = resolver.read_from(read.builder) if read.is_direct else read.builder.target
        return read_mark(resolver.connections.adapter(read.connection), target) if target else None

    marks = {read.builder: mark_now(read) for read in resolver.inputs.through_views(inputs)}
    if not (names := sorted({name for mark in marks.values() if mark for name in mark.givens})):
        return
    above = map(context.graph.models.get, in_order(model.reads, resolver.inputs.reads))
    marks = {each: resolver.mark(each) for each in above if each} | marks
    found = {each.label: mark for each, mark in marks.items() if mark and mark.givens}
    labels = '", "'.join(found)
    message = (
        f"The snapshot reads rows that were built with a value of {', '.join(names)} that was set "
        f'for one run. {effect} Build "{labels}" again without that value, or make it the given\'s '
        "default."
    )
    if not (keeping := [label for label, mark in found.items() if mark.keeps_rows]):
        raise MalloyError(message)
    error = MalloyError(
        f"{message} An incremental or partitioned table needs a full refresh, or adopt if its "
        "rows are right as they are.",
        remedy=Remedy.FULL_REFRESH,
    )
    error.assets = keeping
    raise error


def _own(context: Context, model: Model) -> list[str]:
    """Return the givens whose values for this run change the model's own SQL."""
    values, standing = context.options.givens, context.options.standing_givens
    used = values.keys() & model.node.givens()
    names = sorted(name for name in used if name not in standing or standing[name] != values[name])
    if not names:
        return []
    try:
        usual = context.query(
            model.node,
            givens=replace(context.runner.any_partition(model), values=standing),
            reads_rollups=False,
        )
    except ModelError:  # Only the run has a value for one of them.
        return names
    return [] if usual.query.sql == context.any_partition(model).sql else names
