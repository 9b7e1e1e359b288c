"""A query that a caller writes, and no file holds, as a definition that compiles like any other."""

from collections.abc import Callable, Mapping
from datetime import date, datetime
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from malloy_core import cache
from malloy_core.errors import ConfigError, ModelError, Problem, suggestion
from malloy_core.project.expansion import HOLDS_SQL
from malloy_core.project.files import MAX_FILE_BYTES
from malloy_core.project.graph import Node
from malloy_core.project.loader import Project
from malloy_core.project.manifest import Definition, ModelFile, Reference
from malloy_core.project.sql_habits import sql_advice
from malloy_core.project.sql_headers import macro_names
from malloy_core.project.written import QUERY_FILE, RUN, Written

_GIVENS_FLAG = "experimental.givens"
_NAMED = ("source", "query", "given", "type")
_GIVEN_TYPES: Mapping[type, str] = {
    bool: "boolean",
    str: "string",
    **dict.fromkeys((int, float, Decimal), "number"),
    datetime: "timestamp",
    date: "date",
}


class Question(Struct, frozen=True):
    """A caller's text, parsed."""

    written: Written
    entry: ModelFile

    @property
    def start(self) -> Reference | None:
        """The first name of the project's that the text starts something from."""
        own: set[str] = set()
        for item in self.entry.definitions:
            for reference in item.references:
                if reference.starts and reference.name not in own:
                    return reference
            own.add(item.name)
        return None

    def error(self, message: str, line: int = 0, column: int = 0) -> ModelError:
        return ModelError([self.written.placed(Problem(message, QUERY_FILE, line, column))])


