"""Which columns `diff` matches rows by."""

import pytest


@pytest.mark.databases("duckdb", "postgres")
def test_a_declared_unique_is_the_key_where_there_is_no_other(project):
    rows = "db.table('SCHEMA.raw_orders') -> { select: id, region, amount }"
    project.write(f"""
        #(dagster) unique=[amount, [region, id]] not_null=[region, id]
        query: declared is {rows}
        #(dagster) unique=[amount] refresh=incremental merge_key=id
        query: merged is {rows}
        #(dagster) unique=[region] severity=warn
        query: untrue is {rows}
    """)
    project.build()
    project.database.sql(f"UPDATE {project.schema}.raw_orders SET amount = 11 WHERE id = 1")
    found = {name: each.comparison for name, each in project.diff().items()}
    assert {name: (each.key, each.changed, each.added) for name, each in found.items()} == {
        "declared": (("region", "id"), 1, 0),
        "merged": (("id",), 1, 0),
        "untrue": ((), 0, 1),
    }
