"""Sources as `.malloy` files: one for each, in dbt's folders under `semantic/`."""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote

from dagster_malloy.dbt_import.names import Names
from dagster_malloy.dbt_import.semantics.sources import Definition, Join, Source
from dagster_malloy.dbt_import.semantics.specs import Entry
from dagster_malloy.dbt_import.semantics.values import string
from malloy_core.vocabulary import identifier

FOLDER = "semantic"
_WIDTH = 98
_NULLS = "// A sum or count of nothing is 0 in Malloy. `pick` and `nullif` keep it null, as in dbt."


def _notes(description: str | None, label: str | None = None) -> list[str]:
    lines = [f'#" {line}'.rstrip() for line in (description or "").strip().splitlines()]
    return lines + (
        [f"# label={json.dumps(' '.join(label.split()), ensure_ascii=False)}"] if label else []
    )


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def _spaced(blocks: Iterable[Sequence[str]]) -> list[str]:
    return [line for block in blocks if block for line in ("", *block)][1:]


def _definitions(keyword: str, definitions: Mapping[str, Definition]) -> Iterator[list[str]]:
    for name, definition in definitions.items():
        entry = definition.entry or Entry(name=name)
        head, lines = f"{keyword}: {identifier(name)} is", definition.text.split("\n")
        if len(head) + len(lines[0]) < _WIDTH:
            lines[0] = f"{head} {lines[0]}"
        else:
            lines = [head, *_indented(lines)]
        yield _notes(entry.description, None if entry.label == name else entry.label) + lines


def _source(name: str, start: list[str], blocks: Iterable[Sequence[str]]) -> list[str]:
    head = "\n".join([f"source: {identifier(name)} is {start[0]}", *start[1:]])
    body = _spaced(blocks)
    return [f"{head} extend {{", *_indented(body), "}"] if body else [head]


class Files:
    """Writes sources. One whose joins cannot be followed from somewhere also gets a base."""

    def __init__(self, sources: Sequence[Source], connection: str, names: Names) -> None:
        self._sources, self._connection = sources, connection
        cut = [(s, join.target) for s in sources for join in s.joins if not join.is_whole]
        self._bases = {
            target: names.take(f"{target.name}_base") for target in dict.fromkeys(t for _, t in cut)
        }
        self._apart = {target for source, target in cut if source is not target}
        """Those whose base has a file of its own, which imports nothing and so closes no circle."""

    def texts(self) -> dict[str, str | bytes]:
        files: dict[str, str | bytes] = {}
        for source in self._sources:
            table, fields = self._table(source), self._fields(source)
            model = source.model
            notes = _notes(model.description or source.table.node.description, model.label)
            imports = [
                (self._target(join), join.target)
                for join in source.joins
                if join.target is not source
            ]
            before: list[str] = []
            if base := self._bases.get(source):
                comment = f"// {source.name} without joins of its own, for other sources to join."
                before = [comment, *_source(base, table, fields)]
                table, fields = [identifier(base)], []
                if source in self._apart:
                    files[_path(source, base)] = _file([before])
                    before, imports = [], [(base, source), *imports]
            rest = [
                [self._join(join) for join in source.joins],
                [_NULLS] if any(map(_keeps_nulls, source.measures.values())) else [],
                *_definitions("measure", source.measures),
                *_definitions("view", source.views),
            ]
            path = _path(source, source.name)
            lines = [
                _import(name, _path(target, name), path) for name, target in dict.fromkeys(imports)
            ]
            files[path] = _file(
                [lines, before, notes + _source(source.name, table, [*fields, *rest])]
            )
        return files

    def _target(self, join: Join) -> str:
        return join.target.name if join.is_whole else self._bases[join.target]

    def _table(self, source: Source) -> list[str]:
        """Return the table, with its columns renamed and described."""
        lines = [f"{identifier(self._connection)}.table({string(source.table.path)})"]
        renames, described = [], []
        for name, field in source.columns.items():
            if field.path != (name,):
                renames.append(f"rename: {field.text} is {identifier(name)}")
            if name in source.descriptions:
                described += [*_notes(source.descriptions[name]), field.text]
        # Only `include` can describe a column, and it applies to the names that come out of a
        # following `extend`. So the columns are renamed first.
        blocks = {"extend": renames, "include": ["*", *described] if described else []}
        for keyword, body in blocks.items():
            if body:
                lines[-1:] = [f"{lines[-1]} {keyword} {{", *_indented(body), "}"]
        return lines

    def _fields(self, source: Source) -> list[list[str]]:
        if source.primary_key:
            key = [f"primary_key: {source.primary_key.text}"]
        else:
            key = [f"// Unique: {', '.join(f.text for f in fields)}" for fields in source.keys[:1]]
        return [key, *_definitions("dimension", source.dimensions)]

    def _join(self, join: Join) -> str:
        name, target = identifier(join.name), identifier(self._target(join))
        head = f"join_one: {name}" if name == target else f"join_one: {name} is {target}"
        if [theirs for _, theirs in join.pairs] == [join.target.primary_key]:
            return f"{head} with {join.pairs[0][0].text}"
        equal = (f"{ours.text} = {name}.{theirs.text}" for ours, theirs in join.pairs)
        return f"{head} on {' and '.join(equal)}"


def _keeps_nulls(measure: Definition) -> bool:
    return "> 0 else null" in measure.text or "nullif(count()" in measure.text


def _path(source: Source, name: str) -> str:
    return posixpath.join(FOLDER, source.table.folder, f"{name}.malloy")


def _import(name: str, path: str, reader: str) -> str:
    url = quote(posixpath.relpath(path, posixpath.dirname(reader)))
    return f'import {{ {identifier(name)} }} from "{url}"'


def _file(blocks: Sequence[Sequence[str]]) -> str:
    text = "\n".join(_spaced(blocks)) + "\n"
    needs = {"access_modifiers": " include {\n", "sql_functions": "sql_"}
    flags = [f"##! experimental.{flag}\n" for flag, sign in needs.items() if sign in text]
    return "".join(flags) + "\n" * bool(flags) + text
