"""What a plan takes for granted, and only the database can confirm."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from malloy_core.planner.hazards import CHANCE
from malloy_core.planner.stages import UnplannableError

_SIZE = re.compile(r"\([\d, ]*\)")
_EXACT = re.compile(r"u?(tiny|small|big)int|hugeint|u?integer|int64|decimal|(big)?numeric|number")
_TEXT = re.compile(r"text|string|varchar|character varying")
_PADDED = re.compile(r"char|character|bpchar")
ALIKE = ("a", "A", "\u00e1", "a\u0301", "a ", " a", "a-", "1", "01")
"""A collation that takes different texts for equal does so with some of these."""
_COST = re.compile(r"\(cost=\d+\.\d+\.\.([\d.]+) ")
_PLAIN_STEP = re.compile(r"PROJECTION|FILTER|EMPTY_RESULT|\w+_SCAN|READ_\w+")


class Planned(Struct, frozen=True):
    """SQL that follows plans, with SELECTs by which to confirm their premises."""

    sql: str
    keys: tuple[str, ...]
    """Each has no rows, and the columns of `Plan.keys`."""
    rereads: tuple[str, ...]
    """Each gives the rows of a source that is read more than once."""
    spare_keys: tuple[str, ...] = ()
    """Each gives a key that it relies on, but that Malloy's SQL does not use."""
    relies_on_keys: bool = False
    """A false `join_one` or `primary_key` could give it other rows than Malloy's SQL."""
    is_broad: bool = False
    """It is faster than the next plan only if the filters keep most rows."""
    text_keys: tuple[str, ...] = ()
    """What the function `text_keys` gives for it."""


def text_keys(planned: Planned, types_of: Callable[[str], list[str]]) -> tuple[str, ...]:
    """Require that no join converts a key, which could make two values equal that group apart.

    Return a SELECT for `require_same_collation` for each join on text.
    """
    found = []
    for select in planned.keys:
        types = types_of(select)
        for at, (own, other) in enumerate(zip(types[::2], types[1::2], strict=True)):
            if _family(own) != _family(other):
                raise UnplannableError(f"a join compares {own} with {other}")
            if _family(own) in ("text", "padded"):
                counts = (_groups(select, f"_side{2 * at + side}") for side in (0, 1))
                found.append(f"SELECT {', '.join(counts)}")
    return tuple(found)


def _family(type_: str) -> str:
    """Return a name that types share if they are compared with no loss."""
    name = _SIZE.sub("", type_.lower())
    families = {"exact": _EXACT, "text": _TEXT, "padded": _PADDED}
    return next((family for family, types in families.items() if types.fullmatch(name)), name)


def _groups(select: str, column: str) -> str:
    """Return SQL for how many groups the samples form, once they have a column's collation."""
    return f"(SELECT COUNT(*) FROM ({samples_beside(select, column)}) AS _groups)"


def samples_beside(select: str, column: str) -> str:
    """Return a SELECT of the texts in `ALIKE`, as `k`, grouped in the collation of a column."""
    samples = "".join(f" UNION ALL SELECT '{each}'" for each in ALIKE)
    texts = f"SELECT {column} AS k FROM (\n{select}\n) AS _sides{samples}"
    return f"SELECT k FROM ({texts}) AS _texts GROUP BY k"


def require_same_collation(select: str, fetch_row: Callable[[str], Sequence[Any]]) -> None:
    own, other = fetch_row(select)
    if own != other:
        raise UnplannableError("the two sides of a join have different collations")


def require_cheaper(sql: str, other: str, fetch_row: Callable[[str], Sequence[Any]]) -> None:
    """Require that Postgres, which knows how many rows a filter keeps, expects it to cost less."""
    own, others = (float(_COST.findall(fetch_row(f"EXPLAIN {x}")[0])[0]) for x in (sql, other))
    if own >= others:
        raise UnplannableError("its filters may keep few rows")


def require_plain_scan(select: str, fetch_row: Callable[[str], Sequence[Any]]) -> bool:
    """Require that a source, which may be a view, only filters and computes on one table's rows.

    DuckDB merges two copies of a join, and can then mix up their columns (duckdb#25819).
    Return whether it may compute a column, of which DuckDB shows only the name.
    """
    _, text = fetch_row(f"EXPLAIN (FORMAT JSON)\n{select}")
    steps = json.loads(text)
    for step in steps:
        steps += step["children"]
        details = step["extra_info"]
        is_sampled = any("sample" in name.lower() for name in details)
        is_plain = _PLAIN_STEP.fullmatch(step["name"].strip()) and not is_sampled
        if not is_plain or CHANCE.search(str(details)):
            raise UnplannableError("a source that is more than a scan would be read twice")
    return any(step["name"].strip() == "PROJECTION" for step in steps)
