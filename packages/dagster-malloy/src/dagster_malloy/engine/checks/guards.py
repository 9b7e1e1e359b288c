"""Finds the blocking checks on the rows that a model is computed from.

Asset keys do not tell: two loads may have different keys for one source, a table has several
spellings, and a refinement computes a stored query again from its inputs.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cache
from itertools import chain

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.lineage import Table
from dagster_malloy.engine.models import Check, Key, ModelGraph, rows_identity
from dagster_malloy.engine.targets import StoredTables
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.relations import Target
from malloy_core.compile.linker import Step, Use, first_step, steps_below
from malloy_core.project.graph import Node, in_order

_Computed = tuple[ModelGraph, Step]
"""A definition whose SQL runs when a model is built, and the load that compiles it."""


class Guards:
    """The blocking checks of all loads, by the sources, views and external tables they guard."""

    def __init__(self, context: Context, checks: Mapping[Check, ModelGraph]) -> None:
        self._context = context
        self._on_definitions: dict[Hashable, list[Check]] = {}
        self._on_tables: dict[tuple[str, str], list[tuple[Table, Check]]] = {}
        self._behind, self._below = cache(self._checks_behind), cache(self._find_below)
        for check, load in checks.items():
            if not check.blocks:
                continue
            if check.model and check.model.role != "table":  # A table is audited as it is built.
                guarded = rows_identity(load, check.model.node)
                self._on_definitions.setdefault(guarded, []).append(check)
            for table in check.tables:
                if load.table_key(table) == check.key and not table.name.file:
                    name = load.database_of(table.connection), table.name.parts[-1].casefold()
                    self._on_tables.setdefault(name, []).append((table, check))

    def of(self, keys: Iterable[Key]) -> dict[Key, set[Check]]:
        """Return, for each of these models, the checks that guard its inputs."""
        if not (self._on_definitions or self._on_tables):
            return {}
        graph, stored = self._context.graph, StoredTables(self._context.resolver)
        models = (graph.own[key] for key in keys if graph.own[key].role != "source")
        roots = {
            model.key: self._computed(graph, first_step(model.node, stored)) for model in models
        }
        found: dict[_Computed, set[Check]] = {}
        for item in in_order(filter(None, roots.values()), self._below):
            load, (node, _) = item
            # The table may be read through a view that is computed from this very item.
            below = (found.get(each, ()) for each in self._below(item))
            external = (each for each in self._tables(load, node) if not load.lineage.builder(each))
            on_tables = map(self._behind, external if self._on_tables else ())
            found[item] = set(self._on(load, node)).union(*below, *on_tables)
        return {key: found[root] for key, root in roots.items() if root}

    def _computed(self, load: ModelGraph, step: Step) -> _Computed | None:
        """Return what runs for one use of a definition: nothing, if its table is read."""
        node, use = step
        if use.computes:
            return load, step
        model = load.by_node[node.id]
        load, model = self._context.of_load(load).resolver.built_elsewhere(model) or (load, model)
        return (load, (model.node, Use.COMPUTED)) if model.role == "view" else None

    def _find_below(self, item: _Computed) -> list[_Computed]:
        load, step = item
        resolver = self._context.of_load(load).resolver
        found = [self._computed(load, each) for each in steps_below(step, StoredTables(resolver))]
        for read in chain.from_iterable(map(resolver.inputs.behind, self._tables(load, step[0]))):
            found.append(self._computed(read.load, (read.builder.node, Use.STORED)))
        return list(filter(None, found))

    def _tables(self, load: ModelGraph, node: Node) -> Iterator[Table]:
        """Yield the tables that a definition names, if this run can ask about them."""
        context = self._context
        for read in node.definition.tables if context.options.execution_mode != "cli" else ():
            connection, table = read.connection, load.lineage.table(read.connection, read.path)
            is_ours = load.database_of(connection) == context.graph.database_of(connection)
            if (
                is_ours
                and not table.name.file
                and context.runner.connections.is_reachable(connection)
            ):
                yield table

    def _checks_behind(self, table: Table) -> list[Check]:
        """Return the checks on the tables that a name leads to."""
        graph, checks = self._context.graph, []
        adapter = self._context.runner.connections.adapter(table.connection)
        for path in (table.path, *self._context.resolver.inputs.beneath(table)):
            name = graph.lineage.table(table.connection, path).name.parts[-1].casefold()
            named = self._on_tables.get((graph.database_of(table.connection), name), ())
            checks += [check for other, check in named if is_same_table(adapter, path, other.path)]
        return checks

    def _on(self, load: ModelGraph, node: Node) -> list[Check]:
        """Return the checks on a definition. Of several copies of a project, a load has its own."""
        checks = self._on_definitions.get(rows_identity(load, node), [])
        model = load.by_node.get(node.id)
        own = [check for check in checks if model and check.key == model.key]
        return own if own or (model and model.key in load.own) else checks


def is_same_table(adapter: Adapter, one: str, other: str) -> bool:
    """Tell whether two names in SQL mean one table."""
    short, full = sorted((one, other), key=lambda path: len(adapter.name_parts(path)))
    parts = adapter.name_parts(full)[::-1][:3]
    return bool(parts) and adapter.names_target(short, Target(*parts, from_catalog=True))
