"""Column lineage as a Markdown table, because Dagster's open-source UI does not draw it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from dagster_malloy.rendering.markdown import NOTE_BYTES, counted, escape, joined, truncated, within

LINEAGE_BYTES = 50_000
MAX_SOURCES = 20
"""The most raw columns that are listed for one column."""
MAX_NAME = 200
_HEAD = "| Column | Raw asset | Raw columns |\n| :-- | :-- | :-- |"
_ROWS = (("filter", "*Filtered by*"), ("join", "*Joined on*"))
_WORDS = {"count": "*counts rows*", "unknown": "*unknown*"}


def render_column_lineage(columns: Mapping[str, Sequence[tuple[str, str, str]]]) -> str:
    """Return a table, of at most 50 kB, of the raw columns that feed each column.

    Args:
        columns: For each column, in order, its sources: how each is used, its asset's key and its
            name. Under the empty name are those that decide the rows.

    Returns:
        Markdown, or an empty string if there are no columns.
    """
    if not columns:
        return ""
    deciding = ((label, [s for s in columns.get("", ()) if s[0] == how]) for how, label in _ROWS)
    last = [_lines(label, sources) for label, sources in deciding if sources]
    named = {name: sources for name, sources in columns.items() if name}
    blocks = (_lines(_name(name), sources) for name, sources in named.items())
    room = LINEAGE_BYTES - len(_HEAD) - NOTE_BYTES
    last = within(last, room // 2)
    body = within(blocks, room - len("\n".join(last).encode()))
    return joined(joined(_HEAD, *body, *last, by="\n"), counted(len(body), len(named), "columns"))


def _lines(label: str, sources: Sequence[tuple[str, str, str]]) -> str:
    """Return one line of the table for each asset that feeds the column."""
    distinct = sorted(
        {(asset, _WORDS.get(how) or _name(name)) for how, asset, name in sources if how != "rows"}
    )
    by_asset: defaultdict[str, list[str]] = defaultdict(list)
    for asset, source in distinct[:MAX_SOURCES]:
        by_asset[asset].append(source)
    cells = [f"{_name(asset)} | {', '.join(names)}" for asset, names in by_asset.items()]
    if len(distinct) > MAX_SOURCES:
        cells.append(f" | *… {len(distinct) - MAX_SOURCES:,} more*")
    return "\n".join(
        f"| {'' if index else label} | {rest} |"
        for index, rest in enumerate(cells or ["*none found* | "])
    )


def _name(text: str) -> str:
    return escape(truncated(text, MAX_NAME))
