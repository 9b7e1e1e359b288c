"""The first rows of a result, for previews and for the failing rows of checks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

SAMPLE_ITEMS = 100
"""A sample keeps one more than this many items of a list, so that a cut shows."""
SAMPLE_CHARACTERS = 500
"""A sample keeps one more than this many characters of a text."""


@dataclass(frozen=True)
class Sample:
    """The first rows of a result, as plain Python values. Nests are lists of dicts."""

    rows: tuple[dict[str, Any], ...]
    total: int
    """How many rows the whole result has."""
    outline: tuple[dict[str, Any], ...] = ()
    """For a line chart of more rows, those that trace its largest series from end to end."""
    series: int = 0
    """With an outline, how many series there are in all."""


def shortened(value: Any) -> Any:
    """Return a value with its texts and lists cut for a sample, at every depth."""
    if isinstance(value, str | bytes):
        return value[: SAMPLE_CHARACTERS + 1]
    if isinstance(value, list | tuple):
        return [shortened(item) for item in value[: SAMPLE_ITEMS + 1]]
    if isinstance(value, dict):
        return {name: shortened(member) for name, member in value.items()}
    return value


def row_line(cells: Iterable[tuple[str, object]], limit: int = 200) -> str:
    """Return the names and values of a row as one line of a message."""
    text = ", ".join(f"{name}={'null' if value is None else value}" for name, value in cells)
    return " ".join(text.split())[:limit]
