"""A project's file, with its macros expanded."""

from collections.abc import Mapping
from functools import lru_cache

from malloy_core.errors import error_at
from malloy_core.project.macros.calls import CallError, expand
from malloy_core.project.macros.library import templates_in
from malloy_core.project.macros.malloy_calls import expand_malloy
from malloy_core.project.macros.templates import Template
from malloy_core.project.sql_headers import header_of, is_sql


def templates_of(macro_files: Mapping[str, str]) -> Mapping[str, Template]:
    return _templates(tuple(macro_files.items()))


def expand_file(file: str, text: str, macro_files: Mapping[str, str]) -> str:
    """Return a text with as many lines, and no call of a macro."""
    templates = templates_of(macro_files)
    try:
        if not is_sql(file):
            return expand_malloy(file, text, templates)
        # The model's parser blanks the header too, so both share one tree if nothing is expanded.
        end = header.end if (header := header_of(text)) else 0
        return text[:end] + expand(" " * end + text[end:], templates)[end:]
    except CallError as error:
        raise error_at(file, text, error.offset, str(error)) from None


@lru_cache(4)
def _templates(files: tuple[tuple[str, str], ...]) -> Mapping[str, Template]:
    return templates_in(dict(files))
