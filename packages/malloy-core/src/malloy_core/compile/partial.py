"""Compiles a query against tables that have only some of their columns, or are not there.

A source may declare measures, views and joins that one query never uses. Those that lack a column
or a table are left out. If the query does use one, the error names the column or table behind it.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from malloy_core import cache
from malloy_core.compile.bindings import Stored, Workspace
from malloy_core.compile.compiler import Compiler
from malloy_core.compile.linker import Program, Step, Unit, Use, next_step, quote_name
from malloy_core.compile.translator import (
    NO_SCHEMA,
    Describe,
    Fault,
    Translated,
    Translator,
    problem_of,
)
from malloy_core.errors import MAX_PROBLEMS, MissingTableError, ModelError, Problem, Remedy
from malloy_core.project.graph import Edit, Node, in_order
from malloy_core.project.manifest import Span, TableRead
from malloy_core.v8 import Isolate, call_once

_NO_KEY = "join-with-without-primary-key"
_NEVER_MISSING = ("function-not-found", "given-not-found", "user-type-not-found")
_QUOTED = re.compile(r"\B'(.+?)'|`(.+?)`|undefined value (.+)|(.+) is not defined")
_IMPORT = re.compile(r'import \{ `(.*?)` is .* from "(\w+\.malloy)"')


class MissingInputError(ModelError):
    """A query needs a table that is not there or, if `column` is set, a column that is not."""

    def __init__(self, problems: Iterable[Problem], column: str | None = None) -> None:
        super().__init__(problems)
        self.column = column


class Stage(Struct, frozen=True):
    """What the text of a query or view tells of its result."""

    key: str | None = None
    """The only `group_by` of its last stage, which Malloy takes for the primary key."""
    timezone: str | None = None
    view: str | None = None
    """Set if its last stage is a view's name."""
    columns: tuple[str, ...] | None = None
    """Set if its last stage names all its columns. There may be more names than columns."""


class Shape(Struct, frozen=True):
    """What the text of a source or query tells of its rows."""

    kind: Literal["name", "table", "computed"]
    base: Span
    """Where the file says what the rows are, before any `extend`."""
    result: Stage
    views: dict[str, Stage]
    sql: str | None = None
    """Set if its rows are a SQL block's."""


def shape_of(node: Node, workspace: Workspace) -> Shape:
    """Return the shape of a source or query."""
    item, text = node.definition, workspace.text(node.file)
    if item.sql:
        return Shape("computed", item.body, Stage(), {}, text[slice(*item.body)])
    keyword = f"{item.kind}: "
    code = keyword + text[slice(*item.body)]
    shape = cache.recall(f"shape {code}", Shape)
    if shape is None:
        shape = msgspec.convert(call_once("shape", code), Shape)
        cache.remember(f"shape {code}", shape)
    shift = item.body[0] - len(keyword)
    return replace(shape, base=(shape.base[0] + shift, shape.base[1] + shift))


def last_stage(node: Node, workspace: Workspace) -> tuple[Stage, list[Shape]]:
    """Return a definition's last stage, and the shapes of it and of all that it starts from."""
    chain = in_order([node], lambda each: [each.start] if each.start else [])
    shapes = [shape_of(each, workspace) for each in chain][::-1]
    last = shapes[0].result
    views = (shape.views[last.view] for shape in shapes if last.view and last.view in shape.views)
    return next(views, last), shapes


def stored_select(relation: str) -> str:
    """Return the statement that the catalog is asked to describe for a stored definition."""
    return f"SELECT * FROM {relation} AS kept"


def _relation(stored: Stored, read: TableRead) -> str | None:
    with suppress(MissingTableError):
        return stored.get(read)
    return None


@dataclass(kw_only=True)
class _PartialProgram(Program):
    """Knows a stored definition by its table alone, since what it is computed from is not there."""

    def _needs(self, step: Step) -> Iterable[Step]:
        node, use = step
        if not use.computes and node.definition.kind == "query":
            return []
        return [next_step(step, reference, self.stored) for reference in node.definition.references]

    def _add_stored(self, node: Node, use: Use) -> None:
        if node.definition.kind == "source":
            self._add_definition(node, use)
        else:
            body = f"source: {quote_name(node.name)} is {self._stored_source(node, use)}"
            self._unit((node, use), node.name, {}, body)

    def _stored_source(self, node: Node, use: Use) -> str:
        select = stored_select(self._token("stored", node))
        last, shapes = last_stage(node, self.workspace)
        zones = (stage.timezone for stage in (last, *(shape.result for shape in shapes)))
        key, zone = last.key, use is Use.PIPED and next(filter(None, zones), None)
        extension = f"primary_key: {quote_name(key)} " if key else ""
        extension += f"timezone: {zone!r} " if zone else ""
        return f'{quote_name(node.connection or "")}.sql("{select}") extend {{ {extension}}}'

    def _mark_reads(
        self, step: Step, text: str, edits: list[Edit]
    ) -> tuple[tuple[str, str, str], ...]:
        (node, use), tables = step, super()._mark_reads(step, text, edits)
        if use is Use.STORED:
            begin, end = shape_of(node, self.workspace).base
            lines = "\n" * text.count("\n", begin, end)
            edits[:] = [edit for edit in edits if not begin <= edit[0] < end]
            edits.append((begin, end, self._stored_source(node, Use.STORED) + lines))
        return tables

    def _unit(
        self, step: Step, name: str, imports: dict[str, Step], body: str, **options: Any
    ) -> None:
        node, use = step
        relations = [_relation(self.stored, read) for read in node.definition.tables]
        if not use.computes:
            relations.append(self.stored[node])
            options["relation"] = self._token("stored", node)
            options["connections"] = [node.connection or "", *options.get("connections", ())]
        # A unit that is compiled against other columns is another unit.
        super()._unit(step, name, imports, f"{body}\n// {cache.digest(relations)}", **options)


