"""A test as a SQL file, with dbt's thresholds written into its query."""

import re
from collections.abc import Iterator

from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.manifest import Node
from dagster_malloy.dbt_import.references import repeats_a_column
from dagster_malloy.dbt_import.sql_text import as_subquery, squeezed

_ANY = ("!=0", "<>0", ">0", ">=1")
_COUNTS = re.compile(r"\b(invalid|fail)_count\b", re.IGNORECASE)
"""A check with such a column passes where it is 0, and a test fails for any row."""


def only_warns(test: Node) -> bool:
    return (test.config.severity or "").lower() == "warn"


def fails_for_any_row(test: Node) -> bool:
    """Tell whether a test has dbt's default thresholds."""
    config = test.config
    limit = squeezed((config.warn_if if only_warns(test) else config.error_if) or "!= 0")
    counts_rows = squeezed(config.fail_calc or "count(*)").lower() == "count(*)"
    return counts_rows and limit in _ANY and config.limit != 0


def with_thresholds(context: Context, test: Node, draft: Draft) -> Iterator[Draft]:
    """Yield a test's check, and a second if it warns sooner than it fails."""
    config = test.config
    warns = {"severity": "warn"}
    has_join = "join" in draft.sql.lower()
    can_show_rows = not (
        _COUNTS.search(draft.sql) or (has_join and repeats_a_column(context, test))
    )
    if fails_for_any_row(test) and can_show_rows:
        draft.tags |= warns if only_warns(test) else {}
        yield draft
        return
    limit = "" if config.limit is None else f"\nlimit {config.limit}"
    rows = as_subquery(draft.sql + limit, context.dialect)
    counted = f"select {config.fail_calc or 'count(*)'} as failures\nfrom {rows} as failing_rows"
    select = (
        f"select failures\nfrom {as_subquery(counted, context.dialect)} as result\nwhere failures"
    )
    warn_if, error_if = config.warn_if or "!= 0", config.error_if or "!= 0"
    warning = Draft(
        draft.name, f"{select} {warn_if}", draft.tags | warns, draft.reviews, draft.notes
    )
    if only_warns(test):
        yield warning
        return
    draft.sql = f"{select} {error_if}"
    yield draft
    if squeezed(warn_if) != squeezed(error_if):
        sql = f"{warning.sql} and not (failures {error_if})"
        yield Draft(f"{draft.name}_warning", sql, warning.tags, list(draft.reviews))
