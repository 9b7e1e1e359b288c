"""Render rows as a table. Markdown cannot nest tables, so a nest adds columns to its parent."""

from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from dagster_malloy.rendering.charts import NoChart, plan_chart, requested_kind
from dagster_malloy.rendering.fields import Row, Rows, has, is_nest, is_number, label, nested
from dagster_malloy.rendering.markdown import NOTE_BYTES, counted, escape, joined, size, within
from dagster_malloy.rendering.pictures import picture
from dagster_malloy.rendering.values import NULL, value_text
from malloy_core.compile.types import Field

MAX_COLUMNS = 100
NEST_ROWS = (5, 3, 2, 1)
"""How many rows a nest shows at each level of nesting."""

_Lines = list[list[str]]


def table(result: Rows, max_rows: int, budget: int) -> str:
    rows = result.rows[:max_rows]
    drawn, undrawn = _nested_charts(result.fields, rows)
    reasons = joined(*within(undrawn, budget // 4), by=" ")
    columns = list(_columns(result.fields, drawn))
    head = joined(
        _line([escape(name) for name, _ in columns]),
        _line(["--:" if numeric else ":--" for _, numeric in columns]),
        by="\n",
    )
    budget -= size(head) + size(reasons) + NOTE_BYTES
    blocks = ("\n".join(map(_line, _lines(result.fields, row, drawn))) for row in rows)
    body = within(blocks, budget) if columns else []
    notes = joined(
        "*No rows.*" if result.total == 0 else counted(len(body), result.total, "rows"),
        counted(min(len(columns), MAX_COLUMNS), len(columns), "columns"),
        reasons,
        by=" ",
    )
    return joined(joined(head, *body, by="\n") if columns and budget >= 0 else "", notes)


def _nested_charts(
    fields: Sequence[Field], rows: Sequence[Row]
) -> tuple[frozenset[str], list[str]]:
    """Return the names of the nests that are drawn as charts, and a note for each that is not."""
    drawn: set[str] = set()
    notes: dict[str, str] = {}
    for field in filter(is_nest, fields):
        for row in rows:
            try:
                if plan_chart(nested(field, row)):
                    drawn.add(field.name)
                    notes.pop(field.name, None)
                    break
            except NoChart as reason:
                notes[field.name] = reason.note(of=label(field))
    too_deep = NoChart("a table draws charts only in its first level of nests")
    inner = [field for nest in fields if nest.name not in drawn for field in _charts_in(nest)]
    return frozenset(drawn), [*notes.values(), *(too_deep.note(of=label(f)) for f in inner)]


def _charts_in(nest: Field) -> Iterator[Field]:
    for field in filter(is_nest, nest.fields):
        yield from [field] if requested_kind(field.tags) else _charts_in(field)


def is_list(field: Field) -> bool:
    return has(field.tags, "list", "list_detail")


def listed(nest: Rows, max_rows: int) -> str:
    """Render `# list` as "a, b", and `# list_detail` as "a (1), b (2)"."""
    fields = nest.fields[: 2 if has(nest.tags, "list_detail") else 1]
    pattern = "{} ({})" if len(fields) == 2 else "{}"
    items = [
        pattern.format(*(value_text(row.get(field.name), field) for field in fields))
        for row in nest.rows[:max_rows]
    ]
    return joined(escape(", ".join(items)) or NULL, _more(nest, len(items)), by=" ")


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(islice(cells, MAX_COLUMNS))} |"


def _spreads(field: Field, drawn: frozenset[str]) -> bool:
    """Whether a field is a nest that takes a column for each of its own fields."""
    return is_nest(field) and not is_list(field) and field.name not in drawn


def _columns(
    fields: Sequence[Field], drawn: frozenset[str] = frozenset()
) -> Iterator[tuple[str, bool]]:
    """Yield each column's heading, and whether it holds numbers."""
    for field in fields:
        if _spreads(field, drawn):
            for name, numeric in _columns(field.fields):
                yield f"{label(field)} \u203a {name}", numeric
        else:
            yield label(field), is_number(field)


def _lines(
    fields: Sequence[Field], row: Row, drawn: frozenset[str] = frozenset(), depth: int = 0
) -> _Lines:
    """Return the cells of one row, on as many lines as its longest nest needs."""
    if not any(_spreads(field, drawn) for field in fields):
        return [[_cell(field, row) for field in fields]]
    blocks = [
        _nest_lines(nested(field, row), depth) if _spreads(field, drawn) else [[_cell(field, row)]]
        for field in fields
    ]
    return [
        [
            cell
            for block in blocks
            for cell in (block[i] if i < len(block) else [""] * len(block[0]))
        ]
        for i in range(max(map(len, blocks)))
    ]


def _nest_lines(nest: Rows, depth: int) -> _Lines:
    rows = nest.rows[: NEST_ROWS[min(depth, len(NEST_ROWS) - 1)]]
    lines = [line for row in rows for line in _lines(nest.fields, row, depth=depth + 1)]
    if closing := _more(nest, len(rows)) if rows else NULL:
        lines.append([closing] + [""] * (len(list(_columns(nest.fields))) - 1))
    return lines


def _more(nest: Rows, shown: int) -> str:
    if nest.total is None:
        return "*… more*"
    return f"*… {nest.total - shown} more*" if nest.total > shown else ""


def _cell(field: Field, row: Row) -> str:
    if not is_nest(field):
        return escape(value_text(row.get(field.name), field))
    nest = nested(field, row)
    try:
        if chart := plan_chart(nest):
            return joined(picture(chart, small=True), chart.notes, by=" ")
    except NoChart as reason:
        values = listed(replace(nest, tags={"list_detail": True}), 2 * NEST_ROWS[0])
        return joined(values, reason.note(), by=" ")
    return listed(nest, 2 * NEST_ROWS[0])
