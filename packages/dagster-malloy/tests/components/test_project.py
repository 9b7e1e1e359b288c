import os
import subprocess
import sys
import textwrap
from pathlib import Path

import dagster as dg
import pytest

from dagster_malloy import (
    DuckDBConnectionComponent,
    MalloyError,
    MalloyProjectComponent,
    MalloyResource,
)


def test_a_project_builds_tables_with_no_resources_of_the_users(project, shop):
    shop.write(project.BY_USER + project.CHECK)
    project.malloy(target_schema="2024", materialization_mode="view")
    result = project.run()
    assert shop.sql('FROM "2024".by_user') == [("Ann", 30), ("Bo", 5)]
    assert shop.tables()["by_user"] == "VIEW"
    assert [check.passed for check in result.get_asset_check_evaluations()] == [True]
    assert list(Path.cwd().iterdir()) == []


def test_with_no_attributes_the_models_beside_the_file_become_dataframes(project):
    project.write("marts/defs.yaml", "type: dagster_malloy.MalloyProjectComponent")
    project.write("marts/n.csv", "n\n1\n2\n")
    project.write(
        "marts/m.malloy", "query: q is duckdb.table('n.csv') -> { aggregate: t is n.sum() }"
    )
    assert project.run().asset_value(["m", "q"]).rows() == [(3,)]


def test_paths_start_from_the_components_folder(project, shop):
    shop.write({"m.malloy": "query: q is orca.table('n.csv') -> { select: n }"})
    project.write("marts/files/n.csv", "n\n7\n")
    project.write("marts/orca.json", '{"connections": {"orca": {"is": "duckdb"}}}')
    project.malloy(
        connection=None,
        config_path="orca.json",
        project_dir="files",
        manifest_path="manifest.json",
        cli_path="./bin/malloy-cli",
    )
    assert project.run().asset_value(["m", "q"]).rows() == [(7,)]
    assert (project.defs / "marts/manifest.json").is_file()
    [resource] = project.load().resources.values()
    assert resource.cli_path == str(project.defs / "marts/bin/malloy-cli")


def test_a_trusted_manifest_is_not_rebuilt(project, shop):
    project.malloy(manifest_path="manifest.json")
    project.load()
    shop.write(project.BY_USER + "query: later is users -> { select: * }")
    project.malloy(manifest_path="manifest.json", auto_recompile_if_stale=False)
    assert set(project.edges()) == {"m/users", "m/orders", "m/by_user"}


def test_givens_keep_the_type_that_the_yaml_gives_them(project, shop, monkeypatch):
    shop.write("""
        ##! experimental.givens
        given: LEAST :: number, LABEL :: string, SINCE :: date
        query: q is orders -> {
          where: amount >= $LEAST and placed >= $SINCE
          select: id, label is $LABEL
        }
    """)
    monkeypatch.setenv("LEAST", "10")
    project.write(
        "marts/defs.yaml",
        f"""
        type: dagster_malloy.MalloyProjectComponent
        attributes:
          path: ../../models
          connection: "{project.WAREHOUSE}"
          preview_rows: 0
          givens:
            LEAST: "{{{{ env.LEAST }}}}"
            LABEL: "1.10"
            SINCE: 2024-02-01
        """,
    )
    built = project.run().get_asset_materialization_events()[-1].materialization
    assert shop.sql("FROM q") == [(2, "1.10")]
    assert "preview" not in built.metadata


def test_the_users_own_resources_can_be_named_instead(project, shop):
    project.malloy(connection=None, db_resource_key="duckdb", resource_key="malloy")
    resources = {"duckdb": shop.duckdb, "malloy": MalloyResource()}
    assert set(project.load(**resources).resources) == set(resources)
    project.run(resources)
    assert shop.sql("FROM by_user") == [("Ann", 30), ("Bo", 5)]


def test_the_ops_settings_are_passed_on(project):
    project.malloy(
        pool="warehouse",
        op_tags={"team": "data"},
        retry_policy={"max_retries": 2, "delay": 3, "backoff": "exponential", "jitter": "full"},
    )
    op = project.load().assets[0].op
    assert (op.name, op.pool, op.tags["team"]) == ("malloy_marts", "warehouse", "data")
    assert op.retry_policy == dg.RetryPolicy(2, 3, dg.Backoff.EXPONENTIAL, dg.Jitter.FULL)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"db_resource_key": "duckdb"}, "either connection or db_resource_key"),
        ({"resource_key": "malloy", "threads": 2}, "threads would be ignored"),
        ({"execution_mode": "warehous"}, "'warehouse'"),
        ({"path": "missing"}, "marts/missing does not exist"),
        ({"threads": 0}, "threads"),
        ({"partitions_def": "daily"}, "PartitionsDefinition"),
        ({"partitions_def": {"type": "daily", "start_date": "2024-01-01", "day_offset": 1}}, "no day_offset"),
        ({"connection": None, "target_schema": "marts"}, "Add a `connection`"),
        ({"target_schema": "{{ env.UNSET }}"}, "UNSET is not set"),
        ({"target_schema": "{{env.UNSET}}_marts"}, "UNSET is not set"),
        ({"connection": "warehouse"}, "context.load_component('warehouse')"),
    ],
)  # fmt: skip
def test_wrong_attributes_are_refused_by_name(project, attributes, message):
    project.malloy(**attributes)
    assert message in project.refusal().replace(os.sep, "/")


