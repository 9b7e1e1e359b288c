"""One pass over a stage's joins: what it computes, and which of the joins are branches."""

import re

from msgspec import Struct

from malloy_core.planner.joins import JoinTree, Sources, reads_of
from malloy_core.planner.partials import Partial
from malloy_core.planner.selects import Steps
from malloy_core.planner.stages import Term

_MAY_FILTER = re.compile(r"\b(where|having|qualify|limit|top|fetch|join)\b", re.IGNORECASE)


class Pass(Struct, frozen=True):
    """What one pass computes, and from which rows."""

    tree: JoinTree
    steps: Steps
    filters: tuple[Term, ...]
    dimensions: tuple[Term, ...]
    partials: tuple[Partial, ...]
    joined_first: Sources = frozenset()
    """Sources that must stay in the trunk."""
    unreduced: int | None = None
    """A branch that is joined row by row. No sum may be outside it."""
    may_use_keys: bool = True
    """Whether rows that the trunk repeats may be told apart by their primary key."""
    joins_apart: bool = False
    """Branches may be joined apart, though each then reads the trunk."""
    lists_groups: bool = True
    """It must give a row for each group, even one in which all its partial results are null."""
    groups_late: bool = False
    """A trunk that should have no repeats is grouped after its branches join it, and not before."""
    tests_branches: bool = False
    """A branch with only some of the filters is read twice, and does not join the trunk."""
    is_broad: bool = False
    """The filters keep most rows, so each branch is aggregated whatever the others keep."""

    @property
    def values(self) -> list[Term]:
        return [*self.dimensions, *(each.term for each in self.partials)]

    def can_fail_in(self, sources: Sources) -> bool:
        """Tell whether an error could come from a row of these that the query does not keep."""
        keys = (other for each in sources for _, other in self.tree[each].keys)
        return any(each.can_fail and each.reads & sources for each in [*self.values, *keys])

    def is_narrow(self, index: int) -> bool:
        """Tell whether a source may have few of its table's rows."""
        join = self.tree[index]
        return bool(join.filters or _MAY_FILTER.search(join.source.text))

    def picks_alone(self, sources: Sources) -> bool:
        """Tell whether a branch has all the filters, so that it can be computed first."""
        is_cut = any(map(self.is_narrow, self.tree[min(sources)].above))
        return reads_of(self.filters) <= sources and not is_cut

    def only_leads_to(self, head: int, below: Sources) -> bool:
        """Tell whether a branch just links one table's rows to the trunk, and repeats none."""
        is_read = head in reads_of([*self.values, *self.filters])
        is_whole = self.unreduced is None and len(below) == 1
        return is_whole and not is_read and head in self.tree.determined_by(min(below))

    def has_match(self, sources: Sources) -> str:
        """Return the condition that a row of the trunk has a row in a branch that passes."""
        filters = [each for each in self.filters if each.reads & sources]
        on = (each.term for each in self.tree[min(sources)].source.conditions)
        tables = self.tree.from_clause(self.tree.with_parents(reads_of(filters)) & sources)
        return f"EXISTS (SELECT 1 {tables} WHERE {' AND '.join(t.sql for t in (*on, *filters))})"

    def is_branch(self, sources: Sources) -> bool:
        """Tell whether a join, with those below it, can and should be computed on its own."""
        head = min(sources)
        join = self.tree[head]
        is_repeated = any(each.once and each.source in sources for each in self.partials)
        if head in self.joined_first or not (join.source.is_many or is_repeated):
            return False
        needs = (self.tree[each].needs for each in sources - {head})
        if not reads_of(join.filters).union(*needs) <= sources:
            return False
        terms = [each for each in self.values if each.reads & sources]
        if filters := [each for each in self.filters if each.reads & sources]:
            can_fail = any(each.can_fail for each in filters)
            is_tested = self.tests_branches and join.source.is_many and not can_fail
            if self.can_fail_in(sources) or not (is_tested or self.picks_alone(sources)):
                return False
            terms += filters
        # A row of the trunk that matches nothing must still get the value of each.
        return all(t.reads <= sources and (t.null_without or t.otherwise) for t in terms)
