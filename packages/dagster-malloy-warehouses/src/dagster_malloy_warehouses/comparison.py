"""Compares two sets of rows in the database. Only counts, totals and samples leave it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct

from dagster_malloy_warehouses.adapter import Adapter, MergeKey
from dagster_malloy_warehouses.build.column_order import reordering
from dagster_malloy_warehouses.syntax import FLOAT_DIGITS, RESULT, select_from, subquery
from malloy_core.compile.types import Column, CompiledQuery

Row = Mapping[str, Any]
Total = int | float | Decimal | None


@dataclass(frozen=True)
class ColumnComparison:
    name: str
    type_before: str | None
    """None if the column was added."""
    type_after: str | None
    """None if the column was dropped."""
    total_before: Total = None
    total_after: Total = None
    changed: int = 0
    """In how many of the rows that have the same key it differs."""


@dataclass(frozen=True)
class RowSample:
    change: Literal["added", "removed", "changed"]
    row: Row
    """Of a changed row, the key and the new values that differ."""
    before: Row = field(default_factory=dict)
    """Of a changed row, the old values that differ."""


@dataclass(frozen=True)
class Comparison:
    """How rows differ, in the columns that both sides have."""

    rows_before: int
    rows_after: int
    columns: tuple[ColumnComparison, ...]
    added: int = 0
    removed: int = 0
    changed: int = 0
    key: tuple[str, ...] = ()
    """Empty if whole rows were compared. A changed row then counts as removed and added."""
    samples: tuple[RowSample, ...] = ()
    notes: tuple[str, ...] = ()
    tolerated: tuple[str, ...] = ()
    """Sentences about the floats that differ too little to count as changed."""
    reordered: str = ""
    """A sentence, if the columns that both sides have are in another order."""

    @property
    def differs(self) -> bool:
        retyped = any(column.type_before != column.type_after for column in self.columns)
        return retyped or bool(self.reordered or self.added or self.removed or self.changed)


class _Pair(Struct, frozen=True):
    """One column on both sides, under a name that no user's column can clash with."""

    name: str
    alias: str
    before: Column | None
    after: Column | None


def compare(
    adapter: Adapter,
    before: str | None,
    after: str,
    key: Sequence[str] = (),
    samples: int = 5,
    exact: Collection[str] = (),
) -> Comparison:
    """Compare two relations, each as SQL fit for a FROM clause. With no `before`, all is new.

    The last digits of a float count only in the `exact` columns, which no sum went into.
    """
    old_columns, new_columns = (
        adapter.result_columns(f"SELECT * FROM {rows} AS {RESULT}") if rows else ()
        for rows in (before, after)
    )
    pairs = _pairs(adapter, old_columns, new_columns)
    rows_before, totals_before = _totals(adapter, before, [pair.before for pair in pairs])
    rows_after, totals_after = _totals(adapter, after, [pair.after for pair in pairs])
    columns = tuple(
        ColumnComparison(p.name, _type(p.before), _type(p.after), old, new)
        for p, old, new in zip(pairs, totals_before, totals_after, strict=True)
    )
    order = reordering(adapter, old_columns, new_columns)
    found = Comparison(
        rows_before, rows_after, columns, reordered=order and f"The columns are in {order}."
    )
    shared = [pair for pair in pairs if pair.before and pair.after]
    if not (before and shared):
        return replace(found, added=rows_after, removed=rows_before)
    sides = _Sides(adapter, shared, before, after, samples, exact)
    if not key:
        return sides.by_whole_rows(found)
    by_name = {adapter.column_key(pair.name): pair for pair in shared}
    key_pairs = [by_name[name] for name in map(adapter.column_key, key) if name in by_name]
    if len(key_pairs) < len(key):
        fault = "is not on both sides"
    elif merge_key := sides.unique_key(key_pairs):
        return sides.by_key(found, key_pairs, merge_key)
    else:
        fault = "has duplicates"
    note = f"The key ({', '.join(key)}) {fault}, so whole rows were compared."
    return sides.by_whole_rows(replace(found, notes=(note,)))


