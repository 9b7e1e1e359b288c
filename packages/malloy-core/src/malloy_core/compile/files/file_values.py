"""Reads a whole file as text, in one query, to find where DuckDB's types would change a value.

DuckDB takes the first type that every value can be cast to, and `NO` can be cast to a boolean.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from malloy_core.compile.files.csv_layout import TOTAL, CsvLayout, UnclearFile
from malloy_core.compile.types import Column
from malloy_core.project.table_names import quote

_DIGITS = 38
_TIMES = re.compile(r"\b(DATE|TIMESTAMP( WITH TIME ZONE)?)(?=[,)\[]|$)")

Fetch = Callable[[str], Sequence[Any]]


class Findings(Struct, frozen=True):
    first: dict[str, str] = {}
    """Better types by column, with which the fingerprints in marks of format 2 are taken."""
    later: dict[str, str] = {}
    """Better types that fingerprints leave out."""
    star: str = "*"
    """What to select: no column without a name and values, and no spaces after delimiters."""
    where: str = ""
    """What leaves out blank rows, if there are any."""

    def applied_to(self, scan: str) -> str:
        is_plain = self.star == "*" and not self.where
        return scan if is_plain else f"(SELECT {self.star} FROM {scan}{self.where})"


def examine_json(fetch: Fetch, texts: str, columns: Sequence[Column], *, dates: bool) -> Findings:
    """`texts` reads each column as JSON. With `dates`, DuckDB would guess their format."""
    beyond_64_bits = r"[:,\[]-?([2-9]\d{19}|\d{21,})[,\]}]"
    doubles = [c for c in columns if "DOUBLE" in c.type]
    timeless = {c.name: _TIMES.sub("VARCHAR", c.type) for c in columns if _TIMES.search(c.type)}
    later, lossy, unclear = _ask(
        fetch,
        texts,
        {c.name: _exact(c) for c in doubles},
        {c.name: _any(quote(c.name), beyond_64_bits) for c in doubles if c.type != "DOUBLE"},
        # DuckDB picks the order of day, month and year for each value by itself.
        {name: _any(quote(name), r'"\d\d?-\d\d?-\d{1,4}[" ]') for name in timeless if dates},
    )
    for name in lossy:
        raise UnclearFile(f'"{name}" has a whole number inside that a double would round')
    return Findings(later=later | {name: timeless[name] for name in unclear})


def examine_csv(
    fetch: Fetch,
    texts: str,
    names: Sequence[str],
    guessed: Sequence[Column],
    layouts: Sequence[CsvLayout],
) -> Findings:
    """`names` are the files' own columns, and `guessed` those for which DuckDB chose a type."""
    quoted, among_bare = layouts[0].quoting(names) if layouts else (set(), False)
    header = {cell.strip() for each in layouts if each.has_header for cell in each.head[0].cells}
    unnamed = [n for n in names if header and n not in header and re.fullmatch(r"column\d+", n)]
    filled = " OR ".join(f"{quote(name)} IS NOT NULL" for name in names)
    rows = {
        "blank": f"bool_or(NOT ({filled}))",
        "total": f"count_if(regexp_full_match({quote(names[0])}, '{TOTAL}')) = 1",
    }
    is_spaced = bool(layouts) and layouts[0].is_spaced
    first, later, empty, flags, found = _ask(
        fetch,
        texts,
        {c.name: _exact(c) for c in guessed},
        {c.name: _as_written(c, c.name in quoted, among_bare) for c in guessed},
        {name: f"count({quote(name)}) = 0" for name in unnamed},
        {name: f"bool_and({_is_flag(name)})" for name in names if is_spaced},
        rows if layouts and names[1:] else {},
    )
    if names[0] not in unnamed and 2 * (len(unnamed) - len(empty)) >= len(names) - len(empty):
        raise UnclearFile("its first row leaves columns without a name, as a title does")
    for layout in layouts:
        layout.refuse_stray_row()
        if "total" in found:
            layout.refuse_totals()
        for kind, form in (("DATE", "%d/%m/%Y"), ("TIMESTAMP", "%d/%m/%Y %H:%M:%S")):
            dates = {column.name for column in guessed if column.type.startswith(kind)}
            layout.refuse_unclear_date(names, dates, f"{kind.lower()}format='{form}'")
    typed = {c.name for c in guessed if (first | later).get(c.name) != "VARCHAR"} | empty.keys()
    trimmed = ", ".join(
        f"ltrim({quote(name)}){'::BOOLEAN' * (name in flags)} AS {quote(name)}"
        for name in names
        if is_spaced and name not in typed
    )
    star = "*" + f" EXCLUDE ({', '.join(map(quote, empty))})" * bool(empty)
    star += f" REPLACE ({trimmed})" * bool(trimmed)
    return Findings(first, later, star, f" WHERE {filled}" * ("blank" in found))


