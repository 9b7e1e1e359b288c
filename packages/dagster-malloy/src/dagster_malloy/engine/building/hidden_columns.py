"""Finds the new columns that `plan` and `validate` cannot see, since they build nothing.

They replace each of our tables with a stand-in. A user's view or function still reads the stored
table, and so shows its old columns until the build has run.
"""

from collections.abc import Iterable, Mapping

from dagster_malloy.engine.building.strategies.choice import strategy_of
from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.models import Key, Model
from dagster_malloy.engine.targets import Foreseen, Resolver
from dagster_malloy_warehouses import Adapter
from malloy_core.project.graph import Node, in_order


def hidden_columns(
    resolver: Resolver, foreseen: Mapping[Key, Foreseen], definitions: Iterable[Node]
) -> str:
    """Name the tables that would get other columns, and that these definitions read indirectly."""
    graph, finder, adapter = resolver.graph, resolver.inputs, resolver.connections.adapter
    if resolver.environment:  # It changes nothing that a user's view or function reads.
        return ""
    models: list[Model] = []
    reads: list[ModelRead] = []
    for node in in_order(definitions, lambda n: () if n.id in graph.by_node else n.links.values()):
        if model := graph.by_node.get(node.id):
            models.append(model)
            reads += finder.possible(model)
        else:
            tables = (graph.lineage.table(t.connection, t.path) for t in node.definition.tables)
            reads += (read for table in tables for read in finder.behind(table))
    hidden = {
        read.builder: adapter(read.connection)
        for read in finder.through_views(reads)
        if not (read.is_direct or (read.route == "view" and adapter(read.connection).binds_views))
    }
    # What reads a table through a function must name it in its `deps=`.
    deps = (dep for each in graph.computed_from(m.key for m in models) for dep in each.tags.deps)
    for model in filter(None, (graph.models.get(tuple(dep.split("/"))) for dep in deps)):
        if model.key in foreseen:
            hidden[model] = resolver.adapter_of(model)
    names = [
        f"`{model.node.title}`"
        for model, database in hidden.items()
        if _gets_other_columns(resolver, database, model, foreseen.get(model.key))
    ]
    return f"the new columns of {', '.join(names)}, which it reads indirectly" if names else ""


def _gets_other_columns(
    resolver: Resolver, adapter: Adapter, model: Model, table: Foreseen | None
) -> bool:
    if not (table and table.columns):
        return False
    added = set(map(adapter.column_key, strategy_of(model).added_columns))
    before, after = (
        {key: adapter.family(c) for c in each if (key := adapter.column_key(c.name)) not in added}
        for each in (adapter.view_columns(resolver.written_to(model)), table.columns)
    )
    return before != after
