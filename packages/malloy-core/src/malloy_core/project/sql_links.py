"""Gives each SQL model the models that its bare names stand for, and a connection."""

from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from msgspec import Struct
from msgspec.structs import replace

from malloy_core.errors import ModelError, Problem
from malloy_core.project.graph import Module, Node
from malloy_core.project.manifest import Definition, ModelFile, Reference, TableRead
from malloy_core.project.table_names import parse_table_name


class Offered(Struct, frozen=True):
    """The connections that a load has databases for."""

    named: tuple[str, ...] = ()
    """Those that it was given by name."""
    otherwise: tuple[str, ...] = ("duckdb",)
    """Those to choose from if neither it nor a model names one."""


def is_model(item: Definition) -> bool:
    """Tell whether a bare name in SQL can mean a definition."""
    tags = item.options
    is_stored_view = item.kind == "view" and tags.materialize not in (None, "none")
    return not tags.check and (item.kind == "query" or item.persist or is_stored_view)


def names_wanted(entry: ModelFile) -> set[str]:
    """Return, in lower case, the names that a file may use of files that it does not import."""
    names: set[str | None] = set()
    for item in entry.definitions:
        names.add(item.options.check_on)
        queries = (each.query for each in item.assertions if each.query)
        names.update(bare_name(read) for query in queries for read in query.tables)
        if item.sql:
            names.update(map(bare_name, item.tables), _stated(item), item.sql.unparsed or ())
            names.update(owner for owner, _ in item.options.references.values())
    return {name.casefold() for name in names if name}


def names_defined(entry: ModelFile) -> set[str]:
    return {item.name.casefold() for item in entry.definitions if item.kind != "given"}


def link_sql(
    files: Mapping[str, ModelFile], malloy: Mapping[str, Module], offered: Offered
) -> dict[str, Module]:
    """Return the modules of the .sql files, in dependency order. Malloy imports none of them."""
    items = {file: e.definitions[-1] for file, e in sorted(files.items()) if e.definitions}
    nodes = [node for module in malloy.values() for node in module.nodes]
    models = Models(nodes, items)
    read = {file: models.read_by(file, item) for file, item in items.items()}
    if models.problems:
        raise ModelError(models.problems)
    choices = _connections(nodes, items.values(), offered)
    modules = {file: Module() for file in files if file not in items}
    for file in _in_order(items, read):
        links = {
            name: each if isinstance(each, Node) else modules[each].nodes[-1]
            for name, each in read[file].items()
        }
        givens = [Node(file, each, {}) for each in files[file].definitions[:-1]]
        item = linked(items[file], links, connection_of(file, items[file], links, choices))
        node = Node(file, item, {given.name: given for given in givens} | links)
        modules[file] = Module([*givens, node], {node.name: node})
    return modules


class Models:
    """The models by name: a Malloy model's node, or a SQL model's file."""

    def __init__(self, nodes: Iterable[Node], items: Mapping[str, Definition]) -> None:
        self._items, self.problems = items, list[Problem]()
        self._by_name: dict[str, list[Node | str]] = {}
        for node in nodes:
            if is_model(node.definition):
                self._by_name.setdefault(node.name.casefold(), []).append(node)
        for file, item in items.items():
            same = self._by_name.setdefault(item.name.casefold(), []) if is_model(item) else []
            if same:
                message = f'{self._place(same[0])} has a model named "{item.name}" too. Rename one.'
                self.problems.append(Problem(message, file, item.line))
            else:
                same.append(file)

    def read_by(self, file: str, item: Definition) -> dict[str, Node | str]:
        """Return the models that a SQL model reads, by their names in lower case."""
        assert item.sql is not None
        lines = {name: read.line for read in item.tables if (name := bare_name(read))}
        found: dict[str, Node | str] = {}
        for name, line in (lines | dict.fromkeys(_stated(item), item.line)).items():
            if len(same := self._by_name.get(name, [])) > 1:
                places = " and ".join(map(self._place, same))
                message = f'"{name}" is defined at {places}. Rename one, or name its table in full.'
                self.problems.append(Problem(message, file, line))
            elif same:
                found[name] = same[0]
        for name in item.sql.unparsed or ():
            if name in self._by_name and name not in found:
                message = f'This SQL seems to read the model "{name}", in a way that cannot be'
                self.problems.append(
                    Problem(f"{message} parsed. Add it to `deps`.", file, item.line)
                )
        return found

    def _place(self, model: Node | str) -> str:
        return model.place if isinstance(model, Node) else f"{model}:{self._items[model].line}"


