"""Records in a rollup's mark what it was built from. Without that record, nothing reads it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from msgspec import structs

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.rollups.states import State, UnreadableError
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.build.decisions import Build
from dagster_malloy_warehouses.build.mark import RolledUp, change_mark
from dagster_malloy_warehouses.build.publishing import Built
from dagster_malloy_warehouses.syntax import RESULT, select_from
from malloy_core.errors import DatabaseError
from malloy_core.planner.premises import ALIKE, samples_beside


def build_rollup(
    context: Context, model: Model, build: Build, act: Callable[[], Built | None]
) -> Built | None:
    """Build a rollup with `act`, and record the state of its inputs if that held meanwhile."""
    state = partial(context.offers.states.of, build.query)
    before: State | Exception
    try:
        before = state()
    except (UnreadableError, DatabaseError) as error:
        before = error
    built = act()
    if not (built and built.mark) or built.superseded:
        return built
    try:
        if isinstance(before, Exception):
            raise before
        if state() != before:
            raise UnreadableError("has inputs that changed while it was built")
        return _recorded(context, model, build, built, before)
    except UnreadableError as reason:
        note = f"Queries will read its source, since it {reason}."
    except DatabaseError as error:  # Its rows are published, so the build has succeeded.
        note = f"Queries will read its source, since its inputs could not be recorded: {error}"
    return replace(built, notes=(*built.notes, note))


def _recorded(context: Context, model: Model, build: Build, built: Built, state: State) -> Built:
    adapter, seen = context.resolver.adapter_of(model), built.mark
    assert seen is not None
    _require_same_texts(adapter, build, built)
    is_verified = context.offers.verifies(model)
    if built.skipped:  # Its keys were verified, if at all, when its rows were computed.
        is_verified = bool(seen.rolled_up and seen.rolled_up.is_verified)
    rows = built.row_count or 0
    record = RolledUp(state.code, state.inputs, build.basis.began, rows, is_verified)
    mark = change_mark(adapter, build.target, seen, partial(structs.replace, rolled_up=record))
    if mark:
        context.resolver.published(model, mark)
    return replace(built, mark=mark or seen)


def _require_same_texts(adapter: Adapter, build: Build, built: Built) -> None:
    """Require that grouping merged no texts that differ, and that the table sorts them alike."""
    assert build.query.aggregation is not None
    grain = len(build.query.aggregation.grain)
    sides = build.query.sql, f"SELECT * FROM {adapter.relation(build.target)} AS {RESULT}"
    for at, column in enumerate(built.columns):
        if adapter.family(column) != "text":
            continue
        name = adapter.quote(column.name)
        texts = (samples_beside(f"{select_from(sql, name)}\nLIMIT 0", name) for sql in sides)
        computed, stored = (adapter.execute(f"{each} ORDER BY k") for each in texts)
        if at < grain and len(computed) < len(ALIKE):
            raise UnreadableError(f"groups by `{column.name}`, in which different texts are equal")
        if computed != stored:
            raise UnreadableError(f"stores `{column.name}` with another collation")
