"""Finds what a caller means: a query's name, an asset key, or Malloy text."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dagster_malloy.engine.models import Model, ModelGraph
from malloy_core.compile.givens import require_declared
from malloy_core.errors import ConfigError, ModelError, suggestion
from malloy_core.project.graph import Node
from malloy_core.project.loader import Project
from malloy_core.project.manifest import ModelFile
from malloy_core.project.questions import clean_text, link_question, malloy_first, parse_question

_KINDS = ("query", "source", "view")
_VIEW_NAME = re.compile(r"->\s*([\w .-]+)")


class _Load(NamedTuple):
    project: Project
    models: Mapping[str, Model]
    """By the id of their definitions."""


class _Found(NamedTuple):
    load: int
    node: Node


def find_question(
    graphs: Sequence[ModelGraph], text: str, givens: Mapping[str, object]
) -> tuple[ModelGraph, Node]:
    """Return the query that a text names or is, and the graph that has what it starts from."""
    load, node = _question([_Load(graph.project, graph.by_node) for graph in graphs], text, givens)
    return graphs[load], node


def question_in(project: Project, text: str, givens: Mapping[str, object]) -> Node:
    """Do as `find_question` does, for files that have no assets."""
    return _question([_Load(project, {})], text, givens).node


def find_described(graphs: Sequence[ModelGraph], name: str) -> tuple[ModelGraph, Node, list[str]]:
    """Return the source or query that `orders` or `orders.users` starts from, and the joins."""
    loads, kinds = [_Load(graph.project, graph.by_node) for graph in graphs], ("source", "query")
    owner, *joins = name.strip().split(".")
    for whole, path in (name.strip(), []), (owner, joins):
        if found := _named(loads, whole, kinds):
            load, node = _only(_in_malloy(found), whole)
            return graphs[load], node, path
    nodes = (node for graph in graphs for node in graph.project.nodes())
    known = (node.name for node in nodes if node.definition.kind in kinds)
    hint = suggestion(owner, known) or " `dagster-malloy describe` lists the sources."
    raise ConfigError(f'There is no source or query "{owner}".{hint}')


def require_known_givens(
    supplied: Iterable[str], projects: Iterable[Project], node: Node, origin: str
) -> None:
    """Refuse a value for a given that is neither the models' nor the question's."""
    if others := [name for name in supplied if name not in node.givens()]:
        nodes = (each for project in projects for each in project.nodes())
        declared = (each.name for each in nodes if each.definition.kind == "given")
        require_declared(others, [*declared, *node.givens()], origin)


def _question(loads: Sequence[_Load], text: str, givens: Mapping[str, object]) -> _Found:
    text = clean_text(text)
    name = text.strip()
    if found := _named(loads, name, (*_KINDS, "rollup")):
        if not (runnable := [each for each in found if _is_runnable(each.node)]):
            raise ConfigError(
                f'"{name}" is a source. Ask something of it, as in "{name} -> {{ select: * }}", or '
                f'name one of its views: "{name} -> VIEW".'
            )
        return _only(runnable, name)

    owner = re.split(r"->|\+", name)[0].strip()
    # An asset key is no name in Malloy. One of its length leaves each mistake in its place.
    keyed = [] if owner.isidentifier() else _named(loads, owner)
    alias = "_" * len(owner)
    try:
        question = parse_question(text, text.replace(owner, alias, 1) if keyed else None)
    except ModelError:
        # A view's name alone needs no backticks, even if it is a keyword or has spaces.
        view = _VIEW_NAME.fullmatch(name[len(owner) :].strip())
        if not (view and (found := _named(loads, owner))):
            raise
        load, node = _only(found, owner)
        return _Found(load, loads[load].project.find_query(node.file, f"{node.name} -> {view[1]}"))

    start = question.start
    starts = keyed or (_named(loads, start.name) if start and not question.entry.imports else [])
    if start and starts:
        load, node = _only(_in_malloy(starts), owner if keyed else start.name)
        known = {**_names_for(loads[load].project, node), start.name: node}
    else:
        load = _load_for(loads, question.entry)
        known = dict(_names_for(loads[load].project, None))
    project = loads[load].project
    return _Found(load, link_question(question, project, known, givens))


def _names_for(project: Project, start: Node | None) -> Mapping[str, Node]:
    """Return the names of the one file that was given, or else of the file that has the start."""
    file = project.scope.only or (start.file if start else "")
    return project.modules[file].names if file in project.modules else {}


def _load_for(loads: Sequence[_Load], entry: ModelFile) -> int:
    """Return the first load that has the files which a text imports, or uses its connections."""
    files = {posixpath.normpath(item.url) for item in entry.imports}
    connections = {name for item in entry.definitions for name in item.connections}

    def fits(project: Project) -> bool:
        used = {name for node in project.nodes() for name in node.connections}
        return files <= project.modules.keys() and connections <= used

    return next((at for at, load in enumerate(loads) if loads[1:] and fits(load.project)), 0)


def _named(loads: Sequence[_Load], name: str, kinds: Sequence[str] = _KINDS) -> list[_Found]:
    """Return each definition that has a name or key, once, with the load that builds it."""
    found: dict[object, _Found] = {}
    for at, (project, models) in enumerate(loads):
        scope, near = project.scope, _names_for(project, None).get(name)
        for node in [near] if near else project.nodes():
            model = models.get(node.id)
            is_it = near or name == node.title or ("/" in name and model and name == model.label)
            if (is_it or (model and model.key == (name,))) and node.definition.kind in kinds:
                place = (scope.root / node.file).resolve(), node.title
                if place not in found or scope.selects(node.file):
                    found[place] = _Found(at, node)
    return list(found.values())


def _in_malloy(found: Sequence[_Found]) -> list[_Found]:
    nodes = malloy_first([each.node for each in found])
    return [each for each in found if each.node in nodes]


def _only(found: Sequence[_Found], name: str) -> _Found:
    if not found[1:]:
        return found[0]
    places = " and ".join(each.node.place for each in found)
    raise ConfigError(
        f'"{name}" is defined at {places}. Give its asset key, or start with: '
        f'import {{ {name} }} from "{found[0].node.file}"; run: …'
    )


def _is_runnable(node: Node) -> bool:
    return node.definition.kind != "source" or node.definition.persist
