"""Turns the tags `assert` and `assert_empty` into SQL."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace
from sqlglot import exp

from malloy_core.errors import ModelError, error_on_line, line_at, suggestion
from malloy_core.project.macros.calls import CallError, expand
from malloy_core.project.macros.definitions import SELECT, expression_of
from malloy_core.project.macros.files import templates_of
from malloy_core.project.macros.templates import Template
from malloy_core.project.macros.words import Sql, closing, one_line, read_sql, start_of
from malloy_core.project.manifest import CHECKED, Assertion, Definition, Options
from malloy_core.project.sql_blocks import dialects_for
from malloy_core.project.sql_models import sql_definition
from malloy_core.redaction import redact

_ROWS = f"SELECT * FROM {CHECKED} AS checked WHERE NOT ("


def assertions_of(
    file: str, text: str, item: Definition, macro_files: Mapping[str, str]
) -> Iterator[Assertion]:
    """Yield what a definition's tags assert, with the macros in that expanded."""
    tags, templates = item.options, templates_of(macro_files)
    connection = tags.connection or next(iter(item.connections), "")
    for name, written in (*tags.assert_.items(), *tags.assert_empty.items()):
        line, is_call = _line_of(name, text, item), name in tags.assert_empty
        try:
            given = read_sql(SELECT + written, dialects_for(connection), templates)
            sql = _call(given, templates) if is_call else f"{_ROWS}{_condition(given)})"
            sql = expand(sql, templates, connection)
            if redact(sql) != sql:
                raise CallError("It has credentials in it. Read that in a model of its own.", 0)
            found = None if is_call else _on_one_row(name, sql, connection)
            yield found or Assertion(
                name, sql, query=_query(file, item, name, line, sql, connection)
            )
        except (CallError, ModelError) as error:
            cause = error.problems[0].message if isinstance(error, ModelError) else error
            tag = "assert_empty" if is_call else "assert"
            raise error_on_line(file, text, line, f'In {tag} "{name}": {cause}') from None


def _line_of(name: str, text: str, item: Definition) -> int:
    """Return the line of the nearest tag above a definition that gives this name."""
    tag = re.compile(rf"[\s{{,.`]{re.escape(name)}`?\s*=")
    end = text.find("\n", item.body[0])
    found = [each.start() + 1 for each in tag.finditer(text, 0, item.body[0] if item.sql else end)]
    return line_at(text, found[-1]) if found else item.line


def _condition(given: Sql | None) -> str:
    if given is None or not expression_of(given.tree):
        raise CallError("This cannot be parsed as one SQL condition, such as amount >= 0.", 0)
    return one_line(word for word in given.words[1:] if word.text != ";")


def _call(given: Sql | None, templates: Mapping[str, Template]) -> str:
    words = [word for word in (given.words[1:] if given else ()) if word.text != ";"]
    found = len(words) > 2 and words[1].text == "(" and closing(words, 1)
    if not found or found[0] != len(words) - 1:
        raise CallError("This is not one call of a macro, such as orphans(user_id, users, id).", 0)
    if (template := templates.get(words[0].name)) is None:
        hint = suggestion(words[0].name, templates) or (
            " Define it in a .sql file that opens with `-- #(dagster) macros`."
        )
        raise CallError(f'There is no macro "{words[0].text}".{hint}', 0)
    macro, rest = template.macro, [one_line(words[at] for at in each) for each in found[1]]
    roles = {slot.role for slot in template.slots.values() if slot.parameter == 0}
    if not macro.is_table or roles != {"table"}:
        fault = "must be AS TABLE, and read its first parameter as a table"
    elif len(rest) != (wanted := len(macro.parameters) - 1):
        fault = f"is given the checked table and {len(rest)} more, and takes {wanted} more"
    else:
        return f"SELECT * FROM {macro.name}({', '.join([CHECKED, *rest])}) AS failing"
    raise CallError(f"{macro.signature}, at {macro.place}, {fault}.", 0)


def _on_one_row(name: str, rows: str, connection: str) -> Assertion | None:
    """Return a condition that can share a scan, or None if it needs a statement of its own."""
    sql = rows[len(_ROWS) : -1]
    read = read_sql(SELECT + sql, dialects_for(connection))
    if read is None or (tree := expression_of(read.tree)) is None:
        return None
    own = list(tree.walk(prune=lambda node: isinstance(node, exp.Query)))
    if any(isinstance(node, exp.AggFunc | exp.Window) for node in own):
        raise CallError("A condition sees one row, and this one sees many. Use assert_empty.", 0)
    if any(isinstance(node, exp.Columns) for node in own):
        raise CallError("COLUMNS(…) makes many conditions of one. Name each column.", 0)
    firsts = [node.parts[0] for node in own if isinstance(node, exp.Column)]
    if tree.find(exp.Query) or any(each.name.casefold() == "checked" for each in firsts):
        return None
    starts, shift = set(map(start_of, firsts)), len(SELECT)
    columns = ((w.start - shift, w.end - shift) for w in read.words if w.start in starts)
    return Assertion(name, sql, tuple(columns))


def _query(
    file: str, item: Definition, name: str, line: int, sql: str, connection: str
) -> Definition:
    tags = item.options
    options = Options(
        check=True, blocking=tags.blocking, severity=tags.severity, connection=connection or None
    )
    query = sql_definition(file, f"{name} of {item.name}", sql, options)
    if query.references:
        raise CallError(f"It cannot use ${query.references[0].name}. Write a check query.", 0)
    tables = tuple(replace(read, line=line) for read in query.tables)
    unread = (line,) * len(query.unread_sql)
    return replace(query, kind="run", line=line, tables=tables, unread_sql=unread)
