"""An import on each database, from a manifest in the spelling of that database's dbt adapter."""

import dagster as dg
import pytest

from dagster_malloy import MalloyResource, load_malloy_assets
from dagster_malloy.dbt_import.destination import Destination
from dagster_malloy.dbt_import.folder import DbtFolder
from dagster_malloy.dbt_import.importer import import_project
from dagster_malloy.dbt_import.writing import write_project
from malloy_core.config import Config
from tests_integration.dbt.projects import Project

LATEST = "{% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}"
AT_MOST = "select {column_name} from {model} where {column_name} > {most}"


@pytest.mark.databases("postgres")
def test_a_column_is_named_as_in_sql_where_two_differ_only_in_case(database, tmp_path):
    select = 'select 1 as id, 2 as "ID"'
    database.sql(f"CREATE TABLE {database.table('twins')} AS {select}")
    project = Project(tmp_path, "postgres", database.adapter().default_database(), database.schema)
    columns = {"ID": {"name": "ID", "quote": True, "description": "Theirs."}}
    project.add("model", "twins", select, columns=columns)
    project.test("not_null", "twins", "ID", "select * from {model} where {column_name} is null")
    destination = Destination("postgres", database.resource, Config(), {})
    imported = import_project(DbtFolder(project.write()), destination, tmp_path / "new", (), True)
    assert "not_null=[id]" in imported.files["models/twins.sql"]
    assert 'descriptions { ID="Theirs." }' in imported.files["models/twins.sql"]


def test_an_import_adopts_and_continues_the_tables(database, tmp_path):
    adapter, table = database.adapter(), database.table
    row = "SELECT {} AS id, '{}' AS code, CAST('{} 00:00:00' AS TIMESTAMP) AS seen".format
    database.sql(f"CREATE TABLE {table('events')} AS {row(2, 'de', '2024-01-02')}")
    database.sql(f"CREATE TABLE {table('kept_events')} AS {row(1, 'fr', '2024-01-01')}")
    database.sql(f"CREATE TABLE {table('rates')} AS SELECT 'de' AS code, 1 AS vat")
    database.hand_over("events", "kept_events", "rates")

    project = Project(tmp_path, database.name, adapter.default_database(), database.schema)
    project.add("source", "events")
    vat = "19" if database.name == "duckdb" else "19%"  # Only there does dbt not read it itself.
    project.file("seeds/rates.csv", f"code,vat\nde,{vat}\nfr,NULL\n")
    project.add("seed", "rates")
    incremental = {"materialized": "incremental", "unique_key": "ID"}
    incremental |= {"incremental_strategy": "merge"}
    project.add(
        "model", "kept_events", "select * from {{ source('raw', 'events') }}" + LATEST, incremental
    )
    project.add(
        "model",
        "taxed",
        "select e.id, r.vat from {{ ref('kept_events') }} as e"
        " join {{ ref('rates') }} as r on r.code = e.code",
        alias="taxed_events",
    )
    snapshot = {"unique_key": "id", "strategy": "timestamp", "updated_at": "seen"}
    project.add("snapshot", "history", "select * from {{ ref('kept_events') }}", snapshot)
    project.test("unique", "kept_events", "id", "select 1 as n from {model} where false")
    project.test("at_most", "kept_events", "id", AT_MOST, most=5)
    project.test("at_most", "taxed", "vat", AT_MOST, {"severity": "warn"}, most=5)

    output = tmp_path / "new"
    destination = Destination(database.name, database.resource, Config(), {})
    imported = import_project(DbtFolder(project.write()), destination, output, (), True)
    write_project(output, imported.files)
    assert "watermark=id" in imported.files["models/kept_events.sql"].lower()

    assets = load_malloy_assets(
        output / "models", db_resource_key={database.name: "db"}, name="all"
    )
    result = dg.materialize(
        [assets],
        resources={"malloy": MalloyResource(), "db": database.resource},
        run_config={"ops": {"all": {"config": {"adopt": ["*"]}}}},
    )
    checks = {each.check_name.lower(): each.passed for each in result.get_asset_check_evaluations()}
    assert checks == {"unique_id": True, "at_most_id": True, "at_most_vat": False}

    def rows(columns, name):
        return sorted(map(tuple, database.sql(f"SELECT {columns} FROM {table(name)}")))

    assert rows("id, vat", "taxed_events") == [(1, None), (2, 19)]
    assert rows("id, LENGTH(dbt_scd_id), dbt_valid_to", "history") == [(1, 32, None), (2, 32, None)]
