"""A project in which dbt builds `middle` from a model that has moved, for another that has."""

import json
import runpy

import dagster as dg
import duckdb

from dagster_malloy.cli.main import main
from tests_integration.dbt_semantics.manifests import model, relationship

READS = {"first": None, "middle": "first", "last": "middle"}


def test_tests_across_the_two_tools_make_no_circle(tmp_path):
    file, nodes = tmp_path / "shop.duckdb", []
    with duckdb.connect(file, config={"autoinstall_known_extensions": False}) as connection:
        for name, read in READS.items():
            sql = f'select id from "shop"."main"."{read}"' if read else "select 1 as id"
            connection.execute(f'CREATE TABLE "{name}" AS {sql}')
            place = {"database": "shop", "schema": "main", "alias": name, "fqn": ["shop", name]}
            needs = {"nodes": [f"model.shop.{read}"] if name == "last" else []}
            node = model(name, compiled_code=sql, depends_on=needs, **place)
            nodes.append(node | {"relation_name": f'"shop"."main"."{name}"'})
    for parent in ("middle", "last"):
        sql = f'select id from "shop"."main"."first" except select id from "shop"."main"."{parent}"'
        names = {"name": f"in_{parent}", "unique_id": f"test.shop.in_{parent}"}
        nodes.append(relationship("first", "id", parent) | names | {"compiled_code": sql})
    metadata = {"project_name": "shop", "adapter_type": "duckdb"}
    metadata["dbt_schema_version"] = "https://schemas.getdbt.com/dbt/manifest/v12.json"
    manifest = {"metadata": metadata, "nodes": {node["unique_id"]: node for node in nodes}}
    (tmp_path / "dbt/target").mkdir(parents=True)
    (tmp_path / "dbt/dbt_project.yml").write_text("name: shop")
    (tmp_path / "dbt/target/manifest.json").write_text(json.dumps(manifest))
    output = tmp_path / "new"
    places = [tmp_path / "dbt", "--output", output, "--database", file]
    assert not main(["import-dbt", *map(str, places), "--keep", "middle"])

    assets = runpy.run_path(str(output / "definitions.py"))["assets"]
    assert assets.asset_deps[dg.AssetKey("first")] == set()
    assert dg.AssetKey("middle") in assets.asset_deps[dg.AssetKey("last")]
    assert (output / "models/semantic/middle.malloy").is_file()
    assert {key.to_user_string() for key in assets.check_keys} == {"last:in_last"}
    report = (output / "IMPORT.md").read_text()
    assert "It stays in dbt, which builds its last table.\n  - `in_middle`" in report
    assert 'MOVED = (\n    "first last "' in report
    assert '"model.shop.middle": [["first"]]' in report  # It names that table with no `ref`.
    assert '"--indirect-selection", "buildable"' in report