class _FaultsError(Exception):
    """The bridge's problems with a unit, before they are placed in the user's file."""


class _PartialTranslator(Translator):
    """Leaves out of each unit what lacks a column or a table, and remembers why."""

    def __init__(self, isolate: Isolate, amending: bool) -> None:
        super().__init__(isolate, amending)
        self._broken: dict[str, MissingInputError] = {}
        self._left_out: dict[str, dict[str, MissingInputError]] = {}
        """By unit, why each name is missing from it, or from a unit beneath it."""

    def _define(
        self, program: Program, unit: Unit, models: dict[str, Translated], describe: Describe
    ) -> Translated:
        causes = self._left_out[unit.url] = {}
        for url in unit.imports:
            causes.update(self._left_out[url])
        text = unit.text
        for line in _IMPORT.finditer(unit.text):
            if line[2] in self._broken:
                causes[line[1]], text = self._broken[line[2]], text.replace(line[0], "")
        imports = tuple(url for url in unit.imports if url not in self._broken)
        while True:
            try:
                pruned = replace(unit, text=text, imports=imports)
                return super()._define(program, pruned, models, describe)
            except _FaultsError as error:
                faults, remedy = error.args
            missing = [fault for fault in faults if _is_missing(fault)]
            if not missing:
                shown = faults[:MAX_PROBLEMS]
                raise ModelError(problem_of(program, unit, fault, remedy) for fault in shown)
            # Without its schema, every field of a table is unknown too, which tells nothing more.
            missing.sort(key=lambda fault: fault["code"] not in NO_SCHEMA)
            places = [
                (f["line"], f["column"]) if f["unit"] == unit.url else (0, 0) for f in missing
            ]
            reply = call_once("prune", text, places)
            names, found = reply["names"], [self._cause(program, unit, f, causes) for f in missing]
            # What cannot be left out may only lack what can, whose cause the next round knows.
            if names[0] is None and (missing[0]["code"] in NO_SCHEMA or not any(names)):
                self._broken[unit.url] = found[0]
                return Translated(0, {}, set())
            for name, cause in reversed(list(zip(names, found, strict=True))):
                if name is not None:
                    causes[name or f"key of {unit.name}"] = cause
            text = reply["text"]

    def _cause(
        self, program: Program, unit: Unit, fault: Fault, causes: dict[str, MissingInputError]
    ) -> MissingInputError:
        problem, column = problem_of(program, unit, fault, None), None
        names: list[str] = []
        if fault["code"] == _NO_KEY:
            words = re.findall(r"\w+", unit.text.split("\n")[fault["line"] - 1])
            names = [f"key of {word}" for word in words]
            names += [name for name in causes if name.startswith("key of ")]
        elif fault["code"] not in NO_SCHEMA and (named := _QUOTED.search(fault["message"])):
            names = named[named.lastindex or 0].split(".")
            column = names[-1]
        known = next((causes[name] for name in names if name in causes), None)
        return known or MissingInputError([problem], column)

    def _failure(
        self, program: Program, unit: Unit, method: str, faults: list[Fault], remedy: Remedy | None
    ) -> Exception:
        if method in ("define", "answer"):
            return _FaultsError(faults, remedy)
        # Malloy looks for the join in `join.count()` only as it writes the SQL.
        named = re.fullmatch("Field '(.+)' not found.", faults[0]["message"])
        cause = self._left_out[unit.url].get(named[1]) if named else None
        return cause or super()._failure(program, unit, method, faults, remedy)

    def _call(
        self, program: Program, unit: Unit, *arguments: Any, **options: Any
    ) -> dict[str, Any]:
        if unit.url in self._broken:
            raise self._broken[unit.url]
        return super()._call(program, unit, *arguments, **options)


def _is_missing(fault: Fault) -> bool:
    code = fault.get("code") or ""
    lacks = code.endswith("not-found") or code in (*NO_SCHEMA, _NO_KEY)
    return lacks and code not in _NEVER_MISSING and "line" in fault


class PartialCompiler(Compiler):
    """A compiler for rows that stand in for tables.

    `Stored` gives each table's stand-in a name that changes with its columns, and raises
    `MissingTableError` for a table that has none. The catalog describes those names.
    """

    program_type = _PartialProgram
    translator_type = _PartialTranslator
