"""A rollup in each command."""

import json
from datetime import timedelta

import duckdb
import pytest

from dagster_malloy import MalloyError, MalloyProject

ROLLUP = "m/orders__rollup__region"
MODEL = """
source: orders is db.table('raw_orders') extend {
  #@ preaggregate grain="region"
  measure: revenue is amount.sum(), basket is amount.avg()
}
#(dagster) refresh=incremental merge_key=region
query: regions is orders -> { group_by: region; aggregate: revenue }
query: ids is orders -> { group_by: id; aggregate: revenue }
"""
TOTAL = "orders -> { aggregate: revenue, basket }"


def test_a_rollup_is_planned_built_explained_and_exported(tmp_path, command):
    models, file = tmp_path / "models", tmp_path / "shop.duckdb"
    models.mkdir()
    (models / "m.malloy").write_text(MODEL)

    def sql(statement):
        with duckdb.connect(file) as connection:
            connection.execute(statement)

    def run(name, *more, folder=models):
        code, out, err = command(name, folder, "--database", file, *more)
        assert code == 0, out + err
        return out

    def plan(*more):
        return {
            x["asset"]: x.get("rollup") for x in json.loads(run("plan", "--format=json", *more))
        }

    sql("CREATE TABLE raw_orders AS FROM (VALUES (1, 'n', 10), (2, 's', 20)) t(id, region, amount)")
    run("validate")
    lacks = f"none was read: {ROLLUP} does not have `id` in its grain"
    assert plan() == {ROLLUP: None, "m/regions": f"read {ROLLUP}", "m/ids": lacks}
    run("build")
    assert "built by another run" in plan("--assets", "regions")["m/regions"]
    assert f"\n  Rollup: read {ROLLUP}.\n" in run("plan", "--full-refresh")

    sql("UPDATE raw_orders SET amount = 40 WHERE id = 2")
    assert "nothing shows whether raw_orders has changed" in run(
        "show", "--query", TOTAL, "--explain"
    )
    show = "--query", TOTAL, "--explain", "--format", "csv"
    assert run("show", *show) == "revenue,basket\n50,25.0\n"
    assert run("show", *show, "--max-age", "1 day") == "revenue,basket\n30,15.0\n"
    assert command("show", models, "--query", TOTAL, "--max-age", "soon")[0] == 2
    project = MalloyProject(models)
    assert project.query(TOTAL, database=file, max_age=timedelta(hours=1)).rows() == [(30, 15)]
    with pytest.raises(MalloyError, match="timedelta"):
        project.query(TOTAL, database=file, max_age=3600)

    run("export", "--output", tmp_path / "out")
    assert "preaggregate" not in (tmp_path / "out" / "m.malloy").read_text()
    stored = "orders__rollup__region -> { aggregate: stored is revenue.sum() }"
    compiled = command("compile", tmp_path / "out" / "m.malloy", stored, "--database", file)[1]
    with duckdb.connect(file) as connection:
        assert connection.sql(compiled).fetchall() == [(30,)]
