"""Plans each stage of a query that has something to gain."""

import logging
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from malloy_core.planner.plans import plan_stage
from malloy_core.planner.premises import Planned
from malloy_core.planner.rollups.routes import find_routes, is_replaced, uncovered
from malloy_core.planner.rollups.stored import Rollup, Routing
from malloy_core.planner.stages import Plan, Stage, UnplannableError
from malloy_core.project.graph import Node

_MAY_GAIN = re.compile(r"distinct|map_agg|group_set", re.IGNORECASE)
"""Malloy's SQL tells repeated rows apart, or computes several groupings."""
_log = logging.getLogger(__name__)

Bridge = Callable[..., dict[str, Any]]
"""Calls one of the bridge's methods for the query."""


class Planning(Struct, frozen=True):
    """What a plan must know of how a query is used."""

    is_narrowed: bool
    """Only some rows of its result may be read."""
    trusts_keys: bool
    """Its `join_one`s and primary keys are verified before it runs."""
    may_verify: bool = False
    """They can be: that is not turned off, and the SQL is not kept as a view."""
    rollups: tuple[Rollup, ...] = ()
    """Those that it may read, the smallest first."""


Policy = Callable[[Node, Iterable[Node]], Planning | None]
"""Says how to plan a definition, if at all, given all that it is compiled from."""


def planning_of(
    node: Node, linked: Iterable[Node], role: str = "", model_checks: bool | None = None
) -> Planning:
    """The `Policy` that follows the tags.

    `role` is "table" or "view" if a build stores the result so. `model_checks` is the loader's.
    """
    tags = node.definition.options
    is_view = (role or tags.materialize) == "view"
    sources = (each.definition for each in linked if each.definition.kind == "source")
    checks = model_checks if tags.model_checks is None else tags.model_checks
    is_checked = False not in (checks, *(each.options.model_checks for each in sources))
    return Planning(
        is_narrowed=bool(is_view or tags.partition_by or tags.watermark),
        trusts_keys=role == "table" and is_checked,
        may_verify=is_checked and not is_view,
    )


def planned_sql(
    sql: str, bridge: Bridge, planning: Planning
) -> tuple[tuple[Planned, ...], Routing]:
    """Return faster SQL than Malloy's, the fastest first, and the rollups that all of it reads."""
    may_multiply = sql.count(" JOIN ") > 1 and ("min(" in sql or "max(" in sql)
    if "\0" in sql or not (planning.rollups or may_multiply or _MAY_GAIN.search(sql)):
        return (), uncovered(planning.rollups)
    reply = bridge("stages")
    # The bridge repeats Malloy's steps to reach each stage. It must arrive at the same SQL.
    if reply.get("sql") != sql:
        return (), uncovered(planning.rollups)
    described = msgspec.convert(reply["stages"], dict[str, Stage])
    routes, routing = find_routes(described, bridge, planning.rollups)
    stages = {
        name: replace(stage, is_narrowed=stage.is_narrowed or planning.is_narrowed)
        for name, stage in described.items()
        if not is_replaced(name, routes) and (planning.trusts_keys or not _relies_on_keys(stage))
    }
    chosen = [_plans(stages, sparing=False)]
    # A source may turn out to be a view that must not be read twice.
    if _rereads(chosen[0]) and _rereads(sparing := _plans(stages, sparing=True)) < _rereads(
        chosen[0]
    ):
        chosen.append(sparing)
    planned = tuple(
        replace(
            msgspec.convert(bridge("planned", plans | routes), Planned),
            relies_on_keys=any(_relies_on_keys(stages[name]) for name in plans),
        )
        for plans in (*filter(None, chosen), *[{}] * bool(routes))
    )
    return planned, routing


def _plans(stages: dict[str, Stage], *, sparing: bool) -> dict[str, Plan]:
    plans = {}
    for name, stage in stages.items():
        try:
            plans[name] = plan_stage(stage, sparing=sparing)
        except UnplannableError as reason:
            _log.debug("A stage keeps Malloy's SQL: %s.", reason)
    return plans


def _rereads(plans: dict[str, Plan]) -> set[tuple[str, int]]:
    return {(name, source) for name, plan in plans.items() for source in plan.rereads}


def _relies_on_keys(stage: Stage) -> bool:
    """Tell whether a false `join_one` or primary key could give a plan other rows than Malloy's."""
    is_declared = any(each.key for each in stage.sources) or not all(
        each.is_many for each in stage.sources[1:]
    )
    return is_declared and any(each.once for each in stage.aggregates)
