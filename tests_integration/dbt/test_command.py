"""What `import-dbt` refuses, keeps in dbt and leaves alone, on manifests that we write."""

import json
import re

import duckdb
import pytest

from dagster_malloy.cli.main import main
from dagster_malloy.dbt_import.destination import without_credentials
from tests_integration.dbt.projects import Project

ORDERS = "select * from {{ source('raw', 'orders') }}"
IF = "{% if is_incremental() %} BLOCK {% endif %}"
LATER = ORDERS + IF


@pytest.fixture
def project(tmp_path, capsys):
    project, output = Project(tmp_path), tmp_path / "new"
    project.add("source", "orders")

    def sql(statement):
        with duckdb.connect(tmp_path / "shop.duckdb") as connection:
            return connection.execute(statement).fetchall()

    def command(*arguments):
        return main([str(each) for each in arguments]), "".join(capsys.readouterr())

    def run(*flags, to=output, **sections):
        folder = project.write(**sections) if project.nodes else project.folder
        database = tmp_path / "shop.duckdb"
        return command("import-dbt", folder, "--output", to, "--database", database, *flags)

    def files(*flags, **sections):
        code, printed = run(*flags, **sections)
        assert code == 0, printed
        return {file.name: file.read_text() for file in output.rglob("*") if file.is_file()}

    sql(
        "CREATE TABLE orders AS SELECT 1 AS id, DATE '2024-01-05' AS day, TIMESTAMP '2024-01-05' AS seen"
    )
    project.sql, project.command, project.run, project.files = sql, command, run, files
    project.output = output
    return project


def incremental(project, name, block, built="SELECT * FROM orders", around=LATER, **config):
    project.sql(f"CREATE TABLE {name} AS {built}")
    sql = around.replace("BLOCK", block) if block else ORDERS
    project.add("model", name, sql, {"materialized": "incremental", "unique_key": "id", **config})


def test_a_manifest_that_cannot_be_used_gets_the_command_to_run(project):
    def refusal():
        code, printed = project.run()
        assert (code, "dbt compile --full-refresh" in printed) == (1, True), printed
        assert not project.output.exists()
        return printed

    nodes, project.nodes = project.nodes, {}
    assert "does not exist" in refusal()
    project.file("target/manifest.json", '{"metadata": ')
    assert "is not a dbt manifest" in refusal()
    project.nodes = nodes
    project.add("model", "parsed", ORDERS, compiled_code=None)
    assert 'no compiled SQL for 1 node, such as "parsed"' in refusal()
    del project.nodes["parsed"]
    incremental(project, "latest", "where day > current_date - 3")
    project.nodes["latest"]["compiled_code"] += " where day > current_date - 3"
    assert "compiled for an incremental run" in refusal()
    project.metadata["dbt_schema_version"] = "https://schemas.getdbt.com/dbt/manifest/v11.json"
    assert "unknown format" in refusal()


def test_flags_that_do_not_fit_the_project_are_refused(project):
    project.add("model", "stg_orders", ORDERS)
    assert "matches no model" in project.run("--keep", "marts/*")[1]
    assert "would mix" in project.run(to=project.folder / "models" / "new")[1]
    project.metadata["adapter_type"] = "snowflake"
    assert "malloy-config.json" in project.run()[1]
    assert not project.output.exists()