def _type(column: Column | None) -> str | None:
    return column.type if column else None


def _pairs(adapter: Adapter, before: Sequence[Column], after: Sequence[Column]) -> list[_Pair]:
    old, new = ({adapter.column_key(c.name): c for c in columns} for columns in (before, after))
    return [
        _Pair(column.name, f"c{index}", old.get(name), new.get(name))
        for index, (name, column) in enumerate({**new, **old, **new}.items())
    ]


def _totals(
    adapter: Adapter, rows: str | None, columns: Sequence[Column | None]
) -> tuple[int, list[Total]]:
    """Return the number of rows, and the sum of each column that holds numbers."""
    if rows is None:
        return 0, [None] * len(columns)
    numbers = [column for column in columns if column and adapter.family(column) == "number"]
    sums = "".join(f", SUM({_widened(adapter, column)})" for column in numbers)
    [(count, *totals)] = adapter.execute(f"SELECT COUNT(*){sums} FROM {rows} AS {RESULT}")
    by_column: dict[Column | None, Total] = dict(zip(numbers, totals, strict=True))
    return int(count), list(map(by_column.get, columns))


def _widened(adapter: Adapter, number: Column) -> str:
    value, wider = f"{RESULT}.{adapter.quote(number.name)}", adapter.sum_types.get(number.type)
    return f"CAST({value} AS {wider})" if wider else value


def _positive(number: str) -> str:
    return f"SUM(CASE WHEN {number} > 0 THEN {number} ELSE 0 END)"


def _tolerated(what: str, rows: int) -> str:
    return (
        f"{what} in {rows:,} row{'s' * (rows != 1)}, past about {FLOAT_DIGITS - 1} digits. That is "
        "not counted as a change, since the order of a sum can cause it."
    )


