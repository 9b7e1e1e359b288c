"""What an incremental table learns from the queries and tables that its rows come through."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import reduce
from operator import or_

from msgspec import structs

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.targets import StoredTables
from dagster_malloy.engine.versions.recipes import unselected_inputs
from dagster_malloy_warehouses.build.lags import Lags, Upstream
from dagster_malloy_warehouses.build.mark import Mark
from dagster_malloy_warehouses.build.pipeline import Build
from dagster_malloy_warehouses.build.strategies import Incremental
from dagster_malloy_warehouses.build.strategies.inputs import Inputs
from dagster_malloy_warehouses.build.strategies.snapshot import period_of
from dagster_malloy_warehouses.build.strategies.watermark import (
    Watermark,
    in_zone,
    uses_given,
)
from dagster_malloy_warehouses.relations import Target
from malloy_core.compile.givens import WATERMARK, Givens
from malloy_core.compile.types import CompiledQuery, Origin, StoredInput, TableInput
from malloy_core.errors import MalloyError, ModelError
from malloy_core.project.graph import Node, in_order
from malloy_core.project.table_names import parse_table_name

_LONG_AGO = datetime.min.replace(tzinfo=timezone.utc)


def from_its_start(context: Context, model: Model, build: Build) -> Build:
    """Return a build that has been read, with its query compiled for the given WATERMARK."""
    strategy = build.strategy
    if not isinstance(strategy, Incremental):
        return build
    if WATERMARK in context.options.givens and WATERMARK in build.query.givens:
        raise MalloyError(
            "An incremental table gets the given WATERMARK from its stored rows, so it cannot be "
            "set. Remove the value. To recompute earlier rows, use the tag lookback."
        )
    if (givens := givens_of(context, model, build)) is context.runner.givens:
        return build
    query = context.query(model.node, givens=givens).query
    # Where rows move, each run reads the input's changes, so the given narrows those too.
    if strategy.inputs and strategy.moves and uses_given(query):
        inputs = structs.replace(strategy.inputs, changes=changes_of(context, model, givens))
        strategy = replace(strategy, inputs=inputs)
    return replace(build, query=query, strategy=strategy)


def givens_of(context: Context, model: Model, build: Build) -> Givens:
    """Return the run's givens, with WATERMARK if the build has a start and its query uses it."""
    start = start_of(build)
    if start is None or WATERMARK not in model.node.givens():
        return context.runner.givens
    assert isinstance(build.strategy, Incremental)
    return replace(context.runner.givens, watermark=in_zone(start, build.strategy.zone))


def start_of(build: Build) -> Watermark | None:
    """Return the watermark from which a build that has been read replaces rows, if it has one."""
    return build.strategy.start if isinstance(build.strategy, Incremental) else None


def with_inputs(context: Context, model: Model, build: Build) -> Build:
    """Return the build of an incremental table, with what shows the changes to its input."""
    strategy, database = build.strategy, build.source
    if not (isinstance(strategy, Incremental) and database):
        return build
    changes = changes_of(context, model, givens := context.runner.givens)
    upstream = changes_of(context, model, givens, past_incremental=False)
    field = database.column_in(upstream.fields, strategy.watermark or "")
    key = upstream.keys if field and field.aggregated and field.name not in upstream.keys else ()
    inputs = Inputs(database, build.query, changes, upstream)
    return replace(build, strategy=replace(strategy, inputs=inputs, implied_key=key))


def with_lags(context: Context, build: Build) -> Build:
    """Return any build with its inputs' lags and repairs, so that those rows reach every reader."""
    repairs = (each for mark in _marks(context, build.query) for each in mark.repairs)
    build = replace(build, input_repairs=tuple(sorted(repairs, key=lambda each: each.began)))
    strategy, lags = build.strategy, _lags_of(context, build.query)
    if isinstance(strategy, Incremental):
        strategy = replace(strategy, upstream=_upstream_of(context, strategy))
        lags |= Lags(strategy.lag, unbounded=strategy.upstream.lags.unbounded)
    return replace(build, strategy=strategy, lags=None if lags == Lags() else lags)


def _upstream_of(context: Context, strategy: Incremental) -> Upstream:
    """Return what the marks say of the tables that a watermark comes from."""
    if not ((inputs := strategy.inputs) and strategy.watermark):
        return Upstream()
    database, query = inputs.database, inputs.upstream

    def origins(of: CompiledQuery) -> Sequence[Origin]:
        field = database.column_in(of.fields, strategy.watermark or "")
        return field.origins if field else ()

    def holding(of: CompiledQuery) -> list[tuple[str, Mark]]:
        # Where SQL does not show the column's origin, it may be any column of any table it reads.
        reads = [(o.column, _reading(of, [o])) for o in origins(of)]
        return [
            (column, mark)
            for column, reader in reads or [("", inputs.whole)]
            for mark in _marks(context, reader, direct=True)
        ]

    def incremental(of: CompiledQuery) -> list[tuple[str, Mark]]:
        return [each for each in holding(of) if each[1].strategy == Incremental.name]

    def goes_by(column: str, mark: Mark) -> bool:
        names = mark.keys[:1] if mark.strategy == Incremental.name else period_of(mark)
        is_named = database.column_key(column) in map(database.column_key, names)
        return is_named and not query.watermark.computed

    aligned = [mark for column, mark in holding(query) if goes_by(column, mark)]
    holders = frozenset(mark.owner.definition for mark in aligned if mark.owner)
    lags = _lags_of(context, _reading(inputs.whole, origins(inputs.whole)))
    tables = incremental(query)
    unbounded = any(
        not goes_by(column, mark) or (mark.lags and mark.lags.unbounded)
        for column, mark in (*tables, *_behind_views(context, query, origins(query)))
    )
    if unbounded and strategy.lookback is not None:  # Those lags are distances in another column.
        lags, unbounded = Lags(), False
    is_history = 0 < len(origins(query)) == len([*filter(period_of, aligned)])
    known = Upstream(Lags(lags.late, unbounded=unbounded), holders=holders, is_history=is_history)
    if strategy.moves and not incremental(inputs.changes):  # Their inputs show its changed keys.
        return known
    has_other = len(tables) != len(origins(query)) or query.watermark.expires
    times = [] if has_other else [mark.rebuilt or _LONG_AGO for _, mark in tables]
    return structs.replace(
        known,
        lags=Lags(lags.late, lags.moved, unbounded),
        kept_since=max(times, default=None),
        rows=tuple(_row_counts(context, _reading(query, origins(query)))),
    )


