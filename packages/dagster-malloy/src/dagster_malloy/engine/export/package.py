"""The files of an exported package: models, the data files that they still read, connections."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec import Struct

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.export.rewriting import Rewriter
from dagster_malloy.engine.export.table_queries import TableQuery, as_definition, table_query
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.targets import StoredTables
from dagster_malloy.engine.versions.recipes import code_of
from malloy_core.cache import digest
from malloy_core.compile.bindings import local_file
from malloy_core.compile.types import CompiledQuery
from malloy_core.errors import MissingTableError
from malloy_core.project.graph import Node
from malloy_core.project.manifest import TableRead
from malloy_core.project.sql_headers import is_sql
from malloy_core.project.table_names import quote_file

# Every other property of a connection may be a secret, unless it comes from a variable.
_PUBLIC = {
    *("is", "host", "port", "username", "databaseName", "account", "warehouse", "database"),
    *("schema", "role", "projectId", "billingProjectId", "location", "catalog", "user"),
}


class Package(Struct):
    """What the loads of a project have added so far."""

    models: dict[Path, str] = {}
    """The new text of each model, by the path of the original."""
    data_files: dict[str, Path] = {}
    """The files to copy, by their paths in the package."""
    connections: dict[str, dict[str, Any]] = {}
    reading_tables: dict[str, None] = {}
    """The labels of the models that read their tables."""
    computed: dict[str, str] = {}
    """Why each other stored model is still computed, by its label."""
    notes: dict[str, None] = {}


def add_load(package: Package, context: Context) -> None:
    """Add a load's files. An imported file is kept as the load that selects it writes it."""
    graph = context.graph
    stored = [model for model in graph.models.values() if context.resolver.is_stored(model)]
    context.resolver.read_marks(stored)
    tables = dict(_table_queries(package, context, stored))
    in_malloy = {file: each for file, each in graph.project.modules.items() if not is_sql(file)}
    project, scope = replace(graph.project, modules=in_malloy), graph.project.scope
    texts = Rewriter(project, tables, partial(_redirect, package, context)).texts()
    texts |= {n.file: as_definition(n, table) for n, table in tables.items() if n.definition.sql}
    for file, text in texts.items():
        path = Path(os.path.normpath(scope.root / file))
        if is_sql(file):
            beside = path.with_suffix(".malloy")
            path = path.with_name(f"{path.name}.malloy") if beside.exists() else beside
        if scope.selects(file) or path not in package.models:
            package.models[path] = text
    for name in sorted({name for node in graph.project.nodes() for name in node.connections}):
        _add_connection(package, context, name)


def _table_queries(
    package: Package, context: Context, models: Sequence[Model]
) -> Iterator[tuple[Node, TableQuery]]:
    relations: dict[Node, str] = {}
    for model in models:
        try:
            if context.resolver.mark(model):
                relations[model.node] = context.resolver.relation(model)
        except MissingTableError:  # In an environment, no table was built from the current code.
            continue
    unbuilt = {model.node.id for model in models if model.node not in relations}
    existing = StoredTables(context.resolver, computed=unbuilt)
    for model in models:
        node, item = model.node, model.node.definition
        if item.sql and node not in relations:
            package.notes[f"{model.label} has not been built, so it is left out."] = None
        elif node not in relations:
            package.computed[model.label] = "it has not been built"
        elif item.extends and node.start and node.start.definition.kind == "source":
            # It has the rows of the source that it extends, whose fields a table would not bring.
            if not any(each in relations for each in _extended(node.start)):
                package.computed[model.label] = (
                    f'it extends "{node.start.name}", which is not stored'
                )
        else:
            query = context.runner.query(node, existing, context.runner.any_partition(model)).query
            read = map(context.graph.models.get, context.resolver.read_through(model))
            is_whole = all(each.node in relations for each in read if each and each.target)
            is_json = context.resolver.adapter_of(model).nests_as_json
            if is_json and not item.sql and any(each.fields for each in query.fields):
                package.computed[model.label] = "Malloy cannot read nests from this database's JSON"
            elif item.kind == "view":
                package.computed[model.label] = "it is a view of a source, and not a named query"
            else:
                package.reading_tables[model.label] = None
                if is_whole and _is_outdated(context, model, query):
                    note = f"{model.label} was built from other code than its query has now."
                    package.notes[f"{note} The package gives the old rows until it is built."] = (
                        None
                    )
                yield node, table_query(context, model, query, relations[node])


def _is_outdated(context: Context, model: Model, query: CompiledQuery) -> bool:
    mark = context.resolver.mark(model) if model.key in context.graph.own else None
    code = code_of(context.resolver, model, query, context.runner.givens)
    return bool(mark and mark.fingerprint and code.is_edit_of(mark))


def _extended(source: Node | None) -> Iterator[Node]:
    while source:
        yield source
        source = source.start if source.definition.extends else None


def _redirect(package: Package, context: Context, node: Node, read: TableRead) -> str | None:
    kind = context.graph.lineage.place(read.connection).kind
    typed = local_file(read, "duckdb") if kind in ("duckdb", None) else None
    if typed is None:
        return context.resolver.redirect(read)
    if Path(typed).is_absolute() or typed.startswith("~/"):
        return None
    try:
        pattern = context.runner.compiler.find_file(node.file, read.connection, typed)
    except MissingTableError:
        package.notes[f"{node.place}: The data file {typed} does not exist."] = None
        return None
    path = _copy(package, pattern, typed)
    return None if path == typed else quote_file(path) if read.in_sql else path


def _copy(package: Package, pattern: str, typed: str) -> str:
    """Return a file's or a glob's path from the package's folder, where Publisher looks."""
    parts = [part for part in PurePosixPath(os.path.normpath(typed)).parts if part != ".."]
    found = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    depth = len(Path(pattern).parts) - len(parts)
    files = {"/".join(file.parts[depth:]): file for file in found if file.is_file()}
    taken = package.data_files
    is_free = all(taken.get(name, file) == file for name, file in files.items())
    folder = "" if is_free else f"data_{digest(pattern)[:6]}/"
    taken |= {folder + name: file for name, file in files.items()}
    return folder + "/".join(parts)


def _add_connection(package: Package, context: Context, name: str) -> None:
    connections = context.runner.connections
    adapter = connections.adapter(name) if connections.is_reachable(name) else None
    given = connections.config.connections.get(name, {})
    entry = {
        key: value
        for key, value in given.items()
        if key in _PUBLIC or (isinstance(value, dict) and list(value) == ["env"])
    }
    if adapter and adapter.kind == "duckdb":
        file = adapter.lock_order
        entry |= {"is": "duckdb"} | ({"databasePath": file, "readOnly": True} if file else {})
    if hidden := [key for key in given if key not in {*entry, "workingDirectory", "readOnly"}]:
        note = (
            f'The connection "{name}" is written without {", ".join(hidden)}, which may be secret.'
        )
        package.notes[note] = None
    if entry:
        package.connections[name] = entry
    else:
        package.notes[f'Set up the connection "{name}" in the tool that opens the package.'] = None
