"""What a build learns of its target and of its query, before it reads any row of the query."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime

import msgspec

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build.decisions import UNREAD, Build, decide
from dagster_malloy_warehouses.build.eras import code_hashes
from dagster_malloy_warehouses.build.grants import resolve_grants
from dagster_malloy_warehouses.build.layout import resolve_layout
from dagster_malloy_warehouses.build.mark import (
    as_recorded,
    is_foreign,
    marked,
    parse_mark,
)
from dagster_malloy_warehouses.build.recipe import Difference
from dagster_malloy_warehouses.build.repairs import unseen
from dagster_malloy_warehouses.build.strategies.base import Basis
from dagster_malloy_warehouses.relations import Existing, TableLayout, TableSpec, Target


def read(adapter: Adapter, build: Build) -> Build:
    """Return the build with what is stored, and what its strategy learns there, such as a start.

    It writes nothing. If the table is to start as a copy, the basis is the table to copy.
    """
    _check_names(adapter, build.target)
    build = replace(build, owner=build.owner and as_recorded(adapter, build.target, build.owner))
    strategy, basis = build.strategy, look(adapter, build, adapter.now())
    may_copy = strategy.keeps_rows and not (strategy.is_partitioned or basis.existing)
    if may_copy and build.start_from:
        theirs = look(adapter, replace(build, target=build.start_from), basis.began, in_full=True)
        theirs = replace(theirs, adopted=False)
        is_alike = theirs.mark and theirs.mark.strategy == strategy.name
        basis = theirs if is_alike and strategy.decide(theirs).action == "merge" else basis
    build = replace(build, basis=basis, code=build.code.continuing(basis.mark))
    if decide(build).action == "refuse":
        return build
    return replace(build, strategy=strategy.planned(adapter, build.query, basis))


def look(adapter: Adapter, build: Build, began: datetime, in_full: bool = False) -> Basis:
    """Return the target as it is now. Its columns are read only where they matter."""
    existing = adapter.inspect(build.target)
    mark = parse_mark(existing.comment) if existing else None
    is_foreigner = existing is not None and is_foreign(mark, build.owner)
    rows_matter = build.strategy.keeps_rows or (mark and mark.keeps_rows) or is_foreigner
    if existing and (in_full or (rows_matter and (build.adopt or not is_foreigner))):
        existing = _in_full(adapter, build, existing)
    missing = Difference(f"its {build.strategy.kind} is missing", is_edit=True)
    difference = build.code.difference(mark) if existing else missing
    basis = Basis(build.target, began, existing, mark, difference, build.full_refresh, is_foreigner)
    repaired = unseen(build.input_repairs, mark.began, mark.seen) if mark else build.input_repairs
    code = code_hashes(build.code.fingerprint, build.code.recipe)
    return replace(basis, since=build.since, repaired=repaired, code=code)


def _in_full(adapter: Adapter, build: Build, existing: Existing) -> Existing:
    """Add what `inspect` leaves out."""
    target = build.target
    if existing.kind == "view":
        return replace(existing, columns=existing.columns or adapter.view_columns(target))
    if existing.kind != "table":
        return existing
    columns = existing.columns or adapter.stored_columns(adapter.relation(target))
    version = adapter.rows_version(target) if build.strategy.keeps_rows else ""
    return replace(existing, columns=columns, rows_version=version)


def plan(adapter: Adapter, build: Build) -> Build:
    """Return the build as `read` does, once its target is there to be written. Raises a refusal."""
    planned = read(adapter, build) if build.basis == UNREAD else build
    if error := decide(planned).error:
        raise error
    if planned.basis.target == build.target:
        return planned
    copy_basis(adapter, planned)
    return plan(adapter, replace(build, basis=UNREAD, start_from=None))


def copy_basis(adapter: Adapter, build: Build) -> None:
    """Create the target as a copy of another table, with that table's mark under a new owner."""
    source = build.basis
    assert source.mark is not None
    mark = msgspec.structs.replace(source.mark, owner=build.owner)
    comment = marked(build.description, mark, adapter.max_comment_characters)
    select = f"SELECT * FROM {adapter.relation(source.target)}"
    # A seed's query is in the SQL of another database.
    wanted = spec_of(adapter, build) if build.source in (None, adapter) else None
    by = build.strategy.prepare(adapter, build.query, wanted).partition_columns if wanted else ()
    layout = wanted.layout if wanted else TableLayout()
    spec = TableSpec(
        build.target, "table", select, source.columns, comment, {}, by, comment, layout=layout
    )
    adapter.ensure_schema(build.target)

    def create() -> None:
        if not adapter.inspect(build.target):
            adapter.copy_table(spec, source.target)
            adapter.analyze(adapter.relation(build.target))

    adapter.run_exclusively(build.target, create)


def keeps_table(adapter: Adapter, build: Build) -> bool:
    return build.strategy.keeps_rows or adapter.always_stages


def _check_names(adapter: Adapter, target: Target) -> None:
    for name in (target.database, target.schema, target.name):
        if name is not None:
            adapter.check_name(name)


def spec_of(adapter: Adapter, build: Build) -> TableSpec:
    _check_names(adapter, build.target)
    select, columns = adapter.select_with_columns(build.query)
    limit = adapter.max_comment_characters
    docs = {field.name: field.doc[:limit] for field in build.query.fields if field.doc}
    strategy = build.strategy
    spec = TableSpec(build.target, strategy.kind, select, columns, "", docs)
    grants = build.grants if build.grants and adapter.privileges else {}
    layout = build.layout
    if layout.transient is None and strategy.keeps_rows:  # Its query cannot give them again.
        layout = replace(layout, transient=False)
    return replace(
        spec,
        layout=resolve_layout(adapter, spec, layout, strategy.added_columns),
        grants=resolve_grants(adapter, spec, grants),
    )
