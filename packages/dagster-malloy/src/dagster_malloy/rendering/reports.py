"""Render a notebook's text, code and results as one Markdown document."""

import re
from collections.abc import Sequence

from msgspec import Struct

from dagster_malloy.rendering.fields import Tags
from dagster_malloy.rendering.markdown import NOTE_BYTES, code_block, joined, size
from dagster_malloy.rendering.results import RESULT_BYTES, render_result
from dagster_malloy_warehouses.samples import Sample
from malloy_core.compile.types import Field

REPORT_BYTES = 500_000
REPORT_ROWS = 20
"""How many rows of a result a dashboard or a notebook shows."""
_FENCE = re.compile(r"^(`{3,}(?!.*`)|~{3,})(.*)", re.MULTILINE)


class Prose(Struct, frozen=True):
    """Markdown that the notebook's author wrote."""

    markdown: str


class Result(Struct, frozen=True):
    """A Malloy statement and what it returned."""

    code: str
    fields: Sequence[Field]
    tags: Tags
    sample: Sample


class NotRun(Struct, frozen=True):
    """A `>>>sql` cell."""

    sql: str


def render_report(parts: Sequence[Prose | Result | NotRun]) -> str:
    """Return at most 500 kB of Markdown, with at most 20 rows in each table."""
    blocks: list[str] = []
    left = REPORT_BYTES - NOTE_BYTES
    for part in parts:
        # A result may take a third of the space that is left, so later results have room.
        block = _render(part, min(RESULT_BYTES, left // 3))
        left -= size(block) + 2
        if left < 0:
            cut = f"*The report was cut at {REPORT_BYTES // 1000} kB:"
            blocks.append(f"{cut} showing {len(blocks):,} of its {len(parts):,} parts.*")
            break
        blocks.append(block)
    return joined(*blocks)


def _render(part: Prose | Result | NotRun, budget: int) -> str:
    if isinstance(part, Prose):
        return _closed(part.markdown.strip("\r\n"))
    if isinstance(part, NotRun):
        return joined(code_block(part.sql, "sql"), "*This SQL cell was not run.*")
    code = code_block(part.code, "malloy") if part.code.strip() else ""
    result = render_result(
        part.fields, part.tags, part.sample, max_rows=REPORT_ROWS, budget=budget, with_rows=False
    )
    return joined(code, result)


def _closed(markdown: str) -> str:
    """Close a code fence that a cell left open, so that later cells are not shown as code."""
    opened = ""
    for fence, rest in _FENCE.findall(markdown):
        if not opened:
            opened = fence
        elif fence.startswith(opened) and not rest.strip():
            opened = ""
    return joined(markdown, opened, by="\n")
