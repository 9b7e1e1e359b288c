"""Which rows a check sees: staged or published ones, of a partition or of the whole table."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Check, Key, Model
from dagster_malloy.engine.partitions import (
    Partitions,
    partition_givens,
    partition_query,
    partitions_of,
)
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.querying.malloy_cli import malloy_filter
from dagster_malloy.engine.targets import StoredTables
from dagster_malloy_warehouses.build.partition_filter import predicate
from malloy_core.compile.derived import as_source
from malloy_core.compile.types import Field
from malloy_core.project.graph import Node


class Scope(Struct, frozen=True):
    """The rows of one check's asset. `rows` and `table` are empty unless a build is audited."""

    context: Context
    check: Check
    rows: Mapping[Key, str] = {}
    """The staged rows: of a partitioned table, those of the run's partitions."""
    table: Mapping[Key, str] = {}
    """The whole table, as it would be after the run."""
    is_dry: bool = False
    """The check is only compiled, so no row may be read."""

    @property
    def partitions(self) -> Partitions:
        """The partitions that the check is limited to, if any."""
        if not (model := self._in_parts):
            return {}
        options = self.context.options
        may_refresh = model.key in self.rows and model.tags.full_refresh
        return partitions_of(model, (may_refresh and options.all_partitions) or options.partitions)

    def whole(self, node: Node) -> BoundQuery:
        """Compile a query to read whole tables."""
        return self.context.query(node, self.table, ad_hoc=not self.is_dry)

    def each_partition(self, node: Node) -> Iterator[BoundQuery]:
        """Yield a query for each partition alone, as in a run of that one."""
        if not (partitions := self.partitions):
            yield self.whole(node)
        for key, partition in partitions.items():
            yield self._limited(node, {key: partition})

    def all_partitions(self, node: Node) -> BoundQuery:
        """Compile a query that looks at one row at a time, and so can take partitions together."""
        partitions = self.partitions
        if partitions and not self.context.runner.uses_cli(node):
            return self._limited(node, partitions)
        parts = list(self.each_partition(node))
        # malloy-cli names no columns for an empty result.
        return BoundQuery.union([part for part in parts if part.query.fields] or parts[:1])

    def fields(self, subject: Node) -> tuple[Field, ...]:
        """Return the fields of a source or query, or none if only malloy-cli can see them."""
        runner, partitions = self.context.runner, self.partitions
        first = dict(list(partitions.items())[:1])
        givens = partition_givens(runner.givens, first) if first else None
        stored = StoredTables(self.context.resolver, self.table)
        return runner.fields(as_source(subject), stored, givens)

    @property
    def _in_parts(self) -> Model | None:
        """The model that the check sees only the run's partitions of."""
        model = self.check.model
        by_givens = model and any(name.startswith("PARTITION_") for name in model.node.givens())
        # A DataFrame that is computed from its partition's givens exists only in parts.
        if model and by_givens and not self.context.resolver.read_from(model):
            return model
        return self.check.partitioned_by(self.context.graph)

    def _limited(self, node: Node, partitions: Partitions) -> BoundQuery:
        context, model = self.context, self._in_parts
        assert model is not None
        givens = partition_givens(context.runner.givens, partitions)
        rows = {**self.table, model.key: self._rows_of(model, partitions)}
        return context.query(node, rows, givens, ad_hoc=not self.is_dry)

    def _rows_of(self, model: Model, partitions: Partitions) -> str:
        context = self.context
        if context.runner.uses_cli(model.node):
            [partition] = partitions.values()
            return malloy_filter(partition)
        if not context.resolver.read_from(model):
            query, wanted = partition_query(context, model, partitions)
            return query.typed(wanted).relation
        connections, connection = context.runner.connections, model.node.connection or ""
        table = self.rows.get(model.key) or context.resolver.relation(model)
        columns = connections.describe_table(connection, table)
        inside = predicate(connections.adapter(connection), (*partitions.values(),), columns)
        return f"(SELECT * FROM {table} WHERE {inside})"
