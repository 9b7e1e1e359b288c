"""Refuses the imports that a load must not compute again."""

import os
from collections.abc import Iterable, Sequence

from dagster_malloy.engine.building.strategies.choice import strategy_of
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.graph.imports import computed_nodes, is_table, steps_with
from dagster_malloy.engine.models import Model, ModelGraph, definition_identity, rows_identity
from dagster_malloy.engine.targets import StoredTables
from dagster_malloy_warehouses.build.mark import locate_project
from dagster_malloy_warehouses.relations import Target
from malloy_core.errors import ModelError, Problem
from malloy_core.project.graph import Node


def refuse_unsafe_imports(
    context: Context, queries: Iterable[Node], others: Sequence[ModelGraph]
) -> None:
    """Refuse to compute a query again if another load's table of it keeps rows or is checked.

    The table cannot be read instead: this load knows no key for it, so nothing would wait for it.
    """
    graph = context.graph
    alone = graph.options.stands_alone
    problems = _stored_outside(context) if alone else _unsafe_imports(graph, others)
    if not problems:
        return
    inside = StoredTables(context.resolver)
    nodes = (node for node in graph.project.nodes() if node in problems or node in inside)
    read = dict.fromkeys(node for node, use in steps_with(queries, nodes) if not use.computes)
    if found := [problems[node] for node in read if node in problems]:
        raise ModelError(found)


def _stored_outside(context: Context) -> dict[Node, Problem]:
    """Return the tables outside DIR that keep rows, or that a load of a folder above has built."""
    graph, problems = context.graph, {}
    scope = graph.project.scope
    if all(map(scope.contains, graph.project.modules)):
        return {}
    used = (step[0] for step in steps_with(computed_nodes(graph.own.values()), ()))
    for node in dict.fromkeys(n for n in used if is_table(n) and not scope.contains(n.file)):
        file = definition_identity(graph, node)[0]
        if strategy_of(Model(node, "table", ())).keeps_rows:
            folder = os.path.commonpath([scope.root, file])
            cause = "keeps rows in its table between runs"
        elif folder := _folder_that_built(context, node):
            cause = "is stored as a table by the folder that holds both files"
        else:
            continue
        problems[node] = node.problem(
            f'"{node.title}" {cause}. It is imported from outside DIR, so it would be computed '
            f"again rather than read. Give {os.path.relpath(folder)} as DIR, and choose what to "
            "build with --assets."
        )
    return problems


def _folder_that_built(context: Context, node: Node) -> str:
    """Return the folder whose load built the definition's table, if that folder holds ours too."""
    graph, tags, connection = context.graph, node.definition.options, node.connection or ""
    if not context.runner.connections.is_reachable(connection):
        return ""
    schema = tags.schema or graph.options.target_schema
    target = Target(tags.table or node.name, schema, tags.database or graph.options.target_database)
    mark = context.resolver.mark_in(connection, target)
    if not (owner := mark and mark.owner):
        return ""
    root, file = graph.project.scope.root, definition_identity(graph, node)[0]
    for folder in (folder for folder in file.parents if root.is_relative_to(folder)):
        is_named = owner.definition == f"{file.relative_to(folder).as_posix()}:{node.title}"
        if is_named and locate_project(folder)[:2] == (owner.project, owner.folder):
            return str(folder)
    return ""


def _unsafe_imports(graph: ModelGraph, others: Sequence[ModelGraph]) -> dict[Node, Problem]:
    """Return the definitions outside the folder whose tables, in the same database, may differ."""
    project, problems = graph.project, {}
    files = (file for file in project.modules if others and not project.scope.contains(file))
    nodes = {rows_identity(graph, n): n for f in files for n in project.modules[f].nodes}
    for load in others if nodes else ():
        guards = {load.beneath_sources(check.key): check for check in load.checks if check.blocks}
        for model in (model for model in load.own.values() if model.role == "table"):
            if not (node := nodes.get(rows_identity(load, model.node))):
                continue
            if strategy_of(model).keeps_rows:
                problems[node] = _problem(node, model, "the rows that the table keeps between runs")
            elif check := guards.get(model.key):
                problems[node] = _problem(node, model, f'the blocking check "{check.title}"')
    return problems


def _problem(node: Node, builder: Model, difference: str) -> Problem:
    return node.problem(
        f'Another load stores "{node.title}" as the table "{builder.target}". It is imported from '
        f"outside this load's folder, so it would be computed again, without {difference}. Give "
        "both loads the folder that holds both files, and split it with select=. Or read "
        f"table('{builder.target}'), tagged #(dagster) deps=[\"{builder.label}\"]."
    )
