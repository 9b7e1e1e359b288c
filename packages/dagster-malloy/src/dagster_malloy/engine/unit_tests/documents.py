"""Reads YAML and CSV as texts that know their lines. No value's type is guessed here."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path

import yaml
from msgspec import Struct
from msgspec.structs import replace

from malloy_core.errors import ModelError, Problem, suggestion
from malloy_core.project.files import MAX_FILE_BYTES, read_text

MAX_VALUES = 250_000
"""In one test file, with its aliases written out and its CSV files read."""
MAX_DEPTH = 30
_NULLS = ("", "~", "null", "Null", "NULL")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Item(Struct):
    """A text, null, list or mapping, and where it is written."""

    value: "str | list[Item] | dict[str, Item] | None"
    file: str
    line: int
    quoted: bool = False
    is_blank: bool = False
    key_line: int = 0
    """In a mapping, the line of its key."""

    def error(self, message: str) -> ModelError:
        return ModelError([Problem(message, self.file, self.line)])

    def key_error(self, message: str) -> ModelError:
        return ModelError([Problem(message, self.file, self.key_line or self.line)])

    def text(self, what: str) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"Write {what} here.")
        return self.value

    def items(self, what: str) -> "list[Item]":
        if not isinstance(self.value, list):
            raise self.error(f"Write {what} here.")
        return self.value

    def entries(self, what: str) -> "dict[str, Item]":
        if not isinstance(self.value, dict):
            raise self.error(f"Write {what} here.")
        return self.value


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests a known name, or else lists them."""
    names = list(dict.fromkeys(known))
    listed = ", ".join(names[:20]) + ", …" * (len(names) > 20)
    return suggestion(name, names) or f" There {f'are: {listed}' if names else 'is none'}."


class Budget(Struct):
    """Counts what a test file holds, and refuses it past the limit."""

    values: int = 0
    characters: int = 0

    @property
    def is_spent(self) -> bool:
        return self.values > MAX_VALUES or self.characters > MAX_FILE_BYTES

    def spend(self, item: Item, place: Item, depth: int = 0) -> None:
        """Count an item and all that it holds, which a file has at this place and depth."""
        value = item.value or ""
        self.values += 1
        self.characters += len(value) if isinstance(value, str) else 0
        if depth > MAX_DEPTH:
            raise place.error(f"This nests more than {MAX_DEPTH} deep.")
        if self.is_spent:
            raise place.error(
                f"A test file may hold {MAX_VALUES:,} values and {MAX_FILE_BYTES // 2**20} MB, "
                "counting its CSV files and each use of an alias. Use fewer rows."
            )
        if not isinstance(value, str):
            for each in value.values() if isinstance(value, dict) else value:
                self.spend(each, place, depth + 1)


def parse_yaml(text: str, file: str, budget: Budget) -> Item | None:
    """Return a YAML document, or None if it is empty."""
    try:
        events = yaml.parse(text, _LOADER)
        composer = _Composer(events, file, budget)
        documents = [
            composer.compose(next(events), 0)
            for event in events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
    except yaml.MarkedYAMLError as error:
        mark, lines = error.problem_mark, text.split("\n")
        line, column = (min(mark.line + 1, len(lines)), mark.column + 1) if mark else (1, 0)
        begun = error.context_mark and f", {error.context} from line {error.context_mark.line + 1}"
        advice = " Indent with spaces, not tabs." * ("\t" in lines[line - 1])
        message = f"This is not valid YAML: {error.problem}{begun or ''}.{advice}"
        raise ModelError([Problem(message, file, line, column, lines[line - 1])]) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        message = f"YAML cannot hold the character U+{error.character:04X}. Remove it."
        raise ModelError([Problem(message, file, line)]) from None
    documents = [document for document in documents if document.value is not None]
    if len(documents) > 1:
        raise documents[1].error("A second document starts here. Remove the --- above it.")
    return documents[0] if documents else None


class _Composer(Struct):
    events: Iterator[yaml.Event]
    file: str
    budget: Budget
    anchors: dict[str, Item] = {}

    def compose(self, event: yaml.Event, depth: int) -> Item:
        assert isinstance(event, yaml.NodeEvent)
        item = Item(None, self.file, event.start_mark.line + 1 if event.start_mark else 0)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                hint = suggestion(str(event.anchor), self.anchors)
                raise item.error(f'No anchor "&{event.anchor}" is complete above this.{hint}')
            self.budget.spend(self.anchors[event.anchor], item, depth)
            return replace(self.anchors[event.anchor])
        tag = getattr(event, "tag", None)
        if tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise item.error(f"Remove the tag {tag}. A value's column decides its type.")
        if isinstance(event, yaml.ScalarEvent):
            item.quoted, item.is_blank = bool(event.style or tag), not event.value
            item.value = event.value if item.quoted or event.value not in _NULLS else None
        self.budget.spend(item, item, depth)
        if isinstance(event, yaml.CollectionStartEvent):
            inside = takewhile(
                lambda each: not isinstance(each, yaml.CollectionEndEvent), self.events
            )
            children = [self.compose(child, depth + 1) for child in inside]
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            item.value = (
                _mapping(children, inline=bool(event.flow_style)) if is_mapping else children
            )
        if event.anchor:
            self.anchors[event.anchor] = item
        return item


def _mapping(children: list[Item], *, inline: bool) -> dict[str, Item]:
    entries: dict[str, Item] = {}
    merged: dict[str, Item] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        name = key.text("a name, in quotes if it is null,")
        if name == "<<" and not key.quoted:
            for other in value.value if isinstance(value.value, list) else [value]:
                merged = other.entries("the alias of a mapping") | merged
        elif name in entries:
            raise key.error(f'"{name}" is also on line {entries[name].key_line}. Remove one.')
        elif inline and value.value is None and value.is_blank:
            raise key.error(
                f'"{name}" has no value. Write a space after each colon, null for no value, and '
                "quotes around a text that has a comma."
            )
        else:
            entries[name], value.key_line = value, key.line
    return merged | entries


def read_csv(path: Path, file: str, budget: Budget) -> tuple[dict[str, Item], list[Item]]:
    """Return the header's cells by name, and the rows. An empty cell is null."""
    text = read_text(path, file)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    header: dict[str, Item] = {}
    rows: list[Item] = []
    line = 1
    try:
        for cells in reader:
            row = Item({}, file, line)
            line = reader.line_num + 1
            # Spreadsheets save an empty row as commas. `""` alone is one column's null.
            if not ("".join(cells).strip() or (cells == [""] and len(header) == 1)):
                continue
            if not header:
                header = _header(cells, row)
            elif len(cells) < len(header) or any(cells[len(header) :]):
                raise row.error(
                    f"This row has {len(cells)} cells, and the header ({', '.join(header)}) has "
                    f"{len(header)}. Start the file with its header, and quote a text with a comma."
                )
            else:
                named = zip(header, cells, strict=False)
                row.value = {name: Item(cell or None, file, row.line) for name, cell in named}
                budget.spend(row, row)
                rows.append(row)
    except csv.Error as error:
        raise Item(None, file, line).error(f"This is not valid CSV: {error}.") from None
    if not header:
        raise Item(None, file, 1).error("This file is empty. Start it with the columns' names.")
    return header, rows


def _header(cells: list[str], row: Item) -> dict[str, Item]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    for index, name in enumerate(names):
        if not name or name in names[:index]:
            fault = f'repeats the name "{name}"' if name else "has no name"
            raise row.error(f"Column {index + 1} of the header {fault}.")
    return {name: Item(name, row.file, row.line) for name in names}