def bare_name(read: TableRead) -> str | None:
    name = parse_table_name(read.path)
    return None if name.file or len(name.parts) > 1 else name.parts[0].casefold()


def _stated(item: Definition) -> Iterator[str]:
    """Yield the names that may be models', among the `deps` of SQL that cannot be parsed."""
    if item.sql and item.sql.unparsed is not None:
        yield from (dep.casefold() for dep in item.options.deps if "/" not in dep)


def _in_order(
    items: Mapping[str, Definition], read: Mapping[str, Mapping[str, Node | str]]
) -> list[str]:
    edges = {
        file: [e for e in found.values() if isinstance(e, str)] for file, found in read.items()
    }
    try:
        return list(TopologicalSorter(edges).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
    names = [items[file].name for file in cycle]
    message = f"These models read each other in a cycle: {' -> '.join(names)}. Remove one read."
    if len(cycle) == 2:
        message = (
            f'The model "{names[0]}" reads itself, which is a cycle. To read a table of that name, '
            "put its schema before it."
        )

    def line(item: Definition, name: str) -> int:
        return next((r.line for r in item.tables if bare_name(r) == name.casefold()), item.line)

    pairs = zip(cycle, names[1:], strict=False)
    raise ModelError(Problem(message, file, line(items[file], name)) for file, name in pairs)


def _connections(nodes: list[Node], items: Iterable[Definition], offered: Offered) -> list[str]:
    """Return the load's connections, without those that only compute seeds."""
    places = [(node.definition, node.runs_on) for node in nodes]
    places += [(item, item.options.connection) for item in items]
    stored = {item.options.into or name for item, name in places if is_model(item)}
    of_seeds = {name or "duckdb" for item, name in places if item.options.into} - stored
    names = {*(name for _, name in places), *stored, *offered.named} - of_seeds
    return sorted(filter(None, names)) or sorted(offered.otherwise)


def connection_of(
    file: str, item: Definition, links: Mapping[str, Node], choices: list[str]
) -> str:
    others = {node.connection: node for node in links.values() if node.connection}
    is_seed = item.options.into and all(parse_table_name(r.path).file for r in item.tables)
    if not (name := item.options.connection or next(iter(others), "duckdb" if is_seed else None)):
        if len(choices) > 1:
            message = (
                f"The load has several connections: {', '.join(choices)}. Say which this runs on, "
                "with #(dagster) connection=NAME, here or in a file of defaults."
            )
            raise ModelError([Problem(message, file, item.line)])
        return choices[0]
    for there, node in others.items():
        if there != name:
            message = (
                f'"{item.name}" runs on the connection "{name}" and reads "{node.title}", whose '
                f'rows are on "{there}". A query cannot span two databases. Store both in one with '
                "#(dagster) into=CONNECTION."
            )
            raise ModelError([Problem(message, file, item.line)])
    return name


def linked(item: Definition, links: Mapping[str, Node], connection: str) -> Definition:
    """Return a definition whose reads of models are references, and no longer tables."""
    assert item.sql is not None
    tables, models, references = [], [], [*item.references]
    for read in item.tables:
        if (name := bare_name(read) or "") not in links:
            tables.append(replace(read, connection=connection))
            continue
        models.append((name, read))
        starts = read.span[0] in item.sql.leading
        references.append(Reference(name, read.line, 0, read.span, starts=starts))
    stated = [name for name in _stated(item) if name in links]
    deps = tuple(dep for dep in item.options.deps if dep.casefold() not in stated)
    return replace(
        item,
        references=(*references, *(Reference(name, item.line, 0, (0, 0)) for name in stated)),
        tables=tuple(tables),
        connections=(connection,),
        options=replace(item.options, deps=deps),
        sql=replace(item.sql, models=tuple(models)),
    )
