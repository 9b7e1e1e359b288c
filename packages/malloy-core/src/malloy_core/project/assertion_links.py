"""Gives each assertion that is a query the checked table, and the models that it names."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from malloy_core.errors import ModelError
from malloy_core.project.graph import Module, Node
from malloy_core.project.manifest import CHECKED, Assertion
from malloy_core.project.sql_links import Models, bare_name, connection_of, linked


def link_assertions(modules: Mapping[str, Module]) -> Iterator[tuple[tuple[Node, str], Node]]:
    """Yield each such query, by the definition that has the tag and the check's name."""
    nodes = [node for module in modules.values() for node in module.nodes]
    asserted = [(n, each) for n in nodes for each in n.definition.assertions if each.query]
    models = Models(nodes if asserted else (), {})
    for node, each in asserted:
        yield (node, each.name), _query(node, each, modules[node.file], models)


def _query(subject: Node, assertion: Assertion, module: Module, models: Models) -> Node:
    item, file = assertion.query, subject.file
    assert item is not None
    # As for `references`, a name that the file knows comes first, and may be a source's.
    known = {
        name.casefold(): node
        for name, node in module.names.items()
        if node.definition.kind in ("source", "query") and not node.definition.options.check
    } | {CHECKED: subject}
    links = {name: known[name] for name in map(bare_name, item.tables) if name and name in known}
    others = tuple(read for read in item.tables if bare_name(read) not in links)
    found = models.read_by(file, replace(item, tables=others))
    if models.problems:
        raise ModelError(models.problems)
    links |= {name: node for name, node in found.items() if isinstance(node, Node)}
    item = replace(item, options=replace(item.options, connection=subject.connection))
    item = linked(item, links, connection_of(file, item, links, []))
    return Node(file, item, links, ((0, 0, assertion.sql),))
