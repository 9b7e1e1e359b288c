"""Queries that no file holds, derived from a source or query so that it can be checked."""

from collections.abc import Iterable

from msgspec.structs import replace

from malloy_core.cache import digest
from malloy_core.compile.linker import quote_name
from malloy_core.project.graph import Edit, Node
from malloy_core.project.manifest import (
    Definition,
    Join,
    Kind,
    Reference,
    Span,
    SqlFacts,
    TableRead,
)

_SUBJECT = "checked rows"


def as_source(subject: Node) -> Node:
    """Return a source with the fields of a source or a query, for `Compiler.describe`."""
    name = f"fields of {subject.title}"
    if subject.definition.sql:
        return _in_sql(subject, "source", name)
    text = f"source: {quote_name(name)} is {quote_name(_SUBJECT)} extend {{}}"
    return _derived(subject, "source", name, [(0, 0, text)])


def select(subject: Node, columns: Iterable[str]) -> Node:
    """Return the query for some columns or dimensions of a source or a query."""
    listed = ", ".join(map(quote_name, names := tuple(dict.fromkeys(columns))))
    if subject.definition.sql:
        return _in_sql(subject, "run", f"{listed} of {subject.title}", names)
    text = f"run: {quote_name(_SUBJECT)} -> {{ select: {listed} }}"
    return _derived(subject, "run", f"{listed} of {subject.title}", [(0, 0, text)])


def repeated_matches(source: Node, join: Join) -> Node:
    """Return the query for the values of a source that a `join_one` matches more than once.

    It makes the join again, from the distinct values that its condition reads. So duplicates in
    the source, its other joins and a filter on this one neither hide a fault nor feign one.
    """
    names: dict[tuple[str, ...], str] = {}
    for path in dict.fromkeys(key.path for key in join.keys):
        name = "_".join(path)
        while quote_name(name) in names.values() or name in (join.name, "match_count"):
            name += "_"
        names[path] = quote_name(name)
    keys = "".join(f"{name}, " for name in names.values())
    values = ", ".join(f"{name} is {'.'.join(map(quote_name, p))}" for p, name in names.items())
    distinct = f"group_by: {values}" if names else "aggregate: row_count is count()"
    before = f"run: {quote_name(_SUBJECT)} -> {{ {distinct} }} -> {{ extend: {{ join_one: "
    # Malloy leaves out a join that nothing uses, and takes each row of this one for a source's.
    after = (
        f"\n}}\n{f'group_by: {keys[:-2]}' if keys else ''}\n"
        f"aggregate: match_count is count(), `joined rows` is {quote_name(join.name)}.count()\n"
        f"}} -> {{ where: match_count > 1; select: {keys}match_count }}"
    )
    start, end = join.span
    edits = [(start, start, before), (end, end, after)]
    edits += [(*key.span, names[key.path]) for key in join.keys]
    edits += [(*join.direction, " ")] if join.direction else []
    name = f"join {join.name} of {source.name}"
    rows = _part_of(source, f"rows for {name}", join.source) if join.source else source
    return _derived(rows, "run", name, edits, join.span, source)


def _in_sql(subject: Node, kind: Kind, name: str, columns: tuple[str, ...] = ()) -> Node:
    """Return the rows of a SQL model, which Malloy cannot name."""
    text, line = "SELECT * FROM kept", subject.definition.line
    read = TableRead("", "kept", line, (text.index("kept"), len(text)), in_sql=True, alias="kept")
    item = Definition(
        kind,
        name,
        line,
        body=(0, len(text)),
        digest=digest(name),
        references=(Reference(_SUBJECT, line, 0, read.span, starts=True),),
        sql=SqlFacts(digest(columns), models=((_SUBJECT, read),), columns=columns),
    )
    return Node(subject.file, item, {_SUBJECT: subject}, ((0, 0, text),))


def _part_of(owner: Node, name: str, body: Span) -> Node:
    """Return a source for an expression in a definition's text."""
    part = _borrowed(owner, "source", name, body)
    links = {each.name: owner.links[each.name] for each in part.references}
    edit = body[0], body[0], f"source: {quote_name(name)} is "
    return Node(owner.file, part, links, (edit,), owner.written)


def _derived(
    subject: Node,
    kind: Kind,
    name: str,
    edits: list[Edit],
    body: Span = (0, 0),
    owner: Node | None = None,
) -> Node:
    """Return a definition that starts from the subject, and borrows `body` of the owner's text."""
    owner = owner or subject
    item = _borrowed(owner, kind, name, body)
    links = {_SUBJECT: subject} | {each.name: owner.links[each.name] for each in item.references}
    start = Reference(_SUBJECT, item.line, item.column, (0, 0), starts=True, piped=kind == "run")
    item = replace(item, references=(start, *item.references), extends=kind == "source")
    return Node(owner.file, item, links, tuple(edits), owner.written)


def _borrowed(owner: Node, kind: Kind, name: str, body: Span) -> Definition:
    """Return a definition with the names and tables in a span of another's text."""
    item = owner.definition

    def is_inside(span: Span) -> bool:
        return body[0] <= span[0] < body[1]

    return Definition(
        kind,
        name,
        item.line,
        item.column,
        body=body,
        digest=digest(name, item.digest),
        references=tuple(each for each in item.references if is_inside(each.span)),
        tables=tuple(read for read in item.tables if is_inside(read.span)),
        connections=item.connections,
    )
