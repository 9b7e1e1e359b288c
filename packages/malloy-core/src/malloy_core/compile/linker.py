"""Cuts out of a project just what one query needs.

Each definition becomes a unit: a small Malloy file that imports the units of what it refers to. A
fault elsewhere in the user's file then costs nothing, and a shared source is compiled once. A unit
is named by a hash of all that it is made from, so the last unit's name identifies the program.
What varies between runs stands in the units as placeholders.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from msgspec import Struct

from malloy_core.cache import digest
from malloy_core.compile.bindings import Bindings, Stored, local_file
from malloy_core.compile.givens import GivenValue, varies_by_run
from malloy_core.compile.placeholders import Placeholder, marker
from malloy_core.errors import ModelError, Problem
from malloy_core.project.graph import Edit, Node, edited, in_order
from malloy_core.project.manifest import Reference


class Unit(Struct, frozen=True):
    """One definition, as a Malloy file and what the bridge is to do with it."""

    url: str
    name: str
    text: str = ""
    imports: tuple[str, ...] = ()
    dialects: dict[str, str] = {}
    tables: tuple[tuple[str, str, str], ...] = ()
    """The connection, path and marker of each `table(…)`."""
    given: GivenValue | None = None
    given_marker: str | None = None
    """For a given, what to write around its SQL. Empty unless its value varies by run."""
    relation: str | None = None
    """If set, the unit's source reads this in place of computing its rows."""
    moved: tuple[str, str] | None = None
    """The connection and dialect of `relation`, if another connection computed its rows."""
    piped: bool = False
    start: tuple[str, Literal["continues", "repeats"]] | None = None
    """The URL that a query starts from, if it continues that with `->`, or refines or names it."""
    is_rollup: bool = False


def quote_name(name: str) -> str:
    """Return a name as Malloy source."""
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


class Use(Enum):
    """How a definition is used, which decides its unit."""

    COMPUTED = "computed"
    STORED = "stored"
    PIPED = "piped"
    """Stored, and continued with `->`, so that the next stage inherits its `timezone:`."""
    FRESH = "fresh"
    """Computed, as are the persisted sources that it extends. `#@ -persist` asks for this."""

    @property
    def computes(self) -> bool:
        """Whether the definition's SQL runs. If not, its table is read."""
        return self in (Use.COMPUTED, Use.FRESH)


Step = tuple[Node, Use]


def first_step(node: Node, stored: Stored) -> Step:
    """Return what is compiled for a definition. Another name for a stored query reads its table."""
    is_alias = node.definition.kind == "query" and node.definition.bare
    if is_alias and node.start and node.start in stored:
        return node.start, Use.STORED
    return node, Use.COMPUTED


def next_step(step: Step, reference: Reference, stored: Stored) -> Step:
    """Return how a definition that is computed uses one that it refers to."""
    user, target = step[0].definition, step[0].links[reference.name]
    extends = reference.starts and user.extends and target.definition.kind == "source"
    if extends and (step[1] is Use.FRESH or user.unpersist):
        return target, Use.FRESH
    # A refinement or an alias needs the query itself, which a table is not.
    aliased = reference.starts and user.bare and user.kind != "source"
    if target not in stored or reference.refined or aliased:
        return target, Use.COMPUTED
    continued = reference.piped and target.definition.kind == "query" and target.mentions_zone
    return target, Use.PIPED if continued else Use.STORED


def steps_below(step: Step, stored: Stored) -> list[Step]:
    """Return how a step uses the definitions that it refers to. Reading a table uses none."""
    references = step[0].definition.references if step[1].computes else ()
    return [next_step(step, reference, stored) for reference in references]


def steps_of(nodes: Iterable[Node], stored: Stored) -> Iterator[Step]:
    """Yield each use of a definition in computing these, after the uses that it needs."""
    first = (first_step(node, stored) for node in nodes)
    return in_order(first, lambda step: steps_below(step, stored))


def computed_in(node: Node, stored: Stored) -> list[Node]:
    """Return a definition, and those beneath it whose SQL runs with its own."""
    return [node, *(each for each, use in steps_of([node], stored) if use.computes)]


