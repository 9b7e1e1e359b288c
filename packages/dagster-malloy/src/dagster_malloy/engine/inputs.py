"""Finds which of our tables a query reads, including those that its text does not show.

A name can lead to one of our tables through the search path, the default schema, a user's view, a
function or a second connection. Only the database knows, so it is asked, once in a run.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from dagster_malloy.engine.lineage import Table
from dagster_malloy.engine.models import Key, Model, ModelGraph, definition_name
from dagster_malloy.engine.querying.connections import Connections
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.build.mark import locate_project, read_mark
from dagster_malloy_warehouses.relations import UNKNOWN_TABLES, Target
from malloy_core.compile.types import CompiledQuery, Input, StoredInput, TableInput
from malloy_core.errors import AccessDeniedError
from malloy_core.project.graph import Node, in_order

Route = Literal["model", "name", "view", "function", "text"]
"""How a query comes to read a table: by the model's name or the table's, through a user's view or
function, or in SQL that no parser can follow."""


class ModelRead(Struct, frozen=True):
    """A query's read of the table or view that a model builds."""

    builder: Model
    load: ModelGraph
    """The graph that the builder is in."""
    connection: str
    """The reader's."""
    route: Route = "model"
    table: Table | None = None
    """The name in the reader's SQL, for the routes `name` and `view`."""
    other_connection: bool = False
    """The builder reaches the table through another resource or connection than the reader."""

    @property
    def is_direct(self) -> bool:
        """Whether the reader's SQL names the table itself, so that the read can be redirected."""
        return self.route in ("model", "name") and not self.other_connection