def test_a_component_made_in_python_takes_absolute_paths_only(project, shop):
    context = dg.ComponentTree.for_test().load_context
    warehouse = DuckDBConnectionComponent(database=shop.duckdb.database)
    for connection in (warehouse, shop.duckdb):
        component = MalloyProjectComponent(path=shop.write(project.BY_USER), connection=connection)
        component.build_defs(context).resolve_implicit_global_asset_job_def().execute_in_process()
        assert shop.sql("FROM by_user") == [("Ann", 30), ("Bo", 5)]
        shop.sql("DROP TABLE by_user")
    with pytest.raises(MalloyError, match="must be absolute"):
        MalloyProjectComponent(path="models").build_defs(context)
    with pytest.raises(MalloyError, match="must be absolute"):
        DuckDBConnectionComponent(database="shop.duckdb").connect_and_execute("SELECT 1")


def test_a_subclass_changes_the_specs_and_the_body(project, shop):
    project.write(
        "marts/custom.py",
        """
        import dagster as dg
        from dagster_malloy import MalloyProjectComponent, MalloyRunConfig

        class Config(MalloyRunConfig):
            note: str = ""

        class Custom(MalloyProjectComponent):
            team: str

            def get_asset_spec(self, data):
                return super().get_asset_spec(data).replace_attributes(owners=[f"team:{self.team}"])

            def get_table_name(self, data):
                return f"mart_{data.query_info.name}"

            def get_upstream_asset_key(self, data):
                return dg.AssetKey(["raw", *data.parts])

            def execute(self, context, malloy, config: Config, audit: dg.ResourceParam[list]):
                yield from super().execute(context, malloy)
                audit.append(config.note)
        """,
    )
    project.malloy(type=".custom.Custom", team="bi", translation={"group_name": "g"}, name="op")
    audit = []
    spec = project.load(audit=audit).assets[0].get_asset_spec(dg.AssetKey(["m", "users"]))
    assert (spec.owners, spec.group_name) == (["team:bi"], "g")
    assert [dep.asset_key.path for dep in spec.deps] == [["raw", "users"]]
    project.run({"audit": audit}, run_config={"ops": {"op": {"config": {"note": "done"}}}})
    assert audit == ["done"]
    assert shop.sql("FROM mart_by_user") == [("Ann", 30), ("Bo", 5)]


def test_each_step_of_loading_imports_only_what_it_needs(project):
    project.malloy()
    project.load()
    script = f"""
        import sys
        import dagster_malloy
        assert "dagster" not in sys.modules
        from dagster_malloy import load_malloy_assets
        assert "dagster_malloy.components" not in sys.modules
        import dagster as dg, pathlib, {project.package} as defs
        assert dg.ComponentTree.from_module(defs, pathlib.Path.cwd()).build_defs("marts").assets
        print(sorted({{"duckdb", "polars", "pyarrow", "sqlglot", "py_mini_racer"}} & set(sys.modules)))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


def test_the_projects_settings_are_the_defaults_of_the_attributes(project, shop):
    settings = 'models = "models"\ntarget_schema = "marts"\ndatabase = "shop.duckdb"'
    (shop.folder / "pyproject.toml").write_text(f"[tool.dagster-malloy]\n{settings}")
    project.add("marts", "dagster_malloy.MalloyProjectComponent")
    assert project.run().success
    project.malloy(target_schema="other")
    assert project.run().success
    found = shop.sql("SELECT schema_name FROM duckdb_tables() WHERE table_name = 'by_user'")
    assert sorted(found) == [("marts",), ("other",)]


def test_two_components_share_a_folder_of_sql_models(shop, project):
    model = "-- #(dagster)\nFROM {}"
    shop.write({"staging/paid.sql": model.format("orders"), "marts/q.sql": model.format("paid")})
    project.malloy("staging", select="staging", translation={"key": "stg_{{ name }}"})
    project.malloy("marts", select="marts")
    assert project.edges() == {"stg_paid": {"orders"}, "marts/q": {"stg_paid"}}
    assert project.load().resolve_implicit_global_asset_job_def().execute_in_process().success
    assert shop.sql("SELECT count(*) FROM q") == [(3,)]
