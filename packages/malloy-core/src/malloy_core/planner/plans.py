"""Decides whether a stage gains from a plan, and from which passes over its joins."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from msgspec.structs import replace

from malloy_core.planner.branches import ANY_ROW, rows_of
from malloy_core.planner.hazards import require_safe
from malloy_core.planner.joins import JoinTree, reads_of
from malloy_core.planner.partials import Partial, merge, split
from malloy_core.planner.passes import Pass
from malloy_core.planner.selects import Select, Steps
from malloy_core.planner.stages import Aggregate, Merge, Plan, Stage, Term, UnplannableError

_GRAIN = "_grain"


def plan_stage(stage: Stage, *, sparing: bool = False, is_broad: bool = False) -> Plan:
    """Return a plan that gives the rows of Malloy's SQL faster, or raise `UnplannableError`.

    A `sparing` plan reads no source again just to gain a little. For `is_broad`, see `Pass`.
    """
    if is_broad:
        return _Planner(stage, tests_branches=True, is_broad=True).plan()
    if not sparing:
        with suppress(UnplannableError):
            return _Planner(stage).plan()
    with suppress(UnplannableError):
        return _Planner(stage, sparing=True).plan()
    return _Planner(stage, sparing=sparing, tests_branches=True).plan()


class _Planner:
    def __init__(
        self,
        stage: Stage,
        *,
        sparing: bool = False,
        tests_branches: bool = False,
        is_broad: bool = False,
    ) -> None:
        self._stage, self._tree = stage, JoinTree(stage.sources)
        self._all = frozenset(range(len(stage.sources)))
        self._dimensions = [each for each in stage.dimensions if each.value.reads]
        self._is_narrowed = stage.is_narrowed and bool(self._dimensions)
        self._steps = Steps(len(stage.sources), shared=not self._is_narrowed)
        inner = (at for at, source in enumerate(stage.sources) if source.is_inner)
        self._filters = (*stage.filters, *map(self._tree.has_row, inner))
        # A count of distinct keys costs Malloy less than a second pass would cost us.
        self._is_costly = self._tree.multiplies(self._all) or any(
            each.once and each.function != "count" for each in stage.aggregates
        )
        filtered = self._tree.with_parents(reads_of(self._filters))
        self._tests_branches = self._is_costly and (
            tests_branches or self._tree.multiplies(filtered)
        )
        self._sparing, self._is_broad = sparing, is_broad

    def plan(self) -> Plan:
        stage, steps = self._stage, self._steps
        has_repeats = self._is_costly or any(map(self._counts_repeats, stage.aggregates))
        if not has_repeats and stage.group_sets == 1:
            raise UnplannableError("there is nothing to gain")
        for each in stage.aggregates:
            if each.once and each.value and not self._determines(each, [each.value]):
                raise UnplannableError("a row has several values to add")

        sets = range(stage.group_sets)
        has_totals = len(sets) > 1 and stage.allows_windows and bool(self._dimensions)
        has_windows = has_totals and self._adds_up(sets)
        grains = [list(sets)] if has_windows or len(sets) == 1 else self._grains()
        if len(grains) == 1:
            rows, condition = self._rows(grains[0], reduced=len(sets) > 1 and not has_windows), ""
        else:
            # Malloy copies each row into every group set. It is kept only in those of its grain.
            rows = steps.union([self._marked(at, each) for at, each in enumerate(grains)])
            listed = (", ".join(map(str, sorted(each))) for each in grains)
            # From an OR, Postgres would expect one group set, and compute the rows again for each.
            cases = (f"WHEN {at} THEN group_set IN ({n})" for at, n in enumerate(listed))
            condition = f"(CASE base.{_GRAIN} {' '.join(cases)} END)"

        name = steps.add(rows)
        return Plan(
            steps.sql,
            name,
            condition,
            [self._column(each.value, has_windows) for each in stage.dimensions],
            [self._merge(each, has_windows) for each in stage.aggregates],
            has_windows,
            self._tree.select_keys(),
            require_safe(stage, steps, name),
            rows.has_whole_groups and len(sets) == 1,
            materializes_rows=stage.dialect == "postgres"
            and bool(condition)
            and not self._is_narrowed,
        )

    def _counts_repeats(self, aggregate: Aggregate) -> bool:
        """A count gains from a plan, unless it is that of a `join_one`'s distinct keys."""
        source = self._stage.sources[aggregate.source or 0]
        # On Postgres, it does not gain if a `join_many` is grouped by more than its key.
        grouped = self._tree.with_parents(reads_of(each.value for each in self._dimensions))
        if self._stage.dialect == "postgres" and any(self._tree[n].source.is_many for n in grouped):
            return False
        return aggregate.once and not (aggregate.source and source.key and not source.is_many)

    def _column(self, dimension: Term, has_windows: bool) -> str:
        if not dimension.reads:
            return ""
        column = f"base.{self._steps.key(dimension)}"
        # Beside a total, Malloy writes a CASE, in which a Postgres type loses its length or scale.
        is_widened = has_windows and self._stage.dialect in ("postgres", "redshift")
        return f"CASE WHEN TRUE THEN {column} END" if is_widened else column

    def _merge(self, aggregate: Aggregate, has_windows: bool) -> Merge:
        steps = self._steps
        merged = merge(aggregate, self._stage.dialect, lambda each: f"base.{steps.partial(each)}")
        own = self._grouped_by([aggregate.group_set])
        if not has_windows or len(own) == len(self._grouped_by(range(self._stage.group_sets))):
            return merged
        keys = ", ".join(self._column(each, has_windows) for each in own)
        return replace(merged, window=f"OVER ({keys and 'PARTITION BY '}{keys})")

    def _determines(self, aggregate: Aggregate, terms: Iterable[Term]) -> bool:
        return reads_of(terms) <= self._tree.determined_by(aggregate.source or 0)

    def _grouped_by(self, sets: Collection[int]) -> dict[Term, str]:
        """Return the dimensions of some group sets, with how many values each has."""
        return {d.value: d.values for d in self._dimensions if not d.group_sets.isdisjoint(sets)}

    def _adds_up(self, sets: Collection[int]) -> bool:
        """Tell whether the aggregates of some group sets can be merged from one finer grouping."""
        for each in (each for each in self._stage.aggregates if each.group_set in sets):
            finer = self._grouped_by(sets).keys() - self._grouped_by([each.group_set]).keys()
            if finer and each.function == "distinct":
                return False
            if each.once and not self._determines(each, finer):
                return False
        return True

    def _grains(self) -> list[list[int]]:
        """Return the group sets, in lists that are each computed from one aggregation."""
        grains: list[list[int]] = []
        sets = range(self._stage.group_sets)
        for number in sorted(sets, key=lambda each: -len(self._grouped_by([each]))):
            own = self._grouped_by([number])
            for grain in grains:
                shared = self._grouped_by(grain)
                # Nests side by side multiply their groups, until hardly two rows share one.
                added = ((own | shared)[each] for each in own.keys() ^ shared.keys())
                is_small = own.keys() <= shared.keys() or all(each == "few" for each in added)
                if is_small and self._adds_up([*grain, number]):
                    grain.append(number)
                    break
            else:
                grains.append([number])
        if not (self._is_costly or self._shrinks_rows(grains)):
            raise UnplannableError("Malloy's one pass over the rows may be as fast")
        return grains

    def _shrinks_rows(self, grains: list[list[int]]) -> bool:
        """Tell whether grouping the rows beforehand is likely to save more than it costs."""
        if len(grains) == 1:
            allowed = [[], ["repeated"], ["many"]]
        else:  # Each grain would filter and join the rows again.
            allowed = [] if self._filters or self._all - {0} else [[], ["repeated"]]
        guesses = (self._grouped_by(each).values() for each in grains)
        return all([v for v in values if v != "few"] in allowed for values in guesses)

    def _marked(self, number: int, grain: list[int]) -> Select:
        rows = self._steps.read(self._rows(grain, reduced=True))
        return replace(rows, keys={_GRAIN: str(number)} | rows.keys)

    def _rows(self, sets: list[int], *, reduced: bool) -> Select:
        """Return the partial results of some group sets. If `reduced`, a group has few rows."""
        stage, steps, dimensions = self._stage, self._steps, self._grouped_by(sets)
        aggregates = (each for each in stage.aggregates if each.group_set in sets)
        partials = tuple(dict.fromkeys(p for a in aggregates for p in split(a, stage.dialect)))
        if not (partials or dimensions):
            partials = (ANY_ROW,)
        # Postgres has no statistics for a grouping, or for a step that is read twice. It would
        # expect far too many rows from a join of two, and hash the larger side of a join to one.
        is_postgres = stage.dialect == "postgres"
        are_few = all(each == "few" for each in dimensions.values())
        work = Pass(
            *(self._tree, steps, self._filters, tuple(dimensions), partials),
            joins_apart=are_few and not (self._sparing or is_postgres),
            groups_late=is_postgres,
            tests_branches=self._tests_branches,
        )
        if self._is_broad:
            if work.can_fail_in(self._all) or any(each.can_fail for each in self._filters):
                raise UnplannableError("a row that the filters leave out could raise an error")
            work = replace(work, is_broad=True)
        if self._is_narrowed:
            # A database moves a filter on the groups through joins, but into no other branch.
            work = replace(work, joined_first=self._all)
        if self._is_costly:
            passes = self._passes(work)
        else:
            passes = [rows_of(replace(work, may_use_keys=False))]
        by = {steps.key(each) for each in dimensions}
        counts = any(each.function == "DISTINCT" for each in partials)
        if len(passes) == 1 and not (reduced or counts):
            return passes[0]  # The stage itself groups them.
        return steps.union([steps.grouped(each, by) for each in passes])

    def _passes(self, work: Pass) -> list[Select]:
        """Return one pass for the aggregates of each source, and share passes where that works."""
        alike: dict[tuple[int, bool], tuple[Partial, ...]] = {}
        for each in work.partials:
            source = max(each.value.reads, default=0) if each.source is None else each.source
            kind = source, each.function == "DISTINCT"
            alike[kind] = (*alike.get(kind, ()), each)
        found: list[tuple[Pass, Select]] = []
        # The first pass lists the groups. That costs least if it has the fewest joins.
        for kind in sorted(alike, key=lambda kind: (kind[1], len(self._tree[kind[0]].above))):
            partials = alike[kind]
            for at, (other, _) in enumerate([] if self._is_narrowed else found):
                with suppress(UnplannableError):
                    both = replace(other, partials=other.partials + partials)
                    found[at] = both, rows_of(both)
                    break
            else:
                own = replace(work, partials=partials, lists_groups=not found)
                found.append((own, self._alone(own)))
        return [rows for _, rows in found] or [self._alone(work)]

    def _alone(self, work: Pass) -> Select:
        """Return a pass for one source's aggregates. It joins no more beforehand than it must."""
        if not self._is_narrowed:
            with suppress(UnplannableError):
                return rows_of(work)
        source = max((each.source or 0 for each in work.partials), default=0)
        below = self._tree.subtree(source, self._all)
        is_picked = reads_of([*work.dimensions, *work.filters]) & below or work.can_fail_in(below)
        if source and not (self._is_narrowed and is_picked):
            # The sources above it give their distinct keys and groups, and its rows join those.
            joined = work.joined_first - {source} | self._tree[source].above
            with suppress(UnplannableError):
                return rows_of(replace(work, joined_first=joined, unreduced=source))
        return rows_of(replace(work, joined_first=self._all))
