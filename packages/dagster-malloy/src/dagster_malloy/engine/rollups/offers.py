"""Offers a query the rollups whose marks prove that they hold what the source would give."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

import msgspec

from dagster_malloy.engine.models import Model
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy.engine.rollups.states import State, States, UnreadableError
from dagster_malloy.engine.targets import Resolver, StoredTables
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.build.mark import RolledUp, read_mark
from malloy_core.compile.givens import Givens
from malloy_core.compile.types import CompiledQuery
from malloy_core.errors import MalloyError
from malloy_core.planner.queries import planning_of
from malloy_core.planner.rollups.stored import Rollup
from malloy_core.project.graph import Node


class Offers:
    """The rollups of one run."""

    def __init__(self, resolver: Resolver, runner: QueryRunner, max_age: timedelta | None) -> None:
        self._resolver, self._runner, self._max_age = resolver, runner, max_age
        self.states = States(resolver, runner)
        self._compiled: dict[tuple[Model, str], CompiledQuery] = {}

    def routed(
        self, node: Node, givens: Givens, compile_with: Callable[..., BoundQuery]
    ) -> BoundQuery:
        """Compile a definition to read the smallest rollups that cover it, if any do.

        `compile_with` takes the `rollups` that it may read.
        """
        if self._runner.uses_cli(node):
            return compile_with()
        graph, foreseen = self._resolver.graph, self._resolver.foreseen
        models = [graph.by_node[each.id] for each in graph.rollup_edges.of(node)]
        offers, reasons = [], {}
        for model in models:
            try:
                offers.append(self._offer(model, node, givens))
            except UnreadableError as reason:
                reasons[model.label] = str(reason)
            except MalloyError as error:  # Its own build reports that. A reader can do without.
                reasons[model.label] = f"cannot be read: {str(error).splitlines()[0].rstrip('.')}"
        offers.sort(key=lambda offer: (offer[0], offer[1].name))
        query = compile_with(rollups=tuple(each for _, each in offers))
        routing = query.query.routing
        if not routing.read:
            passed_over = {each.name: "is turned off by optimize=false" for _, each in offers}
            passed_over |= routing.passed_over | reasons
            routing = msgspec.structs.replace(routing, passed_over=passed_over)
        elif any(model.key in foreseen for model in models):  # Its stand-in has no rows.
            query = compile_with()
        return replace(query, query=msgspec.structs.replace(query.query, routing=routing))

    def verifies(self, model: Model) -> bool:
        """Tell whether a build of a rollup verifies the keys and joins that it uses."""
        checks = self._resolver.graph.options.model_checks
        return planning_of(model.node, model.node.closure(), "table", checks).trusts_keys

    def _offer(self, model: Model, reader: Node, givens: Givens) -> tuple[float, Rollup]:
        """Return a rollup that may be read, after its number of rows."""
        resolver, adapter = self._resolver, self._resolver.adapter_of(model)
        target, foreseen = resolver.choice(model).target, resolver.foreseen.get(model.key)
        # Another run may have replaced it since this one last looked.
        mark = read_mark(adapter, target)
        if not (foreseen.mark if foreseen else mark):
            raise UnreadableError("has not been built")
        query = self._compile(model, givens)
        now, built = self.states.of(query), mark.rolled_up if mark else None
        if now.unknown and (other := self._built_between(model, reader)):
            raise UnreadableError(
                f"does not wait for {other.label}, which may change {now.unknown}"
            )
        if foreseen:
            table, is_verified = foreseen.rows, self.verifies(model)
        elif built:
            self._require_current(adapter, built, now)
            table, is_verified = adapter.relation(target), built.is_verified
            self.states.require_unprotected(query.connection, table)
        else:
            raise UnreadableError("is not known to be sound: see the log of its last build")
        assert query.aggregation is not None
        columns = self._columns(adapter, query, table)
        rollup = Rollup(model.label, query.aggregation, table, columns, is_verified)
        return built.rows if built else float("inf"), rollup

    def _built_between(self, rollup: Model, reader: Node) -> Model | None:
        """Return a table that only the reader waits for, by a `deps=`. It may read that unseen."""
        graph, waits_for = self._resolver.graph, self._resolver.inputs.waits_for
        model = graph.by_node.get(reader.id)
        for each in graph.computed_from([model.key] if model else ()):
            tagged = (key for key in each.deps if key not in (*each.reads, *each.rollups))
            for other in filter(None, map(graph.own.get, tagged)):
                if other.target and not waits_for(rollup, other):
                    return other
        return None

    def _compile(self, model: Model, givens: Givens) -> CompiledQuery:
        """A rollup is built whole, so it has no partition and no watermark."""
        key, whole = (model, repr(givens.values)), Givens(givens.values)
        if key not in self._compiled:
            stored = StoredTables(self._resolver)
            self._compiled[key] = self._runner.query(model.node, stored, whole).query
        return self._compiled[key]

    def _require_current(self, adapter: Adapter, built: RolledUp, now: State) -> None:
        if built.code != now.code:
            raise UnreadableError("was built from other code, givens or tables")
        if built.inputs == now.inputs:
            return
        if self._max_age is not None:
            if adapter.now() - built.time <= self._max_age:
                return
            raise UnreadableError("is older than the age allowed, and its inputs may have changed")
        if now.unknown:
            raise UnreadableError(
                f"was built by another run, and nothing shows whether {now.unknown} has changed"
            )
        raise UnreadableError("was built before its inputs last changed")

    def _columns(self, adapter: Adapter, query: CompiledQuery, table: str) -> tuple[str, ...]:
        """A table may hold a column in another type than the query computed it in."""
        connections = self._runner.connections
        computed = connections.describe_query(query.connection, query.sql)
        stored = connections.describe_query(query.connection, f"SELECT * FROM {table} AS kept")
        assert query.aggregation is not None
        columns = []
        for name in query.aggregation.columns:
            column, found = (adapter.column_in(each, name) for each in (computed, stored))
            if not (column and found):
                raise UnreadableError(f'has lost its column "{name}"')
            sql = f"base.{adapter.quote(found.name)}"
            columns.append(sql if found.type == column.type else f"CAST({sql} AS {column.type})")
        return tuple(columns)
