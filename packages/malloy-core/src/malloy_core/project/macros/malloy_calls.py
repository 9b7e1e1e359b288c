"""Expands the macros in Malloy: in SQL blocks, and as `name!type(…)`."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from malloy_core.errors import line_at
from malloy_core.project.graph import Edit, edited
from malloy_core.project.macros.calls import CallError, expand, refusal, require_arguments
from malloy_core.project.macros.captures import RefusedError
from malloy_core.project.macros.definitions import SELECT
from malloy_core.project.macros.templates import STAND_IN, Template
from malloy_core.project.manifest import EXPANDED_CALL, Definition, Span
from malloy_core.project.notebook import malloy_in
from malloy_core.project.parser import read_in_block
from malloy_core.project.sql_blocks import tables_in
from malloy_core.v8 import call_once

_EMBEDDED = re.compile(r"\(SELECT 'embedded (\d+)'\)")
_FIELD = re.compile(r"(?:[^\W\d]\w*|`[^`.}\\]+`)(?:\.(?:[^\W\d]\w*|`[^`.}\\]+`))*")
_LITERAL = re.compile(r"-?\d+(\.\d+)?|true|false|null|'[^'\\$]*'|\"[^'\"\\$]*\"", re.IGNORECASE)
_SQL_TYPES = ("number", "string", "boolean", "date", "timestamp")
_SQL_FUNCTIONS = "##! experimental.sql_functions\n"


class _Site(Struct, frozen=True):
    """A SQL block's text with its quotes, or a whole `name!type(…)`."""

    span: Span
    parts: tuple[Span, ...]
    """The Malloy in it: each `%{ … }`, or each argument."""
    connection: str = ""
    name: str = ""
    type: str = ""
    sql: str | None = None
    """The value of a short string, if that is the block, or the SQL of an expanded call."""


_Rewrite = Callable[[_Site, list[str]], str | None]
"""Given the new text of a site's parts, returns its own, or None to keep that."""


def expand_malloy(file: str, text: str, templates: Mapping[str, Template]) -> str:
    """Return a model or notebook with its calls expanded, and as many lines. Raises `CallError`."""

    def rewrite(site: _Site, parts: list[str]) -> str | None:
        if not site.name:
            return _block(text, site, parts, templates)
        if (template := templates.get(site.name.casefold())) is None:
            return None
        try:
            sql = _string(_for_malloy(template, len(parts)))
        except RefusedError as error:
            raise refusal(template.macro, error, site.span[0]) from None
        call = edited(text, _with(site, parts), site.span)
        return f"{EXPANDED_CALL}{call[call.index('!') : -1]}{', ' * _lacks_comma(text, site)}{sql})"

    return _rewritten(file, text, rewrite)


def with_reads(file: str, text: str, items: Sequence[Definition]) -> tuple[Definition, ...]:
    """Return the definitions of an expanded text, with the tables in their `name!type(…)`."""
    calls = (
        [s for s in _sites(file, text) if s.name == EXPANDED_CALL] if EXPANDED_CALL in text else []
    )

    def completed(item: Definition) -> Definition:
        for site in calls if item.kind != "view" else ():
            if item.body[0] <= site.span[0] < item.body[1]:
                line, sql = line_at(text, site.span[0]), site.sql or ""
                reads, complete = tables_in(SELECT + sql, "")
                # Each character's place in the file, which has the SQL as a string.
                sizes = (len(_string(character)) - 2 for character in sql)
                offsets = [0] * len(SELECT) + [*accumulate(sizes, initial=site.parts[-1][0] + 1)]
                block = {"connection": "", "line": line, "offsets": offsets}
                tables = (*item.tables, *(read_in_block(read, block) for read in reads))
                unread = item.unread_sql if complete else (*item.unread_sql, line)
                item = replace(item, tables=tables, unread_sql=unread)
        return item

    return tuple(map(completed, items))


