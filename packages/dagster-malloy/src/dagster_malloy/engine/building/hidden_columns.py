"""Finds the new columns that `plan` and `validate` cannot see, since they build nothing.

They replace each of our tables with a stand-in. A user's view or function still reads the stored
table, and so shows its old columns until the build has run.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain

from dagster_malloy.engine.building.strategies.choice import strategy_of
from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.models import Key, Model
from dagster_malloy.engine.targets import Foreseen, Resolver
from dagster_malloy_warehouses import Adapter
from malloy_core.errors import MalloyError
from malloy_core.project.graph import Node, in_order


def hidden_from(resolver: Resolver, foreseen: Mapping[Key, Foreseen], model: Model) -> str:
    """Name the tables that would get other columns, and that a model may read indirectly."""
    graph = resolver.graph
    # What reads a table through a function must name it in its `deps=`.
    deps = (dep for each in graph.computed_from([model.key]) for dep in each.tags.deps)
    tagged = filter(None, (graph.models.get(tuple(dep.split("/"))) for dep in deps))
    reads = [ModelRead(each, graph, each.node.connection or "", "function") for each in tagged]
    return _changing(resolver, foreseen, chain(resolver.inputs.possible(model), reads))


def hidden_upstream(
    resolver: Resolver,
    foreseen: Mapping[Key, Foreseen],
    definitions: Iterable[Node],
    error: MalloyError,
) -> str:
    """Name such tables behind the users' views that these definitions read, or the run upstream.

    With `select: *`, a table hands on the columns that such a view gains. Only the tables whose
    new columns may explain the definitions' error are named.
    """
    graph, finder = resolver.graph, resolver.inputs
    models: list[Model] = []
    reads: list[ModelRead] = []
    nodes = in_order(definitions, lambda n: () if n.id in graph.by_node else n.links.values())
    with suppress(MalloyError):  # The caller has an error to report already.
        for node in nodes:
            if model := graph.by_node.get(node.id):
                models.append(model)
            else:
                tables = (graph.lineage.table(t.connection, t.path) for t in node.definition.tables)
                reads += (read for table in tables for read in finder.behind(table))
        keys = in_order([each.key for each in (*models, *(r.builder for r in reads))], finder.reads)
        models += (graph.models[key] for key in keys if key in foreseen and key in graph.models)
        every = chain(reads, *map(finder.possible, models))
        return _changing(resolver, foreseen, every, str(error))
    return ""


def _changing(
    resolver: Resolver,
    foreseen: Mapping[Key, Foreseen],
    reads: Iterable[ModelRead],
    fault: str | None = None,
) -> str:
    if resolver.environment:  # It changes nothing that a user's view or function reads.
        return ""
    adapter = resolver.connections.adapter
    hidden = {
        read.builder: adapter(read.connection)
        for read in resolver.inputs.through_views(reads)
        if read.builder.key in foreseen
        and not (read.is_direct or (read.route == "view" and adapter(read.connection).binds_views))
    }
    names = [
        f"`{model.node.title}`"
        for model, database in hidden.items()
        if _gets_other_columns(resolver, database, model, foreseen[model.key], fault)
    ]
    return f"the new columns of {', '.join(names)}, which it reads indirectly" if names else ""


def _gets_other_columns(
    resolver: Resolver, adapter: Adapter, model: Model, table: Foreseen, fault: str | None
) -> bool:
    """A column that is added or dropped explains only a fault that names the column."""
    if not table.columns:
        return False
    added = set(map(adapter.column_key, strategy_of(model).added_columns))
    before, after = (
        {key: adapter.family(c) for c in each if (key := adapter.column_key(c.name)) not in added}
        for each in (adapter.view_columns(resolver.written_to(model)), table.columns)
    )
    if fault is None or not before:
        return before != after
    is_retyped = any(before[key] != after[key] for key in before.keys() & after.keys())
    words = (rf"(?<!\w){re.escape(key)}(?!\w)" for key in before.keys() ^ after)
    return is_retyped or any(re.search(word, fault, re.IGNORECASE) for word in words)
