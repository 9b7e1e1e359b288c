"""What a rollup holds, and what a query made of the rollups that it was offered."""

from msgspec import Struct

from malloy_core.planner.partials import Partial
from malloy_core.planner.stages import Stage


class Aggregation(Struct, frozen=True):
    """The rows of a rollup: one for each value of its grain, with partial results."""

    stage: Stage
    """Its declaration, as a query that groups by the grain and computes the measures."""
    grain: tuple[str, ...]
    """The SQL by which each of the stage's dimensions is recognised in another query."""
    partials: tuple[Partial, ...]
    columns: tuple[str, ...]
    """The names of the grain's columns, and then those of the partial results."""


class Rollup(Struct, frozen=True):
    """A rollup that holds what its aggregation would give now, and so may be read."""

    name: str
    aggregation: Aggregation
    table: str
    """SQL fit for a FROM clause."""
    columns: tuple[str, ...]
    """The SQL for each of the aggregation's columns, with the type that it was computed in."""
    is_verified: bool
    """Its build verified the `join_one`s and primary keys that it uses."""


class Routing(Struct, frozen=True, omit_defaults=True):
    """Which rollups a query reads, or why it reads none."""

    read: tuple[str, ...] = ()
    passed_over: dict[str, str] = {}
    """Why each other rollup is not read, by its name."""
    is_verified: bool = False
    """Every key and join that the query relies on was verified as those rollups were built."""

    def refused(self) -> "Routing":
        """Return the routing if the database does not confirm the SQL that reads the rollups."""
        reason = "cannot be shown to give the same column types as its source"
        return Routing(passed_over=self.passed_over | dict.fromkeys(self.read, reason))

    def __str__(self) -> str:
        if self.read:
            return f"read {', '.join(self.read)}"
        reasons = "; ".join(f"{name} {why}" for name, why in self.passed_over.items())
        return reasons and f"none was read: {reasons}"
