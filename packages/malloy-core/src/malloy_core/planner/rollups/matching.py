"""Proves that a rollup covers a stage, and plans the stage on the rollup's rows.

Nothing is matched by its name in Malloy. Sources, joins, filters and values are the same if their
SQL is, which has the time zone, the parameters and the givens in it.
"""

import re
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from malloy_core.planner.joins import JoinTree
from malloy_core.planner.partials import Partial, merge, split
from malloy_core.planner.rollups.stored import Rollup
from malloy_core.planner.selects import Select, Steps
from malloy_core.planner.stages import Aggregate, Plan, Source, Stage, Term, UnplannableError


class OnGrain(Struct, frozen=True):
    """The terms of a stage as `bridge/planning/grains.ts` writes them, by their own SQL."""

    sql: dict[str, str]
    lacks: dict[str, str]
    """For each other term, the field that it needs and the grain does not give."""
    filters: tuple[str, ...]
    """The stage's filters that the rollup's rows do not meet already."""

    def of(self, sql: str) -> str:
        if sql not in self.sql:
            raise UnplannableError(f"does not have `{self.lacks[sql]}` in its grain")
        return self.sql[sql]


def grain_column(index: int) -> str:
    """Return what stands for a dimension of the grain in `OnGrain.sql`."""
    return f"base._grain{index}"


def has_its_source(stage: Stage, rollup: Rollup) -> bool:
    """Tell whether a stage starts from the table or SQL that a rollup does."""
    own, other = stage.sources[0], rollup.aggregation.stage.sources[0]
    return bool(own.table or own.text) and _identity(own) == _identity(other)


def plan_on(stage: Stage, rollup: Rollup, on_grain: OnGrain) -> Plan:
    """Return a plan that reads the rollup, or raise `UnplannableError` with what it lacks."""
    return _Match(stage, rollup, on_grain).plan()


def _identity(source: Source) -> object:
    on = [each.term.sql for each in source.conditions]
    return source.alias, source.table, source.text, source.is_many, source.is_inner, on


def _determined_by(stage: Stage, source: int) -> frozenset[int]:
    """Return the sources that are known to have at most one row for a row of this one."""
    try:
        return JoinTree(stage.sources).determined_by(source)
    except UnplannableError:  # Nothing follows from joins that are not on equal keys.
        return frozenset([source])


