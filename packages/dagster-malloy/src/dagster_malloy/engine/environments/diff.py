"""Compares an environment's tables with production's, or stored tables with their queries."""

import re
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from msgspec import Struct

from dagster_malloy.engine.building.strategies.choice import strategy_of
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Key, Model
from dagster_malloy.engine.progress import describe_error
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.targets import Resolver
from dagster_malloy.engine.versions.recipes import compile_stored
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.build.mark import Mark
from dagster_malloy_warehouses.build.partition_filter import predicate
from dagster_malloy_warehouses.build.recent_writes import listed_partitions
from dagster_malloy_warehouses.build.strategies.columns import missing
from dagster_malloy_warehouses.build.strategies.snapshot import current_rows, period_of
from dagster_malloy_warehouses.comparison import Comparison, compare
from dagster_malloy_warehouses.relations import Target
from dagster_malloy_warehouses.syntax import RESULT
from malloy_core.compile.givens import PARTITION_GIVENS
from malloy_core.compile.types import Column, CompiledQuery, Origin
from malloy_core.errors import DatabaseError, MalloyError


class TableDiff(Struct, frozen=True):
    """One asset's comparison, or the reason why there is none."""

    model: Model
    before: Target | None = None
    """Production's table. None if there is none yet."""
    after: Target | None = None
    """The environment's table. None for a query's fresh result."""
    comparison: Comparison | None = None
    error: str = ""
    notes: tuple[str, ...] = ()


def models_to_compare(context: Context, keys: Collection[Key]) -> list[Model]:
    """Return those of these assets that are stored. In an environment, those that it has."""
    resolver = context.resolver
    resolver.read_marks(context.graph.models.values())
    models = [model for key, model in context.graph.own.items() if key in keys and model.target]
    if not resolver.environment:
        return models
    return [model for model in models if resolver.mark_at(model, resolver.written_to(model))]


def diff_table(context: Context, samples: int, model: Model) -> TableDiff:
    """Compare one asset's table. A failure is returned, so that it stops no other."""
    context.runner.connections.label({"asset": model.label})
    try:
        compared = _with_production if context.resolver.environment else _with_fresh_result
        return compared(context, model, samples)
    except Exception as error:  # The front end shows it, and fails once the others are done.
        return TableDiff(model, error=describe_error(error, context.options.wording))


def _with_production(context: Context, model: Model, samples: int) -> TableDiff:
    resolver, notes = context.resolver, []
    adapter, target = resolver.adapter_of(model), resolver.written_to(model)
    before, after = (_stored_rows(resolver, model, each) for each in (model.target, target))
    assert after is not None
    if not resolver.choice(model).in_environment:
        notes.append("The environment's table was built from other code than the models have now.")
    try:
        query = compile_stored(context.resolver, context.runner, model)
        key, exact = _key(model, query), _never_summed(context, model, query)
    except MalloyError:
        key, exact = (), []
        notes.append("Its query does not compile, so its key is not known.")
    mark = resolver.mark_at(model, target)
    theirs = resolver.mark_at(model, model.target)
    is_edited = mark and theirs and mark.fingerprint != theirs.fingerprint
    if is_edited and mark and mark.mixed and model.tags.refresh:
        flag = "--full-refresh" if model.tags.full_refresh else "--since TIME"
        notes.append(
            "It kept its old rows, so only its latest rows show the edit, here and downstream. To "
            f"see the whole effect, build it in the environment with `{flag} --assets NAME,NAME+`."
        )
    if before and model.is_partitioned:
        if built := _built_partitions(adapter, model, mark, before, after):
            before = f"(SELECT * FROM {before} AS {RESULT} WHERE {built})"
            notes.append("Only the partitions that were built in the environment were compared.")
        else:
            notes.append(
                "It is not known which partitions the environment built, so all of production's "
                "were compared. The rows of those that it never built count as removed."
            )
    found = compare(adapter, before, after, key, samples, exact)
    return TableDiff(model, model.target if before else None, target, found, notes=tuple(notes))


def _with_fresh_result(context: Context, model: Model, samples: int) -> TableDiff:
    resolver, adapter = context.resolver, context.resolver.adapter_of(model)
    used = compile_stored(resolver, context.runner, model).givens if model.is_partitioned else ()
    if {*used} & {*PARTITION_GIVENS}:
        note = "Its query gives one partition at a time. Build some in an environment to compare."
        return TableDiff(model, model.target, notes=(note,))
    before = _stored_rows(resolver, model, model.target)
    query = context.query(model.node, ad_hoc=True)
    key, exact = _key(model, query.query), _never_summed(context, model, query.query)
    with _fresh_rows(adapter, resolver.written_to(model), query) as after:
        notes: tuple[str, ...] = ()
        if before:
            before, after, notes = _tracked(adapter, model, before, after)
        found = compare(adapter, before, after, key, samples, exact)
    if model.is_partitioned or strategy_of(model).keeps_rows:  # Its table keeps its own order.
        found = replace(found, reordered="")
    return TableDiff(model, model.target if before else None, comparison=found, notes=notes)


