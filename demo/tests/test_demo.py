import os
import pickle
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from datetime import date
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import dagster as dg
import duckdb
import psutil
import pytest

from dagster_malloy_demo.folder import MARKER, TEMPLATE

DEMO = shutil.which("dagster-malloy-demo", path=Path(sys.executable).parent)
SOLD = """(
    SELECT o.*, p.category, p.name, u.country,
        IF(status = 'returned', 0, round(price * quantity * (1 - discount), 2)) AS paid
    FROM raw.orders o JOIN products p ON p.id = product_id JOIN raw.users u ON u.id = user_id
)"""


def demo(*arguments):
    return subprocess.run([DEMO, *map(str, arguments)], capture_output=True, text=True)


def sql(folder, statement):
    with duckdb.connect(folder / "data" / "shop.duckdb", read_only=True) as connection:
        connection.execute("SET search_path = 'analytics'")
        return connection.execute(statement).fetchall()


def assert_built_from_the_orders(folder):
    assert sql(folder, "FROM current_orders ORDER BY id") == sql(
        folder, "FROM raw.orders ORDER BY id"
    )
    reorders = "SELECT count(*) - count(DISTINCT user_id) FROM raw.orders"
    assert sql(folder, "SELECT sum(reorders) FROM reorders") == sql(folder, reorders)
    month = "date_trunc('month', ordered_on)::DATE"
    for table, by, groups, where, limit in [
        ("category_revenue", "category", "category", "true", 100),
        ("top_customers", "user_id", "user_id", "true", 100),
        ("local_favorites", "product", "name", "country = 'Japan'", 10),
        ("daily_sales", "ordered_on", "ordered_on", "true", 1000),
        ("monthly_sales", "order_month", month, "ordered_on < '2026-01-01'", 100),
    ]:
        count = "units_sold" if table == "category_revenue" else "order_count"
        counted = "sum(quantity)" if table == "category_revenue" else "count(*)"
        built = f"SELECT {by}, revenue, {count} FROM {table}"
        expected = (
            f"SELECT {groups}, round(sum(paid), 2), {counted} FROM {SOLD} WHERE {where} GROUP BY 1"
        )
        order = f" ORDER BY 2 DESC, 1 LIMIT {limit}"
        assert sql(folder, built + order) == sql(folder, expected + order)


def latest_metadata(folder):
    with dg.DagsterInstance.from_config(str(folder / ".dagster")) as instance:
        events = instance.get_latest_materialization_events(instance.all_asset_keys())
    return {key.path[-1]: e.asset_materialization.metadata for key, e in events.items() if e}


def follow(folder, heading):
    """Make the edits and run the commands of a section of the README, yielding each's output."""
    section = (folder / "README.md").read_text().split(f"## {heading}")[1].split("\n## ")[0]
    # `uv run` takes the packages under test, and installs nothing.
    env = os.environ | {"UV_PROJECT_ENVIRONMENT": sys.prefix, "UV_NO_SYNC": "1"}
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", section):
        if language == "diff":
            [name] = re.findall(r"`(models/\S+)`:", section)
            old, new = (line[1:] for line in block.splitlines(keepends=True))
            text = (folder / name).read_text()
            assert text.count(old) == 1
            (folder / name).write_text(text.replace(old, new))
            continue
        for line in block.splitlines():
            command = shlex.split(line)
            done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
            assert done.returncode == 0, f"{line}\n{done.stdout}\n{done.stderr}"
            yield done.stdout + done.stderr