def _ask(fetch: Fetch, texts: str, *groups: Mapping[str, str]) -> list[dict[str, Any]]:
    """Compute groups of named aggregates, and return of each those that are not null or false."""
    asked = [sql for group in groups for sql in group.values()]
    answers = iter(fetch(f"SELECT count(*), {', '.join(asked)} FROM {texts}")[1:] if asked else ())
    return [{name: answer for name in group if (answer := next(answers))} for group in groups]


def _exact(column: Column) -> str:
    """Return an aggregate that gives a type for `0x1F`, `F` or numbers that a double rounds."""
    text = f"trim({quote(column.name)})"
    codes = f"WHEN {_any(text, '(?i)^(0[xb]|[tfy]|no)')} THEN 'VARCHAR'"
    if column.type != "DOUBLE":
        return f"CASE {codes} END" if column.type == "BIGINT" else "NULL"
    # More digits than a double is ever printed with, or an amount whose cents it cannot hold.
    is_long = rf"regexp_matches({text}, '[1-9](\.?\d){{17}}|\d{{14}}\.\d|^-?\d{{16}}')"
    kept = _digits(f"CAST(TRY_CAST({text} AS DOUBLE) AS VARCHAR)")
    rounded = (
        f"bool_or(CASE WHEN length({text}) > 15 AND {is_long} THEN {_digits(text)} <> {kept} END)"
    )
    whole = f"max(length(ltrim(split_part({text}, '.', 1), '+-0')))"
    scale = f"max(length(split_part({text}, '.', 2)))"
    # Only a double holds `nan` or `1e300`.
    fits = f"{whole} + {scale} <= {_DIGITS} AND NOT {_any(text, '[a-zA-Z]')}"
    decimal = f"'DECIMAL({_DIGITS},' || {scale} || ')'"
    return f"CASE {codes} WHEN {rounded} AND {fits} THEN {decimal} END"


def _as_written(column: Column, quoted: bool, among_bare: bool) -> str:
    """Return an aggregate that gives a type for values that can only be cast to the column's."""
    text, better = f"trim({quote(column.name)})", "VARCHAR"
    if column.type == "BOOLEAN":
        test = f"NOT bool_and({_is_flag(column.name)})"
    elif column.type == "TIMESTAMP":
        test = _any(f"replace({text}, 'UTC', '')", r":\d\d(\.\d+)? ?([-+]\d|[A-Za-z/]{3})")
        better = "TIMESTAMP WITH TIME ZONE"
    elif column.type in ("BIGINT", "DOUBLE") and quoted and among_bare:
        test = "true"
    elif column.type == "DOUBLE":
        # `12E3` is a code, unless other values are written as only numbers are.
        test = " AND NOT ".join((_any(text, r"^\d+[eE]\d+$"), _any(text, "[-+.]")))
        test += " OR " + _any(text, r"^-?\d{39,}$")  # No decimal holds it.
        if quoted:  # "1.1" and "1.10" are two versions.
            test += f" OR count(DISTINCT {text}) > count(DISTINCT TRY_CAST({text} AS DOUBLE))"
    else:
        return "NULL"
    return f"CASE WHEN {test} THEN '{better}' END"


def _is_flag(name: str) -> str:
    return f"lower(trim({quote(name)})) IN ('true', 'false')"


def _any(text: str, pattern: str) -> str:
    return f"bool_or(regexp_matches({text}, '{pattern}'))"


def _digits(number: str) -> str:
    return rf"trim(regexp_replace({number}, '[eE].*|\D', '', 'g'), '0')"
