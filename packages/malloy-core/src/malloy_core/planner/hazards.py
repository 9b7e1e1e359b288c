"""Refuses a plan that is right on paper, but that a database could answer wrongly."""

import re
from collections import Counter
from collections.abc import Hashable
from itertools import combinations, product

from malloy_core.planner.selects import Steps
from malloy_core.planner.stages import Stage, UnplannableError, relations_in

CHANCE = re.compile(r"(rand\w*|uuid\w*|nextval|clock_timestamp)\s*\(", re.IGNORECASE)
MAY_VARY = re.compile(
    rf"{CHANCE.pattern}|\b(limit|top|fetch|over|distinct\s+on|(table)?sample|embedded)\b"
    r"|(any_value|arbitrary|first|last|mode|list|_agg|_by|arg_?m\w+)\s*\(",
    re.IGNORECASE,
)
"""SQL that could give other rows if it ran again, by chance or by how it breaks a tie."""


def require_safe(stage: Stage, steps: Steps, rows: str) -> list[int]:
    """Raise `UnplannableError` if the steps behind `rows` must not be sent.

    Return the sources whose rows they read more than once, under one name or several.
    """
    graph, reads = _Graph(stage, steps, rows), Counter[str]()
    for at, source in enumerate(stage.sources):
        reads[source.table or source.text] += graph.times_read(graph.root, at)
    rereads = [at for at, each in enumerate(stage.sources) if reads[each.table or each.text] > 1]
    if any(MAY_VARY.search(stage.sources[at].text) for at in rereads):
        raise UnplannableError("a source could give other rows when it is read again")
    # Since 1.5, DuckDB computes such a join once, and can then mix up its columns (duckdb#25819).
    if stage.dialect == "duckdb" and graph.repeats_a_join():
        raise UnplannableError("two steps make the same join")
    return rereads


class _Graph:
    """Which sources and steps each step reads, all by their index."""

    def __init__(self, stage: Stage, steps: Steps, rows: str) -> None:
        self._sources, self._steps = stage.sources, steps
        [self.root] = waiting = relations_in(rows)
        self._inputs: dict[int, list[int]] = {}
        while waiting:
            if (at := waiting.pop()) >= len(self._sources) and at not in self._inputs:
                self._inputs[at] = relations_in(steps.sql[at - len(self._sources)])
                waiting += self._inputs[at]
        self._readers = Counter(each for inputs in self._inputs.values() for each in inputs)

    def times_read(self, at: int, source: int) -> int:
        inputs = self._inputs.get(at, ())
        return (at == source) + sum(self.times_read(each, source) for each in inputs)

    def repeats_a_join(self) -> bool:
        joined = Counter[frozenset[Hashable]]()
        for at, inputs in self._inputs.items():
            if at in self._steps.selects:  # A union joins nothing.
                sides = combinations(map(self._operands, inputs), 2)
                joined.update({frozenset(pair) for two in sides for pair in product(*two)})
        return any(count > 1 for count in joined.values())

    def _operands(self, at: int) -> frozenset[Hashable]:
        """Return what a database may join in place of a relation. Equal ones may be the same."""
        if at < len(self._sources):
            return frozenset([self._sources[at].table or self._sources[at].text])
        select = self._steps.selects.get(at)
        operands = frozenset().union(*map(self._operands, self._inputs[at]))
        if select and select.is_grouped:
            return frozenset([(len(select.keys), operands)])
        return operands if self._readers[at] == 1 else frozenset([at])
