"""Where a test of several tables runs, if dbt and the new project each read the other's tables.

A check makes its model wait for the other tables that it reads. The engine cannot see that one of
those is built from that model by way of dbt, and each would then wait for the other.
"""

from collections.abc import Iterable

from dagster_malloy.dbt_import.manifest import Node
from dagster_malloy.dbt_import.project import DbtProject, Table
from malloy_core.project.graph import in_order


class Interleaving:
    """dbt's graph, with the edges that the checks placed so far have added."""

    def __init__(self, project: DbtProject) -> None:
        self._tables = project.tables
        self._needs = {id: self._known(t.node.depends_on.nodes) for id, t in self._tables.items()}
        kept = [id for id, table in self._tables.items() if table.kept and not table.is_ephemeral]
        above = (self._tables[id] for id in in_order(kept, self._needs.__getitem__))
        self.dbt_reads_ours = any(table.is_ours and not table.is_ephemeral for table in above)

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
        order = list(in_order(reads, self._needs.__getitem__))
        earlier = {need for id in order for need in self._needs[id]}
        last = [id for id in reads if id not in earlier and self._tables[id].is_ours]
        if not last:
            return None
        # Dagster starts a new step wherever the graph passes from one tool to the other.
        steps: dict[str, int] = {}
        for id in order:
            steps[id] = max((steps[n] + self._crosses(n, id) for n in self._needs[id]), default=0)
        chosen = max(last, key=lambda id: (steps[id], id == test.attached_node))
        self._needs[chosen] += (id for id in reads if id != chosen)
        return self._tables[chosen]

    def _crosses(self, read: str, reader: str) -> bool:
        table = self._tables[read]
        return not table.node.source_name and table.is_ours != self._tables[reader].is_ours