@dataclass(kw_only=True)
class Program(Bindings):
    """The units behind one definition, in dependency order."""

    opaque: bool = False
    """Know stored queries by their tables' schemas alone, and not by their definitions."""
    stand_ins: bool = True
    is_compiled: Callable[[str], bool] = lambda url: False
    """Whether a stored query's unit is already compiled. Nothing beneath it is linked then."""
    units: dict[Step, Unit] = field(default_factory=dict)
    _header_lines: dict[str, int] = field(default_factory=dict)

    def link(self, node: Node) -> Unit:
        """Make the units of a definition, and return the one to compile."""
        last = first_step(node, self.stored)
        # Malloy evaluates an inline given as it compiles, which takes the real values.
        if any(given.definition.inline for given in node.given_nodes):
            self.stand_ins = False
        for step in in_order([last], self._needs):
            if step not in self.units:
                self._add(*step)
        return self.units[last]

    def locate(self, url: str, message: str, line: int = 0, column: int = 0) -> Problem:
        """Return a problem at the place in the user's file that a place in a unit came from."""
        node = next(node for (node, _), unit in self.units.items() if unit.url == url)
        text, item = self.text_of(node), node.definition
        below = line - self._header_lines.get(url, line) - 1
        if below < 0:
            line, column = item.line, item.column
        else:
            line = text.count("\n", 0, item.body[0]) + 1 + below
        found = Problem(self.as_typed(message), node.file, line, column, text.split("\n")[line - 1])
        return node.written.placed(found) if node.written else found

    def _needs(self, step: Step) -> Iterable[Step]:
        node, use = step
        if node.definition.sql:
            return []
        if use.computes:
            return steps_below(step, self.stored)
        if node.definition.kind == "query":
            if self.opaque and use is Use.STORED:
                return []
            if not self.opaque and self.is_compiled(url := self._stored_url(step)):
                self.units[step] = Unit(url, node.name, relation=self._token("stored", node))
                return []
        return [(node, Use.COMPUTED)]

    def _stored_url(self, step: Step) -> str:
        """Name a stored query's unit without linking what lies beneath, to keep chains linear."""
        node, use = step
        dialect = self.workspace.dialect(node.connection or "")
        return f"{digest(node.signature(), use, dialect)}.malloy"

    def _add(self, node: Node, use: Use) -> None:
        if node.definition.sql and use.computes:  # Only a question can name one in Malloy.
            message = (
                f'Malloy reads the SQL model "{node.name}" only from its table, and here it has '
                "none. Ask `show` or MalloyProject.query, about a model that is stored."
            )
            raise ModelError([node.problem(message)])
        if not use.computes:
            self._add_stored(node, use)
        elif node.definition.kind == "view":
            source = {"source_": next_step((node, use), node.definition.references[0], self.stored)}
            body = f"query: view_ is source_ -> {quote_name(node.name)}"
            self._unit((node, use), "view_", source, body)
        elif node.definition.kind == "rollup":
            self._add_rollup(node, use)
        else:
            self._add_definition(node, use)

    def _add_rollup(self, node: Node, use: Use) -> None:
        item = node.definition
        source = {"source_": next_step((node, use), item.references[0], self.stored)}
        grain, measures = (", ".join(map(quote_name, each)) for each in (item.grain, item.measures))
        body = f"query: rollup_ is source_ -> {{ group_by: {grain}; aggregate: {measures} }}"
        self._unit((node, use), "rollup_", source, body, is_rollup=True)

    def _add_stored(self, node: Node, use: Use) -> None:
        step, name, token = (node, use), quote_name(node.name), self._token("stored", node)
        into = node.definition.options.into
        moved = (into, self.workspace.dialect(into)) if into else None
        if node.definition.kind == "source":
            # Passed on as it is, since defining it anew would drop its parameters.
            itself = {node.name: (node, Use.COMPUTED)}
            self._unit(step, node.name, itself, f"export {{ {name} }}", relation=token, moved=moved)
        elif node.definition.sql or (self.opaque and use is Use.STORED):
            connection = node.connection or ""
            block = f'{quote_name(connection)}.sql("SELECT * FROM {token} AS kept")'
            body = f"source: {name} is {block}"
            self._unit(step, node.name, {}, body, connections=[connection], relation=token)
        else:
            inline = {f"{node.name} (computed)": (node, Use.COMPUTED)}
            body = f"source: {name} is {quote_name(next(iter(inline)))}"
            url = None if self.opaque else self._stored_url(step)
            self._unit(
                step,
                node.name,
                inline,
                body,
                url=url,
                relation=token,
                moved=moved,
                piped=use is Use.PIPED,
            )

    def _add_definition(self, node: Node, use: Use) -> None:
        item, text = node.definition, self.text_of(node)
        imports: dict[str, Step] = {}
        edits = list(node.edits)
        start = None
        for reference in item.references:
            step, name = next_step((node, use), reference, self.stored), reference.name
            if imports.setdefault(name, step) != step:
                name += f" ({step[1].value})"
                imports[name] = step
                edits.append((*reference.span, quote_name(name)))
            if reference.starts and (reference.piped or reference.refined or item.bare):
                start = self.units[step].url, "continues" if reference.piped else "repeats"
        tables = self._mark_reads((node, use), text, edits)
        indent = item.body[0] - text.rfind("\n", 0, item.body[0]) - 1
        self._unit(
            (node, use),
            "" if item.kind == "run" else item.name,
            imports,
            " " * indent + edited(text, edits, item.body),
            head=text[slice(*item.head)],
            connections=item.connections,
            tables=tables,
            start=start,
            given=self._given(node) if item.kind == "given" else None,
            given_marker=self._given_marker(node) if item.kind == "given" else None,
        )

    def _mark_reads(
        self, step: Step, text: str, edits: list[Edit]
    ) -> tuple[tuple[str, str, str], ...]:
        """Add the edits that mark a definition's reads, and return those that the bridge marks."""
        node, tables = step[0], []
        for index, read in enumerate(node.definition.tables):
            # The manifest has a URL without its credentials.
            path = text[slice(*read.span)].strip("'\"") if "***" in read.path else read.path
            if local_file(read, self.workspace.dialect(read.connection)):
                path = self._token("file", node, index)
                edits.append((*read.span, f" {path} " if read.in_sql else f'"{path}"'))
            mark = marker(self._token("read", node, index))
            if not read.in_sql:
                tables.append((read.connection, path, mark))
                continue
            edits += [(edge, edge, mark) for edge in read.whole or read.span]
            for span in read.qualifiers:
                mark = marker(self._token("qualifier", node, index))
                edits += [(edge, edge, mark) for edge in span]
        return tuple(tables)

    def _given(self, node: Node) -> GivenValue | None:
        stand_in = self.stand_ins and self.givens.stand_in(node, self._token("value", node))
        return stand_in or self.givens.value_for(node)

    def _given_marker(self, node: Node) -> str:
        return marker(self._token("given", node)) if varies_by_run(node) else ""

    def _token(self, kind: Any, node: Node, index: int | None = None) -> str:
        placeholder = Placeholder(kind, node.id, index or 0)
        path = None if index is None else node.definition.tables[index].path
        token = f"malloy_{digest(placeholder, path)}"
        self.placeholders[token], self.nodes[node.id] = placeholder, node
        return token

    def _unit(
        self,
        step: Step,
        name: str,
        imports: dict[str, Step],
        body: str,
        *,
        head: str = "",
        connections: Iterable[str] = (),
        url: str | None = None,
        **options: Any,
    ) -> None:
        units = {local: self.units[other] for local, other in imports.items()}
        lines = [f"##! {flag}" for flag in self.flags_of(step[0])]
        lines += [
            f'import {{ {quote_name(local)} is {quote_name(unit.name)} }} from "{unit.url}"'
            for local, unit in units.items()
        ]
        header = "\n".join([*lines, head])
        text = f"{header}\n{body}\n"
        dialects = {connection: self.workspace.dialect(connection) for connection in connections}
        url = url or f"{digest(step[0].id, step[1], text, dialects, options)}.malloy"
        if head:
            self._header_lines[url] = header.count("\n") + 1
        urls = tuple(dict.fromkeys(unit.url for unit in units.values()))
        self.units[step] = Unit(url, name, text, urls, dialects, **options)
