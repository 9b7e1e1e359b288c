"""The SQL that turns a query's result into versions of its rows."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timezone

from msgspec import Struct

from dagster_malloy_warehouses.adapter import Adapter, MergeKey
from dagster_malloy_warehouses.build.strategies import watermark
from dagster_malloy_warehouses.build.strategies.base import Basis, NewRows
from dagster_malloy_warehouses.build.strategies.columns import Columns, aligned, as_changed
from dagster_malloy_warehouses.build.strategies.stored_numbers import FLOAT_NOISE
from dagster_malloy_warehouses.relations import Target
from dagster_malloy_warehouses.syntax import RESULT
from malloy_core.compile.types import Column

_NEVER = datetime(9999, 1, 1, tzinfo=timezone.utc)
"""From here on, a time is a placeholder such as `infinity`, and no version could follow it."""


class History(Struct, frozen=True):
    """The columns of a snapshot's table, as it will be after the run."""

    adapter: Adapter
    target: Target
    values: Columns
    """All but `valid_from` and `valid_to`."""
    key: MergeKey
    ignored: Columns
    frozen: Columns
    """Those that are not compared at all."""
    updated_at: Column | None
    valid_from: Column
    valid_to: Column
    earlier: str = ""
    """In a repair, the relation that stands for the stored rows."""

    @property
    def stored(self) -> str:
        return self.earlier or self.adapter.relation(self.target)

    def rows_where(self, condition: str) -> str:
        """Return some of the stored rows, as SQL fit to follow FROM."""
        if self.earlier:
            return f"{self.earlier} AS _earlier WHERE {condition}"
        return self.adapter.rows_where(self.target, condition)

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.values, self.valid_from, self.valid_to)

    def first_versions(self, rows: str, now: datetime) -> str:
        """Return a SELECT of a current version for each row."""
        start = self._time(now)
        if self.updated_at:
            start = f"COALESCE({self._updated(self._name(self.updated_at))}, {start})"
        listed = self._listed([*map(self._name, self.values), start, self._as_time("NULL")])
        return f"SELECT {listed} FROM {rows} AS {RESULT}"

    def changed_versions(self, basis: Basis, new: NewRows) -> str:
        """Return a SELECT of the versions that begin, that end, or whose ignored values change.

        Only keys are carried from the comparison, since a SELECT may not have twice the columns.
        """
        adapter, valid_to = self.adapter, self._name(self.valid_to)
        current = self.rows_where(f"{valid_to} IS NULL")
        sides = (
            f"(SELECT {aligned(adapter, self.values, new.spec.columns, new.recast)},"
            f" TRUE AS _present FROM {new.relation} AS {RESULT}) AS _new",
            f"(SELECT {as_changed(adapter, self.values, basis.columns)},"
            f" {self._name(self.valid_from)} AS _since FROM {current}) AS _old",
        )
        ours, grouped = self._numbered("_pairs._n"), self._numbered("_k")
        named = ", ".join(f"{value} AS {name}" for value, name in zip(ours, grouped, strict=True))
        start = "CASE WHEN _timed._begins THEN _timed._at ELSE _timed._since END"
        closed = self._listed([*self._of("_old", self.values), "_timed._since", "_timed._at"])
        opened = self._listed([*self._of("_new", self.values), start, self._as_time("NULL")])
        # Other SQL may have computed these with floats, and stored 0.30000000000000004 for 0.3.
        pairs = self._pairs(*sides, basis.columns, noisy=new.recast if basis.difference else ())
        # A row that has gone may have had a null in its key, though no new row has.
        any_key = replace(self.key, nullable=frozenset(self.key.columns))
        return (
            f"WITH _pairs AS (\n{pairs}\n), _returned AS (\n"
            f"SELECT {named}, MAX(_past.{valid_to}) AS _ended\n"
            f"FROM _pairs JOIN {self.stored} AS _past"
            f" ON {adapter.same_key(self.key, ours, self._of('_past'))}\n"
            f"WHERE _pairs._since IS NULL GROUP BY {', '.join(ours)}\n), _timed AS (\n"
            f"SELECT _pairs.*, {self._moment(basis.began)} AS _at\n"
            f"FROM _pairs LEFT JOIN _returned ON {adapter.same_key(self.key, ours, grouped)}\n"
            f")\nSELECT {closed} FROM {sides[1]} JOIN _timed ON _old._since = _timed._since"
            f" AND {adapter.same_key(any_key, self._of('_old'), self._numbered('_timed._o'))}"
            " WHERE _timed._begins\n"
            f"UNION ALL SELECT {opened} FROM {sides[0]} JOIN _timed"
            f" ON {adapter.same_key(self.key, self._of('_new'), self._numbered('_timed._n'))}"
            " WHERE _timed._present"
        )

    def overlaps(self) -> str:
        """Return a SELECT of the versions that outlast the start of the next, ended there."""
        start, end = self._name(self.valid_from), self._name(self.valid_to)
        key = ", ".join(map(self._name, self.key.columns))
        following = f"LEAD({start}) OVER (PARTITION BY {key} ORDER BY {start})"
        return (
            f"SELECT {self._listed([*map(self._name, self.values), start, '_next'])} FROM (\n"
            f"SELECT {RESULT}.*, {following} AS _next"
            f" FROM {self.adapter.relation(self.target)} AS {RESULT}\n"
            f") AS _versions WHERE _next > {start} AND ({end} IS NULL OR {end} > _next)"
        )

    def _pairs(self, new: str, old: str, stored: Columns, noisy: Columns) -> str:
        """Return a SELECT of the keys of each new row and its current version, if they differ."""
        adapter = self.adapter

        def differences(columns: Iterable[Column]) -> list[str]:
            return [
                adapter.differs(column, f"_new.{self._name(column)}", f"_old.{self._name(column)}")
                for column in columns
            ]

        # Values that are one key may still differ: in case, or as a month does from 30 days.
        exact = (c for c in self.key.columns if adapter.family(c) not in (None, "text"))
        untracked = [*self.ignored, *self.frozen, *exact]
        tracked = [
            column for column in self.values if not adapter.column_in(untracked, column.name)
        ]
        changes, mended = dict(zip(tracked, differences(tracked), strict=True)), [*self.ignored]
        for column in filter(adapter.is_float, tracked):
            # A real's 0.1 is 0.10000000149 if the source was altered, and 0.1 if it was reloaded.
            if (was := adapter.column_in(stored, column.name)) and was.type != column.type:
                name = self._name(column)
                old_value = f"CAST(_old.{name} AS {was.type})"
                for value in old_value, adapter.as_text(was, old_value):
                    wide = f"CAST({value} AS {column.type})"
                    changes[column] += f" AND {adapter.differs(column, f'_new.{name}', wide)}"
                mended.append(column)
            elif column in noisy:
                now, then = (f"{side}.{self._name(column)}" for side in ("_new", "_old"))
                is_close = f"ABS({now} - {then}) < ABS({now}) * {FLOAT_NOISE}"
                changes[column] += f" AND NOT COALESCE({is_close}, FALSE)"
                mended.append(column)
        begins = " OR ".join(["_present IS NULL", "_since IS NULL", *changes.values()])
        values = [*self._of("_new"), *self._of("_old")]
        listed = map("{} AS {}".format, values, [*self._numbered("_n"), *self._numbered("_o")])
        updated = f"_new.{self._name(self.updated_at)} AS _updated, " if self.updated_at else ""
        return (
            f"SELECT {', '.join(listed)}, {updated}_present, _since, ({begins}) AS _begins\n"
            f"FROM {new}\nFULL JOIN {old}\n"
            f"ON {adapter.same_key(self.key, self._of('_new'), self._of('_old'))}\n"
            f"WHERE {' OR '.join([begins, *differences(mended)])}"
        )

    def _moment(self, now: datetime) -> str:
        """Return when a version begins or ends: after all that its key has seen, on any clock."""
        times, after = [self._time(now)], "COALESCE(_since, _ended)"
        if self.updated_at:
            times.insert(0, self._updated("_updated"))
        choices = (
            f"WHEN {time} > {after} OR ({after} IS NULL AND {time} IS NOT NULL) THEN {time}"
            for time in times
        )
        last_resort = f"COALESCE(_since + {self.adapter.one_second}, _ended)"
        return f"CASE {' '.join(choices)} ELSE {last_resort} END"

    def _of(self, side: str, columns: Columns = ()) -> list[str]:
        """Return some columns of one side of a join, by default its key."""
        return [f"{side}.{self._name(column)}" for column in columns or self.key.columns]

    def _numbered(self, prefix: str) -> list[str]:
        return [f"{prefix}{index}" for index in range(len(self.key.columns))]

    def _listed(self, values: list[str]) -> str:
        pairs = zip(values, self.columns, strict=True)
        return ", ".join(f"{value} AS {self._name(column)}" for value, column in pairs)

    def _name(self, column: Column) -> str:
        return self.adapter.quote(column.name)

    def _time(self, moment: datetime) -> str:
        return watermark.literal(self.adapter, self.valid_from, moment)

    def _updated(self, value: str) -> str:
        time = self._as_time(value)
        return f"CASE WHEN {time} < {self._time(_NEVER)} THEN {time} END"

    def _as_time(self, value: str) -> str:
        return f"CAST({value} AS {self.valid_from.type})"
