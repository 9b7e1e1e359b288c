"""The tags in a .sql file's header, in Malloy's syntax."""

from typing import Any

from malloy_core.errors import error_on_line, line_at
from malloy_core.project.plain_tags import plain_tags
from malloy_core.project.sql_headers import Header, header_of
from malloy_core.project.tag_values import TagError, read_tags
from malloy_core.v8 import call_once

_OF_ONE_MODEL = ("table", "check_on", "descriptions")


def tags_in(file: str, text: str, header: Header) -> dict[str, Any]:
    """Return a header's tags, with their values as `Options` takes them."""
    notes = [(line, note) for line, note in header.tags if note.strip() != "#(dagster)"]
    for line, note in notes:
        if note.startswith("##"):
            message = "Write this tag as #(dagster). For a folder's, write #(dagster) defaults."
            raise error_on_line(file, text, line, message)
    if (tags := plain_tags(note for _, note in notes)) is None:
        outline = call_once("outline", "\n".join([*(note for _, note in notes), "query: q is s"]))
        for problem in outline["problems"]:
            line = notes[min(problem.get("line", 1), len(notes)) - 1][0]
            raise error_on_line(file, text, line, problem["message"])
        tags = outline["definitions"][0]["tags"]
    values: dict[str, Any] = {}
    for name, value in tags.items():
        try:
            values |= read_tags({name: value})
        except TagError as error:
            line = next((line for line, note in notes if name in note), notes[0][0])
            raise error_on_line(file, text, line, str(error)) from None
    return values


def defaults_in(file: str, text: str) -> dict[str, Any]:
    """Return the tags of a file that is tagged `defaults`."""
    header = header_of(text)
    assert header is not None
    if text[header.end :].strip("; \n"):
        message = "A file of defaults holds only comments. Move this SQL to a file of its own."
        raise error_on_line(file, text, line_at(text, header.end), message)
    tags = tags_in(file, text, header)
    if name := next((name for name in _OF_ONE_MODEL if name in tags), None):
        message = f'"{name.replace("_on", "=NAME")}" cannot be a default. Put it on its model.'
        raise error_on_line(file, text, header.tags[0][0], message)
    return tags
