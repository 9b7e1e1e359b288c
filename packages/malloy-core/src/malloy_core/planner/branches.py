"""Computes partial results in one pass over the joins, with each branch aggregated first.

A branch is a join, with the joins below it, that can be computed without the others. It is reduced
to one row for each value of its join key and of the dimensions that it holds, and so repeats no row
of a group. The sources that are left form the trunk, and are joined as Malloy joins them. A branch
has a trunk and branches in turn.

A branch's row must count once in a group, even if several rows of the trunk have its key. So the
trunk is grouped by that key first, unless a verified key makes that needless.

If the result has few groups, a branch that would be joined to the trunk's keys anyway is not
reduced. Its rows are joined apart from the other branches, and go straight into those groups.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from malloy_core.planner.joins import Sources, reads_of
from malloy_core.planner.partials import Partial
from malloy_core.planner.passes import Pass
from malloy_core.planner.selects import Select
from malloy_core.planner.stages import Term, UnplannableError

_ROW_COUNT = Partial("SUM", Term("1"))
ANY_ROW = Partial("MAX", Term("1"))
"""For a SELECT that would have no column."""


def rows_of(work: Pass) -> Select:
    """Return rows whose partial results, merged for each group, are the stage's aggregates."""
    sources = work.tree.with_parents(reads_of([*work.filters, *work.values]))
    return _Trunk(work, 0, sources).rows()


