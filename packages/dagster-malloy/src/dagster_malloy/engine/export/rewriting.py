"""Edits the text of the models. What is not edited stays as it was written, comments too."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import quote

from dagster_malloy.engine.export.table_queries import TableQuery, malloy_string
from malloy_core.compile.linker import quote_name
from malloy_core.project.expansion import portable
from malloy_core.project.graph import Edit, Node, edited
from malloy_core.project.loader import Project
from malloy_core.project.manifest import Reference, Span, TableRead
from malloy_core.project.parser import spans_in

Redirect = Callable[[Node, TableRead], str | None]
"""Returns the table, or the data file's path in quotes, to read in place of what a text names."""


class Rewriter:
    """Rewrites one project's files, given the queries on the tables of its stored definitions."""

    def __init__(
        self, project: Project, tables: Mapping[Node, TableQuery], redirect: Redirect
    ) -> None:
        self._project, self._tables, self._redirect = project, tables, redirect
        self._texts = {file: project.read(file) for file in project.modules}
        self._spans = {file: spans_in(file, text) for file, text in self._texts.items()}
        self._edits: dict[str, list[Edit]] = {file: [] for file in project.modules}
        self._originals: dict[Node, str] = {}
        self._imported: dict[tuple[str, Node], int] = {}
        self._taken = {name for module in project.modules.values() for name in module.names}

    def texts(self) -> dict[str, str]:
        """Return the new text of each file."""
        for node in (node for module in self._project.modules.values() for node in module.nodes):
            table = self._tables.get(node)
            if node.definition.kind == "rollup":  # No text defines it, so its query is added.
                end = len(self._texts[node.file])
                added = f"\nquery: {quote_name(node.name)} is {table.text}\n" if table else ""
                self._edits[node.file].append((end, end, added))
            elif table:
                rows = self._rows(node)
                key = _with_key(table) if node.definition.kind == "source" else ""
                key = "" if node.definition.primary_key else key
                rest = [edit for edit in self._uses(node) if not _inside(edit, rows)]
                self._edits[node.file] += [(*rows, table.text + key), *rest]
            elif node.definition.kind != "view":
                self._edits[node.file] += self._uses(node)
        for (file, node), place in self._imported.items():
            self._edits[file].append((place, place, self._import(file, node)))
        for file, spans in self._spans.items():
            replaced = [edit[:2] for edit in self._edits[file]]
            tags = ((*span, "") for span in spans.tags)
            self._edits[file] += (t for t in tags if not any(_inside(t, r) for r in replaced))
        return {
            file: portable(file, edited(text, self._edits[file]), text)
            for file, text in self._texts.items()
        }

    def _rows(self, node: Node) -> Span:
        return self._spans[node.file].rows[node.definition.body]

    def _uses(self, node: Node, *, as_written: bool = False) -> list[Edit]:
        """Return the edits to a definition's names of queries, tables and data files."""
        edits: list[Edit] = []
        replaced = self._rows(node) if node in self._tables and not as_written else (0, 0)
        for reference in node.definition.references:
            if not replaced[0] <= reference.span[0] < replaced[1]:
                text = self._use(node, reference, as_written=as_written)
                edits += [(*reference.span, text)] if text else []
        for read in node.definition.tables:
            if replaced[0] <= read.span[0] < replaced[1] or not (new := self._redirect(node, read)):
                continue
            if not read.in_sql:
                edits.append((*read.span, malloy_string(new)))
            elif new.startswith("'"):
                edits.append((*read.span, self._in_block(node, read, new)))
            else:
                new = f"{new} AS {read.alias}" if read.alias else new
                edits.append((*(read.whole or read.span), self._in_block(node, read, f" {new} ")))
                edits += ((*span, "") for span in read.qualifiers)
        return edits

    def _in_block(self, node: Node, read: TableRead, sql: str) -> str:
        """A block that is not in triple quotes is a string, in which quotes need escaping."""
        before = self._texts[node.file][node.definition.body[0] : read.span[0]]
        is_long = before.count('"""') % 2
        return sql if is_long else malloy_string(sql)[1:-1].replace('"', '\\"')

    def _use(self, node: Node, reference: Reference, *, as_written: bool) -> str | None:
        item, used = node.definition, node.links[reference.name]
        is_alias = item.bare and item.kind != "source"
        if reference.refined or (as_written and is_alias):
            return self._original(node, used) if self._reads_table(used) else None
        while used not in self._tables and used.definition.bare and used.start:
            used = used.start
        table = self._tables.get(used)
        if not (table and table.primary_key) or used.definition.kind != "query":
            return None
        if reference.piped or is_alias or (reference.starts and item.primary_key):
            return None
        # It is used as a source, so a join `with` it needs the key.
        text, name = self._texts[node.file], quote_name(reference.name)
        if reference.starts or text[: reference.span[0]].lower().split()[-1] == "is":
            return name + _with_key(table)
        joins_with = text[reference.span[1] :].lstrip().lower().startswith("with")
        return f"{name} is {name}{_with_key(table)}" if joins_with else None

    def _reads_table(self, query: Node) -> bool:
        start = query.start if query.definition.bare else None
        return query in self._tables or bool(start and self._reads_table(start))

    def _original(self, user: Node, query: Node) -> str:
        """Keep a stored query under another name, since `query + { … }` needs its stages."""
        if query not in self._originals:
            name = self._originals[query] = self._new_name(f"{query.name}_computed")
            rows, text = self._rows(query), self._texts[query.file]
            code = edited(text, self._uses(query, as_written=True), rows)
            start = query.definition.body[0]
            self._edits[query.file].append((start, start, f" {quote_name(name)} is {code},\n"))
            if self._project.manifest.files[query.file].exports is not None:
                end = len(text), len(text), f"\nexport {{ {quote_name(name)} }}\n"
                self._edits[query.file].append(end)
        if user.file == query.file:
            return quote_name(self._originals[query])
        place = user.definition.head[0]
        self._imported[user.file, query] = min(place, self._imported.get((user.file, query), place))
        return quote_name(f"{self._originals[query]} (imported)")

    def _import(self, file: str, query: Node) -> str:
        # Under a name of its own, since the file may also import all of the other.
        name, root = self._originals[query], self._project.scope.root
        url = quote(Path(os.path.relpath(root / query.file, (root / file).parent)).as_posix())
        return (
            f'import {{ {quote_name(f"{name} (imported)")} is {quote_name(name)} }} from "{url}"\n'
        )

    def _new_name(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _with_key(table: TableQuery) -> str:
    return (
        f" extend {{ primary_key: {quote_name(table.primary_key)} }}" if table.primary_key else ""
    )


def _inside(edit: Edit, span: Span) -> bool:
    return span[0] <= edit[0] and edit[1] <= span[1] and span[0] < span[1]
