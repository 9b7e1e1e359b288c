"""A stage's joins as a tree, and what follows from their keys."""

from collections.abc import Iterable

from msgspec import Struct

from malloy_core.planner.stages import Source, Term, UnplannableError, relation

Sources = frozenset[int]


class Join(Struct, frozen=True):
    """A left join on equal keys. It has a row only where its parent has one."""

    source: Source
    above: Sources
    """Its parent, and all that the parent is below."""
    needs: Sources
    """The other sources that its conditions read."""
    keys: tuple[tuple[Term, Term], ...]
    """Each value of its own that must equal one of the sources above, and that other value."""
    filters: tuple[Term, ...]
    """Its other conditions."""

    @property
    def parent(self) -> int | None:
        return max(self.above, default=None)


class JoinTree:
    """The joins of a stage, by index. A parent comes before its children."""

    def __init__(self, sources: tuple[Source, ...]) -> None:
        self.joins = [Join(sources[0], frozenset(), frozenset(), (), ())]
        for index, source in enumerate(sources[1:], 1):
            self.joins.append(self._join(index, source))

    def __getitem__(self, index: int) -> Join:
        return self.joins[index]

    def _join(self, index: int, source: Source) -> Join:
        keys, filters = [], []
        for condition in source.conditions:
            own = [side for side in condition.sides if side.reads == {index}]
            other = [side for side in condition.sides if side.reads and index not in side.reads]
            if own and other:
                keys.append((own[0], other[0]))
            else:
                filters.append(condition.term)
        needs = reads_of(each.term for each in source.conditions) - {index}
        parent = max(needs, default=0)
        if parent > index:
            raise UnplannableError("a join's condition reads one of its own joins")
        above = self[parent].above | {parent}
        if not needs | {source.declared_in} <= above:
            raise UnplannableError("a join's condition reads two branches")
        if not any(
            own.null_without and (parent in (0, *other.null_without)) for own, other in keys
        ):
            raise UnplannableError("a join is not on equal keys")
        if source.is_inner and source.declared_in:
            raise UnplannableError("a joined source has an inner join")
        return Join(source, above, needs, tuple(keys), tuple(filters))

    def has_row(self, index: int) -> Term:
        """Return the condition that a joined source has a row."""
        own = next(own for own, _ in self[index].keys if own.null_without)
        return Term(f"{own.sql} IS NOT NULL", own.reads, own.reads)

    def with_parents(self, sources: Iterable[int]) -> Sources:
        """Return all that must be joined to read these sources."""
        return frozenset([0]).union(*(self[each].above | {each} for each in sources))

    def subtree(self, head: int, among: Sources) -> Sources:
        return frozenset(each for each in among if each == head or head in self[each].above)

    def determined_by(self, index: int) -> Sources:
        """Return the sources of which at most one row goes with a row of this one.

        That follows from each `join_one`, and from the primary keys in `Source.key`. A `join_many`
        promises nothing: several parents may share a child.
        """
        known, present = {index}, self.with_parents([index])
        while True:
            equal = {other for each in known & present for _, other in self[each].keys}
            found = {
                each
                for each, join in enumerate(self.joins)
                if (each and not join.source.is_many and join.needs <= known)
                or (join.source.key in equal and join.source.key.reads == {each})
            }
            if found <= known:
                return frozenset(known)
            known |= found

    def multiplies(self, sources: Sources) -> bool:
        """Tell whether two `join_many`s stand side by side, so that their rows multiply."""
        many = [each for each in sorted(sources) if self[each].source.is_many]
        return any(each not in self[many[-1]].above for each in many[:-1])

    def select_keys(self) -> str:
        """Return `Plan.keys`."""
        sides = (side for join in self.joins for pair in join.keys for side in pair)
        columns = ", ".join(f"{side.sql} AS _side{at}" for at, side in enumerate(sides))
        tables = self.from_clause(frozenset(range(len(self.joins))))
        return columns and f"SELECT {columns}\n{tables}\nLIMIT 0\n"

    def from_clause(self, sources: Sources, inner: Sources = frozenset()) -> str:
        """Return SQL that joins some sources to the first of them. `inner` ones must match."""
        head, *others = sorted(sources)
        lines = [f"FROM {relation(head)} AS {self[head].source.alias}"]
        for each in others:
            source = self[each].source
            on = " AND ".join(condition.term.sql for condition in source.conditions)
            kind = "JOIN" if each in inner else "LEFT JOIN"
            lines.append(f"{kind} {relation(each)} AS {source.alias} ON {on}")
        return "\n".join(lines)


def reads_of(terms: Iterable[Term]) -> Sources:
    return frozenset().union(*(term.reads for term in terms))
