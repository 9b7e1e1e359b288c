"""The ways to plan a query's stages. Which of them is sent depends on the database."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from malloy_core.planner.plans import plan_stage
from malloy_core.planner.stages import Plan, Stage, UnplannableError, relation

_log = logging.getLogger(__name__)

Planner = Callable[[Stage], Plan]


class Candidate(Struct, frozen=True):
    """A plan for some stages, by their ids. For `is_broad`, see `Planned`."""

    plans: dict[str, Plan]
    is_broad: bool = False

    @property
    def rereads(self) -> set[tuple[str, int]]:
        return {(name, source) for name, plan in self.plans.items() for source in plan.rereads}


def candidates(stages: dict[str, Stage], *, may_scan: bool) -> list[Candidate]:
    """Return those that are worth a try, the fastest first. `may_scan` allows spare keys."""
    usual = _candidate(stages, plan_stage)
    if not usual.plans:
        return []
    planned = {name: stages[name] for name in usual.plans}
    keyed = _candidate(planned, _with_spare_keys) if may_scan else usual
    broad = _candidate(planned, _broad, is_broad=True)
    found = [*(each for each in (keyed, broad) if each.plans != usual.plans), usual]
    # A source may turn out to be a view that must not be read twice.
    if usual.rereads:
        sparing = _candidate(stages, partial(plan_stage, sparing=True))
        if sparing.plans and sparing.rereads < usual.rereads:
            found.append(sparing)
    return found


def relies_on_keys(stage: Stage) -> bool:
    """Tell whether a false `join_one` or primary key could give a plan other rows than Malloy's."""
    is_declared = any(each.key for each in stage.sources) or not all(
        each.is_many for each in stage.sources[1:]
    )
    return is_declared and any(each.once for each in stage.aggregates)


def _candidate(stages: dict[str, Stage], planner: Planner, *, is_broad: bool = False) -> Candidate:
    plans = {}
    for name, stage in stages.items():
        try:
            plans[name] = planner(stage)
        except UnplannableError as reason:
            _log.debug("A stage keeps Malloy's SQL: %s.", reason)
    return Candidate(plans, is_broad)


def _broad(stage: Stage) -> Plan:
    """Plan for filters that keep most rows. Postgres can estimate whether they do."""
    if stage.dialect == "postgres" and stage.filters and not stage.is_narrowed:
        with suppress(UnplannableError):
            return plan_stage(stage, is_broad=True)
    return plan_stage(stage)


def _with_spare_keys(stage: Stage) -> Plan:
    """Plan with the keys in the middle of a chain of `join_many`s, if a scan of those pays.

    It does where the query reads whole tables, and a statement has no price or delay of its own.
    """
    plan, sources = plan_stage(stage), stage.sources
    conditions = [each for source in sources for each in source.conditions]
    is_whole = all(each.table and not each.is_inner for each in sources) and all(
        each.sides and len(each.term.reads) > 1 for each in conditions
    )
    is_local = stage.dialect in ("duckdb", "postgres")
    if stage.filters or stage.is_narrowed or not (is_whole and is_local):
        return plan
    links = {
        at: key
        for at, source in enumerate(sources)
        if source.is_many and (key := source.spare_key)
        if any(
            key in c.sides for each in sources[at + 1 :] if each.is_many for c in each.conditions
        )
    }
    keyed = tuple(replace(each, key=links.get(at, each.key)) for at, each in enumerate(sources))
    with suppress(UnplannableError):
        if links and (faster := plan_stage(replace(stage, sources=keyed))).steps != plan.steps:
            scans = (
                f"SELECT {key.sql} AS _own0 FROM {relation(at)} AS {sources[at].alias}\n"
                for at, key in links.items()
            )
            return replace(
                faster, spare_keys=tuple(scans), rereads=sorted({*faster.rereads, *links})
            )
    return plan
