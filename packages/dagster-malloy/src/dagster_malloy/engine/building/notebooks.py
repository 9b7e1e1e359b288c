"""A notebook's report: its prose, and the result of each `run:`, in order."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dagster_malloy.engine.querying.bound_query import BoundQuery
from malloy_core.errors import MalloyError
from malloy_core.project.graph import Node
from malloy_core.project.notebook import split_cells
from malloy_core.redaction import redact

if TYPE_CHECKING:
    from dagster_malloy.rendering.reports import NotRun, Prose, Result


def notebook_report(
    notebook: Node, text: str, query_of: Callable[[Node], BoundQuery]
) -> tuple[list["Prose | Result | NotRun"], str]:
    """Return the parts of the report, and what its queries say of the rollups.

    If any `run:` fails, the error lists every one that did.
    """
    # Imported here, since most builds have no notebook.
    from dagster_malloy.engine.building.line_charts import with_outline
    from dagster_malloy.rendering.reports import REPORT_ROWS, NotRun, Prose, Result
    from dagster_malloy.rendering.results import rows_needed

    parts: list[Prose | Result | NotRun] = []
    failures, routings = [], []
    pending = list(reversed(notebook.links.values()))
    for cell in split_cells(notebook.file, text):
        if cell.language == "markdown":
            parts.append(Prose(cell.text))
        elif cell.language == "sql":
            parts.append(NotRun(redact(cell.text.strip())))
        while pending and pending[-1].definition.body[0] < cell.end:
            run = pending.pop()
            try:
                query = query_of(run)
                fields, tags = query.query.fields, query.query.tags
                sample = with_outline(query, query.sample(rows_needed(tags, fields, REPORT_ROWS)))
                code = run.definition.written or run.definition.code
                parts.append(Result(code, fields, tags, sample))
                routings.append(str(query.query.routing))
            except MalloyError as error:
                failures.append(f"The run: at {run.place}: {error}")
    if failures:
        raise MalloyError("\n".join(failures))
    return parts, "; ".join(filter(None, dict.fromkeys(routings)))
