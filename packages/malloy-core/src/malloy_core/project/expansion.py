"""Parses a file with its macros expanded. Only a file that names one, or asserts, needs sqlglot.

An entry's spans count in the expanded text, which `Project.read` gives too. So a macro's tables,
and an edit to it, belong to each definition that calls it.
"""

import re
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from malloy_core import cache
from malloy_core.errors import ModelError, Problem
from malloy_core.project.manifest import EXPANDED_CALL, Definition, ModelFile
from malloy_core.project.sql_headers import is_sql
from malloy_core.redaction import redact

HOLDS_SQL = re.compile(r"\bsql\s*\(|[\w`]\s*!\s*\w*\s*\(|\bassert(_empty)?\b", re.IGNORECASE)
"""Matches any Malloy that has a place for a macro."""


def expanded(file: str, text: str, macro_files: Mapping[str, str]) -> str:
    """Return a text with as many lines, and no call of the macros in these files."""
    if not macro_files or file in macro_files:
        return text
    # The manifest does not hold it, since a macro may have credentials.
    key = f"expanded {cache.digest(file, text, macro_files)}"
    if (found := cache.recall(key, str)) is None:
        from malloy_core.project.macros.files import expand_file

        cache.remember(key, found := expand_file(file, text, macro_files))
    return found


def portable(file: str, text: str, origin: str = "") -> str:
    """Return expanded Malloy as Malloy's own tools take it. Errors give the line in `origin`."""
    if EXPANDED_CALL not in text:
        return text
    from malloy_core.project.macros.calls import CallError
    from malloy_core.project.macros.malloy_calls import for_other_tools

    try:
        return for_other_tools(file, text)
    except CallError as error:
        before, found, _ = origin.partition(text[error.offset :].partition('"')[0])
        line = before.count("\n") + 1 if found else 0
        raise ModelError([Problem(str(error), file, line)]) from None


def parse_expanded(
    file: str, text: str, macro_files: Mapping[str, str], parse: Callable[[str, str], ModelFile]
) -> ModelFile:
    """Return a file's entry. For a file of macros, raise what is wrong with any macro."""
    if file in macro_files:
        from malloy_core.project.macros.files import templates_of

        templates_of(macro_files)
    code = expanded(file, text, macro_files)
    entry = parse(file, code)
    items = entry.definitions
    if code != text:
        items = tuple(_with_written(item, text, code) for item in items)
    if code != text and not is_sql(file):
        from malloy_core.project.macros.malloy_calls import with_reads

        items = with_reads(file, code, items)
    if any(item.options.assert_ or item.options.assert_empty for item in items):
        from malloy_core.project.macros.assertions import assertions_of

        items = tuple(
            replace(item, assertions=tuple(assertions_of(file, code, item, macro_files)))
            for item in items
        )
    return replace(entry, digest=cache.digest(text), definitions=items, macros=tuple(macro_files))


def _with_written(item: Definition, text: str, code: str) -> Definition:
    """Keep the lines of a definition that calls a macro as they are written, for people to read."""
    start = 0 if item.sql else item.head[0] if item.head[1] else item.body[0]
    lines = slice(code.count("\n", 0, start), code.count("\n", 0, item.body[1]) + 1)
    written, expansion = (each.split("\n")[lines] for each in (text, code))
    return item if written == expansion else replace(item, written=redact("\n".join(written)))