def _behind_views(
    context: Context, query: CompiledQuery, origins: Sequence[Origin]
) -> Iterator[tuple[str, Mark]]:
    """Yield the columns of incremental tables behind those of views that are read by name."""

    def incremental(origin: Origin, direct: bool) -> list[Mark]:
        marks = _marks(context, _reading(query, [origin]), direct)
        return [mark for mark in marks if mark.strategy == Incremental.name]

    for own in origins:
        if not own.definition and incremental(own, direct=False) != incremental(own, direct=True):
            adapter = context.runner.connections.adapter(own.connection)
            for table, column in adapter.column_origins(own.table, own.column):
                origin = Origin(table, column, own.connection)
                yield from ((column, mark) for mark in incremental(origin, direct=True))


def _row_counts(context: Context, query: CompiledQuery) -> Iterator[tuple[Target, int | None]]:
    """Yield the incremental tables that a query reads, with the rows that their runs left."""
    resolver = context.resolver
    for read in resolver.inputs.named_in(query.reads):
        if (mark := resolver.mark_of(read)) and mark.strategy == Incremental.name:
            yield resolver.choice_of(read).target, mark.rows


def _reading(query: CompiledQuery, origins: Sequence[Origin]) -> CompiledQuery:
    """Return a query as if it read only the tables of these columns, if any are known."""
    reads = (
        StoredInput(o.definition) if o.definition else TableInput(o.connection, o.table)
        for o in origins
        if o.definition or not parse_table_name(o.table).file
    )
    return structs.replace(query, reads=tuple(reads)) if origins else query


def _marks(context: Context, query: CompiledQuery, direct: bool = False) -> list[Mark]:
    """Return the marks of the tables that a query reads, and unless `direct` of those in views."""
    resolver, finder = context.resolver, context.resolver.inputs
    named = finder.named_in(query.reads)
    reads = [read for read in named if read.is_direct] if direct else finder.through_views(named)
    marks = [*map(resolver.mark_of, reads)]
    marks += (each.mark for each in unselected_inputs(resolver, query))
    return [mark for mark in marks if mark]


def _lags_of(context: Context, query: CompiledQuery) -> Lags:
    found = (mark.lags for mark in _marks(context, query) if mark.lags)
    return reduce(or_, (Lags(lags.late, lags.moved) for lags in found), Lags())


def changes_of(
    context: Context, model: Model, givens: Givens, past_incremental: bool = True
) -> CompiledQuery:
    """Compile `Inputs.changes`. A row that a stored query leaves out shows only in its input."""
    tags, graph, resolver = model.tags, context.graph, context.resolver

    def compiled(nodes: set[Node]) -> CompiledQuery:
        stored = StoredTables(resolver, computed={node.id for node in nodes - {model.node}})
        arguments = stored, givens, tags.watermark or "", tags.merge_key
        return context.runner.compiler.changes(model.node, *arguments)

    def can_write_out(node: Node, incremental_too: bool = past_incremental) -> bool:
        own, found = node.definition.options, graph.by_node.get(node.id)
        is_opaque = own.partition_by or own.into or own.materialize == "snapshot"
        is_stored = found and resolver.is_stored(found)
        return not (is_stored and (is_opaque or (own.refresh and not incremental_too)))

    # The rows come from what the query starts from, and from what holds its watermark.
    roots, nodes = {model.node}, set[Node]()
    while not roots <= nodes:
        nodes |= {*in_order(roots, lambda node: filter(can_write_out, _starts(node)))}
        joined = () if past_incremental else _from_the_same(nodes)
        try:
            query = compiled(nodes | {node for node in joined if can_write_out(node, True)})
        except ModelError:  # What a stored query was computed from may be gone. Its table is not.
            return compiled(set())
        origins = (o for f in query.fields if f.name == tags.watermark for o in f.origins)
        holders = (graph.by_node[origin.definition].node for origin in origins if origin.definition)
        roots = set(filter(can_write_out, holders))
    return query


def _from_the_same(nodes: set[Node]) -> set[Node]:
    """Return what definitions may join that is computed from the tables which they start from."""
    stored = {each for node in nodes for each in _starts(node)} - nodes
    tables = {name for node in nodes for name in _tables(node)[:1]}
    found = set(stored)
    for node in in_order(nodes, lambda node: () if node in stored else node.links.values()):
        if tables & {*_tables(node)} or found & {*node.links.values()}:
            found.add(node)
    return found - stored


def _tables(node: Node) -> list[str]:
    return [parse_table_name(read.path).parts[-1].casefold() for read in node.definition.tables]


def _starts(node: Node) -> list[Node]:
    """Return what a definition starts from, or what the SQL block that it starts from embeds."""
    item = node.definition
    if node.start or item.sql:  # A UNION starts from several.
        return [node.links[each.name] for each in item.references if each.starts]
    later = [read.span for read in item.tables if not read.in_sql]
    later += (join.span for join in item.joins_one)
    return [
        node.links[each.name] for each in item.references if all(each.span < span for span in later)
    ]