class InputFinder:
    """Asks the databases what the SQL of one graph leads to, among the tables of all the loads."""

    def __init__(
        self, graph: ModelGraph, loads: Sequence[ModelGraph], connections: Connections
    ) -> None:
        self._graph, self._connections = graph, connections
        builders = {key: (model, graph) for key, model in graph.models.items()}
        builders |= {key: (model, load) for load in loads for key, model in load.own.items()}
        self._builders = {key: found for key, found in builders.items() if found[0].target}
        self._by_name: dict[str, list[tuple[Model, ModelGraph]]] = {}
        for model, load in self._builders.values():
            assert model.target is not None
            self._by_name.setdefault(model.target.name.casefold(), []).append((model, load))
        self._beneath: dict[Table, Sequence[str]] = {}
        self._behind: dict[Table, list[ModelRead]] = {}
        self._in_functions: dict[str, Sequence[str]] = {}
        self.aliases: dict[Key, Key] = {}
        """The models behind the table names that only the database could resolve."""

    def of(self, node: Node, query: CompiledQuery) -> list[ModelRead]:
        """Return every read of a table of ours by a definition's compiled query."""
        in_text = self._in_text(node, query) if query.unknown_reads else ()
        in_functions = self.in_functions(query, self.function_paths(query))
        return [*self.named_in(query.reads), *in_text, *in_functions]

    def named_in(self, reads: Iterable[Input]) -> list[ModelRead]:
        """Return the reads that come of the models and tables which a query names."""
        graph, found = self._graph, []
        for read in reads:
            if isinstance(read, StoredInput):
                model = graph.by_node[read.definition]
                found.append(ModelRead(model, graph, model.node.connection or ""))
            elif isinstance(read, TableInput):
                found += self.behind(graph.lineage.table(read.connection, read.path))
        return found

    def possible(self, model: Model) -> Iterator[ModelRead]:
        """Yield the reads that a model's text allows, those of its unused joins included."""
        graph = self._graph

        def computed(each: Model) -> Iterator[Model]:
            below = filter(None, map(graph.models.get, each.reads))
            return (other for other in below if other.key not in self._builders)

        for each in in_order([model], computed):
            for builder, load in filter(None, map(self._builders.get, each.reads)):
                yield ModelRead(builder, load, model.node.connection or "")
            yield from (read for table in each.tables for read in self.behind(table))

    def through_views(self, reads: Iterable[ModelRead]) -> Iterator[ModelRead]:
        """Yield the reads, and all that may come of reading the graph's own views among them."""

        def beneath(read: ModelRead) -> Iterable[ModelRead]:
            view = self._graph.models.get(read.builder.key) if read.builder.role == "view" else None
            return self.possible(view) if view else ()

        return in_order(reads, beneath)

    def behind(self, table: Table) -> list[ModelRead]:
        """Return the model whose table a name means, and those beneath it if it is a view."""
        if table not in self._behind:
            found = self._find(table)
            for read in (each for each in found if each.is_direct):
                self.aliases[self._graph.table_key(table)] = read.builder.key
            self._behind[table] = found
        return self._behind[table]

    def behind_all(self, tables: Iterable[Table]) -> list[ModelRead]:
        """Return what `behind` does for each table, with one request to rule out most views."""
        tables = [table for table in dict.fromkeys(tables) if self._may_be_ours(table)]
        unknown = [table for table in tables if table not in self._beneath]
        for connection in dict.fromkeys(table.connection for table in unknown):
            asked = {table.path: table for table in unknown if table.connection == connection}
            views = self._connections.adapter(connection).possible_views(asked.keys())
            self._beneath |= {table: () for path, table in asked.items() if path not in views}
        return [read for table in tables for read in self.behind(table)]

    def beneath(self, table: Table) -> Sequence[str]:
        """If a name is a view's, return the names of all the tables and views beneath it."""
        if table not in self._beneath:
            adapter = self._connections.adapter(table.connection)
            self._beneath[table] = () if table.name.file else adapter.view_reads(table.path)
        return self._beneath[table]

    def function_paths(self, query: CompiledQuery) -> Sequence[str]:
        """Return the tables that a query's functions read. Only such SQL costs a statement."""
        if not (query.functions or query.unknown_reads):
            return ()
        if query.sql not in self._in_functions and self._connections.is_reachable(query.connection):
            adapter = self._connections.adapter(query.connection)
            self._in_functions[query.sql] = adapter.function_reads(query)
        return self._in_functions.get(query.sql, ())

    def is_opaque(self, query: CompiledQuery) -> bool:
        """Tell whether only running a query can show what its functions, or its views', read."""
        lineage, named = self._graph.lineage, (r for r in query.reads if isinstance(r, TableInput))
        beneath = (self._beneath.get(lineage.table(r.connection, r.path), ()) for r in named)
        return any(UNKNOWN_TABLES in paths for paths in (self.function_paths(query), *beneath))

    def in_functions(self, query: CompiledQuery, paths: Sequence[str]) -> list[ModelRead]:
        """Return the reads of the tables with these names that a query's text does not explain."""
        named = {read.builder.key for read in self.named_in(query.reads)} if paths else set()
        found = [
            ModelRead(model, load, query.connection, "function")
            for path in paths
            for model, load in self._builders_of(query.connection, path)
            if model.key not in named and not self._is_elsewhere(query.connection, model, load)
        ]
        upstream = set(in_order(named if found else (), self.reads))
        return [read for read in found if read.builder.key not in upstream]

    def reads(self, key: Key) -> list[Key]:
        """Return what a model of the graph reads directly, by its text or through users' views."""
        model = self._graph.models.get(key)
        hidden = (read for table in (model.tables if model else ()) for read in self.behind(table))
        return [*(model.reads if model else ()), *(read.builder.key for read in hidden)]

    def waits_for(self, model: Model, other: Model) -> bool:
        """Tell whether a run builds `other` first, or `other` is the model itself."""

        def needs(key: Key) -> list[Key]:
            each = self._graph.models.get(key)
            return [*self.reads(key), *(each.deps if each else ())]

        return other.key in in_order([model.key], needs)

    def _in_text(self, node: Node, query: CompiledQuery) -> Iterator[ModelRead]:
        """SQL that cannot be parsed reads the tables that it spells out, and its `deps=`."""
        unparsed = (each.definition for each in node.closure() if each.definition.unread_sql)
        deps = {tuple(dep.split("/")) for each in unparsed for dep in each.options.deps}
        text = query.sql.casefold()
        stated = {node, *(n for e in node.closure() if e.definition.sql for n in e.links.values())}
        for key, (model, load) in self._builders.items():
            assert model.target is not None
            is_spelled = model.target.name.casefold() in text and is_named_in(text, model.target)
            is_here = not self._is_elsewhere(query.connection, model, load)
            if is_here and (key in deps or (is_spelled and model.node not in stated)):
                yield ModelRead(model, load, query.connection, "text")

    def _may_be_ours(self, table: Table) -> bool:
        if table.name.file or not self._builders:
            return False
        return self._connections.is_reachable(table.connection)

    def _find(self, table: Table) -> list[ModelRead]:
        if not self._may_be_ours(table):
            return []
        graph, connection = self._graph, table.connection
        adapter = self._connections.adapter(connection)
        if node := graph.lineage.builder(table):
            model = graph.by_node[node.id]
            target = self._builders.get(model.key, [model])[0].target
            # The graph takes `other_database.marts.t` for ours, since it cannot ask.
            is_it = len(table.name.parts) == 1 or (
                target and adapter.names_target(table.path, target)
            )
            return [ModelRead(model, graph, connection, "name", table)] if is_it else []
        found: list[ModelRead] = []
        for path in (table.path, *self.beneath(table)):
            route: Route = "name" if path == table.path else "view"
            named = [
                ModelRead(
                    m, load, connection, route, table, self._is_elsewhere(connection, m, load)
                )
                for m, load in self._builders_of(connection, path)
            ]
            same = [read for read in named if not read.other_connection]
            found += same or [read for read in named if _has_builders_mark(adapter, read)]
        return found

    def _builders_of(self, connection: str, path: str) -> Iterator[tuple[Model, ModelGraph]]:
        adapter = self._connections.adapter(connection)
        name = self._graph.lineage.table(connection, path).name.parts[-1].casefold()
        for model, load in self._by_name.get(name, ()):
            if model.target and adapter.names_target(path, model.target):
                yield model, load

    def _is_elsewhere(self, connection: str, model: Model, load: ModelGraph) -> bool:
        return load.database_of(model.node.connection) != self._graph.database_of(connection)


def is_named_in(text: str, target: Target) -> bool:
    """Tell whether text seems to name a table. This is for SQL that no parser can follow."""
    quote = r"""[\\"'`]*"""
    start = r"(from\s|join\s|query_table\()\s*"
    if target.schema:
        start = rf"{re.escape(target.schema)}{quote}\."
    pattern = rf"\b{start}{quote}{re.escape(target.name)}(?!{quote}[\w.])"
    return bool(re.search(pattern, text, re.IGNORECASE))


def _has_builders_mark(adapter: Adapter, read: ModelRead) -> bool:
    """Only the table's mark can show that two connections lead to one database."""
    assert read.builder.target is not None
    try:
        mark = read_mark(adapter, read.builder.target)
    except AccessDeniedError:  # The reader may read a view, and not what is beneath it.
        return False
    if not (mark and mark.owner and mark.owner.definition == definition_name(read.builder.node)):
        return False
    project, folder, _ = locate_project(read.load.project.scope.root)
    return (mark.owner.project, mark.owner.folder) == (project, folder)
