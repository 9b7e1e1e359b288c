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


@pytest.mark.databases("duckdb")
def test_a_snapshot_is_compared_as_its_build_would_before_and_after_its_adoption(project):
    early, late = "TIMESTAMP '2024-01-01'", "TIMESTAMP '2024-01-02'"
    rows = [f"1, 9, 'old', {early}, {late}", f"1, 10, 'old', {late}, NULL"]
    project.create("history", "id amount stamp valid_from valid_to", *rows)
    project.write("""
        #(dagster) materialize=snapshot merge_key=id track=[amount]
        query: history is orders -> { where: id = 1; select: id, amount, stamp is 'new' }
    """)
    assert not project.diff()["history"].comparison.differs
    assert "it holds" not in project.plan(run={"adopt": ["*"]})["history"]
    project.build(run={"adopt": ["*"]})
    assert not project.diff()["history"].comparison.differs
    project.edit("id, amount,", "id, amount is amount + 1,")
    assert project.diff()["history"].comparison.changed == 1


@pytest.mark.databases("duckdb")
def test_an_environment_says_when_a_table_kept_rows_from_before_the_edit(project):
    project.write("""
        #(dagster) refresh=incremental watermark=id on_change=keep
        query: kept is orders -> { select: id, n is amount * 1 }
    """)
    project.build()
    project.edit("* 1", "* 2")
    project.build("alice")
    found = project.diff("alice")["kept"]
    assert (found.comparison.changed, "kept its old rows" in found.notes[0]) == (1, True)
    project.build("alice", run={"full_refresh": True})
    found = project.diff("alice")["kept"]
    assert (found.comparison.changed, found.notes) == (3, ())