@pytest.mark.slow
def test_the_demo_builds_and_a_second_run_keeps_the_users_edits(tmp_path):
    folder = tmp_path / "my shop's ünïcode"
    first = demo(folder, "--headless", "--scale", 0.2)
    assert (first.returncode, first.stderr) == (0, "")
    assert_built_from_the_orders(folder)
    assert sql(folder, "SELECT count(*) FROM current_orders") == [(4000,)]
    assert "pass 12 of 13 checks\n  warn check_discounts_are_allowed" in first.stdout
    assert "not built" not in first.stdout
    with dg.DagsterInstance.from_config(str(folder / ".dagster")) as instance:
        assert not instance.telemetry_enabled
        key = dg.AssetKey(["marts", "monthly_sales"])
        assert len(instance.get_materialized_partitions(key)) == 24
    months = [
        revenue
        for (revenue,) in sql(folder, "SELECT revenue FROM monthly_sales ORDER BY order_month")
    ]
    growth = (sum(months[12:]) - sum(months[:12])) / 12
    forecast = pickle.loads((folder / ".dagster" / "storage" / "revenue_forecast").read_bytes())
    assert forecast.rows() == [
        (date(2026, n + 1, 1), pytest.approx(months[12 + n] + growth)) for n in range(6)
    ]

    metadata = latest_metadata(folder)
    assert '"analytics"."daily_sales"' in metadata["revenue_history"]["compiled_sql"].value
    descriptions = {
        f"{asset}.{column.name}": column.description
        for asset, entries in metadata.items()
        if "dagster/column_schema" in entries
        for column in entries["dagster/column_schema"].value.columns
    }
    assert {"sales.amount", "customer_history.valid_to", "monthly_sales.revenue"} < {*descriptions}
    assert [name for name, text in descriptions.items() if not text] == []

    # The edit that the project's README suggests, to trip the blocking check.
    model, users = folder / "models" / "shop.malloy", folder / "data" / "users.csv"
    model.write_text(model.read_text().replace("revenue is round", "revenue is -round"))
    users.write_text(users.read_text() + "9999,Peru,search\n")
    orders = folder / "data" / "orders.csv"
    header, _oldest, *others = orders.read_text().splitlines(keepends=True)
    orders.write_text("".join([header, *others]))
    (folder / "models" / "review.malloynb").unlink()
    edited, published = (model.read_text(), users.read_text()), sql(folder, "FROM category_revenue")

    resized = demo(folder, "--headless", "--scale", 1)
    assert (resized.returncode, "have been changed" in resized.stderr) == (1, True)
    second = demo(folder, "--headless")
    assert (second.returncode, "FAIL check_revenue_is_positive" in second.stdout) == (1, True)
    assert "marts/category_revenue" in re.findall(r"(\S+) +not built", second.stdout)
    assert "checks.malloy:" in second.stderr
    assert "Traceback" not in second.stderr
    assert (model.read_text(), users.read_text()) == edited
    assert not (folder / "models" / "review.malloynb").exists()
    assert sql(folder, "SELECT country FROM customer_history WHERE id = 9999") == [("Peru",)]
    assert sql(folder, "SELECT count(*) FROM current_orders") == [(3999,)]
    assert sql(folder, "FROM category_revenue") == published

    moved = demo(folder.rename(tmp_path / "moved"), "--headless")
    assert (moved.returncode, "remove that line" in moved.stderr) == (1, True)


