"""A view, which stores the query and no rows."""

from dataclasses import dataclass

from msgspec.structs import replace

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build.repairs import Repair
from dagster_malloy_warehouses.build.strategies.base import Basis, Decision, Strategy
from dagster_malloy_warehouses.relations import TableSpec
from malloy_core.compile.types import CompiledQuery
from malloy_core.errors import DatabaseError


@dataclass(frozen=True)
class View(Strategy):
    """Replace the view, unless it fails when read or its rows depend on the reader's session."""

    checks_zone: bool = True

    name = "view"
    kind = "view"

    def decide(self, basis: Basis) -> Decision:
        cause = basis.cause if basis.difference else "views are replaced in every build"
        return replace(super().decide(basis), reason=f"rebuild the view: {cause}")

    def repairs(self, basis: Basis, definition: str) -> tuple[Repair, ...]:
        return ()  # Its readers look at the tables beneath it.

    def prepare(self, adapter: Adapter, query: CompiledQuery, spec: TableSpec) -> TableSpec:
        if self.checks_zone and (hazards := adapter.view_hazards(query)):
            raise DatabaseError(
                f'The view "{spec.target}" could give other rows to a reader with another time '
                f"zone or week start, because of {', '.join(dict.fromkeys(hazards))}. "
                "Tag it #(dagster) materialize=table. If you mean that, tag it zone_check=false."
            )
        adapter.read_through(spec.select, spec.columns)  # Creating a view runs nothing.
        return spec