def clean_text(text: object) -> str:
    """Return a query with no BOM and plain line ends, or refuse what cannot be one."""
    if not isinstance(text, str):
        raise ConfigError(f"A query is a name or Malloy text, and not a {type(text).__name__}.")
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(f"The query is longer than {MAX_FILE_BYTES // 2**20} MB. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConfigError("The query is not valid Unicode. Write it in UTF-8.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_question(typed: str, code: str | None = None) -> Question:
    """Parse a query, with or without `run:`. `code` stands in for it, and has the same length."""
    code = typed if code is None else code
    key = cache.digest("question", typed, code)
    if known := cache.recall(key, Question, ad_hoc=True):
        return known
    from malloy_core.project.parser import parse_file
    from malloy_core.v8 import call_once

    # A text that cannot be split into tokens gets the parser's error.
    start = call_once("expressionStart", code).get("start")
    written = Written(typed, code if start is None else code[:start] + RUN + code[start:], start)
    try:
        question = Question(written, parse_file(QUERY_FILE, written.code))
    except ModelError as error:
        raise ModelError(_advised(written.placed(p), written) for p in error.problems) from None
    cache.remember(key, question, ad_hoc=True)
    return question


def _advised(problem: Problem, written: Written) -> Problem:
    """The parser cannot say that a text has a query too many, or one that lacks its `run:`."""
    from malloy_core.v8 import call_once

    lines = written.typed.split("\n")[: problem.line]
    if not (lines and problem.column) or sql_advice(lines[-1], problem.column):
        return problem
    if written.inserted is None:
        lacks_run = "run:" not in written.typed.lower()
        advice = "After definitions, start the query with run:." * lacks_run
    else:
        before = "\n".join([*lines[:-1], lines[-1][: problem.column - 1]])[written.inserted :]
        is_whole = not call_once("outline", RUN + before)["problems"]
        advice = "A query ends before this. Ask one at a time." * is_whole
    message = f"{problem.message.rstrip('.')}. {advice}"
    return replace(problem, message=message) if advice else problem


def link_question(
    question: Question, project: Project, known: Mapping[str, Node], givens: Mapping[str, object]
) -> Node:
    """Return the one query of a text, with its names resolved.

    A name means the text's own definition or import; or else what it does in `known`; or else the
    project's one definition of that name. A given that nothing declares takes its value's type.
    """
    question = _with_macros(question, project)
    names = _imported(question, project)
    flags = dict.fromkeys(question.entry.flags)

    def find(reference: Reference) -> Node:
        name = reference.name
        is_given = question.written.code.startswith("$", reference.span[0])
        if node := names.get(name) or known.get(name):
            return node
        if is_given and name in givens and not definitions_named(project, name):
            return names.setdefault(name, _implied_given(question, reference, givens[name]))
        return _only_definition(question, project, reference, is_given)

    nodes = []
    for item in question.entry.definitions:
        links = {reference.name: find(reference) for reference in item.references}
        for node in links.values():
            file_flags = () if node.written else project.manifest.files[node.file].flags
            flags |= dict.fromkeys(file_flags)
        if "given" in (item.kind, *(node.definition.kind for node in links.values())):
            flags[_GIVENS_FLAG] = None
        nodes.append(Node(QUERY_FILE, item, links, written=question.written.under(flags)))
        if item.kind in _NAMED and names.setdefault(item.name, nodes[-1]) is not nodes[-1]:
            message = f'"{item.name}" is defined twice. Rename one.'
            raise question.error(message, item.line, item.column)
    return _only_query(question, nodes)


def definitions_named(project: Project, name: str) -> list[Node]:
    """Return the sources, queries, givens and types that the project's files define by a name."""
    found = (module.names.get(name) for module in project.modules.values())
    return malloy_first([*dict.fromkeys(node for node in found if node and node.name == name)])


def malloy_first(nodes: list[Node]) -> list[Node]:
    """Leave out a SQL model if Malloy has its name, as the source on its table often does."""
    return [node for node in nodes if not node.definition.sql] or nodes


def _only_definition(
    question: Question, project: Project, reference: Reference, is_given: bool
) -> Node:
    name, found = reference.name, definitions_named(project, reference.name)
    if len(found) == 1:
        return found[0]
    if found:
        places = " and ".join(node.place for node in found)
        fault = (
            f"is defined at {places}. Say which, by starting with: "
            f'import {{ {name} }} from "{found[0].file}"; run: …'
        )
    elif is_given:
        fault = "is not a given of the models, and has no value. Give it one."
    else:
        known = (node.name for node in project.nodes() if node.definition.kind in _NAMED)
        hint = suggestion(name, known) or " `dagster-malloy describe` lists the sources."
        fault = f"is not defined.{hint}"
    raise question.error(f'"{name}" {fault}', reference.line, reference.column)


def _with_macros(question: Question, project: Project) -> Question:
    code = question.written.code
    files = project.macro_files() if HOLDS_SQL.search(code) else {}
    if not any(name in code.casefold() for name in macro_names(files)):
        return question
    key = cache.digest("question", question.written, files)
    if known := cache.recall(key, Question, ad_hoc=True):
        return known
    from malloy_core.project.macros.files import expand_file
    from malloy_core.project.macros.malloy_calls import with_reads
    from malloy_core.project.parser import parse_file

    try:
        entry = parse_file(QUERY_FILE, code := expand_file(QUERY_FILE, code, files))
    except ModelError as error:
        raise ModelError(map(question.written.placed, error.problems)) from None
    entry = replace(entry, definitions=with_reads(QUERY_FILE, code, entry.definitions))
    cache.remember(key, found := Question(replace(question.written, code=code), entry), ad_hoc=True)
    return found


def _imported(question: Question, project: Project) -> dict[str, Node]:
    names: dict[str, Node] = {}
    for item in question.entry.imports:
        file = project.scope.resolve_import(QUERY_FILE, item.url) or ""
        if file not in project.modules:
            hint = suggestion(item.url, project.modules)
            message = f'Cannot import "{item.url}": it is not one of the loaded files.{hint}'
            raise question.error(message, item.line)
        exports = project.modules[file].exports
        for local, remote in item.names or [(name, name) for name in exports]:
            if remote not in exports:
                message = f'"{item.url}" does not export "{remote}".{suggestion(remote, exports)}'
                raise question.error(message, item.line)
            if (first := names.setdefault(local, exports[remote])) is not exports[remote]:
                places = f"{first.place} and {exports[remote].place}"
                raise question.error(f'"{local}" is defined at {places}. Import one.', item.line)
    return names


def _implied_given(question: Question, reference: Reference, value: object) -> Node:
    def type_of(each: object) -> str | None:
        return next((name for kind, name in _GIVEN_TYPES.items() if isinstance(each, kind)), None)

    items = value if isinstance(value, list | tuple) else [value]
    kinds = set(map(type_of, items))
    if len(kinds) != 1 or None in kinds:
        raise question.error(
            f'The value of the given "{reference.name}" does not show its type. Declare it, by '
            f"starting with: given: {reference.name} :: TYPE; run: …",
            reference.line,
            reference.column,
        )
    brackets = "[]" * (items is value)
    declared = parse_question(f"given: `{reference.name}` :: {kinds.pop()}{brackets}")
    [item] = declared.entry.definitions
    return Node(QUERY_FILE, item, {}, written=declared.written.under([_GIVENS_FLAG]))


def _only_query(question: Question, nodes: list[Node]) -> Node:
    def those(is_wanted: Callable[[Definition], bool]) -> list[Node]:
        return [node for node in nodes if is_wanted(node.definition)]

    found = those(lambda item: item.kind == "run") or those(lambda item: item.kind == "query")
    if not found:
        raise question.error(
            "There is no query in this text. Write one, such as orders -> { select: * }, and after "
            "any definitions start it with run:."
        )
    if found[1:]:
        second = found[1].definition
        message = "This is a second query. Ask one at a time, and start only that one with run:."
        raise question.error(message, second.line, second.column)
    return found[0]
