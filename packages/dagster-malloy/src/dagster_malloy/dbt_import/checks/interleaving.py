"""Where a test of several tables runs, if dbt and the new project each read the other's tables.

A check makes its model wait for the other tables that it reads. The engine cannot see that one of
those is built from that model by way of dbt, and each would then wait for the other.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dagster_malloy.dbt_import.manifest import Node
from dagster_malloy.dbt_import.project import DbtProject, Table
from malloy_core.project.graph import in_order

_DOTTED = re.compile(r'(?:"[^"]*"|`[^`]*`|\w+)(?:\.(?:"[^"]*"|`[^`]*`|\w+))+')


class Interleaving:
    """dbt's graph, and the edges that the checks placed so far have added to it."""

    def __init__(self, project: DbtProject) -> None:
        self._tables = project.tables
        self._needs = {id: self._known(t.node.depends_on.nodes) for id, t in self._tables.items()}
        self._checked: dict[str, list[str]] = defaultdict(list)
        """By model, the other tables that its checks read."""
        kept = [id for id, table in self._tables.items() if table.kept and not table.is_ephemeral]
        self.undeclared: dict[str, list[Table]] = {}
        """By kept model, the moved tables that it reads as a source or by name, with no `ref`."""
        ours = {t.node.relation_name: id for id, t in self._tables.items() if t.is_ours and t.path}
        for id in kept if ours else ():
            names = [self._tables[need].node.relation_name for need in self._needs[id]]
            names += _DOTTED.findall(self._tables[id].node.compiled_code or "")
            for read in dict.fromkeys(ours[name] for name in names if name in ours):
                if not (self._is_above(read, id) or self._is_above(id, read)):
                    self._needs[id].append(read)
                    self.undeclared.setdefault(id, []).append(self._tables[read])
        above = (self._tables[id] for id in in_order(kept, self._needs.__getitem__))
        self.dbt_reads_ours = any(table.is_ours and not table.is_ephemeral for table in above)

    def _is_above(self, upper: str, lower: str) -> bool:
        return upper in in_order([lower], self._needs.__getitem__)

    def _known(self, ids: Iterable[str]) -> list[str]:
        return [id for id in ids if id in self._tables]

    def _stored(self, ids: Iterable[str]) -> list[str]:
        """Return tables, with what an ephemeral model reads in place of it."""

        def inside(id: str) -> list[str]:
            return self._needs[id] if self._tables[id].is_ephemeral else []

        return [id for id in in_order(ids, inside) if not self._tables[id].is_ephemeral]

    def place(self, test: Node) -> Table | None:
        """Return the model that a test holds back, or None if dbt builds its last table."""
        reads = self._stored(self._known(test.depends_on.nodes))
        earlier = {need for id in in_order(reads, self._awaited) for need in self._awaited(id)}
        last = [id for id in reads if id not in earlier and self._tables[id].is_ours]
        if not last:
            return None
        chosen = test.attached_node if test.attached_node in last else last[0]
        self._checked[chosen] += (id for id in reads if id != chosen)
        return self._tables[chosen]

    def _awaited(self, id: str) -> list[str]:
        return self._needs[id] + self._checked.get(id, [])

    def waits(self) -> Iterator[tuple[str, Table]]:
        """Yield models, each with a table of dbt's that it must wait for and does not read.

        Dagster starts a new step after each of dbt's. A model may be in no earlier step than one
        that its checks read.
        """

        def in_our_steps(id: str) -> list[str]:
            table = self._tables[id]
            return [] if table.kept and not table.is_ephemeral else self._awaited(id)

        for id, reads in self._checked.items():
            known = {*reads, *in_order([id], self._needs.__getitem__)}
            for table in (self._tables[each] for each in in_order(reads, in_our_steps)):
                if table.kept and not table.is_ephemeral and table.node.unique_id not in known:
                    yield id, table