class _Trunk:
    """Some sources that are joined as they are, with the branches that hang from them."""

    def __init__(self, work: Pass, head: int, sources: Sources) -> None:
        self._work, self._tree, self._steps, self._head = work, work.tree, work.steps, head
        self._sources, members = sources, {head}
        self._branches: list[_Trunk] = []
        for each in sorted(sources - {head}):
            if self._tree[each].parent in members:
                below = self._tree.subtree(each, sources)
                is_link = head and sources - below == {head} and work.only_leads_to(head, below)
                if work.is_branch(below) and not is_link:
                    self._branches.append(_Trunk(work, each, below))
                else:
                    members.add(each)
        self._members = frozenset(members)
        self._link = self._tree[head].keys
        self._own_keys = {self._steps.key(own) for own, _ in self._link}
        self._parent_keys = {self._steps.key(other) for _, other in self._link}
        self._is_filtered = bool(reads_of(work.filters) & sources)
        self._comes_first = self._is_filtered and (work.is_broad or work.picks_alone(sources))
        self._partials = [each for each in work.partials if self._holds(each.term)]
        self._repeats_head = any(self._tree[each].source.is_many for each in members - {head})
        has_repeats = self._tree[head].source.is_many or self._repeats_head
        self._is_reduced = has_repeats and head != work.unreduced

    def _holds(self, term: Term) -> bool:
        """Tell whether the trunk itself computes a term. A constant belongs to the first trunk."""
        return bool(term.reads & self._members) if term.reads else self._head == 0

    def _sums(self, *, once: bool) -> list[Partial]:
        """Return the sums in it or a branch that take each row once, or each joined row."""
        sums = (each for each in self._work.partials if each.function == "SUM")
        return [each for each in sums if each.once == once and each.source in self._sources]

    def rows(self, parent: Select | None = None) -> Select:
        """Return its rows, joined to its branches. `parent` has the only keys that are needed."""
        work, steps = self._work, self._steps
        rows, waiting, first = self._filtered_rows(parent)
        is_narrow = bool(parent or rows.where or self._is_filtered)
        is_narrow = not work.is_broad and (is_narrow or any(map(work.is_narrow, self._members)))
        apart = self._apart(is_narrow)
        is_grouped, identities = rows.is_grouped, self._identities(rows)
        pieces: list[Select] = []
        needed, late = None, list[Partial]()
        while waiting:
            dimensions, due = self._dimensions(waiting), [b for b in waiting if b not in apart]
            ready = [b for b in due or waiting if b._fits(identities, dimensions, strict=not due)]
            if not ready:
                by = dimensions.union(self._own_keys, *(each._parent_keys for each in waiting))
                if not any(each._fits([by], dimensions) for each in due or waiting):
                    raise UnplannableError("two joins that repeat rows have different keys")
                if not (apart or is_grouped) and self._groups_late():
                    late = [p for each in waiting for p in each._sums(once=True)]
                else:
                    rows, is_grouped = steps.grouped(rows, by), True
                identities = [by]
                continue
            waiting.remove(branch := ready[0])
            if not due:
                rows = rows if pieces else steps.read(rows)
                piece = self._joined(rows, branch, branch._own_rows([]), is_grouped, inner=True)
                own = {p: sql for p, sql in piece.partials.items() if p not in rows.partials}
                pieces.append(replace(piece, partials=own))
                continue
            if branch in first:
                found = first[branch]
            elif work.can_fail_in(branch._sources) or (is_narrow and branch._aggregates):
                if needed is None:
                    needed, rows = rows, steps.read(rows)
                found = branch.rows(needed)
            else:
                found = branch.rows()
            inner = (work.is_broad and branch in first) or self._needs(branch._head)
            rows = self._joined(rows, branch, found, is_grouped, inner)

        dimensions = self._dimensions([])
        if late:
            rows = steps.grouped(rows, identities[0] | dimensions, alike=late)
        if pieces:
            if work.lists_groups or rows.partials.keys() - {_ROW_COUNT}:
                pieces.append(replace(rows, partials=rows.partials or {ANY_ROW: "1"}))
            return steps.union([steps.grouped(each, dimensions) for each in pieces])
        if self._head and self._is_reduced:
            return steps.grouped(rows, self._own_keys | dimensions)
        # A `join_one` is verified only for the rows that some measure uses.
        are_many = all(self._tree[each].source.is_many for each in self._sources - {0})
        is_whole = are_many and work.unreduced is None and any(k <= dimensions for k in identities)
        return replace(rows, has_whole_groups=is_whole and bool(dimensions))

    def _filtered_rows(
        self, parent: Select | None
    ) -> "tuple[Select, list[_Trunk], dict[_Trunk, Select]]":
        """Return the rows that the filters keep, the branches left to join, and those computed.

        One branch may hold all the filters. It is computed first, and picks the trunk's rows.
        Otherwise any filter may be the selective one, so the trunk's rows are found first.
        """
        first = {each: each.rows() for each in self._branches if each._comes_first}
        kept = [self._among(parent, self._link)] if parent else []
        rows, waiting = self._own_rows(kept), list(self._branches)
        for branch, found in first.items():
            fits = branch._fits(self._identities(rows), self._dimensions(waiting))
            if fits and not rows.is_grouped:
                rows = self._joined(rows, branch, found, is_grouped=False, inner=True)
                waiting.remove(branch)
            elif not self._work.is_broad:
                kept.append(self._among(found, [(other, own) for own, other in branch._link]))
                rows = self._own_rows(kept)
        return rows, waiting, first

    def _dimensions(self, waiting: "list[_Trunk]") -> set[str]:
        """Return the dimensions that its rows have, while some branches are still to be joined."""
        joined = self._sources.difference(*(each._sources for each in waiting))
        held = (d for d in self._work.dimensions if self._holds(d) or d.reads & joined)
        return set(map(self._steps.key, held))

    @property
    def _has_one_link(self) -> bool:
        return len({frozenset(each._parent_keys) for each in self._branches}) == 1

    def _groups_late(self) -> bool:
        are_many = all(self._tree[b._head].source.is_many and b._is_reduced for b in self._branches)
        return self._work.groups_late and self._has_one_link and are_many and not self._repeats_head

    def _apart(self, is_narrow: bool) -> "list[_Trunk]":
        """Return the branches that are joined row by row, each in a SELECT of its own."""
        work = self._work
        gains = work.joins_apart and (is_narrow or not work.dimensions)
        if self._head or not (gains and self._has_one_link):
            return []
        found = [
            each
            for each in self._branches
            if each._is_reduced
            and each._only_aggregates
            and not (each._branches or work.can_fail_in(each._sources))
            and not each._own_rows([]).is_grouped
        ]
        # Each would form the groups anew, which costs much if they are not so few after all.
        return [] if work.dimensions and len(found) > 1 else found

    @property
    def _only_aggregates(self) -> bool:
        return not reads_of([*self._work.dimensions, *self._work.filters]) & self._sources

    def _needs(self, index: int) -> bool:
        """Tell whether its rows are of no use without a source's. An inner join is much faster."""
        work, tree = self._work, self._tree
        if not (self._only_aggregates if self._head else not work.lists_groups):
            return False
        terms = (p.term for p in work.partials if not self._head or p.term.reads & self._sources)
        can_fail = any(each.term.can_fail for each in tree[index].source.conditions)
        return not can_fail and all(index in tree.with_parents(t.null_without) for t in terms)

    @property
    def _aggregates(self) -> bool:
        counts = any(each.function == "DISTINCT" for each in self._partials)
        return self._is_reduced or counts or bool(self._branches)

    def _fits(self, identities: list[set[str]], dimensions: set[str], strict: bool = False) -> bool:
        """Tell whether, as a branch, it can join rows that one of these key sets tells apart.

        If `strict`, its rows may not be repeated even where that would change no result.
        """
        allowed = self._parent_keys | dimensions
        return not (strict or self._sums(once=True)) or any(each <= allowed for each in identities)

    def _identities(self, rows: Select) -> list[set[str]]:
        """Return the sets of keys in which no two of the trunk's rows agree."""
        if rows.is_grouped:
            return [set(rows.keys)]
        if self._repeats_head:
            return []
        source = self._tree[self._head].source
        found = [{self._steps.key(source.key)}] if source.key else []
        return [*found, self._own_keys] if self._head and not source.is_many else found

    def _own_rows(self, kept: list[str]) -> Select:
        """Return the trunk's joined rows. They are grouped only if an aggregate needs that."""
        work, tree, steps = self._work, self._tree, self._steps
        terms = [
            *(own for own, _ in self._link),
            *(other for branch in self._branches for _, other in branch._link),
            *filter(self._holds, work.dimensions),
        ]
        values = {each: self._value(each) for each in self._partials}
        if any(each._sums(once=False) for each in self._branches):
            values[_ROW_COUNT] = "1"
        conditions = [*tree[self._head].filters, *filter(self._holds, work.filters)]
        repeated = [
            each
            for each in self._partials
            if each.once and not self._members <= tree.determined_by(each.source or 0)
        ]
        sources = {each.source or 0 for each in repeated}
        terms += map(self._key_of, sorted(sources))
        inner = frozenset(filter(self._needs, self._members - {self._head}))
        tested = (each for each in self._branches if each._is_filtered and not each._comes_first)
        matches = [work.has_match(each._sources) for each in tested]
        rows = Select(
            {steps.key(each): each.sql for each in terms},
            values,
            "\n".join([tree.from_clause(self._members, inner), *kept]),
            (*(each.sql for each in conditions), *matches, *self._useful_rows()),
        )
        distinct = [each for each in values if each.function == "DISTINCT"]
        if not (repeated or distinct):
            return rows

        pinned = {*work.dimensions, *(own for own, other in self._link if other in work.dimensions)}
        free = [each for each in terms if each not in pinned]
        if distinct and free:
            raise UnplannableError("a distinct count would be taken for parts of a group")
        if not all(reads_of(free) <= tree.determined_by(each) for each in sources):
            raise UnplannableError("a repeated row would be in several parts of a group")
        rows = steps.grouped(rows, rows.keys)
        # The repeats of a row have one value, or null where the measure's filter leaves them out.
        own = {each: f"MAX({values[each]})" for each in repeated}
        own |= {each: f"COUNT(DISTINCT {values[each]})" for each in distinct}
        return replace(rows, partials=rows.partials | own)

    def _useful_rows(self) -> list[str]:
        """Return a condition that drops the rows which a branch's filtered measures all ignore."""
        work, conditions = self._work, dict.fromkeys(each.condition for each in self._partials)
        has_more = self._branches or self._is_filtered or any(map(self._holds, work.dimensions))
        if not self._head or has_more or "" in conditions or work.can_fail_in(self._sources):
            return []
        return [f"({' OR '.join(conditions)})"] if conditions else []

    def _key_of(self, index: int) -> Term:
        key = self._tree[index].source.key
        if not (key and key.reads == {index} and self._work.may_use_keys):
            raise UnplannableError("a source whose rows are repeated has no primary key")
        return key

    def _value(self, partial: Partial) -> str:
        value, source = partial.value, partial.source
        if source is None or source in (self._head, *value.null_without):
            return value.sql
        return f"CASE WHEN {self._tree.has_row(source).sql} THEN {value.sql} END"

    def _among(self, rows: Select, pairs: Sequence[tuple[Term, Term]]) -> str:
        """Return a join that keeps a row if the first of each pair is the second in `rows`."""
        names = [self._steps.key(other) for _, other in pairs]
        keys = f"SELECT DISTINCT {', '.join(dict.fromkeys(names))} FROM {self._steps.add(rows)}"
        on = (f"_kept.{name} = {own.sql}" for name, (own, _) in zip(names, pairs, strict=True))
        # DuckDB takes twice as long over IN or EXISTS.
        return f"JOIN ({keys}) AS _kept ON {' AND '.join(on)}"

    def _joined(
        self, rows: Select, branch: "_Trunk", found: Select, is_grouped: bool, inner: bool
    ) -> Select:
        steps, alias = self._steps, self._tree[branch._head].source.alias
        rows = steps.read(rows) if rows.is_grouped else rows
        on = " AND ".join(
            f"{alias}.{steps.key(own)} = {rows.keys[steps.key(other)]}"
            for own, other in branch._link
        )
        keys = {name: f"{alias}.{name}" for name in found.keys}
        is_unmatched = f"{alias}.{min(branch._own_keys)} IS NULL"
        for term in self._work.dimensions:
            if term.otherwise and term.reads <= branch._sources:
                name = steps.key(term)
                keys[name] = (
                    f"CASE WHEN {is_unmatched} THEN {term.otherwise} ELSE {alias}.{name} END"
                )
        partials = {each: f"{alias}.{steps.partial(each)}" for each in found.partials}
        partials.pop(_ROW_COUNT, None)
        for each in partials:
            if is_grouped and each.function == "SUM" and not each.once:
                # Malloy takes this sum once for each joined row, and so for each row of the trunk.
                partials[each] += f" * {rows.partials[_ROW_COUNT]}"
        kind = "JOIN" if inner else "LEFT JOIN"
        tables = f"{rows.tables}\n{kind} {steps.add(found)} AS {alias} ON {on}"
        return Select(rows.keys | keys, rows.partials | partials, tables, rows.where)
