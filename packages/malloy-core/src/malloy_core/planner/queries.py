"""Plans each stage of a query that has something to gain."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from malloy_core.planner.candidates import candidates, relies_on_keys
from malloy_core.planner.premises import Planned
from malloy_core.planner.rollups.routes import find_routes, is_replaced, uncovered
from malloy_core.planner.rollups.stored import Rollup, Routing
from malloy_core.planner.stages import Stage
from malloy_core.project.graph import Node

_MAY_GAIN = re.compile(r"distinct|map_agg|group_set", re.IGNORECASE)
"""Malloy's SQL tells repeated rows apart, or computes several groupings."""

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
        if not is_replaced(name, routes) and (planning.trusts_keys or not relies_on_keys(stage))
    }
    planned = [
        replace(
            msgspec.convert(bridge("planned", each.plans | routes), Planned),
            relies_on_keys=any(relies_on_keys(stages[name]) for name in each.plans),
            is_broad=each.is_broad,
        )
        for each in candidates(stages, may_scan=planning.trusts_keys)
    ]
    if routes:
        planned.append(msgspec.convert(bridge("planned", routes), Planned))
    return tuple(planned), routing
