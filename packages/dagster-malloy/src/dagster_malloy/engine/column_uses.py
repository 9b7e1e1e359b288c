"""What a definition's uses of columns mean in the graph."""

from typing import NamedTuple

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.lineage import Table
from dagster_malloy.engine.models import Key, ModelGraph, definition_identity
from dagster_malloy.engine.targets import StoredTables
from malloy_core.compile.uses import How, Use, Uses
from malloy_core.project.graph import Node


class Reference(NamedTuple):
    how: How
    owner: Key | Table
    """An asset or another definition, or a table that no model builds. Empty if it is not known."""
    column: str


def uses_of(context: Context, node: Node) -> Uses:
    """Compile a definition for the columns that it uses, of raw tables and of stored ones."""
    runner, model = context.runner, context.graph.by_node.get(node.id)
    givens = runner.any_partition(model) if model else runner.givens
    return runner.compiler.uses(node, StoredTables(context.resolver), givens)


def owner_key(graph: ModelGraph, node: Node) -> Key:
    """Return what is equal for one definition in all the loads."""
    model = graph.by_node.get(node.id)
    return model.key if model else tuple(map(str, definition_identity(graph, node)))


def reference(context: Context, use: Use) -> Reference:
    graph = context.graph
    if use.definition:
        owner = owner_key(graph, context.runner.compiler.node(use.definition))
        return Reference(use.how, owner, use.column)
    if not use.table:
        return Reference(use.how, (), "")
    builder = context.resolver.builder(use.connection, use.table)
    table = graph.lineage.table(use.connection, use.table)
    return Reference(use.how, builder.key if builder else table, use.column)


def through(outer: How, inner: How) -> How:
    """Return how a column is used, if it is used so by a stored column that is itself used."""
    return inner if outer in ("value", "rows") or inner == "unknown" else outer
