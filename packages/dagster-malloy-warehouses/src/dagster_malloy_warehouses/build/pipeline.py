"""The steps of a build, the same on every database: stage, audit, publish."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace

import msgspec

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build.column_types import cast_rows, require_whole_texts
from dagster_malloy_warehouses.build.decisions import Build, decide
from dagster_malloy_warehouses.build.layout import in_cluster_order
from dagster_malloy_warehouses.build.planning import keeps_table, plan, spec_of
from dagster_malloy_warehouses.build.publishing import Built, Staged, require_safe_rebuild
from dagster_malloy_warehouses.build.strategies.base import NewRows
from dagster_malloy_warehouses.build.strategies.stored_numbers import in_stored_types
from dagster_malloy_warehouses.relations import TableSpec
from dagster_malloy_warehouses.syntax import RESULT, subquery
from malloy_core.compile.types import Column, CompiledQuery

__all__ = ["Build", "Built", "Staged", "plan", "stage"]


@contextmanager
def stage(adapter: Adapter, build: Build, audited: bool = False) -> Iterator[Staged]:
    """Yield a build's new rows. Nothing is published unless the block calls `publish`.

    With `audited`, a table's rows are computed once, so that checks see the rows that get stored.
    """
    build = plan(adapter, build)
    if build.source is None or build.source is adapter:
        if build.query.column_types:
            select, columns = adapter.select_with_columns(build.query)
            require_whole_texts(adapter, build.query.column_types, subquery(select), columns)
            build = _reading(adapter, build, subquery(select), columns)
        with _stage(adapter, build, audited) as staged:
            yield staged
        return

    from dagster_malloy_warehouses.build.transfer import Transfer

    with (
        closing(Transfer(build.source, build.query, adapter)) as transfer,
        adapter.load_table(build.target, transfer.columns) as rows,
    ):
        build = _reading(adapter, build, rows, transfer.columns)
        spec = spec_of(adapter, build)
        if _loads_in_place(adapter, build, spec) and not audited:
            yield Staged(adapter, build, NewRows(spec, rows), transfer)
            return
        transfer.load(rows)
        require_whole_texts(adapter, build.query.column_types, rows, transfer.columns)
        with _stage(adapter, build, audited, loaded=rows) as staged:
            yield staged


def result_columns(adapter: Adapter, source: Adapter, query: CompiledQuery) -> tuple[Column, ...]:
    """Return the columns that a query on `source` would store, and write nothing."""
    if source is adapter:
        columns = adapter.select_with_columns(query)[1]
    else:
        from dagster_malloy_warehouses.build.transfer import Transfer

        with closing(Transfer(source, query, adapter)) as transfer:
            columns = transfer.columns
    if not query.column_types:
        return columns
    nulls = subquery(adapter.nulls(columns))
    return adapter.result_columns(cast_rows(adapter, query.column_types, nulls, columns))


def trial_reads(adapter: Adapter, build: Build) -> list[str]:
    """Run the SELECT of a planned build, store nothing, and return the tables that it read."""
    source, select = build.source or adapter, build.query.sql
    if source is adapter and build.strategy.keeps_rows:  # It may want only a few of the rows.
        select = build.strategy.prepare(adapter, build.query, spec_of(adapter, build)).select
    return source.trial_reads(select)


def rehearse(adapter: Adapter, build: Build, no_rows: str) -> None:
    """Raise what a build would about its names and tags, given an empty relation of its result."""
    build.strategy.prepare(adapter, build.query, _spec_from(adapter, build, no_rows))


def rehearse_change(adapter: Adapter, build: Build, rows: str | None, no_rows: str) -> None:
    """Raise what a build that has been read would about the stored table. It writes nothing.

    `rows` is a relation of the query's result, unless that is not known yet.
    """
    basis, spec = build.basis, _spec_from(adapter, build, rows or no_rows)
    if (decision := decide(build)).action == "merge":
        if (select := adapter.storable(spec.select)) != spec.select:
            spec = replace(spec, select=select, columns=adapter.result_columns(select))
        spec = adapter.in_stored_form(spec, basis.columns)
        new = _as_stored(adapter, build, NewRows(spec, subquery(spec.select)))
        build.strategy.require_fit(adapter, basis, new.spec.columns)
        if rows:
            build.strategy.require_kept(adapter, basis, new)
    elif rows or not decision.protects_rows:
        require_safe_rebuild(adapter, build, basis, NewRows(spec, subquery(spec.select)))


def _reading(adapter: Adapter, build: Build, rows: str, columns: Sequence[Column]) -> Build:
    """Return the build with a query that reads its rows from a relation."""
    sql = cast_rows(adapter, build.query.column_types, rows, columns)
    return replace(build, query=msgspec.structs.replace(build.query, sql=sql, order_by=()))


def _spec_from(adapter: Adapter, build: Build, rows: str) -> TableSpec:
    query = msgspec.structs.replace(build.query, sql=f"SELECT * FROM {rows} AS {RESULT}")
    return spec_of(adapter, replace(build, query=query))


def _as_stored(adapter: Adapter, build: Build, new: NewRows) -> NewRows:
    if build.strategy.decide(build.basis).action != "merge":
        return new
    return in_stored_types(adapter, build.query, build.basis.columns, build.strategy.keys, new)


def _loads_in_place(adapter: Adapter, build: Build, spec: TableSpec) -> bool:
    """Tell whether nothing has to read the new rows before they are in the target."""
    mark = build.basis.mark
    keeps_rows = build.strategy.keeps_rows or (mark and mark.keeps_rows)
    is_reshaped = spec.layout.cluster_by or build.query.column_types
    return adapter.loads_in_place and not (keeps_rows or is_reshaped)


@contextmanager
def _stage(adapter: Adapter, build: Build, audited: bool, loaded: str = "") -> Iterator[Staged]:
    """`loaded` names a staging table that already holds the query's rows."""
    spec = spec_of(adapter, build)
    if decide(build).action == "merge":
        spec = adapter.in_stored_form(spec, build.basis.columns)
    is_read_twice = audited or loaded or build.strategy.keeps_rows or adapter.needs_staging(spec)
    unfiltered = spec.select
    spec = in_cluster_order(adapter, build.strategy.prepare(adapter, build.query, spec))
    if not is_read_twice or spec.kind == "view":
        yield Staged(adapter, build, NewRows(spec, subquery(spec.select)))
        return
    is_staged = spec.select == f"SELECT * FROM {loaded}"
    with nullcontext(loaded) if is_staged else adapter.staged(build.target, spec.select) as rows:
        ddl = f"-- Loaded {rows}." if is_staged else adapter.stage_statement(rows, spec.select)
        # Only a table tells how a bare NULL or a text is stored.
        columns = adapter.stored_columns(rows) if keeps_table(adapter, build) else spec.columns
        spec = replace(spec, select=f"SELECT * FROM {rows}", columns=columns)
        staged = NewRows(spec, rows, statements=(ddl,), unfiltered=unfiltered)
        staged = _as_stored(adapter, build, staged)
        adapter.notes.clear()
        with build.strategy.examine(adapter, build.basis, staged) as new:
            yield Staged(adapter, build, replace(new, notes=tuple(adapter.notes)))
