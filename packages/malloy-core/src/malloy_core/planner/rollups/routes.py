"""Chooses, for each stage of a query, the first rollup that covers it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from malloy_core.planner.rollups.matching import OnGrain, grain_column, has_its_source, plan_on
from malloy_core.planner.rollups.stored import Rollup, Routing
from malloy_core.planner.stages import Plan, Stage, UnplannableError

_NO_STAGE = "covers no stage: none aggregates just its source's rows in a way that can be planned"


def uncovered(rollups: Sequence[Rollup]) -> Routing:
    """Return the routing of a query that has no stage which could read these rollups."""
    return Routing(passed_over={each.name: _NO_STAGE for each in rollups})


def is_replaced(stage: str, routed: Iterable[str]) -> bool:
    """Tell whether a stage is routed, or is in a source of one that is, as its id shows."""
    return any(f"{stage}/".startswith(f"{each}/") for each in routed)


def find_routes(
    stages: Mapping[str, Stage], bridge: Callable[..., dict[str, Any]], rollups: Sequence[Rollup]
) -> tuple[dict[str, Plan], Routing]:
    """Return the plans of the stages that read a rollup, by the ids of those stages."""
    offered = {at: [r for r in rollups if has_its_source(s, r)] for at, s in stages.items()}
    if not any(offered.values()):
        return {}, uncovered(rollups)
    reply = bridge("onGrains", {at: list(map(_offer, each)) for at, each in offered.items()})
    on_grains = msgspec.convert(reply["stages"], dict[str, list[OnGrain]])

    plans: dict[str, Plan] = {}
    read, reasons = list[Rollup](), uncovered(rollups).passed_over
    for at in sorted(stages):
        for rollup, on_grain in zip(offered[at], on_grains[at], strict=True):
            try:
                if not is_replaced(at, plans):
                    plans[at] = plan_on(stages[at], rollup, on_grain)
                    read.append(rollup)
            except UnplannableError as reason:
                reasons[rollup.name] = str(reason)
    if not read:
        return {}, Routing(passed_over=reasons)
    has_joins = not all(is_replaced(each, plans) for each in reply["joining"])
    is_verified = all(each.is_verified for each in read) and not has_joins
    return plans, Routing(tuple(dict.fromkeys(each.name for each in read)), {}, is_verified)


def _offer(rollup: Rollup) -> object:
    """Return an `Offer` of `bridge/planning/rollups.ts`."""
    aggregation = rollup.aggregation
    columns = [(sql, grain_column(at)) for at, sql in enumerate(aggregation.grain)]
    return columns, [each.sql for each in aggregation.stage.filters]
