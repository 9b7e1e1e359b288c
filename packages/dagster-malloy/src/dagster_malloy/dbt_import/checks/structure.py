"""Tests of a table's columns, whose answer dbt works out as it compiles.

Their SQL reads no table, and so could never fail again. A contract takes their place.
"""

from collections.abc import Sequence

from dagster_malloy.dbt_import.context import Context
from dagster_malloy.dbt_import.manifest import Node

_AT_ONCE = 20


def reads_no_table(context: Context, test: Node) -> bool:
    sql = test.compiled_code or ""
    inputs = [table.node for table in context.inputs_of(test)]
    names = (node.relation_name or "" for node in inputs)
    is_read = test.extra_ctes or any(name.rpartition(".")[2] in sql for name in names)
    return bool(inputs) and not is_read and context.reaches[test.unique_id].lists_columns


def failing(context: Context, tests: Sequence[Node]) -> set[str]:
    """Return the ids of those that fail. Their SQL holds only constants."""
    found = set()
    for start in range(0, len(tests), _AT_ONCE):
        counts = [
            f"SELECT {number} AS id, COUNT(*) AS n FROM (\n{test.compiled_code}\n) AS test"
            for number, test in enumerate(tests[start : start + _AT_ONCE], start)
        ]
        rows = context.adapter.execute("\nUNION ALL ".join(counts))
        found |= {tests[number].unique_id for number, failures in rows if failures}
    return found
