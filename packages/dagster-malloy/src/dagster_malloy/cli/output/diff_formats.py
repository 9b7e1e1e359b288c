"""Shows the results of `diff` on a terminal, as Markdown for a pull request, or as JSON."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from dagster_malloy.cli.output import terminal
from dagster_malloy.engine.environments.diff import TableDiff
from dagster_malloy.engine.progress import counted
from dagster_malloy.rendering.markdown import code_block, joined, one_line, size, truncated, within
from dagster_malloy_warehouses.comparison import ColumnComparison, Comparison, RowSample, Total
from dagster_malloy_warehouses.syntax import FLOAT_DIGITS

_COMMENT_BYTES = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""
_CELL_CHARACTERS = 80
_SAMPLE_COLUMNS = 12
_NO_KEY = (
    "It has no key, so whole rows were compared, and a changed row counts as one removed and one "
    "added. To match rows, tag it `unique=[COLUMN]`."
)
_COUNTS = ("rows_before", "rows_after", "added", "removed", "changed")


class _Data(str):
    """A name or value from a model or a database, as opposed to our own words."""

    __slots__ = ()


class _Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Sequence[int] = ()


def print_tables(diffs: Sequence[TableDiff], environment: str) -> None:
    """Write a summary to stdout, and then the details of each table that differs."""
    terminal.result((_headline(diffs, environment), "bold"))
    if diffs:
        terminal.result()
        terminal.table(*_summary(diffs))
    for diff in filter(_has_details, diffs):
        terminal.result()
        terminal.result((diff.model.label, "bold"))
        for note in _notes(diff):
            terminal.result(one_line(note))
        for table in _details(diff.comparison):
            terminal.result()
            terminal.table(*table)


def markdown(diffs: Sequence[TableDiff], environment: str) -> str:
    """Return a comment for a pull request. Users' text is in code spans, so it stays text."""
    head = f"### {_headline(diffs, environment)}"
    ordered = sorted(
        diffs, key=lambda diff: (not (diff.error or _has_details(diff)), _status(diff) == "same")
    )
    lines = _markdown_table(_summary(ordered)).split("\n") if diffs else []
    summary = within(lines, _COMMENT_BYTES // 2)
    sections = [_section(diff) for diff in ordered if diff.error or _has_details(diff)]
    shown = within(sections, _COMMENT_BYTES - size("\n".join(summary)))
    is_cut = len(summary) < len(lines) or len(shown) < len(sections)
    rest = "*The rest does not fit in a comment. Run `diff` with `--assets` to see it.*" * is_cut
    return joined(head, "\n".join(summary), *shown, rest)


def json(diffs: Sequence[TableDiff]) -> str:
    """Return a list with an object for each asset. What is not known is null."""
    encoder = msgspec.json.Encoder(enc_hook=str, decimal_format="number")
    return msgspec.json.format(encoder.encode([_finite(_object(diff)) for diff in diffs])).decode()


def _object(diff: TableDiff) -> dict[str, Any]:
    found = asdict(diff.comparison) if diff.comparison else {}
    order = [found["reordered"]] if found.get("reordered") else []
    return {
        "asset": diff.model.label,
        "status": _status(diff),
        "before": diff.before and str(diff.before),
        "after": diff.after and str(diff.after),
        **{name: found.get(name) for name in _COUNTS},
        **{name: found.get(name, ()) for name in ("key", "columns", "samples")},
        "notes": (*diff.notes, *order, *found.get("notes", ()), *found.get("tolerated", ())),
        "error": diff.error or None,
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and null would hide them."""
    if isinstance(value, Mapping):
        return {str(name): _finite(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float | Decimal) and not math.isfinite(value) else value


def _status(diff: TableDiff) -> str:
    if diff.comparison is None:
        return "failed" if diff.error else "skipped"
    if diff.before is None:
        return "new"
    return "changed" if diff.comparison.differs else "same"


def _has_details(diff: TableDiff) -> bool:
    tolerated = diff.comparison and diff.comparison.tolerated
    return _status(diff) in ("new", "changed") or bool(diff.notes or tolerated)


def _headline(diffs: Sequence[TableDiff], environment: str) -> str:
    if not diffs:
        return f"The environment {environment} has no tables." if environment else "No tables."
    statuses = list(map(_status, diffs))
    differing = statuses.count("new") + statuses.count("changed")
    verb = "differs" if differing == 1 else "differ"
    where = f"in {environment} {verb} from production" if environment else f"{verb} from the models"
    others = statuses.count("failed") + statuses.count("skipped")
    rest = f", and {others:,} could not be compared" * bool(others)
    return f"{differing:,} of {counted(len(diffs), 'table')} {where}{rest}."


def _summary(diffs: Sequence[TableDiff]) -> _Table:
    def counts(found: Comparison | None) -> Iterator[str]:
        return (f"{getattr(found, name):,}" if found else "" for name in _COUNTS)

    return _Table(
        ["Asset", "Status", *(name.replace("_", " ").capitalize() for name in _COUNTS)],
        [[_Data(diff.model.label), _status(diff), *counts(diff.comparison)] for diff in diffs],
        range(2, 7),
    )


def _notes(diff: TableDiff) -> Iterator[str]:
    yield from diff.notes
    if (found := diff.comparison) and diff.before:
        if found.reordered:
            yield _Data(found.reordered)
        if found.key:
            yield _Data(f"Key: {', '.join(found.key)}")
        else:
            yield from map(_Data, found.notes) if found.notes else [_NO_KEY]
        yield from map(_Data, found.tolerated)


def _details(found: Comparison | None) -> Iterator[_Table]:
    if found is None:
        return
    if rows := [row for row in map(_column_row, found.columns) if row]:
        headers = "Column", "Type", "Rows changed", "Total before", "Total after"
        yield _Table(headers, rows, (2, 3, 4))
    if whole := [sample for sample in found.samples if sample.change != "changed"]:
        names = list(dict.fromkeys([*found.key, *whole[0].row]))[:_SAMPLE_COLUMNS]
        cells = [[each.change, *(_cell(each.row[name]) for name in names)] for each in whole]
        yield _Table(["Row", *map(_Data, names)], cells)
    if changed := [row for sample in found.samples for row in _changed_cells(sample, found.key)]:
        yield _Table([*map(_Data, found.key), "Column", "Before", "After"], changed)


def _column_row(column: ColumnComparison) -> list[str]:
    """Return a row for a column that has changed or has a total."""
    old, new = column.type_before, column.type_after
    totals = [_total(column.total_before), _total(column.total_after)]
    if old == new and not (column.changed or any(totals)):
        return []
    if old and new:
        type_ = new if old == new else f"{old} → {new}"
    else:
        type_ = f"added: {new}" if new else f"dropped: {old}"
    changed = f"{column.changed:,}" if column.changed else ""
    return [_Data(column.name), _Data(truncated(type_, 2 * _CELL_CHARACTERS)), changed, *totals]


def _changed_cells(sample: RowSample, key: Sequence[str]) -> Iterator[list[str]]:
    for name in list(sample.before)[:_SAMPLE_COLUMNS]:
        values = _cell(sample.before[name]), _cell(sample.row[name])
        yield [*(_cell(sample.row[part]) for part in key), _Data(name), *values]


def _total(total: Total) -> str:
    if total is None:
        return ""
    return f"{total:,.{FLOAT_DIGITS}g}" if isinstance(total, float) else f"{total:,}"


def _cell(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, float):  # With all its digits, since the last may be what differs.
        text = repr(value).removesuffix(".0")
    elif isinstance(value, list | dict | bool):
        text = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode(value).decode()
    else:
        text = str(value)
    # Quoted where a reader could take it for null, or miss its spaces.
    is_unclear = text in ("", "null") or text != text.strip()
    return _Data(truncated(f'"{text}"' if is_unclear else text, _CELL_CHARACTERS))


def _section(diff: TableDiff) -> str:
    error = diff.error and code_block(truncated(diff.error, 2_000), "text")
    tables = map(_markdown_table, _details(diff.comparison))
    return joined(
        f"#### {_span(_Data(diff.model.label))}", *map(_span, _notes(diff)), error, *tables
    )


def _markdown_table(table: _Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(_span(cell).replace("|", "\\|") for cell in cells) + " |"

    rule = ["--:" if at in table.right else ":--" for at in range(len(table.headers))]
    return "\n".join(map(line, (table.headers, rule, *table.rows)))


def _span(text: str) -> str:
    """Escaping is not enough: GitHub still links `@name`, `#12` and `:emoji:` outside code."""
    if not isinstance(text, _Data):
        return text
    inner = one_line(text) or " "
    ticks = "`" * (max(map(len, re.findall("`+", inner)), default=0) + 1)
    pad = " " * ("`" in inner)
    return f"{ticks}{pad}{inner}{pad}{ticks}"
