"""Refuses a repair that would read a table or view which other code built.

After an edit is reverted, what is upstream still has the edit until it is built again or, if it
keeps its rows, repaired. A repair that read it would write the wrong rows once more. Rows that no
repair can mend any more hold nothing up.
"""

from functools import partial
from typing import NamedTuple

from msgspec import Struct

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.versions.recipes import current_code
from dagster_malloy_warehouses.build.eras import reverted_from
from dagster_malloy_warehouses.build.repairs import as_point
from dagster_malloy_warehouses.build.strategies.columns import tagged
from dagster_malloy_warehouses.build.strategies.watermark import literal
from dagster_malloy_warehouses.syntax import select_from
from malloy_core.errors import MalloyError, Remedy
from malloy_core.project.graph import in_order


class _Table(NamedTuple):
    context: Context
    """That of the load which builds it."""
    model: Model


class _State(Struct, frozen=True):
    inputs: list[_Table]
    outdated: str
    """Why it is, if it is."""


def require_current_upstream(context: Context, model: Model) -> list[str]:
    """Raise unless all that is stored upstream, as the run has left it, is of the current code.

    Returns a line for the log about each table whose wrong rows have to stay.
    """
    if context.resolver.environment:  # There every read is held to this.
        return []
    own, states = _Table(context, model), {}

    def inputs(table: _Table) -> list[_Table]:
        find = partial(_state, *table)
        states[table] = find() if table == own else context.findings.once((_state, table), find)
        return states[table].inputs

    *upstream, _ = in_order([own], inputs)
    to_build: dict[_Table, str] = {}
    for table in upstream:
        if states[table].outdated or to_build.keys() & states[table].inputs:
            to_build[table] = table.model.label
    if to_build:
        table, label = next(iter(to_build.items()))
        error = MalloyError(
            f'"{model.label}" was not repaired, because "{label}", which is upstream, was not '
            f"built from the current code: {states[table].outdated}. The repair could write the "
            "wrong rows again.",
            remedy=Remedy.BUILD_FIRST,
        )
        error.assets = list(to_build.values())
        raise error
    notes = []
    for table in upstream:
        if not (start := _spoiled_from(*table)):
            continue
        label = table.model.label
        fault = (
            f'"{label}", which is upstream, may still hold rows of a reverted edit from {start} on'
        )
        if context.findings.once((_awaits_repair, table), partial(_awaits_repair, *table)):
            error = MalloyError(
                f'"{model.label}" was not repaired, because {fault}, and needs a repair first.',
                remedy=Remedy.SINCE,
            )
            error.assets = [label]
            raise error
        notes.append(f"{fault}. Its source or its last repair does not reach back to them all.")
    return notes


def _state(context: Context, model: Model) -> _State:
    resolver, runner = context.resolver, context.runner
    query, code = current_code(resolver, runner, model)
    inputs = []
    for read in resolver.inputs.of(model.node, query):
        load, builder = resolver.built_elsewhere(read.builder) or (read.load, read.builder)
        if builder.key not in load.own or read.other_connection:
            continue
        if load is context.graph:
            inputs.append(_Table(context, builder))
        elif all(map(runner.connections.is_reachable, builder.node.connections)):
            other = context.findings.once(load, partial(context.of_load, load))
            inputs.append(_Table(other, builder))
    difference = code.difference(resolver.mark(model))
    return _State(inputs, difference.reason if difference else "")


def _spoiled_from(context: Context, model: Model) -> str:
    """Return the first watermark that a reverted edit wrote, if the table still has such rows."""
    mark = context.resolver.mark(model)
    return reverted_from(mark.eras) if mark and mark.mixed else ""


def _awaits_repair(context: Context, model: Model) -> bool:
    """Tell whether its query still reaches back to those rows, and its last build was no repair."""
    resolver, mark = context.resolver, context.resolver.mark(model)
    assert mark is not None
    if any(mark.began and each.began >= mark.began for each in mark.repairs):
        return False
    query = context.query(model.node).typed()
    reads = resolver.inputs.through_views(resolver.inputs.of(model.node, query.query))
    foreseen = (resolver.foreseen.get(read.builder.key) for read in reads)
    if any(each and not each.has_its_rows for each in foreseen):  # `plan` has no rows to look at.
        return True
    adapter, probe = query.adapter, select_from(query.query.sql, "1")
    if reverted_at := mark.eras[-1].start:
        column = tagged(adapter, adapter.result_columns(query.query.sql), "watermark", mark.keys[0])
        last = literal(adapter, column, as_point(reverted_at))
        probe += f"\nWHERE {adapter.quote(column.name)} <= {last}"
    return bool(adapter.execute(f"{probe} LIMIT 1"))
