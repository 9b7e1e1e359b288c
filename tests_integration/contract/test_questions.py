from dagster_malloy import MalloyProject


def test_a_question_reads_raw_and_stored_tables(warehouse):
    database = warehouse.database
    (warehouse.folder / "pyproject.toml").write_text(
        f'[tool.dagster-malloy]\ntarget_schema = "{database.schema}"\n'
    )
    warehouse.build("query: spent is orders -> { group_by: users.name; aggregate: revenue }")
    database.sql(f"DELETE FROM {database.table('orders')} WHERE {database.quote('id')} = 1")
    project, given = MalloyProject(warehouse.folder), {"database": database.resource}

    raw = "orders -> { where: users.name != $NAME; group_by: users.name; aggregate: revenue }"
    assert project.query(raw, givens={"NAME": "' OR \\"}, **given).rows() == [
        ("Ann", 20),
        ("Bo", 5),
    ]
    assert project.query("spent -> { aggregate: most is revenue.max() }", **given).item() == 30
    assert [each.name for each in project.describe("orders", **given)][-2:] == ["revenue", "users"]
