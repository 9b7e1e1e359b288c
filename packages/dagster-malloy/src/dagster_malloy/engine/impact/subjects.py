"""Finds the column or field that `TABLE.COLUMN` or `SOURCE.FIELD` names."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from dagster_malloy.engine.checks.guards import is_same_table
from dagster_malloy.engine.column_uses import Reference, owner_key, reference, uses_of
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.lineage import Table
from dagster_malloy.engine.models import Key, key_text
from malloy_core.errors import ConfigError, suggestion
from malloy_core.project.graph import Node
from malloy_core.project.table_names import quote_file


class _Owner(Struct, frozen=True):
    """A table or a definition that a name may mean."""

    context: Context
    reader: Node
    table: Table | None = None
    """If None, it is the definition itself."""

    @property
    def kind(self) -> str:
        return "table" if self.table else self.reader.definition.kind

    @property
    def names(self) -> set[str]:
        graph, table = self.context.graph, self.table
        if table:
            key = key_text(graph.table_key(table))
            return {table.name.file or ".".join(table.name.parts), key}
        model = graph.by_node.get(self.reader.id)
        target = [str(model.target)] if model and model.target else []
        return {self.reader.name, *([model.label] if model else ()), *target}

    @property
    def label(self) -> str:
        model = self.context.graph.by_node.get(self.reader.id)
        return self.table.path if self.table else model.label if model else self.reader.place

    def is_same(self, other: "_Owner") -> bool:
        if self.table and other.table:
            return same_table(self.context, self.table, other.table)
        keys = (owner_key(each.context.graph, each.reader) for each in (self, other))
        return not (self.table or other.table) and len(set(keys)) == 1


def same_table(context: Context, one: Table, other: Table) -> bool:
    """Tell whether two names, in any spelling, mean one table or file."""
    if one.name.file or other.name.file or one == other:
        return one.name == other.name
    graph = context.graph
    return (
        one.name.parts[-1].casefold() == other.name.parts[-1].casefold()
        and graph.database_of(one.connection) == graph.database_of(other.connection)
        and is_same_table(context.runner.connections.adapter(one.connection), one.path, other.path)
    )


def find_subject(contexts: Sequence[Context], text: str) -> set[tuple[Key | Table, str]]:
    """Return the columns, in lower case, that a name stands for."""
    name, _, column = text.strip().rpartition(".")
    if not (name and column):
        raise ConfigError(f'"{text}" is no column. Write TABLE.COLUMN or SOURCE.FIELD.')
    owners, wanted = [each for context in contexts for each in _owners(context)], name.casefold()

    def named(fits: Callable[[str], bool]) -> list[_Owner]:
        found: list[_Owner] = []
        for owner in (each for each in owners if any(fits(n.casefold()) for n in each.names)):
            found += [] if any(map(owner.is_same, found)) else [owner]
        return found

    endings = f".{wanted}", f"/{wanted}"
    found = (
        named(wanted.__eq__)
        or named(lambda each: each.endswith(endings))
        or named(lambda each: wanted.endswith(f".{each}"))
    )
    if not found:
        hint = suggestion(name, (each for owner in owners for each in owner.names))
        raise ConfigError(f'No model reads or defines "{name}".{hint}')
    # A source often has the name of its table, or of its SQL model.
    for kind in {each.kind for each in found}:
        if (alike := [each for each in found if each.kind == kind])[1:]:
            labels = " and ".join(f'"{each.label}"' for each in alike)
            raise ConfigError(f'"{name}" may mean {labels}. Name one of them in full.')
    columns = [entry for each in found for entry in _columns(each).items()]
    meant = [references for own, references in columns if own.casefold() == column.casefold()]
    if not meant:
        known = [own for own, _ in columns]
        hint = suggestion(column, known) or f" It has: {', '.join(known[:20])}."
        raise ConfigError(f'"{name}" has no column or field "{column}".{hint}')
    return {(each.owner, each.column.casefold()) for references in meant for each in references}


def _owners(context: Context) -> Iterator[_Owner]:
    graph, inputs, seen = context.graph, context.resolver.inputs, set[Table]()
    for node in graph.project.nodes():
        if node.definition.kind in ("source", "query") and not node.definition.options.check:
            yield _Owner(context, node)
        for read in node.definition.tables:
            table = graph.lineage.table(read.connection, read.path)
            if table not in seen and not context.resolver.builder(read.connection, read.path):
                seen.add(table)
                yield _Owner(context, node, table)
                for path in inputs.beneath(table):
                    if not context.resolver.builder(read.connection, path):
                        yield _Owner(context, node, graph.lineage.table(read.connection, path))


def _columns(owner: _Owner) -> dict[str, list[Reference]]:
    """Return what each column or field stands for. A source's plain column is its table's."""
    context, node, table = owner.context, owner.reader, owner.table
    if table:
        path = table.name.file
        if path and table.name.is_local_file:
            path = context.runner.compiler.find_file(node.file, table.connection, path)
        relation = quote_file(path) if path else table.path
        described = context.runner.connections.describe_table(table.connection, relation)
        return {each.name: [Reference("value", table, each.name)] for each in described}
    found, uses, key = {}, uses_of(context, node), owner_key(context.graph, node)
    model = context.graph.by_node.get(node.id)
    for name, used in uses.fields.items():
        references = [reference(context, use) for use in used]
        defining = [e for e in references if e.column == name and not isinstance(e.owner, Table)]
        found[name] = defining or [each for each in references if each.how == "value"]
        if node.definition.kind == "query" or (model and model.target and name in uses.columns):
            found[name] = [Reference("value", key, uses.columns.get(name, name))]
    return found