@pytest.mark.slow
def test_the_readme_loads_another_day_and_changes_a_model(tmp_path):
    assert demo(tmp_path, "--headless", "--scale", 0.2).returncode == 0
    units = "SELECT sum(units_sold) FROM {}.category_revenue"
    [(before, after)] = sql(
        tmp_path,
        "SELECT sum(quantity), sum(quantity) FILTER (status != 'returned') FROM raw.orders",
    )
    in_dev = "SELECT table_name FROM information_schema.tables WHERE table_schema LIKE '%dev'"

    described, answered, explained = follow(tmp_path, "Ask a question")
    read = "read shop/sales__rollup__ordered_on__status"
    assert read in explained
    assert latest_metadata(tmp_path)["daily_sales"]["malloy/rollup"].value == read
    assert re.search(r"revenue +measure +number +Money taken", described)
    for status, orders in sql(tmp_path, "SELECT status, count(*) FROM raw.orders GROUP BY 1"):
        assert re.search(rf"{status} +{orders:,} ", answered)

    steps = follow(tmp_path, "Change a model")
    assert "1 passed." in next(steps)
    assert "Built 1 table." in next(steps)
    assert re.search(rf"units_sold .* {before:,} +{after:,}\n", next(steps))
    assert sql(tmp_path, in_dev) == [("category_revenue",)]
    assert sql(tmp_path, units.format("analytics")) == [(before,)]
    built, _pruned = steps
    assert "Built 1 table." in built
    assert sql(tmp_path, units.format("analytics")) == [(after,)]
    assert sql(tmp_path, in_dev) == []

    shutil.copy(TEMPLATE / "models" / "shop.malloy", tmp_path / "models")
    added, _launched, _december = follow(tmp_path, "Load another day")
    assert_built_from_the_orders(tmp_path)
    assert sql(tmp_path, "SELECT count(*) FROM current_orders") == [(4000 + 10 + 2,)]
    recorded = latest_metadata(tmp_path)
    [(december,)] = sql(
        tmp_path, "SELECT revenue FROM monthly_sales ORDER BY order_month DESC LIMIT 1"
    )
    assert recorded["monthly_sales"]["metric/revenue"].value == float(december)
    changes = recorded["current_orders"]
    counts = [changes[f"malloy/rows_{verb}"].value for verb in ("added", "changed", "removed")]
    assert counts == [12, 3, 0]
    [(mover, country)] = re.findall(r"Customer (\d+) moved to (.*)\.", added)
    versions = f"SELECT country, valid_to FROM customer_history WHERE id = {mover}"
    old, new = sql(tmp_path, f"{versions} ORDER BY valid_from")
    assert (old[0] != country, old[1] is not None, new) == (True, True, (country, None))


@pytest.mark.slow
def test_a_folder_that_the_first_release_wrote_still_builds(tmp_path):
    root, released = Path(__file__).parents[2], "65abf27:demo/src/dagster_malloy_demo/template"
    archive = subprocess.run(
        ["git", "archive", "--format=zip", released], cwd=root, capture_output=True
    )
    if archive.returncode:
        pytest.skip("This checkout does not have the history of 0.3.0.")
    with ZipFile(BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path)
    (tmp_path / MARKER).touch()
    result = demo(tmp_path, "--headless", "--scale", 0.1)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("\n  ok ") == 16
    with duckdb.connect(tmp_path / "data" / "shop.duckdb", read_only=True) as connection:
        assert connection.sql("SELECT sum(order_count) FROM monthly_sales").fetchall() == [(2000,)]


def test_the_seed_decides_the_data(tmp_path, monkeypatch):
    script = str(shutil.copytree(TEMPLATE, tmp_path, dirs_exist_ok=True) / "generate_data.py")

    def generate(*arguments):
        monkeypatch.setattr(sys, "argv", [script, "--scale", "0.01", *arguments])
        runpy.run_path(script, run_name="__main__")
        return [file.read_text() for file in sorted((tmp_path / "data").iterdir())]

    assert generate() == generate() != generate("--seed", "2")


def test_a_busy_port_is_refused_before_any_work(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = demo(tmp_path / "shop", "--port", port, "--no-browser")
    assert result.returncode == 1
    assert f"Port {port} cannot be used" in result.stderr
    assert "--port" in result.stderr
    assert not (tmp_path / "shop").exists()


def test_someone_elses_folder_is_left_alone(tmp_path):
    (tmp_path / "definitions.py").write_text("mine")
    result = demo(tmp_path, "--headless")
    assert (result.returncode, "is not a demo" in result.stderr) == (1, True)
    assert [file.name for file in tmp_path.iterdir()] == ["definitions.py"]


@pytest.mark.parametrize("option", ["--scale=0", "--scale=nan", "--port=70000"])
def test_a_bad_option_is_refused(tmp_path, option):
    result = demo(tmp_path / "shop", "--headless", option)
    assert (result.returncode, "must be from" in result.stderr) == (2, True)


def test_ctrl_c_during_the_build_leaves_no_process(tmp_path):
    command, pipe = [DEMO, tmp_path, "--headless"], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as launcher:
        assert any(line.startswith("Building") for line in launcher.stdout)
        children = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(signal.SIGINT)
        _, errors = launcher.communicate()
    assert (launcher.returncode, "Traceback" in errors) == (130, False)
    assert children
    assert not [child for child in children if child.is_running()]