class _Sides:
    """The shared columns of both sides, in forms that compare."""

    def __init__(
        self,
        adapter: Adapter,
        pairs: Sequence[_Pair],
        before: str,
        after: str,
        samples: int,
        exact: Collection[str],
    ) -> None:
        keys = set(map(adapter.column_key, exact))
        self._exact = {pair for pair in pairs if adapter.column_key(pair.name) in keys}
        self._adapter, self._pairs, self._samples = adapter, pairs, samples
        self._names = {pair: adapter.quote(pair.alias) for pair in pairs}
        self._old, self._new = (
            f"SELECT {', '.join(self._values(side))}, {sign} AS _sign FROM {rows} AS {RESULT}"
            for side, sign, rows in ((0, -1, before), (1, 1, after))
        )
        self._both = f"{self._old}\nUNION ALL\n{self._new}"
        self._columns = dict(zip(pairs, adapter.result_columns(self._both), strict=False))

    def _values(self, side: int) -> Iterator[str]:
        adapter = self._adapter
        for pair, name in self._names.items():
            assert pair.before is not None
            assert pair.after is not None
            column, other = (pair.after, pair.before) if side else (pair.before, pair.after)
            value = f"{RESULT}.{adapter.quote(column.name)}"
            numbers = adapter.family(column) == adapter.family(other) == "number"
            if numbers or column.type == other.type:
                yield f"{adapter.beside(column, other, value)} AS {name}"
            else:
                yield f"{adapter.as_text(column, value)} AS {name}"

    def _listed(self, pairs: Sequence[_Pair]) -> str:
        return ", ".join(self._names[pair] for pair in pairs)

    def unique_key(self, key: Sequence[_Pair]) -> MergeKey | None:
        """Return the key that joins the sides, unless either has two rows with one value of it."""
        names, nullable = self._listed(key), set()
        for side in (self._old, self._new):
            groups = f"{select_from(side, f'{names}, COUNT(*) AS _rows')} GROUP BY {names}"
            counts = ", ".join(f"COUNT(*) - COUNT({self._names[pair]})" for pair in key)
            [(most, *nulls)] = self._adapter.execute(select_from(groups, f"MAX(_rows), {counts}"))
            if most and most > 1:
                return None
            nullable |= {self._columns[p] for p, count in zip(key, nulls, strict=True) if count}
        return MergeKey(tuple(self._columns[pair] for pair in key), frozenset(nullable))

    def _differs(self, pair: _Pair) -> str:
        adapter, column = self._adapter, self._columns[pair]
        old, new = f"_old.{self._names[pair]}", f"_new.{self._names[pair]}"
        exactly = adapter.differs(column, old, new)
        if pair in self._exact:
            return exactly
        if adapter.is_float(column):
            limit = f"LEAST(ABS({old}), ABS({new})) * 1e-{FLOAT_DIGITS - 1}"
            clearly = f"NOT COALESCE(ABS({old} - {new}) < {limit}, FALSE)"
            clearly += f" OR ({adapter.is_whole(old)} AND {adapter.is_whole(new)})"
        elif (rounded := adapter.rounded(column, old)) != old:
            clearly = adapter.differs(column, rounded, adapter.rounded(column, new))
        else:
            return exactly
        return f"CASE WHEN {exactly} THEN {clearly} ELSE FALSE END"

    def _gap(self, pair: _Pair, differs: str) -> str | None:
        """Return the size of a difference that is tolerated, which in a nest is 0, or else null."""
        adapter, column = self._adapter, self._columns[pair]
        old, new = f"_old.{self._names[pair]}", f"_new.{self._names[pair]}"
        if differs == (exactly := adapter.differs(column, old, new)):
            return None
        size = f"ABS({old} - {new})" if adapter.is_float(column) else "0"
        return f"CASE WHEN ({exactly}) AND NOT ({differs}) THEN {size} END"

    def by_key(self, found: Comparison, key: Sequence[_Pair], merge_key: MergeKey) -> Comparison:
        adapter, names = self._adapter, self._names
        old, new = ([f"{side}.{names[pair]}" for pair in key] for side in ("_old", "_new"))
        joined = (
            f"{subquery(self._old)} AS _old FULL JOIN {subquery(self._new)} AS _new"
            f" ON {adapter.same_key(merge_key, old, new)}"
        )
        tests = {pair: self._differs(pair) for pair in self._pairs if pair not in key}
        flags = "".join(f", {test} AS {names[pair]}" for pair, test in tests.items())
        gaps = {pair: gap for pair, test in tests.items() if (gap := self._gap(pair, test))}
        flags += "".join(f", {gap} AS _gap_{pair.alias}" for pair, gap in gaps.items())
        matched = f"SELECT 1 AS _one{flags} FROM {joined} WHERE _old._sign < _new._sign"
        any_flag = " OR ".join(names[pair] for pair in tests) or "FALSE"
        counts = (
            f"COUNT(CASE WHEN {flag} THEN 1 END)" for flag in (any_flag, *map(names.get, tests))
        )
        sizes = (f"{of}(_gap_{pair.alias})" for pair in gaps for of in ("COUNT", "MAX"))
        [(same_key, changed, *each)] = adapter.execute(
            select_from(matched, ", ".join(("COUNT(*)", *counts, *sizes)))
        )
        each, near = each[: len(tests)], each[len(tests) :]
        tolerated = (
            _tolerated(f'"{pair.name}" differs' + f" by up to {most:.2g}" * bool(most), int(count))
            for pair, count, most in zip(gaps, near[::2], near[1::2], strict=True)
            if count
        )
        cells = {pair: int(count) for pair, count in zip(tests, each, strict=True) if count}
        added, removed = found.rows_after - int(same_key), found.rows_before - int(same_key)

        def only_in(side: str, other: str, count: int) -> list[Row]:
            values = ", ".join(f"{side}.{name}" for name in names.values())
            sql = f"SELECT {values} FROM {joined} WHERE {other}._sign IS NULL"
            return [self._named(row) for row in self._sample(sql, key, count)]

        samples = [RowSample("added", row) for row in only_in("_new", "_old", added)]
        samples += [RowSample("removed", row) for row in only_in("_old", "_new", removed)]
        samples += self._changed(joined, key, {pair: tests[pair] for pair in cells}, int(changed))
        by_name = {pair.name: count for pair, count in cells.items()}
        return replace(
            found,
            columns=tuple(replace(c, changed=by_name.get(c.name, 0)) for c in found.columns),
            added=added,
            removed=removed,
            changed=int(changed),
            key=tuple(pair.name for pair in key),
            samples=tuple(samples),
            tolerated=tuple(tolerated),
        )

    def _changed(
        self, joined: str, key: Sequence[_Pair], tests: Mapping[_Pair, str], count: int
    ) -> Iterator[RowSample]:
        quote, names = self._adapter.quote, self._names
        values = [f"_new.{names[pair]}" for pair in (*key, *tests)]
        for pair, test in tests.items():
            values.append(f"_old.{names[pair]} AS {quote(f'old_{pair.alias}')}")
            values.append(f"{test} AS {quote(f'differs_{pair.alias}')}")
        where = f"_old._sign < _new._sign AND ({' OR '.join(tests.values())})"
        sql = f"SELECT {', '.join(values)} FROM {joined} WHERE {where}"
        for row in self._sample(sql, key, count):
            differing = [pair for pair in tests if row[f"differs_{pair.alias}"]]
            now = {pair.name: row[pair.alias] for pair in (*key, *differing)}
            yield RowSample("changed", now, {p.name: row[f"old_{p.alias}"] for p in differing})

    def by_whole_rows(self, found: Comparison) -> Comparison:
        adapter, names, listed = self._adapter, self._names, self._listed(self._pairs)

        def netted(rows: str) -> str:
            sums = f"SUM(_sign) AS _rows, {_positive('_sign')} AS _new_rows"
            return f"{select_from(rows, f'{listed}, {sums}')} GROUP BY {listed}"

        sql = f"{netted(self._both)} HAVING SUM(_sign) <> 0"
        # Rounding is slow, so it is left to the rows that differ as they are.
        rounded = {pair: adapter.rounded(self._columns[pair], names[pair]) for pair in names}
        rounded |= {pair: names[pair] for pair in self._exact}
        near = "0"
        if rounded != names:
            values = ", ".join(f"{rounded[pair]} AS {name}" for pair, name in names.items())
            sql = netted(select_from(sql, f"{values}, _rows AS _sign"))
            near = f"SUM(_new_rows) - {_positive('_rows')}"
        [totals] = adapter.execute(select_from(sql, f"{_positive('_rows')}, {near}"))
        added, tolerated = (int(total or 0) for total in totals)
        if tolerated:
            found = replace(found, tolerated=(_tolerated("A float differs", tolerated),))
        removed = found.rows_before + added - found.rows_after
        sides: Mapping[Literal["added", "removed"], tuple[str, int]]
        sides = {"added": (">", added), "removed": ("<", removed)}
        samples = (
            RowSample(change, self._named(row))
            for change, (sign, count) in sides.items()
            for row in self._sample(
                f"{select_from(sql, listed)} WHERE _rows {sign} 0", self._pairs, count
            )
        )
        return replace(found, added=added, removed=removed, samples=tuple(samples))

    def _sample(self, sql: str, order: Sequence[_Pair], count: int) -> Sequence[Row]:
        sortable = (pair.alias for pair in order if self._adapter.family(self._columns[pair]))
        sql = self._adapter.planned_whole(sql)
        query = CompiledQuery(sql, "", (), tuple((alias, "asc") for alias in sortable))
        return self._adapter.sample(query, self._samples, count).rows

    def _named(self, row: Row) -> Row:
        return {pair.name: row[pair.alias] for pair in self._pairs}
