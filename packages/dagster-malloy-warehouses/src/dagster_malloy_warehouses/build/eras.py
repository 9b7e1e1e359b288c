"""Which version of its code wrote which rows of a table that keeps them."""

from collections.abc import Sequence

from msgspec import Struct

from dagster_malloy_warehouses.build.recipe import Recipe
from dagster_malloy_warehouses.build.repairs import earliest

MIXED = "it holds rows that earlier code wrote"
_MAX_ERAS = 5


class Era(Struct, frozen=True, array_like=True):
    """One version of a table's code, and the first watermark or `valid_from` that it wrote."""

    code: tuple[str, ...] = ()
    """From `code_hashes`. Empty if it is not known."""
    start: str = ""
    """From `repairs.as_text`. Empty if it may have written any row."""

    def has_code_of(self, other: "Era") -> bool:
        return not set(self.code).isdisjoint(other.code)


Eras = tuple[Era, ...]
"""In the order in which they ran. The last is the current code."""


def code_hashes(fingerprint: str, recipe: Recipe | None) -> tuple[str, ...]:
    """Either hash shows that an edit was reverted: one survives comments, the other upgrades."""
    malloy = recipe.all_malloy if recipe and recipe.malloy else ""
    return tuple(each[:8] for each in (fingerprint, malloy) if each)


def followed_by(eras: Eras, new: Era) -> Eras:
    """Return the eras with one more. The oldest become one, of unknown code."""
    eras = (*eras, new)
    return eras if len(eras) <= _MAX_ERAS else (Era(), *eras[1 - _MAX_ERAS :])


def reaching(eras: Eras, start: str) -> Eras:
    """Return the eras once the current code has written some rows from a start on."""
    return eras and (*eras[:-1], Era(eras[-1].code, earliest([eras[-1].start, start])))


def recomputed(eras: Eras, start: str) -> Eras:
    """Return the eras once the current code has replaced every row from a start on."""
    current = Era(eras[-1].code, start)
    kept = tuple(era for era in eras if earliest([start, era.start]) != start)
    if all(era.has_code_of(current) for era in kept):
        return ()
    return kept if kept[-1].has_code_of(current) else followed_by(kept, current)


def reverted_from(eras: Sequence[Era]) -> str:
    """If the current code has run before, return the first start of any other since then."""
    first = next((i for i, era in enumerate(eras[:-1]) if era.has_code_of(eras[-1])), len(eras))
    return earliest(era.start for era in eras[first + 1 : -1])


def has_other_code(eras: Eras) -> bool:
    """Tell whether other code is known to have written rows. An adopted table's is not known."""
    return any(era.code and not era.has_code_of(eras[-1]) for era in eras)


def describe(eras: Eras, first: str) -> str:
    """Say that a table is mixed, and which `--since` mends it. `first` lies before all its rows."""
    if start := reverted_from(eras):
        return f"it holds rows from a reverted edit, and `--since {start}` would recompute them"
    ways = []
    if len(eras) > 2 and (start := earliest(era.start for era in eras[-2:])):
        ways.append(f"`--since {start}` would recompute those of the previous code")
    if first:
        ways.append(f"`--since {first}` would recompute them all")
    return ", and ".join([MIXED, *ways])