def test_incremental_logic_becomes_tags_and_never_a_plain_table(project):
    twice = "SELECT * FROM orders UNION ALL SELECT * FROM orders"
    highest = "(select max(seen) from {{ this }})"
    cases = {
        "plain": (f"where seen > {highest}", {}),
        "reversed": (f"-- Only new rows.\nand {highest} <= orders.seen", {"around": f"{ORDERS} where id > 0 {IF}"}),
        "in_cte": (f"where seen > {highest}", {"around": f"with o as ({LATER}) select o.* from o join (select 1 as id) as c using (id)"}),
        "both_branches": (f"where seen > {highest}", {"around": f"{LATER} union all {LATER}"}),
        "one_branch": (f"where seen > {highest}", {"around": f"{ORDERS} union all {LATER}"}),
        "after_or": (f"and seen > {highest}", {"around": f"{ORDERS} where id = 1 or id = 2 {IF}"}),
        "in_subquery": (f"where seen > {highest}", {"around": f"{ORDERS} where id in (select id from ({LATER}) as e)"}),
        "in_on": (f"and o.seen > {highest}", {"around": f"{ORDERS} as o left join (select 1 as n) as c on n = id {IF}"}),
        "joined": (f"where e.seen > {highest}", {"around": f"select o.* from ({ORDERS}) as o join ({ORDERS}) as e using (id) {IF}"}),
        "midnight": ("where seen >= (select max(seen)::date from {{ this }})", {}),
        "hours": (f"where seen >= {highest} - interval '36 hours'", {}),
        "days": ("where day >= (select max(day) - 2 from {{ this }})", {}),
        "appended": (f"where seen > {highest}", {"incremental_strategy": "append"}),
        "joined_key": ("", {"unique_key": "id || '-' || cast(day as varchar)"}),
        "batches": ("", {"incremental_strategy": "microbatch", "unique_key": None, "event_time": "seen", "batch_size": "day", "lookback": 2, "begin": "2024-01-01T12:00:00"}),
        "periods": ("where day >= _dbt_max_partition", {"incremental_strategy": "insert_overwrite", "partition_by": {"field": "day"}}),
        "other_column": (f"where day > {highest}", {}),
        "two_terms": (f"where seen > {highest} or id < 5", {}),
        "some_columns": (f"where seen > {highest}", {"merge_update_columns": ["day"]}),
        "custom": ("", {"materialized": "insert_by_period"}),
        "no_key": ("where day > current_date", {"unique_key": None}),
        "false_key": (f"where seen > {highest}", {"built": twice}),
        "null_watermark": (f"where seen > {highest}", {"built": "SELECT id, day, NULL::date AS seen FROM orders"}),
    }  # fmt: skip
    for name, (block, config) in cases.items():
        incremental(project, name, block, **config)
    files = project.files()

    def tags(name):
        text = files.get(f"{name}.sql", "")
        return " ".join(re.findall(r'review|(?:watermark|merge_key|lookback)=(?:".*?"|\[.*?\]|\w+)', re.sub('review=.*', "review", text)))  # fmt: skip

    assert {name: tags(name) for name in cases} == {
        **dict.fromkeys(("plain", "reversed"), "watermark=seen merge_key=id"),
        **dict.fromkeys(("in_cte", "both_branches"), "watermark=seen merge_key=id"),
        **dict.fromkeys(("one_branch", "after_or", "in_subquery"), "review merge_key=id"),
        **dict.fromkeys(("in_on", "joined"), "review merge_key=id"),
        "midnight": 'watermark=seen merge_key=id lookback="1 day"',
        "hours": 'watermark=seen merge_key=id lookback="36 hours"',
        "days": 'watermark=day merge_key=id lookback="2 days"',
        "appended": "watermark=seen",
        "joined_key": "merge_key=[id, day]",
        "batches": 'watermark=seen lookback="3 days"',
        "periods": "watermark=day",
        **dict.fromkeys(("other_column", "two_terms", "some_columns"), "review merge_key=id"),
        **dict.fromkeys(("custom", "null_watermark"), "review merge_key=id"),
        **dict.fromkeys(("no_key", "false_key"), ""),
    }
    assert files["batches.sql"].endswith("where seen >= '2024-01-01'\n")
    assert "`false_key`" in files["IMPORT.md"]
    assert "`no_key`" in files["IMPORT.md"]


