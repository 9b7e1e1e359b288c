"""Refuses to build a table from a `join_one` that matches twice, or a false `primary_key`."""

import re

from msgspec import Struct

from dagster_malloy.engine.building.claims import statements
from dagster_malloy.engine.building.strategies.incremental import givens_of, start_of
from dagster_malloy.engine.checks.audit import Audit
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.partitions import Partitions, partition_givens, sharing_givens
from dagster_malloy.engine.progress import counted
from dagster_malloy.engine.targets import StoredTables
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.build.partition_filter import predicate
from dagster_malloy_warehouses.build.pipeline import Build
from dagster_malloy_warehouses.samples import Sample, row_line
from dagster_malloy_warehouses.syntax import select_from, subquery
from malloy_core.compile.claims import Claim, Rows
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError, MalloyError
from malloy_core.project.graph import Node

_SHOWN_ROWS = 5
_MAY_HAVE_CLAIMS = re.compile(r"\b(join|distinct)\b", re.IGNORECASE)
"""SQL with neither word has no join, and no aggregate that tells rows apart by a key."""


def verify_claims(
    context: Context, model: Model, build: Build, partitions: Partitions, audit: Audit
) -> None:
    """Raise if a planned build relies on a key or a join that its rows prove false."""
    context.findings.built.add(model.key)
    tagged = model.tags.model_checks
    is_on = context.graph.options.model_checks if tagged is None else tagged
    routing = build.query.routing
    if is_on is False or model.role == "view" or routing.is_verified:
        return
    reads = context.resolver.inputs.named_in(build.query.reads)
    reads_view = any(each.is_direct and each.builder.role == "view" for each in reads)
    if not (reads_view or routing.read or _MAY_HAVE_CLAIMS.search(build.query.sql)):
        return
    nodes = {node.id: node for node in model.node.closure()}
    # A view is not verified, so a table is verified as if it computed the views that it reads.
    own = (m for m in map(context.graph.by_node.get, nodes) if m and m.key in context.graph.own)
    views = {m.node.id for m in own if m.role == "view" and m.tags.model_checks is not False}
    stored = StoredTables(context.resolver, computed=views)
    adapter = context.runner.connections.adapter(build.query.connection)
    for group in sharing_givens(model, partitions) or [{}]:
        givens = givens_of(context, model, build)
        givens = partition_givens(givens, group) if group else givens
        rows = _RunRows(adapter, build, group)
        for claim in context.runner.compiler.claims(model.node, stored, givens):
            owner = _owner(claim, nodes) or model.node
            is_off = owner.definition.options.model_checks is False
            # A blocking check of the join holds the table back too, and reports its own result.
            is_audited = audit.checks_join(claim.declared_in, claim.join)
            if is_off or is_audited or _holds(context, claim, rows):
                continue
            found = adapter.sample(statements.faults(adapter, claim, rows.cut), _SHOWN_ROWS)
            if found.total:
                raise MalloyError(_message(claim, owner, found))


class _RunRows(Struct, frozen=True):
    """The rows of its query's result that a build stores: all, the latest, or some partitions."""

    adapter: Adapter
    build: Build
    partitions: Partitions

    @property
    def are_all(self) -> bool:
        return not self.partitions and start_of(self.build) is None

    def cut(self, rows: Rows) -> tuple[str, tuple[Column, ...]]:
        """See `statements.RunRows`."""
        adapter, query = self.adapter, self.build.query
        fields = tuple(field for field in query.fields if field.name in rows.columns)
        typed = CompiledQuery(rows.sql, query.connection, fields)
        sql, columns = adapter.select_with_columns(typed)
        where = [self._inside(rows, columns)] if rows.columns and not self.are_all else []
        if rows.outer:
            linked = select_from(self.cut(rows.outer)[0], adapter.quote("_linked"))
            where.append(f"{adapter.quote('_link')} IN {subquery(linked)}")
        return f"{select_from(sql)}\nWHERE {' AND '.join(where)}" if where else sql, columns

    def _inside(self, rows: Rows, columns: tuple[Column, ...]) -> str:
        adapter, key = self.adapter, self.adapter.column_key
        if not self.partitions:
            return self.build.strategy.latest_rows(adapter, columns) or "TRUE"
        known = (
            tuple(part for part in partition if key(part.column) in map(key, rows.columns))
            for partition in self.partitions.values()
        )
        return predicate(adapter, tuple(known), columns)


def _holds(context: Context, claim: Claim, rows: _RunRows) -> bool:
    """Tell whether a claim holds for the whole source, if that is cheap to find out."""
    only_small = claim.is_narrowed and not rows.are_all
    try:
        return context.evidence.holds_everywhere(rows.adapter, claim, only_small=only_small)
    except DatabaseError:
        # The scan lacks the query's filters, which a cast or a partitioned table may need. Any
        # other fault is raised again by the statement that has them.
        return False


def _owner(claim: Claim, nodes: dict[str, Node]) -> Node | None:
    """Return the definition that makes a claim."""
    if not claim.key:
        return nodes.get(claim.declared_in)
    sources = filter(None, map(nodes.get, reversed(claim.definitions)))
    return next((node for node in sources if node.definition.primary_key), None)


def _message(claim: Claim, owner: Node, found: Sample) -> str:
    lines = []
    for row in found.rows:
        *values, count = row.values()
        line = row_line(zip(claim.labels, values, strict=True)) or "Every row"
        if not claim.key:
            lines.append(f"{line} matches {counted(count, 'row')}")
        else:
            lines.append(line if values == [None] else f"{line} is in {counted(count, 'row')}")
    if more := found.total - len(lines):
        lines.append(f"and {more:,} more")
    place = f'in "{owner.title}" ({owner.place})'
    if claim.key:
        fault = (
            f"The primary_key {claim.key} {place} is repeated or null, so sums and counts would "
            "leave rows out."
        )
        remedy = "Mend those rows, name a key that is unique, or remove primary_key."
    else:
        fault = (
            f"The join_one {claim.join} {place} matches several rows, so rows would be repeated "
            "and sums too large."
        )
        remedy = (
            "If several matches are right, write join_many. Otherwise remove the duplicates, or "
            "narrow the join."
        )
    shown = "".join(f"\n  {line}" for line in lines)
    return (
        f"{fault} The table was not published.{shown}\n{remedy} To build it regardless, tag the "
        "query #(dagster) model_checks=false."
    )
