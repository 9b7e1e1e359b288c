"""The project in `shop/`, built by the real dbt, imported, and compared with dbt's tables."""

import json
import os
import re
import runpy
import shutil
import subprocess
from collections import Counter
from contextlib import closing
from pathlib import Path

import duckdb
import psycopg
import pytest

from dagster_malloy.cli.main import main
from tests_integration.databases.backend import unique_name

pytestmark = [pytest.mark.installs, pytest.mark.databases("duckdb", "postgres")]

HERE = Path(__file__).parent
SECRET = "s3cr3t-of-the-shop"
RAW = """
    CREATE SCHEMA raw;
    CREATE TABLE raw."Customer List" (id int, plan text, country text);
    INSERT INTO raw."Customer List" VALUES (1, 'free', 'DE'), (2, 'free', 'FR'), (3, 'pro', 'NO');
    CREATE TABLE raw.orders (id int, customer_id int, status text, cents int, updated_at timestamp);
    INSERT INTO raw.orders VALUES (1, 1, 'placed', 1250, '2024-01-05'),
        (2, 2, 'in transit', 9900, '2024-01-20'), (3, 1, NULL, 300, '2024-01-02');
    CREATE TABLE raw.events (id int, kind text, happened_at timestamp);
    INSERT INTO raw.events VALUES (1, 'view', '2024-01-01'), (2, 'view', '2024-01-02 08:00:00'),
        (3, 'buy', '2024-01-02 09:00:00');
"""
LATER = """
    UPDATE raw.orders SET status = 'lost', updated_at = '2024-01-21' WHERE id = 2;
    UPDATE raw.orders SET status = 'lost' WHERE id = 3;
    INSERT INTO raw.orders VALUES (4, 2, 'placed', 700, '2024-01-18');
    UPDATE raw."Customer List" SET plan = 'pro' WHERE id = 1;
    UPDATE raw."Customer List" SET country = 'NO' WHERE id = 2;
    DELETE FROM raw."Customer List" WHERE id = 3;
    DELETE FROM raw.events WHERE id = 1;
    INSERT INTO raw.events VALUES (4, 'view', '2024-01-02 10:00:00'), (5, 'buy', '2024-01-03');
"""
STG_ORDERS = r"""-- #" One row for each order.
-- #"
-- #" Refunds are "negative".
-- #(dagster) unique=[order_id] not_null=[order_id]
-- #(dagster) accepted_values { status=[placed, "in transit", lost] }
-- #(dagster) between { amount=[-100, 1000] } references { customer_id="stg_customers.customer_id" }
-- #(dagster) assert { big_orders_have_a_status="not (amount > 10) or (status is not null)" }
-- #(dagster) assert_empty { at_most_amount="test_at_most(amount, 1000)" }
-- #(dagster) assert_empty { at_most_customer_id="test_at_most(customer_id, 100)" }
-- #(dagster) descriptions { order_id="The shop's id.\nNever reused." }
-- Amounts are in euros.
select
    id as order_id,
    customer_id,
    status,
    updated_at,
    cast(cents / 100.0 as numeric(12, 2)) as amount
from raw.orders
"""
KEPT = {"hashed", "log", "counter", "in_python", "described_secretly"}
REVIEWED = {"unclear", "ranked", "dated", "queried", "targeted", "hooked"}
AT_THE_RUN = {"plan_history": {"dbt_scd_id", "dbt_updated_at", "since", "till"}}


