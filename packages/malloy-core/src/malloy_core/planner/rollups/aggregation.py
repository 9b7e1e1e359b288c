"""Turns the query that a rollup declares into the SQL that stores its partial results."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from malloy_core.planner.branches import rows_of
from malloy_core.planner.joins import JoinTree, reads_of
from malloy_core.planner.partials import Partial, merge, split
from malloy_core.planner.passes import Pass
from malloy_core.planner.rollups.stored import Aggregation
from malloy_core.planner.selects import Steps
from malloy_core.planner.stages import Plan, Stage, UnplannableError

_OWN_STAGE = "0"


class _Member(Struct, frozen=True):
    """A dimension of the grain, or a declared measure."""

    name: str
    sql: str
    """For a dimension, its entry in `Aggregation.grain`."""
    calls: tuple[str, ...]
    """For each aggregate in a measure, its function if the planner does not know that."""
    is_plain: bool
    """It is one aggregate, and nothing is computed from that."""


def as_rollup(query: dict[str, Any], bridge: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    """Return the bridge's query with a rollup's SQL and fields, or raise `UnplannableError`."""
    members = msgspec.convert(bridge("rollupMembers")["members"], list[_Member])
    stage = _stage_of(query["sql"], bridge("stages"), members)
    grain = [each for each in members if each.sql]
    fields = {each["name"]: each for each in query["fields"]}
    stored = {each.name: fields[each.name] for each in grain}
    partials: dict[Partial, str] = {}
    parts = sorted(_partials(stage, members), key=lambda part: not part[2])
    for member, partial, is_whole in parts:
        if partial not in partials:
            name = partials[partial] = _free_name(member.name, is_whole, [*stored], [*fields])
            own = fields[member.name]
            part = {"name": name, "type": "unknown", "origins": own["origins"], "measure": True}
            part["doc"] = f"A partial result, from which `{member.name}` is computed."
            stored[name] = own if is_whole else part
    aggregation = Aggregation(stage, tuple(x.sql for x in grain), tuple(partials), tuple(stored))
    query = query | {"aggregation": msgspec.to_builtins(aggregation)}

    try:
        plan, columns = _plan(stage, tuple(partials))
    except UnplannableError as reason:
        # Where each measure is its own partial result, Malloy's SQL computes the rollup too.
        if split_up := next((member.name for member, _, is_whole in parts if not is_whole), None):
            raise UnplannableError(
                f"{reason}, so it can store only plain sums, counts, minimums and maximums, and "
                f"`{split_up}` is not one. Tag the measures that it is computed from"
            ) from None
        return query
    return query | {
        "sql": bridge("rollupSQL", plan, list(zip(stored, columns, strict=True)))["sql"],
        "fields": list(stored.values()),
        "order_by": [(each.name, "asc") for each in grain],
        "totals": list(partials.values()),
    }


def _stage_of(sql: str, reply: dict[str, Any], members: Sequence[_Member]) -> Stage:
    for member in members:
        if call := next(filter(None, member.calls), None):
            raise UnplannableError(
                f"`{member.name}` uses {call}(), whose results for parts of a group cannot be "
                "merged. Tag only measures that use sum, avg, count, min and max"
            )
    if reply.get("sql") != sql or "\0" in sql or _OWN_STAGE not in reply["stages"]:
        raise UnplannableError(
            "its grain, its measures or its source's filter use rand(), raw SQL, a whole list or "
            "record, a right or full join, or a join of a list. Compute those in a query, and "
            "declare the rollup on its table"
        )
    return msgspec.convert(reply["stages"][_OWN_STAGE], Stage)


def _partials(stage: Stage, members: Sequence[_Member]) -> Iterator[tuple[_Member, Partial, bool]]:
    """Yield each partial result with its measure, and whether it is all of that measure."""
    owners = (member for member in members for _ in member.calls)
    for member, aggregate in zip(owners, stage.aggregates, strict=True):
        parts = split(aggregate, stage.dialect)
        yield from ((member, each, member.is_plain and len(parts) == 1) for each in parts)


def _free_name(measure: str, is_whole: bool, taken: list[str], fields: list[str]) -> str:
    if is_whole:
        return measure
    used = {name.lower() for name in (*taken, *fields)}
    names = (f"{measure[:50]}_part{number}" for number in range(1, len(used) + 2))
    return next(name for name in names if name.lower() not in used)


def _plan(stage: Stage, partials: tuple[Partial, ...]) -> tuple[Plan, list[str]]:
    """Return a plan for the rollup's rows, and the SQL for each of its columns."""
    tree, steps = JoinTree(stage.sources), Steps(len(stage.sources), shared=False)
    for each in stage.aggregates:
        known = tree.determined_by(each.source or 0)
        if each.once and each.value and not reads_of([each.value]) <= known:
            raise UnplannableError("a row has several values to add")
    inner = (tree.has_row(at) for at, source in enumerate(stage.sources) if source.is_inner)
    dimensions = [each.value for each in stage.dimensions]
    # With every join made first, as Malloy makes it, the plan takes nothing for granted.
    joined = frozenset(range(len(stage.sources)))
    work = Pass(
        tree, steps, (*stage.filters, *inner), tuple(dimensions), partials, joined_first=joined
    )
    rows = steps.add(steps.grouped(rows_of(work), {steps.key(each) for each in dimensions}))

    def column(partial: Partial) -> str:
        return f"base.{steps.partial(partial)}"

    keys = [f"base.{steps.key(each)}" for each in dimensions]
    merges = [merge(each, stage.dialect, column) for each in stage.aggregates]
    values = (f"COALESCE({column(p)}, 0)" if p.function == "SUM" else column(p) for p in partials)
    return Plan(steps.sql, rows, "", keys, merges, False, "", []), [*keys, *values]
