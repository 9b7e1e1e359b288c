"""What there is to ask about: the sources, and each one's dimensions, measures, joins and views."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import ModelGraph, definition_identity
from dagster_malloy.engine.targets import StoredTables
from malloy_core.compile.derived import as_source
from malloy_core.compile.types import Field
from malloy_core.errors import ConfigError
from malloy_core.project.graph import Node

Kind = Literal["source", "dimension", "measure", "join", "view"]
_ORDER = ("dimension", "measure", "join", "view")


@dataclass(frozen=True)
class Description:
    """A source, or something that a query on one can name."""

    name: str
    kind: Kind
    type: str
    """A field's type in Malloy; for a join `one`, `many` or `cross`; and otherwise empty."""
    description: str


def list_sources(graphs: Sequence[ModelGraph]) -> list[Description]:
    """Describe each source, by name. One whose name is not its own goes by its asset key."""
    found = {
        definition_identity(graph, node): (node, graph.by_node.get(node.id))
        for graph in graphs
        for node in graph.project.nodes()
        if node.definition.kind == "source"
    }
    by_name = Counter(node.name for node, _ in found.values())
    names = ((n, m.label if m and by_name[n.name] > 1 else n.name) for n, m in found.values())
    listed = (Description(name, "source", "", node.definition.doc) for node, name in names)
    return sorted(listed, key=lambda each: each.name)


def describe_source(context: Context, node: Node, joins: Sequence[str]) -> list[Description]:
    """Describe a source or a query, or the last of its `joins`, against the live schemas."""
    if node.definition.sql and joins:
        raise ConfigError(f'"{node.name}" is a SQL model, which has no joins to describe.')
    source = node if node.definition.kind == "source" or node.definition.sql else as_source(node)
    stored, runner = StoredTables(context.resolver), context.runner
    fields = runner.compiler.members(source, joins, stored, runner.givens)
    return sorted(map(_described, fields), key=lambda each: _ORDER.index(each.kind))


def _described(field: Field) -> Description:
    if field.type == "view":
        return Description(field.name, "view", "", field.doc)
    if field.type.startswith("join_"):
        return Description(field.name, "join", field.type.removeprefix("join_"), field.doc)
    kind: Kind = "measure" if field.measure else "dimension"
    return Description(field.name, kind, field.type + "[]" * field.dimensions, field.doc)