class Copies:
    """Databases of one kind, by name. Each begins as a copy of another."""

    def __init__(self, database, folder):
        self.database, self.folder, self.prefix = database, folder, unique_name("dbt")
        self.is_file, self.created = database.name == "duckdb", []

    def place(self, name):
        if self.is_file:
            return str(self.folder / name / "shop.duckdb")
        return f"{self.database.server.rpartition('/')[0]}/{self.prefix}_{name}"

    def create(self, name, like=None):
        if self.is_file:
            (self.folder / name).mkdir()
            return like and shutil.copy(self.place(like), self.place(name))
        self.created.append(f"{self.prefix}_{name}")
        template = f" TEMPLATE {self.prefix}_{like}" * bool(like)
        self.database.sql(f"CREATE DATABASE {self.created[-1]}{template}")
        return self.database.sql(f"ALTER DATABASE {self.created[-1]} SET timezone TO 'UTC'")

    def connect(self, name):
        place = self.place(name)
        return closing(
            duckdb.connect(place) if self.is_file else psycopg.connect(place, autocommit=True)
        )

    def run(self, name, sql):
        with self.connect(name) as connection:
            connection.execute(sql)

    def profile(self):
        if self.is_file:
            settings = {"autoinstall_known_extensions": False}
            return {"type": "duckdb", "path": self.place("dbt"), "settings": settings}
        login = psycopg.conninfo.conninfo_to_dict(self.place("dbt"))
        return {"type": "postgres", **login, "port": int(login["port"])}

    def tables(self, name):
        """Return the kind, columns and rows of each table that is not to stay in dbt."""
        found = {}
        with self.connect(name) as connection:
            for schema, table, kind in connection.execute(
                "SELECT table_schema, table_name, table_type FROM information_schema.tables"
                " WHERE table_schema LIKE 'marts%'"
            ).fetchall():
                columns = connection.execute(
                    "SELECT column_name, data_type, character_maximum_length, numeric_scale FROM"
                    f" information_schema.columns WHERE (table_schema, table_name) = ('{schema}', '{table}')"
                    " ORDER BY ordinal_position"
                ).fetchall()
                timed = AT_THE_RUN.get(table, ())
                listed = ", ".join(f'"{c}"' + " IS NULL" * (c in timed) for c, *_ in columns)
                rows = connection.execute(f"SELECT {listed} FROM {schema}.{table}").fetchall()
                found[table] = schema, kind, columns, Counter(rows)
        return {table: found[table] for table in found.keys() - KEPT}


@pytest.fixture
def copies(database, tmp_path):
    yield (copies := Copies(database, tmp_path))
    for name in copies.created:
        database.sql(f"DROP DATABASE {name} WITH (FORCE)")