def test_no_value_of_an_environment_variable_and_no_password_is_written(project):
    secret, variable = "hunter2hunter2", "{{ env_var('KEY') }}"
    project.file("dbt_project.yml", f'name: shop\nvars:\n  shop:\n    salt: "{variable}"\n')
    project.file("models/all.yml", f'models:\n- name: described\n  description: "{variable}"\n')
    holds = {"compiled_code": f"select '{secret}' as s"}
    project.add("model", "direct", f"select '{variable}' as s", **holds)
    project.add("model", "by_var", "select '{{ var('salt') }}' as s", **holds)
    project.add("model", "by_macro", "select '{{ outer() }}' as s", **holds)
    project.add("model", "by_profile", "select '{{ target.user }}' as s", **holds)
    project.add("model", "inner", f"select '{variable}'", {"materialized": "ephemeral"}, **holds)
    project.add("model", "by_ephemeral", extra_ctes=[{"id": "model.shop.inner"}], **holds)
    project.add(
        "model", "described", ORDERS, description=secret, patch_path="shop://models/all.yml"
    )
    project.add("model", "granted", ORDERS, {"grants": {"select": [secret]}}, unrendered_config={"grants": {"select": [variable]}})  # fmt: skip
    project.add("model", "literal", f"from postgres_scan('host=db password={secret}', 'a', 'b')")
    project.add("model", "clean", "{# env_var('KEY') #} select 1 as s", {"post-hook": [{"sql": secret}]}, compiled_code="select 1 as s")  # fmt: skip
    project.test("accepted_values", "clean", "s", f"from {{model}} where s = '{secret}'", values=[variable])  # fmt: skip
    located = {"name": "raw", "meta": {"external_location": variable}, "tables": [{"name": "url"}]}
    project.file("models/raw.yml", json.dumps({"sources": [located]}))
    project.add("source", "url", relation_name=f"'{secret}.csv'", original_file_path="models/raw.yml")  # fmt: skip
    project.add("model", "by_location", "select * from {{ source('raw', 'url') }}")
    project.sql(f"CREATE TABLE t AS SELECT 1 AS {secret}; CREATE VIEW direct AS SELECT {secret} FROM t")  # fmt: skip
    project.sql(f"ALTER TABLE t RENAME {secret} TO n")
    project.add("model", "by_context", "select '{{ context['env_var']('KEY') }}'", **holds)
    project.add("model", "by_graph", "select '{{ graph.nodes[id].description }}'", **holds)
    where = {"not_null": {"config": {"where": f"s <> '{variable}'"}}}
    columns = [{"name": "s", "data_tests": ["unique", where]}]
    project.file("models/tests.yml", json.dumps({"models": [{"name": "clean", "columns": columns}]}))  # fmt: skip
    project.test("not_null", "clean", "s", "from {model}", {"where": f"s <> '{secret}'"})
    project.nodes["not_null_clean_s"] |= {"file_key_name": "models.clean", "original_file_path": "models/tests.yml"}  # fmt: skip
    macros = {
        f"macro.shop.{name}": {"unique_id": f"macro.shop.{name}", "name": name, "package_name": "shop", "macro_sql": body}
        for name, body in {"outer": "{{ adapter.dispatch('key')() }}{{ key() }}", "default__key": variable}.items()
    }  # fmt: skip
    files = project.files(macros=macros)
    assert [name for name in files if name.endswith(".sql")] == ["clean.sql"]
    assert not [name for name, text in files.items() if secret in text]
    assert "accepted_values_clean_s" in files["IMPORT.md"]


