"""Attaches checks, written and declared, to the assets that they guard."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from dagster_malloy.engine.graph.imports import imported_guards
from dagster_malloy.engine.graph.keys import plain_name
from dagster_malloy.engine.graph.validation import without_impossible_blocking
from dagster_malloy.engine.lineage import Dep, Table, Upstream
from dagster_malloy.engine.models import Check, Key, Model, ModelGraph, key_text
from dagster_malloy.engine.rules import (
    Freshness,
    JoinOne,
    NoRows,
    PrimaryKey,
    References,
    Rule,
    declared_rules,
)
from malloy_core.errors import ModelError, Problem
from malloy_core.project.graph import Node, in_order


def attach_checks(graph: ModelGraph, attach_to: Key | None) -> tuple[list[Check], list[Problem]]:
    """Return the checks of the selected files, and what is wrong with them.

    A load that stands alone also has the blocking checks on what it computes from other files.
    """
    project = graph.project
    found: list[Check] = []
    problems: list[Problem] = []
    imported = imported_guards(graph) if graph.options.stands_alone else set()
    for file, module in project.modules.items():
        is_selected = project.scope.selects(file)
        for node in module.nodes if is_selected else filter(imported.__contains__, module.nodes):
            tags = node.definition.options
            rules: list[Rule | None] = [
                *declared_rules(node.definition, graph.options.model_checks)
            ]
            if tags.check and tags.materialize != "none":
                rules.append(None)
            for rule in rules:
                try:
                    each = _attached(graph, node, rule, attach_to)
                    found += (check for check in each if is_selected or check.blocks)
                except ModelError as error:
                    problems += error.problems

    checks, faults = without_impossible_blocking(graph, _named_apart(found))
    problems += faults
    named: dict[tuple[Key, str], Check] = {}
    for check in checks:
        if (first := named.setdefault((check.key, check.name), check)) is not check:
            problems.append(
                Problem(
                    f"{first.node.place} and {check.node.place} both define the check "
                    f'"{check.name}" on "{key_text(check.key)}". Rename one.'
                )
            )
        if check.model and check.node not in imported:
            problems += _in_another_load(graph, check, check.model, attached=bool(attach_to))
        if not attach_to and (model := check.partitioned_by(graph)):
            problems += _refines_partitions(check, model)
    return checks, list(dict.fromkeys(problems))


def _attached(
    graph: ModelGraph, node: Node, rule: Rule | None, attach_to: Key | None
) -> Iterator[Check]:
    """Yield the check, on the definition's own asset if it has one, else on the nearest above."""

    def read_by(reader: Node) -> list[Upstream]:
        return [reader] if reader.id in graph.by_node else graph.lineage.upstream(reader)

    upstream = read_by(node)
    if named := node.definition.options.check_on:
        tables = (each for each in upstream if isinstance(each, Table))
        meant = [each for each in tables if ".".join(each.name.parts).lower() == named.lower()]
        upstream[:0] = meant or read_by(graph.project.find_referenced(node, named, "check"))
    key = attach_to or next((graph.table_key(u) for u in upstream if not isinstance(u, Dep)), None)
    if key is None and isinstance(rule, PrimaryKey | JoinOne):
        return  # Nobody asked for this one by name, and there is no asset to show it on.
    if key is None:
        remedy = (
            "Load sources as assets, or declare it on a query"
            if rule
            else "Start it from a source, or tag it #(dagster) check=false"
        )
        message = f'The check "{rule.name if rule else node.title}" reads no table, so it has no '
        raise ModelError([node.problem(f"{message}asset to attach to. {remedy}.")])
    referenced = None
    if isinstance(rule, References):
        referenced = graph.project.find_referenced(node, rule.owner)
    elif isinstance(rule, NoRows):
        referenced = graph.project.assertions[node, rule.name]
    if referenced:
        upstream += read_by(referenced)
    others = () if attach_to else dict.fromkeys(map(graph.table_key, upstream))
    only_warns = isinstance(rule, Freshness) and not rule.error
    blocks, start = graph.options.blocks(node.definition.options) and not only_warns, None
    if blocks and not (rule or named) and (last := _last_read(graph, key, others)) != key:
        key, start = last, key
    yield Check(
        node,
        plain_name(rule.name if rule else node.name),
        key,
        graph.models.get(key),
        blocks,
        tuple(other for other in others if other != key),
        tuple(item for item in upstream if isinstance(item, Table)),
        str(rule) if rule else node.definition.doc,
        rule,
        referenced,
        start,
    )


def _last_read(graph: ModelGraph, start: Key, reads: Iterable[Key]) -> Key:
    """Return the furthest downstream of the assets that a check reads. It can block only that."""

    def needs(key: Key) -> Sequence[Key]:
        return graph.models[key].needs if key in graph.models else ()

    last = start
    for key in reads:
        if key != last and key in graph.own and last in in_order([key], needs):
            last = key
    return last


def _named_apart(checks: Sequence[Check]) -> list[Check]:
    """Two sources that are not assets can both declare `primary_key` on one table."""
    uses = Counter((check.key, check.name) for check in checks)

    def clashes(check: Check) -> bool:
        is_own = check.model and check.model.node is check.node
        return bool(check.rule and not is_own and uses[check.key, check.name] > 1)

    return [
        structs.replace(check, name=plain_name(f"{check.node.name}_{check.name}"))
        if clashes(check)
        else check
        for check in checks
    ]


def with_check_deps(graph: ModelGraph, checks: Sequence[Check]) -> ModelGraph:
    """Return the graph with its checks, and with edges to the tables that blocking ones read.

    Dagster orders steps by their assets' deps alone, and not by what their checks read.
    """
    own = dict(graph.own)
    for check in checks:
        if check.blocks and (model := own.get(check.key)):
            added = (key for key in check.needs if key not in own and key not in model.deps)
            own[check.key] = replace(model, deps=(*model.deps, *added))
    models = {**graph.models, **own}
    return replace(
        graph,
        models=models,
        by_node={model.node.id: model for model in models.values()},
        own=own,
        checks=tuple(structs.replace(check, model=models.get(check.key)) for check in checks),
    )


def _in_another_load(
    graph: ModelGraph, check: Check, model: Model, *, attached: bool
) -> Iterator[Problem]:
    """Another op would have published the asset, and built on it, before the check ran."""
    if not check.blocks or model.key in graph.own:
        return
    if not attached or any(model.key in other.needs for other in graph.models.values()):
        yield check.node.problem(
            f'"{check.title}" cannot block "{model.node.title}", because another load builds '
            f"that. Load it together with {model.node.file}, or tag it #(dagster) blocking=false."
        )


def _refines_partitions(check: Check, model: Model) -> Iterator[Problem]:
    """A refinement needs the query itself, so it cannot be redirected to one partition."""
    for node in check.node.closure() if model.is_partitioned else ():
        refined = (node.links[ref.name] for ref in node.definition.references if ref.refined)
        if model.node in refined:
            yield node.problem(
                f'The check "{check.title}" must see one partition, but a refinement computes '
                f"them all. Write {model.node.name} -> {{ … }} instead."
            )
