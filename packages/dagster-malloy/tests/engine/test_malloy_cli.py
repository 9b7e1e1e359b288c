"""These run the real malloy-cli when `MALLOY_CLI` names one, and otherwise `fake_malloy_cli.py`."""

import json
import os
import shlex
import sys
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import dagster as dg
import polars as pl
import pytest

from dagster_malloy import MalloyError, MalloyResource, load_malloy_assets
from dagster_malloy.engine.querying.connections import Connections

FAKE = shlex.join([sys.executable, str(Path(__file__).with_name("fake_malloy_cli.py"))])
CLI = os.environ.get("MALLOY_CLI", FAKE)
SALES = "source: sales is orca.table('sales.csv')\n"


@pytest.fixture(autouse=True)
def project(shop):
    (shop.folder / "sales.csv").write_text(
        "placed,amount\n2024-01-05,10\n2024-02-06,20\n2024-02-07,5\n"
    )
    # Without these, the CLI's DuckDB tries to download an extension.
    offline = {
        "is": "duckdb",
        "enableExternalAccess": False,
        "allowedDirectories": [str(shop.folder)],
    }
    (shop.folder / "malloy-config.json").write_text(json.dumps({"connections": {"orca": offline}}))


@pytest.fixture
def unseen(monkeypatch):
    """Treat the connection as one that we have no adapter for, whose schemas we cannot see."""
    monkeypatch.setattr(Connections, "is_reachable", lambda *_: False)


@pytest.fixture
def execute(shop):
    def execute(text, cli_path=CLI, **arguments):
        file = shop.write({"m.malloy": text}) / "m.malloy"
        return MalloyResource(execution_mode="cli", cli_path=cli_path).execute_query(
            file, "q", **arguments
        )

    return execute


EXACT = """query: q is orca.sql(\"""
    SELECT 9007199254740993 + range AS big, 1.25::DECIMAL(4,2) AS money, DATE '2024-02-29' AS placed,
      TIMESTAMP '2024-02-29 01:02:03.456' AS moment, '2024-02-29' AS text FROM range(20000)
\""") -> { group_by: big, money, placed, moment, text; nest: n is { group_by: big }; order_by: big }"""


def test_all_rows_arrive_with_their_types_restored(execute):
    frame, big = execute(EXACT), 9007199254740993
    moment = datetime(2024, 2, 29, 1, 2, 3, 456000)
    assert frame.height == 20000
    assert frame.row(0) == (
        big,
        Decimal("1.25"),
        date(2024, 2, 29),
        moment,
        "2024-02-29",
        [{"big": big}],
    )


@pytest.mark.usefixtures("unseen")
def test_types_that_we_cannot_see_are_not_guessed(execute):
    frame = execute(EXACT)
    assert frame.height == 20000
    assert frame.row(0)[:3] == ("9007199254740993", 1.25, "2024-02-29T00:00:00.000Z")


def test_an_empty_result_keeps_its_columns(execute):
    frame = execute(SALES + "query: q is sales -> { where: amount < 0; select: placed }")
    assert (frame.height, dict(frame.schema)) == (0, {"placed": pl.Date})


@pytest.mark.usefixtures("unseen")
def test_givens_reach_a_source_and_errors_name_the_query(execute):
    text = f"""##! experimental.givens
        given: FLOOR :: number
        {SALES}source: some is sales extend {{ where: amount > $FLOOR }}
        query: q is some -> {{ aggregate: n is count() }}"""
    assert execute(text, givens={"FLOOR": 5}).item() == 2
    with pytest.raises(MalloyError, match=r"m\.malloy:5:.*nope"):
        execute(text.replace("count()", "nope.sum()"), givens={"FLOOR": 5})


@pytest.mark.usefixtures("unseen")
def test_auto_mode_runs_partitions_checks_and_reports_through_the_cli(shop):
    text = """
        source: sales is orca.table('sales.csv') extend {
          # dashboard
          view: total is { aggregate: total is amount.sum() }
        }
        #(dagster) partition_by=placed
        query: q is sales -> { select: placed, amount }
        query: check_none is q -> { where: amount = 10; select: amount }
        query: check_some is q -> { aggregate: invalid_count is amount.sum() }
    """
    months = dg.MonthlyPartitionsDefinition("2024-01-01")
    assets = load_malloy_assets(shop.write({"m.malloy": text}), partitions_def=months)
    run = shop.run(assets, malloy=MalloyResource(cli_path=CLI), partition_key="2024-02-01")
    assert run.metadata("m/q")["dagster/partition_row_count"] == 2
    assert "SELECT" in run.metadata("m/q")["compiled_sql"]
    assert "35" in run.metadata("m/sales/total")["report"]
    counts = {name: check.metadata["invalid_count"].value for name, check in run.checks.items()}
    assert counts == {"check_none": 0, "check_some": 25}


@pytest.mark.parametrize(
    ("cli_path", "quirk", "message"),
    [
        ("no-such-malloy-cli", "", "not found. Install it with `npm install"),
        (FAKE, "old", "too old.*Install it"),
        (FAKE, "silent", "gave no result"),
    ],
    ids=["missing", "old", "silent"],
)
def test_a_cli_that_cannot_give_all_rows_is_an_error(
    execute, monkeypatch, cli_path, quirk, message
):
    monkeypatch.setenv("FAKE_CLI_QUIRK", quirk)
    with pytest.raises(MalloyError, match=message):
        execute(SALES + "query: q is sales -> { select: * }", cli_path)


@pytest.mark.slow
@pytest.mark.parametrize("seen", [True, False])
def test_declared_checks_run_through_the_cli(shop, request, seen):
    if not seen:
        request.getfixturevalue("unseen")
    text = """
        source: sales is orca.table('sales.csv') extend {
          primary_key: amount
          join_one: same is orca.table('sales.csv') on placed.month = same.placed.month
        }
        source: none is sales extend { where: amount < 0 }
        #(dagster) unique=in_month between { amount=[6, 100] placed=["2024-02-01", null] }
        #(dagster) accepted_values { amount=[5, 10] } references { amount="none.amount" }
        #(dagster) loaded_at=placed freshness { error="9000 weeks" }
        query: q is sales -> { select: placed, amount, in_month is placed.month }
    """
    assets = load_malloy_assets(
        shop.write({"m.malloy": text}), execution_mode="cli", model_checks=True
    )
    run = shop.run(assets, malloy=MalloyResource(cli_path=CLI))
    assert not run.error
    assert {name: check.metadata["invalid_count"].value for name, check in run.checks.items()} == {
        "primary_key": 0,
        "join_one_same": 2,
        "unique_in_month": 1,
        "between_amount": 1,
        "between_placed": 1,
        "accepted_values_amount": 1,
        "references_amount": 3,
        "freshness": 0,
    }


def test_the_cli_is_given_macros_expanded(shop, execute):
    shop.write({"macros.sql": "-- #(dagster) macros\nCREATE MACRO doubled(x) AS x * 2"})
    query = "query: q is sales -> { select: twice is doubled!number(amount); order_by: twice }"
    assert execute(SALES + query)["twice"].to_list() == [10, 20, 40]