def test_a_frozen_value_needs_a_review_however_it_was_reached(project):
    table = {"name": "daily", "identifier": "d_{{ modules.datetime.date.today().year }}"}
    project.file("models/raw.yml", json.dumps({"sources": [{"name": "raw", "tables": [table]}]}))
    project.add("source", "daily", original_file_path="models/raw.yml")
    project.add("model", "dated", "select * from {{ source('raw', 'daily') }}")
    fixed = {"compiled_code": "select 1 as n"}
    project.add("model", "clock", "{% set d = modules.datetime.datetime %}{{ d.now() }}", **fixed)
    project.add("model", "by_get", "{{ target.get('name') }}", **fixed)
    project.add("model", "by_alias", "{% set t = target %}{{ t.name }}", **fixed)
    project.add("model", "e", "{{ run_started_at }}", {"materialized": "ephemeral"}, **fixed)
    cte = " __dbt__cte__e as (select 1 as n)"
    inlined = f"with{cte}, e as (select 2 as m) select * from __dbt__cte__e, e"
    project.add("model", "inlined", compiled_code=inlined, extra_ctes=[{"id": "model.shop.e", "sql": cte}])  # fmt: skip
    project.add("model", "plain", "{% set t = target.type %}{{ t.name }}{{ dates.now() }}", **fixed)
    project.add("model", "schema", "{% if target.schema == 'dev' %}limit 9{% endif %}", **fixed)
    project.add("model", "db", "{% set database = target['database'] %}{{ database }}", **fixed)
    project.add("model", "placed", "{{ config(a=1, target_schema=target.schema) }}", **fixed)
    suffixed = "config(schema=var('s', target.dataset) ~ '_x', database=target['project'])"
    project.add("model", "suffixed", f"{{{{ {suffixed} }}}}", **fixed)
    project.add("model", "found", "{{ adapter.get_relation(target.database, 'a', 'b') }}", **fixed)
    project.add("model", "passed", "{{ config(schema='a') }}{{ f(schema=target.schema) }}", **fixed)
    project.add("model", "tagged", "{{ config(schema='a', enabled=target.schema) }}", **fixed)
    reviewed = {name[:-4] for name, text in project.files().items() if " review=" in text}
    assert reviewed == {"dated", "clock", "by_get", "by_alias", "e", "inlined", "schema", "db", "passed", "tagged"}  # fmt: skip


def test_a_name_from_an_environment_variable_is_listed_as_fixed(project):
    def variable(name):
        return f"{{{{ env_var('{name}', 'main') }}}}"

    def listed(**sections):
        report = " ".join(project.files(**sections)["IMPORT.md"].split())
        return dict(re.findall(r"came from (.*?), and no longer.*? - ((?:`\w+`(?:, )?)+)", report))

    project.file("dbt_project.yml", f'name: shop\nvars:\n  raw: "{variable("RAW")}"\n')
    sources = [{"name": "raw", "schema": "{{ var('raw') }}", "tables": [{"name": "orders"}]}]
    models = [{"name": "in_yaml", "config": {"alias": variable("ALIAS")}}]
    models += [{"name": "old", "versions": [{"v": 1, "config": {"alias": variable("OLD")}}]}]
    project.file("models/all.yml", json.dumps({"sources": sources, "models": models}))
    project.add("source", "orders", original_file_path="models/all.yml")
    project.add("model", "plain", ORDERS)
    project.add("model", "in_project", ORDERS, unrendered_config={"schema": variable("MARTS")})
    project.add("model", "in_yaml", ORDERS, patch_path="shop://models/all.yml")
    project.add("model", "old", ORDERS, version=1, patch_path="shop://models/all.yml")
    config = "{{ config(database=env_var('DB'), tags=[env_var('TAG')]) }}"
    project.add("model", "in_sql", config + ORDERS)
    assert listed() == {
        "`env_var('RAW')`": "`raw_orders`",
        "`env_var('MARTS')`": "`in_project`",
        "`env_var('ALIAS')`": "`in_yaml`",
        "`env_var('OLD')`": "`old_v1`",
        "`env_var('DB')`": "`in_sql`",
    }
    id = "macro.shop.generate_schema_name"
    macro = {"unique_id": id, "name": "generate_schema_name", "package_name": "shop"}
    found = listed(macros={id: macro | {"macro_sql": variable("PR")}})
    assert (found["`env_var('PR')`"], found["`env_var('RAW')`"]) == ("`plain`", "`raw_orders`")


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("postgresql://ann:p%40ss@db:5432/shop", "postgresql://ann@db:5432/shop"),
        (
            "postgresql://ann:12?#x@db/shop?sslmode=require",
            "postgresql://ann@db/shop?sslmode=require",
        ),
        ("postgresql://db:5432/shop?user=a@b&password=x", "postgresql://db:5432/shop?user=a@b"),
        ("postgresql://db/shop?pass%77ord=x&sslpassword=y", "postgresql://db/shop"),
        ("postgresql://:x@db/shop?password=a@b", "postgresql://db/shop"),
        ("trino://ann@db/lake?jwt=x&http_scheme=https", "trino://ann@db/lake?http_scheme=https"),
        ("md:shop?motherduck_token=x", "md:shop"),
    ],
)
def test_a_url_is_written_without_its_credentials(url, public):
    assert without_credentials(url) == public


