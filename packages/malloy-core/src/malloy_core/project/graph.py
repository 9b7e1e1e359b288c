"""The definitions of a manifest, with each name resolved to what it stands for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from msgspec.structs import replace

from malloy_core.cache import digest
from malloy_core.errors import ModelError, Problem, suggestion
from malloy_core.project.files import Scope
from malloy_core.project.manifest import Definition, Import, ModelFile, Reference, Span
from malloy_core.project.written import Written

T = TypeVar("T")
Edit = tuple[int, int, str]
"""A span of a file's text, and what to compile in its place."""
DELIMITER_ADVICE = {
    "%{": "In a SQL block, %{ starts a Malloy query, even in a text or a comment. In a text, "
    "split '%{' into '%' || '{'.",
    '"""': "Three double quotes end a SQL block. After a quoted name, put a space before them. "
    """In a text, split '\"""' into '""' || '"'.""",
}


@dataclass(eq=False, slots=True)
class Node:
    """A definition, and the definitions that it is compiled from."""

    file: str
    definition: Definition
    links: dict[str, "Node"] = field(repr=False)
    """By the name that the definition uses."""
    edits: tuple[Edit, ...] = field(default=(), repr=False)
    """For a query that we derive from a definition, how its text differs from the file's."""
    written: Written | None = field(default=None, repr=False)
    """For a caller's own query, the text that stands in for a file's."""
    id: str = field(init=False)
    start: "Node | None" = field(init=False, repr=False)
    """The source or query that it starts from."""
    connection: str | None = field(init=False)
    """Where its rows are stored and read: that of its `into=` tag, or else `runs_on`."""
    runs_on: str | None = field(init=False)
    """Where its own SQL runs, when it reads the tables of the stored queries beneath it."""
    origin: str | None = field(init=False)
    """Where its SQL runs when nothing is stored, as for a DataFrame."""
    version: str = field(init=False)
    """Changes when the definition does, or anything that it is compiled from."""
    mentions_zone: bool = field(init=False)
    """False only if nothing that it is compiled from can have a `timezone:`."""
    given_nodes: frozenset["Node"] = field(init=False, repr=False)
    """The givens that it is compiled from."""
    connections: frozenset[str] = field(init=False, repr=False)
    """The connections that it, or anything that it is compiled from, names."""
    _signature: str = field(default="", init=False, repr=False)

    def __post_init__(self) -> None:
        item = self.definition
        self.start = next((self.links[ref.name] for ref in item.references if ref.starts), None)
        self._find_connections()
        if not all(read.connection for read in item.tables):  # Those in a macro that Malloy calls.
            here = self.runs_on or ""
            tables = (replace(read, connection=read.connection or here) for read in item.tables)
            self.definition = replace(item, tables=tuple(tables))
        self.version = digest(item.digest, [node.version for node in self.links.values()])[:16]
        zoned = (node.mentions_zone for node in self.links.values())
        self.mentions_zone = "timezone" in item.code.lower() or any(zoned)
        self.given_nodes = frozenset([self] if item.kind == "given" else ()).union(
            *(node.given_nodes for node in self.links.values())
        )
        self.connections = frozenset(filter(None, (*item.connections, item.options.into))).union(
            *(node.connections for node in self.links.values())
        )
        self.id = f"{self.file}#{item.kind}:{self.title}"
        if self.written:
            self.id += f"@{digest(self.written.code)}"

    def _find_connections(self) -> None:
        item = self.definition
        if self.start:
            first = next(reference for reference in item.references if reference.starts)
            self.origin, self.runs_on = self.start.origin, self.reads_on(first)
        elif item.connections:
            self.origin = self.runs_on = item.connections[0]
        else:
            linked = next((node for node in self.links.values() if node.origin), None)
            self.origin = linked.origin if linked else None
            self.runs_on = linked.connection if linked else None
        self.connection = item.options.into or self.runs_on

    def reads_on(self, reference: Reference) -> str | None:
        """Return the connection on which it gets the rows of a definition that it refers to."""
        item, other = self.definition, self.links[reference.name]
        is_alias = item.bare and item.kind != "source" and item.options.materialize == "none"
        computes = reference.refined or (reference.starts and (item.unpersist or is_alias))
        return other.runs_on if computes else other.connection

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def title(self) -> str:
        """What a message calls it."""
        if self.definition.kind == "view" and self.start:
            return f"{self.start.name} -> {self.name}"
        if self.written:
            return self.name or "the query"
        return self.name or f"run at {self.definition.line}:{self.definition.column}"

    @property
    def place(self) -> str:
        return f"{self.file}:{self.definition.line}"

    def closure(self) -> Iterator["Node"]:
        """Yield all that it is compiled from, and then itself."""
        return closure_of([self])

    def givens(self) -> set[str]:
        """Return the names of the givens that it is compiled from."""
        return {node.name for node in self.given_nodes}

    def signature(self) -> str:
        """Like `version`, but it also changes with docs, tags and the files' names."""
        for node in in_order([self], lambda node: () if node._signature else node.links.values()):
            if not node._signature:
                below = [link._signature for link in node.links.values()]
                node._signature = digest(node.id, node.version, node.definition.code, below)
        return self._signature

    def problem(self, message: str) -> Problem:
        return Problem(message, self.file, self.definition.line)


def edited(text: str, edits: Iterable[Edit], span: Span | None = None) -> str:
    """Return a text, or a span of it, with the edits made."""
    parts, (position, last) = [], span or (0, len(text))
    for start, end, replacement in sorted(edits, key=lambda edit: edit[:2]):
        parts += [text[position:start], replacement]
        position = end
    return "".join([*parts, text[position:last]])