def _key(model: Model, query: CompiledQuery) -> tuple[str, ...]:
    """Return the columns by which rows are matched. Several nulls may pass a `unique`."""
    tags = model.tags
    declared = sorted(tags.unique, key=lambda columns: not {*columns} <= {*tags.not_null})
    return tags.merge_key or query.keys or next(iter(declared), ())


def _never_summed(context: Context, model: Model, query: CompiledQuery) -> list[str]:
    """Return the numbers that come from raw tables row by row, so that no order can alter them."""
    items = [node.definition for node in model.node.closure()]
    has_sql = any(i.sql or i.unread_sql or any(read.in_sql for read in i.tables) for i in items)

    def is_raw(origin: Origin) -> bool:
        table = origin.connection, origin.table
        if origin.definition or context.resolver.builder(*table):
            return False
        return not context.resolver.inputs.beneath(context.graph.lineage.table(*table))

    return [
        field.name
        for field in (() if has_sql or query.calculates else query.fields)
        if field.type == "number" and not field.aggregated and all(map(is_raw, field.origins))
    ]


@contextmanager
def _fresh_rows(adapter: Adapter, target: Target, query: BoundQuery) -> Iterator[str]:
    """Yield a query's result beside its table, computed once where that writes to no schema."""
    is_refused = adapter.temporary_tables and not _may_stage(adapter, target)
    if query.adapter is not adapter:  # A seed. Its rows must be where its table is.
        from dagster_malloy_warehouses.build.transfer import Transfer, loaded

        if is_refused:
            with closing(Transfer(query.adapter, query.query, adapter)) as transfer:
                yield transfer.inline()
        else:
            with loaded(query.adapter, query.query, adapter, target) as rows:
                yield rows
    elif adapter.temporary_tables and not is_refused:
        with adapter.staged(target, query.typed().query.sql) as rows:
            adapter.analyze(rows)
            yield rows
    else:
        yield query.typed().relation


def _may_stage(adapter: Adapter, target: Target) -> bool:
    """A read-only role or a replica may create no temporary table. Other faults show again."""
    try:
        with adapter.staged(target, "SELECT 1 AS n"):
            return True
    except DatabaseError:
        return False


def _stored_rows(resolver: Resolver, model: Model, target: Target | None) -> str | None:
    """Return a table as SQL, even one that another tool built. Of a snapshot, the current rows."""
    assert target is not None
    adapter, mark = resolver.adapter_of(model), resolver.mark_at(model, target)
    if not (mark or adapter.inspect(target)):
        return None
    relation = adapter.relation(target)
    if period := period_of(mark):
        return current_rows(adapter, relation, adapter.stored_columns(relation), *period)
    if not mark and (period := strategy_of(model).added_columns):  # As it will be once adopted.
        columns = adapter.stored_columns(relation)
        start, end = (adapter.column_in(columns, name) for name in period)
        if start and end:
            return current_rows(adapter, relation, columns, start.name, end.name)
    return relation


def _tracked(
    adapter: Adapter, model: Model, before: str, after: str
) -> tuple[str, str, tuple[str, ...]]:
    """Return both sides without the columns that a snapshot never updates, and a note of those.

    With `updated_at`, any change to a row should make a version, so every column is compared.
    """
    tags = model.tags
    if not tags.track or tags.updated_at:
        return before, after, ()
    old, new = (
        adapter.result_columns(f"SELECT * FROM {rows} AS {RESULT}") for rows in (before, after)
    )
    followed = [Column(name, "") for name in (*tags.merge_key, *tags.track, *tags.ignore)]
    frozen = [c for c in missing(adapter, new, followed) if adapter.column_in(old, c.name)]
    before, after = (
        f"(SELECT {adapter.listed(missing(adapter, columns, frozen))} FROM {rows} AS {RESULT})"
        for rows, columns in ((before, old), (after, new))
    )
    note = "The columns that the snapshot does not track were not compared."
    return before, after, (note,) * bool(frozen)


def _built_partitions(
    adapter: Adapter, model: Model, mark: Mark | None, before: str, after: str
) -> str | None:
    """Return the condition for the partitions that were built in `after`, or None if in doubt."""
    old, new = adapter.stored_columns(before), adapter.stored_columns(after)
    if not (mark and mark.writes):
        return None
    by_name = {}
    for name in mark.keys:
        was, now = adapter.column_in(old, name), adapter.column_in(new, name)
        if not (was and now and adapter.family(was) == adapter.family(now)):
            return None
        by_name[name] = now

    def possible_keys(name: str) -> Iterator[str]:
        value, family = adapter.quote(by_name[name].name), adapter.family(by_name[name])
        value = value if family else f"CAST({value} AS {adapter.text_type})"
        for rows in (before, after):
            for (found,) in adapter.execute(f"SELECT DISTINCT {value} FROM {rows} AS {RESULT}"):
                # A key may match a value that is spelled otherwise, as `true` and `7` do.
                text = re.sub(r"\.0*$", "", str(found)) if family == "number" else str(found)
                yield from (text, text.lower(), text.upper(), text.rstrip())

    built = listed_partitions(mark, possible_keys, local=model.tags.local_time)
    if built is None:
        return None
    # A build that was interrupted may have cleared the mark's list.
    if adapter.count(f"{after} AS {RESULT} WHERE NOT {predicate(adapter, built, new)}"):
        return None
    return predicate(adapter, built, old)
