"""Finds the faults that a build would meet, and builds nothing.

Each stored model is replaced with no rows of the columns that its current code gives. So what reads
it compiles against that code, whether its table is missing, outdated or current.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from msgspec import Struct

from dagster_malloy.engine.building.hidden_columns import hidden_upstream
from dagster_malloy.engine.building.models import source_result
from dagster_malloy.engine.building.strategies.choice import strategy_of
from dagster_malloy.engine.building.wanted import build_of
from dagster_malloy.engine.checks.contracts import require_declared_columns
from dagster_malloy.engine.checks.evaluation import compile_check
from dagster_malloy.engine.checks.scope import Scope
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Check, Key, Model
from dagster_malloy.engine.plan import Task
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.results import Failure, Outcome
from dagster_malloy.engine.targets import Foreseen, Resolver, StoredTables
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.build.decisions import Build, require_claim
from dagster_malloy_warehouses.build.mark import UnmarkedTable
from dagster_malloy_warehouses.build.pipeline import rehearse, result_columns
from dagster_malloy_warehouses.build.planning import look
from dagster_malloy_warehouses.build.strategies.columns import tagged
from malloy_core.compile.givens import ANY_PARTITION
from malloy_core.compile.types import Column
from malloy_core.errors import MalloyError
from malloy_core.project.graph import Node


class Rehearsal(Struct, frozen=True):
    """The columns of a build, and relations that have them and no rows."""

    columns: tuple[Column, ...]
    result: str
    table: str
    """With the columns that its strategy adds."""


def stand_ins(adapter: Adapter, build: Build) -> Rehearsal:
    """Return empty relations in place of a build's result and table."""
    rows = adapter.inline_rows()
    columns = result_columns(adapter, build.source or adapter, build.query)
    names = [name for name in build.strategy.added_columns if name not in {c.name for c in columns}]
    added = (Column(name, rows.types["timestamp"]) for name in names)
    return Rehearsal(columns, rows.relation(columns, []), rows.relation([*columns, *added], []))


class DryRun:
    """Does the tasks of a planned run without writing. It adds to `foreseen` as it goes."""

    def __init__(
        self, context: Context, checks: Collection[Check], foreseen: dict[Key, Foreseen]
    ) -> None:
        self._real = real = context.resolver
        resolver = Resolver(real.graph, real.loads, real.connections, foreseen)
        resolver.inputs = real.inputs
        self._context = replace(context, resolver=resolver)
        self._checks, self._foreseen = set(checks), foreseen
        self.unadopted: list[Model] = []
        """The models whose tables something else created."""
        self.unknown: list[str] = []
        """A note on each model, check or other definition that only a build can judge."""
        self._plain = context.runner.givens
        self._partitioned = replace(self._plain, partition=ANY_PARTITION)
        # Checks take their givens from the runner. Models are given theirs.
        context.runner.givens = self._partitioned

    def work(self, task: Task) -> Outcome:
        """Return a task's faults. Only a model with unknown columns holds up what reads it."""
        model, failures = task.model, []
        if model:
            failures = self._faults([model.node], model.label, partial(self._model, model))
            if (failures or model.target) and model.key not in self._foreseen:
                return Outcome(failures=tuple(failures), stops_downstream=True)
        for check in filter(self._checks.__contains__, task.checks):
            scope = Scope(self._context, check, is_dry=True)
            failures += self._faults(check.nodes, check.name, partial(compile_check, scope))
        return Outcome(failures=tuple(failures))

    def definition(self, node: Node) -> list[Failure]:
        """Return the fault of a source or query that is neither an asset nor a check."""
        if node.definition.kind == "source":
            stored = StoredTables(self._context.resolver)
            fields = partial(self._context.runner.fields, node, stored)
            return self._faults([node], node.title, fields)
        return self._faults([node], node.title, lambda: self._context.query(node).columns())

    def _model(self, model: Model) -> None:
        context = self._context
        if model.role == "notebook":  # Each of its `run:` statements is a definition.
            return
        if model.role == "source":
            source_result(context, model)
            return
        givens = self._partitioned if model.is_partitioned else self._plain
        query = context.query(model.node, givens=givens)
        columns = self._table(model, query) if model.target else query.columns()
        for name in model.tags.partition_by.values():
            tagged(query.adapter, columns, "partition_by", name)
        require_declared_columns(context, model, query)

    def _table(self, model: Model, query: BoundQuery) -> tuple[Column, ...]:
        build = build_of(self._context, model, query, strategy_of(model))
        adapter = self._real.adapter_of(model)
        empty = stand_ins(adapter, build)
        self._foreseen[model.key] = Foreseen(empty.table, columns=empty.columns)
        rehearse(adapter, build, empty.result)
        build = replace(build, target=self._real.written_to(model), owner=self._real.owner(model))
        try:
            require_claim(build, look(adapter, build, adapter.now()))
        except UnmarkedTable:
            self.unadopted.append(model)
        return empty.columns

    def _faults(
        self, nodes: Sequence[Node], label: str, attempt: Callable[[], object]
    ) -> list[Failure]:
        """Return the fault that an attempt to compile some definitions meets, if it is certain."""
        try:
            attempt()
        except MalloyError as error:
            error.assets = error.assets or [label]
            doubt = not error.remedy and hidden_upstream(self._real, self._foreseen, nodes, error)
            if not doubt:
                return [Failure(nodes[0], label, error)]
            self.unknown.append(f'"{label}" depends on {doubt}. Without them: {error}')
        return []
