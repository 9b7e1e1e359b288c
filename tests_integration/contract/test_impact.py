from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.impact.tracing import find_impact
from dagster_malloy.engine.options import GraphOptions, RunOptions
from dagster_malloy.engine.run import Run


def test_a_column_is_followed_through_tables_that_are_not_built(warehouse):
    database, foreseen = warehouse.database, {}
    warehouse.write("query: paid is orders -> { select: id, doubled is amount * 2 }")
    (warehouse.folder / "large.sql").write_text(
        f"-- #(dagster)\nSELECT {database.quote('id')} FROM paid\n"
        f"WHERE {database.quote('doubled')} > 9"
    )
    options = GraphOptions(
        warehouse.folder, execution_mode="warehouse", target_schema=database.schema
    )
    with Run(
        build_graph(Naming(options)), {"db": database.resource}, RunOptions(), (), foreseen
    ) as run:
        found = find_impact([run.context], foreseen, f"{database.table('orders')}.amount")
    assert [each[:3] for each in found][2:] == [
        ("m/paid", "doubled", "value"),
        ("large", None, "filter"),
    ]
