"""Keeps cycles out of a graph: those that its keys form, and those that blocking checks would."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from msgspec.structs import replace

from dagster_malloy.engine.lineage import sort_or_refuse
from dagster_malloy.engine.models import Check, Key, ModelGraph, key_text
from malloy_core.errors import Problem, Remedy
from malloy_core.project.graph import in_order

_Edges = dict[Key, list[Key]]


def refuse_cycles(graph: ModelGraph) -> None:
    """Keys can close a cycle that the models do not: by `deps=` or a translator."""

    def refuse(cycle: list[Key]) -> Problem:
        steps = (f"{key_text(key)} ({graph.models[key].node.place})" for key in [*cycle, cycle[0]])
        return Problem(
            f"These asset keys form a cycle: {' -> '.join(steps)}. Remove a `deps=` entry, or "
            "rename the definition whose key is that of a table it reads."
        )

    sort_or_refuse(_edges(graph), refuse)


def without_impossible_blocking(
    graph: ModelGraph, checks: Sequence[Check]
) -> tuple[list[Check], list[Problem]]:
    """A blocking check holds back its asset, so it cannot read what waits for that asset.

    Such a check is refused if its tag asks for blocking, and otherwise runs after both.
    """
    waiting = [check for check in checks if check.blocks and check.needs]
    if not (waiting and _has_cycle(_edges(graph, waiting))):
        return list(checks), []
    built, edges = _edges(graph), _edges(graph)
    changed, problems = {}, []
    for check in sorted(waiting, key=lambda check: not check.node.definition.options.blocking):
        if not (later := _first_behind(check, edges)):
            edges.setdefault(check.key, []).extend(check.needs)
            continue
        built_from = _first_behind(check, built)
        reason = "is built from" if built_from else "has a blocking check that reads"
        if check.node.definition.options.blocking:
            problems.append(_cannot_block(check, built_from or later, reason))
        note = (
            f"It does not block, but runs after both assets, because it needs "
            f"{key_text(built_from or later)}, which {reason} {key_text(check.key)}."
        )
        description = f"{check.description}\n\n{note}".strip()
        changed[check] = replace(check, blocks=False, description=description)
    return [changed.get(check, check) for check in checks], problems


def _edges(graph: ModelGraph, blocking: Sequence[Check] = ()) -> _Edges:
    edges = {key: model.needs for key, model in graph.models.items()}
    for check in blocking:
        edges.setdefault(check.key, []).extend(check.needs)
    return edges


def _has_cycle(edges: _Edges) -> bool:
    try:
        TopologicalSorter(edges).prepare()
    except CycleError:
        return True
    return False


def _first_behind(check: Check, edges: _Edges) -> Key | None:
    """Return an asset that the check needs, and that waits for the check's own."""
    return next(
        (key for key in check.needs if check.key in in_order([key], lambda k: edges.get(k, ()))),
        None,
    )


def _cannot_block(check: Check, later: Key, reason: str) -> Problem:
    advice = (
        "Remove `blocking`, or reference what that asset is built from."
        if check.referenced
        else "Tag it #(dagster) blocking=false."
    )
    return Problem(
        f'The blocking check "{check.title}" reads {key_text(later)}, an asset that {reason} '
        f"the one it guards. {advice}",
        check.node.file,
        check.node.definition.line,
        remedy=Remedy.BLOCKING_CHECKS if check.referenced else None,
    )
