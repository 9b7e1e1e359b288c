"""Refuses a repair that would read a table or view which other code built.

After an edit is reverted, what is upstream still has the edit until it is built again or, if it
keeps its rows, repaired. A repair that read it would write the wrong rows once more.
"""

from functools import partial
from typing import NamedTuple

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Key, Model
from dagster_malloy.engine.versions.recipes import code_of, compile_stored
from dagster_malloy_warehouses.build.eras import reverted_from
from dagster_malloy_warehouses.build.mark import Mark
from malloy_core.errors import MalloyError, Remedy
from malloy_core.project.graph import in_order


class _Table(NamedTuple):
    context: Context
    """That of the load which builds it."""
    model: Model


class _State(NamedTuple):
    inputs: list[_Table]
    outdated: str
    """Why it is, if it is."""
    spoiled_from: str
    """The first watermark that a reverted edit wrote, if those rows await a repair."""


def require_current_upstream(context: Context, model: Model) -> None:
    """Raise unless all that is stored upstream, as the run has left it, is of the current code."""
    if context.resolver.environment:  # There every read is held to this.
        return
    tables = {model.key: _Table(context, model)}
    states = {}

    def inputs(key: Key) -> list[Key]:
        if key not in states:
            find = partial(_state, tables[key])
            states[key] = context.findings.once((_state, key), find) if key != model.key else find()
            tables.update((each.model.key, each) for each in states[key].inputs)
        return [each.model.key for each in states[key].inputs]

    to_build: dict[Key, str] = {}
    for key in in_order([model.key], inputs):
        if key != model.key and (states[key].outdated or to_build.keys() & inputs(key)):
            to_build[key] = tables[key].model.label
    if to_build:
        key, label = next(iter(to_build.items()))
        error = MalloyError(
            f'"{model.label}" was not repaired, because "{label}", which is upstream, was not '
            f"built from the current code: {states[key].outdated}. The repair could write the "
            "wrong rows again.",
            remedy=Remedy.BUILD_FIRST,
        )
        error.assets = list(to_build.values())
        raise error
    for key in in_order([model.key], inputs):
        if key != model.key and (start := states[key].spoiled_from):
            label = tables[key].model.label
            error = MalloyError(
                f'"{model.label}" was not repaired, because "{label}", which is upstream, may '
                f"still hold rows of a reverted edit from {start} on, and needs a repair first.",
                remedy=Remedy.SINCE,
            )
            error.assets = [label]
            raise error


def _state(table: _Table) -> _State:
    context, model = table
    resolver, runner = context.resolver, context.runner
    query = compile_stored(resolver, runner, model)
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
    mark = resolver.mark(model)
    difference = code_of(resolver, model, query, runner.givens).difference(mark)
    return _State(inputs, difference.reason if difference else "", _spoiled_from(mark))


def _spoiled_from(mark: Mark | None) -> str:
    """If its last build was a repair, the rows which that left may be past mending."""
    if not (mark and mark.mixed and (began := mark.began)):
        return ""
    return "" if any(each.began >= began for each in mark.repairs) else reverted_from(mark.eras)
