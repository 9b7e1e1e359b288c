"""The SELECTs of a plan. Each has keys to group or join by, and partial results."""

from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from malloy_core.planner.partials import Partial
from malloy_core.planner.stages import Term, relation


class Select(Struct, frozen=True):
    """A SELECT that may still gain joins and a grouping, unless it is grouped."""

    keys: dict[str, str]
    """The SQL of each column, by its name."""
    partials: dict[Partial, str]
    tables: str
    where: tuple[str, ...] = ()
    is_grouped: bool = False
    has_whole_groups: bool = False
    """No two rows agree in all the dimensions."""


class Steps:
    """Names the columns of one plan, and collects the SELECTs that others read."""

    def __init__(self, source_count: int, *, shared: bool) -> None:
        """If `shared`, equal SELECTs are one step. A database moves no filter into such a step."""
        self._shared = shared
        self.sql: list[str] = []
        self.selects: dict[int, Select] = {}
        """The steps that are not unions, by their index as a relation."""
        self._first = source_count
        self._keys: dict[str, str] = {}
        self._partials: dict[Partial, str] = {}

    def key(self, term: Term) -> str:
        return self._keys.setdefault(term.sql, f"_key{len(self._keys)}")

    def partial(self, partial: Partial) -> str:
        return self._partials.setdefault(partial, f"_part{len(self._partials)}")

    def add(self, select: Select) -> str:
        """Return what stands for the rows of a SELECT in other SQL."""
        index = self._added(self._text(select))
        self.selects[index] = select
        return relation(index)

    def read(self, select: Select) -> Select:
        """Return a SELECT of the same columns, from a step that computes them."""
        return self._reading(self.add(select), select.keys, select.partials)

    def grouped(
        self, select: Select, by: Collection[str], alike: Collection[Partial] = ()
    ) -> Select:
        """Return the SELECT with one row for each value of some of its keys.

        The partial results in `alike` have one value for all the rows of a group.
        """
        if select.is_grouped and select.keys.keys() == set(by):
            return select
        rows = self.read(select) if select.is_grouped else select
        keys = {name: sql for name, sql in rows.keys.items() if name in by}
        partials = {
            each: f"{'MAX' if each in alike else each.merged_by}({sql})"
            for each, sql in rows.partials.items()
        }
        partials |= {each: "COUNT(*)" for each, sql in partials.items() if sql == "SUM(1)"}
        return replace(rows, keys=keys, partials=partials, is_grouped=True)

    def union(self, selects: Sequence[Select]) -> Select:
        """Return the rows of all. A column is null in the rows of a SELECT that lacks it."""
        rows = selects[0]
        # Two at a time, since Postgres takes a column for text if both sides have only nulls.
        for other in selects[1:]:
            keys = dict.fromkeys([*rows.keys, *other.keys], "NULL")
            partials = dict.fromkeys([*rows.partials, *other.partials], "NULL")
            sides = (
                Select(keys | each.keys, partials | each.partials, each.tables)
                for each in (self.read(rows) if rows.is_grouped else rows, self.read(other))
            )
            both = self._added("UNION ALL\n".join(map(self._text, sides)))
            rows = self._reading(relation(both), keys, partials)
        return rows

    def _reading(self, step: str, keys: Collection[str], partials: Collection[Partial]) -> Select:
        return Select(
            {name: f"base.{name}" for name in keys},
            {each: f"base.{self.partial(each)}" for each in partials},
            f"FROM {step} AS base",
        )

    def _added(self, sql: str) -> int:
        if self._shared and sql in self.sql:
            return self._first + self.sql.index(sql)
        self.sql.append(sql)
        return self._first + len(self.sql) - 1

    def _text(self, select: Select) -> str:
        columns = select.keys | {self.partial(each): sql for each, sql in select.partials.items()}
        listed = ",\n  ".join(f"{sql} AS {name}" for name, sql in columns.items())
        lines = [f"SELECT\n  {listed}", select.tables]
        if select.where:
            lines.append(f"WHERE {' AND '.join(select.where)}")
        if select.is_grouped:
            positions = ", ".join(str(at + 1) for at in range(len(select.keys)))
            # With nothing to group by, even no rows would give one.
            lines.append(f"GROUP BY {positions}" if positions else "HAVING COUNT(*) > 0")
        return "\n".join(lines) + "\n"
