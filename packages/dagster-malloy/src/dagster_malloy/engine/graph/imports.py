"""What a load computes of the files that it imports, and which of their checks it must run."""

from collections.abc import Iterable, Iterator
from typing import Any

from dagster_malloy.engine.lineage import Table, Upstream
from dagster_malloy.engine.models import Model, ModelGraph
from malloy_core.compile.linker import Step, steps_of
from malloy_core.project.graph import Node


def imported_guards(graph: ModelGraph) -> set[Node]:
    """Return the imported definitions whose checks would block what the graph computes."""
    scope, modules = graph.project.scope, graph.project.modules
    nodes = (node for file in modules if not scope.selects(file) for node in modules[file].nodes)
    blocking = [node for node in nodes if graph.options.blocks(node.definition.options)]
    if not blocking:
        return set()
    tables = (model.node for model in graph.models.values() if model.role == "table")
    run = [
        node for node, use in steps_with(computed_nodes(graph.own.values()), tables) if use.computes
    ]
    named = (graph.lineage.table(r.connection, r.path) for n in run for r in n.definition.tables)
    computed = {*run, *named}
    return {node for node in blocking if not computed.isdisjoint(_guarded(graph, node))}


def _guarded(graph: ModelGraph, node: Node) -> Iterator[Upstream]:
    """Yield what a definition's checks are on, and the query that such a source starts from."""
    subject = node.start if node.definition.options.check else node
    if subject is None:
        yield from (each for each in graph.lineage.upstream(node)[:1] if isinstance(each, Table))
        return
    yield subject
    while subject.definition.kind == "source" and not is_table(subject) and subject.start:
        subject = subject.start
    if is_table(subject):
        yield subject


def computed_nodes(models: Iterable[Model]) -> Iterator[Node]:
    """Yield the definitions of those models that run a query."""
    return (model.node for model in models if model.role != "source")


def steps_with(queries: Iterable[Node], tables: Iterable[Node]) -> Iterator[Step]:
    """Yield each use of a definition in computing the queries, if these tables are stored."""
    stored: dict[Any, str] = dict.fromkeys(tables, "")
    return steps_of(queries, stored)


def is_table(node: Node) -> bool:
    """Tell whether a load of the definition's own file would store it as a table."""
    item, tags = node.definition, node.definition.options
    is_stored = {"query": not tags.check, "source": item.persist}.get(item.kind)
    return bool(is_stored) and tags.materialize not in ("none", "view")
