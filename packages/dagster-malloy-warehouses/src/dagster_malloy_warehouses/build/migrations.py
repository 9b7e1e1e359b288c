"""Marks of format 2, which hashed a table's SQL together with the versions of its inputs.

Such a mark has no recipe. To tell whether its model was edited since, a build works out the
hashes that format 2 would give it now. The table's next build writes format 3.
"""

from collections.abc import Iterable, Iterator
from itertools import islice, product
from typing import Any

from msgspec import Struct

from dagster_malloy_warehouses.build.recipe import NEW_RELEASE, Difference
from malloy_core.cache import digest

_MAX_GUESSES = 4096


class Format2(Struct, frozen=True):
    """The members of format 2 that format 3 has no place for."""

    upstream: str = ""
    """For a view, a hash of the fingerprints of the tables beneath it."""
    indirect: str = ""
    """Words `table:fingerprint`, both hashed, for the inputs that the fingerprint leaves out."""


def from_format_2(members: dict[str, Any]) -> dict[str, Any]:
    """Return the members of a mark of format 2 under the names of format 3."""
    renamed = {"revision": members.get("shape", ""), "proof": members.get("inputs", "")}
    return {**members, **renamed, "version": 2, "format_2": members}


def as_hashed(codes: Iterable[str]) -> Iterator[list[str]]:
    """Yield each list that format 2 may have hashed for inputs which have these codes now.

    It took "" for an input that had no fingerprint then, such as one of format 1. An edit to that
    input cannot be seen.
    """
    choices = (dict.fromkeys((code, "")) for code in codes)
    return map(sorted, islice(product(*choices), _MAX_GUESSES))


class Format2Code(Struct, frozen=True):
    """What format 2 would record of the current code."""

    sql: str = ""
    inputs: tuple[str, ...] = ()
    """The `Mark.old_code` of each direct input."""
    shape: str = ""
    indirect: tuple[str, ...] = ()
    amended: bool = False
    """Whether this release writes other SQL than the one that the fingerprint hashes."""

    def fingerprints(self) -> Iterator[str]:
        """Yield those that an unedited table may have. The first is that of a table built now."""
        return (digest(self.sql, codes)[:16] for codes in as_hashed(self.inputs))

    def difference(self, fingerprint: str, shape: str, rest: Format2) -> Difference | None:
        """Do as `compare` does, given the members of a mark of format 2."""
        words = rest.indirect.split()
        tables = {word.partition(":")[0] for word in words}
        unmatched = {word.partition(":")[0] for word in self.indirect if word not in words}
        if fingerprint not in self.fingerprints() or unmatched & tables:
            return Difference("its SQL changed, or an input's", is_edit=True)
        if shape != self.shape or unmatched:
            return Difference("its tags or seed file changed, or an input's")
        return Difference(NEW_RELEASE) if self.amended else None