def for_other_tools(file: str, text: str) -> str:
    """Return expanded Malloy with `sql_number(…)` and the like, which every tool for Malloy knows.

    Raises `CallError`.
    """

    def rewrite(site: _Site, parts: list[str]) -> str | None:
        if site.name != EXPANDED_CALL or site.sql is None:
            return None
        if site.type not in _SQL_TYPES or "${" in site.sql:
            raise CallError(
                "Malloy's own tools cannot be given this call of a macro. It needs one of the "
                f"types {', '.join(_SQL_TYPES)}, and a body without ${{.",
                site.span[0],
            )
        values = [_in_sql(part, site) for part in parts[:-1]]
        sql = STAND_IN.sub(lambda found: values[int(found[1])], site.sql)
        return f"sql_{site.type}({_string(sql)})" + "\n" * text.count("\n", *site.span)

    if (new := _rewritten(file, text, rewrite)) == text:
        return text
    start = len(text) - len(malloy_in(file, text).lstrip("; \n"))
    return new[:start] + _SQL_FUNCTIONS + new[start:]


def _sites(file: str, text: str) -> list[_Site]:
    # The parser reports what is wrong with a text that has no sites.
    found = call_once("macroSites", malloy_in(file, text)).get("sites", ())
    return msgspec.convert(found, list[_Site])


def _rewritten(file: str, text: str, rewrite: _Rewrite) -> str:
    waiting = _sites(file, text)[::-1]

    def within(span: Span) -> str:
        edits: list[Edit] = []
        while waiting and waiting[-1].span[0] < span[1]:
            site = waiting.pop()
            parts = [within(part) for part in site.parts]
            new = rewrite(site, parts)
            edits += _with(site, parts) if new is None else [(*site.span, new)]
        return edited(text, edits, span)

    return within((0, len(text)))


def _with(site: _Site, parts: Sequence[str]) -> Iterator[Edit]:
    return ((*span, part) for span, part in zip(site.parts, parts, strict=True))


def _lacks_comma(text: str, site: _Site) -> bool:
    return bool(site.parts) and not text[site.parts[-1][1] : site.span[1]].lstrip().startswith(",")


def _block(
    text: str, site: _Site, parts: Sequence[str], templates: Mapping[str, Template]
) -> str | None:
    def restored(sql: str) -> str:
        return _EMBEDDED.sub(lambda found: parts[int(found[1])], sql) if parts else sql

    start, end = site.span
    stand_ins = _with(site, [f"(SELECT 'embedded {number}')" for number in range(len(parts))])
    sql = edited(text, stand_ins, (start + 3, end - 3)) if site.sql is None else site.sql
    try:
        new = expand(sql, templates, site.connection)
    except CallError as error:
        offset = start + 3 + len(restored(sql[: error.offset])) if site.sql is None else start
        raise CallError(str(error), min(offset, end)) from None
    if new == sql or site.sql is not None:
        return None if new == sql else _string(new)
    if delimiter := next((each for each in ("%{", '"""') if each in new), None):
        message = f"A macro here has {delimiter} in it, which a SQL block cannot. Split that text."
        raise CallError(message, start)
    return f'"""{restored(new)}"""'


def _for_malloy(template: Template, arguments: int) -> str:
    """Return a body with its stand-ins, and with no alias that Malloy's SQL may have."""
    require_arguments(template.macro, arguments)
    slots = template.slots.values()
    if template.macro.is_table or any(slot.role != "expression" for slot in slots):
        raise RefusedError("takes or returns a table, or takes a column's name. Use a SQL block.")
    values = {slot: f"_parameter_{slot.parameter}_" for slot in slots}
    every_name = {word.name for word in template.words}
    return template.filled(values, template.new_names(every_name))


def _in_sql(argument: str, site: _Site) -> str:
    if _LITERAL.fullmatch(argument):
        return f"'{argument[1:-1]}'" if argument[0] in "'\"" else f"({argument})"
    if _FIELD.fullmatch(argument):
        return "(${" + argument.replace("`", "") + "})"
    raise CallError(
        "Malloy's own tools can pass a macro only fields and plain values. Define the argument "
        f"{argument} as a dimension or a measure, and pass its name.",
        site.span[0],
    )


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