def dbt(project, *commands):
    script = [os.environ.get("UV", "uv"), "run", "--quiet", "--script", HERE / "run_dbt.py"]
    variables = os.environ | {"SHOP_SECRET": SECRET, "DO_NOT_TRACK": "1", "DBT_PROFILES_DIR": "."}
    done = subprocess.run(
        [*script, *commands], cwd=project, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    ended = json.loads(done.stdout)
    assert not {
        id: how for id, how in ended.items() if how[0] not in ("success", "pass", "warn", "no-op")
    }
    return {id.split(".")[2] for id, (status, _) in ended.items() if status == "warn"}


def texts_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_an_imported_project_builds_and_continues_the_tables_of_dbt(
    copies, tmp_path, monkeypatch, capsys
):
    project, output = tmp_path / "dbt project", tmp_path / "new project"
    shutil.copytree(HERE / "shop", project)
    profile = {"target": "t", "outputs": {"t": {**copies.profile(), "schema": "marts"}}}
    (project / "profiles.yml").write_text(json.dumps({"shop": profile}))
    copies.create("dbt")
    copies.run("dbt", RAW)
    copies.create("fresh", like="dbt")
    build = "build --exclude tag:python"
    warned = dbt(project, build, "compile --full-refresh")
    assert warned == {"few_big_orders", "unique_stg_customers_plan"}
    copies.create("adopted", like="dbt")

    def run(*arguments, code=0):
        capsys.readouterr()
        found = main(arguments)
        printed = "".join(capsys.readouterr())
        assert found == code, printed
        return printed

    def import_dbt(*flags, code=0):
        database = ["--database", copies.place("adopted")]
        return run(
            "import-dbt", str(project), "--output", str(output), *database, *flags, code=code
        )

    before = texts_in(project)
    import_dbt()
    assert texts_in(project) == before
    files = {name: data.decode() for name, data in texts_in(output).items()}
    password = psycopg.conninfo.conninfo_to_dict(copies.place("dbt") * (not copies.is_file))
    for secret in filter(None, (SECRET, password.get("password"))):
        assert not [name for name, text in files.items() if secret in text]
    require_as_written_by_hand(files)

    monkeypatch.chdir(output)
    monkeypatch.setenv("PGPASSWORD", password.get("password", ""))
    plan = json.loads(
        re.search(r"(?s)\[\n.*\]", run("plan", "--adopt", "*", "--format", "json", code=1))[0]
    )
    assert {each["asset"].split("/")[-1] for each in plan if each["action"] == "refuse"} == REVIEWED

    edited = output / "models/marts/by_status.sql"
    edited.write_text(text := edited.read_text() + "-- Looked at.\n")
    assert "by_status.sql: it has been edited" in import_dbt("--no-review")
    assert edited.read_text() == text

    from_nothing = "build", "--database", copies.place("fresh")
    printed = run(*from_nothing)
    assert set(re.findall(r"(?m)^Warning (\w+) on", printed)) == {
        *("few_big_orders_warning", "unique_stg_customers_plan", "freshness")
    }
    assert copies.tables("fresh") == copies.tables("dbt")
    assert "2 passed" in run("test")
    assert "111.5" in run("show", "--query", "orders -> { aggregate: sales }")

    for name in "dbt", "adopted":
        copies.run(name, LATER)
    run("build", "--adopt", "*")
    dbt(project, build)
    ours = copies.tables("adopted")
    assert ours == copies.tables("dbt")
    sizes = [ours[name][3].total() for name in ("order_history", "plan_history", "appended")]
    assert sizes == [5, 4, 5]
    assert "compiled for an incremental run" in import_dbt(code=1)

    # A source's test holds back what reads it, as in `dbt build`.
    copies.run("fresh", "INSERT INTO raw.orders VALUES (NULL, 1, 'placed', 900, '2024-02-01')")
    before = copies.tables("fresh")
    assert "Failed not_null_id" in run(*from_nothing, code=1)
    assert copies.tables("fresh")["order_history"] == before["order_history"]

    assets = runpy.run_path("definitions.py")["assets"]
    specs = {spec.key.to_user_string(): spec for spec in assets.specs}
    assert specs["orders"].group_name == "finance"
    assert list(specs["orders"].owners) == ["finance@example.com"]
    assert "nightly" in specs["staging/stg_orders"].tags
    assert ["shop", "customers"] in [d.asset_key.path for d in specs["staging/stg_customers"].deps]


def require_as_written_by_hand(files):
    def section(heading):
        return set(
            re.findall(r"`(\w+)`", files["IMPORT.md"].split(f"## {heading}\n")[1].split("##")[0])
        )

    models = {Path(name).stem: text for name, text in files.items() if name.endswith(".sql")}
    assert section("Still built by dbt") >= KEPT
    assert not KEPT & models.keys()
    assert {name for name, text in models.items() if " review=" in text} == REVIEWED
    assert section("To review") >= REVIEWED
    assert section("Not carried over") >= {"board_report", "glance", "retired"}
    assert section("Values that are now fixed") >= {"minimum"}
    assert re.sub(r".* columns \{.*\n", "", files["models/staging/stg_orders.sql"]) == STG_ORDERS
    assert 'watermark=updated_at merge_key=order_id lookback="3 days"' in models["merged"]
    assert "refresh=incremental watermark=event_day on_change=keep" in models["daily"]
    assert "refresh=incremental merge_key=id on_change=keep" in models["ranked"]
    assert "from big_orders as o" in models["orders"]
    assert "select * from stg_customers where" in models["orders"]
    assert "join marts_staging.stg_customers as everyone" in models["orders"]
    assert "unique=[[order_id, customer_id], order_id]" in models["orders"]