def test_a_later_import_replaces_and_removes_only_what_is_unedited(project):
    for name in "same", "edited", "gone", "edited_and_gone":
        project.add("model", name, "select 1 as n")
    project.output.mkdir()
    (project.output / "pyproject.toml").write_text("# Mine.\n")
    project.files()
    models = project.output / "models"
    (models / "same.sql").write_bytes((models / "same.sql").read_bytes().replace(b"\n", b"\r\n"))
    for name in "edited", "edited_and_gone":
        (models / f"{name}.sql").write_text("-- Mine.\n")
    for name in "same", "edited":
        project.add("model", name, "select 2 as n")
    for _ in range(2):
        files = project.files("--keep", "*gone")
        assert "select 2" in files["same.sql"]
        assert "gone.sql" not in files
        assert files["edited.sql"] == files["edited_and_gone.sql"] == "-- Mine.\n"
        assert files["pyproject.toml"] == "# Mine.\n"
    assert "edited.sql: it has been edited" in project.run()[1]


def test_odd_names_and_sql_build_as_they_did(project):
    project.file("data/extra.csv", "id\n7\n")
    project.file("seeds/order.csv", '\ufeffid;Full Name\r\n1;"a;b"\r\n2;NULL\r\n')
    project.sql('CREATE TABLE "order" (id BIGINT, "Full Name" VARCHAR)')
    project.add("seed", "order", config={"delimiter": ";"})
    text = 'Say "hi" \\ `now`\u2028%{ """ é'
    columns = {"Full Name": {"name": "Full Name", "description": text}}
    project.sql('CREATE TABLE twice (id BIGINT, id_1 BIGINT, "Full Name" VARCHAR)')
    project.add(
        "model", "twice", "select id, * from {{ ref('order') }};", description=text, columns=columns
    )
    project.add(
        "model",
        "test_file",
        "select {{ ref('order') }}.id from {{ ref('order') }}, 'data/extra.csv'",
    )
    project.add(
        "model",
        "unparsed",
        "select id from {{ ref('order') }} where national character varying 'a' = 'a'",
    )
    project.files()
    code, printed = project.command("build", project.output / "models", "--adopt", "*")
    assert code == 0, printed
    assert project.sql('SELECT id, id_1, "Full Name" FROM twice') == [(1, 1, "a;b"), (2, 2, None)]
    assert project.sql("FROM test_file") == project.sql("FROM unparsed") == [(1,), (2,)]
    comments = "SELECT comment FROM duckdb_columns() WHERE table_name = 'twice' AND comment <> ''"
    assert project.sql(comments) == [(text,)]


def test_a_config_names_the_connection_and_attaches_another_database(project, tmp_path):
    duckdb.connect(tmp_path / "other.duckdb").close()
    setup = f"ATTACH IF NOT EXISTS '{tmp_path / 'other.duckdb'}' AS other"
    lake = {"is": "duckdb", "databasePath": "shop.duckdb", "setupSQL": setup}
    (config := tmp_path / "lake.json").write_text(json.dumps({"connections": {"lake": lake}}))
    place = {"database": "other", "relation_name": '"other"."main"."far"'}
    project.add("model", "far", ORDERS, {"database": "other"}, **place)
    project.add("model", "near", "select id from {{ ref('far') }}")
    incremental(project, "latest", "where seen > (select max(seen) from {{ this }})")
    assert "dbt's profile attaches" in project.files()["IMPORT.md"]
    flags = "--output", project.output, "--config", config
    for command in (
        ("import-dbt", project.folder, *flags),
        ("build", project.output / "models", "--adopt", "*"),
    ):
        code, printed = project.command(*command)
        assert code == 0, printed
    assert project.sql("FROM near") == [(1,)]
    assert project.sql("SELECT count(*) FROM duckdb_tables() WHERE table_name = 'far'") == [(0,)]