def closure_of(roots: Iterable[Node]) -> Iterator[Node]:
    """Yield the definitions and all that they are compiled from, in dependency order."""
    return in_order(roots, lambda node: node.links.values())


def in_order(roots: Iterable[T], below: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield the roots and all beneath them, each once and after what it needs. No recursion."""
    seen: set[T] = set()
    path: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while path:
        item, pending = path[-1]
        for child in pending:
            if child not in seen:
                seen.add(child)
                path.append((child, iter(below(child))))
                break
        else:
            path.pop()
            if item is not None:
                yield item


@dataclass
class Module:
    """A file's definitions, and every name that is known at its end."""

    nodes: list[Node] = field(default_factory=list)
    names: dict[str, Node] = field(default_factory=dict)
    exports: dict[str, Node] = field(default_factory=dict)


def link(scope: Scope, files: Mapping[str, ModelFile]) -> dict[str, Module]:
    """Resolve every name. The modules, and so their nodes, come in dependency order."""
    imports = {
        file: {item: scope.resolve_import(file, item.url) or "" for item in entry.imports}
        for file, entry in sorted(files.items())
    }
    try:
        sorter = TopologicalSorter({file: found.values() for file, found in imports.items()})
        order = list(sorter.static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        advice = "Move what they share into a file that imports neither."
        raise ModelError(
            Problem(f"The imports form a cycle: {' -> '.join(cycle)}. {advice}", file, item.line)
            for file in cycle
            for item, target in imports[file].items()
            if target in cycle
        ) from None

    modules: dict[str, Module] = {}
    problems: list[Problem] = []
    for file in order:
        # A file that imports a faulty one would only repeat its faults.
        if all(target in modules for target in imports[file].values()):
            linker = _Linker(file, files[file])
            linker.run({item: modules[target] for item, target in imports[file].items()})
            problems += linker.problems
            if not linker.problems:
                modules[file] = linker.module
    if problems:
        raise ModelError(problems)
    return modules


class _Linker:
    def __init__(self, file: str, entry: ModelFile) -> None:
        self.file, self.entry = file, entry
        self.module = Module()
        self.problems: list[Problem] = []
        self._broken: set[str] = set()
        self._whole_imports: list[tuple[Import, Module]] = []

    def run(self, imported: Mapping[Import, Module]) -> None:
        pending = list(reversed(self.entry.imports))
        for item in self.entry.definitions:
            while pending and pending[-1].offset < item.body[0]:
                self._import(pending[-1], imported[pending.pop()])
            self._define(item)
        for rest in reversed(pending):
            self._import(rest, imported[rest])
        names = self.module.names
        if self.entry.exports is None:
            self.module.exports = {n: node for n, node in names.items() if node.file == self.file}
        for name in self.entry.exports or ():
            if name in names:
                self.module.exports[name] = names[name]
            elif name not in self._broken:
                self._report(f'Cannot export "{name}": it is not defined.{suggestion(name, names)}')

    def _import(self, item: Import, other: Module) -> None:
        if item.names is None:
            self._whole_imports.append((item, other))
        for local, remote in item.names or [(name, name) for name in other.exports]:
            if remote in other.exports:
                self._bind(local, other.exports[remote], item.line)
            else:
                hint = suggestion(remote, other.exports) or " Import it from where it is defined."
                self._report(f'"{item.url}" does not export "{remote}".{hint}', item.line)
                self._broken.add(local)

    def _define(self, item: Definition) -> None:
        names = self.module.names
        unknown = [ref for ref in item.references if ref.name not in names]
        for ref in unknown:
            if ref.name not in self._broken:
                hint = suggestion(ref.name, names) or " Define or import it above this line."
                if f"%{{{ref.name}" in item.code:
                    hint += f" {DELIMITER_ADVICE['%{']}"
                self._report(f'"{ref.name}" is not defined.{hint}', ref.line, ref.column)
        if unknown:
            self._broken.add(item.name)
            return
        links = {ref.name: names[ref.name] for ref in item.references}
        if item.kind == "notebook":
            links = {n.id: n for n in self.module.nodes if n.definition.kind == "run"}
        node = Node(self.file, item, links)
        self.module.nodes.append(node)
        if item.kind in ("source", "query", "given", "type"):
            self._bind(item.name, node, item.line)

    def _bind(self, name: str, node: Node, line: int) -> None:
        first = self.module.names.setdefault(name, node)
        if first is not node:
            places = f"{first.place} and {node.place}"
            remedy = self._selective_import(name) or "Rename one."
            self._report(f'"{name}" is defined twice, at {places}. {remedy}', line)

    def _selective_import(self, name: str) -> str | None:
        """In Malloy a plain import brings every name of a file, those of its checks too."""
        bringing = [(item, other) for item, other in self._whole_imports if name in other.exports]
        if not bringing:
            return None
        item, other = bringing[-1]
        used = {ref.name for each in self.entry.definitions for ref in each.references}
        used |= set(self.entry.exports or ())
        used -= {name, *(each.name for each in self.entry.definitions if each.kind != "view")}
        # A query needs the givens of what it reads, though it does not name them.
        names = [
            each if each.isidentifier() else f"`{each}`"
            for each, node in other.exports.items()
            if each in used or (node.definition.kind == "given" and each != name)
        ]
        if not names:
            return f'Rename one, or remove the import of "{item.url}".'
        return (
            "Rename one, or import only what this file uses: "
            f'import {{ {", ".join(names)} }} from "{item.url}"'
        )

    def _report(self, message: str, line: int = 0, column: int = 0) -> None:
        self.problems.append(Problem(message, self.file, line, column))
