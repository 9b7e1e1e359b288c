"""Decides which table, file or stored definition each of a test's inputs stands for."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from dagster_malloy.engine.building.strategies.choice import strategy_of
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.unit_tests.cases import UnitTest
from dagster_malloy.engine.unit_tests.documents import nearest
from malloy_core.compile.partial import shape_of
from malloy_core.project.graph import Node, closure_of, in_order
from malloy_core.project.manifest import TableRead
from malloy_core.project.table_names import TableName


@dataclass(frozen=True)
class ReadTable:
    """A table or file that no model builds. Two ways of naming one table are equal."""

    id: tuple[str, ...]
    name: TableName = field(compare=False)
    reader: Node = field(compare=False)
    read: TableRead = field(compare=False)

    @property
    def connection(self) -> str:
        return self.read.connection

    @property
    def title(self) -> str:
        return self.name.file or ".".join(self.name.parts)


Input = Node | ReadTable
"""What rows can stand in for. A node is a query, or a source that computes its own rows."""


class InputFinder:
    """Finds the inputs of one project's tests."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.behind, self.read_by = cache(self._behind), cache(self._read_by)

    def _behind(self, node: Node) -> Input:
        """Return what holds a definition's rows: for a source on a table, that table."""
        item = node.definition
        kind = item.kind == "source" and shape_of(node, self._context.runner.compiler).kind
        if kind == "name" and node.start:
            return self.behind(node.start)
        return self.read_by(node, item.tables[0]) if kind == "table" else node

    def _read_by(self, node: Node, read: TableRead) -> Input:
        """Return the table that a definition names, or the definition that builds that table."""
        builder = self._context.resolver.builder(read.connection, read.path)
        # A snapshot's table has more rows and columns than its query.
        if builder and not strategy_of(builder).keeps_history:
            return self.behind(builder.node)
        return self.table(node, read)

    def table(self, node: Node, read: TableRead) -> ReadTable:
        lineage = self._context.graph.lineage
        name = lineage.table(read.connection, read.path).name
        if name.file:
            return ReadTable((posixpath.normpath(name.file),), name, node, read)
        *above, last = name.parts
        slot = lineage.slot(read.connection, ".".join(above), last)
        return ReadTable(slot, name, node, read)

    def inputs_of(self, test: UnitTest) -> dict[str, Input]:
        """Return what each input stands for, or refuse a name that the query does not read."""
        found: dict[str, Input] = {}
        names = self._names(test)
        for name, rows in test.inputs.items():
            if name not in names:
                hint = nearest(name, (each for each in names if not each.startswith("table(")))
                raise rows.place.key_error(f'"{test.query.title}" reads no "{name}".{hint}')
            if len(names[name]) > 1:
                places = sorted(i.place if isinstance(i, Node) else i.title for i in names[name])
                raise rows.place.key_error(
                    f'"{name}" could be {" and ".join(places)}. Use a longer name, or a source\'s.'
                )
            found[name] = meant = next(iter(names[name]))
            if meant is test.query:
                raise rows.place.key_error(
                    f'"{name}" is the query under test, so the test could not fail. Supply the '
                    "rows that it reads."
                )
            if (first := next(n for n in found if found[n] == meant)) != name:
                raise rows.place.key_error(f'"{first}" and "{name}" are the same rows. Keep one.')
        reached = {meant for _, meant in self._readable(test.query, set(found.values()))}
        computed = set(closure_of(each for each in found.values() if isinstance(each, Node)))
        refined = {
            node.links[reference.name]: node
            for node in test.query.closure()
            for reference in node.definition.references
            if reference.refined and node not in computed
        }
        for name, meant in found.items():
            if isinstance(meant, Node) and meant in refined:
                raise test.inputs[name].place.key_error(
                    f'{refined[meant].place} refines "{name}" with +, and so computes it again. '
                    f'Supply the rows that "{name}" reads.'
                )
            if meant not in reached:
                raise test.inputs[name].place.key_error(
                    f'"{name}" is never read, since another input stands in for what is computed '
                    "from it. Remove one of them."
                )
        return found

    def _readable(self, query: Node, supplied: set[Input]) -> Iterable[tuple[str, Input]]:
        """Yield all that a query may read, each with its name, stopping at supplied queries."""

        def is_cut(node: Node) -> bool:
            return node in supplied and node.definition.kind == "query"

        for node in in_order([query], lambda node: () if is_cut(node) else node.links.values()):
            if node is not query and node.definition.kind in ("source", "query"):
                yield node.name, self.behind(node)
            for read in () if is_cut(node) else node.definition.tables:
                meant = self.read_by(node, read)
                yield f"table('{self.table(node, read).title}')", meant
                if isinstance(meant, Node):
                    yield meant.name, meant

    def _names(self, test: UnitTest) -> dict[str, set[Input]]:
        """Return what each name of an input may mean. A table's name may leave out its start."""
        exact: dict[str, set[Input]] = defaultdict(set)
        short: dict[str, set[Input]] = defaultdict(set)
        for name, meant in self._readable(test.query, set()):
            exact[name].add(meant)
            if name.startswith("table('"):
                separator = "/" if isinstance(meant, ReadTable) and meant.name.file else "."
                parts = name.removeprefix("table('").removesuffix("')").split(separator)
                for index in range(len(parts)):
                    short[separator.join(parts[index:])].add(meant)
        # The file's own names come first, since it may import a definition under another name.
        known = {meant for each in exact.values() for meant in each}
        scope = self._context.graph.project.modules[test.model_file].names
        own = {
            name: {self.behind(scope[name])}
            for name in test.inputs
            if name in scope and scope[name].definition.kind in ("source", "query")
            if self.behind(scope[name]) in known
        }
        itself: dict[str, set[Input]] = {
            n: {test.query} for n in test.inputs if n == test.query.name
        }
        return itself | short | exact | own
