"""Any query, through `MalloyProject`, the resource and the commands."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from datetime import date

import duckdb
import pytest

from dagster_malloy import MalloyError, MalloyProject, MalloyResource
from dagster_malloy.cli.main import main
from dagster_malloy.engine.questions import turns
from malloy_core import cache
from malloy_core.compile import warm
from malloy_core.compile.translator import Translator

SETTINGS = '[tool.dagster-malloy]\nmodels = "models"\ndatabase = "shop.duckdb"\n'
MARTS = """
    ##! experimental.givens
    import "m.malloy"
    given: LEAST :: number is 0
    query: by_user is orders -> { where: amount > $LEAST; group_by: user_id; aggregate: revenue }
    #" Orders, and more.
    source: more is orders extend {
      #" Twice as much.
      dimension: doubled is amount * 2
      private dimension: hidden is 1
      #" Per year.
      view: `year` is { group_by: y is year(placed); aggregate: revenue }
    }
"""
TOTAL = "orders -> { aggregate: revenue }"
STORED = "by_user -> { aggregate: total is revenue.sum() }"


@pytest.fixture
def project(shop, monkeypatch):
    shop.write("")
    shop.write({"marts.malloy": MARTS})
    (shop.folder / "pyproject.toml").write_text(SETTINGS)
    monkeypatch.chdir(shop.folder)
    return MalloyProject("models")


def refusal(project, text, **options):
    with pytest.raises(MalloyError) as caught:
        project.query(text, **options)
    return str(caught.value)


def test_a_query_is_taken_as_people_write_it(project):
    for text in (
        TOTAL,
        f"run: {TOTAL};",
        f"\ufeff// Why?\r\n# bar_chart\r\n  {TOTAL}; -- So.\r\n",
        f"{TOTAL} // no line end",
        f"query: q is {TOTAL}",
        f"m/{TOTAL}",
        "source: o is orders extend { measure: n is revenue }\nrun: o -> { aggregate: n }",
        'import { o is orders } from "m.malloy"; run: o -> { aggregate: revenue }',
        "duckdb.table('orders') -> { aggregate: n is amount.sum() }",
        "by_user + { where: amount > 0 } -> { aggregate: n is revenue.sum() }",
    ):
        assert project.query(text).item() == 35, text
    assert project.query("more -> year").rows() == [(2024, 35)]
    assert project.query("marts/by_user").rows() == [(1, 30), (2, 5)]


def test_a_mistake_is_shown_in_the_callers_text(project):
    text = "orders -> { aggregate: revenu }"
    assert refusal(project, text) == (
        f"<query>:1:24: 'revenu' is not defined\n  | {text}\n  | {'^':>24}"
    )
    for text, expected in {
        "run: orders -> { aggregate: revenu }": "<query>:1:29: 'revenu'",
        "// é😀\r\n orders -> {\r\n  aggregate: revenu }": "<query>:3:14: 'revenu'",
        "m/orders -> { aggregate: revenu }": "<query>:1:26: 'revenu'",
        "orders -> { agregate: revenue }": '<query>:1:13: "agregate:" is not a keyword',
        " order -> { select: * }": '<query>:1:2: "order" is not defined. Did you mean "orders"?',
        "orders -> { select: id": "<query>:1:23: ",
        "select * from orders": "This takes Malloy, not SQL. Write a query like this: orders -> { select: * }.\n",
        "orders -> nope": "<query>:1:11: 'nope'",
        f"{TOTAL}\nrun: {TOTAL}": "<query>:2:1: This is a second query",
        f"{TOTAL}; {TOTAL}": "Ask one at a time",
        "source: s is orders\ns -> { select: * }": "start the query with run:",
        "source: s is orders": "There is no query in this text",
        " // nothing": "There is no query in this text",
        f'import "../other.malloy"\nrun: {TOTAL}': "<query>:1: Cannot import",
        "orders": '"orders" is a source',
        "\udcff": "not valid Unicode",
        b"orders": "not a bytes",
    }.items():
        assert expected in refusal(project, text), text


def test_a_name_of_two_files_is_refused_until_one_is_chosen(shop, project):
    shop.write({"old.malloy": "source: orders is duckdb.table('users')"})
    error = refusal(project, TOTAL)
    assert ("m.malloy:2" in error, "old.malloy:1" in error) == (True, True)
    count = "orders -> { aggregate: n is count() }"
    assert project.query(f"old/{count}").item() == 2
    assert project.query(f'import {{ orders }} from "m.malloy"; run: {count}').item() == 3
    assert [each.name for each in project.describe()] == ["m/orders", "more", "old/orders", "users"]


def test_a_question_may_start_from_a_sql_models_table(shop, project):
    shop.write({"large.sql": '-- #(dagster) descriptions { id="Which." }\nSELECT id FROM orders'})
    text = "large -> { aggregate: n is count() }"
    assert 'Materialize "large" first' in refusal(project, text)
    main(["build"])
    assert (project.query(text).item(), project.query("large").height) == (3, 3)
    assert "only from its table" in refusal(project, "large + { limit: 1 }")
    assert list(map(astuple, project.describe("large"))) == [
        ("id", "dimension", "number", "Which.")
    ]
    shop.write({"n.malloy": "source: large is duckdb.table('large') extend { where: id > 1 }"})
    assert (project.query(text).item(), project.query("large").height) == (2, 3)


def test_a_given_stays_a_value(shop, project):
    text, odd = "users -> { where: name = $NAME; select: id }", "x' OR '1'='1\\ $NAME \"; --"
    assert project.query(text, givens={"NAME": odd}).height == 0
    with duckdb.connect("shop.duckdb") as connection:
        connection.execute("INSERT INTO users VALUES (3, ?)", [odd])
        assert project.query(text, givens={"NAME": odd}).item() == 3
    text = "orders -> { where: placed > $DAY and id in $IDS and amount > $LEAST; select: id }"
    givens = {"DAY": date(2024, 2, 1), "IDS": [1, 2, 3], "LEAST": 5}
    assert project.query(text, givens=givens).item() == 2
    declared = f"given: `DAY` :: date; run: {text}"
    assert project.query(declared, givens=givens | {"DAY": "2024-02-01"}).item() == 2
    assert project.query("by_user", givens={"LEAST": 10}).rows() == [(1, 20)]
    assert '"DAY" is not a given' in refusal(project, text)
    assert 'Did you mean "LEAST"' in refusal(project, TOTAL, givens={"LEST": 1})
    assert "does not show its type" in refusal(project, text, givens=givens | {"IDS": []})


def test_it_sees_later_builds_edits_and_columns(shop, project):
    assert "marts/by_user" in refusal(project, STORED)
    assert main(["build"]) == 0
    shop.sql("UPDATE orders SET amount = amount * 2; ALTER TABLE users ADD age INT DEFAULT 9")
    assert (project.query(STORED).item(), project.query(TOTAL).item()) == (35, 70)
    assert project.query("users -> { group_by: age }").item() == 9
    assert (main(["build"]), project.query(STORED).item()) == (0, 70)
    assert shop.sql(project.sql(STORED)) == [(70,)]

    file = shop.models / "m.malloy"
    before = file.stat()
    file.write_text(file.read_text().replace("amount.sum()", "amount.max()"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.query(TOTAL).item() == 40
    shop.write({"new/n.malloy": "source: n is duckdb.table('users')"})
    assert project.query("n -> { select: id }").height == 2
    (shop.models / "new/n.malloy").unlink()
    assert "is not defined" in refusal(project, "n -> { select: id }")


def test_the_environment_comes_from_the_call_the_shell_or_dotenv(shop, project, monkeypatch):
    main(["build"])
    shop.sql("UPDATE orders SET amount = 1")
    main(["build", "--env", "alice"])
    assert project.query(STORED).item() == 35
    assert project.query(STORED, environment="alice").item() == 3
    (shop.folder / ".env").write_text("MALLOY_ENV=alice\nSHOP=shop.duckdb\n")
    assert project.query(STORED).item() == 3
    assert project.query(STORED, environment="production").item() == 35
    monkeypatch.setenv("MALLOY_ENV", "production")
    (shop.folder / "pyproject.toml").unlink()
    config = {"connections": {"duckdb": {"is": "duckdb", "databasePath": {"env": "SHOP"}}}}
    (shop.folder / "malloy-config.json").write_text(json.dumps(config))
    assert (project.query(STORED).item(), "SHOP" in os.environ) == (35, False)


def test_a_database_is_a_file_settings_or_a_resource(shop, project):
    (shop.folder / "pyproject.toml").unlink()
    for database in "shop.duckdb", shop.duckdb, {"duckdb": shop.folder / "shop.duckdb"}:
        assert project.query(TOTAL, database=database).item() == 35
    assert "does not exist" in refusal(project, TOTAL, database="shopp.duckdb")
    assert "database= is a int" in refusal(project, TOTAL, database=1)


def test_the_resource_and_the_commands_take_any_query(shop, project, capsys):
    malloy, text = MalloyResource(), "by_user + { where: user_id = $ID }"
    options = {"givens": {"ID": 2}, "database": shop.duckdb}
    assert malloy.execute_query("models/marts.malloy", text, **options).rows() == [(2, 5)]
    assert next(malloy.stream_query("models", text, **options)).rows() == [(2, 5)]
    assert shop.sql(malloy.compile_query("models", text, **options)) == [(2, 5)]
    assert main(["compile", "models", text, "--givens", '{"ID": 2}']) == 0
    assert shop.sql(capsys.readouterr().out) == [(2, 5)]
    assert main(["show", "--query", text, "--givens", '{"ID": 2}', "--format", "csv"]) == 0
    assert capsys.readouterr().out == "user_id,revenue\n2,5\n"
    assert main(["show", "--query", TOTAL, "--givens", '{"ID": 2}']) == 1


def test_describe_lists_what_a_query_can_name(project, capsys):
    assert list(map(astuple, project.describe("more")))[3:] == [
        ("placed", "dimension", "date", ""),
        ("doubled", "dimension", "number", "Twice as much."),
        ("revenue", "measure", "number", "Money taken."),
        ("users", "join", "one", ""),
        ("year", "view", "", "Per year."),
    ]
    assert [each.name for each in project.describe("orders.users")] == ["id", "name"]
    assert [each.name for each in project.describe("by_user")] == ["user_id", "revenue"]
    for name, error in ("mor", 'Did you mean "more"'), ("more.user", "The joins are: users"):
        with pytest.raises(MalloyError, match=error):
            project.describe(name)
    for words in [], ["models"]:
        assert main(["describe", *words]) == 0
        assert (
            capsys.readouterr().out
            == "name    description\nmore    Orders, and more.\norders\nusers\n"
        )
        assert main(["describe", *words, "users", "--format", "json"]) == 0
        assert [each["type"] for each in json.loads(capsys.readouterr().out)] == [
            "number",
            "string",
        ]


def test_a_repeated_question_starts_neither_the_compiler_nor_dagster(project):
    project.query(TOTAL)
    code = (
        "import sys; from dagster_malloy import MalloyProject;"
        f"print(MalloyProject('models').query({TOTAL!r}).item(),"
        " {'dagster', 'py_mini_racer'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "35 set()\n"


def test_a_new_question_translates_only_itself(project, monkeypatch):
    main(["build"])
    monkeypatch.setattr(warm, "MAX_USES", 10**6)
    project.query(STORED)
    units, define = [], Translator._define
    monkeypatch.setattr(Translator, "_define", lambda *a: units.append(a[2]) or define(*a))
    assert project.query("by_user -> { aggregate: n is count() }").item() == 2
    assert len(units) == 1


def test_threads_get_their_own_answers_while_translators_are_replaced(project, monkeypatch):
    monkeypatch.setattr(warm, "_current", {})
    monkeypatch.setattr(warm, "MAX_USES", 3)
    closed, close = [], Translator.close
    monkeypatch.setattr(Translator, "close", lambda self: closed.append(close(self)))

    def ask(n):
        text = f"orders -> {{ aggregate: x is revenue + {n} * $K }}"
        return project.query(text, givens={"K": n}).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(12))) == [35 + n * n for n in range(12)]
    assert len(closed) == 4


def test_the_cache_keeps_only_the_latest_questions(cache_dir, monkeypatch):
    monkeypatch.setattr(cache, "MAX_AD_HOC", 20)
    cache.remember("build", 1)
    for n in range(4000):
        cache.remember(f"question {n}", n, ad_hoc=True)
    assert len(list((cache_dir / "ad-hoc").iterdir())) < 3000
    assert (cache.recall("question 0", int, ad_hoc=True), cache.recall("build", int)) == (None, 1)


def test_a_question_waits_for_a_writer_and_then_lets_go(project, caplog):
    code = "import duckdb; c = duckdb.connect('shop.duckdb'); print(flush=True); c.execute(input())"
    project.query(TOTAL)
    with (
        subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, text=True) as writer,
        ThreadPoolExecutor(1) as pool,
    ):
        writer.stdout.readline()
        asked = pool.submit(project.query, TOTAL)
        while "Waiting for another process" not in caplog.text and not asked.done():
            time.sleep(0.01)
        writer.communicate("UPDATE orders SET amount = 1\n")
        assert (writer.returncode, asked.result().item()) == (0, 3)


def test_a_build_and_questions_share_a_process(project):
    done = threading.Event()

    def keep_asking():
        while not done.is_set():
            assert project.query(TOTAL).item() == 35

    project.query(TOTAL)
    with ThreadPoolExecutor(2) as pool:
        askers = [pool.submit(keep_asking) for _ in range(2)]
        try:
            assert main(["build"]) == 0
        finally:
            done.set()
        assert [each.result() for each in askers] == [None, None]


def test_questions_that_always_overlap_leave_a_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "HOLD_SECONDS", 0)
    first = turns.turn_at(tmp_path)
    first.__enter__()
    threading.Timer(0.05, first.__exit__, [None] * 3).start()
    started = time.monotonic()
    with turns.turn_at(tmp_path):
        assert time.monotonic() - started >= 0.05 + turns.GAP_SECONDS


@pytest.mark.parametrize(
    ("shell", "projects_file", "working_file"),
    [
        ({"STEM": "shop"}, "STEM=other\nSHOP=${STEM}.duckdb", ""),
        ({}, "STEM=shop", "STEM=other\nSHOP=${STEM}.duckdb"),
        ({"MALLOY_ENV": ""}, "MALLOY_ENV=shop\nSHOP=${MALLOY_ENV}.duckdb", ""),
        ({}, "MALLOY_ENV=", "MALLOY_ENV=shop\nSHOP=${MALLOY_ENV}.duckdb"),
    ],
)
def test_a_dotenv_value_is_made_from_the_variables_that_win(
    shop, project, monkeypatch, shell, projects_file, working_file
):
    (shop.folder / "pyproject.toml").write_text("")
    (shop.folder / ".env").write_text(projects_file)
    (shop.models / ".env").write_text(working_file)
    config = {"connections": {"duckdb": {"is": "duckdb", "databasePath": {"env": "SHOP"}}}}
    (shop.folder / "malloy-config.json").write_text(json.dumps(config))
    monkeypatch.chdir(shop.models)
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    assert main(["show", str(shop.models), "--query", TOTAL]) == 0
    assert MalloyProject(shop.models).query(TOTAL).item() == 35
