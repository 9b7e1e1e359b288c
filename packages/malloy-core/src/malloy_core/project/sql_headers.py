"""The opening comments of a .sql file, which say whether it is part of the project, and as what."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct

_COMMENTS = re.compile(r"(?:\s+|(?:--|#).*|/\*[\s\S]*?\*/)*")
"""`#` starts a comment in BigQuery. Elsewhere it does no harm, since a header is never sent."""
_MARGIN = re.compile(r"\s*(?:--+|/?\*+)?\s*")
MEANT_FOR_DAGSTER = re.compile(r"##?\s*[(\[<{]\s*dagster\b", re.IGNORECASE)
_ROLE = re.compile(r"#\(dagster\)\s+(defaults|macros)(?!\S)")
_DOC = re.compile(r'#(?:"|\(doc\))(?:\s|$)')
_MACRO_NAME = re.compile(r"\bmacro\b(?=(?:\s|--.*\n|/\*(?:[^*]|\*(?!/))*\*/)+(\w+)\s*[(/-])")
_HEAD_BYTES = 2**18


class Header(Struct, frozen=True):
    role: Literal["model", "defaults", "macros"]
    tags: tuple[tuple[int, str], ...]
    """Each `#(dagster)` line, with its number, and without the word that gives the role."""
    doc: str
    end: int
    """Where the SQL starts."""


def is_sql(file: str) -> bool:
    return file[-4:].lower() == ".sql"


def model_name(file: str) -> str:
    """Return the name of the model in a .sql file."""
    return file.rpartition("/")[2][:-4]


def header_of(text: str) -> Header | None:
    """Return a file's header, or None if its opening comments have no `#(dagster)` line."""
    opening = _COMMENTS.match(text)
    assert opening is not None
    role, tags, docs = "model", [], []
    for number, line in enumerate(opening[0].split("\n"), 1):
        note = _MARGIN.sub("", line, count=1).rstrip().removesuffix("*/")
        if named := _ROLE.match(note):
            role, note = named[1], f"#(dagster){note[named.end() :]}"
        if MEANT_FOR_DAGSTER.match(note):
            tags.append((number, note))
        elif prefix := _DOC.match(note):
            docs.append(note[prefix.end() :].rstrip())
    if not tags:
        return None
    return Header(role, tuple(tags), "\n".join(docs).strip(), opening.end())  # type: ignore[arg-type]


def macro_names(macro_files: Mapping[str, str]) -> set[str]:
    """Return their names in lower case, and perhaps some words of comments, without sqlglot."""
    return set(_MACRO_NAME.findall("\n".join(macro_files.values()).casefold()))


def is_tagged(path: Path) -> bool:
    """Tell whether a .sql file has a header. Any other may be a dump, of any size and encoding."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:  # It may be a model, so let the reader report it.
        return path.exists()
    encoding = "utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return header_of(head.decode(encoding, "replace").replace("\r", "\n")) is not None
