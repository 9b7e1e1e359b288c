"""One file's text, turned into its entry in the manifest."""

from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from malloy_core.cache import digest
from malloy_core.errors import MAX_PROBLEMS, ModelError, Problem, suggestion
from malloy_core.project.graph import DELIMITER_ADVICE
from malloy_core.project.manifest import Definition, ModelFile, Span, TableRead
from malloy_core.project.notebook import Cell, is_notebook, malloy_in, split_cells
from malloy_core.project.rollups import DeclarationError, rollups_of
from malloy_core.project.sql_habits import sql_advice
from malloy_core.project.tag_values import TagError, read_persist, read_tags
from malloy_core.project.tags import CHECK_PREFIXES, options_of, row_options
from malloy_core.redaction import redact, redact_path
from malloy_core.v8 import call_once


def parse_file(file: str, text: str) -> ModelFile:
    """Parse a model or a notebook. Raises `ModelError` for syntax errors and bad tags."""
    outline = call_once("outline", malloy_in(file, text))
    faults = [
        (_message(p, text), p.get("line", 0), p.get("column", 0)) for p in outline["problems"]
    ]
    faults += [
        (f'"{note["route"]}" is not a kind of tag. Write #(dagster).', note["line"], note["column"])
        for note in outline.get("other_routes", ())
        if get_close_matches(note["route"].lower(), ["dagster"], cutoff=0.82)
    ]
    definitions: list[object] = []
    if not faults:
        item = outline
        try:
            defaults = read_tags(outline["tags"])
            if "table" in defaults:
                raise TagError('"table" cannot be a default. Put it on the query that builds it.')
            for item in outline["definitions"]:
                defined = _definition(item, text, outline["flags"], defaults)
                definitions += [defined, *rollups_of(defined, defaults)]
            if is_notebook(file):
                definitions.append(_notebook(text, split_cells(file, text), defaults))
        except DeclarationError as error:
            faults.append((str(error), error.line, 0))
        except TagError as error:
            faults.append((str(error), item.get("tag_line") or item["line"], 0))
    if faults:
        lines = ["", *text.split("\n")]
        raise ModelError(
            Problem(message, file, line, column, lines[line])
            for message, line, column in faults[:MAX_PROBLEMS]
        )
    parsed = outline | {"digest": digest(text), "definitions": definitions}
    # msgspec omits a default by identity, so only a decoded entry always has the same checksum.
    return msgspec.json.decode(msgspec.json.encode(parsed), type=ModelFile)


class Spans(NamedTuple):
    """The parts of a file that an export rewrites, which the manifest does not keep."""

    rows: dict[Span, Span]
    """By a definition's body, the expression that its table stores."""
    tags: list[Span]
    """The `#(dagster)`, `#@ persist` and `#@ preaggregate` lines."""


def spans_in(file: str, text: str) -> Spans:
    """Parse a file that is known to have no fault."""
    outline = call_once("outline", malloy_in(file, text))
    rows = {tuple(d["body"]): tuple(d["rows"]) for d in outline["definitions"] if d.get("rows")}
    return Spans(rows, sorted(set(map(tuple, outline["own_notes"]))))


def _message(problem: dict[str, Any], text: str) -> str:
    if "delimiter" in problem:
        return f"{problem['message']}. {DELIMITER_ADVICE[problem['delimiter']]}"
    line = ["", *text.split("\n")][problem.get("line", 0)]
    if advice := sql_advice(line, problem.get("column", 0)):
        return f"{problem['message'].rstrip('.')}. {advice}"
    hint = "keyword" in problem and suggestion(problem["keyword"], problem["keywords"])
    return f'"{problem["keyword"]}" is not a keyword.{hint}' if hint else problem["message"]


def _definition(
    item: dict[str, Any], text: str, flags: list[str], defaults: dict[str, Any]
) -> dict[str, Any]:
    """Return the bridge's outline of a definition, with the rest of `Definition`'s fields."""
    kind, name, persist = item["kind"], item["name"], item.get("persist")
    if persist and kind != "source":
        raise TagError("#@ persist belongs on a source. A query is stored without it.")
    own = read_tags(item.get("tags", {}))
    if persist:
        own = {**read_persist(persist), **own}
    named_check = kind == "query" and name.lower().startswith(CHECK_PREFIXES)
    check = named_check or item.get("marked_check", False)
    keyed = bool(item.get("primary_key") or item.get("joins_one"))
    options = options_of(kind, own, defaults, check=check, persist=bool(persist), keyed=keyed)
    if kind == "view" and not (item["dashboard"] or options.check or "materialize" in own):
        raise TagError("This view is no asset. Tag it # dashboard or #(dagster) materialize=table.")

    tables = [read | {"path": redact_path(read["path"])} for read in item.get("tables", ())]
    unread = []
    for block in item.get("blocks", ()):
        from malloy_core.project.sql_blocks import tables_in

        reads, complete = tables_in(block["sql"], block["connection"])
        if not complete:
            unread.append(block["line"])
        tables += [read_in_block(read, block) for read in reads]

    head, body = text[slice(*item["head"])] or "view:", text[slice(*item["body"])]
    return item | {
        "digest": digest(item["tokens"], flags, row_options(options), item.get("unpersist")),
        "code": redact(f"{head} {body}"),
        "doc": redact(item.get("doc", "")),
        "tables": tables,
        "unread_sql": unread,
        "options": options,
        "persist": bool(persist),
    }


def read_in_block(read: TableRead, block: dict[str, Any]) -> TableRead:
    def in_file(span: Span) -> Span:
        return block["offsets"][span[0]], block["offsets"][span[1]]

    return replace(
        read,
        connection=block["connection"],
        path=redact_path(read.path),
        line=block["line"],
        span=in_file(read.span),
        whole=read.whole and in_file(read.whole),
        qualifiers=tuple(map(in_file, read.qualifiers)),
    )


def _notebook(text: str, cells: list[Cell], defaults: dict[str, Any]) -> Definition:
    prose = next((cell.text.strip() for cell in cells if cell.language == "markdown"), "")
    return Definition(
        kind="notebook",
        name="notebook",
        line=1,
        digest=digest(text),
        doc=redact(prose.partition("\n\n")[0].lstrip("# ")),
        options=options_of("notebook", {}, defaults, check=False, persist=False),
    )
