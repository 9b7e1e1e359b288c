"""The cells of a `.malloynb` file."""

import re
from typing import Literal, cast

from msgspec import Struct

from malloy_core.errors import ModelError, Problem, line_at

Language = Literal["markdown", "malloy", "sql"]

_DELIMITER = re.compile(r"^>>>([^\W\d]*).*\n?", re.MULTILINE)
_COMMENTS = re.compile(r"(?:\s|(?://|--).*|/\*[\s\S]*?\*/)*")


class Cell(Struct, frozen=True):
    language: Language
    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def is_notebook(file: str) -> bool:
    return file.lower().endswith(".malloynb")


def split_cells(file: str, text: str) -> list[Cell]:
    def refuse(offset: int, message: str) -> ModelError:
        advice = "Start each cell with a line >>>markdown, >>>malloy or >>>sql."
        return ModelError([Problem(f"{message} {advice}", file, line_at(text, offset))])

    delimiters = list(_DELIMITER.finditer(text))
    starts = [delimiter.start() for delimiter in delimiters] + [len(text)]
    preamble = _COMMENTS.match(text, 0, starts[0])
    if preamble and preamble.end() < starts[0]:
        raise refuse(preamble.end(), "This text is in no cell.")
    cells = []
    for delimiter, end in zip(delimiters, starts[1:], strict=True):
        language = delimiter[1].lower()
        if language not in ("markdown", "malloy", "sql"):
            raise refuse(delimiter.start(), f'"{delimiter[0].strip()}" is not a kind of cell.')
        cells.append(Cell(cast("Language", language), delimiter.end(), text[delimiter.end() : end]))
    return cells


def malloy_in(file: str, text: str) -> str:
    """Return the Malloy of a model or a notebook."""
    return malloy_of(text, split_cells(file, text)) if is_notebook(file) else text


def malloy_of(text: str, cells: list[Cell]) -> str:
    """Return the Malloy cells as one model, keeping every offset and line of the notebook."""
    parts, position = [], 0
    for cell in cells:
        if cell.language == "malloy":
            gap = re.sub(r".", " ", text[position : cell.start])
            # The semicolon ends the cell before, so that it cannot run on into this one.
            parts += [gap.replace(" ", ";", 1), cell.text]
            position = cell.end
    return "".join(parts)
