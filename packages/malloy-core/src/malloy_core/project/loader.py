"""A project's files, parsed no more often than they change."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache as memoize
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from malloy_core import cache
from malloy_core.errors import ConfigError, ModelError, Problem, suggestion
from malloy_core.project.assertion_links import link_assertions
from malloy_core.project.expansion import expanded, parse_expanded
from malloy_core.project.files import Scope, read_text
from malloy_core.project.graph import Module, Node, in_order, link
from malloy_core.project.manifest import Definition, Manifest, ModelFile, Reference, read_manifest
from malloy_core.project.sql_folders import SqlFolder
from malloy_core.project.sql_headers import is_sql
from malloy_core.project.sql_links import Offered, is_model, link_sql, names_defined, names_wanted


@dataclass(frozen=True, eq=False)
class Project:
    """The selected files and all that they import."""

    scope: Scope
    manifest: Manifest
    modules: Mapping[str, Module] = field(repr=False)
    assertions: Mapping[tuple[Node, str], Node] = field(repr=False)
    """The queries that tags assert to be empty, by the tagged definition and the check's name."""

    def nodes(self) -> Iterator[Node]:
        """Yield every definition, after those that it is compiled from."""
        for module in self.modules.values():
            yield from module.nodes
        yield from self.assertions.values()

    def served_by(self, offered: Offered) -> "Project":
        """Return the project with its SQL models on the connection that a load has."""
        has_sql = any(map(is_sql, self.modules))
        return _linked(self.scope, self.manifest, offered) if has_sql else self

    def manifest_after(self, previous: Manifest | None) -> Manifest:
        """Return the manifest to store. A part of a folder keeps what is known of the rest."""
        scope, current = self.scope, self.manifest
        is_whole = not (scope.only or scope.select or scope.exclude)
        if is_whole or previous is None or previous.compiler != current.compiler:
            return current
        rest = {
            file: entry
            for file, entry in previous.files.items()
            if file not in current.files and (scope.root / file).is_file()
        }
        return Manifest(current.compiler, rest | current.files)

    def read(self, file: str) -> str:
        """Return a file's text, which must be what the manifest describes, with macros expanded."""
        macro_files = {each: self._written(each) for each in self.manifest.files[file].macros}
        return expanded(file, self._written(file), macro_files)

    def macro_files(self) -> dict[str, str]:
        """Return the text of each file of macros, though no loaded file may call one."""
        files = self.manifest.files
        loaded = {file: self._written(file) for file, e in files.items() if file in e.macros}
        return loaded or SqlFolder(self.scope).macro_files

    def _written(self, file: str) -> str:
        text = read_text(self.scope.root / file, file)
        if cache.digest(text) != self.manifest.files[file].digest:
            message = (
                "This file has changed since the manifest was made. Run "
                "`dagster-malloy build-manifest`, if you ship one, and reload the definitions."
            )
            raise ModelError([Problem(message, file)])
        return text

    def find_referenced(self, user: Node, name: str, tag: str = "references") -> Node:
        """Return the source or query that a `references` or `check` tag names.

        Its file need not be imported, since it often imports the file that has the tag.
        """
        kinds = ("source", "query")
        near = self.modules[user.file].names.get(name)
        if near and near.definition.kind in kinds:
            return near
        found = self._by_name.get(name, [])
        # A source on a SQL model's table often has that model's name.
        if user.definition.sql or any(node.definition.sql for node in found):
            found = [node for node in found if is_model(node.definition)] or found
        if len(found) == 1:
            return found[0]
        places = " and ".join(node.place for node in found)
        hint = suggestion(name, self._by_name) or " Define or import it."
        fault = f"is defined at {places}. Import one." if found else f"is not defined.{hint}"
        raise ModelError([user.problem(f'"{tag}" names "{name}", which {fault}')])

    @cached_property
    def _by_name(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.nodes():
            if node.definition.kind in ("source", "query"):
                found.setdefault(node.name, []).append(node)
        return found

    def find_query(self, file: str, name: str) -> Node:
        """Return the query of that name in a file. A view is named `source -> view`."""
        names = self.modules[file].names
        if name in names and names[name].definition.kind == "query":
            return names[name]
        owner, arrow, view = (part.strip() for part in name.partition("->"))
        if arrow and owner in names:
            source = names[owner]
            line = source.definition.line
            start = Reference(owner, line, 0, (0, 0), starts=True)
            item = Definition("view", view, line, references=(start,))
            return Node(source.file, item, {owner: source})
        queries = [each for each, node in names.items() if node.definition.kind == "query"]
        hint = suggestion(name, queries) or f" It has: {', '.join(queries[:20]) or 'none'}."
        message = f'There is no query "{name}".{hint} Name a view as "source -> view".'
        raise ModelError([Problem(message, file)])


def load_project(scope: Scope, previous: Manifest | None = None) -> Project:
    """Load the files as they are now, parsing those that neither `previous` nor the cache has."""
    files: dict[str, ModelFile] = {}
    problems: list[Problem] = []
    parsed: dict[str, ModelFile] = {}
    cached = memoize(lambda: cache.recall(repr(scope), Manifest))
    folder = SqlFolder(scope)

    @memoize
    def entry(file: str) -> ModelFile:
        text = folder.text(file)
        state = cache.digest(text), folder.context(file)
        if known := _entry_in(previous, file, state) or _entry_in(cached(), file, state):
            return known
        from malloy_core.project.parser import parse_file

        parse = folder.parse if is_sql(file) else parse_file
        found = parse_expanded(file, text, folder.macros_for(file), parse)
        parsed[file] = replace(found, context=state[1])
        return parsed[file]

    def imports(file: str) -> Iterator[str]:
        try:
            files[file] = entry(file)
            yield from _imported(scope, file, files[file], problems)
            yield from folder.shared_files if is_sql(file) else files[file].macros
            # The files of a whole folder are all loaded anyway.
            if (names := names_wanted(files[file])) and not folder.is_all_selected:
                yield from (f for f in folder.may_define(names) if names & names_defined(entry(f)))
        except ModelError as error:
            problems.extend(error.problems)

    list(in_order(folder.selected, imports))
    if problems:
        raise ModelError(problems)
    manifest = Manifest(cache.compiler_stamp(), files)
    if parsed:
        cache.remember(repr(scope), replace(manifest, files=parsed | files))
    return _linked(scope, manifest)


def trust_project(scope: Scope, manifest_path: Path) -> Project:
    """Load from a manifest alone, reading no model."""
    manifest = read_manifest(manifest_path)
    advice = f"Run `dagster-malloy build-manifest {scope.root} --output {manifest_path}`."
    if manifest is None:
        raise ConfigError(f"{manifest_path} is missing, damaged or not our manifest. {advice}")
    defining: dict[str, list[str]] = {}
    for file, entry in manifest.files.items():
        for name in names_defined(entry):
            defining.setdefault(name, []).append(file)
    shared = [file for file, e in manifest.files.items() if is_sql(file) and not e.definitions]

    def imports(file: str) -> list[str]:
        if file not in manifest.files:
            raise ConfigError(f"{manifest_path} lacks {file}, which is imported. {advice}")
        entry = manifest.files[file]
        named = [each for name in sorted(names_wanted(entry)) for each in defining.get(name, ())]
        named += shared if is_sql(file) else entry.macros
        return [*(scope.resolve_import(file, i.url) or i.url for i in entry.imports), *named]

    files = {file: manifest.files[file] for file in in_order(scope.choose(manifest.files), imports)}
    return _linked(scope, Manifest(manifest.compiler, files))


def _linked(scope: Scope, manifest: Manifest, offered: Offered | None = None) -> Project:
    sql = {file: entry for file, entry in manifest.files.items() if is_sql(file)}
    try:
        modules = link(scope, {file: e for file, e in manifest.files.items() if file not in sql})
        modules |= link_sql(sql, modules, offered or Offered()) if sql else {}
        return Project(scope, manifest, modules, dict(link_assertions(modules)))
    except ModelError as error:
        texts = {p.file: read_text(scope.root / p.file, p.file) for p in error.problems}
        # A macro that holds a text of several lines makes a file longer.
        lines = {file: dict(enumerate(text.split("\n"), 1)) for file, text in texts.items()}
        problems = [replace(p, excerpt=lines[p.file].get(p.line, "")) for p in error.problems]
        raise ModelError(problems) from None


def _entry_in(manifest: Manifest | None, file: str, state: tuple[str, str]) -> ModelFile | None:
    """Return a file's entry, if this compiler made it from the same text, in the same context."""
    entry = manifest and manifest.compiler == cache.compiler_stamp() and manifest.files.get(file)
    return entry if entry and (entry.digest, entry.context) == state else None


def _imported(scope: Scope, file: str, entry: ModelFile, problems: list[Problem]) -> Iterator[str]:
    """Yield the files that a file imports. Those that do not exist are added to `problems`."""
    for item in entry.imports:
        target = scope.resolve_import(file, item.url)
        if target is None:
            message = "Only files can be imported. Save a copy of this one in the project."
        elif is_sql(target):
            message = "A .sql file cannot be imported. Read its table, as table('SCHEMA.NAME')."
        elif os.path.isfile(path := scope.root / target):  # noqa: PTH113 (never raises)
            yield target
            continue
        else:
            hint = suggestion(path.name, (other.name for other in path.parent.glob("*")))
            message = f'Cannot import "{item.url}": there is no file {target}.{hint}'
        problems.append(Problem(message, file, item.line))
