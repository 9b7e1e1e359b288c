"""Which assets and tables lie directly upstream of each definition."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from msgspec import Struct

from dagster_malloy_warehouses.relations import Target
from malloy_core.errors import ModelError, Problem
from malloy_core.project.graph import Node, in_order
from malloy_core.project.table_names import TableName, parse_table_name

T = TypeVar("T")

_DEFAULT_SCHEMAS = ("main", "public")


@dataclass(frozen=True)
class Table:
    """A table or file that is read."""

    connection: str
    name: TableName
    path: str = field(compare=False)


class Dep(Struct, frozen=True):
    """An asset key that a `deps=` tag names."""

    key: str


class Place(Struct, frozen=True):
    """Where a connection leads. Its catalog and default schema are known only from a config."""

    identity: str
    """Equal for two connections to one database."""
    kind: str | None
    catalog: str | None
    schema: str | None


Upstream = Node | Table | Dep
Slot = tuple[str, str, str, str]
"""A table's connection, catalog, schema and name. The default catalog and schema are empty."""


class Lineage:
    """The edges among a project's assets, passing through the definitions that are not assets."""

    def __init__(
        self,
        nodes: Iterable[Node],
        assets: Collection[Node],
        targets: Mapping[Node, Target],
        place: Callable[[str], Place],
    ) -> None:
        self._assets, self._targets, self.place = assets, targets, place
        self._builders: dict[Slot, Node] = {}
        self._direct: dict[Upstream, dict[Upstream, None]] = {}
        problems = []
        for node, target in targets.items():
            slot = self.slot(node.connection or "", target.schema, target.name, target.database)
            first = self._builders.setdefault(slot, node)
            if first is not node:
                stem = node.file.rpartition("/")[2].partition(".")[0]
                problems.append(
                    Problem(
                        f'{first.place} and {node.place} both build the table "{target}". '
                        f"Rename one, or tag it #(dagster) table={stem}_{target.name}."
                    )
                )
        for node in nodes:
            tables = [self.table(read.connection, read.path) for read in node.definition.tables]
            # What it starts from comes first, since that is where a check attaches.
            start: list[Upstream] = [node.start] if node.start else [*tables[:1]]
            deps = map(Dep, node.definition.options.deps)
            direct = self._direct[node] = {}
            for item in (*start, *node.links.values(), *tables, *deps):
                passes = isinstance(item, Node) and item not in assets
                direct.update(self._direct[item] if passes else {item: None})
        if problems:
            raise ModelError(problems)

    def table(self, connection: str, path: str) -> Table:
        return Table(connection, parse_table_name(path, self.place(connection).kind), path)

    def builder(self, table: Table) -> Node | None:
        """Return the definition of this project that builds a table, if any does."""
        if table.name.file:
            return None
        *above, name = table.name.parts
        place = self.place(table.connection)
        if len(above) > 1 or (above and place.kind == "duckdb"):
            slot = self.slot(table.connection, "".join(above[1:]), name, above[0])
            if node := self._builders.get(slot):
                return node
        # DuckDB also takes `catalog.table`.
        if place.catalog and above and above[0].casefold() == place.catalog.casefold():
            node = self._builders.get(self.slot(table.connection, "".join(above[1:]), name))
            if node or len(above) > 1:
                return node
        schema = above[-1] if above else None
        # A catalog that may not be ours is taken for it only with a schema of the project's own.
        if len(above) > 1 and (place.catalog or (schema or "").casefold() in _DEFAULT_SCHEMAS):
            return None
        return self._builders.get(self.slot(table.connection, schema, name))

    def upstream(self, node: Node, *, past_sources: bool = False) -> list[Upstream]:
        """Return the assets that a definition needs, the tables that none builds, and its deps.

        With `past_sources`, each source that stores nothing is replaced by what it needs.
        """

        def is_passed(item: Upstream) -> bool:
            is_source = isinstance(item, Node) and item.definition.kind == "source"
            return past_sources and is_source and item not in self._targets

        def below(item: Upstream) -> Iterable[Upstream]:
            return self._direct[item] if isinstance(item, Node) and is_passed(item) else ()

        found = (item for item in in_order(self._direct[node], below) if not is_passed(item))
        resolved = (self.builder(i) or i if isinstance(i, Table) else i for i in found)
        return list(dict.fromkeys(resolved))

    def in_order(self, also_after: Callable[[Node], list[Node]]) -> list[Node]:
        """Return the assets, each after those upstream of it. Refuses a cycle."""
        edges = {
            node: [item for item in self.upstream(node) if isinstance(item, Node)]
            + also_after(node)
            for node in self._assets
        }
        return sort_or_refuse(edges, self._cycle_problem)

    def _cycle_problem(self, cycle: list[Node]) -> Problem:
        built = [node for node in cycle if node in self._targets]
        if len(built) > 1:
            steps = " -> ".join(f"{node.title} ({node.place})" for node in [*cycle, cycle[0]])
            return Problem(f"These feed each other in a cycle: {steps}. Remove one of the reads.")
        [node] = built
        target = self._targets[node]
        return reads_itself(node, target, ", ".join(dict.fromkeys(n.place for n in cycle)))

    def slot(
        self, connection: str, schema: str | None, name: str, database: str | None = None
    ) -> Slot:
        """Return what is equal for two ways of naming one table."""
        place = self.place(connection)
        database = (database or "").casefold()
        database = "" if database == (place.catalog or "").casefold() else database
        schema, default = (schema or "").casefold(), place.schema
        is_default = schema == default.casefold() if default else schema in _DEFAULT_SCHEMAS
        return place.identity, database, "" if is_default else schema, name.casefold()


def reads_itself(node: Node, target: Target, where: str) -> Problem:
    """Return the refusal of a query whose output is one of its inputs."""
    return node.problem(
        f'"{node.title}" would overwrite the table "{target}", which it reads ({where}). '
        f"Rename it, or tag it #(dagster) table={target.name}_built or schema=NAME."
    )


def sort_or_refuse(edges: Mapping[T, Iterable[T]], refuse: Callable[[list[T]], Problem]) -> list[T]:
    """Order a graph, or raise the problem that `refuse` makes of a cycle in it."""
    try:
        return list(TopologicalSorter(edges).static_order())
    except CycleError as error:
        raise ModelError([refuse(error.args[1][:-1])]) from None
