"""Malloy that a caller wrote, in place of a file's text."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from malloy_core.errors import Problem

QUERY_FILE = "<query>"
"""What messages call such a text."""
RUN = "run: "


class Written(Struct, frozen=True):
    typed: str
    """The text as the caller gave it."""
    code: str
    """The text that is compiled."""
    inserted: int | None = None
    """The offset at which `code` has a `run: ` that the caller left out."""
    flags: tuple[str, ...] = ()
    """The `##!` lines to compile it with."""

    def under(self, flags: Iterable[str]) -> "Written":
        return replace(self, flags=tuple(flags))

    def placed(self, problem: Problem) -> Problem:
        """Return a problem in `code` at its place in the caller's text."""
        column = problem.column
        if self.inserted is not None:
            before = self.typed[: self.inserted].split("\n")
            if problem.line == len(before) and column > len(before[-1]):
                column = max(column - len(RUN), len(before[-1]) + 1)
        lines = ["", *self.typed.split("\n")]
        return replace(problem, column=column, excerpt=lines[problem.line])