class _Match:
    def __init__(self, stage: Stage, rollup: Rollup, on_grain: OnGrain) -> None:
        self._stage, self._rollup, self._on_grain = stage, rollup, on_grain
        self._stored = rollup.aggregation.stage
        self._steps = Steps(len(stage.sources), shared=False)
        self._values: dict[Partial, str] = {}
        self._places: list[int] = []
        """For each of the stage's sources, its index among the rollup's."""

    def plan(self) -> Plan:
        stage, steps, on_grain = self._stage, self._steps, self._on_grain
        keys = {
            steps.key(d.value): on_grain.of(d.value.sql) for d in stage.dimensions if d.value.reads
        }
        where = tuple(map(on_grain.of, on_grain.filters))
        self._require_same_rows()
        merges = [merge(a, stage.dialect, partial(self._column, a)) for a in stage.aggregates]

        grain, rollup = len(self._stored.dimensions), self._rollup
        names = (
            f"_grain{at}" if at < grain else f"_stored{at}" for at in range(len(rollup.columns))
        )
        table = Select(
            dict(zip(names, rollup.columns, strict=True)), {}, f"FROM {rollup.table} AS base"
        )
        keys = keys or {"_one": "1"}  # A SELECT needs a column.
        rows = steps.add(Select(keys, self._values, f"FROM {steps.add(table)} AS base", where))
        columns = [f"base.{steps.key(d.value)}" if d.value.reads else "" for d in stage.dimensions]
        return Plan(steps.sql, rows, "", columns, merges, False, "", [])

    def _require_same_rows(self) -> None:
        """The rollup may have more joins than the stage, if they drop no row."""
        stage, stored = self._stage, self._stored
        if not {each.sql for each in stored.filters} <= {each.sql for each in stage.filters}:
            raise UnplannableError("has a filter that the query does not have")
        identities = list(map(_identity, stored.sources))
        for source in stage.sources:
            if _identity(source) not in identities:
                raise UnplannableError("does not have one of the query's joins")
            self._places.append(identities.index(_identity(source)))
        if any(each.is_inner for each in self._other_joins):
            raise UnplannableError("has an inner join that the query does not use")

    @property
    def _other_joins(self) -> list[Source]:
        return [each for at, each in enumerate(self._stored.sources) if at not in self._places]

    def _column(self, aggregate: Aggregate, wanted: Partial) -> str:
        self._values[wanted] = self._value(aggregate, wanted)
        return f"base.{self._steps.partial(wanted)}"

    def _value(self, aggregate: Aggregate, wanted: Partial) -> str:
        """Return the SQL for a partial result in one row of the rollup."""
        dialect, on_grain = self._stage.dialect, self._on_grain
        position = split(aggregate, dialect).index(wanted)
        own = {each.sql for each in aggregate.filters}
        fault = UnplannableError(f"does not store {_label(aggregate)}")
        # A measure's filter was either applied as the rollup was built, or is on its grain.
        for applied in dict.fromkeys([(), *(each.filters for each in self._stored.aggregates)]):
            met = {each.sql for each in applied}
            if not met <= own:
                continue
            try:
                rest = replace(aggregate, filters=applied)
                if value := self._stored_value(rest, split(rest, dialect)[position]):
                    condition = " AND ".join(map(on_grain.of, sorted(own - met)))
                    return f"CASE WHEN {condition} THEN {value} END" if condition else value
            except UnplannableError as error:
                fault = error
        raise fault

    def _stored_value(self, aggregate: Aggregate, wanted: Partial) -> str | None:
        source = None if wanted.source is None else self._places[wanted.source]
        first = len(self._stored.dimensions)
        for at, each in enumerate(self._rollup.aggregation.partials, first):
            if (each.function, each.value.sql, each.source) == (
                wanted.function,
                wanted.value.sql,
                source,
            ):
                self._require_merges(aggregate, each)
                return f"base._stored{at}"
        is_extreme = wanted.function in ("MIN", "MAX") and source is None and not aggregate.filters
        return self._on_grain.sql.get(wanted.value.sql) if is_extreme else None

    def _require_merges(self, aggregate: Aggregate, stored: Partial) -> None:
        """Require that the rollup's rows in one group have no row of the source in common."""
        if stored.function in ("MIN", "MAX"):
            return
        grouped = {
            self._on_grain.sql.get(each.value.sql)
            for each in self._stage.dimensions
            if aggregate.group_set in each.group_sets
        }
        grain = enumerate(self._stored.dimensions)
        finer = [each.value for at, each in grain if grain_column(at) not in grouped]
        exact = UnplannableError(f"has {_label(aggregate)} only for exactly its own grain")
        if stored.function == "DISTINCT":
            if any(each.reads for each in finer):
                raise exact
            return

        others = self._other_joins
        if stored.once:
            known = _determined_by(self._stored, stored.source or 0)
            if not all(each.reads <= known for each in finer):
                raise exact
            repeats = not (aggregate.once or known.issuperset(self._places))
        else:
            repeats = aggregate.once or any(each.is_many for each in others)
        if repeats:
            raise UnplannableError(f"has {_label(aggregate)} over other joins than the query")
        if (stored.once or others) and not self._rollup.is_verified:
            raise UnplannableError("relies on a join_one or primary_key that was not verified")


def _label(aggregate: Aggregate) -> str:
    """Say which aggregate is meant, from its SQL."""
    value = (aggregate.value or Term("")).sql
    words = re.sub(r'/\*.*?\*/|\bbase\.|["`]', "", value)
    while re.fullmatch(r"\([^()]*\)|\(\(.*\)\)", words):
        words = words[1:-1]
    function = "count" if aggregate.function == "distinct" else aggregate.function
    return f"`{function}({words[:60]})`" + " with the query's filter" * bool(aggregate.filters)
