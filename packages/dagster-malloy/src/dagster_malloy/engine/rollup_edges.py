"""Which rollups may serve each definition. It is known from the manifest alone."""

from collections import ChainMap
from collections.abc import Collection, Iterable, MutableMapping

from malloy_core.project.graph import Node, in_order

_Rollups = MutableMapping[Node, list[Node]]


class RollupEdges:
    """Finds the rollups of the sources that a definition queries, itself or in what it computes."""

    def __init__(self, nodes: Iterable[Node] = (), stored: Collection[Node] = ()) -> None:
        """`stored` has the definitions with a table or view, rollups included."""
        self._stored = stored
        self._declared: dict[Node | None, list[Node]] = {}
        for node in (each for each in stored if each.definition.kind == "rollup"):
            self._declared.setdefault(node.start, []).append(node)
        self._on_rows: dict[Node, list[Node]] = {}
        """The rollups of a source, and of those that it extends."""
        self._queried: dict[Node, list[Node]] = {}
        for node in nodes if self._declared else ():
            self._note(node, self._on_rows, self._queried)

    def of(self, node: Node) -> list[Node]:
        """Return them for a definition of the project, or for a question."""
        item = node.definition
        # SQL is not planned, and what a declared check derives reads single rows.
        if not self._declared or item.kind == "rollup" or item.sql or node.edits:
            return []
        # What is noted of a question's own definitions is not kept.
        on_rows, queried = ChainMap({}, self._on_rows), ChainMap({}, self._queried)
        for each in in_order([node], lambda n: () if n in queried else n.links.values()):
            if each not in queried:
                self._note(each, on_rows, queried)
        return queried[node]

    def _note(self, node: Node, on_rows: _Rollups, queried: _Rollups) -> None:
        item, found = node.definition, []
        inherited = on_rows[node.start] if item.extends and node.start else []
        on_rows[node] = [*self._declared.get(node, ()), *inherited]
        for reference in item.references:
            other = node.links[reference.name]
            if reference.piped or (reference.starts and not item.extends):
                found += on_rows[other]
            if reference.refined:
                found += queried[other]
        found += (
            r for other in node.links.values() if other not in self._stored for r in queried[other]
        )
        queried[node] = list(dict.fromkeys(found))
